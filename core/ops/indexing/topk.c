// The largest values along an axis, and sorting.
#include "ops/indexing/topk.h"

#include "ops/indexing/scatter.h"
#include "ops/rowwise/rows.h"
#include "ops/saved.h"

typedef struct {
  const gk_tensor *dy;
  grad_slot dx;
  const gk_tensor *indices;
  int axis;
} topk_slots;

static void topk_backward(op_frame *op, void *state) {
  const topk_slots *slots = state;
  if (slots->dx.tensor) op_scatter(op, slots->dx, slots->axis, slots->indices, slots->dy, true);
}

void op_topk(op_frame *op, const gk_tensor *x, int axis, bool smallest, gk_tensor *values,
             gk_tensor *indices) {
  if (!op_ok(op) || gk_tensor_numel(values) == 0) return;
  const gk_tensor *in = op_rows(op, x, axis);
  gk_tensor *value_rows = op_result_rows(op, values, axis);
  gk_tensor *index_rows = op_result_rows(op, indices, axis);
  OP_RUN(op, topk, layout_of_rows(in), values->shape.size[axis], in->data, value_rows->data,
         index_rows->data, smallest);
  op_finish_rows(op, values, axis, value_rows);
  op_finish_rows(op, indices, axis, index_rows);
}

static gk_status take_first(op_frame *op, const gk_tensor *x, int64_t k, int axis, bool smallest,
                            gk_tensor **values, gk_tensor **indices, gk_saved **saved) {
  gk_shape shape = x->shape;
  shape.size[axis] = k;
  gk_tensor *first = op_result(op, "values", values, x->dtype, shape);
  gk_tensor *positions =
      indices ? op_result(op, "indices", indices, GK_I64, shape) : op_temporary(op, GK_I64, shape);
  op_topk(op, x, axis, smallest, first, positions);
  topk_slots *slots = op_save(op, saved, topk_backward, sizeof *slots);
  if (slots) {
    save_result(op, &slots->dy, first);
    save_gradient(op, &slots->dx, "x", x);
    allow_any_buffer(op, &slots->dx);
    save_by_product(op, &slots->indices, "indices", positions);
    slots->axis = axis;
  }
  return op_end(op);
}

gk_status gk_topk(gk_context *cx, const gk_tensor *x, int64_t k, int axis, gk_tensor **values,
                  gk_tensor **indices, gk_saved **saved) {
  op_frame op = op_begin(cx, "topk");
  if (!op_input(&op, "x", x, ALL_TYPES) || !op_axis(&op, x, &axis) ||
      !OP_REQUIRE(&op, k >= 0 && k <= x->shape.size[axis],
                  "k must be from 0 to the axis's length, %" PRId64 ", got %" PRId64,
                  x->shape.size[axis], k)) {
    return op_end(&op);
  }
  return take_first(&op, x, k, axis, false, values, indices, saved);
}

gk_status gk_sort(gk_context *cx, const gk_tensor *x, int axis, bool descending, gk_tensor **values,
                  gk_tensor **indices, gk_saved **saved) {
  op_frame op = op_begin(cx, "sort");
  if (!op_input(&op, "x", x, ALL_TYPES) || !op_axis(&op, x, &axis)) return op_end(&op);
  return take_first(&op, x, x->shape.size[axis], axis, !descending, values, indices, saved);
}
