// Dense batched GEMM, and a linear layer with the steps around it.
#ifndef GK_MATMUL_H
#define GK_MATMUL_H

#include "gk/options.h"
#include "gk/tensor.h"

typedef struct {
  bool trans_a, trans_b;  // swap the operand's last two axes first
  bool tf32;              // a GPU may round f32 operands to TF32, in backward too
  const gk_tensor *bias;  // [N], added to every row before the result is rounded; may be NULL
} gk_matmul_options;

// a [..., M, K] times b [..., K, N] gives y [..., M, N], summed in f32. The two have one float
// dtype, and their leading axes broadcast. With one axis, a is a row and b a column, and y lacks M
// or N. The first call on a device loads its BLAS. Gradients: a, b, bias.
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
} gk_fused_linear_options;

// y [..., N] = residual + residual_scale f(rms_norm(x [..., K]) weight [N, K]^T + bias). x, the
// weight and y have one float dtype. Up to 8 rows of 16 bits take one kernel. There is no backward
// pass.
GK_WITH_OPTIONS(gk_fused_linear, (cx, x, weight, options, y), gk_context *cx, const gk_tensor *x,
                const gk_tensor *weight, const gk_fused_linear_options *options, gk_tensor **y);

#endif
