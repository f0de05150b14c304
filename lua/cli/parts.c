// Loads the Lua parts, and gives them the table `cli` as their `...`.
#include "parts.h"

#include <dirent.h>
#include <fcntl.h>
#include <lauxlib.h>
#include <stdbool.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bind/runtime/sources.h"
#include "editor.h"
#include "interrupt.h"

static const char CLI_KEY = 0;  // in the registry

// cli.load(name) runs lua/cli/NAME.lua once, and returns its result. Upvalues: the parts' globals,
// and the results so far.
static int load_part(lua_State *L) {
  const char *name = lua_pushfstring(L, "cli/%s", luaL_checkstring(L, 1));
  if (lua_getfield(L, lua_upvalueindex(2), name) != LUA_TNIL) return 1;
  const lua_source *source = LUA_SOURCES;
  while (source->name && strcmp(source->name, name) != 0) source++;
  if (!source->name) return luaL_error(L, "gk has no module \"%s\"", name);
  const char *chunk_name = lua_pushfstring(L, "@%s.lua", name);
  if (luaL_loadbufferx(L, source->text, source->size, chunk_name, "t") != LUA_OK) lua_error(L);
  lua_pushvalue(L, lua_upvalueindex(1));
  lua_setupvalue(L, -2, 1);
  lua_rawgetp(L, LUA_REGISTRYINDEX, &CLI_KEY);
  lua_call(L, 1, 1);
  lua_pushvalue(L, -1);
  lua_setfield(L, lua_upvalueindex(2), name);
  return 1;
}

// cli.sources() lists every Lua file under lua/ as {name = "meta/gk", text = ...}, in order.
static int list_sources(lua_State *L) {
  lua_newtable(L);
  for (int i = 0; LUA_SOURCES[i].name; i++) {
    lua_createtable(L, 0, 2);
    lua_pushstring(L, LUA_SOURCES[i].name);
    lua_setfield(L, -2, "name");
    lua_pushlstring(L, LUA_SOURCES[i].text, LUA_SOURCES[i].size);
    lua_setfield(L, -2, "text");
    lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

// cli.attempt(fn, ...) is pcall with a traceback, which Ctrl-C stops.
static int attempt(lua_State *L) {
  luaL_checktype(L, 1, LUA_TFUNCTION);
  lua_pushboolean(L, traced_call(L, lua_gettop(L) - 1, 1) == LUA_OK);
  lua_insert(L, 1);
  return 2;
}

// cli.create_private(path) makes a file that only its owner can read, unless there is one.
static int create_private(lua_State *L) {
  int file = open(luaL_checkstring(L, 1), O_WRONLY | O_CREAT | O_EXCL, 0600);
  if (file >= 0) close(file);
  return 0;
}

// Argument: the open folder, as a light userdata.
static int push_entries(lua_State *L) {
  DIR *folder = lua_touserdata(L, 1);
  lua_newtable(L);
  lua_Integer count = 0;
  for (const struct dirent *entry = readdir(folder); entry; entry = readdir(folder)) {
    const char *name = entry->d_name;
    if (strcmp(name, ".") == 0 || strcmp(name, "..") == 0) continue;
    struct stat status;
    bool is_folder = fstatat(dirfd(folder), name, &status, 0) == 0 && S_ISDIR(status.st_mode);
    lua_pushfstring(L, "%s%s", name, is_folder ? "/" : "");
    lua_rawseti(L, -2, ++count);
  }
  return 1;
}

// cli.list_folder(path) gives the names in a folder, those of folders with a "/" at the end. One
// that cannot be read has none.
static int list_folder(lua_State *L) {
  const char *path = luaL_checkstring(L, 1);
  lua_newtable(L);
  DIR *folder = opendir(path);
  if (!folder) return 1;
  lua_pushcfunction(L, push_entries);
  lua_pushlightuserdata(L, folder);
  int status = lua_pcall(L, 1, 1, 0);
  closedir(folder);
  return status == LUA_OK ? 1 : lua_error(L);
}

static void push_copy_of_globals(lua_State *L) {
  lua_newtable(L);
  lua_pushglobaltable(L);
  for (lua_pushnil(L); lua_next(L, -2);) {
    lua_pushvalue(L, -2);
    lua_insert(L, -2);
    lua_rawset(L, -5);
  }
  lua_pop(L, 1);
}

void open_parts(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"sources", list_sources},          {"attempt", attempt},
      {"create_private", create_private}, {"list_folder", list_folder},
      {"open_editor", open_editor},       {0}};
  lua_newtable(L);
  luaL_setfuncs(L, functions, 0);
  push_copy_of_globals(L);
  lua_newtable(L);
  lua_pushcclosure(L, load_part, 2);
  lua_setfield(L, -2, "load");
  lua_rawsetp(L, LUA_REGISTRYINDEX, &CLI_KEY);
}

// Upvalue: the part's name.
static int call_part(lua_State *L) {
  lua_rawgetp(L, LUA_REGISTRYINDEX, &CLI_KEY);
  lua_getfield(L, -1, "load");
  lua_replace(L, -2);
  lua_pushvalue(L, lua_upvalueindex(1));
  lua_call(L, 1, 1);
  lua_insert(L, 1);
  lua_call(L, lua_gettop(L) - 1, LUA_MULTRET);
  return lua_gettop(L);
}

void push_part(lua_State *L, const char *name) {
  lua_pushstring(L, name);
  lua_pushcclosure(L, call_part, 1);
}
