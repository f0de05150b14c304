// Concatenation and stacking. Seen as matrices that are cut before the axis, the parts are bands of
// the result.
#include "ops/saved.h"
#include "ops/shapes/axes.h"

// A part, or its gradient, and its positions along the axis.
typedef struct {
  const gk_tensor *tensor;
  int64_t start, length;
} placed_part;

// Copies the parts into the contiguous `whole`, or out of it. A NULL part is left out.
static void concat(op_frame *op, int axis, const gk_tensor *whole, const placed_part *parts,
                   int count, bool split) {
  if (!op_ok(op) || shape_numel(whole->shape) == 0) return;
  gk_shape shape = whole->shape;
  int64_t step = shape_product(shape, axis + 1, shape.rank) * dtype_size(whole->dtype);
  concat_args args = {.whole = whole->data,
                      .rows = shape_product(shape, 0, axis),
                      .width = shape.size[axis] * step,
                      .split = split};
  for (int i = 0; i < count; i++) {
    const gk_tensor *part = op_contiguous(op, parts[i].tensor);
    if (part && parts[i].length > 0) {
      args.parts[args.count++] =
          (concat_part){part->data, parts[i].start * step, parts[i].length * step};
    }
    if (args.count == MAX_CONCAT_PARTS || (args.count > 0 && i == count - 1)) {
      OP_RUN_ARGS(op, concat, &args);
      args.count = 0;
    }
  }
}

typedef struct {
  const gk_tensor *dy;
  int axis, count;
  struct {
    grad_slot grad;
    int64_t start, length;
  } part[];
} cat_slots;

static void cat_backward(op_frame *op, void *state) {
  const cat_slots *slots = state;
  placed_part *grads = op_host_memory(op, (size_t)slots->count, sizeof *grads);
  if (!grads) return;
  for (int i = 0; i < slots->count; i++) {
    grads[i] =
        (placed_part){slots->part[i].grad.tensor, slots->part[i].start, slots->part[i].length};
  }
  concat(op, slots->axis, op_contiguous(op, slots->dy), grads, slots->count, true);
}

static bool check_part(op_frame *op, const gk_tensor *part, const gk_tensor *first, int axis) {
  const char *name = "another part";
  return op_input(op, name, part, ALL_TYPES) &&
         op_same_dtype(op, "the first part", first, name, part) &&
         OP_REQUIRE(
             op,
             part->shape.rank == first->shape.rank &&
                 shape_equal(shape_without(part->shape, axis), shape_without(first->shape, axis)),
             "parts of shapes %s and %s differ outside the joined axis", SHAPE_TEXT(first->shape),
             SHAPE_TEXT(part->shape));
}

// Checks the parts, notes their starts, and returns the shape of the whole.
static gk_shape lay_out(op_frame *op, const gk_tensor *const *parts, int count, int axis,
                        placed_part *placed) {
  gk_shape shape = parts[0]->shape;
  placed[0] = (placed_part){parts[0], 0, shape.size[axis]};
  for (int i = 1; i < count && check_part(op, parts[i], parts[0], axis); i++) {
    placed[i] = (placed_part){parts[i], shape.size[axis], parts[i]->shape.size[axis]};
    shape.size[axis] += parts[i]->shape.size[axis];
    op_valid_shape(op, shape);
  }
  return shape;
}

// The same for parts that each take one position of a new axis.
static gk_shape pile_up(op_frame *op, const gk_tensor *const *parts, int count, int axis,
                        placed_part *placed) {
  gk_shape shape = parts[0]->shape;
  for (int i = 0; i < count; i++) {
    placed[i] = (placed_part){parts[i], i, 1};
    if (op_input(op, "another part", parts[i], ALL_TYPES)) {
      op_same_dtype(op, "the first part", parts[0], "another part", parts[i]);
      op_shape(op, "another part", parts[i], shape);
    }
  }
  for (int i = shape.rank++; i > axis; i--) shape.size[i] = shape.size[i - 1];
  shape.size[axis] = count;
  return shape;
}

static gk_status join(gk_context *cx, bool stacks, const gk_tensor *const *parts, int count,
                      int axis, gk_tensor **y, gk_saved **saved) {
  op_frame op = op_begin(cx, stacks ? "stack" : "cat");
  if (!OP_REQUIRE(&op, parts && count > 0, "there must be at least one part") ||
      !op_input(&op, "the first part", parts[0], ALL_TYPES) ||
      !(stacks ? op_new_axis : op_axis)(&op, parts[0], &axis)) {
    return op_end(&op);
  }
  placed_part *placed = op_host_memory(&op, (size_t)count, sizeof *placed);
  if (!placed) return op_end(&op);
  gk_shape shape = (stacks ? pile_up : lay_out)(&op, parts, count, axis, placed);
  gk_tensor *out = op_result(&op, "y", y, parts[0]->dtype, shape);
  concat(&op, axis, out, placed, count, false);
  cat_slots *slots =
      op_save(&op, saved, cat_backward, sizeof *slots + (size_t)count * sizeof *slots->part);
  if (slots) {
    save_result(&op, &slots->dy, out);
    slots->axis = axis;
    slots->count = count;
    for (int i = 0; i < count; i++) {
      save_gradient(&op, &slots->part[i].grad, "a part", parts[i]);
      slots->part[i].start = placed[i].start;
      slots->part[i].length = placed[i].length;
    }
  }
  return op_end(&op);
}

gk_status gk_cat(gk_context *cx, const gk_tensor *const *parts, int count, int axis, gk_tensor **y,
                 gk_saved **saved) {
  return join(cx, false, parts, count, axis, y, saved);
}

gk_status gk_stack(gk_context *cx, const gk_tensor *const *parts, int count, int axis,
                   gk_tensor **y, gk_saved **saved) {
  return join(cx, true, parts, count, axis, y, saved);
}
