// A warpgroup's wgmma accumulator in registers, and the two ways out of it: as the A operand of the
// next wgmma, and to global memory.
#pragma once

#include "cuda/sm90/ptx.cuh"
#include "cuda/vector.cuh"

// 64 rows by COLS columns of f32. With w the warp and l the lane, at[4 j + 2 h + e] is row
// 16 w + 8 h + l / 4 and column 8 j + 2 (l % 4) + e.
template <int COLS>
struct accumulator {
  static constexpr int SIZE = COLS / 2;
  float at[SIZE];

  // Which of the thread's two rows, 8 apart, holds at[i]; and its column, less 2 (lane % 4).
  static __device__ constexpr int half_of(int i) { return i / 2 % 2; }
  static __device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

  // The compiler moves no read or write of the registers across it. It follows every wgmma_wait.
  __device__ __forceinline__ void fence() {
#pragma unroll
    for (int i = 0; i < SIZE; i++) asm volatile("" : "+f"(at[i])::"memory");
  }
};

// The first of the thread's two rows.
__device__ inline int accumulator_row() {
  return threadIdx.x % WARPGROUP / WARP * 16 + lane() / 4;
}

// An accumulator rounded to 16 bits. Every four words are the A operand of one wgmma_rs.
template <int COLS, gk_dtype DTYPE>
struct register_operand {
  uint32_t at[COLS / 4];

  __device__ __forceinline__ void round(const accumulator<COLS> &x) {
#pragma unroll
    for (int i = 0; i < COLS / 4; i++) at[i] = pack_pair(DTYPE, x.at[2 * i], x.at[2 * i + 1]);
  }
};

// Lanes that differ in `bit` trade a word: the lower one's `high` for the higher one's `low`.
__device__ __forceinline__ void trade(uint32_t &low, uint32_t &high, unsigned bit) {
  const bool is_higher = lane() & bit;
  const uint32_t got = __shfl_xor_sync(ALL_LANES, is_higher ? low : high, bit);
  low = is_higher ? got : low;
  high = is_higher ? high : got;
}

// Stores 16 bytes if `present`, with no branch.
__device__ inline void store_if(bool present, void *to, uint4 v) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n"
      "@p st.global.v4.u32 [%1], {%2, %3, %4, %5};\n}" ::"r"(int(present)),
      "l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

// Stores the first `length` elements, a multiple of 8, of one of the thread's rows times `factor`.
// The four lanes of a row first trade words, so that each writes 16 bytes at a time.
template <gk_dtype DTYPE, int COLS>
__device__ __forceinline__ void store_row(uint16_t *row, int length, const accumulator<COLS> &x,
                                          int half, float factor) {
  const int own = lane() % 4 * 8;
  row += own;
  length = min(length, COLS) - own;
#pragma unroll
  for (int col = 0; col < COLS; col += 32) {
    uint32_t w[4] = {};
#pragma unroll
    for (int i = 0; i < 4 && col + 8 * i < COLS; i++) {
      const float *pair = x.at + col / 2 + 4 * i + 2 * half;
      w[i] = pack_pair(DTYPE, pair[0] * factor, pair[1] * factor);
    }
    trade(w[0], w[1], 1);
    trade(w[2], w[3], 1);
    trade(w[0], w[2], 2);
    trade(w[1], w[3], 2);
    store_if(col < length, row + col, {w[0], w[1], w[2], w[3]});
  }
}
