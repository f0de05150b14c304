// A rotation as the option of another op.
#ifndef GK_BIND_OPS_ROTARY_H
#define GK_BIND_OPS_ROTARY_H

#include "bind/bind.h"

// Reads the option `rotary`, and returns whether it asks for a rotation: it is nil, a boolean, or a
// table with gk.rotary's base, features, frequencies, interleaved and scale.
bool arg_rotation(call *c, int index, gk_rotary_options *options);

#endif
