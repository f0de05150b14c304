// A GEMV block's shared memory, and the product of one step: 256 bytes from each of 8 rows of
// weights, times up to 8 tokens. FORMAT is the weights' dtype. Codes are dequantised in registers.
#pragma once

#include "cuda/codes.cuh"
#include "cuda/ptx.cuh"

constexpr int THREADS = 256, WARPS = THREADS / WARP;
constexpr int TILE = 8, STAGES = 4;

// A thread finishes one sum of a round of tiles.
constexpr int ROUND = THREADS / (GEMV_ROWS * TILE);

// ---- Shared memory: the rings, the partial sums of two rounds, and the input ----

extern __shared__ __align__(128) char gemv_shared[];

constexpr int STEP_BYTES = 256, CODES_BYTES = TILE * STEP_BYTES;

__host__ __device__ constexpr bool has_codes(gk_dtype format) {
  return QUANTIZED_TYPES & TYPE(format);
}

// Behind the codes are 16 bytes of each row's scales, which cover 512 columns.
__host__ __device__ constexpr int stage_bytes(gk_dtype format) {
  return CODES_BYTES + (has_codes(format) ? TILE * 16 : 0);
}

__host__ __device__ constexpr int rings_bytes(gk_dtype format) {
  return WARPS * STAGES * stage_bytes(format);
}

__host__ __device__ constexpr int input_start(gk_dtype format, int tokens) {
  return rings_bytes(format) + 2 * ROUND * WARPS * tokens * TILE * int(sizeof(float));
}

// A bound on what a kernel declares besides.
constexpr int STATIC_BYTES = 4096;
static_assert(input_start(GK_BF16, GEMV_ROWS) + STATIC_BYTES == GEMV_OTHER_BYTES);
static_assert(input_start(GK_FP8, GEMV_ROWS) + STATIC_BYTES == GEMV_OTHER_BYTES + GEMV_SCALE_BYTES);

// 16-bit weights, and their input, are read by ldmatrix, 8 rows at a time. Codes and theirs are
// read 16 bytes to a lane, 2 rows at a time, which needs other swizzles to avoid bank conflicts.
template <gk_dtype FORMAT>
__device__ uint32_t swizzled_weights(uint32_t byte, uint32_t row) {
  return swizzled_byte(byte, has_codes(FORMAT) ? 4 * row : row);
}

// Hardware turns e4m3 only into f16, and going on to bf16 would take most of a step's time. So an
// input of bf16 becomes f16 instead. Each block of 128 is first scaled by a power of two, which
// keeps its elements exact down to 2^-31 of the largest.
template <gk_dtype DTYPE, gk_dtype FORMAT>
constexpr bool NARROWS_INPUT = (DTYPE == GK_BF16) && (FORMAT == GK_FP8);

template <gk_dtype FORMAT>
struct staged_input {
  char *data;
  int pitch, k, padded;

  __device__ staged_input(int tokens, int columns)
      : data(gemv_shared + input_start(FORMAT, tokens)),
        pitch(int(gemv_row_bytes(FORMAT, columns))),
        k(columns),
        padded(int(gemv_padded(FORMAT, columns))) {}

  __device__ uint4 &vector(int row, int column) const {
    const uint32_t swizzle = has_codes(FORMAT) ? row & 1 : row;
    const uint32_t far = FORMAT == GK_MXFP4 ? column >> 5 & 2 : 0;
    return *reinterpret_cast<uint4 *>(data + row * pitch +
                                      swizzled_byte(2 * column, swizzle | far));
  }

  // What undoes the scaling of a narrowed block. These follow the row.
  __device__ float &factor(int row, unsigned column) const {
    return reinterpret_cast<float *>(data + row * pitch + 2 * padded)[column / FP8_BLOCK];
  }

  // Starts the copy of a row, with zeros up to the end of the last step. NULL gives only zeros.
  __device__ void request(int row, const uint16_t *from, int rank, int team) const {
#pragma unroll 1
    for (int column = rank * VECTOR; column < padded; column += team * VECTOR) {
      cp_async_zfill(shared_address(&vector(row, column)), from + column, from && column < k);
    }
  }

  // Stores a vector of the input in its final form. A whole warp calls it, for neighbouring ones.
  template <gk_dtype DTYPE>
  __device__ void put(int row, int column, uint4 words) const {
    if constexpr (NARROWS_INPUT<DTYPE, FORMAT>) {
      float8 v = unpack_vector(DTYPE, words);
      const uint32_t largest = __reduce_max_sync(0xFFFFU << (lane() & 16), largest_magnitude(v));
      const uint32_t exponent = max(largest >> 23, 15U) - 14;
#pragma unroll
      for (float &value : v.at) value *= bits_float((254 - exponent) << 23);
      words = pack_vector(GK_F16, v);
      if (column % FP8_BLOCK == 0) factor(row, column) = bits_float(exponent << 23);
    }
    vector(row, column) = words;
  }

  // The same for what this thread has requested, once it has arrived.
  template <gk_dtype DTYPE>
  __device__ void finish(int row, int rank, int team) const {
#pragma unroll 2
    for (int column = rank * VECTOR; NARROWS_INPUT<DTYPE, FORMAT> && column < padded;
         column += team * VECTOR) {
      put<DTYPE>(row, column, vector(row, column));
    }
  }
};

// ---- The product ----

// The input is mma's first operand, with the tokens in its upper 8 rows for half of 32 columns, and
// in the lower 8 for the rest. So lane 4 t + j gets token t and the tile's rows 2 j and 2 j + 1.
template <gk_dtype DTYPE>
struct step_sums {
  float upper[4] = {}, lower[4] = {};

