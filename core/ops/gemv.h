// What ops need to call the small-batch kernels of ops/gemv/args.h, and the steps around a layer's
// product, which those kernels fuse and which otherwise run by themselves.
#ifndef GK_OPS_GEMV_H
#define GK_OPS_GEMV_H

#include "runtime/op.h"

// A pre-norm residual block around f is residual + scale f(rms_norm(x, norm, eps)). Either tensor
// may be NULL, and a scale of 0 stands for 1.
typedef struct {
  const gk_tensor *norm;
  double eps;
  const gk_tensor *residual;
  double scale;
} residual_block;

// Declares the block's tensors, and checks it for an x with an axis and a result of `shape`.
bool op_check_block(op_frame *op, const residual_block *block, const gk_tensor *x, gk_shape shape);

// Whether a kernel takes `rows` rows of `dtype` as the input of a product with `weights`
// [..., n, k], which have that dtype or are quantised.
bool gemv_suits(const op_frame *op, gk_dtype dtype, int64_t rows, const gk_tensor *weights);

// Runs the norm by itself and takes it out of the block, unless a GEMV follows that can fuse it.
// `weights` are that GEMV's, or NULL if there is none. Returns x, or its norm.
const gk_tensor *op_unfused_norm(op_frame *op, const gk_tensor *x, residual_block *block,
                                 const gk_tensor *weights);

// Whether the block changes f's result.
static inline bool block_has_tail(const residual_block *block) {
  return block->residual || (block->scale != 0 && block->scale != 1);
}

// Writes the block's result, given f's in any float dtype. The two may be one tensor.
void op_unfused_tail(op_frame *op, gk_tensor *out, const gk_tensor *f, const residual_block *block);

// The kernels' arguments, with copies of the small tensors that they cannot read where they lie.
// After a failure the results are not to be used.
gemv_input op_gemv_input(op_frame *op, const gk_tensor *x, const residual_block *block);
gemv_weights op_gemv_weights(op_frame *op, const gk_tensor *weights, const gk_tensor *bias);
gemv_output op_gemv_output(op_frame *op, gk_tensor *out, const residual_block *block);

// out [..., n] is the block around x [..., k] weight^T + bias, or around its SwiGLU if the weight
// has 2 n rows. For a weight that suits, and a norm that op_unfused_norm has left.
bool op_gemv(op_frame *op, gk_tensor *out, const gk_tensor *x, const gk_tensor *weight,
             const gk_tensor *bias, const residual_block *block);

// The rows of `t`, along its last axis.
static inline int64_t row_count(const gk_tensor *t) {
  return shape_product(t->shape, 0, t->shape.rank - 1);
}

#endif
