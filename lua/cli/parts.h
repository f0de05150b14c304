// The parts of the program that are written in Lua: lua/cli/*.lua, each compiled on first use.
#ifndef GK_CLI_PARTS_H
#define GK_CLI_PARTS_H

#include <lua.h>

// Call it before any user code runs. The parts keep the globals as they are now, so they go on
// working whatever a user assigns to `type` or `load`.
void open_parts(lua_State *L);

// Pushes a function that calls what lua/cli/NAME.lua returns.
void push_part(lua_State *L, const char *name);

#endif
