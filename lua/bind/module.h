// The Lua half of the module, as C code reaches it.
#ifndef GK_BIND_MODULE_H
#define GK_BIND_MODULE_H

#include "bind/bind.h"

// Pushes what lua/gk/NAME.lua returns. The file runs once in a state.
void push_source_result(lua_State *L, const char *name);

#endif
