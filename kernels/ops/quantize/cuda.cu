// Quantising and dequantising on a GPU. A thread has eight neighbouring elements of a row.
#include "cuda/codes.cuh"
#include "cuda/pdl.cuh"
#include "cuda/warp_reduce.cuh"

namespace {

constexpr int THREADS = 256, WORD_LANES = SCALE_COLUMNS / VECTOR;

// A thread block takes a tile of 128 columns, and 16 of its rows in each pass.
constexpr int PASS_ROWS = THREADS / WORD_LANES;

// A tile is a whole block of GK_FP8. In the other formats, it is high enough to hide the latency.
__host__ __device__ constexpr int passes_of(gk_dtype format) {
  return format == GK_FP8 ? FP8_BLOCK / PASS_ROWS : 4;
}

// Codes past the row's end are padding, which stays 0 even beside a scale that is NaN.
template <gk_dtype FORMAT>
__device__ void store_codes(uint8_t *row, int col, int count, float8 v, float scale) {
  const float reciprocal = 1 / scale;
#pragma unroll
  for (int i = 0; i < VECTOR; i++) v.at[i] = i < count ? v.at[i] * reciprocal : 0;
  if (FORMAT == GK_MXFP4) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) word |= float_to_e2m1(v.at[i]) << 4 * i;
    *reinterpret_cast<uint32_t *>(row + col / 2) = reorder_e2m1(word);
  } else {
    *reinterpret_cast<ushort4 *>(row + col) = {
        floats_to_e4m3(v.at[0], v.at[1]), floats_to_e4m3(v.at[2], v.at[3]),
        floats_to_e4m3(v.at[4], v.at[5]), floats_to_e4m3(v.at[6], v.at[7])};
  }
}

// The tile at the end of a row also pads its scales.
__device__ void store_scales(const quantized &to, int64_t matrix, int row, int across,
                             uint32_t word) {
  const int at = across + threadIdx.x % WORD_LANES, words = int(ceil_div(to.cols, SCALE_COLUMNS));
  if (at == across || (across == words - 1 && at < scale_pitch(to.cols))) {
    scales_of_row(&to, matrix, row)[at] = at == across ? word : 0;
  }
}

template <gk_dtype FORMAT>
__global__ void __launch_bounds__(THREADS)
    quantize(const __grid_constant__ quantize_args args, unsigned down, unsigned words) {
  constexpr int PASSES = passes_of(FORMAT);
  quantized to = args.to;
  to.format = FORMAT;
  const int across = blockIdx.x % words, matrix = blockIdx.x / words / down;
  const int top = blockIdx.x / words % down * PASSES * PASS_ROWS + threadIdx.x / WORD_LANES;
  const int col = across * SCALE_COLUMNS + threadIdx.x % WORD_LANES * VECTOR;
  pdl_wait_and_pass();
  int64_t source[PASSES];
#pragma unroll
  for (int i = 0; i < PASSES; i++) {
    const int row = min(top + i * PASS_ROWS, to.rows - 1);
    source[i] = args.gather ? args.gather[row] : int64_t(matrix) * to.rows + row;
  }
  float8 v[PASSES];
  with_float(args.dtype, [&](auto type) {
    const int64_t pitch = args.pitch;
    if (col + VECTOR <= to.cols && pitch % VECTOR == 0 && is_aligned(args.x, 16)) {
#pragma unroll
      for (int i = 0; i < PASSES; i++)
        v[i] = load_vector(args.x, type.value, source[i] * pitch + col);
    } else {
#pragma unroll
      for (int i = 0; i < PASSES; i++)
        v[i] = load_some(args.x, type.value, source[i] * pitch + col, to.cols - col);
    }
  });
  uint32_t largest = 0;
  if (FORMAT == GK_FP8) {
#pragma unroll
    for (int i = 0; i < PASSES; i++) largest = max(largest, largest_magnitude(v[i]));
    largest = block_reduce(largest, max_op());
  }
#pragma unroll
  for (int i = 0; i < PASSES; i++) {
    constexpr int BLOCK_LANES = FORMAT == GK_MXFP4 ? MX_BLOCK / VECTOR : WORD_LANES;
    if (FORMAT != GK_FP8) largest = warp_reduce(largest_magnitude(v[i]), max_op(), BLOCK_LANES);
    uint32_t word = float_bits(fp8_scale(largest));
    if (FORMAT == GK_MXFP4) {
      const uint32_t own = col < to.cols && col % MX_BLOCK == 0 ? mx_scale(largest) : 0;
      word = warp_reduce(own << col / MX_BLOCK % 4 * 8, sum_op(), WORD_LANES);
    }
    const int row = top + i * PASS_ROWS;
    if (row >= to.rows) continue;
    if (int64_t(col) * code_bits(FORMAT) / 8 < code_pitch(FORMAT, to.cols)) {
      store_codes<FORMAT>(codes_of_row(&to, matrix, row), col, to.cols - col, v[i],
                          scale_in_word(FORMAT, word, col));
    }
    if (FORMAT != GK_FP8 || row % FP8_BLOCK == 0) store_scales(to, matrix, row, across, word);
  }
}

template <gk_dtype FORMAT>
gk_status launch_quantize(queue *q, const quantize_args &args) {
  const int64_t down = ceil_div(args.to.rows, passes_of(FORMAT) * PASS_ROWS);
  const int64_t words = ceil_div(args.to.cols, SCALE_COLUMNS);
  return launch(q, quantize<FORMAT>, with_pdl(q, {args.matrices * down * words, THREADS}), args,
                unsigned(down), unsigned(words));
}

__global__ void dequantize(const __grid_constant__ dequantize_args args, int64_t vectors) {
  const quantized &from = args.from;
  GRID_LOOP(i, args.matrices * from.rows * vectors) {
    const int64_t row = i / vectors, matrix = row / from.rows;
    const int col = int(i - row * vectors) * VECTOR;
    store_some(args.y, args.dtype, row * from.cols + col, from.cols - col,
               load_dequantized(from, matrix, int(row - matrix * from.rows), col));
  }
}

__global__ void reorder_codes(reorder_codes_args args) {
  GRID_LOOP(i, args.count) args.words[i] = reorder_e2m1(args.words[i]);
}

}  // namespace

gk_status cuda_quantize(queue *q, const quantize_args *args) {
  switch (args->to.format) {
    case GK_FP8: return launch_quantize<GK_FP8>(q, *args);
    case GK_FP8_ROWS: return launch_quantize<GK_FP8_ROWS>(q, *args);
    default: return launch_quantize<GK_MXFP4>(q, *args);
  }
}

gk_status cuda_dequantize(queue *q, const dequantize_args *args) {
  const int64_t vectors = ceil_div(args->from.cols, VECTOR);
  return launch(q, dequantize, grid_for(q, args->matrices * args->from.rows * vectors), *args,
                vectors);
}

gk_status cuda_reorder_codes(queue *q, const reorder_codes_args *args) {
  return launch(q, reorder_codes, grid_for(q, args->count), *args);
}
