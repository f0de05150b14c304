// Sums, means, extremes, and whether any or all elements hold.
#include "ops/reduce/reduce.h"

#include "ops/elementwise/elementwise.h"
#include "ops/reduce/common.h"
#include "ops/saved.h"
#include "ops/shapes/axes.h"

// ---- Sets of axes ----

static reduction_plan plan_for(gk_shape shape, unsigned axes, bool keepdim) {
  reduction_plan plan = {axes, 1, shape};
  for (int axis = 0; axis < shape.rank; axis++) {
    bool is_reduced = axes >> axis & 1;
    if (is_reduced) plan.length *= shape.size[axis];
    if (is_reduced) plan.kept.size[axis] = 1;
    if (keepdim || !is_reduced) plan.result.size[plan.result.rank++] = plan.kept.size[axis];
  }
  return plan;
}

bool op_plan_reduction(op_frame *op, const gk_tensor *x, gk_reduce_options options,
                       reduction_plan *plan) {
  if (!op_axes(op, x, options.axes) || (options.has_axis && !op_axis(op, x, &options.axis))) {
    return false;
  }
  unsigned axes = (unsigned)options.axes | (options.has_axis ? 1U << options.axis : 0);
  *plan = plan_for(x->shape, axes ? axes : ALL_AXES, options.keepdim);
  return true;
}

bool op_can_choose(op_frame *op, const gk_tensor *x, const reduction_plan *plan) {
  return OP_REQUIRE(op, plan->length > 0, "x of shape %s has no elements to choose from",
                    SHAPE_TEXT(x->shape));
}

// A view of `t` in which the reduced axes are neighbours, as the kernels need: the others that lie
// between them move in front. `size` gets its sizes around them.
static gk_tensor *gathered(op_frame *op, const gk_tensor *t, unsigned axes, reduce_sizes *size) {
  if (!op_ok(op)) return NULL;
  int end = t->shape.rank;
  while (end > 0 && !(axes >> (end - 1) & 1)) end--;
  gk_shape shape = t->shape;
  int64_t stride[GK_MAX_AXES];
  memcpy(stride, t->stride, sizeof stride);
  int next = 0, first = 0;
  for (unsigned reduced = 0; reduced < 2; reduced++) {
    first = next;
    for (int axis = 0; axis < end; axis++) {
      if ((axes >> axis & 1) != reduced) continue;
      shape.size[next] = t->shape.size[axis];
      stride[next++] = t->stride[axis];
    }
  }
  *size = (reduce_sizes){shape_product(shape, 0, first), shape_product(shape, first, end),
                         shape_product(shape, end, shape.rank)};
  return op_view(op, t, 0, shape, stride);
}

void op_reduce(op_frame *op, gk_reduction which, const gk_tensor *x, unsigned axes, gk_tensor *y,
               gk_tensor *position) {
  reduce_sizes size = {0};
  const gk_tensor *in = op_contiguous(op, gathered(op, x, axes, &size));
  OP_RUN(op, reduce, .which = which, .size = size, .x = in->data, .x_dtype = in->dtype,
         .y = data_or_null(y), .y_dtype = y ? y->dtype : in->dtype,
         .position = data_or_null(position));
}

// ---- Undoing a broadcast ----

// The size that `to` has for an axis of `from`.
static int64_t kept_size(gk_shape to, gk_shape from, int axis) {
  int own = axis - (from.rank - to.rank);
  return own < 0 ? 1 : to.size[own];
}

// The first run of axes that have yet to be summed. It is empty if there are none.
static unsigned next_broadcast(gk_shape to, gk_shape from) {
  int first = 0;
  while (first < from.rank && kept_size(to, from, first) == from.size[first]) first++;
  int end = first;
  while (end < from.rank && kept_size(to, from, end) == 1) end++;
  return (1U << end) - (1U << first);
}

void op_sum_to(op_frame *op, gk_tensor *to, const gk_tensor *from) {
  if (op_ok(op) && gk_tensor_numel(from) == gk_tensor_numel(to)) {
    op_copy(op, op_view(op, to, 0, from->shape, NULL), from);
    return;
  }
  while (op_ok(op) && from != to) {
    unsigned axes = next_broadcast(to->shape, from->shape);
    gk_shape shape = plan_for(from->shape, axes, true).kept;
    bool is_last = shape_numel(shape) == gk_tensor_numel(to);
    gk_tensor *sum = is_last ? to : op_temporary(op, GK_F32, shape);
    op_reduce(op, GK_SUM, from, axes, sum, NULL);
    from = sum;
  }
}

