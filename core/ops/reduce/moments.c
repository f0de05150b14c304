// Variance, standard deviation and vector norms: a formula of each element into f32, a reduction,
// and a formula of the result.
#include "ops/elementwise/elementwise.h"
#include "ops/reduce/reduce.h"
#include "ops/saved.h"

typedef struct {
  const gk_tensor *dy;
  grad_slot dx;
  const gk_tensor *x;
  const gk_tensor *mean;   // of the deviations from the first element; NULL for a norm
  const gk_tensor *value;  // the result in f32, in the plan's kept shape; NULL for a variance
  reduction_plan plan;
  double parameter;  // a norm's p, or what a variance divides by
} moment_slots;

static gk_tensor *begin(op_frame *op, const gk_tensor *x, gk_reduce_options options,
                        moment_slots *m, gk_tensor **y) {
  if (!op_arithmetic_input(op, "x", x, ARITHMETIC_TYPES) ||
      !op_plan_reduction(op, x, options, &m->plan)) {
    return NULL;
  }
  m->x = x;
  return op_result(op, "y", y, dtype_is_real(x->dtype) ? x->dtype : GK_F32, m->plan.result);
}

static gk_status finish(op_frame *op, const moment_slots *m, gk_tensor *out, const gk_tensor *value,
                        backward_function *backward, gk_saved **saved) {
  op_copy(op, op_view(op, out, 0, m->plan.kept, NULL), value);
  moment_slots *slots = op_save(op, saved, backward, sizeof *slots);
  if (slots) {
    save_result(op, &slots->dy, out);
    save_f32_support(op, F32_GRADIENTS_AND_DY);
    save_gradient(op, &slots->dx, "x", m->x);
    save_tensor(op, &slots->x, "x", m->x);
    save_tensor(op, &slots->mean, "the mean", m->mean);
    save_tensor(op, &slots->value, "the result", m->value);
    slots->plan = m->plan;
    slots->parameter = m->parameter;
  }
  return op_end(op);
}

static gk_tensor *reduced(op_frame *op, gk_reduction which, const gk_tensor *terms,
                          const reduction_plan *plan) {
  gk_tensor *result = op_temporary(op, GK_F32, plan->kept);
  op_reduce(op, which, terms, plan->axes, result, NULL);
  return result;
}

static const gk_tensor *kept_dy(op_frame *op, const moment_slots *slots) {
  return op_view(op, op_contiguous(op, slots->dy), 0, slots->plan.kept, NULL);
}

// ---- Variance ----

// x less the first element of its reduction, so that a large mean costs no precision.
static gk_tensor *deviations(op_frame *op, const gk_tensor *x, const reduction_plan *plan) {
  gk_tensor *result = op_temporary(op, GK_F32, x->shape);
  if (gk_tensor_numel(x) == 0) return result;
  formula subtract = dtype_is_real(x->dtype) ? REAL_SUB : INTEGER_SUB;
  OP_MAP(op, subtract, result, {x}, {op_view(op, x, 0, plan->kept, x->stride)});
  return result;
}

static void variance_backward(op_frame *op, void *state) {
  const moment_slots *slots = state;
  if (!slots->dx.tensor) return;
  gk_tensor *factor = op_temporary(op, GK_F32, slots->plan.kept);
  OP_MAP(op, REAL_DIV_MUL, factor, {kept_dy(op, slots)}, {slots->value, gk_real(0.5)},
         {NULL, gk_real(1 / slots->parameter)});
  OP_MAP(op, REAL_SUB_MUL, slots->dx.tensor, {deviations(op, slots->x, &slots->plan)},
         {slots->mean}, {factor});
}

static gk_status variance(op_frame *op, bool root, const gk_tensor *x, double correction,
                          gk_reduce_options options, gk_tensor **y, gk_saved **saved) {
  moment_slots m = {0};
  OP_REQUIRE(op, isfinite(correction), "correction must be finite, got %g", correction);
  gk_tensor *out = begin(op, x, options, &m, y);
  if (!out) return op_end(op);
  m.parameter = fmax(0, (double)m.plan.length - correction);
  gk_tensor *terms = deviations(op, x, &m.plan);
  m.mean = reduced(op, GK_MEAN, terms, &m.plan);
  OP_MAP(op, REAL_SQUARED_GAP, terms, {terms}, {m.mean});
  gk_tensor *value = reduced(op, GK_MEAN, terms, &m.plan);
  OP_MAP(op, REAL_MUL, value, {value}, {NULL, gk_real((double)m.plan.length / m.parameter)});
  if (root) OP_MAP(op, REAL_SQRT, value, {value});
  m.value = root ? value : NULL;
  return finish(op, &m, out, value, variance_backward, saved);
}

