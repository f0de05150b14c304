// Sorting rows into their groups and back, and summing each group.
#include "layout/groups.h"
#include "ops/groups.h"
#include "ops/saved.h"

bool op_take_rows(op_frame *op, gk_tensor *out, const gk_tensor *x, const gk_tensor *index) {
  if (!op_ok(op) || tensor_bytes(out) == 0) return op_ok(op);
  int64_t rows = gk_tensor_numel(index);
  return OP_RUN(op, take_rows, .out = out->data, .x = x->data, .index = index->data, .rows = rows,
                .row_bytes = (int64_t)tensor_bytes(out) / rows);
}

bool op_weighted_group_sums(op_frame *op, gk_tensor *out, const gk_tensor *x,
                            const gk_tensor *index, const gk_tensor *weights,
                            const gk_tensor *offsets, bool add) {
  return OP_RUN(op, group_sums, .out = out->data, .x = x->data, .out_dtype = out->dtype,
                .dtype = x->dtype, .offsets = data_or_null(offsets),
                .rows = (index ? index : x)->shape.size[0],
                .count = offsets ? gk_tensor_numel(offsets) - 1 : 1, .width = x->shape.size[1],
                .pitch = x->stride[0], .add = add, .gather = data_or_null(index),
                .weights = data_or_null(weights));
}

bool op_group_sums(op_frame *op, gk_tensor *out, const gk_tensor *x, const gk_tensor *offsets,
                   bool add) {
  return op_weighted_group_sums(op, out, x, NULL, NULL, offsets, add);
}

// The shape of `t`, with `to` in place of the axes `from`, which it must start with.
static bool replace_leading_axes(op_frame *op, const char *name, const gk_tensor *t, gk_shape from,
                                 gk_shape to, gk_shape *out) {
  gk_shape leading = t->shape;
  leading.rank = (int)min64(leading.rank, from.rank);
  int rank = to.rank + t->shape.rank - from.rank;
  if (!OP_REQUIRE(op, shape_equal(leading, from),
                  "the shape of %s must start with %s to fit the groups, got %s", name,
                  SHAPE_TEXT(from), SHAPE_TEXT(t->shape)) ||
      !OP_REQUIRE(op, rank <= GK_MAX_AXES, "the result would have %d axes; the most is %d", rank,
                  GK_MAX_AXES)) {
    return false;
  }
  for (int axis = from.rank; axis < t->shape.rank; axis++) to.size[to.rank++] = t->shape.size[axis];
  *out = to;
  return true;
}

typedef struct {
  const gk_tensor *dy;
  grad_slot dx;
  const gk_tensor *index;  // of the opposite direction
} reorder_slots;

static void reorder_backward(op_frame *op, void *state) {
  const reorder_slots *slots = state;
  if (!slots->dx.tensor) return;
  op_take_rows(op, slots->dx.tensor, op_contiguous(op, slots->dy), slots->index);
}

// group and ungroup differ in the direction alone, and each is the other's backward.
static gk_status reorder(gk_context *cx, bool sorts, const gk_tensor *in, const gk_groups *groups,
                         gk_tensor **result, gk_saved **saved) {
  op_frame op = op_begin(cx, sorts ? "group" : "ungroup");
  const char *name = sorts ? "x" : "y";
  sorted_ids sorted;
  if (!op_input(&op, name, in, ALL_TYPES) || !op_groups(&op, groups, &sorted)) return op_end(&op);
  gk_shape ids = groups->shape, rows = sorted.order->shape, shape;
  if (!replace_leading_axes(&op, name, in, sorts ? ids : rows, sorts ? rows : ids, &shape)) {
    return op_end(&op);
  }
  gk_tensor *out = op_result(&op, "the result", result, in->dtype, shape);
  op_take_rows(&op, out, op_contiguous(&op, in), sorts ? sorted.order : sorted.inverse);
  reorder_slots *slots = op_save(&op, saved, reorder_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_gradient(&op, &slots->dx, name, in);
    save_tensor(&op, &slots->index, "groups", sorts ? sorted.inverse : sorted.order);
  }
  return op_end(&op);
}

gk_status gk_group(gk_context *cx, const gk_tensor *x, const gk_groups *groups, gk_tensor **y,
                   gk_saved **saved) {
  return reorder(cx, true, x, groups, y, saved);
}

gk_status gk_ungroup(gk_context *cx, const gk_tensor *y, const gk_groups *groups, gk_tensor **x,
                     gk_saved **saved) {
  return reorder(cx, false, y, groups, x, saved);
}