// ---- The op ----

typedef struct {
  const gk_tensor *dy;
  grad_slot dx;
  const gk_tensor *position;  // of each extreme
  gk_reduction which;
  reduction_plan plan;
} reduce_slots;

static void reduce_backward(op_frame *op, void *state) {
  const reduce_slots *slots = state;
  gk_tensor *dx = slots->dx.tensor;
  if (!dx) return;
  const gk_tensor *dy = op_view(op, op_contiguous(op, slots->dy), 0, slots->plan.kept, NULL);
  if (is_sum(slots->which)) {
    gk_scalar share = gk_real(slots->which == GK_MEAN ? 1 / (double)slots->plan.length : 1);
    OP_MAP(op, REAL_MUL, dx, {dy}, {NULL, share});
    return;
  }
  reduce_sizes size = {0};
  gk_tensor *view = gathered(op, dx, slots->plan.axes, &size), *packed = view;
  if (view && !gk_tensor_is_contiguous(view)) packed = op_temporary(op, dx->dtype, view->shape);
  if (!packed) return;
  op_fill(op, packed, gk_integer(0));
  OP_RUN(op, place_extremes, size, packed->data, dy->data, dx->dtype, slots->position->data);
  if (packed != view) op_copy(op, view, packed);
}

static bool gives_position(gk_reduction which) {
  return which == GK_ARGMAX || which == GK_ARGMIN;
}

static bool is_logical(gk_reduction which) {
  return which == GK_ANY || which == GK_ALL;
}

static const gk_tensor *truths(op_frame *op, const gk_tensor *x) {
  if (x->dtype == GK_BOOL) return x;
  gk_tensor *result = op_temporary(op, GK_BOOL, x->shape);
  OP_MAP(op, REAL_NE, result, {x});
  return result;
}

static gk_dtype result_dtype(gk_reduction which, gk_dtype dtype) {
  if (gives_position(which)) return GK_I64;
  if (is_logical(which)) return GK_BOOL;
  if (dtype_is_real(dtype) || !is_sum(which)) return dtype;
  return which == GK_MEAN ? GK_F32 : GK_I64;
}

gk_status gk_reduce_sized(gk_context *cx, gk_reduction which, const gk_tensor *x,
                          const gk_reduce_options *options, gk_tensor **y, gk_saved **saved,
                          size_t options_size) {
  static const char *const names[] = {"sum",    "mean",   "max", "min",
                                      "argmax", "argmin", "any", "all"};
  if ((size_t)which >= sizeof names / sizeof *names) {
    return context_fail(cx, GK_ERROR_ARGUMENT, "there is no reduction %d", (int)which);
  }
  op_frame op = op_begin(cx, names[which]);
  gk_reduce_options given = OP_OPTIONS(&op, gk_reduce_options, options, options_size);
  reduction_plan plan;
  if (!op_arithmetic_input(&op, "x", x, ARITHMETIC_TYPES) ||
      !op_plan_reduction(&op, x, given, &plan) ||
      !(is_sum(which) || is_logical(which) || op_can_choose(&op, x, &plan))) {
    return op_end(&op);
  }
  gk_tensor *out = op_result(&op, "y", y, result_dtype(which, x->dtype), plan.result);
  gk_tensor *position = NULL;
  if (gives_position(which)) {
    op_reduce(&op, which, x, plan.axes, NULL, out);
  } else if (is_logical(which) && plan.length == 0) {
    op_fill(&op, out, gk_integer(which == GK_ALL));
  } else if (is_logical(which)) {
    op_reduce(&op, which == GK_ANY ? GK_MAX : GK_MIN, truths(&op, x), plan.axes, out, NULL);
  } else {
    if (saved && !is_sum(which)) position = op_temporary(&op, GK_I64, plan.result);
    op_reduce(&op, which, x, plan.axes, out, position);
  }
  reduce_slots *slots = op_save(&op, saved, reduce_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_gradient(&op, &slots->dx, "x", dtype_is_real(out->dtype) ? x : NULL);
    save_tensor(&op, &slots->position, "the positions", position);
    slots->which = which;
    slots->plan = plan;
  }
  return op_end(&op);
}
