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

// Upvalues: the registration, and the name.
static int call_host(lua_State *L) {
  const registration *r = lua_touserdata(L, lua_upvalueindex(1));
  gk_context *cx = gk_lua_context(L);
  if (!cx) return luaL_error(L, "%s: the Lua state is closing", r->name);
  int count = lua_gettop(L);
  gk_value *arguments = lua_newuserdatauv(L, (size_t)count * sizeof *arguments, 0);
  for (int i = 0; i < count; i++) {
    arguments[i] = read_value(L, i + 1, (value_place){"argument", i + 1, r->name});
  }
  gk_host_call c = {.L = L, .name = r->name};
  if (r->function(&c, arguments, count, r->data) == GK_OK && !c.has_failed) return c.results;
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
