// Views that have a backward pass. Each op makes its view twice: of x, and of a contiguous gradient
// of x's shape. The backward pass writes dy through the second.
#include "ops/saved.h"
#include "ops/shapes/axes.h"
#include "runtime/quantized.h"

enum { OF_X, OF_GRADIENT };

typedef struct {
  gk_shape shape;
  int64_t offset[2], stride[2][GK_MAX_AXES];
} window;

static window whole(const gk_tensor *x) {
  window w = {x->shape};
  int64_t stride = 1;
  for (int axis = x->shape.rank - 1; axis >= 0; stride *= x->shape.size[axis--]) {
    w.stride[OF_X][axis] = x->stride[axis];
    w.stride[OF_GRADIENT][axis] = stride;
  }
  return w;
}

// Gives `to` a range of an axis of `from`, as its next axis.
static void append(window *to, const window *from, int axis, gk_range range) {
  for (int of = 0; of < 2; of++) {
    int64_t stride = from->stride[of][axis];
    if (range.length > 0 || range.step == 0) to->offset[of] += range.first * stride;
    if (range.step > 0)
      to->stride[of][to->shape.rank] = stride * (range.length > 1 ? range.step : 1);
  }
  if (range.step > 0) to->shape.size[to->shape.rank++] = range.length;
}

static gk_range all_of(const gk_tensor *x, int axis) {
  return (gk_range){0, x->shape.size[axis], 1};
}

// `ranges` has one for each axis.
static window sliced(const gk_tensor *x, const gk_range *ranges) {
  window from = whole(x), to = {0};
  for (int axis = 0; axis < x->shape.rank; axis++) append(&to, &from, axis, ranges[axis]);
  return to;
}

typedef struct {
  grad_slot dx;
  int count;
  struct {
    const gk_tensor *dy;
    window window;
  } part[];
} view_slots;

static void view_backward(op_frame *op, void *state) {
  const view_slots *slots = state;
  gk_tensor *dx = slots->dx.tensor;
  if (!dx) return;
  gk_tensor **targets = op_host_memory(op, (size_t)slots->count + 1, sizeof(gk_tensor *));
  int64_t covered = 0;
  for (int i = 0; targets && i < slots->count; i++) {
    const window *w = &slots->part[i].window;
    targets[i] = op_view(op, dx, w->offset[OF_GRADIENT], w->shape, w->stride[OF_GRADIENT]);
    covered += shape_numel(w->shape);
  }
  if (!slots->dx.add && covered < gk_tensor_numel(dx)) op_fill(op, dx, gk_integer(0));
  for (int i = 0; targets && i < slots->count; i++) {
    (slots->dx.add ? op_add : op_copy)(op, targets[i], slots->part[i].dy);
  }
}

// A view needs no device, and so can be made of any tensor while a graph is recorded.
static bool source(op_frame *op, const gk_tensor *x, gk_saved **saved) {
  return saved ? op_input(op, "x", x, ALL_TYPES)
               : OP_REQUIRE(op, x, "x is missing") && op_plain(op, "x", x);
}

// The windows do not overlap.
static gk_status finish(op_frame *op, const gk_tensor *x, const window *windows, int count,
                        gk_tensor **views, gk_saved **saved) {
  OP_REQUIRE(op, views, "the result has nowhere to go");
  gk_tensor **made = op_host_memory(op, (size_t)count + 1, sizeof(gk_tensor *));
  if (!made || !windows || !views) return op_end(op);
  for (int i = 0; i < count; i++) {
    made[i] = op_view(op, x, windows[i].offset[OF_X], windows[i].shape, windows[i].stride[OF_X]);
  }
  view_slots *slots =
      op_save(op, saved, view_backward, sizeof *slots + (size_t)count * sizeof *slots->part);
  if (slots) {
    save_weight_gradient(op, &slots->dx, "x", x);
    save_f32_support(op, F32_GRADIENTS_AND_DY);
    slots->count = count;
    for (int i = 0; i < count; i++) {
      save_result(op, &slots->part[i].dy, made[i]);
      slots->part[i].window = windows[i];
    }
  }
  for (int i = 0; op_ok(op) && i < count; i++) views[i] = gk_tensor_retain(made[i]);
  return op_end(op);
}

static bool range_fits(gk_range r, int64_t size) {
  if (r.first < 0 || r.step < 0 || (r.step > 0 && r.length < 0)) return false;
  if (r.step > 0 && r.length == 0) return r.first <= size;
  return r.first < size && (r.step == 0 || r.length - 1 <= (size - 1 - r.first) / r.step);
}

