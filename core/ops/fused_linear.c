// A linear layer with the steps around it, for inference: one GEMV for a few rows, and otherwise a
// kernel for each step.
#include "ops/gemm/gemm.h"
#include "ops/gemv.h"
#include "ops/matmul.h"
#include "ops/routing/routing.h"

static bool check_linear(op_frame *op, const gk_tensor *x, const gk_tensor *weight,
                         const gk_fused_linear_options *o) {
  if (!op_input(op, "x", x, FLOAT_TYPES) || !op_weight(op, "weight", weight, "x", x) ||
      !op_optional(op, "bias", o->bias, FLOAT_TYPES) ||
      !OP_REQUIRE(op, x->shape.rank > 0, "x must have at least one axis, got shape []") ||
      !op_rank(op, "weight", weight, 2)) {
    return false;
  }
  int64_t rows = weight->shape.size[0];
  return op_shape(op, "weight", weight, SHAPE(rows, shape_last(x->shape))) &&
         (!o->bias || op_shape(op, "bias", o->bias, SHAPE(rows))) &&
         OP_REQUIRE(op, !o->swiglu || rows % 2 == 0,
                    "with swiglu, weight must have an even number of rows, got shape %s",
                    SHAPE_TEXT(weight->shape));
}

static void run_steps(op_frame *op, gk_tensor *out, const gk_tensor *x, const gk_tensor *weight,
                      const gk_fused_linear_options *o, const residual_block *block) {
  if (!op_ok(op)) return;
  // The BLAS adds only a bias of its own dtype. Any other is added to the sums in f32.
  bool is_wide = o->bias && o->bias->dtype != x->dtype && !dtype_is_quantized(weight->dtype);
  gk_dtype dtype = is_wide ? GK_F32 : x->dtype;
  gk_shape shape = x->shape;
  shape.size[shape.rank - 1] = weight->shape.size[0];
  gk_tensor *f = is_wide || o->swiglu ? op_temporary(op, dtype, shape) : out;
  op_linear(op, f, x, weight, is_wide ? NULL : o->bias, o->fp8);
  if (is_wide) op_add(op, f, o->bias);
  if (o->swiglu) {
    const gk_tensor *h = f;
    f = is_wide ? op_temporary(op, dtype, out->shape) : out;
    op_swiglu(op, (swiglu_form){0}, f, h, NULL);
  }
  op_unfused_tail(op, out, f, block);
}

gk_status gk_fused_linear_sized(gk_context *cx, const gk_tensor *x, const gk_tensor *weight,
                                const gk_fused_linear_options *options, gk_tensor **y,
                                size_t options_size) {
  op_frame op = op_begin(cx, "fused_linear");
  gk_fused_linear_options o = OP_OPTIONS(&op, gk_fused_linear_options, options, options_size);
  if (!check_linear(&op, x, weight, &o)) return op_end(&op);
  residual_block block = {o.norm, o.eps, o.residual, o.residual_scale};
  gk_shape shape = x->shape;
  shape.size[shape.rank - 1] = weight->shape.size[0] / (o.swiglu ? 2 : 1);
  op_check_block(&op, &block, x, shape);
  gk_tensor *out = op_result(&op, "y", y, x->dtype, shape);
  bool is_gemv = row_count(x) <= GEMV_ROWS && gemv_suits(&op, x->dtype, row_count(x), weight);
  x = op_unfused_norm(&op, x, &block, is_gemv ? weight : NULL);
  if (is_gemv) {
    op_gemv(&op, out, x, weight, o.bias, &block);
  } else {
    run_steps(&op, out, x, weight, &o, &block);
  }
  return op_end(&op);
}
