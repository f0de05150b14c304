// The dense batched GEMM as a step of another op.
#ifndef GK_OPS_MATMUL_H
#define GK_OPS_MATMUL_H

#include "runtime/op.h"

// `out` [..., M, N] becomes, or with `add` grows by, a [..., M, K] times b [..., K, N]. The three
// are stacks of equal rank. An operand is shared along a leading axis where its size is 1, and
// where that of `out` is, the results are summed. a and b have one float dtype and any strides.
// `out` is contiguous, overlaps neither, and has their dtype or f32; with `add`, f32.
bool op_matmul(op_frame *op, gk_tensor *out, const gk_tensor *a, const gk_tensor *b, bool add);

// `out` [..., N] = x [..., K] weight [N, K]^T + bias, under the same rules. With a bias, all four
// have one dtype. Or the weight is quantised: then `out` has x's dtype, the bias any, and `fp8` is
// matmul's option.
bool op_linear(op_frame *op, gk_tensor *out, const gk_tensor *x, const gk_tensor *weight,
               const gk_tensor *bias, bool fp8);

#endif