  // The upper rows of x, which are its even words, meet the first two words of w.
  __device__ void add(const uint32_t (&x)[4], uint4 w) {
    mma_m16n8k16<DTYPE>(upper, x, w.x, w.y);
    mma_m16n8k16<DTYPE>(lower, x, w.z, w.w);
  }

  __device__ float2 total() const { return {upper[0] + lower[2], upper[1] + lower[3]}; }
};

// The token whose row of the input a lane gives to step_product.
template <gk_dtype FORMAT>
__device__ int token_to_load() {
  return has_codes(FORMAT) ? lane() / 4 : lane() % 8;
}

template <gk_dtype DTYPE>
__device__ float2 step_product(uint32_t stage, const staged_input<DTYPE> &input, int input_row,
                               int column) {
  const int row = lane() % 8, quarter = lane() / 8;
  const uint32_t x =
      shared_address(&input.vector(input_row, column + quarter % 2 * 16 + quarter / 2 * 8));
  const uint32_t w = stage + row * STEP_BYTES + swizzled_byte(quarter * 16, row);
  step_sums<DTYPE> sums;
#pragma unroll
  for (int at = 0; at < STEP_BYTES; at += 64) {
    uint32_t a[4], b[4];
    ldmatrix_x4<false>(a, along_swizzled(x, at));
    ldmatrix_x4<false>(b, along_swizzled(w, at));
    sums.add(a, {b[0], b[1], b[2], b[3]});
  }
  return sums.total();
}

// A sum does not depend on the order of its columns. So a lane takes 16 bytes of a row's codes as
// they lie, four times, and the same columns of a token.
template <gk_dtype DTYPE, gk_dtype FORMAT>
class code_reader {
  static constexpr int VECTORS = FORMAT == GK_MXFP4 ? 4 : 2;  // in 16 bytes
  uint32_t w, x;

 public:
  __device__ code_reader(uint32_t stage, const staged_input<FORMAT> &input, int row, int column)
      : w(stage + lane() / 4 * STEP_BYTES + swizzled_weights<FORMAT>(lane() % 4 * 16, lane() / 4)),
        x(shared_address(&input.vector(row, lane() % 4 * VECTORS * VECTOR)) + 2 * column) {}

  __device__ uint4 codes(int part) const { return at_shared<uint4>(along_swizzled(w, 64 * part)); }

  __device__ void add(step_sums<DTYPE> &sums, int part, int vector, uint4 weights) const {
    const uint4 v = at_shared<uint4>(along_swizzled(x, (4 * part * VECTORS + vector) * 16));
    sums.add({v.x, v.y, v.z, v.w}, {weights.x, weights.z, weights.y, weights.w});
  }
};

// The scales go on the sums of the step's two blocks.
template <gk_dtype DTYPE>
__device__ float2 step_product(uint32_t stage, const staged_input<GK_FP8> &input, int input_row,
                               int column) {
  const code_reader<GK_F16, GK_FP8> reader(stage, input, input_row, column);
  const uint32_t scales = stage + CODES_BYTES + lane() % 4 * 32 + (column & 256) / 32;
  const float2 of_even = at_shared<float2>(scales), of_odd = at_shared<float2>(scales + 16);
  step_sums<GK_F16> sums[2];
#pragma unroll
  for (int part = 0; part < 4; part++) {
    const uint4 codes = reader.codes(part);
    reader.add(sums[part / 2], part, 0, widen_e4m3({codes.x, codes.y}));
    reader.add(sums[part / 2], part, 1, widen_e4m3({codes.z, codes.w}));
  }
  float2 first = sums[0].total(), second = sums[1].total();
  if (NARROWS_INPUT<DTYPE, GK_FP8>) {
    const float2 factors = reinterpret_cast<const float2 &>(input.factor(input_row, column));
    first = {first.x * factors.x, first.y * factors.x};
    second = {second.x * factors.y, second.y * factors.y};
  }
  return {first.x * of_even.x + second.x * of_even.y, first.y * of_odd.x + second.y * of_odd.y};
}

// A lane's 16 bytes are one block.
template <gk_dtype DTYPE>
__device__ float2 step_product(uint32_t stage, const staged_input<GK_MXFP4> &input, int input_row,
                               int column) {
  const code_reader<DTYPE, GK_MXFP4> reader(stage, input, input_row, column);
  uint32_t scales[4], highest = 0;
#pragma unroll
  for (int part = 0; part < 4; part++) {
    scales[part] =
        at_shared<uint8_t>(stage + CODES_BYTES + lane() / 4 * 16 + 4 * part + lane() % 4);
    highest = max(highest, scales[part]);
  }
  step_sums<DTYPE> sums;
  const auto add_all = [&](bool small) {
#pragma unroll
    for (int part = 0; part < 4; part++) {
      const mx_block<DTYPE> block(scales[part], small);
      const uint4 codes = reader.codes(part);
      reader.add(sums, part, 0, block.dequantize(codes.x));
      reader.add(sums, part, 1, block.dequantize(codes.y));
      reader.add(sums, part, 2, block.dequantize(codes.z));
      reader.add(sums, part, 3, block.dequantize(codes.w));
    }
  };
  const bool is_small = (DTYPE == GK_BF16) && __all_sync(ALL_LANES, highest <= MX_SMALL_SCALE);
  is_small ? add_all(true) : add_all(false);
  return sums.total();
}
