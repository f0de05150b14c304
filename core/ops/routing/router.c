// The choice of experts and their weights, and the loss that keeps the choices balanced.
#include "layout/sort.h"
#include "ops/routing/routing.h"
#include "ops/saved.h"

static router_logits logits_of(const gk_tensor *logits) {
  return (router_logits){.data = logits->data,
                         .dtype = logits->dtype,
                         .tokens = shape_product(logits->shape, 0, logits->shape.rank - 1),
                         .experts = (int32_t)shape_last(logits->shape)};
}

static route_args routing_of(const gk_tensor *logits, const gk_route_options *rules,
                             int64_t top_k) {
  return (route_args){.logits = logits_of(logits),
                      .gate = (gk_gate)rules->gate,
                      .top_k = (int32_t)top_k,
                      .scale = rules->scale != 0 ? (float)rules->scale : 1};
}

// The experts, over the assignments that their counts are shares of and the tokens of the mean.
static float balance_scale(const gk_tensor *logits, int64_t top_k) {
  router_logits all = logits_of(logits);
  double divisor = (double)all.tokens * (double)top_k * (double)all.tokens;
  return divisor > 0 ? (float)(all.experts / divisor) : 0;
}

static bool check_groups(op_frame *op, int64_t experts, int64_t top_k, int64_t groups,
                         int64_t top) {
  if (groups == 0) {
    return OP_REQUIRE(op, top == 0, "top_groups is %" PRId64 ", but expert_groups is missing", top);
  }
  return OP_REQUIRE(op, groups > 0 && groups <= MAX_EXPERT_GROUPS && experts % groups == 0,
                    "expert_groups must be from 1 to %d and divide the %" PRId64
                    " experts, got %" PRId64,
                    MAX_EXPERT_GROUPS, experts, groups) &&
         OP_REQUIRE(op, top >= 1 && top <= groups,
                    "top_groups must be from 1 to expert_groups, %" PRId64 ", got %" PRId64, groups,
                    top) &&
         OP_REQUIRE(op, top_k <= experts / groups * top,
                    "top_k is %" PRId64 ", but top_groups = %" PRId64 " leaves %" PRId64 " experts",
                    top_k, top, experts / groups * top);
}

bool op_check_router(op_frame *op, int64_t experts, int64_t top_k, const gk_route_options *rules) {
  const gk_tensor *bias = rules->choice_bias;
  return OP_REQUIRE(op, experts <= INT32_MAX, "there can be at most %d experts, got %" PRId64,
                    INT32_MAX, experts) &&
         OP_REQUIRE(op, top_k >= 1 && top_k <= experts,
                    "top_k must be from 1 to the number of experts, %" PRId64 ", got %" PRId64,
                    experts, top_k) &&
         OP_REQUIRE(op, (uint64_t)rules->gate <= GK_GATE_SIGMOID_ALL,
                    "gate is %" PRId64 ", which is no gate", rules->gate) &&
         op_positive_option(op, "", "scale", rules->scale) &&
         op_optional(op, "choice_bias", bias, FLOAT_TYPES) &&
         (!bias || op_shape(op, "choice_bias", bias, SHAPE(experts))) &&
         check_groups(op, experts, top_k, rules->expert_groups, rules->top_groups);
}

route_args op_route_args(op_frame *op, const gk_tensor *logits, const gk_route_options *rules,
                         int64_t top_k) {
  route_args args = routing_of(logits, rules, top_k);
  args.choice_bias = data_or_null(op_as(op, rules->choice_bias, GK_F32));
  if (rules->top_groups < rules->expert_groups) {
    args.groups = (int32_t)rules->expert_groups;
    args.top_groups = (int32_t)rules->top_groups;
  }
  return args;
}

bool op_route(op_frame *op, const gk_tensor *logits, const gk_route_options *rules, gk_tensor *ids,
              gk_tensor *weights) {
  if (!op_ok(op)) return false;
  route_args args = op_route_args(op, logits, rules, shape_last(ids->shape));
  args.ids = ids->data;
  args.weights = weights->data;
  return OP_RUN_ARGS(op, route, &args);
}

static balance_loss_args balance_of(const gk_tensor *logits, const gk_tensor *counts, int64_t top_k,
                                    float factor) {
  return (balance_loss_args){.logits = logits_of(logits),
                             .counts = factor != 0 ? data_or_null(counts) : NULL,
                             .scale = factor * balance_scale(logits, top_k),
                             .top_k = (int32_t)top_k};
}

bool op_balance_loss(op_frame *op, const gk_tensor *logits, const gk_tensor *counts, int64_t top_k,
                     double factor, gk_tensor *loss) {
  if (!op_ok(op)) return false;
  balance_loss_args args = balance_of(logits, counts, top_k, (float)factor);
  args.loss = loss->data;
  return OP_RUN_ARGS(op, balance_loss, &args);
}

bool op_route_backward(op_frame *op, const route_gradient *g, gk_tensor *dlogits) {
  if (!op_ok(op)) return false;
  route_args route = routing_of(g->logits, &g->rules, shape_last(g->ids->shape));
  route.ids = g->ids->data;
  route.weights = g->weights->data;
  return OP_RUN(op, route_backward, .route = route, .dweights = g->dweights->data,
                .position = data_or_null(g->position),
                .parts = gk_tensor_numel(g->dweights) / max64(gk_tensor_numel(g->ids), 1),
                .balance = balance_of(g->logits, g->counts, shape_last(g->ids->shape), g->balance),
                .direct = data_or_null(g->direct), .dlogits = dlogits->data,
                .dtype = dlogits->dtype);
}

