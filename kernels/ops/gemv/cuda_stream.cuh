// The main loop of the GEMV kernels: weights stream through cp.async into mma.sync, while the whole
// input, up to 8 rows, stays in shared memory. cuda_step.cuh has that memory, and one step's
// product.
//
// A tile is 8 rows of weights, and a block takes every gridDim.x-th tile. Its warps take turns at
// the steps along K, of one tile after the other. Each has a ring of its own, which stays full
// across the ends of tiles. The warps' partial sums meet in shared memory, in a fixed order, once
// in 4 tiles.
#pragma once

#include "cuda/early_reads.cuh"
#include "cuda/warp_reduce.cuh"
#include "ops/gemv/cuda_step.cuh"
#include "ops/rowwise/common.h"

// ---- The input ----

// The norm's weight follows the rows of x.
template <gk_dtype FORMAT>
__device__ void request_input(const staged_input<FORMAT> &staged, const gemv_input &in) {
  const auto *x = static_cast<const uint16_t *>(in.x);
#pragma unroll 1
  for (int row = 0; row < in.rows; row++) staged.request(row, x + row * in.k, threadIdx.x, THREADS);
  if (in.norm)
    staged.request(in.rows, static_cast<const uint16_t *>(in.norm), threadIdx.x, THREADS);
  cp_async_commit();
}

// Applies the norm, once request_input's copies have arrived. A thread touches only its own.
template <gk_dtype DTYPE, gk_dtype FORMAT>
__device__ void finish_input(const staged_input<FORMAT> &staged, const gemv_input &in) {
  auto *squares =
      reinterpret_cast<float(*)[WARPS]>(gemv_shared + rings_bytes(FORMAT));  // later the sums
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
#pragma unroll 1
  for (int row = rows; row < in.rows; row++)
    staged.template finish<DTYPE>(row, threadIdx.x, THREADS);
  __syncthreads();
  if (rows == 0) return;
#pragma unroll 1
  for (int row = 0; row < rows; row++) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) sum += squares[row][warp];
    const float factor = inverse_deviation(__fdividef(sum, float(in.k)) + in.eps);
#pragma unroll 1
    for (int column = threadIdx.x * VECTOR; column < staged.padded; column += THREADS * VECTOR) {
      float8 v = unpack_vector(DTYPE, staged.vector(row, column));
      const float8 weight = unpack_vector(DTYPE, staged.vector(rows, column));
#pragma unroll
      for (int i = 0; i < VECTOR; i++) v.at[i] = v.at[i] * factor * weight.at[i];
      staged.template put<DTYPE>(row, column, pack_vector(DTYPE, v));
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
  __device__ uint32_t weight_row(int tile, int row) const {
    return min(result(tile, row), n - 1) + (row < results() ? 0U : unsigned(n));
  }
};

// The SwiGLU of this lane's sum, a gate, and of its value. The 8 lanes of a tile call it.
__device__ inline float gate_with_neighbour(swiglu_form form, float sum) {
  const float value = __shfl_xor_sync(0xFFU << (lane() & ~7U), sum, TILE / 2);
  return swiglu_of(is_plain_swiglu(form), form, sum, value);
}

// ---- The stream ----

// A stack of weights in any format. Distances are in bytes.
struct weight_stack {
  const char *codes, *scales;
  int64_t spacing, scale_spacing;  // from matrix to matrix
  uint32_t pitch, scale_pitch;
  int block_shift;
};

__host__ __device__ inline int steps_along(gk_dtype format, int k) {
  return unsigned(k + gemv_step(format) - 1) / gemv_step(format);
}

// Which matrix a step reads, counted from its tile's, and its first column.
struct step_place {
  int matrix, column;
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
//   int matrix(tile), and uint32_t weight_row(tile, row) within it
//   step_place place(step)
//   step_share share(step, token)
//   sum_operands operands(tile, token, row)
//   void finish(tile, token, row, sum, operands), which a tile's 8 rows call in neighbouring lanes
template <gk_dtype DTYPE, gk_dtype FORMAT, typename Product>
struct weight_stream {
  static constexpr int STAGE_BYTES = stage_bytes(FORMAT);

  const Product &product;
  const weight_stack &weights;
  const staged_input<FORMAT> &input;
  const int tokens, warp = uniform(threadIdx.x / WARP);
  const uint32_t ring = shared_address(gemv_shared) + warp * STAGES * STAGE_BYTES;

  // The next step to request. 8 lanes copy 128 bytes of a row, and a lane has two rows. The first
  // two of the 8 also copy the scales of one of them each.
  int next_tile = blockIdx.x, next_step = warp;
  const char *rows[2], *scales;

  // It touches no weights yet.
  __device__ weight_stream(const Product &p, const weight_stack &stack,
                           const staged_input<FORMAT> &staged, int token_count)
      : product(p), weights(stack), input(staged), tokens(token_count) {
    find_tile();
  }

  __device__ void find_tile() {
#pragma unroll 1
    while (next_step >= product.steps && next_tile < product.tiles) {
      next_step -= product.steps, next_tile += gridDim.x;
    }
    if (next_tile >= product.tiles) return;
    const int matrix = product.matrix(next_tile);
    uint32_t row[2];
    for (int i = 0; i < 2; i++) {
      row[i] = product.weight_row(next_tile, 4 * i + lane() / 8);
      rows[i] = weights.codes + matrix * weights.spacing + uint64_t(row[i]) * weights.pitch +
                lane() % 8 * 16;
    }
    if (!has_codes(FORMAT)) return;
    scales = weights.scales + matrix * weights.scale_spacing +
             uint64_t((lane() % 2 ? row[1] : row[0]) >> weights.block_shift) * weights.scale_pitch;
  }

