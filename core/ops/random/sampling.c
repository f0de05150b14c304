// Random choices about a given tensor: dropout and multinomial. Both compare and count exactly, so
// from one state every device makes the same choices.
#include "ops/elementwise/elementwise.h"
#include "ops/indexing/topk.h"
#include "ops/random/random.h"
#include "ops/reduce/reduce.h"
#include "ops/saved.h"

// ---- Dropout ----

typedef struct {
  const gk_tensor *dy;
  grad_slot dx;
  const gk_tensor *mask;  // NULL if every element stays
  double scale;
} dropout_slots;

static void drop(op_frame *op, gk_tensor *y, const gk_tensor *x, const gk_tensor *mask,
                 double scale) {
  OP_MAP(op, REAL_MUL_MUL, y, {x}, {mask, gk_integer(1)}, {NULL, gk_real(scale)});
}

static void dropout_backward(op_frame *op, void *state) {
  const dropout_slots *slots = state;
  if (slots->dx.tensor) drop(op, slots->dx.tensor, slots->dy, slots->mask, slots->scale);
}

gk_status gk_dropout(gk_context *cx, const gk_tensor *x, double p, gk_tensor **y,
                     gk_saved **saved) {
  op_frame op = op_begin(cx, "dropout");
  if (!op_input(&op, "x", x, FLOAT_TYPES) ||
      !OP_REQUIRE(&op, p >= 0 && p <= 1, "p must be from 0 to 1, got %g", p)) {
    return op_end(&op);
  }
  double scale = p < 1 ? 1 / (1 - p) : 0;
  gk_tensor *out = op_result(&op, "y", y, x->dtype, x->shape);
  gk_tensor *mask = p > 0 ? op_temporary(&op, GK_BOOL, x->shape) : NULL;
  dropout_slots *slots = op_save(&op, saved, dropout_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_f32_support(&op, F32_GRADIENTS_AND_DY);
    save_gradient(&op, &slots->dx, "x", x);
    save_by_product(&op, &slots->mask, "mask", mask);
    slots->scale = scale;
  }
  // Nothing is allocated after the draw, so a call that is repeated for lack of memory draws once.
  if (mask) {
    OP_DRAW(&op, DRAW_BERNOULLI, mask->data, GK_BOOL, gk_tensor_numel(x), .threshold = (float)p);
  }
  drop(&op, out, x, mask, scale);
  return op_end(&op);
}

// ---- Multinomial ----

typedef struct {
  const gk_tensor *weights, *largest;  // the second is that of each row
  gk_tensor *work;                     // f32, in the shape of the weights
  int axis;
  int64_t rows, length;
} weight_rows;

// Each weight over an exponential number of its own: the largest of these ratios are a sample
// without replacement, in the order in which it would be drawn.
static void race(op_frame *op, const weight_rows *w, gk_tensor *y) {
  gk_tensor *best = op_temporary(op, GK_F32, y->shape);
  OP_DRAW(op, DRAW_EXPONENTIAL, w->work->data, GK_F32, w->rows * w->length, .peeks = true);
  OP_MAP(op, REAL_RACE, w->work, {w->weights}, {w->largest}, {w->work});
  op_topk(op, w->work, w->axis, false, best, y);
  OP_DRAW(op, DRAW_EXPONENTIAL, .count = w->rows * w->length);
}

// Looks up uniform numbers in the running sums of the weights. Those are scaled to integers, so the
// sums are exact, and a weight of 0 can never be chosen.
static void invert_sums(op_frame *op, const weight_rows *w, gk_tensor *y) {
  int bits = FRACTION_BITS - (64 - __builtin_clzll((uint64_t)w->length));
  OP_MAP(op, REAL_DIV_MUL, w->work, {w->weights}, {w->largest}, {NULL, gk_real(ldexp(1, bits))});
  gk_tensor *sums = op_temporary(op, GK_I64, w->weights->shape);
  gk_tensor *points = op_temporary(op, GK_I64, y->shape);
  op_cumsum(op, sums, op_as(op, w->work, GK_I64), w->axis, false);
  if (!op_ok(op)) return;
  const gk_tensor *totals = op_view(op, sums, w->length - 1, w->largest->shape, sums->stride);
  OP_DRAW(op, DRAW_INTEGERS, points->data, GK_I64, gk_tensor_numel(y), INT64_C(1) << FRACTION_BITS);
  OP_MAP(op, INTEGER_SHARE, points, {totals}, {points});
  OP_RUN(op, search, w->rows, w->length, shape_last(y->shape), sums->data, points->data, y->data);
}

gk_status gk_multinomial(gk_context *cx, const gk_tensor *weights, int64_t count, bool replacement,
                         gk_tensor **y) {
  op_frame op = op_begin(cx, "multinomial");
  if (!op_arithmetic_input(&op, "weights", weights, ARITHMETIC_TYPES) ||
      !OP_REQUIRE(&op, weights->shape.rank > 0 && shape_last(weights->shape) > 0,
                  "weights must have a last axis to choose from, got shape %s",
                  SHAPE_TEXT(weights->shape)) ||
      !op_count(&op, "count", count) ||
      !OP_REQUIRE(&op, replacement || count <= shape_last(weights->shape),
                  "count is %" PRId64 ", but without replacement there are only %" PRId64
                  " to choose",
                  count, shape_last(weights->shape))) {
    return op_end(&op);
  }
  gk_shape shape = weights->shape;
  weight_rows w = {weights, .axis = shape.rank - 1, .length = shape_last(shape)};
  w.rows = shape_product(shape, 0, w.axis);
  shape.size[w.axis] = count;
  gk_tensor *out = op_result(&op, "y", y, GK_I64, shape);
  if (!out || gk_tensor_numel(out) == 0) return op_end(&op);

  shape.size[w.axis] = 1;
  gk_tensor *positive = op_temporary(&op, GK_F32, shape);
  gk_tensor *largest = op_temporary(&op, weights->dtype, shape);
  w.work = op_temporary(&op, GK_F32, weights->shape);
  w.largest = largest;
  OP_MAP(&op, REAL_IS_WEIGHT, w.work, {weights});
  op_reduce(&op, GK_SUM, w.work, 1U << w.axis, positive, NULL);
  OP_RUN(&op, check_weights, positive->data, w.rows, replacement ? 1 : count);
  op_reduce(&op, GK_MAX, weights, 1U << w.axis, largest, NULL);
  (replacement ? invert_sums : race)(&op, &w, out);
  return op_end(&op);
}
