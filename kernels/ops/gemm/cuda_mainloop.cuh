// The portable GEMM mainloop: a multistage cp.async pipeline that feeds mma.sync, for every GPU
// from sm_80 on, every size and every alignment. Grouped and block-sparse GEMM share it.
//
// A block of 2 by 4 warps computes a tile of 128 by 128, each warp 64 by 32 of it. Operands pass
// through three stages of shared memory in the orientation that they are stored in, and ldmatrix
// transposes those that are MN-major. f32 uses FMAs into the same accumulator layout. The result
// goes through shared memory, so that the epilogue can store 16 bytes of a row at a time.
#pragma once

#include "cuda/ptx.cuh"
#include "ops/gemm/schedule.h"

namespace {

constexpr int TILE = 128, THREADS = 256, STAGES = 3;
constexpr int WARP_ROWS = 64, WARP_COLS = 32;
constexpr int ACC_PITCH = TILE + 8;
constexpr size_t SHARED_BYTES = TILE * ACC_PITCH * sizeof(float);

// [i][j] is the 16x8 fragment at row 16 i and column 8 j of the warp's part. Lane l has, in
// [2 h + e], its row 8 h + l / 4 and column 2 (l % 4) + e.
using warp_accumulator = float[WARP_ROWS / 16][WARP_COLS / 8][4];

__device__ int warp_row() {
  return threadIdx.x / WARP / (TILE / WARP_COLS) * WARP_ROWS;
}

__device__ int warp_col() {
  return threadIdx.x / WARP % (TILE / WARP_COLS) * WARP_COLS;
}

// An operand that may be stored in another format. `convert(i, k)` then gives a chunk of it.
template <typename Locate, typename Convert>
struct converted_source {
  bool converts;
  Locate locate;
  Convert convert;
};

// One step of one operand in shared memory. A line has a chunk to spare, against bank conflicts.
template <typename Element, bool TRANSPOSED>
struct operand_stage {
  static constexpr int CHUNK = 16 / sizeof(Element), TILE_K = 4 * CHUNK;
  static constexpr int LINES = TRANSPOSED ? TILE_K : TILE, LENGTH = TRANSPOSED ? TILE : TILE_K;

  alignas(16) Element line[LINES][LENGTH + CHUNK];

  // Position `i` across K and `k` along it.
  __device__ const Element &at(int i, int k) const { return TRANSPOSED ? line[k][i] : line[i][k]; }

  // `source` is what one of the load_chunk functions takes.
  template <typename Source>
  __device__ void load(int step, const Source &source) {
#pragma unroll
    for (int chunk = 0; chunk < LINES * LENGTH / CHUNK; chunk += THREADS) {
      int i = (chunk + threadIdx.x) / (LENGTH / CHUNK), j = threadIdx.x % (LENGTH / CHUNK) * CHUNK;
      load_chunk(&line[i][j], source, TRANSPOSED ? j : i, step * TILE_K + (TRANSPOSED ? i : j));
    }
  }

  // `locate(i, k, count)` gives the address of an element, and sets how many there are from it on.
  // The others become zeros.
  template <typename Locate>
  static __device__ void load_chunk(Element *to, const Locate &locate, int i, int k) {
    int count;
    const Element *from = locate(i, k, count);
    if (count >= CHUNK && is_aligned(from, 16)) {
      cp_async(shared_address(to), from);
      return;
    }
    alignas(16) Element some[CHUNK];
#pragma unroll
    for (int e = 0; e < CHUNK; e++) some[e] = e < count ? from[e] : Element(0);
    *reinterpret_cast<uint4 *>(to) = *reinterpret_cast<const uint4 *>(some);
  }

  template <typename Locate, typename Convert>
  static __device__ void load_chunk(Element *to, const converted_source<Locate, Convert> &source,
                                    int i, int k) {
    if (!source.converts) return load_chunk(to, source.locate, i, k);
    *reinterpret_cast<uint4 *>(to) = source.convert(i, k);
  }

