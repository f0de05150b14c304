// Elementwise ops of two operands: their types, their shapes, and gradients across a broadcast.
#include "ops/elementwise/elementwise.h"
#include "ops/reduce/reduce.h"
#include "ops/saved.h"

typedef enum {
  ARITHMETIC,  // bools count as i64
  CHOICE,      // the result is one of the operands
  BITWISE,
  SHIFT,  // bools count as i64
  COMPARISON,
} family;

enum { NEEDS_A = 1, NEEDS_B = 2, NEEDS_BOTH = NEEDS_A | NEEDS_B };

// A formula of a, b and dy, and which of the first two it reads. The others are not kept.
typedef struct {
  formula formula;
  int needs;
} gradient_rule;

typedef struct {
  const char *name;
  family family;
  formula real, integer;  // with no integer formula, integers become f32
  gradient_rule gradient[2];
} binary_rule;

// clang-format off
static const binary_rule RULES[] = {
    [GK_ADD] = {"add", ARITHMETIC, REAL_ADD, INTEGER_ADD, {{REAL_ADD_GRAD}, {REAL_ADD_GRAD}}},
    [GK_SUB] = {"sub", ARITHMETIC, REAL_SUB, INTEGER_SUB, {{REAL_ADD_GRAD}, {REAL_SUB_GRAD_B}}},
    [GK_MUL] = {"mul", ARITHMETIC, REAL_MUL, INTEGER_MUL,
                {{REAL_MUL_GRAD_A, NEEDS_B}, {REAL_MUL_GRAD_B, NEEDS_A}}},
    [GK_DIV] = {"div", ARITHMETIC, REAL_DIV, NO_FORMULA,
                {{REAL_DIV_GRAD_A, NEEDS_B}, {REAL_DIV_GRAD_B, NEEDS_BOTH}}},
    [GK_POW] = {"pow", ARITHMETIC, REAL_POW, INTEGER_POW,
                {{REAL_POW_GRAD_A, NEEDS_BOTH}, {REAL_POW_GRAD_B, NEEDS_BOTH}}},
    [GK_IDIV] = {"idiv", ARITHMETIC, REAL_IDIV, INTEGER_IDIV, {{REAL_ZERO_GRAD}, {REAL_ZERO_GRAD}}},
    [GK_MOD] = {"mod", ARITHMETIC, REAL_MOD, INTEGER_MOD,
                {{REAL_ADD_GRAD}, {REAL_MOD_GRAD_B, NEEDS_BOTH}}},
    [GK_MAXIMUM] = {"maximum", CHOICE, REAL_MAXIMUM, INTEGER_MAXIMUM,
                    {{REAL_GREATER_GRAD, NEEDS_BOTH}, {REAL_LESSER_GRAD, NEEDS_BOTH}}},
    [GK_MINIMUM] = {"minimum", CHOICE, REAL_MINIMUM, INTEGER_MINIMUM,
                    {{REAL_LESSER_GRAD, NEEDS_BOTH}, {REAL_GREATER_GRAD, NEEDS_BOTH}}},
    [GK_BAND] = {"band", BITWISE, NO_FORMULA, INTEGER_BAND},
    [GK_BOR] = {"bor", BITWISE, NO_FORMULA, INTEGER_BOR},
    [GK_BXOR] = {"bxor", BITWISE, NO_FORMULA, INTEGER_BXOR},
    [GK_SHL] = {"shl", SHIFT, NO_FORMULA, INTEGER_SHL},
    [GK_SHR] = {"shr", SHIFT, NO_FORMULA, INTEGER_SHR},
    [GK_LT] = {"lt", COMPARISON, REAL_LT, INTEGER_LT},
    [GK_LE] = {"le", COMPARISON, REAL_LE, INTEGER_LE},
    [GK_GT] = {"gt", COMPARISON, REAL_GT, INTEGER_GT},
    [GK_GE] = {"ge", COMPARISON, REAL_GE, INTEGER_GE},
    [GK_EQ] = {"eq", COMPARISON, REAL_EQ, INTEGER_EQ},
    [GK_NE] = {"ne", COMPARISON, REAL_NE, INTEGER_NE},
};
// clang-format on

