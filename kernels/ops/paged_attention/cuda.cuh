// What the files of paged attention on a GPU share.
#pragma once

#include "cuda/early_reads.cuh"
#include "cuda/warp_reduce.cuh"
#include "ops/attention/softmax.h"
#include "ops/paged_attention/keys.h"
#include "ops/paged_attention/steps.h"

constexpr int LARGEST_HEAD = 256;

// The kernels of cuda_split_kv.cu. With one query and no blocks to list they also take the steps of
// q and k, and append to the cache. Otherwise `args` must have none of that.
bool suits_split_kv(queue *q, const paged_attention_args &args);
gk_status launch_split_kv(queue *q, const paged_attention_args &args);

__host__ __device__ inline bool has_steps(const head_steps &steps, const void *norm) {
  return norm || steps.pairs > 0;
}

// The whole block fills the table.
__device__ inline void find_rotations(rotation *rotations, const head_steps &steps,
                                      int32_t position) {
#pragma unroll 1
  for (int pair = threadIdx.x; pair < steps.pairs; pair += blockDim.x) {
    rotations[pair] = rotation_at(&steps, position, pair);
  }
}

__device__ inline softmax_end end_of_head(const paged_attention_args &args, softmax_row row,
                                          int head, bool approximate) {
  const float sink = args.sinks ? load_float(args.sinks, args.sinks_dtype, head) : -INFINITY;
  return end_softmax_row(row, sink, false, approximate);
}
