// The fused layers: gk.fused_linear, gk.experts, and gk.moe, which has a router too.
#include <float.h>

#include "bind/ops/routing.h"

#define SWIGLU_KEYS "swiglu_alpha", "swiglu_limit", "swiglu_shift"
#define EXPERTS_KEYS "up_bias", "down_bias", SWIGLU_KEYS, "fp8", "tf32"
#define BLOCK_KEYS "norm", "eps", "residual", "residual_scale"
enum { EXPERTS_KEY_COUNT = 7 };
#define DEFAULT_EPS 1e-5

static gk_fused_linear_options arg_block_options(call *c, int first) {
  gk_fused_linear_options o = {.norm = arg_optional_tensor(c, first, "norm")};
  o.eps = OR_DEFAULT(arg_number, c, first + 1, "eps", o.norm ? DEFAULT_EPS : 0);
  o.residual = arg_optional_tensor(c, first + 2, "residual");
  if (!lua_isnil(c->L, first + 3)) {
    double scale = arg_number(c, first + 3, "residual_scale");
    o.residual_scale = scale != 0 ? scale : DBL_MIN;  // to the core 0 is 1, and this is an f32 0
  }
  return o;
}

static int fused_linear(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x"), *weight = arg_tensor(c, 2, "weight");
  int at = arg_options(c, 3, NAMES("bias", "swiglu", "fp8", BLOCK_KEYS));
  gk_fused_linear_options options = arg_block_options(c, at + 3);
  options.bias = arg_optional_tensor(c, at, "bias");
  options.swiglu = OR_DEFAULT(arg_boolean, c, at + 1, "swiglu", false);
  options.fp8 = OR_DEFAULT(arg_boolean, c, at + 2, "fp8", false);
  gk_tensor **y = push_tensor(c);
  CORE(c, gk_fused_linear(c->cx, x, weight, &options, y));
  return c->results;
}

static gk_experts_options arg_experts_options(call *c, int first) {
  gk_swiglu_options swiglu = arg_swiglu_options(c, first + 2, NAMES(SWIGLU_KEYS));
  return (gk_experts_options){arg_optional_tensor(c, first, "up_bias"),
                              arg_optional_tensor(c, first + 1, "down_bias"),
                              swiglu.alpha,
                              swiglu.limit,
                              swiglu.shift,
                              OR_DEFAULT(arg_boolean, c, first + 5, "fp8", false),
                              OR_DEFAULT(arg_boolean, c, first + 6, "tf32", false)};
}

static int experts(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  const gk_tensor *ids = arg_integers(c, 2, "ids", gk_tensor_device(x));
  const gk_tensor *weights = arg_tensor(c, 3, "weights");
  const gk_tensor *up = arg_tensor(c, 4, "up"), *down = arg_tensor(c, 5, "down");
  gk_experts_options options = arg_experts_options(c, arg_options(c, 6, NAMES(EXPERTS_KEYS)));
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_experts(c->cx, x, ids, weights, up, down, &options, y, saved));
  return c->results;
}

static const char *const PARALLEL_KINDS[] = {"data", "experts", NULL};

static gk_parallel arg_parallel(call *c, int index, const char *name) {
  join_job(c);
  return (gk_parallel)(GK_PARALLEL_DATA + arg_choice(c, index, name, PARALLEL_KINDS));
}

static int moe(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x"), *router = arg_tensor(c, 2, "router");
  const gk_tensor *up = arg_tensor(c, 3, "up"), *down = arg_tensor(c, 4, "down");
  int at = arg_options(
      c, 5,
      NAMES("top_k", "balance", "parallel", "router_bias", ROUTE_KEYS, EXPERTS_KEYS, BLOCK_KEYS));
  int64_t top_k = arg_integer(c, at, "top_k");
  gk_route_options rules = arg_route_options(c, at + 4);
  gk_experts_options body = arg_experts_options(c, at + 4 + ROUTE_KEY_COUNT);
  gk_fused_linear_options block =
      arg_block_options(c, at + 4 + ROUTE_KEY_COUNT + EXPERTS_KEY_COUNT);
  gk_moe_options options = {
      .gate = (gk_gate)rules.gate,
      .balance = OR_DEFAULT(arg_number, c, at + 1, "balance", 0),
      .parallel = OR_DEFAULT(arg_parallel, c, at + 2, "parallel", GK_PARALLEL_NONE),
      .router_bias = arg_optional_tensor(c, at + 3, "router_bias"),
      .choice_bias = rules.choice_bias,
      .expert_groups = rules.expert_groups,
      .top_groups = rules.top_groups,
      .scale = rules.scale,
      .up_bias = body.up_bias,
      .down_bias = body.down_bias,
      .swiglu_alpha = body.swiglu_alpha,
      .swiglu_limit = body.swiglu_limit,
      .swiglu_shift = body.swiglu_shift,
      .norm = block.norm,
      .eps = block.eps,
      .residual = block.residual,
      .residual_scale = block.residual_scale,
      .fp8 = body.fp8,
      .tf32 = body.tf32,
  };
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_moe(c->cx, x, router, up, down, top_k, &options, y, saved));
  return c->results;
}

void open_moe(const tables *t) {
  static const binding ops[] = {{"experts", experts}, {"moe", moe}, {0}};
  static const binding functions[] = {{"fused_linear", fused_linear}, {0}};
  add_functions(t->L, t->module, functions);
  add_ops(t->L, t->module, ops);
  add_choices(t, "parallel_kinds", PARALLEL_KINDS);
}
