// Cross-entropy from logits. The backward pass recomputes the probabilities from two floats a row.
#include "ops/rowwise/rows.h"

static row_labels labels_of(const gk_tensor *labels, const gk_cross_entropy_options *options) {
  return (row_labels){labels->data, labels->dtype, options->has_ignore_index, options->ignore_index,
                      (float)options->label_smoothing};
}

typedef struct {
  const gk_tensor *dy;
  grad_slot dlogits;
  const gk_tensor *logits, *labels, *sums, *divisor;
  gk_cross_entropy_options options;
} cross_entropy_slots;

static void cross_entropy_backward(op_frame *op, void *state) {
  const cross_entropy_slots *slots = state;
  const gk_cross_entropy_options *options = &slots->options;
  if (!slots->dlogits.tensor) return;
  const gk_tensor *x = op_contiguous(op, slots->logits);
  const gk_tensor *labels = op_contiguous(op, slots->labels);
  const gk_tensor *dy = op_contiguous(op, slots->dy);
  OP_RUN(op, logsumexp_backward, .rows = layout_of_rows(x), .x = x->data,
         .labels = labels_of(labels, options), .sums = slots->sums->data, .dy = dy->data,
         .dy_dtype = dy->dtype, .dy_stride = options->reduction == GK_LOSS_NONE,
         .divisor = data_or_null(slots->divisor), .dx = slots->dlogits.tensor->data);
}

static bool check_arguments(op_frame *op, const gk_tensor *logits, const gk_tensor *labels,
                            gk_loss_reduction reduction) {
  return op_input(op, "logits", logits, FLOAT_TYPES) &&
         op_input(op, "labels", labels, INDEX_TYPES) &&
         OP_REQUIRE(op, logits->shape.rank > 0,
                    "logits must have an axis of classes, got shape []") &&
         op_shape(op, "labels", labels, shape_without(logits->shape, logits->shape.rank - 1)) &&
         OP_REQUIRE(op, (unsigned)reduction <= GK_LOSS_NONE, "reduction %d is unknown",
                    (int)reduction);
}

gk_status gk_cross_entropy_sized(gk_context *cx, const gk_tensor *logits, const gk_tensor *labels,
                                 const gk_cross_entropy_options *options, gk_tensor **loss,
                                 gk_saved **saved, size_t options_size) {
  op_frame op = op_begin(cx, "cross_entropy");
  gk_cross_entropy_options o = OP_OPTIONS(&op, gk_cross_entropy_options, options, options_size);
  if (!check_arguments(&op, logits, labels, o.reduction) ||
      !OP_REQUIRE(&op, o.label_smoothing >= 0 && o.label_smoothing <= 1,
                  "label_smoothing must be from 0 to 1, got %g", o.label_smoothing)) {
    return op_end(&op);
  }
  bool reduces = o.reduction != GK_LOSS_NONE;
  row_layout rows = layout_of_rows(logits);
  const gk_tensor *x = op_contiguous(&op, logits), *classes = op_contiguous(&op, labels);
  gk_tensor *out = op_result(&op, "loss", loss, GK_F32, reduces ? SCALAR_SHAPE : labels->shape);
  gk_tensor *losses = reduces ? op_temporary(&op, GK_F32, labels->shape) : out;
  gk_tensor *sums = saved ? OP_PER_ROW(&op, exp_sum, rows.count) : NULL;
  gk_tensor *divisor = o.reduction == GK_LOSS_MEAN ? op_temporary(&op, GK_F32, SCALAR_SHAPE) : NULL;
  gk_tensor *means = o.label_smoothing > 0 ? op_temporary(&op, GK_F32, labels->shape) : NULL;

  if (means) {
    OP_RUN(&op, reduce, .which = GK_MEAN, .size = {rows.count, rows.length, 1}, .x = x->data,
           .x_dtype = x->dtype, .y = means->data, .y_dtype = GK_F32);
  }
  OP_RUN(&op, logsumexp, .rows = rows, .x = x->data, .labels = labels_of(classes, &o),
         .means = data_or_null(means), .sums = data_or_null(sums), .y = losses->data,
         .y_dtype = GK_F32);
  if (reduces) {
    OP_RUN(&op, total_loss, .count = rows.count, .losses = losses->data,
           .labels = labels_of(classes, &o), .total = out->data, .divisor = data_or_null(divisor));
  }
  cross_entropy_slots *slots = op_save(&op, saved, cross_entropy_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_gradient(&op, &slots->dlogits, "logits", logits);
    save_tensor(&op, &slots->logits, "logits", logits);
    save_tensor(&op, &slots->labels, "labels", labels);
    save_tensor(&op, &slots->sums, "the sums", sums);
    save_tensor(&op, &slots->divisor, "the divisor", divisor);
    slots->options = o;
  }
  return op_end(&op);
}
