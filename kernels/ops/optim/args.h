// Fused multi-tensor optimiser steps: AdamW and SGD, with clipping by the global gradient norm.
#ifndef GK_KERNELS_OPS_OPTIM_ARGS_H
#define GK_KERNELS_OPS_OPTIM_ARGS_H

#include "common/queue.h"

// Contiguous arrays of `count` elements. State that the rule does not need is NULL.
typedef struct {
  void *value, *grad;
  float *master, *momentum, *variance;
  int64_t count;
  gk_dtype dtype, grad_dtype;
  bool decays;
} parameter_arrays;

// One entry of the list that every kernel here takes. The list is on the host.
typedef struct {
  parameter_arrays arrays;

  // NULL, or a flag for each row of a table with a row-sparse gradient. A row whose flag is 0 has a
  // gradient of 0 and is never read. A flagged row is updated only if its gradient is not all 0, so
  // spare flags cost time but change no result.
  uint8_t *touched;
  int64_t width;  // the elements of a row; above 0 if `touched` is set

  // Neighbours that agree in these form a group, whose scalars are computed once.
  const float *lr;
  double weight_decay;
} optim_parameter;

typedef struct {
  bool adam;            // else SGD
  double beta1, beta2;  // SGD's momentum is beta1
  double eps, clip;
  int64_t *step;
  float *grad_norm;  // may be NULL

  // Those of the group in hand. The kernel sets them for each group in turn.
  const float *lr;
  double weight_decay;
  bool is_counted;  // an earlier group has advanced `step`
} update_rule;

typedef struct {
  const optim_parameter *parameters;
  int count;
  update_rule rule;
  const double *squares;  // on the device: two parts of the squared norm. NULL to measure it here
} optimizer_step_args;

// The sum of the squares of all gradients.
typedef struct {
  const optim_parameter *parameters;
  int count;
  double *sum;
} grad_squares_args;

// It also clears the flags.
typedef struct {
  const optim_parameter *parameters;
  int count;
} zero_grad_args;

// touched[ids[i]] = 1, for contiguous ids. One outside the table is a fault, and counts as 0.
typedef struct {
  uint8_t *touched;
  int64_t rows;
  const void *ids;
  gk_dtype ids_dtype;
  int64_t count;
} mark_rows_args;

#define OPTIM_KERNELS(X) X(optimizer_step) X(grad_squares) X(zero_grad) X(mark_rows)

#endif
