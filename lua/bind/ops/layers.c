// What lua/gk/nn needs from C, besides ops.
#include "bind/runtime/layers.h"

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

static int is_op_ctx(call *c) {
  lua_pushboolean(c->L, to_handle(c->L, 1, &SAVED_HANDLE) != NULL);
  return 1;
}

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

void open_layers(const tables *t) {
  static const binding functions[] = {
      {"on_forward", on_forward},
      {"is_op_ctx", is_op_ctx},
      {"is_binding", is_binding},
      {"is_freed", is_freed},
      {"live_bytes", live_bytes},
      {"tensor_version", tensor_version},
      {"store_rng_state", store_rng_state},
      {"restore_rng_state", restore_rng_state},
      {0},
  };
  add_functions(t->L, t->internal, functions);
}
