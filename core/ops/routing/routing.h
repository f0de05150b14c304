// The steps of MoE routing, for ops that are built from them.
//
// They check nothing. Tensors are contiguous unless a comment says otherwise, indices are valid
// i32, and [T, ...] may have any number of axes in the place of T. Like the frame's own functions,
// they do nothing after a failure.
#ifndef GK_OPS_ROUTING_ROUTING_H
#define GK_OPS_ROUTING_ROUTING_H

#include "runtime/op.h"

// An option for which 0 is the default, and which is used as an f32.
static inline bool op_positive_option(op_frame *op, const char *prefix, const char *name,
                                      double x) {
  return OP_REQUIRE(op, x == 0 || (x >= FLT_MIN && x <= FLT_MAX),
                    "%s%s must be a positive number that f32 can hold, got %g", prefix, name, x);
}

// ---- router.c ----

// Checks the rules of a router, and declares the choice's bias.
bool op_check_router(op_frame *op, int64_t experts, int64_t top_k, const gk_route_options *rules);

// The arguments of a kernel that routes logits [T, E], but for its results.
route_args op_route_args(op_frame *op, const gk_tensor *logits, const gk_route_options *rules,
                         int64_t top_k);

// From logits [T, E], fills in i32 ids [T, k] and f32 weights [T, k].
bool op_route(op_frame *op, const gk_tensor *logits, const gk_route_options *rules, gk_tensor *ids,
              gk_tensor *weights);

// `counts` is i32 [E], and `loss` an f32 scalar, which gets `factor` times the loss.
bool op_balance_loss(op_frame *op, const gk_tensor *logits, const gk_tensor *counts, int64_t top_k,
                     double factor, gk_tensor *loss);

typedef struct {
  const gk_tensor *logits, *ids, *weights;  // as op_route left them
  gk_route_options rules;                   // only the gate and the scale are read
  const gk_tensor *dweights;                // f32 [T k, parts], to be summed over the parts
  const gk_tensor *position;  // [T k]: each assignment's row of dweights; NULL for its own number
  const gk_tensor *counts;    // needed if `balance` is not 0
  float balance;              // adds this many times the balance loss's gradient
  const gk_tensor *direct;    // f32 [T, E]: a gradient of the logits to add, or NULL
} route_gradient;

// `dlogits` is [T, E], in any float dtype.
bool op_route_backward(op_frame *op, const route_gradient *g, gk_tensor *dlogits);

// ---- experts.c ----

// Checks the options of SwiGLU, whose names in messages start with `prefix`.
swiglu_form op_swiglu_form(op_frame *op, const char *prefix, gk_swiglu_options o);

// `out` is the SwiGLU of h or, with `dy`, the gradient of h. Those two may have any strides.
void op_swiglu(op_frame *op, swiglu_form form, gk_tensor *out, const gk_tensor *h,
               const gk_tensor *dy);

// out[t] = base[t] + the sum over j of weights[t][j] * rows[inverse[t k + j]], in f32 and in that
// order. `out` and `base` are [T, D] in one dtype, and may be one tensor; `rows` is [T k, D].
// `weights` is f32 [T, k], or NULL for ones; `base` may be NULL. A negative `inverse` adds nothing.
bool op_combine(op_frame *op, gk_tensor *out, const gk_tensor *rows, const gk_tensor *inverse,
                const gk_tensor *weights, const gk_tensor *base);

#endif
