// AdamW and SGD. Everything that can fail comes before the one kernel that writes.
#include <stdlib.h>

#include "dist/transfer.h"

// A strided tensor is updated in a contiguous copy, which is then written back.
typedef struct {
  gk_tensor *tensor;
  const gk_tensor *copy;
} staged_tensor;

#define WRITTEN_PER_PARAMETER 4

typedef struct {
  op_frame *op;
  staged_tensor *staged;
  int64_t staged_count;
} step_frame;

static void *stage(step_frame *step, const char *name, gk_tensor *t, unsigned types,
                   const gk_tensor *value) {
  op_frame *op = step->op;
  if (!op_target(op, name, t, types) || !op_shape(op, name, t, value->shape)) return NULL;
  const gk_tensor *packed = op_contiguous(op, t);
  if (packed && packed != t) step->staged[step->staged_count++] = (staged_tensor){t, packed};
  return data_or_null(packed);
}

static parameter_arrays prepare(step_frame *step, const gk_parameter *p, const update_rule *rule) {
  op_frame *op = step->op;
  parameter_arrays arrays = {.decays = !p->no_decay};
  arrays.value = stage(step, "value", p->value, FLOAT_TYPES, p->value);
  if (!op_input(op, "grad", p->grad, FLOAT_TYPES) ||
      !op_shape(op, "grad", p->grad, p->value->shape)) {
    return arrays;
  }
  arrays.grad = data_or_null(op_contiguous(op, p->grad));
  arrays.count = gk_tensor_numel(p->value);
  arrays.dtype = p->value->dtype;
  arrays.grad_dtype = p->grad->dtype;
  if (dtype_is_half(arrays.dtype)) {
    arrays.master = stage(step, "master", p->master, TYPE(GK_F32), p->value);
  }
  if (rule->adam || rule->beta1 > 0) {
    arrays.momentum = stage(step, "momentum", p->momentum, TYPE(GK_F32), p->value);
  }
  if (rule->adam) arrays.variance = stage(step, "variance", p->variance, TYPE(GK_F32), p->value);
  return arrays;
}

// Gives `p` the flags of its gradient's rows, which the op has declared. An empty one needs none.
static void attach_flags(op_frame *op, optim_parameter *p, const gk_tensor *grad,
                         const gk_tensor *touched) {
  if (OP_REQUIRE(op, grad->shape.rank > 0, "a row-sparse grad must have an axis, got shape []") &&
      op_shape(op, "touched", touched, SHAPE(grad->shape.size[0])) &&
      OP_REQUIRE(op, gk_tensor_is_contiguous(touched), "touched must be contiguous") &&
      gk_tensor_numel(grad) > 0) {
    p->touched = touched->data;
    p->width = shape_product(grad->shape, 1, grad->shape.rank);
  }
}

static bool check_decay(op_frame *op, double decay) {
  return OP_REQUIRE(op, decay >= 0 && isfinite(decay),
                    "weight_decay must be finite and at least 0, got %g", decay);
}

// The options that have an entry for each parameter. Any may be NULL.
typedef struct {
  const gk_tensor *const *lrs;
  const double *weight_decays;
  const gk_tensor *const *touched;
} own_options;

static void attach_own_options(op_frame *op, optim_parameter *p, const gk_tensor *grad,
                               own_options own, int index) {
  const gk_tensor *lr = own.lrs ? own.lrs[index] : NULL;
  const gk_tensor *touched = own.touched ? own.touched[index] : NULL;
  if (lr && op_input(op, "lr", lr, TYPE(GK_F32)) && op_rank(op, "lr", lr, 0)) p->lr = lr->data;
  if (own.weight_decays && check_decay(op, own.weight_decays[index])) {
    p->weight_decay = own.weight_decays[index];
  }
  if (touched && op_input(op, "touched", touched, TYPE(GK_BOOL))) {
    attach_flags(op, p, grad, touched);
  }
}

// Adds to the message of a failure which parameter it concerns.
static void name_parameter(op_frame *op, int index, int count) {
  context_fail(op->cx, op->status, "%s (parameter %d of %d)", op->cx->message, index + 1, count);
}

static int by_address(const void *a, const void *b) {
  uintptr_t left = (uintptr_t)(*(const gk_tensor *const *)a)->data;
  uintptr_t right = (uintptr_t)(*(const gk_tensor *const *)b)->data;
  return (left > right) - (left < right);
}

