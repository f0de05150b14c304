// Clamping between two bounds, each a number or a tensor.
#include "ops/elementwise/elementwise.h"
#include "ops/saved.h"

static const char *const NAMES[MAP_INPUTS] = {"x", "min", "max"};

typedef struct {
  const gk_tensor *dy;
  grad_slot grad[MAP_INPUTS];
  gk_operand in[MAP_INPUTS];
  bool has_high;
} clamp_slots;

static void clamp_backward(op_frame *op, void *state) {
  const clamp_slots *slots = state;
  const formula takes[] = {REAL_TAKES_X, slots->has_high ? REAL_TAKES_MIN : REAL_LT,
                           REAL_TAKES_MAX};
  gk_tensor *taken = op_temporary(op, GK_BOOL, slots->dy->shape);
  for (int i = 0; i < MAP_INPUTS; i++) {
    if (!slots->grad[i].tensor || !op_map(op, takes[i], taken, slots->in)) continue;
    op_map_gradient(op, REAL_WHERE, slots->grad[i].tensor, slots->dy->shape,
                    (gk_operand[MAP_INPUTS]){{taken}, {slots->dy}});
  }
}

// Declares the operands, and finds the result's type and shape.
static bool match(op_frame *op, const gk_operand *in, gk_dtype *dtype, gk_shape *shape) {
  bool has_real_number = false;
  for (int i = 0; i < MAP_INPUTS; i++) {
    const gk_tensor *t = in[i].tensor;
    if (i > 0 && !t) {
      has_real_number |= !in[i].number.is_integer;
      continue;
    }
    gk_shape before = *shape;
    if (!op_arithmetic_input(op, NAMES[i], t, ARITHMETIC_TYPES) || !t ||
        !OP_REQUIRE(op, shape_broadcast(before, t->shape, shape),
                    "%s of shape %s does not broadcast with shape %s", NAMES[i],
                    SHAPE_TEXT(t->shape), SHAPE_TEXT(before))) {
      return false;
    }
    *dtype = dtype_wider(*dtype, t->dtype);
  }
  if (!dtype_is_real(*dtype) && has_real_number) *dtype = GK_F32;
  if (*dtype == GK_BOOL) *dtype = GK_I64;
  return op_number_fits(op, NAMES[1], in[1], *dtype) && op_number_fits(op, NAMES[2], in[2], *dtype);
}

gk_status gk_clamp(gk_context *cx, const gk_tensor *x, const gk_operand *low,
                   const gk_operand *high, gk_tensor **y, gk_saved **saved) {
  op_frame op = op_begin(cx, "clamp");
  const gk_operand none = gk_number_operand(gk_integer(0));
  gk_operand in[MAP_INPUTS] = {{x}, low ? *low : none, high ? *high : none};
  gk_dtype dtype = GK_BOOL;
  gk_shape shape = SCALAR_SHAPE;
  if (!OP_REQUIRE(&op, low || high, "there must be a min or a max") ||
      !match(&op, in, &dtype, &shape)) {
    return op_end(&op);
  }
  bool real = dtype_is_real(dtype);
  if (!low) in[1].number = real ? gk_real(-INFINITY) : gk_integer(INT64_MIN);
  if (!high) in[2].number = real ? gk_real(INFINITY) : gk_integer(INT64_MAX);
  round_number(&in[1], dtype);
  round_number(&in[2], dtype);
  gk_tensor *out = op_result(&op, "y", y, dtype, shape);
  op_map(&op, real ? REAL_CLAMP : INTEGER_CLAMP, out, in);
  clamp_slots *slots = op_save(&op, saved, clamp_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_f32_support(&op, F32_GRADIENTS_AND_DY);
    slots->has_high = high;
    for (int i = 0; i < MAP_INPUTS; i++) {
      save_gradient(&op, &slots->grad[i], NAMES[i], in[i].tensor);
      save_tensor(&op, &slots->in[i].tensor, NAMES[i], in[i].tensor);
      slots->in[i].number = in[i].number;
    }
  }
  return op_end(&op);
}
