// The fused mixture-of-experts (MoE) layer: a router in front of the experts of body.h.
//
//   logits [T, E] -> ids, weights [T, k] -> sort -> the experts
//
// A plain call on a few tokens goes from the logits straight to the experts' kernel, which routes.
#include "ops/groups.h"
#include "ops/moe/body.h"
#include "ops/moe/router_gemm.h"
#include "ops/routing/routing.h"

static const gk_tensor *backward_to_logits(op_frame *op, const moe_slots *slots,
                                           const gk_tensor *dweights) {
  route_gradient g = {.logits = as_tokens(op, slots->logits),
                      .ids = slots->ids,
                      .weights = slots->weights,
                      .rules = slots->rules,
                      .dweights = dweights,
                      .position = slots->inverse,
                      .counts = slots->counts,
                      .balance = (float)slots->balance,
                      .direct = op_contiguous(op, slots->dlogits)};
  if (!op_ok(op)) return NULL;
  gk_tensor *dlogits =
      op_temporary(op, router_gemm_dtype(slots->x, slots->router), g.logits->shape);
  return op_route_backward(op, &g, dlogits) ? dlogits : NULL;
}

static void moe_backward(op_frame *op, void *state) {
  moe_slots *slots = state;
  expert_gradients g = op_backward_through_experts(op, slots);
  const gk_tensor *dlogits = backward_to_logits(op, slots, g.dweights);
  gk_tensor *dx = as_tokens(op, slots->dx.tensor);
  op_router_backward(op, dx, &slots->drouting, dlogits, as_tokens(op, slots->x), slots->router);
  if (dx) op_combine(op, dx, g.dx_rows, slots->inverse, NULL, dx);
  if (slots->drouter_bias.tensor) {
    op_group_sums(op, slots->drouter_bias.tensor, dlogits, NULL, slots->drouter_bias.add);
    note_added(op, &slots->drouter_bias);
  }
  op_backward_to_experts(op, slots, &g);
}

// A router, and what it has made of the tokens.
typedef struct {
  const gk_tensor *weight, *bias;
  int64_t top_k;
  gk_route_options rules;
  gk_tensor *logits, *ids;
} routing;

static bool check_layer(op_frame *op, const gk_tensor *x, const routing *r, const expert_weights *w,
                        const gk_moe_options *o) {
  if (!op_input(op, "router", r->weight, FLOAT_TYPES) || !op_rank(op, "router", r->weight, 2) ||
      !op_optional(op, "router_bias", r->bias, FLOAT_TYPES)) {
    return false;
  }
  int64_t experts = r->weight->shape.size[0];
  int64_t own = o->parallel == GK_PARALLEL_EXPERTS ? op_own_experts(op, experts) : experts;
  return op_shape(op, "router", r->weight, SHAPE(experts, shape_last(x->shape))) &&
         (!r->bias || op_shape(op, "router_bias", r->bias, SHAPE(experts))) &&
         op_expert_shapes(op, x, w, own) && op_check_router(op, experts, r->top_k, &r->rules) &&
         OP_REQUIRE(op, isfinite(o->balance), "balance must be finite, got %g", o->balance) &&
         OP_REQUIRE(op, (unsigned)o->parallel <= GK_PARALLEL_EXPERTS,
                    "parallel is %d, which is no gk_parallel", (int)o->parallel);
}

static bool check_block(op_frame *op, const expert_pass *pass) {
  const residual_block *b = &pass->block;
  const char *given = b->norm         ? "norm"
                      : b->residual   ? "residual"
                      : b->scale != 0 ? "residual_scale"
                      : b->eps != 0   ? "eps"
                                      : NULL;
  return OP_REQUIRE(op, !pass->saves || !given,
                    "%s has no backward pass, so only a plain call takes it, and not forward",
                    given) &&
         op_check_block(op, b, pass->x, pass->x->shape);
}

static bool compute_logits(op_frame *op, routing *r, expert_pass *pass, bool is_gemv) {
  int64_t tokens = row_count(pass->x);
  is_gemv = is_gemv && r->weight->dtype == pass->x->dtype &&
            gemv_suits(op, r->weight->dtype, tokens, r->weight);
  // Both kernels fuse the norm, and that of the experts has the less room for it.
  const gk_tensor *x =
      op_unfused_norm(op, pass->x, &pass->block, is_gemv ? pass->experts.up : NULL);
  r->logits = op_temporary(op, GK_F32, SHAPE(tokens, r->weight->shape.size[0]));
  if (!op_ok(op)) return false;
  pass->x = x;
  if (is_gemv) {
    residual_block norm = {pass->block.norm, pass->block.eps};
    return op_gemv(op, r->logits, x, r->weight, r->bias, &norm);
  }
  return op_router_logits(op, r->logits, as_tokens(op, x), r->weight) &&
         (!r->bias || op_add(op, r->logits, r->bias));
}

