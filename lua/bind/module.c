// Opens the gk module: one context per Lua state, the C bindings, then the Lua modules over them.
#include <string.h>

#include "bind/bind.h"
#include "bind/sources.h"
#include "gk_lua.h"

// Keys in the registry.
static const char STATE_KEY = 0, MODULE_KEY = 0;

module_state *module_of(lua_State *L) {
  lua_rawgetp(L, LUA_REGISTRYINDEX, &STATE_KEY);
  module_state *module = lua_touserdata(L, -1);
  lua_pop(L, 1);
  return module;
}

static int close_state(lua_State *L) {
  module_state *module = lua_touserdata(L, 1);
  if (module->cx) gk_capture_end(module->cx, NULL);  // a script may exit while it records
  gk_context_release(module->cx);
  module->cx = NULL;
  return 0;
}

static void create_state(lua_State *L) {
  module_state *module = lua_newuserdatauv(L, sizeof *module, 0);
  *module = (module_state){0};
  lua_createtable(L, 0, 1);
  lua_pushcfunction(L, close_state);
  lua_setfield(L, -2, "__gc");
  lua_setmetatable(L, -2);
  if (gk_context_create(&module->cx) != GK_OK) luaL_error(L, "gk: out of memory");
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

static int new_table(lua_State *L) {
  lua_newtable(L);
  return lua_gettop(L);
}

int luaopen_gk(lua_State *L) {
  luaL_checkversion(L);
  if (lua_rawgetp(L, LUA_REGISTRYINDEX, &MODULE_KEY) != LUA_TNIL) return 1;
  if (!module_of(L)) create_state(L);

  tables t = {.L = L};
  t.module = new_table(L);
  t.methods = new_table(L);
  t.internal = new_table(L);
  push_handle_metatable(L, &TENSOR_HANDLE);
  t.metamethods = lua_gettop(L);
#define OPEN_FAMILY(name) open_##name(&t);
  FAMILIES(OPEN_FAMILY)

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
  lua_pushliteral(L, "init");
  lua_call(L, 1, 0);

  lua_settop(L, t.module);
  lua_pushvalue(L, t.module);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &MODULE_KEY);
  return 1;
}
