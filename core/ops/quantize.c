// Quantised tensors from and to floats, and from and to the arrays that checkpoints have.
#include "runtime/quantized.h"

static int64_t matrices_of(const gk_tensor *t) {
  return shape_product(t->shape, 0, t->shape.rank - 2);
}

// From row to row, if the rows of all matrices are evenly spaced and each is contiguous; else -1.
static int64_t row_pitch(const gk_tensor *w) {
  gk_tensor rows = {.shape = shape_without(w->shape, w->shape.rank - 1)};
  memcpy(rows.stride, w->stride, sizeof rows.stride);
  walk runs = WALK(rows.shape, &rows);
  bool is_even = runs.rank == 1 && runs.count > 1 && w->stride[rows.shape.rank] == 1;
  return is_even ? runs.operand[0].stride[0] : -1;
}

gk_status gk_quantize(gk_context *cx, const gk_tensor *w, gk_dtype format, gk_tensor **q) {
  op_frame op = op_begin(cx, "quantize");
  if (!op_input(&op, "w", w, FLOAT_TYPES) || !op_dtype(&op, "format", format, QUANTIZED_TYPES) ||
      !op_quantized_shape(&op, "w", format, w->shape)) {
    return op_end(&op);
  }
  gk_tensor *out = op_result(&op, "q", q, format, w->shape);
  if (gk_tensor_numel(w) == 0) return op_end(&op);
  int64_t pitch = row_pitch(w);
  const gk_tensor *in = pitch < 0 ? op_contiguous(&op, w) : w;
  OP_RUN(&op, quantize, .to = tensor_quantized(out), .matrices = matrices_of(w), .x = in->data,
         .dtype = w->dtype, .pitch = pitch < 0 ? shape_last(w->shape) : pitch);
  return op_end(&op);
}

gk_status gk_dequantize(gk_context *cx, const gk_tensor *q, gk_dtype dtype, gk_tensor **w) {
  op_frame op = op_begin(cx, "dequantize");
  if (!op_input(&op, "q", q, QUANTIZED_TYPES) || !op_dtype(&op, "dtype", dtype, FLOAT_TYPES)) {
    return op_end(&op);
  }
  gk_tensor *out = op_result(&op, "w", w, dtype, q->shape);
  if (gk_tensor_numel(q) == 0) return op_end(&op);
  OP_RUN(&op, dequantize, tensor_quantized(q), matrices_of(q), out->data, dtype);
  return op_end(&op);
}

static bool check_codes(op_frame *op, const gk_tensor *codes, gk_dtype format, gk_shape *shape) {
  const char *lack = shape_from_codes(format, codes->shape, shape);
  return OP_REQUIRE(op, !lack, "codes must %s, got shape %s", lack, SHAPE_TEXT(codes->shape));
}

gk_status gk_quantized_new(gk_context *cx, const gk_tensor *codes, const gk_tensor *scales,
                           gk_dtype format, gk_tensor **q) {
  op_frame op = op_begin(cx, "quantized");
  gk_shape shape;
  if (!op_dtype(&op, "format", format, QUANTIZED_TYPES) ||
      !op_input(&op, "codes", codes, TYPE(GK_U8)) ||
      !op_input(&op, "scales", scales, format == GK_MXFP4 ? TYPE(GK_U8) : FLOAT_TYPES) ||
      !check_codes(&op, codes, format, &shape) ||
      !op_shape(&op, "scales", scales, scales_shape(format, shape))) {
    return op_end(&op);
  }
  gk_tensor *out = op_result(&op, "q", q, format, shape);
  op_clear_padding(&op, out);
  op_copy(&op, op_codes(&op, out), codes);
  op_copy(&op, op_scales(&op, out), scales);
  if (format == GK_MXFP4) op_reorder_codes(&op, op_codes(&op, out));
  return op_end(&op);
}

gk_status gk_quantized_parts(gk_context *cx, const gk_tensor *q, gk_tensor **codes,
                             gk_tensor **scales) {
  op_frame op = op_begin(cx, "parts");
  op_input(&op, "q", q, QUANTIZED_TYPES);
  const gk_tensor *own_codes = op_codes(&op, q), *own_scales = op_scales(&op, q);
  if (!op_ok(&op)) return op_end(&op);
  gk_tensor *out_codes = op_result(&op, "codes", codes, GK_U8, own_codes->shape);
  gk_tensor *out_scales = op_result(&op, "scales", scales, own_scales->dtype, own_scales->shape);
  if (!op_ok(&op)) return op_end(&op);
  bool is_misaligned = q->dtype == GK_MXFP4 && (uintptr_t)out_codes->data % 16 != 0;
  gk_tensor *staged = is_misaligned ? op_temporary(&op, GK_U8, own_codes->shape) : out_codes;
  op_copy(&op, staged, own_codes);
  if (q->dtype == GK_MXFP4) op_reorder_codes(&op, staged);
  if (is_misaligned) op_copy(&op, out_codes, staged);
  op_copy(&op, out_scales, own_scales);
  return op_end(&op);
}
