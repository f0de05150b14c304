#include "ops/gemm/gemm.h"

#include "ops/elementwise/elementwise.h"

bool op_activation(op_frame *op, gk_activation act) {
  return OP_REQUIRE(op, (unsigned)act <= GK_ACT_GELU, "act is %d, which is no activation",
                    (int)act);
}

bool op_weight(op_frame *op, const char *name, const gk_tensor *weight, const char *x_name,
               const gk_tensor *x) {
  return op_input(op, name, weight, FLOAT_TYPES + QUANTIZED_TYPES) &&
         (dtype_is_quantized(weight->dtype) || op_same_dtype(op, x_name, x, name, weight));
}

bool op_operands(op_frame *op, const char *x_name, const gk_tensor *x, const char *name,
                 const gk_tensor *weight, bool trans_b) {
  bool is_rounded = x && x->dtype == GK_FP8_ROWS;
  return op_input(op, x_name, x, is_rounded ? TYPE(GK_FP8_ROWS) : FLOAT_TYPES) &&
         OP_REQUIRE(op, !is_rounded || !weight || (weight->dtype == GK_FP8 && trans_b),
                    "%s is fp8_rows, so %s must be fp8 with trans_b, got %s %s it", x_name, name,
                    gk_dtype_name(weight->dtype), trans_b ? "with" : "without") &&
         op_weight(op, name, weight, x_name, x);
}

// The distance from row to row, or -1 if `t` is no matrix of dense rows.
static int64_t pitch_of(const gk_tensor *t) {
  int last = t->shape.rank - 1;
  int64_t cols = t->shape.size[last];
  if (gk_tensor_is_contiguous(t)) return cols;
  if (cols > 1 && t->stride[last] != 1) return -1;
  int64_t pitch = cols, rows = 1;
  for (int axis = last - 1; axis >= 0; rows *= t->shape.size[axis--]) {
    if (t->shape.size[axis] == 1) continue;
    if (rows == 1) pitch = t->stride[axis];
    if (t->stride[axis] != pitch * rows) return -1;
  }
  return pitch >= cols ? pitch : -1;
}

const gk_tensor *op_dense_rows(op_frame *op, const gk_tensor *t) {
  return op_ok(op) && pitch_of(t) >= 0 ? t : op_contiguous(op, t);
}

matrix op_matrix(op_frame *op, const char *name, const gk_tensor *t) {
  if (!op_ok(op)) return (matrix){0};
  int64_t rows = shape_product(t->shape, 0, t->shape.rank - 1), cols = shape_last(t->shape);
  if (!OP_REQUIRE(op, rows <= MAX_GEMM_SIZE && cols <= MAX_GEMM_SIZE,
                  "%s has shape %s; the most rows or columns are %d", name, SHAPE_TEXT(t->shape),
                  MAX_GEMM_SIZE)) {
    return (matrix){0};
  }
  if (dtype_is_quantized(t->dtype)) return (matrix){NULL, cols, (int32_t)rows, (int32_t)cols};
  t = op_dense_rows(op, t);
  return t ? (matrix){t->data, pitch_of(t), (int32_t)rows, (int32_t)cols} : (matrix){0};
}

matrix op_gathered(op_frame *op, const char *name, const gk_tensor *t, const gk_tensor *index) {
  matrix x = op_matrix(op, name, t);
  if (!op_ok(op)) return x;
  x.gather = index->data;
  x.rows = (int32_t)index->shape.size[0];
  return x;
}

gemm_output output_of(const gk_tensor *t) {
  if (!t) return (gemm_output){0};
  int64_t n = shape_last(t->shape);
  return (gemm_output){.data = t->data, .pitch = n, .n = (int32_t)n};
}

void op_set_bias(op_frame *op, gemm_output *out, const gk_tensor *bias) {
  out->bias = data_or_null(op_contiguous(op, bias));
  if (bias) out->bias_dtype = bias->dtype;
}

const gk_tensor *op_rounded(op_frame *op, matrix x, gk_dtype dtype) {
  gk_tensor *rounded = op_temporary(op, GK_FP8_ROWS, SHAPE(x.rows, x.cols));
  if (x.rows > 0 && x.cols > 0) {
    OP_RUN(op, quantize, tensor_quantized(rounded), 1, x.data, dtype, x.pitch, x.gather);
  }
  return rounded;
}

// Rows in GK_FP8_ROWS share no scales, so a stack of such matrices is one tall matrix.
static quantized tall_matrix(const gk_tensor *t) {
  if (!t || t->dtype != GK_FP8_ROWS) return (quantized){0};
  quantized q = tensor_quantized(t);
  q.rows = (int32_t)shape_product(t->shape, 0, t->shape.rank - 1);
  return q;
}

// With an empty weight a kernel reads neither operand.
gemm_formats formats_of(const gk_tensor *a, const gk_tensor *b, const gk_tensor *out) {
  if (!b || gk_tensor_numel(b) == 0) return (gemm_formats){0};
  return (gemm_formats){.a = tall_matrix(a), .b = tensor_quantized(b), .out = tall_matrix(out)};
}

bool op_grouped_gemm(op_frame *op, gemm_kind kind, partition groups, gemm_problem p,
                     gemm_formats formats) {
  return OP_RUN(op, grouped_gemm, kind, p,
                groups.by_size ? (int32_t)groups.by_size->shape.size[0] : 1,
                data_or_null(groups.offsets), data_or_null(groups.by_size), formats);
}

bool op_times_weight(op_frame *op, gemm_kind kind, partition groups, gemm_problem p,
                     const gk_tensor *x, const gk_tensor *weight, bool may_round) {
  if (!op_ok(op)) return false;
  if (may_round && kind.form == FORM_NT && takes_rounded(weight) && dtype_is_float(x->dtype)) {
    x = op_rounded(op, p.a, x->dtype);
    p.a = op_matrix(op, "x", x);
  }
  return op_grouped_gemm(op, kind, groups, p, formats_of(x, weight, NULL));
}

bool op_weight_gradient(op_frame *op, gk_dtype dtype, partition groups, matrix a, matrix b,
                        gk_tensor *dw, bool add, bool tf32) {
  gemm_kind kind = {dtype, FORM_TN, add ? EPILOGUE_ADD : EPILOGUE_STORE, .tf32 = tf32};
  return op_grouped_gemm(op, kind, groups, (gemm_problem){a, b, output_of(dw)}, (gemm_formats){0});
}

const gk_tensor *op_before_activation(op_frame *op, gk_activation act, const gk_tensor *dy,
                                      const gk_tensor *raw) {
  if (act == GK_ACT_NONE) return dy;
  gk_tensor *dz = op_temporary(op, dy->dtype, dy->shape);
  if (dz) op_activation_backward(op, act, dz, dy, raw);
  return dz;
}