  // The 16x16 fragment at (i, k), as four 8x8 matrices; ALONG_K says which way the second one lies.
  template <bool ALONG_K>
  __device__ void load_fragments(uint32_t (&to)[4], int i, int k) const {
    int matrix = lane() / 8, row = lane() % 8;
    i += (ALONG_K ? matrix / 2 : matrix % 2) * 8;
    k += (ALONG_K ? matrix % 2 : matrix / 2) * 8;
    ldmatrix_x4<TRANSPOSED>(to, shared_address(TRANSPOSED ? &at(i, k + row) : &at(i + row, k)));
  }
};

template <typename Element, bool A_TRANSPOSED, bool B_TRANSPOSED>
struct stage {
  operand_stage<Element, A_TRANSPOSED> a;
  operand_stage<Element, B_TRANSPOSED> b;
  static constexpr int TILE_K = decltype(a)::TILE_K;
};

template <gk_dtype DTYPE, typename Stage>
__device__ void mma_step(warp_accumulator &acc, const Stage &s) {
#pragma unroll
  for (int k = 0; k < s.TILE_K; k += 16) {
    uint32_t a[4], b[WARP_COLS / 16][4];
#pragma unroll
    for (int j = 0; j < WARP_COLS / 16; j++) {
      s.b.template load_fragments<true>(b[j], warp_col() + 16 * j, k);
    }
#pragma unroll
    for (int i = 0; i < WARP_ROWS / 16; i++) {
      s.a.template load_fragments<false>(a, warp_row() + 16 * i, k);
#pragma unroll
      for (int j = 0; j < WARP_COLS / 8; j++) {
        mma_m16n8k16<DTYPE>(acc[i][j], a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
      }
    }
  }
}

template <bool A, bool B>
__device__ void multiply(warp_accumulator &acc, const stage<uint16_t, A, B> &s, gk_dtype dtype) {
  with_half(dtype, [&](auto type) { mma_step<type.value>(acc, s); });
}

template <bool A, bool B>
__device__ void multiply(warp_accumulator &acc, const stage<float, A, B> &s, gk_dtype) {
#pragma unroll 2
  for (int k = 0; k < s.TILE_K; k++) {
    float b[WARP_COLS / 4];
#pragma unroll
    for (int j = 0; j < WARP_COLS / 4; j++) {
      b[j] = s.b.at(warp_col() + j / 2 * 8 + lane() % 4 * 2 + j % 2, k);
    }
#pragma unroll
    for (int i = 0; i < WARP_ROWS / 8; i++) {
      float a = s.a.at(warp_row() + 8 * i + lane() / 4, k);
#pragma unroll
      for (int j = 0; j < WARP_COLS / 4; j++) acc[i / 2][j / 2][i % 2 * 2 + j % 2] += a * b[j];
    }
  }
}

// Leaves the tile's sums in shared memory. operand_stage::load describes the two sources.
template <typename Stage, typename SourceA, typename SourceB>
__device__ void compute_tile(void *memory, gk_dtype dtype, const tile &t, SourceA in_a,
                             SourceB in_b) {
  static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES);
  Stage *stages = static_cast<Stage *>(memory);
  const int steps = ceil_div32(t.k, Stage::TILE_K);
  const bool has_work = warp_row() < t.rows && warp_col() < round_up(t.cols, 2 * PAIR_RUN);
  warp_accumulator acc = {};
#pragma unroll 1
  for (int step = 1 - STAGES; step < steps; step++) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();  // this step has landed, and every warp has left the one before
    const int ahead = step + STAGES - 1;
    if (ahead < steps) {
      stages[ahead % STAGES].a.load(ahead, in_a);
      stages[ahead % STAGES].b.load(ahead, in_b);
    }
    cp_async_commit();
    if (step >= 0 && has_work) multiply(acc, stages[step % STAGES], dtype);
  }
  __syncthreads();
  float *corner = static_cast<float *>(memory) + (warp_row() + lane() / 4) * ACC_PITCH +
                  warp_col() + lane() % 4 * 2;
#pragma unroll
  for (int i = 0; i < WARP_ROWS / 8; i++) {
#pragma unroll
    for (int j = 0; j < WARP_COLS / 8; j++) {
      const float *pair = &acc[i / 2][j][i % 2 * 2];
      *reinterpret_cast<float2 *>(corner + 8 * i * ACC_PITCH + 8 * j) = {pair[0], pair[1]};
    }
  }
  __syncthreads();
}

// Calls `work` for each tile of this block. `find(slot)` is called by one thread, and leaves the
// tile in shared memory.
template <typename Find, typename Work>
__device__ void for_each_tile(int64_t slots, Find find, Work work) {
  for (int64_t slot = blockIdx.x; slot < slots; slot += gridDim.x) {
    __syncthreads();
    if (__syncthreads_or(threadIdx.x == 0 && find(int32_t(slot)))) work();
  }
}

template <typename Params>
gk_status launch_tiles(queue *q, void (*kernel)(Params), const schedule &order,
                       const Params &params) {
  q->path = "portable";
  TRY(check_slots(q, &order));
  return launch(q, kernel, {min64(order.slots, 64 * q->sm_count), THREADS, SHARED_BYTES}, params);
}

}  // namespace
