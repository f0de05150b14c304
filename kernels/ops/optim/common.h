// The arithmetic of AdamW and of SGD with momentum, which the CPU and the GPU share.
#ifndef GK_KERNELS_OPS_OPTIM_COMMON_H
#define GK_KERNELS_OPS_OPTIM_COMMON_H

#include "common/fault.h"
#include "common/numeric.h"
#include "ops/optim/args.h"

// The scalars of one step, computed once for all elements of a group. `skip` is set if the gradient
// norm is measured and is not finite.
typedef struct {
  bool skip, adam;
  float grad_scale[2];  // clipping's factor, which may be too small for one f32
  float rate, decay;
  float beta1, beta2, rest1, rest2;  // rest = 1 - beta, computed before rounding to f32
  float root_correction, eps;
} update_plan;

// Points the rule at the group that starts at parameter `first`, and returns where it ends. A step
// over no parameter still has one group, so that it is counted.
static inline int next_group(const optimizer_step_args *args, int first, update_rule *rule) {
  const optim_parameter *list = args->parameters;
  int end = first;
  rule->is_counted = first > 0;
  if (first < args->count) {
    rule->lr = list[first].lr;
    rule->weight_decay = list[first].weight_decay;
  }
  while (end < args->count && list[end].lr == rule->lr &&
         list[end].weight_decay == rule->weight_decay) {
    end++;
  }
  return end;
}

// The elements for the dense loops, which leave row-sparse tables out.
static inline int64_t dense_count(const optim_parameter *p) {
  return p->touched ? 0 : p->arrays.count;
}

// The rows for the loops over row-sparse tables.
HOST_DEVICE int64_t table_rows(const optim_parameter *p) {
  return p->touched ? p->arrays.count / p->width : 0;
}

// Runs once for each group. The first advances the step count, unless the step is skipped.
// `squares` is the squared norm of all gradients, which only clipping reads.
HOST_DEVICE update_plan plan_update(const update_rule *rule, double squares) {
  double norm = rule->clip > 0 ? sqrt(squares) : 0, lr = *rule->lr;
  if (rule->clip > 0 && rule->grad_norm) *rule->grad_norm = (float)norm;
  update_plan plan;
  plan.skip = !(norm < INFINITY);
  double step = (double)max64(*rule->step, 0) + (rule->is_counted ? 0 : 1);
  if (!plan.skip && !rule->is_counted && *rule->step < INT64_MAX) *rule->step += 1;
  plan.adam = rule->adam;
  double scale = norm > rule->clip ? rule->clip / norm : 1;
  plan.grad_scale[0] = scale < 0x1p-64 ? 0x1p-64F : 1;
  plan.grad_scale[1] = (float)(scale / plan.grad_scale[0]);
  plan.rate = (float)(rule->adam ? lr / (1 - pow(rule->beta1, step)) : lr);
  plan.decay = (float)(rule->adam ? lr * rule->weight_decay : rule->weight_decay);
  plan.beta1 = (float)rule->beta1;
  plan.beta2 = (float)rule->beta2;
  plan.rest1 = (float)(1 - rule->beta1);
  plan.rest2 = (float)(1 - rule->beta2);
  plan.root_correction = (float)(1 / sqrt(1 - pow(rule->beta2, step)));
  plan.eps = (float)rule->eps;
  return plan;
}

// The weight to update: the f32 master weight, unless the 16-bit value has been overwritten since
// the last step.
HOST_DEVICE float current_weight(gk_dtype dtype, float value, float master) {
  float rounded = half_to_float(dtype, float_to_half(dtype, master));
  return rounded == value ? master : value;
}

HOST_DEVICE float clipped(const update_plan *plan, float grad) {
  return grad * plan->grad_scale[0] * plan->grad_scale[1];
}

// Each returns the new weight.

HOST_DEVICE float adamw_update(const update_plan *plan, float weight, float grad, float *momentum,
                               float *variance) {
  grad = clipped(plan, grad);
  *momentum = plan->beta1 * *momentum + plan->rest1 * grad;
  *variance = plan->beta2 * *variance + plan->rest2 * grad * grad;
  float direction = *momentum / (sqrtf(*variance) * plan->root_correction + plan->eps);
  if (*variance == INFINITY) direction = NAN;  // a step of 0 would freeze the weight for good
  return weight - (plan->decay * weight + plan->rate * direction);
}

HOST_DEVICE float sgd_update(const update_plan *plan, float weight, float grad, float *velocity) {
  *velocity = plan->beta1 * *velocity + (clipped(plan, grad) + plan->decay * weight);
  return weight - plan->rate * *velocity;
}

// Threads that share an id all store the same byte.
HOST_DEVICE void mark_row(const mark_rows_args *args, int64_t position, fault_sink faults) {
  int64_t row = load_integer(args->ids, args->ids_dtype, position);
  if (!check_index(faults, row, args->rows)) row = 0;
  if (args->rows > 0) args->touched[row] = 1;
}

#endif