gk_status gk_var_sized(gk_context *cx, const gk_tensor *x, double correction,
                       const gk_reduce_options *options, gk_tensor **y, gk_saved **saved,
                       size_t options_size) {
  op_frame op = op_begin(cx, "var");
  gk_reduce_options given = OP_OPTIONS(&op, gk_reduce_options, options, options_size);
  return variance(&op, false, x, correction, given, y, saved);
}

gk_status gk_std_sized(gk_context *cx, const gk_tensor *x, double correction,
                       const gk_reduce_options *options, gk_tensor **y, gk_saved **saved,
                       size_t options_size) {
  op_frame op = op_begin(cx, "std");
  gk_reduce_options given = OP_OPTIONS(&op, gk_reduce_options, options, options_size);
  return variance(&op, true, x, correction, given, y, saved);
}

// ---- Norms ----

// Elements that tie for an infinite p share the gradient evenly.
static void extreme_backward(op_frame *op, const moment_slots *slots, const gk_tensor *dy) {
  gk_tensor *signs = op_temporary(op, GK_F32, slots->x->shape);
  gk_tensor *ties = op_temporary(op, GK_F32, slots->x->shape);
  OP_MAP(op, REAL_SIGN_AT, signs, {slots->x}, {slots->value});
  OP_MAP(op, REAL_ABS, ties, {signs});
  OP_MAP(op, REAL_DIV_MUL, slots->dx.tensor, {signs}, {reduced(op, GK_SUM, ties, &slots->plan)},
         {dy});
}

static void norm_backward(op_frame *op, void *state) {
  const moment_slots *slots = state;
  gk_tensor *dx = slots->dx.tensor;
  if (!dx) return;
  const gk_tensor *dy = kept_dy(op, slots);
  double p = slots->parameter;
  if (p == 0) {
    op_fill(op, dx, gk_integer(0));
  } else if (p == 1) {
    OP_MAP(op, REAL_ABS_GRAD, dx, {slots->x}, {dy});
  } else if (p == 2) {
    OP_MAP(op, REAL_DIV_MUL, dx, {slots->x}, {slots->value}, {dy});
  } else if (isinf(p)) {
    extreme_backward(op, slots, dy);
  } else {
    gk_tensor *slopes = op_temporary(op, GK_F32, dx->shape);
    OP_MAP(op, REAL_NORM_SLOPE, slopes, {slots->x}, {slots->value}, {NULL, gk_real(p)});
    OP_MAP(op, REAL_MUL, dx, {slopes}, {dy});
  }
}

gk_status gk_norm_sized(gk_context *cx, const gk_tensor *x, double p,
                        const gk_reduce_options *options, gk_tensor **y, gk_saved **saved,
                        size_t options_size) {
  op_frame op = op_begin(cx, "norm");
  gk_reduce_options given = OP_OPTIONS(&op, gk_reduce_options, options, options_size);
  moment_slots m = {.parameter = p};
  OP_REQUIRE(&op, p == p, "p must be a number, got nan");
  gk_tensor *out = begin(&op, x, given, &m, y);
  if (!out || (isinf(p) && !op_can_choose(&op, x, &m.plan))) return op_end(&op);
  formula term = p == 2 ? REAL_SQUARE : p == 0 ? REAL_NE : REAL_ABS_POW;
  if (p == 1 || isinf(p)) term = REAL_ABS;
  gk_tensor *terms = op_temporary(&op, GK_F32, x->shape);
  OP_MAP(&op, term, terms, {x}, {NULL, gk_real(p)});
  gk_tensor *value = reduced(&op, !isinf(p) ? GK_SUM : p > 0 ? GK_MAX : GK_MIN, terms, &m.plan);
  if (term == REAL_SQUARE) OP_MAP(&op, REAL_SQRT, value, {value});
  if (term == REAL_ABS_POW) OP_MAP(&op, REAL_POW, value, {value}, {NULL, gk_real(1 / p)});
  m.value = value;
  return finish(&op, &m, out, value, norm_backward, saved);
}
