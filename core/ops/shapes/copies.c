// Flipping, padding and triangles. The gradient of each is an op of the same kind on dy.
#include "ops/elementwise/elementwise.h"
#include "ops/saved.h"
#include "ops/shapes/axes.h"

typedef struct copy_rule copy_rule;
struct copy_rule {
  void (*apply)(op_frame *op, gk_tensor *to, const gk_tensor *from, const copy_rule *rule);
  int64_t axes;                 // of a flip
  int64_t before[GK_MAX_AXES];  // of padding: how far the elements move along each axis
  gk_scalar value;              // and what surrounds them
  int64_t diagonal;             // of a triangle
  bool upper;
};

typedef struct {
  const gk_tensor *dy;
  grad_slot dx;
  copy_rule rule;
} copy_slots;

static void copy_backward(op_frame *op, void *state) {
  copy_slots *slots = state;
  copy_rule *rule = &slots->rule;
  for (int axis = 0; axis < GK_MAX_AXES; axis++) rule->before[axis] *= -1;
  rule->value = gk_integer(0);
  if (slots->dx.tensor) rule->apply(op, slots->dx.tensor, slots->dy, rule);
}

static gk_status run(op_frame *op, const copy_rule *rule, const gk_tensor *x, gk_shape shape,
                     gk_tensor **y, gk_saved **saved) {
  gk_tensor *out = op_result(op, "y", y, x->dtype, shape);
  if (out && gk_tensor_numel(out) > 0) rule->apply(op, out, x, rule);
  copy_slots *slots = op_save(op, saved, copy_backward, sizeof *slots);
  if (slots) {
    save_result(op, &slots->dy, out);
    save_f32_support(op, F32_GRADIENTS_AND_DY);
    save_gradient(op, &slots->dx, "x", x);
    slots->rule = *rule;
  }
  return op_end(op);
}

// ---- Flipping ----

// No tensor has negative strides, but a copy can walk along them.
static void flip(op_frame *op, gk_tensor *to, const gk_tensor *from, const copy_rule *rule) {
  if (gk_tensor_numel(from) == 0) return;
  gk_tensor reversed = {.data = from->data, .dtype = from->dtype, .shape = from->shape};
  for (int axis = 0; axis < from->shape.rank; axis++) {
    int64_t stride = from->stride[axis], last = from->shape.size[axis] - 1;
    bool flips = rule->axes >> axis & 1;
    reversed.stride[axis] = flips ? -stride : stride;
    if (flips) reversed.data = element_at(reversed.data, from->dtype, last * stride);
  }
  op_copy(op, to, &reversed);
}

gk_status gk_flip(gk_context *cx, const gk_tensor *x, int64_t axes, gk_tensor **y,
                  gk_saved **saved) {
  op_frame op = op_begin(cx, "flip");
  if (!op_input(&op, "x", x, ALL_TYPES) || !op_axes(&op, x, axes)) return op_end(&op);
  return run(&op, &(copy_rule){flip, .axes = axes}, x, x->shape, y, saved);
}

// ---- Padding ----

static void pad(op_frame *op, gk_tensor *to, const gk_tensor *from, const copy_rule *rule) {
  gk_shape shared = from->shape;
  int64_t to_offset = 0, from_offset = 0;
  for (int axis = 0; axis < shared.rank; axis++) {
    int64_t added = max64(0, rule->before[axis]), cut = max64(0, -rule->before[axis]);
    shared.size[axis] = max64(0, min64(to->shape.size[axis] - added, shared.size[axis] - cut));
    if (shared.size[axis] == 0) break;
    to_offset += added * to->stride[axis];
    from_offset += cut * from->stride[axis];
  }
  if (shape_numel(shared) < gk_tensor_numel(to)) op_fill(op, to, rule->value);
  op_copy(op, op_view(op, to, to_offset, shared, to->stride),
          op_view(op, from, from_offset, shared, from->stride));
}

