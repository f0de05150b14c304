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

// A number that grows whenever an op draws from one of the context's generators.
GK_API uint64_t gk_draw_count(const gk_context *cx);

// Reading a small integer tensor a step behind, so that the device need not wait for the host.
// gk_start_read queues a copy of the elements as they are at this point of the stream, and cannot
// be recorded. The wait ends when that copy does, and fails as a sync would. Its `values` are in
// row-major order, and last until the release, which may come at any time on the context's thread.
typedef struct gk_pending_read gk_pending_read;
GK_API gk_status gk_start_read(gk_context *cx, const gk_tensor *t, gk_pending_read **out);
GK_API gk_status gk_pending_read_wait(gk_pending_read *read, const int64_t **values,
                                      int64_t *count);
GK_API void gk_pending_read_release(gk_pending_read *read);

// a + scale b, for float tensors of one shape, in one pass.
GK_API gk_status gk_add_scaled(gk_context *cx, const gk_tensor *a, const gk_tensor *b, double scale,
                               gk_tensor **y);

// gk_rotary of gk_rms_norm(x, weight, eps), in one pass and with no rounding between them. All of
// the features must turn. The axes of y lie in memory in the order of those of x.
GK_API gk_status gk_normed_rotary(gk_context *cx, const gk_tensor *x, int axis,
                                  const gk_rotary_options *options, const gk_tensor *weight,
                                  double eps, gk_tensor **y);

#endif
