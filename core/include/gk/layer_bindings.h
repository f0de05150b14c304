// What gk's own layers need of the core, besides ops. Like gk/bindings.h, this is not part of the
// interface: gk.h does not include it, and any version may change it.
#ifndef GK_LAYER_BINDINGS_H
#define GK_LAYER_BINDINGS_H

#include "gk/tensor.h"

// A number that grows with each write in place to the tensor's storage, through any view of it.
GK_API uint64_t gk_tensor_version(const gk_tensor *t);

// Copy the state of a device's generator to or from `state`, an i64 vector of 2 on that device.
// Unlike gk_get_rng_state they stay on the device, so they do not wait and can be recorded.
GK_API gk_status gk_store_rng_state(gk_context *cx, gk_tensor *state);
GK_API gk_status gk_restore_rng_state(gk_context *cx, const gk_tensor *state);

#endif