  __device__ void request(int stage) {
    if (next_tile < product.tiles) {
      const step_place place = product.place(next_step);
      const uint32_t start = ring + stage * STAGE_BYTES;
      const uint32_t to = start + lane() / 8 * STEP_BYTES + lane() % 8 * 16;
      const int column_byte = unsigned(place.column) / gemv_step(FORMAT) * STEP_BYTES;
      const int64_t offset = place.matrix * weights.spacing + column_byte;
      const int left = int(weights.pitch - column_byte - lane() % 8 * 16);
#pragma unroll
      for (int i = 0; i < 2; i++) {
#pragma unroll
        for (int at = 0; at < STEP_BYTES; at += 128) {
          cp_async_once(swizzled_weights<FORMAT>(to, 4 * i + lane() / 8) + 4 * i * STEP_BYTES + at,
                        rows[i] + offset + at, at < left);
        }
      }
      if (has_codes(FORMAT) && lane() % 8 < 2) {
        // Through L1, since every SM wants the same few scales of FP8's blocks at once.
        cp_async_small<16>(
            start + CODES_BYTES + (lane() % 2 * 4 + lane() / 8) * 16,
            scales + place.matrix * weights.scale_spacing + unsigned(place.column) / 512 * 16,
            true);
      }
      if ((next_step += WARPS) >= product.steps) find_tile();
    }
    cp_async_commit();
  }

  __device__ void start() {
#pragma unroll 1
    for (int stage = 0; stage < STAGES; stage++) request(stage);
  }

  // A token with no part gets nothing, even from weights that are not finite.
  __device__ void multiply(int step, int stage, float2 &sum) const {
    const int row = max(product.share(step, token_to_load<FORMAT>()).input_row, 0);
    const int column = product.place(step).column;
    const step_share share = product.share(step, lane() / 4);
    cp_async_wait<STAGES - 1>();
    __syncwarp();
    const float2 own = step_product<DTYPE>(ring + stage * STAGE_BYTES, input, row, column);
    __syncwarp();
    sum.x += share.input_row < 0 ? 0 : share.factor * own.x;
    sum.y += share.input_row < 0 ? 0 : share.factor * own.y;
  }

  // Of the block's tile number `ordinal`, as [tokens, TILE]. A part is every 8th step from its own.
  __device__ float *sums_of(int ordinal, int part) const {
    return reinterpret_cast<float *>(gemv_shared + rings_bytes(FORMAT)) +
           ((ordinal & (2 * ROUND - 1)) * WARPS + part) * tokens * TILE;
  }

  __device__ int tile_of(int ordinal) const {
    return blockIdx.x + ordinal * gridDim.x;
  }

  // The stream must have started, and the input be in place. With `passes_late`, the next kernel is
  // let in at the last tile, so that its first reads fill the gap between the two.
  __device__ void run(bool passes_late = false) {
    const int token = threadIdx.x / TILE % GEMV_ROWS, row = threadIdx.x % TILE;
    for (int first = 0, stage = 0, step = warp; tile_of(first) < product.tiles; first += ROUND) {
      const int own = first + threadIdx.x / (GEMV_ROWS * TILE), tile = tile_of(own);
      const bool has_sum = token < tokens && tile < product.tiles;
      const sum_operands operands = has_sum ? product.operands(tile, token, row) : sum_operands{};
#pragma unroll 1
      for (int i = first; i < first + ROUND && tile_of(i) < product.tiles; i++) {
        if (passes_late && tile_of(i + 1) >= product.tiles) pdl_launch_dependents();
        float2 sum = {}, *to = reinterpret_cast<float2 *>(sums_of(i, step));
#pragma unroll 1
        for (; step < product.steps; step += WARPS) {
          multiply(step, stage, sum);
          request(stage);
          stage = stage + 1 == STAGES ? 0 : stage + 1;
        }
        step -= product.steps;
        if (int(lane()) < 4 * tokens) to[lane()] = sum;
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
template <gk_dtype FORMAT>
struct along_rows {
  int tokens;

  __device__ step_place place(int step) const { return {0, step * gemv_step(FORMAT)}; }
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

// For matrices of `rows` by k.
static inline weight_stack stack_of(const gemv_weights &w, int64_t rows, int k) {
  const quantized &q = w.packed;
  if (!q.codes)
    return {static_cast<const char *>(w.data), nullptr, 2 * rows * k, 0, 2 * uint32_t(k)};
  const int64_t pitch = code_pitch(q.format, k), of_scales = 4 * scale_pitch(k);
  return {reinterpret_cast<const char *>(q.codes),
          reinterpret_cast<const char *>(q.scales),
          rows * pitch,
          scale_rows(q.format, q.rows) * of_scales,
          uint32_t(pitch),
          uint32_t(of_scales),
          block_shift(q.format)};
}

// Calls use(dtype, format) with two constants. One kernel serves both formats of FP8.
template <typename Use>
gk_status with_format(gk_dtype dtype, const gemv_weights &w, Use use) {
  return with_half(dtype, [&](auto type) {
    if (!w.packed.codes) return use(type, type);
    return w.packed.format == GK_MXFP4 ? use(type, dtype_constant<GK_MXFP4>())
                                       : use(type, dtype_constant<GK_FP8>());
  });
}

// A block on each SM, or fewer if that leaves the busiest with no more tiles.
static inline launch_shape stream_shape(queue *q, gk_dtype format, int64_t tiles, int tokens,
                                        int input_rows, int k) {
  launch_shape shape = {
      ceil_div(tiles, ceil_div(tiles, q->sm_count)), THREADS,
      size_t(input_start(format, tokens) + input_rows * gemv_row_bytes(format, k))};
  return beside_others(q, shape, q->shared_bytes - STATIC_BYTES);
}