// x ^ 2 is common, and a general power costs many times a product.
static const binary_rule SQUARE = {
    "pow", ARITHMETIC, REAL_SQUARE, INTEGER_POW, {{REAL_SQUARE_GRAD, NEEDS_A}}};
static const binary_rule WHERE = {"where", CHOICE, REAL_WHERE, INTEGER_WHERE};
static const binary_rule GAP = {"allclose", COMPARISON, REAL_GAP, INTEGER_GAP};

static const char *const OPERAND_NAMES[] = {"a", "b"};

// Two checked operands, the type in which they meet, and the shape that they broadcast to.
typedef struct {
  gk_operand operand[2];
  gk_dtype dtype;
  gk_shape shape;
} pair;

// ---- Types and shapes ----

static gk_dtype common_dtype(const binary_rule *rule, gk_operand a, gk_operand b) {
  gk_dtype dtype = a.tensor || b.tensor ? GK_BOOL : GK_I64;
  if (a.tensor) dtype = dtype_wider(dtype, a.tensor->dtype);
  if (b.tensor) dtype = dtype_wider(dtype, b.tensor->dtype);
  if (dtype_is_real(dtype)) return dtype;
  bool real_number = (!a.tensor && !a.number.is_integer) || (!b.tensor && !b.number.is_integer);
  if (real_number || !rule->integer) return GK_F32;
  return dtype == GK_BOOL && (rule->family == ARITHMETIC || rule->family == SHIFT) ? GK_I64 : dtype;
}

static bool fits_i64(double real) {
  return real >= -0x1p63 && real < 0x1p63;
}

// As in Lua, 2.0 is as good as 2 for bit operations, and compares exactly with integers.
static bool admit_operand(op_frame *op, const binary_rule *rule, const char *name, gk_operand *x) {
  if (x->tensor) {
    return op_arithmetic_input(op, name, x->tensor, rule->real ? ARITHMETIC_TYPES : INTEGER_TYPES);
  }
  double real = x->number.real;
  bool whole = !x->number.is_integer && real == floor(real) && fits_i64(real);
  if (whole && (!rule->real || rule->family == COMPARISON)) x->number = gk_integer((int64_t)real);
  return OP_REQUIRE(op, rule->real || x->number.is_integer, "%s must be an integer, got %g", name,
                    real);
}

static bool match(op_frame *op, const binary_rule *rule, gk_operand a, gk_operand b, pair *p) {
  if (!admit_operand(op, rule, "a", &a) || !admit_operand(op, rule, "b", &b) ||
      !OP_REQUIRE(op, op->device, "a or b must be a tensor, got two numbers")) {
    return false;
  }
  *p = (pair){{a, b}, common_dtype(rule, a, b)};
  return OP_REQUIRE(op, shape_broadcast(operand_shape(a), operand_shape(b), &p->shape),
                    "shapes %s and %s do not broadcast together", SHAPE_TEXT(operand_shape(a)),
                    SHAPE_TEXT(operand_shape(b)));
}

static bool fit_numbers(op_frame *op, const binary_rule *rule, pair *p) {
  for (int i = 0; i < 2; i++) {
    if (rule->family == COMPARISON) {
      round_number(&p->operand[i], p->dtype);
    } else if (rule->family != SHIFT || i == 0) {
      op_number_fits(op, OPERAND_NAMES[i], p->operand[i], p->dtype);
    }
  }
  return op_ok(op);
}

// An integer tensor's elements must not be rounded to f32 to meet a number that is not whole. So
// the number becomes one that gives the same answers: the next integer, an infinity or NaN.
static void compare_exactly(gk_binary_op which, pair *p) {
  bool is_b = p->operand[0].tensor != NULL;
  gk_operand *x = &p->operand[is_b];
  if (x->tensor || x->number.is_integer || dtype_is_real(p->operand[!is_b].tensor->dtype)) return;
  double real = x->number.real;
  if (which == GK_EQ || which == GK_NE) {
    x->number = gk_real(NAN);
  } else if (!fits_i64(real)) {
    x->number = gk_real(real * INFINITY);
  } else {
    bool rounds_up = (which == GK_LT || which == GK_GE) == is_b;
    x->number = gk_integer((int64_t)(rounds_up ? ceil(real) : floor(real)));
    p->dtype = GK_I64;
  }
}

