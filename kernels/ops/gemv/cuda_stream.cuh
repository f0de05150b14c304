// The main loop of the GEMV kernels: weights stream through cp.async into mma.sync, while the whole
// input, up to 8 rows, stays in shared memory.
//
// A tile is 8 rows of weights, and a block takes every gridDim.x-th tile. Its warps split a tile
// along K, in steps of 128. Each has a ring of its own, which stays full across the ends of tiles.
// The warps' partial sums meet in shared memory, in a fixed order, once in 4 tiles.
#pragma once

#include "cuda/early_reads.cuh"
#include "cuda/ptx.cuh"
#include "cuda/vector.cuh"
#include "cuda/warp_reduce.cuh"
#include "ops/rowwise/common.h"

constexpr int THREADS = 256, WARPS = THREADS / WARP;
constexpr int TILE = 8, STAGES = 4;

// So many leave room on an SM for a block of attention.
constexpr int MOST_REGISTERS = 72;

// A thread finishes one sum of a round of tiles.
constexpr int ROUND = THREADS / (GEMV_ROWS * TILE);

// ---- Shared memory: the rings, the partial sums of two rounds, and the input ----

extern __shared__ __align__(128) char gemv_shared[];

constexpr int STEP_PITCH = 2 * GEMV_STEP, STAGE_BYTES = TILE * STEP_PITCH;
constexpr int RINGS_BYTES = WARPS * STAGES * STAGE_BYTES;

__host__ __device__ constexpr int input_start(int tokens) {
  return RINGS_BYTES + 2 * ROUND * WARPS * tokens * TILE * int(sizeof(float));
}

// A bound on what a kernel declares besides.
constexpr int STATIC_BYTES = 4096;
static_assert(input_start(GEMV_ROWS) + STATIC_BYTES == GEMV_OTHER_BYTES);

struct staged_input {
  char *data;
  int pitch, k;

  __device__ staged_input(int tokens, int columns)
      : data(gemv_shared + input_start(tokens)), pitch(int(gemv_row_bytes(columns))), k(columns) {}

  __device__ uint4 &vector(int row, int column) const {
    return *reinterpret_cast<uint4 *>(data + row * pitch + swizzled_byte(2 * column, row));
  }

  // Starts the copy of a row, with zeros up to the end of the last step. NULL gives only zeros.
  __device__ void request(int row, const uint16_t *from, int rank, int team) const {
#pragma unroll 1
    for (int column = rank * VECTOR; 2 * column < pitch; column += team * VECTOR) {
      cp_async_zfill(shared_address(&vector(row, column)), from + column, from && column < k);
    }
  }
};

// The norm's weight follows the rows of x.
__device__ inline void request_input(const staged_input &staged, const gemv_input &in) {
  const auto *x = static_cast<const uint16_t *>(in.x);
#pragma unroll 1
  for (int row = 0; row < in.rows; row++) staged.request(row, x + row * in.k, threadIdx.x, THREADS);
  if (in.norm)
    staged.request(in.rows, static_cast<const uint16_t *>(in.norm), threadIdx.x, THREADS);
  cp_async_commit();
}

// Applies the norm, once request_input's copies have arrived. A thread touches only its own.
template <gk_dtype DTYPE>
__device__ void finish_input(const staged_input &staged, const gemv_input &in) {
  auto *squares = reinterpret_cast<float(*)[WARPS]>(gemv_shared + RINGS_BYTES);  // later the sums
  const int rows = in.norm ? in.rows : 0;
#pragma unroll 1
  for (int row = 0; row < rows; row++) {
    float sum = 0;
#pragma unroll 1
    for (int column = threadIdx.x * VECTOR; column < in.k; column += THREADS * VECTOR) {
      const float8 v = unpack_vector(DTYPE, staged.vector(row, column));
#pragma unroll
      for (int i = 0; i < VECTOR; i++) sum += v.at[i] * v.at[i];
    }
    sum = warp_reduce(sum, sum_op());
    if (lane() == 0) squares[row][threadIdx.x / WARP] = sum;
  }
  __syncthreads();
  if (rows == 0) return;
#pragma unroll 1
  for (int row = 0; row < rows; row++) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) sum += squares[row][warp];
    const float factor = inverse_deviation(__fdividef(sum, float(in.k)) + in.eps);