gk_status gk_slice(gk_context *cx, const gk_tensor *x, const gk_range *ranges, int count,
                   gk_tensor **view, gk_saved **saved) {
  op_frame op = op_begin(cx, "slice");
  if (!source(&op, x, saved) || !OP_REQUIRE(&op, ranges || count == 0, "the ranges are missing") ||
      !OP_REQUIRE(&op, count >= 0 && count <= x->shape.rank, "there are %d ranges for shape %s",
                  count, SHAPE_TEXT(x->shape))) {
    return op_end(&op);
  }
  gk_range all[GK_MAX_AXES];
  for (int axis = 0; axis < x->shape.rank; axis++) {
    gk_range r = all[axis] = axis < count ? ranges[axis] : all_of(x, axis);
    if (!OP_REQUIRE(&op, range_fits(r, x->shape.size[axis]),
                    "%" PRId64 " elements from %" PRId64 " in steps of %" PRId64
                    " do not fit an axis of %" PRId64,
                    r.length, r.first, r.step, x->shape.size[axis])) {
      return op_end(&op);
    }
  }
  window w = sliced(x, all);
  return finish(&op, x, &w, 1, view, saved);
}

gk_status gk_split(gk_context *cx, const gk_tensor *x, const int64_t *sizes, int count, int axis,
                   gk_tensor **views, gk_saved **saved) {
  op_frame op = op_begin(cx, "split");
  if (!source(&op, x, saved) || !op_axis(&op, x, &axis) ||
      !OP_REQUIRE(&op, sizes && count > 0, "there must be at least one size")) {
    return op_end(&op);
  }
  window *windows = op_host_memory(&op, (size_t)count, sizeof *windows);
  gk_range ranges[GK_MAX_AXES];
  for (int i = 0; i < x->shape.rank; i++) ranges[i] = all_of(x, i);
  int64_t used = 0, size = x->shape.size[axis];
  for (int i = 0; windows && i < count; used += sizes[i++]) {
    if (!OP_REQUIRE(&op, sizes[i] >= 0 && sizes[i] <= size - used,
                    "a size of %" PRId64 " does not fit the %" PRId64
                    " positions that are left of the axis's %" PRId64,
                    sizes[i], size - used, size)) {
      break;
    }
    ranges[axis] = (gk_range){used, sizes[i], 1};
    windows[i] = sliced(x, ranges);
  }
  OP_REQUIRE(&op, used == size, "the sizes add up to %" PRId64 ", but the axis has %" PRId64, used,
             size);
  return finish(&op, x, windows, count, views, saved);
}

gk_status gk_squeeze(gk_context *cx, const gk_tensor *x, int64_t axes, gk_tensor **view,
                     gk_saved **saved) {
  op_frame op = op_begin(cx, "squeeze");
  if (!source(&op, x, saved) || !op_axes(&op, x, axes)) return op_end(&op);
  gk_range ranges[GK_MAX_AXES];
  for (int axis = 0; axis < x->shape.rank; axis++) {
    ranges[axis] = all_of(x, axis);
    if (x->shape.size[axis] == 1 && (axes == 0 || axes >> axis & 1)) ranges[axis].step = 0;
  }
  window w = sliced(x, ranges);
  return finish(&op, x, &w, 1, view, saved);
}

gk_status gk_unsqueeze(gk_context *cx, const gk_tensor *x, int axis, gk_tensor **view,
                       gk_saved **saved) {
  op_frame op = op_begin(cx, "unsqueeze");
  if (!source(&op, x, saved) || !op_new_axis(&op, x, &axis)) return op_end(&op);
  window from = whole(x), w = {0};
  for (int i = 0; i <= x->shape.rank; i++) {
    if (i == axis) {
      w.stride[OF_X][i] = w.stride[OF_GRADIENT][i] = 1;
      w.shape.size[w.shape.rank++] = 1;
    }
    if (i < x->shape.rank) append(&w, &from, i, all_of(x, i));
  }
  return finish(&op, x, &w, 1, view, saved);
}

gk_status gk_transpose_matrix(gk_context *cx, const gk_tensor *x, gk_tensor **view,
                              gk_saved **saved) {
  op_frame op = op_begin(cx, "t");
  if (!source(&op, x, saved) ||
      !OP_REQUIRE(&op, x->shape.rank <= 2,
                  "x must have at most 2 axes, got shape %s: transpose takes any two axes",
                  SHAPE_TEXT(x->shape))) {
    return op_end(&op);
  }
  window from = whole(x), w = {0};
  for (int axis = x->shape.rank - 1; axis >= 0; axis--) append(&w, &from, axis, all_of(x, axis));
  return finish(&op, x, &w, 1, view, saved);
}