static formula formula_for(const binary_rule *rule, const pair *p) {
  return dtype_is_real(p->dtype) ? rule->real : rule->integer;
}

static void compute(op_frame *op, const binary_rule *rule, const pair *p, gk_tensor *y) {
  int64_t type_bits = (int64_t)(UINT64_MAX >> (64 - 8 * dtype_size(p->dtype)));
  OP_MAP(op, formula_for(rule, p), y, p->operand[0], p->operand[1], {NULL, gk_integer(type_bits)});
}

// ---- Gradients ----

typedef struct {
  const gk_tensor *dy;
  grad_slot grad[2];  // of a and b
  gk_operand a, b;    // a tensor only if a gradient needs it
  const binary_rule *rule;
} binary_slots;

static void binary_backward(op_frame *op, void *state) {
  const binary_slots *slots = state;
  const gk_tensor *dy = slots->dy;
  for (int side = 0; side < 2; side++) {
    if (!slots->grad[side].tensor) continue;
    gradient_rule rule = slots->rule->gradient[side];
    gk_operand in[MAP_INPUTS] = {{rule.needs & NEEDS_A ? slots->a.tensor : NULL, slots->a.number},
                                 {rule.needs & NEEDS_B ? slots->b.tensor : NULL, slots->b.number},
                                 {dy}};
    if (rule.formula == REAL_ADD_GRAD) {
      op_sum_to(op, slots->grad[side].tensor, dy);
    } else {
      op_map_gradient(op, rule.formula, slots->grad[side].tensor, dy->shape, in);
    }
  }
}

static void save_binary(op_frame *op, gk_saved **saved, const binary_rule *rule, const pair *p,
                        const gk_tensor *y) {
  binary_slots *slots = op_save(op, saved, binary_backward, sizeof *slots);
  if (!slots) return;
  slots->rule = rule;
  slots->a.number = p->operand[0].number;
  slots->b.number = p->operand[1].number;
  save_result(op, &slots->dy, y);
  save_f32_support(op, F32_GRADIENTS_AND_DY);
  int needs = 0;
  for (int side = 0; side < 2; side++) {
    const gk_tensor *t = rule->gradient[side].formula ? p->operand[side].tensor : NULL;
    save_gradient(op, &slots->grad[side], OPERAND_NAMES[side], t);
    if (t && dtype_is_real(t->dtype)) needs |= rule->gradient[side].needs;
  }
  save_tensor(op, &slots->a.tensor, "a", needs & NEEDS_A ? p->operand[0].tensor : NULL);
  save_tensor(op, &slots->b.tensor, "b", needs & NEEDS_B ? p->operand[1].tensor : NULL);
}

// ---- The ops ----

gk_status gk_binary(gk_context *cx, gk_binary_op which, gk_operand a, gk_operand b, gk_tensor **y,
                    gk_saved **saved) {
  if ((size_t)which >= sizeof RULES / sizeof *RULES) {
    return context_fail(cx, GK_ERROR_ARGUMENT, "there is no binary op %d", (int)which);
  }
  bool squares = which == GK_POW && !b.tensor && b.number.real == 2;
  const binary_rule *rule = squares ? &SQUARE : &RULES[which];
  op_frame op = op_begin(cx, rule->name);
  pair p;
  if (!match(&op, rule, a, b, &p) || !fit_numbers(&op, rule, &p)) return op_end(&op);
  if (rule->family == COMPARISON) compare_exactly(which, &p);
  gk_tensor *out = op_result(&op, "y", y, rule->family == COMPARISON ? GK_BOOL : p.dtype, p.shape);
  compute(&op, rule, &p, out);
  save_binary(&op, saved, rule, &p, out);
  return op_end(&op);
}

