// Functions of the host's, as scripts call them. No Lua error ever passes through the host's code,
// which may be C++ or another language.
#include <stdio.h>

#include "embed/interpreter.h"

typedef struct {
  const char *name;
  gk_host_function *function;
  void *data;
} registration;

struct gk_host_call {
  lua_State *L;
  const char *name;
  int results;
  const gk_value *pending;  // the result being pushed
  bool has_failed;
  char message[1024];
};

gk_status gk_host_fail(gk_host_call *host_call, const char *message) {
  snprintf(host_call->message, sizeof host_call->message, "%s", message ? message : "failed");
  host_call->has_failed = true;
  return GK_ERROR_SCRIPT;
}

static int push_pending(lua_State *L) {
  const gk_host_call *c = lua_touserdata(L, 1);
  push_value(L, c->pending, (value_place){"result", c->results + 1, c->name});
  return 1;
}

gk_status gk_host_return(gk_host_call *host_call, gk_value value) {
  lua_State *L = host_call->L;
  if (!lua_checkstack(L, 2)) return gk_host_fail(host_call, "there is no room for a result");
  host_call->pending = &value;
  lua_pushcfunction(L, push_pending);
  lua_pushlightuserdata(L, host_call);
  bool pushed = lua_pcall(L, 1, 1, 0) == LUA_OK;
  host_call->pending = NULL;
  if (pushed) {
    host_call->results++;
    return GK_OK;
  }
  gk_status status = gk_host_fail(host_call, lua_tostring(L, -1));
  lua_pop(L, 1);
  return status;
}

// Takes the function's name and then its arguments. Returns those, the array that they have become,
// and what keeps it valid.
static int read_arguments(lua_State *L) {
  int count = lua_gettop(L) - 1;
  gk_value *arguments = lua_newuserdatauv(L, (size_t)count * sizeof *arguments, 0);
  read_values(L, 2, count, arguments, (value_place){"argument", 1, lua_touserdata(L, 1)});
  return count + 2;
}

// Upvalues: the registration, and the name. No error may skip the return of the arguments' handles,
// or a script that catches it in a loop would pile them up.
static int call_host(lua_State *L) {
  const registration *r = lua_touserdata(L, lua_upvalueindex(1));
  gk_context *cx = gk_lua_context(L);
  if (!cx) return luaL_error(L, "%s: the Lua state is closing", r->name);
  gk_interpreter *lua = interpreter_of(L);
  gk_handle *outer = lua->borrowed;
  int count = lua_gettop(L);
  lua_pushcfunction(L, read_arguments);
  lua_pushlightuserdata(L, (void *)r->name);
  lua_rotate(L, 1, 2);
  bool was_read = lua_pcall(L, count + 1, LUA_MULTRET, 0) == LUA_OK;
  gk_host_call c = {.L = L, .name = r->name};
  bool succeeded = was_read && r->function(&c, lua_touserdata(L, -2), count, r->data) == GK_OK;
  return_handles(L, lua->borrowed, outer);
  lua->borrowed = outer;
  if (!was_read) return lua_error(L);
  if (succeeded && !c.has_failed) return c.results;
  lua_settop(L, 0);
  return luaL_error(L, "%s: %s", r->name, c.has_failed ? c.message : gk_last_error(cx));
}

static int set_global(lua_State *L) {
  const registration *given = lua_touserdata(L, 1);
  if (!given->name || !given->function) {
    return luaL_error(L, "%s is missing", given->name ? "function" : "name");
  }
  registration *kept = lua_newuserdatauv(L, sizeof *kept, 0);
  *kept = (registration){lua_pushstring(L, given->name), given->function, given->data};
  lua_pushcclosure(L, call_host, 2);
  lua_setglobal(L, given->name);
  return 0;
}

gk_status gk_interpreter_register(gk_interpreter *lua, const char *name, gk_host_function *function,
                                  void *data) {
  return run_task(lua, set_global, &(registration){name, function, data});
}
