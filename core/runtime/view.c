// Views (other shapes and strides over the same storage), and the walks of strided kernels.
#include "runtime/quantized.h"

// A view needs no device, so it can be made of any tensor while a graph is recorded.
static bool view_source(op_frame *op, const gk_tensor *t) {
  return OP_REQUIRE(op, t, "the tensor is missing") && op_plain(op, "the tensor", t);
}

static gk_status finish(op_frame *op, const gk_tensor *view, gk_tensor **out) {
  if (op_ok(op)) *out = gk_tensor_retain(view);
  return op_end(op);
}

gk_status gk_narrow(gk_context *cx, const gk_tensor *t, int axis, int64_t first, int64_t length,
                    gk_tensor **out) {
  op_frame op = op_begin(cx, "narrow");
  if (!view_source(&op, t) || !op_axis(&op, t, &axis) ||
      !OP_REQUIRE(&op, first >= 0 && length >= 0 && length <= t->shape.size[axis] - first,
                  "%" PRId64 " elements after the first %" PRId64 " do not fit an axis of %" PRId64,
                  length, first, t->shape.size[axis])) {
    return op_end(&op);
  }
  gk_shape shape = t->shape;
  shape.size[axis] = length;
  return finish(&op, op_view(&op, t, first * t->stride[axis], shape, t->stride), out);
}

gk_status gk_select(gk_context *cx, const gk_tensor *t, int axis, int64_t position,
                    gk_tensor **out) {
  op_frame op = op_begin(cx, "select");
  if (!view_source(&op, t) || !op_axis(&op, t, &axis) ||
      !OP_REQUIRE(&op, position >= 0 && position < t->shape.size[axis],
                  "position %" PRId64 " is outside an axis of %" PRId64, position,
                  t->shape.size[axis])) {
    return op_end(&op);
  }
  int64_t stride[GK_MAX_AXES];
  for (int i = 0; i + 1 < t->shape.rank; i++) stride[i] = t->stride[i < axis ? i : i + 1];
  gk_shape shape = shape_without(t->shape, axis);
  return finish(&op, op_view(&op, t, position * t->stride[axis], shape, stride), out);
}

static gk_tensor *permuted(op_frame *op, const gk_tensor *t, const int *order) {
  gk_shape shape = t->shape;
  int64_t stride[GK_MAX_AXES];
  bool taken[GK_MAX_AXES] = {false};
  for (int i = 0; i < shape.rank; i++) {
    int axis = order[i];
    if (!op_axis(op, t, &axis) || !OP_REQUIRE(op, !taken[axis], "order names an axis twice")) {
      return NULL;
    }
    taken[axis] = true;
    shape.size[i] = t->shape.size[axis];
    stride[i] = t->stride[axis];
  }
  return op_view(op, t, 0, shape, stride);
}

gk_status gk_permute(gk_context *cx, const gk_tensor *t, const int *order, int count,
                     gk_tensor **out) {
  op_frame op = op_begin(cx, "permute");
  if (!view_source(&op, t) || !OP_REQUIRE(&op, count == t->shape.rank,
                                          "order must name all axes of shape %s, got %d of them",
                                          SHAPE_TEXT(t->shape), count)) {
    return op_end(&op);
  }
  return finish(&op, permuted(&op, t, order), out);
}

gk_status gk_transpose(gk_context *cx, const gk_tensor *t, int axis_a, int axis_b,
                       gk_tensor **out) {
  op_frame op = op_begin(cx, "transpose");
  if (!view_source(&op, t) || !op_axis(&op, t, &axis_a) || !op_axis(&op, t, &axis_b)) {
    return op_end(&op);
  }
  int order[GK_MAX_AXES];
  for (int i = 0; i < GK_MAX_AXES; i++) order[i] = i == axis_a ? axis_b : i == axis_b ? axis_a : i;
  return finish(&op, permuted(&op, t, order), out);
}

gk_status gk_expand(gk_context *cx, const gk_tensor *t, gk_shape shape, gk_tensor **out) {
  op_frame op = op_begin(cx, "expand");
  if (!view_source(&op, t) || !op_valid_shape(&op, shape) ||
      !OP_REQUIRE(&op, shape_broadcasts_to(t->shape, shape), "shape %s does not broadcast to %s",
                  SHAPE_TEXT(t->shape), SHAPE_TEXT(shape))) {
    return op_end(&op);
  }
  int64_t stride[GK_MAX_AXES];
  for (int axis = 0; axis < shape.rank; axis++)
    stride[axis] = broadcast_stride(t, shape.rank, axis);
  return finish(&op, op_view(&op, t, 0, shape, stride), out);
}

