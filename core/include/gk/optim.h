// Fused optimiser steps. The caller owns all the state, as ordinary tensors on one device. No call
// waits for that device, so each can be recorded in a graph.
#ifndef GK_OPTIM_H
#define GK_OPTIM_H

#include "gk/options.h"
#include "gk/tensor.h"

// The tensors have one shape and share no element. The f32 state starts as zeros.
typedef struct {
  gk_tensor *value, *grad;  // of any float dtypes

  // f32, for a 16-bit value only. It is updated in the value's place, and rounded into it. Where it
  // does not round to the value, because that has been written since, the value replaces it.
  gk_tensor *master;

  gk_tensor *momentum;  // f32: AdamW's first moment, or the velocity of SGD with momentum
  gk_tensor *variance;  // f32: AdamW's second moment
  bool no_decay;

  // It is sharded across ranks. The norm for `clip` is then over all shards, and the step is a
  // collective: see gk/dist.h.
  bool divided;
} gk_parameter;

// What all parameters of an optimiser share. The tensors have no axes.
typedef struct {
  const gk_tensor *lr;   // f32
  gk_tensor *step;       // i64: the steps so far, which each step increases
  gk_tensor *grad_norm;  // f32, or NULL; with `clip`, it receives the norm before clipping
} gk_optimizer_state;

// `clip`, unless it is 0, is the most that the L2 norm of all gradients together may be. Larger
// ones are scaled down as they are read. If the norm is not finite, the step only sets grad_norm.
// A weight_decay of 0 means none, though Lua's default is 0.01.
//
// The last three fields of either struct are NULL, or arrays with an entry for each parameter:
//
//   lrs            its own learning rate, like `lr` in the state; NULL for that one
//   weight_decays  its own decay, in the place of `weight_decay`
//   touched        NULL, or the flags of a row-sparse gradient: see gk_mark_rows. The step then
//                  changes only the rows whose gradient is not all 0, and only their state
//
// On a GPU, each change of rate or decay along the list costs two more launches.
typedef struct {
  const double *betas;  // two numbers; NULL for 0.9 and 0.999
  double eps;           // 0 for 1e-8
  double weight_decay;  // a step first multiplies the value by 1 - lr * weight_decay
  double clip;
  const gk_tensor *const *lrs;
  const double *weight_decays;
  const gk_tensor *const *touched;
} gk_adamw_options;

typedef struct {
  double momentum;      // velocity = momentum * velocity + gradient
  double weight_decay;  // weight_decay * value is added to the clipped gradient
  double clip;
  const gk_tensor *const *lrs;
  const double *weight_decays;
  const gk_tensor *const *touched;
} gk_sgd_options;

// One step. The gradients stay as they are, and a step that fails has changed no tensor.
GK_WITH_OPTIONS(gk_adamw_step, (cx, parameters, count, state, options), gk_context *cx,
                const gk_parameter *parameters, int count, const gk_optimizer_state *state,
                const gk_adamw_options *options);
GK_WITH_OPTIONS(gk_sgd_step, (cx, parameters, count, state, options), gk_context *cx,
                const gk_parameter *parameters, int count, const gk_optimizer_state *state,
                const gk_sgd_options *options);

// Sets each `grad` to zero, many in one launch. It reads no other field.
GK_API gk_status gk_zero_grad(gk_context *cx, const gk_parameter *parameters, int count);

// ---- Row-sparse gradients, such as an embedding table's ----
//
// The gradient is an ordinary tensor. `touched` is a contiguous bool vector with a flag for each of
// its rows, along the first axis. Every row that is not all 0 must be flagged, since no call reads
// the others. A spare flag changes no result.

// Flags the rows that `ids`, an i32 or i64 tensor of any shape, names.
GK_API gk_status gk_mark_rows(gk_context *cx, gk_tensor *touched, const gk_tensor *ids);

// Sets the flagged rows of a contiguous gradient to zero, and clears the flags.
GK_API gk_status gk_zero_rows(gk_context *cx, gk_tensor *grad, gk_tensor *touched);

#endif
