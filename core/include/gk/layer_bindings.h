// What gk's own layers need of the core, besides ops. Like gk/bindings.h, this is not part of the
// interface: gk.h does not include it, and any version may change it.
#ifndef GK_LAYER_BINDINGS_H
#define GK_LAYER_BINDINGS_H

#include "gk/rotary.h"

// A number that grows with each write in place to the tensor's storage, through any view of it.
GK_API uint64_t gk_tensor_version(const gk_tensor *t);

// Copy the state of a device's generator to or from `state`, an i64 vector of 2 on that device.
// Unlike gk_get_rng_state they stay on the device, so they do not wait and can be recorded.
GK_API gk_status gk_store_rng_state(gk_context *cx, gk_tensor *state);
GK_API gk_status gk_restore_rng_state(gk_context *cx, const gk_tensor *state);

// a + scale b, for float tensors of one shape, in one pass.
GK_API gk_status gk_add_scaled(gk_context *cx, const gk_tensor *a, const gk_tensor *b, double scale,
                               gk_tensor **y);

// gk_rotary of gk_rms_norm(x, weight, eps), in one pass and with no rounding between them. All of
// the features must turn. The axes of y lie in memory in the order of those of x.
GK_API gk_status gk_normed_rotary(gk_context *cx, const gk_tensor *x, int axis,
                                  const gk_rotary_options *options, const gk_tensor *weight,
                                  double eps, gk_tensor **y);

#endif
