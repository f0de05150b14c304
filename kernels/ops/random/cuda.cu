// Random fills from the counter-based Philox generator, and arange, in grid-stride loops. A thread
// generates eight floats, for a vectorised store, or one integer at a time. The generator's state
// is in device memory, and the kernel itself advances it, so a replayed CUDA graph gets new
// numbers.
#include "cuda/vector.cuh"
#include "ops/random/common.h"
#include "ops/random/philox.h"

namespace {

struct generator {
  rng_state *state;
  unsigned *arrivals;  // 0 between launches
};

// Returns the state as it was at the launch. The last block to have read it advances it by `count`.
__device__ rng_state claim_counters(generator g, int64_t count) {
  __shared__ rng_state start;
  if (threadIdx.x == 0) {
    start = *g.state;
    __threadfence();
    if (atomicInc(g.arrivals, gridDim.x - 1) == gridDim.x - 1) {
      __threadfence();
      g.state->position = start.position + count;
    }
  }
  __syncthreads();
  return start;
}

__device__ void store_bernoulli(const draw_args &args, int64_t first, const float8 &uniform) {
  uint8_t *y = static_cast<uint8_t *>(args.y) + first;
  uint64_t bytes = 0;
#pragma unroll
  for (int i = 0; i < VECTOR; i++) bytes |= uint64_t(uniform.at[i] >= args.threshold) << 8 * i;
  if (first + VECTOR <= args.count && is_aligned(y, sizeof bytes)) {
    *reinterpret_cast<uint64_t *>(y) = bytes;
    return;
  }
  for (int i = 0; i < min64(VECTOR, args.count - first); i++) y[i] = uint8_t(bytes >> 8 * i);
}

__global__ void philox_floats(const draw_args args, generator g) {
  rng_state state = claim_counters(g, counters_used(&args));
  GRID_LOOP(number, ceil_div(args.count, VECTOR)) {
    float8 v;
#pragma unroll
    for (int i = 0; i < VECTOR; i += PHILOX_WORDS) {
      philox_block block = philox(state, number * (VECTOR / PHILOX_WORDS) + i / PHILOX_WORDS);
      if (args.distribution == DRAW_NORMAL) {
        draw_normals(block, v.at + i);
      } else if (args.distribution == DRAW_EXPONENTIAL) {
        draw_exponentials(block, v.at + i);
      } else {
        draw_uniforms(block, below_one(args.dtype), v.at + i);
      }
    }
    if (args.distribution == DRAW_BERNOULLI) {
      store_bernoulli(args, number * VECTOR, v);
    } else {
      store_some(args.y, args.dtype, number * VECTOR, args.count - number * VECTOR, v);
    }
  }
}

__global__ void philox_integers(const draw_args args, generator g) {
  rng_state state = claim_counters(g, counters_used(&args));
  GRID_LOOP(i, args.count) {
    store_integer(args.y, args.dtype, i, draw_integer(philox(state, i), args.high));
  }
}

__global__ void skip_counters(const draw_args args, generator g) {
  g.state->position += counters_used(&args);
}

__global__ void arange(const arange_args args) {
  GRID_LOOP(i, args.count) store_arange(&args, i);
}

__global__ void check_weights(const check_weights_args args, fault_sink faults) {
  GRID_LOOP(row, args.rows) check_row(&args, row, faults);
}

}  // namespace

gk_status cuda_draw(queue *q, const draw_args *args) {
  generator g = {q->rng, cuda_of(q)->tile_counter};
  if (!args->y) return launch(q, skip_counters, {1, 1}, *args, g);
  if (args->distribution == DRAW_INTEGERS) {
    return launch(q, philox_integers, grid_for(q, args->count), *args, g);
  }
  return launch(q, philox_floats, grid_for(q, ceil_div(args->count, VECTOR)), *args, g);
}

gk_status cuda_arange(queue *q, const arange_args *args) {
  return launch(q, arange, grid_for(q, args->count), *args);
}

gk_status cuda_check_weights(queue *q, const check_weights_args *args) {
  return launch(q, check_weights, grid_for(q, args->rows), *args, queue_faults(q, "weights"));
}