// Shared elements would be updated twice, in a race. Strided values may interleave, as the columns
// of one matrix do, so they count as shared only if they start at the same element.
static bool check_distinct(op_frame *op, const gk_parameter *parameters, int count) {
  const gk_tensor **values = op_host_memory(op, (size_t)count, sizeof(gk_tensor *));
  if (!values) return false;
  size_t filled = 0;
  for (int i = 0; i < count; i++) {
    if (gk_tensor_numel(parameters[i].value) > 0) values[filled++] = parameters[i].value;
  }
  qsort(values, filled, sizeof(gk_tensor *), by_address);
  for (size_t i = 1; i < filled; i++) {
    const gk_tensor *a = values[i - 1], *b = values[i];
    if (a->data == b->data || (gk_tensor_is_contiguous(a) && tensors_overlap(a, b))) {
      return op_fail(op, GK_ERROR_ARGUMENT, "two parameters, of shapes %s and %s, share memory",
                     SHAPE_TEXT(a->shape), SHAPE_TEXT(b->shape));
    }
  }
  return true;
}

static bool check_list(op_frame *op, const gk_parameter *parameters, int count) {
  return OP_REQUIRE(op, count >= 0, "the count of parameters is %d", count) &&
         OP_REQUIRE(op, parameters || count == 0, "the parameters are missing");
}

static bool check_scalar(op_frame *op, const char *name, gk_tensor *t, gk_dtype dtype) {
  return op_target(op, name, t, TYPE(dtype)) && op_rank(op, name, t, 0);
}

static bool attach_state(op_frame *op, const gk_optimizer_state *state, update_rule *rule) {
  if (!OP_REQUIRE(op, state, "the state is missing") ||
      !op_input(op, "lr", state->lr, TYPE(GK_F32)) || !op_rank(op, "lr", state->lr, 0) ||
      !check_scalar(op, "step", state->step, GK_I64) ||
      (state->grad_norm && !check_scalar(op, "grad_norm", state->grad_norm, GK_F32))) {
    return false;
  }
  rule->lr = state->lr->data;
  rule->step = state->step->data;
  rule->grad_norm = data_or_null(state->grad_norm);
  return true;
}

static bool check_fraction(op_frame *op, const char *name, double value) {
  return OP_REQUIRE(op, value >= 0 && value < 1, "%s must be at least 0 and below 1, got %g", name,
                    value);
}

static bool check_rule(op_frame *op, const update_rule *rule) {
  return check_fraction(op, rule->adam ? "the first beta" : "momentum", rule->beta1) &&
         check_fraction(op, "the second beta", rule->beta2) &&
         OP_REQUIRE(op, !rule->adam || (float)rule->eps > 0, "eps must be above 0 in f32, got %g",
                    rule->eps) &&
         check_decay(op, rule->weight_decay) &&
         OP_REQUIRE(op, rule->clip >= 0, "clip must be at least 0, got %g", rule->clip);
}

// The squared norm of the replicated gradients, and that of the sharded ones over all
// ranks. Each rank gets the same bits, so that their copies of a parameter stay alike. NULL if no
// parameter is sharded.
static const double *global_squares(op_frame *op, const gk_parameter *parameters,
                                    const optim_parameter *list, int count) {
  int sharded = 0;
  for (int i = 0; i < count; i++) sharded += parameters[i].divided;
  if (sharded == 0) return NULL;
  int replicated = count - sharded, next[2] = {0, replicated};
  optim_parameter *sorted = op_host_memory(op, (size_t)count, sizeof *sorted);
  for (int i = 0; i < count && sorted; i++) sorted[next[parameters[i].divided]++] = list[i];
  gk_tensor *squares = op_temporary(op, GK_F64, SHAPE(2));
  gk_tensor *of_shards = op_view(op, squares, 1, SCALAR_SHAPE, NULL);
  OP_RUN(op, grad_squares, sorted, replicated, squares->data);
  OP_RUN(op, grad_squares, sorted + replicated, sharded, of_shards->data);
  OP_AGREE(op, 0, "%d divided parameters on %s", sharded, device_kind_name(op->device));
  return op_all_reduce(op, of_shards, GK_SUM) ? squares->data : NULL;
}

static gk_status take_step(op_frame *op, const gk_parameter *parameters, int count,
                           const gk_optimizer_state *state, update_rule rule, own_options own) {
  step_frame step = {op};
  if (!check_list(op, parameters, count) || !check_rule(op, &rule) ||
      !attach_state(op, state, &rule)) {
    return op_end(op);
  }
  optim_parameter *list = op_host_memory(op, (size_t)count, sizeof *list);
  step.staged = op_host_memory(op, (size_t)count, WRITTEN_PER_PARAMETER * sizeof *step.staged);
  for (int i = 0; i < count && op_ok(op); i++) {
    list[i] = (optim_parameter){prepare(&step, &parameters[i], &rule), .lr = rule.lr,
                                .weight_decay = rule.weight_decay};
    attach_own_options(op, &list[i], parameters[i].grad, own, i);
    if (!op_ok(op)) name_parameter(op, i, count);
  }
  check_distinct(op, parameters, count);
  const double *squares = rule.clip > 0 ? global_squares(op, parameters, list, count) : NULL;
  OP_RUN(op, optimizer_step, list, count, rule, squares);
  for (int64_t i = 0; i < step.staged_count; i++) {
    op_copy(op, step.staged[i].tensor, step.staged[i].copy);
  }
  return op_end(op);
}

