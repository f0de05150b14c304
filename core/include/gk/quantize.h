// Quantised weights. A quantised tensor is [..., out, in], and its dtype is one of these formats.
// An element is the value of its code times the scale of its block. Blocks at an edge are smaller.
//
//   format       code   block        scale
//   GK_FP8       e4m3   128 by 128   an f32
//   GK_FP8_ROWS  e4m3   1 by 128     an f32
//   GK_MXFP4     e2m1   1 by 32      e8m0: a byte s, for 2^(s - 127)
//
// `out` and `in` are at most 2^30. In GK_MXFP4, `in` is a multiple of 32, and there are at most 7
// axes. gk_to moves such a tensor, and gk_cast and gk_copy copy it within its format. It has no
// views and no gradient, its strides mean nothing, and the order of its bytes is gk's own. Every
// function that does not say that it takes one refuses it.
#ifndef GK_QUANTIZE_H
#define GK_QUANTIZE_H

#include "gk/tensor.h"

GK_API bool gk_dtype_is_quantized(gk_dtype dtype);

// Rounds w, which is f32, f16 or bf16, to the nearest codes. In the two FP8 formats, a block's
// scale is its largest magnitude over 448. In GK_MXFP4 it is the least power of two that brings
// that magnitude under 7. A block with an infinity or a NaN becomes all NaN.
GK_API gk_status gk_quantize(gk_context *cx, const gk_tensor *w, gk_dtype format, gk_tensor **q);

// The elements, in f32, f16 or bf16.
GK_API gk_status gk_dequantize(gk_context *cx, const gk_tensor *q, gk_dtype dtype, gk_tensor **w);

// A quantised tensor from copies of the two arrays that a checkpoint has, and those arrays again,
// bit for bit. Scales of 16 bits are taken too. An even element of GK_MXFP4 has the low four bits.
//
//   format       codes, u8                 scales
//   GK_FP8       [..., out, in]            f32 [..., ceil(out / 128), ceil(in / 128)]
//   GK_FP8_ROWS  [..., out, in]            f32 [..., out, ceil(in / 128)]
//   GK_MXFP4     [..., out, in / 32, 16]   u8 [..., out, in / 32]
GK_API gk_status gk_quantized_new(gk_context *cx, const gk_tensor *codes, const gk_tensor *scales,
                                  gk_dtype format, gk_tensor **q);
GK_API gk_status gk_quantized_parts(gk_context *cx, const gk_tensor *q, gk_tensor **codes,
                                    gk_tensor **scales);

#endif
