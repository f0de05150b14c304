// A C++ host with its own Lua state. It runs the script that its argument names.
#include <gk_lua.h>

#include <iostream>
#include <lua.hpp>
#include <memory>

int main(int argc, char **argv) {
  if (argc != 2) return 1;
  std::unique_ptr<lua_State, decltype(&lua_close)> state(luaL_newstate(), lua_close);
  lua_State *L = state.get();
  luaL_openlibs(L);
  luaL_requiref(L, "gk", luaopen_gk, 0);
  if (luaL_dofile(L, argv[1]) == LUA_OK) return 0;
  std::cerr << "gk " << gk_version() << ": " << lua_tostring(L, -1) << '\n';
  return 1;
}