gk_status gk_adamw_step_sized(gk_context *cx, const gk_parameter *parameters, int count,
                              const gk_optimizer_state *state, const gk_adamw_options *options,
                              size_t options_size) {
  op_frame op = op_begin(cx, "AdamW");
  gk_adamw_options given = OP_OPTIONS(&op, gk_adamw_options, options, options_size);
  return take_step(&op, parameters, count, state,
                   (update_rule){.adam = true,
                                 .beta1 = given.betas ? given.betas[0] : 0.9,
                                 .beta2 = given.betas ? given.betas[1] : 0.999,
                                 .eps = given.eps == 0 ? 1e-8 : given.eps,
                                 .weight_decay = given.weight_decay,
                                 .clip = given.clip},
                   (own_options){given.lrs, given.weight_decays, given.touched});
}

gk_status gk_sgd_step_sized(gk_context *cx, const gk_parameter *parameters, int count,
                            const gk_optimizer_state *state, const gk_sgd_options *options,
                            size_t options_size) {
  op_frame op = op_begin(cx, "SGD");
  gk_sgd_options given = OP_OPTIONS(&op, gk_sgd_options, options, options_size);
  return take_step(
      &op, parameters, count, state,
      (update_rule){
          .beta1 = given.momentum, .weight_decay = given.weight_decay, .clip = given.clip},
      (own_options){given.lrs, given.weight_decays, given.touched});
}

static parameter_arrays gradient_arrays(const gk_tensor *grad) {
  return (parameter_arrays){
      .grad = grad->data, .grad_dtype = grad->dtype, .count = gk_tensor_numel(grad)};
}

gk_status gk_zero_grad(gk_context *cx, const gk_parameter *parameters, int count) {
  op_frame op = op_begin(cx, "zero_grad");
  if (!check_list(&op, parameters, count) || count == 0) return op_end(&op);
  optim_parameter *list = op_host_memory(&op, (size_t)count, sizeof *list);
  for (int i = 0; i < count && op_ok(&op); i++) {
    if (!op_target(&op, "grad", parameters[i].grad, FLOAT_TYPES)) name_parameter(&op, i, count);
  }
  for (int i = 0; i < count && op_ok(&op); i++) {
    gk_tensor *grad = parameters[i].grad;
    if (gk_tensor_is_contiguous(grad)) {
      list[i].arrays = gradient_arrays(grad);
    } else {
      op_fill(&op, grad, gk_integer(0));
    }
  }
  OP_RUN(&op, zero_grad, list, count);
  return op_end(&op);
}

gk_status gk_mark_rows(gk_context *cx, gk_tensor *touched, const gk_tensor *ids) {
  op_frame op = op_begin(cx, "mark_rows");
  if (op_target(&op, "touched", touched, TYPE(GK_BOOL)) && op_rank(&op, "touched", touched, 1) &&
      OP_REQUIRE(&op, gk_tensor_is_contiguous(touched), "touched must be contiguous") &&
      op_input(&op, "ids", ids, INDEX_TYPES)) {
    const gk_tensor *packed = op_contiguous(&op, ids);
    OP_RUN(&op, mark_rows, touched->data, touched->shape.size[0], packed->data, ids->dtype,
           gk_tensor_numel(ids));
  }
  return op_end(&op);
}

gk_status gk_zero_rows(gk_context *cx, gk_tensor *grad, gk_tensor *touched) {
  op_frame op = op_begin(cx, "zero_rows");
  if (op_target(&op, "grad", grad, FLOAT_TYPES) &&
      op_target(&op, "touched", touched, TYPE(GK_BOOL)) &&
      OP_REQUIRE(&op, gk_tensor_is_contiguous(grad), "grad must be contiguous")) {
    optim_parameter p = {gradient_arrays(grad)};
    attach_flags(&op, &p, grad, touched);
    OP_RUN(&op, zero_grad, &p, 1);
    if (!p.touched) op_fill(&op, touched, gk_integer(0));
  }
  return op_end(&op);
}
