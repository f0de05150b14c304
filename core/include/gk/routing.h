// The steps of an expert layer: route, dispatch, SwiGLU between two grouped GEMMs, combine.
#ifndef GK_ROUTING_H
#define GK_ROUTING_H

#include "gk/groups.h"
#include "gk/options.h"

// Chooses the `top_k` highest of each token's logits [..., E], the best first. A tie goes to the
// lower id, and NaN beats every number. `weights` is f32 and `ids` is i32, both [..., top_k]; `ids`
// may be NULL. By-products: "ids". Gradients: logits.
GK_API gk_status gk_route(gk_context *cx, const gk_tensor *logits, int64_t top_k, gk_gate gate,
                          gk_tensor **weights, gk_tensor **ids, gk_saved **saved);

// An expert's score is its sigmoid under the sigmoid gates, and else its softmax probability.
typedef struct {
  int64_t gate;                  // a gk_gate
  const gk_tensor *choice_bias;  // [E]: added to the scores, for choosing only; it has no gradient

  // The experts form `expert_groups` equal runs, at most 64. A token chooses within the
  // `top_groups` of them whose best two scores, with the bias, have the highest sum.
  int64_t expert_groups, top_groups;

  double scale;  // multiplies the weights; 0 stands for 1
} gk_route_options;

// gk_route, with further rules.
GK_WITH_OPTIONS(gk_route_with, (cx, logits, top_k, options, weights, ids, saved), gk_context *cx,
                const gk_tensor *logits, int64_t top_k, const gk_route_options *options,
                gk_tensor **weights, gk_tensor **ids, gk_saved **saved);

// For logits [..., E] and ids [..., top_k]: E times the sum over the experts of their share of the
// ids times their mean softmax probability. It is an f32 scalar: 1 when balanced, and 0 for no ids.
// An id of -1 counts nowhere, and neither does a token that has no other.
// By-products: "counts", the ids per expert. Gradients: logits.
GK_API gk_status gk_balance_loss(gk_context *cx, const gk_tensor *logits, const gk_tensor *ids,
                                 gk_tensor **loss, gk_saved **saved);

// silu(gate) * value, where h is [..., 2H] with the gates first. y is [..., H]. Gradients: h.
GK_API gk_status gk_swiglu(gk_context *cx, const gk_tensor *h, gk_tensor **y, gk_saved **saved);

// With g = min(gate, limit), the result is g sigmoid(alpha g) (clamp(value, -limit, limit) +
// shift).
typedef struct {
  double alpha;  // 0 stands for 1
  double limit;  // 0 stands for none
  double shift;
} gk_swiglu_options;

// gk_swiglu, in a more general form.
GK_WITH_OPTIONS(gk_swiglu_with, (cx, h, options, y, saved), gk_context *cx, const gk_tensor *h,
                const gk_swiglu_options *options, gk_tensor **y, gk_saved **saved);

// Copies each token of x [..., D] to the sorted rows of its choices, for groups made from ids
// [..., top_k]. y is [rows, D]. Gradients: x.
GK_API gk_status gk_dispatch(gk_context *cx, const gk_tensor *x, const gk_groups *groups,
                             gk_tensor **y, gk_saved **saved);

// Sums each token's rows of y [rows, D], times `weights`, into `out` [..., D]. The weights have the
// shape of the ids and any float dtype; NULL stands for ones. Gradients: y, weights.
GK_API gk_status gk_combine(gk_context *cx, const gk_tensor *y, const gk_groups *groups,
                            const gk_tensor *weights, gk_tensor **out, gk_saved **saved);

#endif
