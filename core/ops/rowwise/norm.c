// LayerNorm, and RMSNorm, which is the same without the mean and the bias.
#include <float.h>

#include "ops/rowwise/rows.h"

typedef struct {
  const gk_tensor *dy;
  grad_slot dx, dweight, dbias;
  const gk_tensor *x, *weight, *moments;
  bool centred;
} norm_slots;

static void norm_backward(op_frame *op, void *state) {
  const norm_slots *slots = state;
  const gk_tensor *x = op_contiguous(op, slots->x);
  const gk_tensor *weight = op_contiguous(op, slots->weight);
  const gk_tensor *dy = op_contiguous(op, slots->dy);
  OP_RUN(op, row_norm_backward, .rows = layout_of_rows(x), .centred = slots->centred, .x = x->data,
         .dy = dy->data, .moments = slots->moments->data, .weight = columns_of(weight),
         .dweight = column_gradient(slots->dweight), .dbias = column_gradient(slots->dbias),
         .dx = data_or_null(slots->dx.tensor));
}

static bool check_columns(op_frame *op, const char *name, const gk_tensor *t, const gk_tensor *x) {
  return op_optional(op, name, t, FLOAT_TYPES) &&
         (!t || op_shape(op, name, t, SHAPE(shape_last(x->shape))));
}

bool op_check_norm(op_frame *op, const char *name, const gk_tensor *weight, const gk_tensor *x,
                   double eps) {
  return check_columns(op, name, weight, x) &&
         OP_REQUIRE(op, eps >= 0 && eps <= FLT_MAX, "eps must be finite and not negative, got %g",
                    eps);
}

const gk_tensor *op_rms_norm(op_frame *op, const gk_tensor *x, const gk_tensor *weight,
                             double eps) {
  const gk_tensor *in = op_contiguous(op, x), *scale = op_contiguous(op, weight);
  gk_tensor *out = op_temporary(op, x->dtype, x->shape);
  OP_RUN(op, row_norm, .rows = layout_of_rows(x), .eps = (float)eps, .x = in->data,
         .weight = columns_of(scale), .y = out->data);
  return out;
}

static gk_status norm(gk_context *cx, bool centred, const gk_tensor *x, const gk_tensor *weight,
                      const gk_tensor *bias, double eps, gk_tensor **y, gk_saved **saved) {
  op_frame op = op_begin(cx, centred ? "layer_norm" : "rms_norm");
  if (!op_input(&op, "x", x, FLOAT_TYPES) ||
      !OP_REQUIRE(&op, x->shape.rank > 0, "x must have an axis to normalise, got shape []") ||
      !op_check_norm(&op, "weight", weight, x, eps) || !check_columns(&op, "bias", bias, x)) {
    return op_end(&op);
  }
  row_layout rows = layout_of_rows(x);
  const gk_tensor *in = op_contiguous(&op, x);
  const gk_tensor *scale = op_contiguous(&op, weight), *shift = op_contiguous(&op, bias);
  gk_tensor *out = op_result(&op, "y", y, x->dtype, x->shape);
  gk_tensor *moments = saved ? OP_PER_ROW(&op, row_moments, rows.count) : NULL;
  OP_RUN(&op, row_norm, .rows = rows, .centred = centred, .eps = (float)eps, .x = in->data,
         .weight = columns_of(scale), .bias = columns_of(shift), .moments = data_or_null(moments),
         .y = out->data);
  norm_slots *slots = op_save(&op, saved, norm_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_gradient(&op, &slots->dx, "x", x);
    save_weight_gradient(&op, &slots->dweight, "weight", weight);
    if (centred) save_weight_gradient(&op, &slots->dbias, "bias", bias);
    save_tensor(&op, &slots->x, "x", x);
    save_tensor(&op, &slots->weight, "weight", weight);
    save_tensor(&op, &slots->moments, "the moments", moments);
    slots->centred = centred;
  }
  return op_end(&op);
}

gk_status gk_rms_norm(gk_context *cx, const gk_tensor *x, const gk_tensor *weight, double eps,
                      gk_tensor **y, gk_saved **saved) {
  return norm(cx, false, x, weight, NULL, eps, y, saved);
}

gk_status gk_layer_norm(gk_context *cx, const gk_tensor *x, const gk_tensor *weight,
                        const gk_tensor *bias, double eps, gk_tensor **y, gk_saved **saved) {
  return norm(cx, true, x, weight, bias, eps, y, saved);
}
