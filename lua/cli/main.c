#include <lauxlib.h>
#include <lualib.h>

#include "gk_lua.h"

int main(int argc, char **argv) {
  lua_State *L = luaL_newstate();
  luaL_openlibs(L);
  luaL_requiref(L, "gk", luaopen_gk, 1);
  int failed = argc < 2 || luaL_dofile(L, argv[1]);
  if (failed) fprintf(stderr, "%s\n", lua_tostring(L, -1));
  lua_close(L);
  return failed;
}
