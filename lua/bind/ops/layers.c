// What lua/gk/nn needs from C, besides ops.
#include "bind/runtime/layers.h"

#include <string.h>

#include "gk/layer_bindings.h"

// The registry's key for the function that on_forward has set.
static const char HOOK_KEY = 0;

// on_forward(fn) makes the forward of every op return fn(y, ctx) as its ctx. nil ends that.
static int on_forward(call *c) {
  lua_settop(c->L, 1);
  lua_rawsetp(c->L, LUA_REGISTRYINDEX, &HOOK_KEY);
  return 0;
}

void offer_ctx(lua_State *L, int count) {
  if (count < 2 || !to_handle(L, -1, &SAVED_HANDLE)) return;
  luaL_checkstack(L, 3, NULL);
  if (lua_rawgetp(L, LUA_REGISTRYINDEX, &HOOK_KEY) == LUA_TNIL) {
    lua_pop(L, 1);
    return;
  }
  lua_pushvalue(L, -1 - count);
  lua_rotate(L, -3, -1);
  lua_call(L, 2, 1);
}

bool is_frozen_gradient(lua_State *L, int index) {
  if (!lua_istable(L, index) || luaL_getmetafield(L, index, "__frozen") == LUA_TNIL) return false;
  lua_pop(L, 1);
  return true;
}

// ---- Stand-ins ----
//
// A stand-in takes the place of a ctx or an activation that a plain call has dropped. It is a
// handle of a kind that no binding accepts, so that any error names it. It owns nothing, and so has
// no finalizer and belongs to no scope. lua/gk/nn/dropped.lua adds its metamethods.

#define STAND_IN_METATABLE "gk.Dropped"

static const handle_kind DROPPED_CTX = {STAND_IN_METATABLE, "dropped ctx"};
static const handle_kind DROPPED_TENSOR = {STAND_IN_METATABLE, "dropped tensor", NULL, "tensor"};
static const handle_kind DROPPED_SPARSE = {STAND_IN_METATABLE, "dropped tensor", NULL, "sparse"};

// stand_in(type) takes what gk.type is to answer, which is nil for a ctx.
static int stand_in(call *c) {
  const char *type = lua_tostring(c->L, 1);
  handle *h = lua_newuserdatauv(c->L, sizeof *h, 0);
  *h = (handle){.kind = &DROPPED_CTX};
  if (type) h->kind = strcmp(type, "tensor") == 0 ? &DROPPED_TENSOR : &DROPPED_SPARSE;
  luaL_setmetatable(c->L, STAND_IN_METATABLE);
  return 1;
}

static void add_stand_in_metatable(lua_State *L) {
  push_handle_metatable(L, &DROPPED_CTX);
  lua_pushnil(L);
  lua_setfield(L, -2, "__gc");
  lua_pop(L, 1);
}

static int is_op_ctx(call *c) {
  lua_pushboolean(c->L, to_handle(c->L, 1, &SAVED_HANDLE) != NULL);
  return 1;
}

// ---- Questions that only gk.nn asks ----

// Whether a function is one of gk's own in C, all of which are closures of one dispatcher.
static int is_binding(call *c) {
  static const binding any = {"is_binding", is_binding};
  lua_settop(c->L, 1);
  push_binding(c->L, &any);
  lua_pushboolean(c->L, lua_tocfunction(c->L, 1) == lua_tocfunction(c->L, -1));
  return 1;
}

// It has been freed, and so can no longer be asked anything.
static int is_freed(call *c) {
  const handle *h = to_handle(c->L, 1, NULL);
  lua_pushboolean(c->L, h && h->freed);
  return 1;
}

static int live_bytes(call *c) {
  lua_pushinteger(c->L, (lua_Integer)gk_live_bytes(c->cx));
  return 1;
}

static int tensor_version(call *c) {
  lua_pushinteger(c->L, (lua_Integer)gk_tensor_version(arg_tensor(c, 1, "t")));
  return 1;
}

static int store_rng_state(call *c) {
  gk_tensor *state = arg_tensor(c, 1, "state");
  CORE(c, gk_store_rng_state(c->cx, state));
  return 0;
}

static int restore_rng_state(call *c) {
  const gk_tensor *state = arg_tensor(c, 1, "state");
  CORE(c, gk_restore_rng_state(c->cx, state));
  return 0;
}

static int add_scaled(call *c) {
  const gk_tensor *a = arg_tensor(c, 1, "a"), *b = arg_tensor(c, 2, "b");
  double scale = arg_number(c, 3, "scale");
  gk_tensor **y = push_tensor(c);
  CORE(c, gk_add_scaled(c->cx, a, b, scale, y));
  return 1;
}

// swap_random_state(math.random, [state]) returns the generator's state as a string, and then sets
// it to `state`. Lua has no call for that, but keeps the state in the function's only upvalue. For
// a function that is not Lua's own it does nothing.
static int swap_random_state(call *c) {
  lua_State *L = c->L;
  lua_settop(L, 2);
  if (!lua_iscfunction(L, 1) || !lua_getupvalue(L, 1, 1)) return 0;
  if (lua_type(L, 3) != LUA_TUSERDATA || lua_getmetatable(L, 3)) return 0;
  size_t size = lua_rawlen(L, 3), given = 0;
  const char *state = lua_tolstring(L, 2, &given);
  lua_pushlstring(L, lua_touserdata(L, 3), size);
  if (state && given == size) memcpy(lua_touserdata(L, 3), state, size);
  return 1;
}

// ---- Reading a step behind ----

static void release_read(void *object) {
  gk_pending_read_release(object);
}

static const handle_kind READ_HANDLE = {"gk.PendingRead", "pending read", release_read};

// start_read(t) returns a handle. Its `wait` gives the integers that t holds at this point of the
// stream as a flat array, and does not wait for later work.
static int start_read(call *c) {
  const gk_tensor *t = arg_tensor(c, 1, "t");
  handle *h = push_handle(c, &READ_HANDLE);
  gk_pending_read *read;
  CORE(c, gk_start_read(c->cx, t, &read));
  h->object = read;
  return 1;
}

static int wait_for_read(call *c) {
  gk_pending_read *read = arg_object(c, 1, "self", &READ_HANDLE);
  const int64_t *values;
  int64_t count;
  CORE(c, gk_pending_read_wait(read, &values, &count));
  lua_newtable(c->L);
  for (int64_t i = 0; i < count; i++) {
    lua_pushinteger(c->L, values[i]);
    lua_rawseti(c->L, -2, i + 1);
  }
  return 1;
}

void open_layers(const tables *t) {
  static const binding functions[] = {
      {"on_forward", on_forward},
      {"stand_in", stand_in},
      {"is_op_ctx", is_op_ctx},
      {"is_binding", is_binding},
      {"is_freed", is_freed},
      {"live_bytes", live_bytes},
      {"tensor_version", tensor_version},
      {"store_rng_state", store_rng_state},
      {"restore_rng_state", restore_rng_state},
      {"add_scaled", add_scaled},
      {"start_read", start_read},
      {"swap_random_state", swap_random_state},
      {0},
  };
  static const binding read_methods[] = {{"wait", wait_for_read}, {"free", free_self}, {0}};
  push_class(t->L, &READ_HANDLE, read_methods);
  lua_pop(t->L, 1);
  add_stand_in_metatable(t->L);
  add_functions(t->L, t->internal, functions);
}
