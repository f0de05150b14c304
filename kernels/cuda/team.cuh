// A team is the threads that share one row: part of a warp for a short row, a block for a long one.
// A kernel makes several passes over its row; all but the first come from the cache.
#pragma once

#include "cuda/fold.cuh"
#include "cuda/vector.cuh"

constexpr int LARGEST_TEAM = 512;

struct team {
  row_layout rows;
  int size, rank;
  int64_t row;
  bool has_row;    // the last block may have spare teams, which must still take part in folds
  int64_t length;  // 0 for a spare team

  __device__ team(row_layout layout, int threads) : rows(layout), size(threads) {
    rank = threadIdx.x % size;
    row = int64_t(blockIdx.x) * (blockDim.x / size) + threadIdx.x / size;
    has_row = row < rows.count;
    length = has_row ? rows.length : 0;
  }

  // Whether this thread is the one that writes the row's own results.
  __device__ bool leads() const { return has_row && rank == 0; }

  // Every thread of the block must call it.
  template <typename T, typename Fold>
  __device__ T fold(T value, Fold how) const {
    return size <= WARP ? warp_fold(value, how, size) : block_fold(value, how);
  }

  __device__ float mean(float sum) const { return fold(sum, fold_sum()) / float(rows.length); }

  // Elements past the row's end read as 0.
  __device__ float8 load(const void *matrix, int64_t column) const {
    return load_some(matrix, rows.dtype, row * length + column, length - column);
  }

  __device__ void store(void *matrix, int64_t column, const float8 &v) const {
    store_some(matrix, rows.dtype, row * length + column, length - column, v);
  }
};

// The first column of each vector that this thread takes.
#define TEAM_LOOP(column, t)                                                        \
  _Pragma("unroll 1") for (int64_t column = (t).rank * VECTOR; column < (t).length; \
                           column += (t).size * VECTOR)

#define EACH_ELEMENT(i) _Pragma("unroll") for (int i = 0; i < VECTOR; i++)

// Runs `kernel(args, team size, rest...)` with a team for each of `args.rows`, large enough that a
// thread takes about `share` elements.
template <int share = 2 * VECTOR, typename Kernel, typename Args, typename... Rest>
gk_status launch_teams(queue *q, Kernel kernel, const Args &args, const Rest &...rest) {
  constexpr int SHARED_BLOCK = 4 * WARP;
  int size = 1;
  while (size < LARGEST_TEAM && size * share < args.rows.length) size *= 2;
  int threads = size <= WARP ? SHARED_BLOCK : size;
  return launch(q, kernel, {ceil_div(args.rows.count, threads / size), threads}, args, size,
                rest...);
}

// Declares a kernel for launch_teams.
#define TEAM_KERNEL __global__ __launch_bounds__(LARGEST_TEAM, 2)
