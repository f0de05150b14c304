// Handles: userdata that own an object of the core, and the list by which scopes find them.
#include "bind/bind.h"

// A key in the metatable of every handle.
static const char HANDLE_MARK = 0;

static void release_tensor(void *object) {
  gk_tensor_release(object);
}

static void release_saved(void *object) {
  gk_saved_release(object);
}

const handle_kind TENSOR_HANDLE = {"gk.Tensor", "tensor", release_tensor, "tensor"};
const handle_kind SAVED_HANDLE = {"gk.Ctx", "ctx", release_saved};

handle *to_handle(lua_State *L, int index, const handle_kind *kind) {
  if (lua_type(L, index) != LUA_TUSERDATA || !lua_getmetatable(L, index)) return NULL;
  bool marked = lua_rawgetp(L, -1, &HANDLE_MARK) != LUA_TNIL;
  lua_pop(L, 2);
  handle *h = marked ? lua_touserdata(L, index) : NULL;
  return h && (!kind || h->kind == kind) ? h : NULL;
}

void leave_scopes(module_state *module, handle *h) {
  if (h->serial == 0) return;
  if (h->older) h->older->newer = h->newer;
  if (h->newer) {
    h->newer->older = h->older;
  } else {
    module->newest = h->older;
  }
  h->serial = 0;
}

static void release_object(handle *h) {
  if (h->object) h->kind->release(h->object);
  h->object = NULL;
}

// A finalizer can run in the middle of a binding that is using the object. What it frees is
// therefore only marked, and released when the handle itself is collected.
void free_handle(lua_State *L, module_state *module, handle *h) {
  leave_scopes(module, h);
  h->freed = true;
  bool in_finalizer = lua_gc(L, LUA_GCISRUNNING) < 0;
  if (!in_finalizer) release_object(h);
}

int free_self(call *c) {
  handle *h = to_handle(c->L, 1, NULL);
  if (!h) raise_argument(c, 1, "self", "a tensor or another of gk's objects");
  arg_end(c, 1);
  free_handle(c->L, c->module, h);
  return 0;
}

void discard_handle(call *c, int index) {
  free_handle(c->L, c->module, lua_touserdata(c->L, index));
  lua_remove(c->L, index);
  c->results--;
}

static int collect(lua_State *L) {
  handle *h = to_handle(L, 1, NULL);
  if (!h || h->collected) return 0;  // a script can call __gc too
  h->collected = true;
  module_state *module = lua_touserdata(L, lua_upvalueindex(1));
  module->handles--;
  leave_scopes(module, h);
  h->freed = true;
  release_object(h);
  return 0;
}

static int close_handle(lua_State *L) {
  handle *h = to_handle(L, 1, NULL);
  if (h) free_handle(L, lua_touserdata(L, lua_upvalueindex(1)), h);
  return 0;
}

void push_handle_metatable(lua_State *L, const handle_kind *kind) {
  if (!luaL_newmetatable(L, kind->metatable)) return;
  lua_pushboolean(L, true);
  lua_rawsetp(L, -2, &HANDLE_MARK);
  lua_pushlightuserdata(L, module_of(L));
  luaL_setfuncs(L, (const luaL_Reg[]){{"__gc", collect}, {"__close", close_handle}, {NULL, NULL}},
                1);
}

handle *push_handle(call *c, const handle_kind *kind) {
  luaL_checkstack(c->L, 4, NULL);
  handle *h = lua_newuserdatauv(c->L, sizeof *h, 0);
  *h = (handle){.kind = kind};
  push_handle_metatable(c->L, kind);
  lua_setmetatable(c->L, -2);
  module_state *module = c->module;
  h->serial = ++module->serial;
  h->older = module->newest;
  if (h->older) h->older->newer = h;
  module->newest = h;
  module->handles++;
  c->results++;
  return h;
}

handle *push_local_handle(call *c, const handle_kind *kind) {
  handle *h = push_handle(c, kind);
  lua_toclose(c->L, -1);
  return h;
}

gk_tensor **push_tensor(call *c) {
  return &push_handle(c, &TENSOR_HANDLE)->tensor;
}

gk_saved **push_saved(call *c) {
  return c->saves ? &push_handle(c, &SAVED_HANDLE)->saved : NULL;
}