#pragma unroll 1
    for (int column = threadIdx.x * VECTOR; column < in.k; column += THREADS * VECTOR) {
      float8 v = unpack_vector(DTYPE, staged.vector(row, column));
      const float8 weight = unpack_vector(DTYPE, staged.vector(rows, column));
#pragma unroll
      for (int i = 0; i < VECTOR; i++) v.at[i] = v.at[i] * factor * weight.at[i];
      staged.vector(row, column) = pack_vector(DTYPE, v);
    }
  }
  __syncthreads();
}

// ---- Tiles ----

// The tiles of one matrix with `n` results. A gated tile has the gates of 4 results, and then their
// values.
struct tile_rows {
  int n;
  bool is_gated;

  __host__ __device__ int results() const { return TILE >> is_gated; }
  __host__ __device__ int tiles() const { return (n + results() - 1) >> (3 - is_gated); }
  __device__ int result(int tile, int row) const {
    return tile * results() + (row & (results() - 1));
  }
  // Rows past the end repeat the last result's.
  __device__ int64_t weight_row(int tile, int row) const {
    return min(result(tile, row), n - 1) + (row < results() ? 0U : unsigned(n));
  }
};

// The SwiGLU of this lane's sum, a gate, and of its value. The 8 lanes of a tile call it.
__device__ inline float gate_with_neighbour(swiglu_form form, float sum) {
  const float value = __shfl_xor_sync(0xFFU << (lane() & ~7U), sum, TILE / 2);
  return swiglu_of(is_plain_swiglu(form), form, sum, value);
}

// ---- The stream ----

// Where a step's weights lie from those of its tile's first, and its first column of the input.
struct step_place {
  int64_t offset;
  int column;
};

// A token's part in a step.
struct step_share {
  int input_row;  // or -1 for none
  float factor;   // on the step's sum
};

// What the end of a sum needs from memory, requested a round ahead.
struct sum_operands {
  pending_float bias, residual;
};

// A Product has `tiles`, and `steps` in each, and these functions:
//   const uint16_t *weights(tile, row)
//   step_place place(step)
//   step_share share(step, token)
//   sum_operands operands(tile, token, row)
//   void finish(tile, token, row, sum, operands), which a tile's 8 rows call in neighbouring lanes
template <gk_dtype DTYPE, typename Product>
struct weight_stream {
  const Product &product;
  const staged_input &input;
  const int tokens, warp = threadIdx.x / WARP;
  const uint32_t ring = shared_address(gemv_shared) + warp * STAGES * STAGE_BYTES;

  // The next step to request. 8 lanes copy 128 bytes of a row, and a lane has two rows.
  int next_tile = blockIdx.x, next_step = warp;
  const uint16_t *rows[2];

  // It touches no weights yet.
  __device__ weight_stream(const Product &p, const staged_input &staged, int token_count)
      : product(p), input(staged), tokens(token_count) {
    find_rows();
  }

  __device__ void find_rows() {
    if (next_tile >= product.tiles) return;
    for (int i = 0; i < 2; i++) {
      rows[i] = product.weights(next_tile, 4 * i + lane() / 8) + lane() % 8 * VECTOR;
    }
  }

  __device__ void request(int stage) {
    if (next_tile < product.tiles && next_step < product.steps) {
      const step_place place = product.place(next_step);
      const uint32_t to = ring + stage * STAGE_BYTES + lane() / 8 * STEP_PITCH + lane() % 8 * 16;
      const int left = input.k - place.column - lane() % 8 * VECTOR;
#pragma unroll
      for (int i = 0; i < 2; i++) {
#pragma unroll
        for (int at = 0; at < GEMV_STEP; at += 64) {
          cp_async_once(swizzled_byte(to, 4 * i + lane() / 8) + 4 * i * STEP_PITCH + 2 * at,
                        rows[i] + place.offset + at, at < left);
        }
      }
      if ((next_step += WARPS) >= product.steps) {
        next_step = warp, next_tile += gridDim.x;
        find_rows();
      }
    }
    cp_async_commit();
  }

  __device__ void start() {
#pragma unroll 1
    for (int stage = 0; stage < STAGES; stage++) request(stage);
  }

