// Elementwise functions of one tensor, and the map on which all elementwise ops run.
#include "ops/elementwise/elementwise.h"
#include "ops/saved.h"

// A number as an f32 operand for a result of `dtype`. If the nearest f32 is a tie between two
// 16-bit values, it moves one step to the number's side, so that 0 + number is rounded only once.
static float operand_for(gk_dtype dtype, gk_scalar number) {
  float nearest = round_scalar(GK_F32, number);
  if (!dtype_is_half(dtype) || nearest != nearest) return nearest;
  float once = round_scalar(dtype, number);
  return once == round_scalar(dtype, gk_real(nearest)) ? nearest : nextafterf(nearest, once);
}

bool op_map(op_frame *op, formula f, gk_tensor *y, const gk_operand in[MAP_INPUTS]) {
  if (!op_ok(op)) return false;
  walk w = WALK(y->shape, y, in[0].tensor, in[1].tensor, in[2].tensor);
  gk_scalar a = in[0].number, b = in[1].number, c = in[2].number;
  if (f > END_OF_REAL_FORMULAS)
    return OP_RUN(op, map_integers, w, f, {a.integer, b.integer, c.integer});
  return OP_RUN(op, map_reals, w, f,
                {operand_for(y->dtype, a), operand_for(y->dtype, b), operand_for(y->dtype, c)});
}

bool op_arithmetic_input(op_frame *op, const char *name, const gk_tensor *t, unsigned types) {
  return OP_REQUIRE(op, !t || t->dtype != GK_F64,
                    "%s is f64, which serves storage and casts only: convert it to f32", name) &&
         op_input(op, name, t, types);
}

void op_activation_backward(op_frame *op, gk_activation act, gk_tensor *dx, const gk_tensor *dy,
                            const gk_tensor *x) {
  static const formula gradients[] = {[GK_ACT_RELU] = REAL_RELU_GRAD,
                                      [GK_ACT_SIGMOID] = REAL_SIGMOID_GRAD,
                                      [GK_ACT_SILU] = REAL_SILU_GRAD,
                                      [GK_ACT_GELU] = REAL_GELU_GRAD};
  if (act == GK_ACT_NONE) {
    op_copy(op, dx, dy);
  } else {
    OP_MAP(op, gradients[act], dx, {x}, {dy});
  }
}

typedef struct {
  const char *name;
  formula real, gradient;  // with no gradient, the result is a bool
  formula integer;         // its second input is 0; with none, integers become f32
} unary_rule;

static const unary_rule RULES[] = {
    [GK_NEG] = {"neg", REAL_NEG, REAL_NEG_GRAD, INTEGER_NEG},
    [GK_ABS] = {"abs", REAL_ABS, REAL_ABS_GRAD, INTEGER_ABS},
    [GK_RELU] = {"relu", REAL_RELU, REAL_RELU_GRAD, INTEGER_MAXIMUM},
    [GK_BNOT] = {"bnot", .integer = INTEGER_BNOT},
    [GK_EXP] = {"exp", REAL_EXP, REAL_EXP_GRAD},
    [GK_LOG] = {"log", REAL_LOG, REAL_LOG_GRAD},
    [GK_SQRT] = {"sqrt", REAL_SQRT, REAL_SQRT_GRAD},
    [GK_RSQRT] = {"rsqrt", REAL_RSQRT, REAL_RSQRT_GRAD},
    [GK_TANH] = {"tanh", REAL_TANH, REAL_TANH_GRAD},
    [GK_SIN] = {"sin", REAL_SIN, REAL_SIN_GRAD},
    [GK_COS] = {"cos", REAL_COS, REAL_COS_GRAD},
    [GK_SIGMOID] = {"sigmoid", REAL_SIGMOID, REAL_SIGMOID_GRAD},
    [GK_SILU] = {"silu", REAL_SILU, REAL_SILU_GRAD},
    [GK_GELU] = {"gelu", REAL_GELU, REAL_GELU_GRAD},
    [GK_GELU_TANH] = {"gelu", REAL_GELU_TANH, REAL_GELU_TANH_GRAD},
    [GK_SOFTPLUS] = {"softplus", REAL_SOFTPLUS, REAL_SOFTPLUS_GRAD},
    [GK_LOG1P] = {"log1p", REAL_LOG1P, REAL_LOG1P_GRAD},
    [GK_FLOOR] = {"floor", REAL_FLOOR, REAL_ZERO_GRAD, INTEGER_ADD},
    [GK_CEIL] = {"ceil", REAL_CEIL, REAL_ZERO_GRAD, INTEGER_ADD},
    [GK_ROUND] = {"round", REAL_ROUND, REAL_ZERO_GRAD, INTEGER_ADD},
    [GK_SIGN] = {"sign", REAL_SIGN, REAL_ZERO_GRAD, INTEGER_SIGN},
    [GK_ISNAN] = {"isnan", REAL_ISNAN},
    [GK_ISINF] = {"isinf", REAL_ISINF},
    [GK_ISFINITE] = {"isfinite", REAL_ISFINITE},
};

typedef struct {
  const gk_tensor *dy;
  grad_slot dx;
  const gk_tensor *x;
  formula gradient;
} unary_slots;

static void unary_backward(op_frame *op, void *state) {
  const unary_slots *slots = state;
  if (slots->dx.tensor) OP_MAP(op, slots->gradient, slots->dx.tensor, {slots->x}, {slots->dy});
}

gk_status gk_unary(gk_context *cx, gk_unary_op which, const gk_tensor *x, gk_tensor **y,
                   gk_saved **saved) {
  if ((size_t)which >= sizeof RULES / sizeof *RULES) {
    return context_fail(cx, GK_ERROR_ARGUMENT, "there is no unary op %d", (int)which);
  }
  const unary_rule *rule = &RULES[which];
  op_frame op = op_begin(cx, rule->name);
  if (!op_arithmetic_input(&op, "x", x, rule->real ? ARITHMETIC_TYPES : INTEGER_TYPES)) {
    return op_end(&op);
  }
  gk_dtype dtype = dtype_is_real(x->dtype) || rule->integer ? x->dtype : GK_F32;
  formula f = dtype_is_real(dtype) ? rule->real : rule->integer;
  if (dtype == GK_BOOL && which == GK_BNOT) f = INTEGER_EQ;
  if (dtype == GK_BOOL && which == GK_NEG) dtype = GK_I64;
  if (rule->real && !rule->gradient) dtype = GK_BOOL;

  gk_tensor *out = op_result(&op, "y", y, dtype, x->shape);
  OP_MAP(&op, f, out, {x});
  unary_slots *slots = op_save(&op, saved, unary_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_f32_support(&op, F32_GRADIENTS_AND_DY);
    bool needs_x = dtype_is_real(dtype) && which != GK_NEG && rule->gradient != REAL_ZERO_GRAD;
    save_gradient(&op, &slots->dx, "x", rule->gradient ? x : NULL);
    save_tensor(&op, &slots->x, "x", needs_x && dtype_is_real(x->dtype) ? x : NULL);
    slots->gradient = rule->gradient;
  }
  return op_end(&op);
}
