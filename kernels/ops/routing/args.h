// The kernels of a mixture-of-experts (MoE) layer other than its GEMMs: top-k routing, the
// load-balancing loss, SwiGLU, and the combine (unpermute and weighted sum). Every array is
// contiguous. An assignment is one of a token's `top_k` choices, and assignments are numbered token
// by token.
#ifndef GK_KERNELS_OPS_ROUTING_ARGS_H
#define GK_KERNELS_OPS_ROUTING_ARGS_H

#include "common/queue.h"
#include "common/swiglu.h"

typedef struct {
  const void *data;  // [tokens, experts]
  gk_dtype dtype;
  int64_t tokens;
  int32_t experts;
} router_logits;

// The chosen groups of a token are the bits of one word.
#define MAX_EXPERT_GROUPS 64

// Chooses 1 to `experts` experts for each token, the best first. NaN beats every number. They rank
// by their logits or, with a bias or groups, by their scores (sigmoid or probability) plus the
// bias.
typedef struct {
  router_logits logits;
  gk_gate gate;
  int32_t top_k;
  const float *choice_bias;    // [experts], or NULL
  int32_t groups, top_groups;  // 0 to choose among all experts
  float scale;                 // of the weights
  int32_t *ids;                // [tokens, top_k]
  float *weights;              // [tokens, top_k]
} route_args;

// The auxiliary load-balancing loss: `scale` times the sum, over tokens and experts, of the
// expert's probability times its count.
typedef struct {
  router_logits logits;
  const int32_t *counts;  // [experts]
  float scale;
  float *loss;

  // The rest is for assignments that may have no expert. A token with none at all is left out, and
  // `correction` is a factor on `scale`, for the tokens and the assignments that are left.
  const int32_t *inverse;  // [tokens, top_k]: negative for no expert; or NULL
  int32_t top_k;
  float *correction;
} balance_loss_args;

// The gradient that reaches the logits through the weights, and through the balance loss.
typedef struct {
  route_args route;         // as it was computed; with a `top_k` of 0, only the logits are read
  const float *dweights;    // [assignments, parts], to be summed over the parts
  const int32_t *position;  // each assignment's row of `dweights`; NULL for its own number
  int64_t parts;
  balance_loss_args balance;  // as it was computed; `counts` is NULL without one
  const float *dloss;         // its gradient; NULL for 1
  const float *direct;        // [tokens, experts]: a gradient of the logits to add, or NULL
  void *dlogits;
  gk_dtype dtype;  // of `dlogits`
} route_backward_args;

// The experts' output rows, one for each assignment, and their routing weights.
typedef struct {
  const void *data;  // [assignments, width], in any order
  gk_dtype dtype;
  const int32_t *inverse;  // each assignment's row; in `combine`, negative for none
  const float *weights;    // [assignments]; NULL for ones
  int64_t tokens, top_k, width;
} expert_rows;

// A token's result is its row of `base`, if any, plus its weighted rows in their order of choice.
typedef struct {
  expert_rows rows;
  void *out;  // [tokens, width]
  const void *base;
  gk_dtype dtype;  // of `out` and `base`
} combine_args;

// Either gradient may be NULL. Only `dweights` needs the rows' data.
typedef struct {
  expert_rows rows;
  const void *dout;  // in the rows' dtype, like `drows`
  void *drows, *dweights;
  gk_dtype dweights_dtype;
} combine_backward_args;

// The share of an output bias in the routing weights' gradient. For each row r that has an expert,
// dots[r * pitch] grows by the dot product of dy[source[r]] and bias[ids[r]].
typedef struct {
  const void *dy, *bias;  // rows of `width`
  gk_dtype dtype, bias_dtype;
  const int32_t *source, *ids;
  float *dots;
  int64_t rows, width, pitch;
} bias_dots_args;

// A row of h is `width` gates, then as many values. Without `dy`, `out` is their SwiGLU, of
// shape [rows, width]. With it, `out` is the gradient of h.
typedef struct {
  void *out;
  const void *h, *dy;
  gk_dtype dtype;
  int64_t rows, width;
  swiglu_form form;
} swiglu_args;

#define ROUTING_KERNELS(X) \
  X(route) X(balance_loss) X(route_backward) X(combine) X(combine_backward) X(bias_dots) X(swiglu)

#endif
