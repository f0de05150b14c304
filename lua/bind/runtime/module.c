// Opens the gk module: one context per Lua state, the C bindings, then the Lua modules over them.
// It also defines the gk_lua_ functions, by which a host reaches the module in its own Lua state.
#include <string.h>

#include "bind/bind.h"
#include "bind/runtime/sources.h"
#include "bind/runtime/version.h"
#include "gk_lua.h"

// Keys in the registry.
static const char STATE_KEY = 0, MODULE_KEY = 0, LOADER_KEY = 0;

module_state *module_of(lua_State *L) {
  lua_rawgetp(L, LUA_REGISTRYINDEX, &STATE_KEY);
  module_state *module = lua_touserdata(L, -1);
  lua_pop(L, 1);
  return module;
}

static int close_state(lua_State *L) {
  module_state *module = lua_touserdata(L, 1);
  if (module->recording) gk_capture_end(module->cx, NULL);  // a script may exit while it records
  if (module->made_context && module->cx) gk_dist_leave(module->cx);
  gk_context_release(module->cx);
  module->cx = NULL;
  return 0;
}

static void create_state(lua_State *L, gk_context *cx) {
  if (is_lua_too_old()) luaL_error(L, OLD_LUA_MESSAGE);
  module_state *module = lua_newuserdatauv(L, sizeof *module, 0);
  *module = (module_state){.made_context = !cx};
  lua_createtable(L, 0, 1);
  lua_pushcfunction(L, close_state);
  lua_setfield(L, -2, "__gc");
  lua_setmetatable(L, -2);
  module->cx = gk_context_retain(cx);
  if (!cx && gk_context_create(&module->cx) != GK_OK) luaL_error(L, "gk: out of memory");
  lua_rawsetp(L, LUA_REGISTRYINDEX, &STATE_KEY);
}

// internal.load(name) runs lua/gk/NAME.lua once, with gk and internal as its `...`, and returns
// what it returned. Upvalues: gk, internal, and the results so far.
static int load_source(lua_State *L) {
  const char *name = luaL_checkstring(L, 1);
  if (lua_getfield(L, lua_upvalueindex(3), name) != LUA_TNIL) return 1;
  const lua_source *source = LUA_SOURCES;
  while (source->name && strcmp(source->name, name) != 0) source++;
  if (!source->name) return luaL_error(L, "gk has no module \"%s\"", name);
  const char *chunk_name = lua_pushfstring(L, "@gk/%s.lua", name);
  if (luaL_loadbufferx(L, source->text, source->size, chunk_name, "t") != LUA_OK) lua_error(L);
  lua_pushvalue(L, lua_upvalueindex(1));
  lua_pushvalue(L, lua_upvalueindex(2));
  lua_call(L, 2, 1);
  lua_pushvalue(L, -1);
  lua_setfield(L, lua_upvalueindex(3), name);
  return 1;
}

void push_source_result(lua_State *L, const char *name) {
  lua_rawgetp(L, LUA_REGISTRYINDEX, &LOADER_KEY);
  lua_pushstring(L, name);
  lua_call(L, 1, 1);
}

static int new_table(lua_State *L) {
  lua_newtable(L);
  return lua_gettop(L);
}

int luaopen_gk(lua_State *L) {
  luaL_checkversion(L);
  if (lua_rawgetp(L, LUA_REGISTRYINDEX, &MODULE_KEY) != LUA_TNIL) return 1;
  if (!module_of(L)) create_state(L, NULL);

  tables t = {.L = L};
  t.module = new_table(L);
  t.methods = new_table(L);
  t.internal = new_table(L);
  push_handle_metatable(L, &TENSOR_HANDLE);
  t.metamethods = lua_gettop(L);
#define OPEN(name) open_##name(&t);
  RUNTIME_PARTS(OPEN)
#undef OPEN
  open_ops(&t);

  lua_pushvalue(L, t.methods);
  lua_setfield(L, t.internal, "methods");
  lua_pushvalue(L, t.metamethods);
  lua_setfield(L, t.internal, "metamethods");
  lua_pushvalue(L, t.module);
  lua_pushvalue(L, t.internal);
  lua_newtable(L);
  lua_pushcclosure(L, load_source, 3);
  lua_pushvalue(L, -1);
  lua_setfield(L, t.internal, "load");
  lua_rawsetp(L, LUA_REGISTRYINDEX, &LOADER_KEY);
  lua_pushvalue(L, t.internal);
  lua_setfield(L, LUA_REGISTRYINDEX, "gk.internal");  // for gk_torch, which is built with gk
  push_source_result(L, "init");

  lua_settop(L, t.module);
  lua_pushvalue(L, t.module);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &MODULE_KEY);
  return 1;
}

void gk_lua_open(lua_State *L, gk_context *cx) {
  if (!module_of(L)) create_state(L, cx);
  if (cx && module_of(L)->cx != cx) luaL_error(L, "gk is already open, with another context");
  luaL_requiref(L, "gk", luaopen_gk, false);
}

gk_context *gk_lua_context(lua_State *L) {
  const module_state *module = module_of(L);
  return module ? module->cx : NULL;
}

// ---- Tensors on a host's stack ----

void gk_lua_push_tensor(lua_State *L, const gk_tensor *t) {
  call c = {.L = L, .module = module_of(L), .cx = gk_lua_context(L), .name = "push_tensor"};
  if (!c.cx) raise_error(&c, "gk is not open in this Lua state");
  if (!t) raise_error(&c, "the tensor is missing");
  if (gk_tensor_context(t) != c.cx) raise_error(&c, "the tensor belongs to another context");
  gk_tensor **slot = push_tensor(&c);
  *slot = gk_tensor_retain(t);
  collect_if_due(&c);
}

gk_tensor *gk_lua_to_tensor(lua_State *L, int index) {
  const handle *h = to_handle(L, index, &TENSOR_HANDLE);
  return h && !h->freed ? h->tensor : NULL;
}

gk_tensor *gk_lua_check_tensor(lua_State *L, int index) {
  gk_tensor *t = gk_lua_to_tensor(L, index);
  luaL_argexpected(L, to_handle(L, index, &TENSOR_HANDLE), index, "tensor");
  luaL_argcheck(L, t, index, "the tensor has been freed");
  return t;
}