gk_status gk_update(gk_context *cx, gk_binary_op which, gk_tensor *target, gk_operand b) {
  static const char *const names[] = {
      [GK_ADD] = "add_", [GK_SUB] = "sub_", [GK_MUL] = "mul_", [GK_DIV] = "div_"};
  if ((size_t)which >= sizeof names / sizeof *names) {
    return context_fail(cx, GK_ERROR_ARGUMENT, "binary op %d has no form in place", (int)which);
  }
  const binary_rule *rule = &RULES[which];
  op_frame op = op_begin(cx, names[which]);
  pair p;
  if (op_arithmetic_input(&op, "the target", target, ARITHMETIC_TYPES & ~TYPE(GK_BOOL)) &&
      op_target(&op, "the target", target, ALL_TYPES) &&
      match(&op, rule, gk_tensor_operand(target), b, &p) && fit_numbers(&op, rule, &p) &&
      OP_REQUIRE(&op, shape_equal(p.shape, target->shape), "b of shape %s does not broadcast to %s",
                 SHAPE_TEXT(operand_shape(b)), SHAPE_TEXT(target->shape)) &&
      OP_REQUIRE(&op, dtype_is_real(target->dtype) || !dtype_is_real(p.dtype),
                 "the result is %s, which a target of %s cannot hold", gk_dtype_name(p.dtype),
                 gk_dtype_name(target->dtype))) {
    p.operand[1].tensor = op_unaliased(&op, b.tensor, target);
    compute(&op, rule, &p, target);
  }
  return op_end(&op);
}

typedef struct {
  const gk_tensor *dy;
  grad_slot grad[2];  // of a and b
  const gk_tensor *mask;
} where_slots;

static void where_backward(op_frame *op, void *state) {
  const where_slots *slots = state;
  for (int side = 0; side < 2; side++) {
    gk_operand in[MAP_INPUTS] = {{slots->mask}};
    in[1 + side].tensor = slots->dy;
    gk_tensor *grad = slots->grad[side].tensor;
    if (grad) op_map_gradient(op, REAL_WHERE, grad, slots->dy->shape, in);
  }
}

gk_status gk_where(gk_context *cx, const gk_tensor *mask, gk_operand a, gk_operand b, gk_tensor **y,
                   gk_saved **saved) {
  op_frame op = op_begin(cx, WHERE.name);
  pair p;
  gk_shape shape;
  if (!op_input(&op, "mask", mask, INTEGER_TYPES) || !match(&op, &WHERE, a, b, &p) ||
      !fit_numbers(&op, &WHERE, &p) ||
      !OP_REQUIRE(&op, shape_broadcast(mask->shape, p.shape, &shape),
                  "a mask of shape %s does not broadcast with values of shape %s",
                  SHAPE_TEXT(mask->shape), SHAPE_TEXT(p.shape))) {
    return op_end(&op);
  }
  gk_tensor *out = op_result(&op, "y", y, p.dtype, shape);
  OP_MAP(&op, formula_for(&WHERE, &p), out, {mask}, a, b);
  where_slots *slots = op_save(&op, saved, where_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_f32_support(&op, F32_GRADIENTS_AND_DY);
    save_gradient(&op, &slots->grad[0], "a", a.tensor);
    save_gradient(&op, &slots->grad[1], "b", b.tensor);
    save_tensor(&op, &slots->mask, "mask", mask);
  }
  return op_end(&op);
}

// The largest |a - b| - rtol |b|, or NaN.
static float largest_excess(op_frame *op, const pair *p, double rtol) {
  gk_tensor *excess = op_temporary(op, GK_F32, p->shape), *largest = NULL;
  compute(op, &GAP, p, excess);
  OP_MAP(op, REAL_EXCESS, excess, {excess}, p->operand[1], {NULL, gk_real(rtol)});
  float value = NAN;
  if (op_ok(op) && op_check(op, gk_reduce(op->cx, GK_MAX, excess, NULL, &largest, NULL)) &&
      op_adopt(op, largest)) {
    op_check(op, gk_tensor_read(op->cx, largest, &value, sizeof value));
  }
  return value;
}

gk_status gk_allclose(gk_context *cx, gk_operand a, gk_operand b, double rtol, double atol,
                      bool *close) {
  op_frame op = op_begin(cx, GAP.name);
  pair p;
  if (OP_REQUIRE(&op, rtol >= 0, "rtol must be at least 0, got %g", rtol) &&
      OP_REQUIRE(&op, atol >= 0, "atol must be at least 0, got %g", atol) &&
      op_check(&op, refuse_capture(cx, op.name)) && match(&op, &GAP, a, b, &p) &&
      fit_numbers(&op, &GAP, &p) && op_valid_shape(&op, p.shape)) {
    *close = shape_numel(p.shape) == 0 || largest_excess(&op, &p, rtol) <= (float)atol;
  }
  return op_end(&op);
}
