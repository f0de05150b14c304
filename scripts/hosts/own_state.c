// A host that has a Lua state already. It adds gk, and functions that give and take tensors.
#include <gk_lua.h>
#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>
#include <stdio.h>
#include <stdlib.h>

static const char SCRIPT[] =
    "local gk = require 'gk'\n"
    "report(gk.relu(readings()):sum())";

static float samples[] = {3, -1, 4, -1, 5};
static gk_tensor *samples_tensor;
static float reported;

// Lua takes a reference of its own.
static int readings(lua_State *L) {
  gk_lua_push_tensor(L, samples_tensor);
  return 1;
}

// The argument is borrowed, so there is nothing to release.
static int report(lua_State *L) {
  gk_context *cx = gk_lua_context(L);
  if (gk_tensor_read(cx, gk_lua_check_tensor(L, 1), &reported, sizeof reported) != GK_OK) {
    return luaL_error(L, "%s", gk_last_error(cx));
  }
  return 0;
}

static int run(lua_State *L) {
  luaL_openlibs(L);
  luaL_requiref(L, "gk", luaopen_gk, 0);
  gk_context *cx = gk_lua_context(L);
  gk_buffer buffer = {.data = samples, .dtype = GK_F32, .shape = {1, {5}}, .read_only = true};
  if (gk_tensor_from_buffer(cx, &buffer, &samples_tensor) != GK_OK) {
    return luaL_error(L, "%s", gk_last_error(cx));
  }
  lua_register(L, "readings", readings);
  lua_register(L, "report", report);
  return luaL_dostring(L, SCRIPT) ? lua_error(L) : 0;
}

int main(void) {
  lua_State *L = luaL_newstate();
  if (!L) return EXIT_FAILURE;
  lua_pushcfunction(L, run);
  if (lua_pcall(L, 0, 0, 0) == LUA_OK) {
    printf("the positive readings add up to %g\n", reported);
  } else {
    fprintf(stderr, "%s\n", lua_tostring(L, -1));
  }
  lua_close(L);
  gk_tensor_release(samples_tensor);  // the context goes with its last tensor
  return reported == 12 ? EXIT_SUCCESS : EXIT_FAILURE;
}