  // The input is mma's first operand, with the tokens in its upper 8 rows for the first 16 of 32
  // columns, and in the lower 8 for the rest. So lane 4 t + j gets token t and the tile's rows 2 j
  // and 2 j + 1. A token with no part gets nothing, even from weights that are not finite.
  __device__ void multiply(int step, int stage, float2 &sum) const {
    const int row = lane() % 8, quarter = lane() / 8;
    const int column = product.place(step).column + quarter % 2 * 16 + quarter / 2 * 8;
    const uint32_t x =
        shared_address(&input.vector(max(product.share(step, row).input_row, 0), column));
    const uint32_t w =
        ring + stage * STAGE_BYTES + row * STEP_PITCH + swizzled_byte(quarter * 16, row);
    const step_share share = product.share(step, lane() / 4);
    float upper[4] = {}, lower[4] = {};
    cp_async_wait<STAGES - 1>();
    __syncwarp();
#pragma unroll
    for (int at = 0; at < 2 * GEMV_STEP; at += 64) {
      uint32_t a[4], b[4];
      ldmatrix_x4<false>(a, along_swizzled(x, at));
      ldmatrix_x4<false>(b, along_swizzled(w, at));
      mma_m16n8k16<DTYPE>(upper, a, b[0], b[1]);
      mma_m16n8k16<DTYPE>(lower, a, b[2], b[3]);
    }
    __syncwarp();
    sum.x += share.input_row < 0 ? 0 : share.factor * (upper[0] + lower[2]);
    sum.y += share.input_row < 0 ? 0 : share.factor * (upper[1] + lower[3]);
  }

  // Of the block's tile number `ordinal`, as [tokens, TILE].
  __device__ float *sums_of(int ordinal, int of_warp) const {
    return reinterpret_cast<float *>(gemv_shared + RINGS_BYTES) +
           ((ordinal & (2 * ROUND - 1)) * WARPS + of_warp) * tokens * TILE;
  }

  __device__ int tile_of(int ordinal) const {
    return blockIdx.x + ordinal * gridDim.x;
  }

  // The stream must have started, and the input be in place. With `passes_late`, the next kernel is
  // let in at the last tile, so that its first reads fill the gap between the two.
  __device__ void run(bool passes_late = false) {
    const int token = threadIdx.x / TILE % GEMV_ROWS, row = threadIdx.x % TILE;
    for (int first = 0, stage = 0; tile_of(first) < product.tiles; first += ROUND) {
      const int own = first + threadIdx.x / (GEMV_ROWS * TILE), tile = tile_of(own);
      const bool has_sum = token < tokens && tile < product.tiles;
      const sum_operands operands = has_sum ? product.operands(tile, token, row) : sum_operands{};
#pragma unroll 1
      for (int i = first; i < first + ROUND && tile_of(i) < product.tiles; i++) {
        if (passes_late && tile_of(i + 1) >= product.tiles) pdl_launch_dependents();
        float2 sum = {};
#pragma unroll 1
        for (int step = warp; step < product.steps; step += WARPS) {
          multiply(step, stage, sum);
          request(stage);
          stage = stage + 1 == STAGES ? 0 : stage + 1;
        }
        if (int(lane()) < 4 * tokens) reinterpret_cast<float2 *>(sums_of(i, warp))[lane()] = sum;
      }
      __syncthreads();
      if (!has_sum) continue;
      float total = 0;
#pragma unroll
      for (int other = 0; other < WARPS; other++) total += sums_of(own, other)[token * TILE + row];
      product.finish(tile, token, row, total, operands);
    }
  }
};

// What the products share whose steps run along one matrix, and take in every token.
struct along_rows {
  int tokens;

  __device__ step_place place(int step) const { return {step * GEMV_STEP, step * GEMV_STEP}; }
  __device__ step_share share(int, int token) const { return {min(token, tokens - 1), 1}; }
};

// ---- The ends of sums ----

__device__ inline pending_float request_float(const void *data, gk_dtype dtype, int64_t index) {
  pending_float pending;
  if (data) pending.request(data, dtype, index);
  return pending;
}

__device__ inline pending_float request_residual(const gemv_output &out, int token, int column) {
  return request_float(out.residual, out.dtype, int64_t(token) * out.n + min(column, out.n - 1));
}

__device__ inline void store_result(const gemv_output &out, int token, int column, float product,
                                    pending_float residual) {
  if (column >= out.n) return;
  store_float(out.y, out.dtype, int64_t(token) * out.n + column,
              residual.value(out.dtype) + out.scale * product);
}

// ---- Launching ----

static inline byte_range range_of(const gemv_output &out, int rows) {
  return range_of(out.y, int64_t(rows) * out.n * dtype_size(out.dtype));
}

// A block on each SM, or fewer if that leaves the busiest with no more tiles.
static inline launch_shape stream_shape(queue *q, int64_t tiles, int tokens, int input_rows,
                                        int k) {
  launch_shape shape = {ceil_div(tiles, ceil_div(tiles, q->sm_count)), THREADS,
                        size_t(input_start(tokens) + input_rows * gemv_row_bytes(k))};
  return beside_others(q, shape, q->shared_bytes - STATIC_BYTES);
}
