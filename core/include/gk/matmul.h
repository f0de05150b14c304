// Dense batched GEMM, and a linear layer with the steps around it.
#ifndef GK_MATMUL_H
#define GK_MATMUL_H

#include "gk/options.h"
#include "gk/tensor.h"

typedef struct {
  bool trans_a, trans_b;  // swap the operand's last two axes first
  bool tf32;              // a GPU may round f32 operands to TF32, in backward too
  const gk_tensor *bias;  // [N], added to every row before the result is rounded; may be NULL

  // A flag: where b is GK_FP8 and transposed, the forward pass may round a to GK_FP8_ROWS, for
  // FP8 tensor cores. The kernel for up to 8 rows of 16 bits does not.
  int64_t fp8;
} gk_matmul_options;

// a [..., M, K] times b [..., K, N] gives y [..., M, N], summed in f32. The two have one float
// dtype, and their leading axes broadcast. With one axis, a is a row and b a column, and y lacks M
// or N. The first call on a device loads its BLAS. Gradients: a, b, bias.
//
// b may instead be one quantised matrix (gk/quantize.h), which has no gradient; the bias may then
// have any float dtype. If that b is GK_FP8 and transposed, a may be GK_FP8_ROWS, and y is bf16.
GK_WITH_OPTIONS(gk_matmul, (cx, a, b, options, y, saved), gk_context *cx, const gk_tensor *a,
                const gk_tensor *b, const gk_matmul_options *options, gk_tensor **y,
                gk_saved **saved);

// Each tensor may be NULL.
typedef struct {
  const gk_tensor *bias;  // one for each row of the weight, in any float dtype
  int64_t swiglu;  // a flag: the weight is [2 N, K], with the gates' rows first, and f is SwiGLU
  const gk_tensor *norm;      // [K], in any float dtype: the weight of an RMSNorm of x
  double eps;                 // of the norm, taken as it is. The usual one is 1e-5
  const gk_tensor *residual;  // of y's shape and dtype
  double residual_scale;      // 0 for 1
  int64_t fp8;                // as in gk_matmul_options
} gk_fused_linear_options;

// y [..., N] = residual + residual_scale f(rms_norm(x [..., K]) weight [N, K]^T + bias). x, the
// weight and y have one float dtype, unless the weight is quantised. Up to 8 rows of 16 bits take
// one kernel. There is no backward pass.
GK_WITH_OPTIONS(gk_fused_linear, (cx, x, weight, options, y), gk_context *cx, const gk_tensor *x,
                const gk_tensor *weight, const gk_fused_linear_options *options, gk_tensor **y);

#endif
