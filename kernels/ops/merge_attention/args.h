// Merges attention over disjoint sets of keys: y = sum of w_i y_i, where w = softmax(lse_i) over
// the parts, and lse is their log-sum-exp. Each y is [batch, heads, rows, dim], and each lse
// contiguous.
//
// Backward, dy_i = w_i dy and dlse_i = w_i (dy . y_i - delta), where delta = dy . y - dlse. The dot
// product dy . y is the weighted sum of the parts' own, so y is not needed, nor its rounding felt.
#ifndef GK_KERNELS_OPS_MERGE_ATTENTION_ARGS_H
#define GK_KERNELS_OPS_MERGE_ATTENTION_ARGS_H

#include "ops/attention/args.h"

#define INLINE_MERGE_PARTS 16

typedef struct {
  head_stack y;
  const float *lse;

  // Backward only. Neither is computed if it is NULL.
  head_stack dy;
  float *dlse;
} merge_part;

typedef struct {
  gk_dtype dtype;
  int32_t queries, heads, rows;  // the first is batch * heads * rows, and is not 0
  int64_t dim;
  head_stack y, dy;
  float *lse;
  const float *dlse;  // or NULL
  bool wants_dlse;    // of any part

  int32_t count;
  merge_part first_parts[INLINE_MERGE_PARTS];
  const merge_part *later_parts;  // in the device's memory
} merge_attention_args;

typedef merge_attention_args merge_attention_backward_args;

#define MERGE_ATTENTION_KERNELS(X) X(merge_attention) X(merge_attention_backward)

#endif
