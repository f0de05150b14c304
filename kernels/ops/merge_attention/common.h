// The parts' weights, for the CPU and a GPU alike. They are a softmax, as in attention.
#ifndef GK_KERNELS_OPS_MERGE_ATTENTION_COMMON_H
#define GK_KERNELS_OPS_MERGE_ATTENTION_COMMON_H

#include "ops/attention/softmax.h"
#include "ops/merge_attention/args.h"

HOST_DEVICE const merge_part *nth_part(const merge_attention_args *a, int32_t n) {
  return n < INLINE_MERGE_PARTS ? &a->first_parts[n] : &a->later_parts[n - INLINE_MERGE_PARTS];
}

typedef struct {
  int32_t index, batch, head, row;
  softmax_end end;  // of the softmax over the parts
} merged_query;

HOST_DEVICE merged_query merge_query(const merge_attention_args *a, int32_t index) {
  softmax_row row = empty_softmax_row();
  for (int32_t n = 0; n < a->count; n++) row.base = fmaxf(row.base, nth_part(a, n)->lse[index]);
  for (int32_t n = 0; n < a->count; n++) {
    row.sum += base_ratio(nth_part(a, n)->lse[index] - row.base, false);
  }
  const int32_t nth_head = index / a->rows;
  merged_query query = {index, nth_head / a->heads, nth_head % a->heads, index % a->rows,
                        end_softmax_row(row, -INFINITY, false, false)};
  return query;
}

// A part whose weight is 0 is not read, so its y may hold anything.
HOST_DEVICE float part_weight(const merged_query *query, const merge_part *part) {
  const float lse = part->lse[query->index];
  return lse == -INFINITY ? 0
                          : base_ratio(lse - query->end.total.shift, false) * query->end.inverse;
}

HOST_DEVICE int64_t query_offset(const merged_query *query, const head_stack *x) {
  return head_offset(x, query->batch, query->head, query->row);
}

// Turns each dlse that is wanted from dy . y_i into the gradient. `dot` is dy . y.
HOST_DEVICE void finish_dlses(const merge_attention_args *a, const merged_query *query, float dot) {
  const float delta = a->dlse ? dot - a->dlse[query->index] : dot;
  for (int32_t n = 0; n < a->count; n++) {
    const merge_part *part = nth_part(a, n);
    if (!part->dlse) continue;
    const float weight = part_weight(query, part);
    float *to = part->dlse + query->index;
    *to = weight == 0 ? 0 : score_gradient(weight, *to, delta);
  }
}

#endif