static bool route_tokens(op_frame *op, routing *r, expert_pass *pass, bool is_sharded) {
  bool is_gemv = !is_sharded && experts_suit_gemv(op, pass->x, &pass->experts, r->top_k);
  gk_shape choices;
  if (!op_choices_shape(op, pass->x, r->top_k, &choices) || !compute_logits(op, r, pass, is_gemv))
    return false;
  if (is_gemv && !pass->saves) {
    pass->route = op_route_args(op, r->logits, &r->rules, r->top_k);
    return op_ok(op);
  }
  r->ids = op_temporary(op, GK_I32, choices);
  gk_tensor *weights = op_temporary(op, GK_F32, choices);
  pass->weights = weights;
  if (is_gemv) op_gemv_choices(op, pass, r->ids);
  return op_route(op, r->logits, &r->rules, r->ids, weights) &&
         op_sort(op, "ids", r->ids, r->weight->shape.size[0], r->top_k, &pass->sorted);
}

typedef struct {
  const gk_tensor *counts, *loss;
  double factor;  // on the loss's gradient
} balance;

static balance measure_balance(op_frame *op, const routing *r, const gk_tensor *sizes,
                               bool is_global) {
  gk_tensor *loss = op_temporary(op, GK_F32, SCALAR_SHAPE);
  if (!is_global) {
    op_balance_loss(op, r->logits, sizes, r->top_k, 1, loss);
    return (balance){sizes, loss, 1};
  }
  gk_tensor *counts = op_temporary(op, GK_I32, sizes->shape);
  return (balance){counts, loss, op_global_balance(op, r->logits, sizes, r->top_k, counts, loss)};
}

static void save_router(op_frame *op, moe_slots *slots, const routing *r, bool with_biases) {
  gk_shape shape = r->ids->shape;
  shape.size[shape.rank - 1] = r->logits->shape.size[1];
  const gk_tensor *logits = op_view(op, r->logits, 0, shape, NULL);
  save_optional_result(op, &slots->dlogits, "the gradient of logits", logits);
  save_weight_gradient(op, &slots->drouting, "router", r->weight);
  if (with_biases) save_weight_gradient(op, &slots->drouter_bias, "router_bias", r->bias);
  save_tensor(op, &slots->router, "router", r->weight);
  save_by_product(op, &slots->logits, "logits", logits);
  save_by_product(op, &slots->ids, "ids", r->ids);
  slots->rules = (gk_route_options){.gate = r->rules.gate, .scale = r->rules.scale};
}

gk_status gk_moe_sized(gk_context *cx, const gk_tensor *x, const gk_tensor *router,
                       const gk_tensor *up, const gk_tensor *down, int64_t top_k,
                       const gk_moe_options *options, gk_tensor **y, gk_saved **saved,
                       size_t options_size) {
  op_frame op = op_begin(cx, "moe");
  gk_moe_options o = OP_OPTIONS(&op, gk_moe_options, options, options_size);
  gk_experts_options body = {o.up_bias,      o.down_bias, o.swiglu_alpha, o.swiglu_limit,
                             o.swiglu_shift, o.fp8,       o.tf32};
  routing r = {router,
               o.router_bias,
               top_k,
               {(int)o.gate, o.choice_bias, o.expert_groups, o.top_groups, o.scale}};
  bool is_sharded = o.parallel == GK_PARALLEL_EXPERTS;
  bool is_collective = is_sharded || (o.parallel == GK_PARALLEL_DATA && saved);
  expert_pass pass = {x, .saves = saved, .block = {o.norm, o.eps, o.residual, o.residual_scale}};
  bool is_routed = op_expert_inputs(&op, x, up, down, &body, &pass.experts) &&
                   check_layer(&op, x, &r, &pass.experts, &o) && check_block(&op, &pass) &&
                   route_tokens(&op, &r, &pass, is_sharded);
  if (is_collective) {
    OP_AGREE(&op, 0, "%s%s, %s router %s, hidden %" PRId64 ", top_k %" PRId64 ", on %s",
             saved ? "forward, " : "", is_sharded ? "experts" : "data", gk_dtype_name(x->dtype),
             SHAPE_TEXT(router->shape), down->shape.size[2], top_k, device_kind_name(op.device));
    is_collective = op_transport(&op) != TRANSPORT_LOCAL;
    if (!op_ok(&op)) op_agree(&op);
  }
  if (!is_routed || !op_ok(&op)) return op_end(&op);

  pass.is_sharded = is_sharded && is_collective;
  balance b = saved ? measure_balance(&op, &r, pass.sorted.sizes, is_collective) : (balance){0};
  const gk_tensor *out = op_run_experts(&op, &pass, y);

  // A call with no bias has four gradients, which is as many as a program of 0.1 makes room for.
  bool with_biases = o.router_bias || o.up_bias || o.down_bias;
  moe_slots *slots = save_experts(&op, saved, moe_backward, &pass, out, with_biases);
  if (slots) {
    save_router(&op, slots, &r, with_biases);
    save_by_product(&op, &slots->counts, "counts", b.counts);
    save_report(&op, &slots->balance_loss, "balance_loss", b.loss);
    slots->balance = o.balance * b.factor;
  }
  if (is_collective) op_agree(&op);
  return op_end(&op);
}
