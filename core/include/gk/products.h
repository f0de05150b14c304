// Many GEMMs in one launch: grouped GEMM, lists of GEMMs, and the expert layer.
//
// Both operands of a GEMM have one float dtype, which is the result's; sums are f32. A bias may
// have any float dtype. No matrix has more than 2^31 - 1025 rows or columns, and the matrices of
// one weight tensor count together.
#ifndef GK_PRODUCTS_H
#define GK_PRODUCTS_H

#include "gk/groups.h"
#include "gk/options.h"

// How many rows each group has. Set one of the three. Sizes on a GPU never travel to the host.
typedef struct {
  const gk_groups *groups;
  const gk_tensor *tensor;  // an i32 or i64 vector, on the CPU or with the operands
  const int64_t *array;     // of `count` sizes
  int64_t count;
} gk_sizes;

typedef struct {
  bool trans_b;           // w is [G, N, K]
  const gk_tensor *bias;  // [G, N]
  gk_activation act;
  int64_t fp8, tf32;  // as in gk_matmul_options
} gk_gmm_options;

// x is [rows, K] and w is [G, K, N]. Group g owns the next sizes[g] rows of x and of y [rows, N],
// which are act(x w[g] + bias[g]). Gradients: x, w, bias.
//
// w may be quantised, and x too, as gk_matmul's b and a may.
GK_WITH_OPTIONS(gk_gmm, (cx, x, w, sizes, options, y, saved), gk_context *cx, const gk_tensor *x,
                const gk_tensor *w, gk_sizes sizes, const gk_gmm_options *options, gk_tensor **y,
                gk_saved **saved);

typedef struct {
  const gk_tensor *a, *b;  // [M, K] and [N, K]
  const gk_tensor *bias;   // [N], or NULL
} gk_problem;

typedef struct {
  gk_activation act;
  bool concat;   // all M are equal, and there is one result: the others side by side
  int64_t tf32;  // as in gk_matmul_options
} gk_group_gemm_options;

#define GK_MAX_PROBLEMS 65536

// y[i] = act(a b^T + bias) of problem i. `y` is an array of `count` results, or of one with
// `concat`. Gradients: a, b and bias of each problem in turn.
GK_WITH_OPTIONS(gk_group_gemm, (cx, problems, count, options, y, saved), gk_context *cx,
                const gk_problem *problems, int count, const gk_group_gemm_options *options,
                gk_tensor **y, gk_saved **saved);

typedef struct {
  const gk_tensor *up_bias;                         // [E, 2 H], with the gates' first
  const gk_tensor *down_bias;                       // [E, D]
  double swiglu_alpha, swiglu_limit, swiglu_shift;  // as in gk_swiglu_options
  int64_t fp8, tf32;  // as in gk_matmul_options, for the inputs of both products
} gk_experts_options;

// Sends each token of x [..., D] to the experts that its `ids` name, and sums their results,
// down[e] (silu(gate) value), times its `weights`. Both are [..., top_k]; an id of -1 stands for no
// expert. up is [E, 2 H, D], with the gates' rows first; down is [E, D, H]. Each may be
// quantised (gk/quantize.h), and then has no gradient.
//
// Gradients: x, weights, up, down and, if there is a bias, down_bias and up_bias. By-products:
// "counts" (i32 [E]).
GK_WITH_OPTIONS(gk_experts, (cx, x, ids, weights, up, down, options, y, saved), gk_context *cx,
                const gk_tensor *x, const gk_tensor *ids, const gk_tensor *weights,
                const gk_tensor *up, const gk_tensor *down, const gk_experts_options *options,
                gk_tensor **y, gk_saved **saved);

// What the ranks of a job (gk/dist.h) shard across them. With either, "counts" and "balance_loss"
// are those of all ranks' tokens, and a call that saves its state is a collective.
typedef enum {
  GK_PARALLEL_NONE,
  GK_PARALLEL_DATA,  // the tokens
  // The tokens and the experts: up, down and their biases hold this rank's gk_dist_share of them,
  // and their gradients are sums over all ranks' tokens. Every call and its backward are
  // collectives.
  GK_PARALLEL_EXPERTS,
} gk_parallel;

typedef struct {
  gk_gate gate;
  double balance;  // backward adds this many times the gradient of the balance loss
  gk_parallel parallel;
  const gk_tensor *router_bias;  // [E]: added to the logits

  // As in gk_route_options.
  const gk_tensor *choice_bias;
  int64_t expert_groups, top_groups;
  double scale;

  // As in gk_experts_options.
  const gk_tensor *up_bias, *down_bias;
  double swiglu_alpha, swiglu_limit, swiglu_shift;

  // As in gk_fused_linear_options. They have no backward pass, so `saved` must be NULL.
  const gk_tensor *norm;
  double eps;
  const gk_tensor *residual;
  double residual_scale;

  int64_t fp8, tf32;  // as in gk_experts_options; neither applies to the router
} gk_moe_options;

// gk_experts, on the routing that gk_route_with makes of the logits x router^T. router is [E, D],
// in any float dtype, and is never rounded.
//
// Gradients: x, router, up, down and, if one of these is given, down_bias, router_bias and up_bias.
// By-products: "ids" (i32 [..., top_k]), "counts" (i32 [E]), "balance_loss" (an f32 scalar) and
// "logits" (f32 [..., E]), whose gradient may follow that of y.
GK_WITH_OPTIONS(gk_moe, (cx, x, router, up, down, top_k, options, y, saved), gk_context *cx,
                const gk_tensor *x, const gk_tensor *router, const gk_tensor *up,
                const gk_tensor *down, int64_t top_k, const gk_moe_options *options, gk_tensor **y,
                gk_saved **saved);

#endif
