// merge_attention on a GPU; args.h has the formulas. Up to a warp of lanes takes one query, each
// lane eight columns at a time. Both passes move each tensor once.
#include "cuda/vector.cuh"
#include "cuda/warp_reduce.cuh"
#include "ops/merge_attention/common.h"

namespace {

constexpr int THREADS = 256;

// A query has 2^shift lanes.
__device__ int64_t own_query(int shift) {
  return (int64_t(blockIdx.x) * THREADS + threadIdx.x) >> shift;
}

__device__ int first_column(int shift) {
  return (threadIdx.x & ((1 << shift) - 1)) * VECTOR;
}

template <gk_dtype DTYPE>
__global__ void __launch_bounds__(THREADS)
    merge_kernel(const __grid_constant__ merge_attention_args a, int shift) {
  if (own_query(shift) >= a.queries) return;
  const merged_query query = merge_query(&a, int32_t(own_query(shift)));
  if (first_column(shift) == 0) a.lse[query.index] = query.end.lse;
  for (int64_t d = first_column(shift); d < a.dim; d += VECTOR << shift) {
    float8 sum = {};
#pragma unroll 1
    for (int32_t n = 0; n < a.count; n++) {
      const merge_part *part = nth_part(&a, n);
      const float weight = part_weight(&query, part);
      if (weight == 0) continue;
      const float8 y =
          load_some(part->y.data, DTYPE, query_offset(&query, &part->y) + d, a.dim - d);
      for (int e = 0; e < VECTOR; e++) sum.at[e] += weight * y.at[e];
    }
    store_some(a.y.data, DTYPE, query_offset(&query, &a.y) + d, a.dim - d, sum);
  }
}

// Lanes past the last query stay for the shuffles, but touch no row. dy comes from L1 after the
// first part.
template <gk_dtype DTYPE>
__global__ void __launch_bounds__(THREADS)
    merge_backward_kernel(const __grid_constant__ merge_attention_args a, int shift) {
  const bool is_inside = own_query(shift) < a.queries;
  const bool leads = is_inside && first_column(shift) == 0;
  const merged_query query = merge_query(&a, is_inside ? int32_t(own_query(shift)) : 0);
  float whole_dot = 0;
#pragma unroll 1
  for (int32_t n = 0; n < a.count; n++) {
    const merge_part *part = nth_part(&a, n);
    const float weight = part_weight(&query, part);
    float dot = 0;
    for (int64_t d = first_column(shift); is_inside && d < a.dim; d += VECTOR << shift) {
      float8 dy = {}, y = {};
      if (weight != 0) dy = load_some(a.dy.data, DTYPE, query_offset(&query, &a.dy) + d, a.dim - d);
      if (weight != 0 && a.wants_dlse) {
        y = load_some(part->y.data, DTYPE, query_offset(&query, &part->y) + d, a.dim - d);
      }
      for (int e = 0; e < VECTOR; e++) {
        dot += dy.at[e] * y.at[e];
        dy.at[e] *= weight;
      }
      if (part->dy.data) {
        store_some(part->dy.data, DTYPE, query_offset(&query, &part->dy) + d, a.dim - d, dy);
      }
    }
    dot = warp_reduce(dot, sum_op(), 1 << shift);
    whole_dot += weight * dot;
    if (leads && part->dlse) part->dlse[query.index] = dot;
  }
  if (leads) finish_dlses(&a, &query, whole_dot);
}

gk_status launch_merge(queue *q, void (*kernel)(merge_attention_args, int),
                       const merge_attention_args &a) {
  int shift = 0;
  while (1 << shift < WARP && VECTOR << shift < a.dim) shift++;
  return launch(q, kernel, {ceil_div(int64_t(a.queries) << shift, THREADS), THREADS}, a, shift);
}

}  // namespace

gk_status cuda_merge_attention(queue *q, const merge_attention_args *a) {
  return with_float(a->dtype,
                    [&](auto type) { return launch_merge(q, merge_kernel<type.value>, *a); });
}

gk_status cuda_merge_attention_backward(queue *q, const merge_attention_args *a) {
  return with_float(
      a->dtype, [&](auto type) { return launch_merge(q, merge_backward_kernel<type.value>, *a); });
}