static bool op_logits(op_frame *op, const gk_tensor *logits) {
  return op_input(op, "logits", logits, FLOAT_TYPES) &&
         OP_REQUIRE(op, logits->shape.rank > 0 && shape_last(logits->shape) > 0,
                    "logits must be [..., E] with at least one expert, got shape %s",
                    SHAPE_TEXT(logits->shape));
}

static gk_shape choices_shape(const gk_tensor *logits, int64_t top_k) {
  gk_shape shape = logits->shape;
  shape.size[shape.rank - 1] = top_k;
  return shape;
}

typedef struct {
  const gk_tensor *dy;
  grad_slot dlogits;
  const gk_tensor *logits, *ids, *weights;
  gk_route_options rules;
} route_slots;

static void route_backward(op_frame *op, void *state) {
  const route_slots *slots = state;
  if (!slots->dlogits.tensor) return;
  route_gradient g = {.logits = op_contiguous(op, slots->logits),
                      .ids = slots->ids,
                      .weights = slots->weights,
                      .rules = slots->rules,
                      .dweights = op_contiguous(op, slots->dy)};
  op_route_backward(op, &g, slots->dlogits.tensor);
}

gk_status gk_route_with_sized(gk_context *cx, const gk_tensor *logits, int64_t top_k,
                              const gk_route_options *options, gk_tensor **weights, gk_tensor **ids,
                              gk_saved **saved, size_t options_size) {
  op_frame op = op_begin(cx, "route");
  gk_route_options o = OP_OPTIONS(&op, gk_route_options, options, options_size);
  if (!op_logits(&op, logits) || !op_check_router(&op, shape_last(logits->shape), top_k, &o)) {
    return op_end(&op);
  }
  gk_shape shape = choices_shape(logits, top_k);
  gk_tensor *gates = op_result(&op, "weights", weights, GK_F32, shape);
  gk_tensor *chosen =
      ids ? op_result(&op, "ids", ids, GK_I32, shape) : op_temporary(&op, GK_I32, shape);
  op_route(&op, op_contiguous(&op, logits), &o, chosen, gates);
  route_slots *slots = op_save(&op, saved, route_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, gates);
    save_gradient(&op, &slots->dlogits, "logits", logits);
    save_tensor(&op, &slots->logits, "logits", logits);
    save_by_product(&op, &slots->ids, "ids", chosen);
    save_tensor(&op, &slots->weights, "weights", gates);
    slots->rules = (gk_route_options){.gate = o.gate, .scale = o.scale};
  }
  return op_end(&op);
}

gk_status gk_route(gk_context *cx, const gk_tensor *logits, int64_t top_k, gk_gate gate,
                   gk_tensor **weights, gk_tensor **ids, gk_saved **saved) {
  return gk_route_with(cx, logits, top_k, &(gk_route_options){(int)gate}, weights, ids, saved);
}

typedef struct {
  const gk_tensor *dy;
  grad_slot dlogits;
  const gk_tensor *logits, *counts, *inverse, *correction;
  int64_t top_k;
} balance_loss_slots;

// Of the op on its own, whose ids may be -1.
static balance_loss_args partial_balance(op_frame *op, const balance_loss_slots *s) {
  const gk_tensor *logits = op_contiguous(op, s->logits);
  if (!op_ok(op)) return (balance_loss_args){0};
  balance_loss_args args = balance_of(logits, s->counts, s->top_k, 1);
  args.inverse = s->inverse->data;
  args.correction = s->correction->data;
  return args;
}

static void balance_loss_backward(op_frame *op, void *state) {
  const balance_loss_slots *slots = state;
  gk_tensor *dlogits = slots->dlogits.tensor;
  if (!dlogits) return;
  balance_loss_args balance = partial_balance(op, slots);
  OP_RUN(op, route_backward, .route = {.logits = balance.logits}, .balance = balance,
         .dloss = slots->dy->data, .dlogits = dlogits->data, .dtype = dlogits->dtype);
}

gk_status gk_balance_loss(gk_context *cx, const gk_tensor *logits, const gk_tensor *ids,
                          gk_tensor **loss, gk_saved **saved) {
  op_frame op = op_begin(cx, "balance_loss");
  if (!op_logits(&op, logits) || !op_input(&op, "ids", ids, INDEX_TYPES)) return op_end(&op);
  int64_t top_k = ids->shape.rank > 0 ? shape_last(ids->shape) : 0;
  sorted_ids sorted;
  if (!OP_REQUIRE(&op, shape_equal(ids->shape, choices_shape(logits, top_k)),
                  "ids must be [..., top_k] for logits [..., E], got ids of shape %s and logits "
                  "of shape %s",
                  SHAPE_TEXT(ids->shape), SHAPE_TEXT(logits->shape)) ||
      !op_sort_partial(&op, "ids", ids, shape_last(logits->shape), 1, &sorted)) {
    return op_end(&op);
  }
  gk_tensor *out = op_result(&op, "loss", loss, GK_F32, SCALAR_SHAPE);
  const gk_tensor *correction = op_temporary(&op, GK_F32, SCALAR_SHAPE);
  balance_loss_args args = partial_balance(&op, &(balance_loss_slots){.logits = logits,
                                                                      .counts = sorted.sizes,
                                                                      .inverse = sorted.inverse,
                                                                      .correction = correction,
                                                                      .top_k = top_k});
  args.loss = data_or_null(out);
  OP_RUN_ARGS(&op, balance_loss, &args);
  balance_loss_slots *slots = op_save(&op, saved, balance_loss_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_gradient(&op, &slots->dlogits, "logits", logits);
    save_tensor(&op, &slots->logits, "logits", logits);
    save_by_product(&op, &slots->counts, "counts", sorted.sizes);
    save_tensor(&op, &slots->inverse, "ids", sorted.inverse);
    save_tensor(&op, &slots->correction, "ids", correction);
    slots->top_k = top_k;
  }
  return op_end(&op);
}
