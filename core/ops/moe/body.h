// The experts of a mixture-of-experts (MoE) layer, given the routing: what `experts` and `moe`
// share. With T tokens of width D, k choices each and experts of width H:
//
//   h [T k, 2 H] = gathered x times up, and s [T k, H] = SwiGLU(h), in one grouped GEMM
//   s times down, and the weighted combine
//
// Of the [T k, ...] tensors only h is saved. With p = gathered dy times down, a weight's gradient
// is the dot product of p and s, so backward has no need of the experts' results.
//
// With the option fp8, x is gathered and rounded to FP8 by a kernel of its own, and the first GEMM
// rounds s. Where that GEMM cannot take FP8, s is rounded by that kernel instead.
//
// A few tokens take one small-batch kernel instead, which needs the sort only to save h.
//
// With expert parallelism, one all-to-all sends the sorted rows to their experts' ranks before the
// GEMMs, and another returns the results. Everything between is the same, on the rows received.
#ifndef GK_OPS_MOE_BODY_H
#define GK_OPS_MOE_BODY_H

#include "ops/gemv.h"
#include "ops/moe/parallel.h"
#include "ops/saved.h"

typedef struct {
  const gk_tensor *up, *down, *up_bias, *down_bias;
  swiglu_form swiglu;
  bool fp8, tf32;  // the options
} expert_weights;

// Declares x and the experts' tensors, and checks all but their shapes.
bool op_expert_inputs(op_frame *op, const gk_tensor *x, const gk_tensor *up, const gk_tensor *down,
                      const gk_experts_options *o, expert_weights *w);

// For `count` experts on this rank.
bool op_expert_shapes(op_frame *op, const gk_tensor *x, const expert_weights *w, int64_t count);

// Checks that the choices of x's tokens are not too many rows, and gives their shape, [..., k].
bool op_choices_shape(op_frame *op, const gk_tensor *x, int64_t top_k, gk_shape *shape);

// Whether the small-batch kernel takes x's tokens, with `top_k` choices each.
bool experts_suit_gemv(const op_frame *op, const gk_tensor *x, const expert_weights *w,
                       int64_t top_k);

// `t` as a contiguous [T, its last axis]. NULL stays NULL.
gk_tensor *as_tokens(op_frame *op, const gk_tensor *t);

typedef struct {
  const gk_tensor *x, *weights;  // the weights are f32, and contiguous
  expert_weights experts;
  sorted_ids sorted;  // this rank's choices
  bool is_sharded, saves;
  bool is_partial;       // a choice may have no expert
  residual_block block;  // with only such a norm as op_unfused_norm leaves

  // The choices or the logits for the small-batch kernel. Without it, `top_k` is 0.
  route_args route;

  // op_run_experts fills in the rest: the rows of this rank's experts, which are x itself or what
  // has arrived from all ranks, and the first GEMM's result if it is to be saved.
  const gk_tensor *rows, *h;
  sorted_ids rows_sorted;
  all_to_all_plan plan;
} expert_pass;

// Makes the small-batch kernel follow contiguous i32 ids and the pass's weights.
void op_gemv_choices(op_frame *op, expert_pass *pass, const gk_tensor *ids);

// Returns the op's result.
gk_tensor *op_run_experts(op_frame *op, expert_pass *pass, gk_tensor **y);

// The slots of both ops, whose gradients are in the same order.
typedef struct {
  const gk_tensor *dy, *dlogits;
  grad_slot dx, drouting;  // the second is that of the router, or of the weights
  grad_slot dup, ddown, ddown_bias, drouter_bias, dup_bias;
  const gk_tensor *x, *up, *down, *down_bias;
  swiglu_form swiglu;
  bool tf32;

  // The routing of this rank's tokens.
  const gk_tensor *weights, *order, *inverse, *source, *counts;

  // The rows of this rank's experts.
  const gk_tensor *rows, *rows_source, *rows_inverse, *rows_ids, *h;
  partition groups;

  // For `moe` alone.
  const gk_tensor *router, *logits, *ids, *balance_loss;
  gk_route_options rules;
  double balance;

  uint64_t serial;      // of the forward call, so that all ranks go back through the same one
  int ranks;            // across which the experts are sharded, or 0
  int64_t rank_rows[];  // the all-to-all: the rows sent to each rank, then those received
} moe_slots;

// op_save, with the slots that both ops have. The biases' gradients exist only `with_biases`.
moe_slots *save_experts(op_frame *op, gk_saved **saved, backward_function *backward,
                        const expert_pass *pass, const gk_tensor *y, bool with_biases);

// The first half of the backward pass allocates the large temporaries and adds to no buffer, so
// that running out of memory leaves as little as possible half done.
typedef struct {
  const gk_tensor *dweights;  // f32 [T k, parts] by sorted row, to be summed over the parts
  const gk_tensor *dx_rows;   // [T k, D] by sorted row; NULL if dx is not wanted

  // For the second half, by row of this rank's experts.
  const gk_tensor *dy, *weights, *dh, *weighted;  // `weighted` is s times the row's weight
} expert_gradients;

expert_gradients op_backward_through_experts(op_frame *op, const moe_slots *slots);

// The second half: the gradients of up, down and their biases.
void op_backward_to_experts(op_frame *op, moe_slots *slots, const expert_gradients *g);

#endif
