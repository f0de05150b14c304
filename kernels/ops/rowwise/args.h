// Softmax, logsumexp, cross-entropy, LayerNorm and RMSNorm, along each row of a contiguous matrix.
#ifndef GK_KERNELS_OPS_ROWWISE_ARGS_H
#define GK_KERNELS_OPS_ROWWISE_ARGS_H

#include "common/queue.h"

// Every matrix in a kernel's arguments has this layout.
typedef struct {
  gk_dtype dtype;
  int64_t count, length;
} row_layout;

typedef struct {
  row_layout rows;
  bool logarithm;
  const void *x;
  void *y;
} softmax_args;

typedef struct {
  row_layout rows;
  bool logarithm;
  const void *y, *dy;
  void *dx;
} softmax_backward_args;

// The sum of exp(x - shift) over a row. `shift` is the row's maximum, clamped to the finite floats
// so that no infinity is subtracted from another.
typedef struct {
  float shift, sum;
} exp_sum;

// One class per row, or none if `data` is NULL.
typedef struct {
  const void *data;
  gk_dtype dtype;
  bool has_ignored;
  int64_t ignored;
  float smoothing;  // the share of the target that is spread evenly over all classes
} row_labels;

// y is each row's logsumexp or, with labels, its cross-entropy.
typedef struct {
  row_layout rows;
  const void *x;
  row_labels labels;
  const float *means;  // of each row, if the labels are smoothed
  exp_sum *sums;       // a result for the backward pass, or NULL
  void *y;
  gk_dtype y_dtype;
} logsumexp_args;

typedef struct {
  row_layout rows;
  const void *x;
  row_labels labels;
  const exp_sum *sums;
  const void *dy;
  gk_dtype dy_dtype;
  int64_t dy_stride;     // 1, or 0 if all rows share one
  const float *divisor;  // of dy, or NULL
  void *dx;
} logsumexp_backward_args;

// Sums the losses. With `divisor`, it takes their mean over the rows that are not ignored, and
// stores there what it divided by.
typedef struct {
  int64_t count;
  const float *losses;
  row_labels labels;
  float *total, *divisor;
} total_loss_args;

// A row is normalised as (x - pivot - offset) * scale. Its mean is stored as two terms, the first
// element and the remainder, so that a large mean costs no precision.
typedef struct {
  float pivot, offset, scale;
} row_moments;

// One float per column, or none if `data` is NULL.
typedef struct {
  void *data;
  gk_dtype dtype;
  bool add;  // a gradient is accumulated into it, instead of overwriting it
} column_vector;

// LayerNorm if `centred`, else RMSNorm.
typedef struct {
  row_layout rows;
  bool centred;
  float eps;
  const void *x;
  column_vector weight, bias;
  row_moments *moments;  // a result for the backward pass, or NULL
  void *y;
} row_norm_args;

// Each gradient may be absent.
typedef struct {
  row_layout rows;
  bool centred;
  const void *x, *dy;
  const row_moments *moments;
  column_vector weight, dweight, dbias;
  void *dx;
} row_norm_backward_args;

#define ROWWISE_KERNELS(X) \
  X(softmax)               \
  X(softmax_backward)      \
  X(logsumexp) X(logsumexp_backward) X(total_loss) X(row_norm) X(row_norm_backward)

#endif
