// Row-wise kernels work along the last axis of contiguous data. These bring any axis there and
// back, and cost nothing where it is there already.
#ifndef GK_OPS_ROWWISE_ROWS_H
#define GK_OPS_ROWWISE_ROWS_H

#include "ops/saved.h"

// `t` with `axis` moved to the end, contiguous.
const gk_tensor *op_rows(op_frame *op, const gk_tensor *t, int axis);

// Where a kernel writes the rows of the contiguous `result`. Call op_finish_rows after it.
gk_tensor *op_result_rows(op_frame *op, gk_tensor *result, int axis);
void op_finish_rows(op_frame *op, gk_tensor *result, int axis, const gk_tensor *rows);

// A temporary that holds a struct of floats for each of `count` rows.
#define OP_PER_ROW(op, type, count) \
  op_temporary(op, GK_F32, SHAPE(count, sizeof(type) / sizeof(float)))

static inline row_layout layout_of_rows(const gk_tensor *rows) {
  gk_shape shape = rows->shape;
  return (row_layout){rows->dtype, shape_product(shape, 0, shape.rank - 1), shape_last(shape)};
}

// ---- RMSNorm as a step of another op ----

// Declares a weight that may be NULL, and checks it and `eps`, for an x with an axis.
bool op_check_norm(op_frame *op, const char *name, const gk_tensor *weight, const gk_tensor *x,
                   double eps);

// The result is a temporary.
const gk_tensor *op_rms_norm(op_frame *op, const gk_tensor *x, const gk_tensor *weight, double eps);

// ---- A norm's weight or bias, and its gradient, as the kernels take them ----

static inline column_vector columns_of(const gk_tensor *t) {
  return t ? (column_vector){t->data, t->dtype} : (column_vector){0};
}

static inline column_vector column_gradient(grad_slot grad) {
  column_vector columns = columns_of(grad.tensor);
  columns.add = grad.add;
  return columns;
}

#endif
