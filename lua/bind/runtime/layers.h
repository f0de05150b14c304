// Where the forward and backward protocol meets gk.nn. ops/layers.c defines these.
#ifndef GK_BIND_RUNTIME_LAYERS_H
#define GK_BIND_RUNTIME_LAYERS_H

#include "bind/bind.h"

// Call it after an op's forward, whose `count` results are on top of the stack. During a plain call
// of a layer, it lets gk.nn replace the ctx among them.
void offer_ctx(lua_State *L, int count);

// Whether the value is what layer:grad gives for a frozen parameter.
bool is_frozen_gradient(lua_State *L, int index);

#endif
