// gk inside a Lua 5.4 state.
#ifndef GK_LUA_H
#define GK_LUA_H

#include "gk.h"

typedef struct lua_State lua_State;

// Pushes the gk module, as `require "gk"` does. All calls in one state share one context.
GK_API int luaopen_gk(lua_State *L);

#endif