gk_status gk_pad(gk_context *cx, const gk_tensor *x, const int64_t *widths, int count,
                 gk_scalar value, gk_tensor **y, gk_saved **saved) {
  op_frame op = op_begin(cx, "pad");
  if (!op_input(&op, "x", x, ALL_TYPES) ||
      !OP_REQUIRE(&op, widths || count == 0, "the widths are missing") ||
      !OP_REQUIRE(&op, count >= 0 && count % 2 == 0 && count <= 2 * x->shape.rank,
                  "the widths must be pairs, at most one for each axis of shape %s, got %d numbers",
                  SHAPE_TEXT(x->shape), count)) {
    return op_end(&op);
  }
  copy_rule rule = {pad, .value = value};
  gk_shape shape = x->shape;
  for (int i = 0; i < count; i += 2) {
    int axis = shape.rank - 1 - i / 2;
    int64_t size = shape.size[axis], before = widths[i], after = widths[i + 1];
    if (!OP_REQUIRE(&op, max64(before, after) <= INT64_C(1) << MAX_ELEMENTS_POWER,
                    "a width of %" PRId64 " is too large", max64(before, after)) ||
        !OP_REQUIRE(&op, min64(before, after) >= -size && before + after >= -size,
                    "widths of %" PRId64 " and %" PRId64 " cut more than an axis of %" PRId64
                    " has",
                    before, after, size)) {
      return op_end(&op);
    }
    rule.before[axis] = before;
    shape.size[axis] += before + after;
  }
  op_valid_shape(&op, shape);
  return run(&op, &rule, x, shape, y, saved);
}

// ---- Triangles ----

static void triangle(op_frame *op, gk_tensor *to, const gk_tensor *from, const copy_rule *rule) {
  if (gk_tensor_numel(to) == 0) return;
  int64_t rows = to->shape.size[to->shape.rank - 2], columns = shape_last(to->shape);
  // Whether an element stays depends on its diagonal alone. A vector of those, read along with a
  // negative stride for the rows, is the mask.
  gk_tensor *diagonals = op_temporary(op, GK_I64, SHAPE(rows + columns - 1));
  gk_tensor *stays = op_temporary(op, GK_BOOL, SHAPE(rows + columns - 1));
  OP_RUN(op, arange, diagonals->data, GK_I64, rows + columns - 1, gk_integer(1 - rows),
         gk_integer(1));
  if (!OP_MAP(op, rule->upper ? INTEGER_GE : INTEGER_LE, stays, {diagonals},
              {NULL, gk_integer(rule->diagonal)})) {
    return;
  }
  gk_tensor mask = {.data = element_at(stays->data, GK_BOOL, rows - 1),
                    .dtype = GK_BOOL,
                    .shape = SHAPE(rows, columns),
                    .stride = {-1, 1}};
  OP_MAP(op, dtype_is_real(to->dtype) ? REAL_WHERE : INTEGER_WHERE, to, {&mask}, {from});
}

static gk_status keep_triangle(gk_context *cx, bool upper, const gk_tensor *x, int64_t diagonal,
                               gk_tensor **y, gk_saved **saved) {
  op_frame op = op_begin(cx, upper ? "triu" : "tril");
  if (!op_arithmetic_input(&op, "x", x, ARITHMETIC_TYPES) ||
      !OP_REQUIRE(&op, x->shape.rank >= 2, "x must have at least 2 axes, got shape %s",
                  SHAPE_TEXT(x->shape))) {
    return op_end(&op);
  }
  return run(&op, &(copy_rule){triangle, .diagonal = diagonal, .upper = upper}, x, x->shape, y,
             saved);
}

gk_status gk_tril(gk_context *cx, const gk_tensor *x, int64_t diagonal, gk_tensor **y,
                  gk_saved **saved) {
  return keep_triangle(cx, false, x, diagonal, y, saved);
}

gk_status gk_triu(gk_context *cx, const gk_tensor *x, int64_t diagonal, gk_tensor **y,
                  gk_saved **saved) {
  return keep_triangle(cx, true, x, diagonal, y, saved);
}
