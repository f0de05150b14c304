// Tensors: strided views of shared, reference-counted storage.
#ifndef GK_TENSOR_H
#define GK_TENSOR_H

#include "gk/backward.h"
#include "gk/context.h"

// "f32", "bf16" and so on; NULL for a value that is no dtype.
GK_API const char *gk_dtype_name(gk_dtype dtype);
GK_API size_t gk_dtype_size(gk_dtype dtype);  // 0 for a format of gk/quantize.h

// A contiguous tensor whose elements are not yet written. `*out` is never a destination.
GK_API gk_status gk_empty(gk_context *cx, gk_device device, gk_dtype dtype, gk_shape shape,
                          gk_tensor **out);

GK_API gk_tensor *gk_tensor_retain(const gk_tensor *t);
GK_API void gk_tensor_release(gk_tensor *t);  // NULL is ignored

GK_API gk_context *gk_tensor_context(const gk_tensor *t);
GK_API gk_dtype gk_tensor_dtype(const gk_tensor *t);
GK_API gk_device gk_tensor_device(const gk_tensor *t);
GK_API const gk_shape *gk_tensor_shape(const gk_tensor *t);
GK_API const int64_t *gk_tensor_strides(const gk_tensor *t);  // in elements
GK_API int64_t gk_tensor_numel(const gk_tensor *t);
GK_API size_t gk_tensor_nbytes(const gk_tensor *t);  // of a contiguous copy, with any scales
GK_API bool gk_tensor_is_contiguous(const gk_tensor *t);

// The address of the first element, on the tensor's device.
GK_API void *gk_tensor_data(const gk_tensor *t);

// Copy all elements, in row-major order and in the tensor's dtype, from or to host memory.
// `bytes` must be their size. Reading waits for the device. After writing, `source` may be reused
// at once; to allow that, a write of over 256,000 bytes of pinned or managed memory waits too.
GK_API gk_status gk_tensor_write(gk_context *cx, gk_tensor *t, const void *source, size_t bytes);
GK_API gk_status gk_tensor_read(gk_context *cx, const gk_tensor *t, void *target, size_t bytes);

// ---- Views. They share the storage of `t`, and `*out` is never a destination. ----

GK_API gk_status gk_narrow(gk_context *cx, const gk_tensor *t, int axis, int64_t first,
                           int64_t length, gk_tensor **out);

// One position of an axis, without that axis.
GK_API gk_status gk_select(gk_context *cx, const gk_tensor *t, int axis, int64_t position,
                           gk_tensor **out);

GK_API gk_status gk_transpose(gk_context *cx, const gk_tensor *t, int axis_a, int axis_b,
                              gk_tensor **out);

// Axis i of the result is axis `order[i]` of `t`.
GK_API gk_status gk_permute(gk_context *cx, const gk_tensor *t, const int *order, int count,
                            gk_tensor **out);

// `t` broadcast to `shape`. A view that repeats elements cannot be written to.
GK_API gk_status gk_expand(gk_context *cx, const gk_tensor *t, gk_shape shape, gk_tensor **out);

// One size may be -1. The result is a view where the strides allow, else a copy.
GK_API gk_status gk_reshape(gk_context *cx, const gk_tensor *t, gk_shape shape, gk_tensor **out);

// `t` itself if it is contiguous, else a copy.
GK_API gk_status gk_contiguous(gk_context *cx, const gk_tensor *t, gk_tensor **out);

// `t` itself if it has this device and dtype, else a copy.
GK_API gk_status gk_to(gk_context *cx, const gk_tensor *t, gk_device device, gk_dtype dtype,
                       gk_tensor **out);

// ---- Copies ----

// Writes `source`, broadcast and converted, into `target`. The two may overlap, or lie on
// different devices. A float becomes an integer by truncation, saturating, with NaN as 0.
GK_API gk_status gk_copy(gk_context *cx, gk_tensor *target, const gk_tensor *source);

GK_API gk_status gk_fill(gk_context *cx, gk_tensor *target, gk_scalar value);

// A contiguous copy of `x` in `dtype`. Gradients: x.
GK_API gk_status gk_cast(gk_context *cx, const gk_tensor *x, gk_dtype dtype, gk_tensor **y,
                         gk_saved **saved);

#endif
