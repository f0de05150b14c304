// Losses that are a formula of each element and its target, summed in f32 or better.
#include "ops/elementwise/elementwise.h"
#include "ops/reduce/reduce.h"
#include "ops/saved.h"

// Each formula takes x, the target and pos_weight.
typedef struct {
  const char *name;
  formula loss;
  formula slope[2];  // times the factor, the derivative by x and by the target
  double factor[2];
} loss_rule;

typedef struct {
  const gk_tensor *x, *target, *weight, *pos_weight;
} loss_inputs;

static void weighted_terms(op_frame *op, formula f, gk_tensor *terms, const loss_inputs *in) {
  OP_MAP(op, f, terms, {in->x}, {in->target}, {in->pos_weight, gk_integer(1)});
  if (in->weight) OP_MAP(op, REAL_MUL, terms, {terms}, {in->weight});
}

typedef struct {
  const gk_tensor *dy;
  grad_slot grad[2];
  loss_inputs in;
  const loss_rule *rule;
  double share;  // of each element in the loss
} loss_slots;

static void loss_backward(op_frame *op, void *state) {
  const loss_slots *slots = state;
  gk_tensor *slopes = op_temporary(op, GK_F32, slots->in.x->shape);
  for (int side = 0; side < 2; side++) {
    if (!slots->grad[side].tensor) continue;
    weighted_terms(op, slots->rule->slope[side], slopes, &slots->in);
    OP_MAP(op, REAL_MUL_MUL, slots->grad[side].tensor, {slopes},
           {NULL, gk_real(slots->rule->factor[side] * slots->share)}, {slots->dy});
  }
}

static bool check_weight(op_frame *op, const char *name, const gk_tensor *t, const gk_tensor *x) {
  return !t || (op_arithmetic_input(op, name, t, ARITHMETIC_TYPES) &&
                OP_REQUIRE(op, shape_broadcasts_to(t->shape, x->shape),
                           "%s of shape %s does not broadcast to %s", name, SHAPE_TEXT(t->shape),
                           SHAPE_TEXT(x->shape)));
}

static gk_status compute(gk_context *cx, const loss_rule *rule, loss_inputs in,
                         gk_loss_reduction how, gk_tensor **loss, gk_saved **saved) {
  op_frame op = op_begin(cx, rule->name);
  if (!op_input(&op, "x", in.x, FLOAT_TYPES) ||
      !op_arithmetic_input(&op, "target", in.target, ARITHMETIC_TYPES) ||
      !op_shape(&op, "target", in.target, in.x->shape) ||
      !check_weight(&op, "weight", in.weight, in.x) ||
      !check_weight(&op, "pos_weight", in.pos_weight, in.x) ||
      !OP_REQUIRE(&op, (unsigned)how <= GK_LOSS_NONE, "reduction %d is unknown", (int)how)) {
    return op_end(&op);
  }
  bool reduces = how != GK_LOSS_NONE;
  gk_tensor *out = op_result(&op, "loss", loss, GK_F32, reduces ? SCALAR_SHAPE : in.x->shape);
  gk_tensor *terms = reduces ? op_temporary(&op, GK_F32, in.x->shape) : out;
  weighted_terms(&op, rule->loss, terms, &in);
  if (reduces) op_reduce(&op, how == GK_LOSS_MEAN ? GK_MEAN : GK_SUM, terms, ALL_AXES, out, NULL);
  loss_slots *slots = op_save(&op, saved, loss_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_f32_support(&op, F32_GRADIENTS_AND_DY);
    save_gradient(&op, &slots->grad[0], "x", in.x);
    save_gradient(&op, &slots->grad[1], "target", in.target);
    save_tensor(&op, &slots->in.x, "x", in.x);
    save_tensor(&op, &slots->in.target, "target", in.target);
    save_tensor(&op, &slots->in.weight, "weight", in.weight);
    save_tensor(&op, &slots->in.pos_weight, "pos_weight", in.pos_weight);
    slots->rule = rule;
    slots->share = how == GK_LOSS_MEAN ? 1 / (double)gk_tensor_numel(in.x) : 1;
  }
  return op_end(&op);
}

gk_status gk_mse_loss(gk_context *cx, const gk_tensor *x, const gk_tensor *target,
                      gk_loss_reduction reduction, gk_tensor **loss, gk_saved **saved) {
  static const loss_rule rule = {"mse_loss", REAL_SQUARED_GAP, {REAL_SUB, REAL_SUB}, {2, -2}};
  return compute(cx, &rule, (loss_inputs){x, target}, reduction, loss, saved);
}

gk_status gk_binary_cross_entropy_with_logits(gk_context *cx, const gk_tensor *x,
                                              const gk_tensor *target, const gk_tensor *weight,
                                              const gk_tensor *pos_weight,
                                              gk_loss_reduction reduction, gk_tensor **loss,
                                              gk_saved **saved) {
  static const loss_rule rule = {
      "binary_cross_entropy_with_logits", REAL_BCE, {REAL_BCE_SLOPE_A, REAL_BCE_SLOPE_B}, {1, 1}};
  return compute(cx, &rule, (loss_inputs){x, target, weight, pos_weight}, reduction, loss, saved);
}
