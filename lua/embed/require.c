// The searcher that finds a module beside the files whose functions are running, innermost first.
// It builds paths itself, since package.path cannot hold a folder with ";" or "?" in its name.
//
// A module that it has loaded also sees the folders of the file that it was found from. So
// lib/a.lua can require "lib.b" even when the host calls it, with no main script on the stack.
#include "embed/require.h"

#include <lauxlib.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

#define MOST_LEVELS 1000  // reaching level n of the stack takes n steps

// The searcher's upvalues. ORIGINS has, by a module's path, the file that it was found from.
#define MODE lua_upvalueindex(1)
#define ORIGINS lua_upvalueindex(2)

// Its stack: the module's name, the same with slashes, the set of the files and folders that have
// been seen, and the list of the paths that have been tried, as `require` prints it.
enum { NAME = 1, STEM, SEEN, TRIED };

static bool is_new(lua_State *L, const char *path) {
  bool was_seen = lua_getfield(L, SEEN, path) != LUA_TNIL;
  lua_pushboolean(L, true);
  lua_setfield(L, SEEN, path);
  lua_pop(L, 1);
  return !was_seen;
}

// If the module lies beside `file`, leaves its path on top of the stack.
static bool find_beside(lua_State *L, const char *file) {
  static const char *const endings[] = {".lua", "/init.lua"};
  const char *slash = strrchr(file, '/');
  const char *folder = lua_pushlstring(L, file, slash ? (size_t)(slash + 1 - file) : 0);
  if (!is_new(L, folder)) return false;
  for (size_t i = 0; i < sizeof endings / sizeof *endings; i++) {
    const char *path = lua_pushfstring(L, "%s%s%s", folder, lua_tostring(L, STEM), endings[i]);
    if (access(path, R_OK) == 0) return true;
    const char *tried = lua_tostring(L, TRIED);
    lua_pushfstring(L, "%s%sno file '%s'", tried, *tried ? "\n\t" : "", path);
    lua_replace(L, TRIED);
  }
  return false;
}

// Returns the loader and the path, which is on top of the stack.
static int load_found(lua_State *L, const char *origin) {
  const char *path = lua_tostring(L, -1);
  if (luaL_loadfilex(L, path, lua_tostring(L, MODE)) != LUA_OK) {
    return luaL_error(L, "error loading module '%s' from file '%s':\n\t%s", lua_tostring(L, NAME),
                      path, lua_tostring(L, -1));
  }
  lua_pushstring(L, origin);
  lua_setfield(L, ORIGINS, path);
  lua_insert(L, -2);
  return 2;
}

static int search(lua_State *L) {
  const char *name = luaL_checkstring(L, NAME);
  lua_settop(L, NAME);
  luaL_gsub(L, name, ".", "/");
  lua_newtable(L);
  lua_pushliteral(L, "");
  lua_Debug frame;
  for (int level = 1; level <= MOST_LEVELS && lua_getstack(L, level, &frame); level++) {
    lua_getinfo(L, "S", &frame);
    // gk's own modules are named as files too, but are none.
    const char *running = frame.source + 1;
    if (frame.source[0] != '@' || access(running, F_OK) != 0) continue;
    for (const char *file = running; file && is_new(L, file); file = lua_tostring(L, -1)) {
      if (find_beside(L, file)) return load_found(L, file);
      lua_getfield(L, ORIGINS, file);
      lua_replace(L, TRIED + 1);
      lua_settop(L, TRIED + 1);
    }
    lua_settop(L, TRIED);
  }
  return lua_rawlen(L, TRIED) > 0;
}

void add_beside_searcher(lua_State *L, const char *mode) {
  lua_getglobal(L, "package");
  lua_getfield(L, -1, "searchers");
  lua_pushstring(L, mode);
  lua_newtable(L);
  lua_pushcclosure(L, search, 2);
  lua_rawseti(L, -2, (lua_Integer)lua_rawlen(L, -2) + 1);
  lua_pop(L, 2);
}