// Replaces a size of -1 by what the others leave.
static bool complete_shape(op_frame *op, const gk_tensor *t, gk_shape *shape) {
  if (shape->rank < 0 || shape->rank > GK_MAX_AXES) return op_valid_shape(op, *shape);
  gk_shape asked = *shape;
  int open = -1;
  for (int axis = 0; axis < shape->rank && open < 0; axis++) {
    if (shape->size[axis] == -1) open = axis;
  }
  if (open >= 0) shape->size[open] = 1;
  int64_t count = gk_tensor_numel(t), known = shape_is_valid(*shape) ? shape_numel(*shape) : -1;
  if (open >= 0 && known > 0) shape->size[open] = count / known;
  bool fits = open >= 0 ? known > 0 && count % known == 0 : known == count;
  return OP_REQUIRE(op, fits, "shape %s does not fit the %" PRId64 " elements of shape %s",
                    SHAPE_TEXT(asked), count, SHAPE_TEXT(t->shape));
}

// A walk merges the axes of `t` into evenly strided runs. A view exists if the new axes, from the
// last, divide those runs with none lying across two.
static bool reshaped_strides(const gk_tensor *t, gk_shape shape, int64_t *stride) {
  walk runs = WALK(t->shape, t);
  int run = runs.rank - 1;
  int64_t used = 1;
  for (int axis = shape.rank - 1; axis >= 0; axis--) {
    if (used == runs.size[run] && run > 0) {
      run--;
      used = 1;
    }
    stride[axis] = runs.operand[0].stride[run] * used;
    used *= shape.size[axis];
    if (runs.size[run] % used != 0) return false;
  }
  return true;
}

gk_status gk_reshape(gk_context *cx, const gk_tensor *t, gk_shape shape, gk_tensor **out) {
  op_frame op = op_begin(cx, "reshape");
  if (!view_source(&op, t) || !complete_shape(&op, t, &shape)) return op_end(&op);
  if (gk_tensor_is_contiguous(t)) return finish(&op, op_view(&op, t, 0, shape, NULL), out);
  int64_t stride[GK_MAX_AXES];
  if (reshaped_strides(t, shape, stride))
    return finish(&op, op_view(&op, t, 0, shape, stride), out);
  op_input(&op, "the tensor", t, ALL_TYPES);
  return finish(&op, op_view(&op, op_contiguous(&op, t), 0, shape, NULL), out);
}

gk_status gk_contiguous(gk_context *cx, const gk_tensor *t, gk_tensor **out) {
  op_frame op = op_begin(cx, "contiguous");
  if (!t || !gk_tensor_is_contiguous(t)) op_input(&op, "the tensor", t, ALL_TYPES);
  return finish(&op, op_contiguous(&op, t), out);
}

// ---- Walks: the sizes and strides on which strided kernels run ----

int64_t broadcast_stride(const gk_tensor *t, int rank, int axis) {
  int own = t ? axis - (rank - t->shape.rank) : -1;
  return own < 0 || t->shape.size[own] == 1 ? 0 : t->stride[own];
}

walk make_walk(gk_shape shape, int count, const gk_tensor *const *tensors) {
  walk w = {.operands = count, .count = shape_numel(shape), .size = {1}};
  for (int i = 0; i < count; i++) {
    if (!tensors[i]) continue;
    w.operand[i].data = tensors[i]->data;
    w.operand[i].dtype = tensors[i]->dtype;
    w.operand[i].stride[0] = 1;
  }
  for (int axis = 0; axis < shape.rank; axis++) {
    int64_t size = shape.size[axis], stride[WALK_OPERANDS];
    if (size == 1) continue;
    bool runs_on = w.rank > 0;
    for (int i = 0; i < count; i++) {
      stride[i] = broadcast_stride(tensors[i], shape.rank, axis);
      runs_on = runs_on && w.operand[i].stride[w.rank - 1] == stride[i] * size;
    }
    if (!runs_on) w.size[w.rank++] = 1;
    w.size[w.rank - 1] *= size;
    for (int i = 0; i < count; i++) w.operand[i].stride[w.rank - 1] = stride[i];
  }
  if (w.rank == 0) w.rank = 1;
  return w;
}
