#include "ops/gemv.h"

#include <float.h>

#include "ops/elementwise/elementwise.h"
#include "ops/rowwise/rows.h"
#include "runtime/quantized.h"

// ---- The block ----

bool op_check_block(op_frame *op, const residual_block *block, const gk_tensor *x, gk_shape shape) {
  const gk_tensor *residual = block->residual;
  return op_check_norm(op, "norm", block->norm, x, block->eps) &&
         op_optional(op, "residual", residual, FLOAT_TYPES) &&
         (!residual || (op_same_dtype(op, "x", x, "residual", residual) &&
                        op_shape(op, "residual", residual, shape))) &&
         OP_REQUIRE(op, fabs(block->scale) <= FLT_MAX, "residual_scale must be finite, got %g",
                    block->scale);
}

static bool takes(const op_frame *op, gk_dtype dtype, int64_t rows, const gk_tensor *weights) {
  return gemv_takes(op->device->queue->shared_bytes, dtype, weights->dtype, rows,
                    shape_last(weights->shape));
}

const gk_tensor *op_unfused_norm(op_frame *op, const gk_tensor *x, residual_block *block,
                                 const gk_tensor *weights) {
  const gk_tensor *norm = block->norm;
  if (!op_ok(op) || !norm ||
      (weights && norm->dtype == x->dtype && takes(op, x->dtype, row_count(x) + 1, weights))) {
    return x;
  }
  block->norm = NULL;
  return op_rms_norm(op, x, norm, block->eps);
}

static float scale_of(const residual_block *block) {
  return block->scale != 0 ? (float)block->scale : 1;
}

void op_unfused_tail(op_frame *op, gk_tensor *out, const gk_tensor *f,
                     const residual_block *block) {
  gk_operand scale = {.number = gk_real(scale_of(block))};
  if (block->residual) {
    OP_MAP(op, REAL_ADD_SCALED, out, {block->residual}, {f}, scale);
  } else if (f != out || block_has_tail(block)) {
    OP_MAP(op, REAL_MUL, out, {f}, scale);
  }
}

// ---- The kernels' arguments ----

static bool lies_in_vectors(const gk_tensor *t) {
  return gk_tensor_is_contiguous(t) && (uintptr_t)t->data % 16 == 0;
}

bool gemv_suits(const op_frame *op, gk_dtype dtype, int64_t rows, const gk_tensor *weights) {
  return op_ok(op) && rows > 0 && takes(op, dtype, rows, weights) && row_count(weights) > 0 &&
         row_count(weights) <= 1 << 30 &&
         (dtype_is_quantized(weights->dtype) || lies_in_vectors(weights));
}

static const void *in_vectors(op_frame *op, const gk_tensor *t) {
  if (!t || lies_in_vectors(t)) return data_or_null(t);
  gk_tensor *copy = op_temporary(op, t->dtype, t->shape);
  return op_copy(op, copy, t) ? copy->data : NULL;
}

gemv_input op_gemv_input(op_frame *op, const gk_tensor *x, const residual_block *block) {
  if (!op_ok(op)) return (gemv_input){0};
  const void *data = in_vectors(op, x), *norm = in_vectors(op, block->norm);
  return (gemv_input){data,
                      norm,
                      x->dtype,
                      (int32_t)row_count(x),
                      (int32_t)shape_last(x->shape),
                      (float)block->eps};
}

gemv_weights op_gemv_weights(op_frame *op, const gk_tensor *weights, const gk_tensor *bias) {
  return (gemv_weights){dtype_is_quantized(weights->dtype) ? NULL : weights->data,
                        data_or_null(op_contiguous(op, bias)), bias ? bias->dtype : GK_F32,
                        tensor_quantized(weights)};
}

gemv_output op_gemv_output(op_frame *op, gk_tensor *out, const residual_block *block) {
  if (!op_ok(op)) return (gemv_output){0};
  return (gemv_output){out->data, data_or_null(op_contiguous(op, block->residual)), out->dtype,
                       (int32_t)shape_last(out->shape), scale_of(block)};
}

bool op_gemv(op_frame *op, gk_tensor *out, const gk_tensor *x, const gk_tensor *weight,
             const gk_tensor *bias, const residual_block *block) {
  gemv_args args = {op_gemv_input(op, x, block)};
  args.weights = op_gemv_weights(op, weight, bias);
  args.out = op_gemv_output(op, out, block);
  args.is_gated = row_count(weight) != args.out.n;
  return OP_RUN_ARGS(op, gemv, &args);
}
