// Quantised tensors: those whose dtype is a format of common/quantized.h. Such a tensor is the
// whole of its storage, which holds the codes and then the scales. Its strides mean nothing.
//
// op_temporary and op_result make one, op_copy copies one to another of its format and shape, and
// op_contiguous leaves it as it is. op_view refuses it, as does an op that does not list its dtype.
#ifndef GK_RUNTIME_QUANTIZED_H
#define GK_RUNTIME_QUANTIZED_H

#include "common/quantized.h"
#include "runtime/op.h"

// For ops that only move bytes.
#define MOVABLE_TYPES (0 ALL_DTYPES(OR_TYPE) QUANTIZED_DTYPES(OR_TYPE))

// What kernels take. All zeros for a plain tensor, and for NULL.
quantized tensor_quantized(const gk_tensor *t);

// Whether the format can hold `name`, which has this valid shape.
bool op_quantized_shape(op_frame *op, const char *name, gk_dtype format, gk_shape shape);

// The size of the storage, for a shape that has passed that check.
size_t quantized_bytes(gk_dtype format, gk_shape shape);

// Refuses a quantised tensor, for an op that looks at elements or strides before op_input does.
bool op_plain(op_frame *op, const char *name, const gk_tensor *t);

// Refuses to convert `t` to `dtype` if they differ and either is quantised.
bool op_same_format(op_frame *op, gk_dtype dtype, const gk_tensor *t);

// `t` itself if it is plain, and else its storage as a vector of i32, to be moved unread.
gk_tensor *op_words(op_frame *op, const gk_tensor *t);

// The shapes in which checkpoints have the two arrays: see gk/quantize.h.
gk_shape codes_shape(gk_dtype format, gk_shape shape);
gk_shape scales_shape(gk_dtype format, gk_shape shape);

// The inverse of codes_shape. If there is none, it returns the end of "the codes must ...".
const char *shape_from_codes(gk_dtype format, gk_shape codes, gk_shape *shape);

// Strided views of the arrays in those shapes, without the padding. e2m1 codes are in the order
// that they have in memory.
gk_tensor *op_codes(op_frame *op, const gk_tensor *t);
gk_tensor *op_scales(op_frame *op, const gk_tensor *t);

// Comes before writing a new tensor through those views.
bool op_clear_padding(op_frame *op, gk_tensor *t);

// Turns e2m1 codes from their order in checkpoints into that in memory, or back. They are
// contiguous, and start on 16 bytes.
bool op_reorder_codes(op_frame *op, gk_tensor *codes);

#endif
