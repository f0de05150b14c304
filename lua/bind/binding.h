// What protocol.c needs of binding.c, to give one binding several entry points.
#ifndef GK_BIND_BINDING_H
#define GK_BIND_BINDING_H

#include "bind/bind.h"

typedef enum { AS_FUNCTION, AS_CALL, AS_FORWARD } entry_point;

// Pushes the binding as a Lua function whose messages start with `name`.
void push_entry(lua_State *L, const binding *b, const char *name, entry_point entry);

// "sparse.exp" goes under "exp".
const char *key_of(const binding *b);

#endif
