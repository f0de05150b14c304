// The portable GEMM mainloop: a multistage cp.async pipeline that feeds mma.sync, for every GPU
// from sm_80 on, every size and every alignment. Grouped and block-sparse GEMM share it.
//
// A block of 2 by 4 warps computes a tile of 128 by 128, each warp 64 by 32 of it. Operands pass
// through three stages of shared memory in the orientation that they are stored in, and ldmatrix
// transposes those that are MN-major. f32 takes FMAs instead, unless it may be rounded to TF32. The
// result goes through shared memory, so that the epilogue can store 16 bytes of a row at a time.
#pragma once

#include <type_traits>

#include "cuda/ptx.cuh"
#include "ops/gemm/schedule.h"

namespace {

constexpr int TILE = 128, THREADS = 256, STAGES = 3;
constexpr int WARP_ROWS = 64, WARP_COLS = 32;
constexpr int ACC_PITCH = TILE + 8;
constexpr size_t SHARED_BYTES = TILE * ACC_PITCH * sizeof(float);

// The element of a stage that holds f32 for the tensor cores.
struct tf32 {
  float value;
};

// [i][j] is the 16x8 fragment at row 16 i and column 8 j of the warp's part. Lane l has, in
// [2 h + e], its row 8 h + l / 4 and column 2 (l % 4) + e. With FMAs, a lane has other places.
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

// A dense operand, in which each element of K lies `stride` after the one before; or 0 if not.
template <typename Locate>
struct strided_source {
  Locate locate;
  int64_t stride;
};

template <typename Source>
constexpr bool is_strided = false;
template <typename Locate>
constexpr bool is_strided<strided_source<Locate>> = true;

// Where a thread's chunks of an operand lie in the first step; NULL outside the matrix.
struct alignas(16) cursor {
  const char *from[2];
};

// One step of one operand in shared memory. Lines are padded against bank conflicts. With TURNS, a
// K-major operand is stored MN-major, an element at a time, and a chunk is every fourth of a line.
template <typename Element, bool SOURCE_TRANSPOSED, bool TURNS = false>
struct operand_stage {
  static constexpr bool TRANSPOSED = SOURCE_TRANSPOSED || TURNS;
  static constexpr int CHUNK = 16 / sizeof(Element), TILE_K = 4 * CHUNK;
  static constexpr int LINES = TRANSPOSED ? TILE_K : TILE, LENGTH = TRANSPOSED ? TILE : TILE_K;
  static_assert(LINES * LENGTH == 2 * THREADS * CHUNK, "a thread has two chunks");

  alignas(16) Element line[LINES][LENGTH + (TRANSPOSED ? 8 : CHUNK)];

  // Position `i` across K and `k` along it.
  __device__ const Element &at(int i, int k) const { return TRANSPOSED ? line[k][i] : line[i][k]; }

  struct place {
    int i, k;
  };

  // Where this thread's first or second chunk starts.
  static __device__ place own_chunk(int which) {
    constexpr int LINE_CHUNKS = (SOURCE_TRANSPOSED ? TILE : TILE_K) / CHUNK;
    const int source_line = (which * THREADS + threadIdx.x) / LINE_CHUNKS;
    const int start = threadIdx.x % LINE_CHUNKS * (TURNS ? 1 : CHUNK);
    return SOURCE_TRANSPOSED ? place{start, source_line} : place{source_line, start};
  }

  // Starts to copy the first `count` elements from `from` on that belong to a chunk. Unless it
  // TURNS, the chunk is aligned, and whole or absent.
  __device__ void copy_async(place to, const Element *from, int count) {
    if constexpr (TURNS) {
#pragma unroll
      for (int k = 0; k < TILE_K; k += 4)
        cp_async_small<4>(shared_address(&at(to.i, to.k + k)), from + k, k < count);
    } else {
      cp_async_zfill(shared_address(&at(to.i, to.k)), from, count > 0);
    }
  }

  // `locate(i, k, count)` gives the address of an element, and sets how many there are from it on.
  // The others become zeros.
  template <typename Locate>
  __device__ void load_chunk(place to, const Locate &locate, int first_k) {
    int count;
    const Element *from = locate(to.i, first_k + to.k, count);
    if (TURNS || (count >= CHUNK && is_aligned(from, 16))) {
      copy_async(to, from, count);
    } else {
      alignas(16) Element some[CHUNK];
#pragma unroll
      for (int e = 0; e < CHUNK; e++) some[e] = e < count ? from[e] : Element{};
      at_shared<uint4>(shared_address(&at(to.i, to.k))) = *reinterpret_cast<const uint4 *>(some);
    }
  }

  template <typename Locate>
  __device__ void load_chunk(place to, const strided_source<Locate> &source, int first_k) {
    load_chunk(to, source.locate, first_k);
  }

  template <typename Locate, typename Convert>
  __device__ void load_chunk(place to, const converted_source<Locate, Convert> &source,
                             int first_k) {
    if (!source.converts) return load_chunk(to, source.locate, first_k);
    const int k = TURNS ? to.k * CHUNK : to.k;
    const uint4 chunk = source.convert(to.i, first_k + k);
    if constexpr (TURNS) {
      const uint32_t words[CHUNK] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
      for (int e = 0; e < CHUNK; e++) line[k + e][to.i] = bits_float(words[e]);
    } else {
      at_shared<uint4>(shared_address(&at(to.i, k))) = chunk;
    }
  }

  // Finding a chunk takes far longer than copying it. So where every thread's chunks can be copied
  // as they are, a cursor follows them through the steps that lie wholly inside K. This returns how
  // many those are. The whole block calls it.
  template <typename Locate>
  static __device__ int open_cursor(cursor &own, const strided_source<Locate> &source, int length) {
    bool can_follow = source.stride != 0;
#pragma unroll
    for (int which = 0; which < 2; which++) {
      int count;
      const Element *from = source.locate(own_chunk(which).i, own_chunk(which).k, count);
      own.from[which] = count > 0 ? reinterpret_cast<const char *>(from) : nullptr;
      can_follow &= TURNS || count <= 0 || (count >= CHUNK && is_aligned(from, 16));
    }
    return __syncthreads_and(can_follow) ? length / TILE_K : 0;
  }

  template <typename Source>
  static __device__ int open_cursor(cursor &, const Source &, int) {
    return 0;
  }

  // `source` is what one of the load_chunk functions takes.
  template <typename Source>
  __device__ void load(int step, const Source &source, const cursor &own, int followed_steps) {
    if constexpr (is_strided<Source>) {
      if (step < followed_steps) {
        const int64_t ahead = step * TILE_K * (SOURCE_TRANSPOSED ? source.stride : 1);
        const cursor first = own;
#pragma unroll
        for (int which = 0; which < 2; which++) {
          const Element *from = reinterpret_cast<const Element *>(first.from[which]);
          copy_async(own_chunk(which), from + ahead, from ? TILE_K : 0);
        }
        return;
      }
    }
#pragma unroll(is_strided <Source> || sizeof(Element) == 4 ? 1 \
                                                           : 2)  // f32 has no registers to spare
    for (int which = 0; which < 2; which++) load_chunk(own_chunk(which), source, step * TILE_K);
  }

  // The fragment of 16 by two chunks at (i, k), as four matrices of 8 by a chunk; ALONG_K says
  // which way the second one lies. ldmatrix cannot transpose 32-bit elements.
  template <bool ALONG_K>
  __device__ void load_fragments(uint32_t (&to)[4], int i, int k) const {
    const auto across = [&](int matrix) { return i + (ALONG_K ? matrix / 2 : matrix % 2) * 8; };
    const auto along = [&](int matrix) { return k + (ALONG_K ? matrix % 2 : matrix / 2) * CHUNK; };
    if constexpr (TRANSPOSED && sizeof(Element) == 4) {
#pragma unroll
      for (int m = 0; m < 4; m++)
        to[m] = float_bits(at(across(m) + lane() / 4, along(m) + lane() % 4).value);
    } else {
      const int m = lane() / 8, row = lane() % 8;
      ldmatrix_x4<TRANSPOSED>(to, shared_address(TRANSPOSED ? &at(across(m), along(m) + row)
                                                            : &at(across(m) + row, along(m))));
    }
    if constexpr (sizeof(Element) == 4) {
#pragma unroll
      for (uint32_t &word : to) word = round_to_tf32(word);
    }
  }
};

// FMAs need both operands MN-major, so that a load brings four of a lane's rows or columns.
template <typename Element, bool A_TRANSPOSED, bool B_TRANSPOSED>
struct stage {
  static constexpr bool USES_FMA = std::is_same_v<Element, float>;
  operand_stage<Element, A_TRANSPOSED, USES_FMA && !A_TRANSPOSED> a;
  operand_stage<Element, B_TRANSPOSED, USES_FMA && !B_TRANSPOSED> b;
  static constexpr int TILE_K = decltype(a)::TILE_K;
};

// GK_F32 stands for TF32.
template <gk_dtype DTYPE, typename Stage>
__device__ void mma_step(warp_accumulator &acc, const Stage &s) {
#pragma unroll
  for (int k = 0; k < s.TILE_K; k += 2 * s.a.CHUNK) {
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
        const uint32_t *pair = &b[j / 2][j % 2 * 2];
        if constexpr (DTYPE == GK_F32) {
          mma_m16n8k8_tf32(acc[i][j], a, pair[0], pair[1]);
        } else {
          mma_m16n8k16<DTYPE>(acc[i][j], a, pair[0], pair[1]);
        }
      }
    }
  }
}

template <bool A, bool B>
__device__ void multiply(warp_accumulator &acc, const stage<uint16_t, A, B> &s, gk_dtype dtype) {
  with_half(dtype, [&](auto type) { mma_step<type.value>(acc, s); });
}

template <bool A, bool B>
__device__ void multiply(warp_accumulator &acc, const stage<tf32, A, B> &s, gk_dtype) {
  mma_step<GK_F32>(acc, s);
}

// With FMAs, these are a lane's `i`th row and `j`th column, in runs of four. The lanes lie in Z
// order: four neighbours then read only two addresses of each operand, which halves the time of a
// load.
__device__ int fma_row(int i) {
  return (i / 4 * 8 + lane() / 8 * 2 + lane() / 2 % 2) * 4 + i % 4;
}

__device__ int fma_col(int j) {
  return (j / 4 * 4 + lane() / 4 % 2 * 2 + lane() % 2) * 4 + j % 4;
}

// A lane has 8 by 8 sums. This is the one in its `i`th row and `j`th column.
__device__ float &lane_sum(warp_accumulator &acc, int i, int j) {
  return acc[i / 2][j / 2][i % 2 * 2 + j % 2];
}

// The register file gives two operands a cycle, one from each bank, and an FMA has three. In
// serpentine order each FMA finds one of them in the reuse cache.
template <bool A, bool B>
__device__ void multiply(warp_accumulator &acc, const stage<float, A, B> &s, gk_dtype) {
#pragma unroll
  for (int k = 0; k < s.TILE_K; k++) {
    alignas(16) float a[8], b[8];
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      reinterpret_cast<float4 &>(a[i]) =
          reinterpret_cast<const float4 &>(s.a.at(warp_row() + fma_row(i), k));
      reinterpret_cast<float4 &>(b[i]) =
          reinterpret_cast<const float4 &>(s.b.at(warp_col() + fma_col(i), k));
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
#pragma unroll
      for (int n = 0; n < 8; n++) {
        const int j = i % 2 ? 7 - n : n;
        lane_sum(acc, i, j) += a[i] * b[j];
      }
    }
  }
}

// Stores a warp's sums, from its `corner` of the tile on.
template <typename Stage>
__device__ void store_sums(float *corner, warp_accumulator &acc, const Stage *) {
  corner += lane() / 4 * ACC_PITCH + lane() % 4 * 2;
#pragma unroll
  for (int i = 0; i < 8; i++) {
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
      *reinterpret_cast<float2 *>(corner + 8 * i * ACC_PITCH + 4 * j) = {lane_sum(acc, i, j),
                                                                         lane_sum(acc, i, j + 1)};
    }
  }
}

// `volatile` keeps the stores apart. Vector stores would tie each sum to a register in the same
// bank as its b.
template <bool A, bool B>
__device__ void store_sums(float *corner, warp_accumulator &acc, const stage<float, A, B> *) {
  volatile float *to = corner;
#pragma unroll
  for (int i = 0; i < 8; i++) {
#pragma unroll
    for (int j = 0; j < 8; j++) to[fma_row(i) * ACC_PITCH + fma_col(j)] = lane_sum(acc, i, j);
  }
}

// Leaves the tile's sums in shared memory. operand_stage::load describes the two sources.
template <typename Stage, typename SourceA, typename SourceB>
__device__ void compute_tile(void *memory, gk_dtype dtype, const tile &t, SourceA in_a,
                             SourceB in_b) {
  static_assert(STAGES * sizeof(Stage) + 2 * THREADS * sizeof(cursor) <= SHARED_BYTES);
  Stage *stages = static_cast<Stage *>(memory);
  cursor *cursors =
      reinterpret_cast<cursor *>(stages + STAGES) + threadIdx.x;  // to spare registers
  const int a_steps = stages->a.open_cursor(cursors[0], in_a, t.k);
  const int b_steps = stages->b.open_cursor(cursors[THREADS], in_b, t.k);
  const int steps = ceil_div32(t.k, Stage::TILE_K);
  const bool has_work = warp_row() < t.rows && warp_col() < round_up(t.cols, 2 * PAIR_RUN);
  warp_accumulator acc = {};
#pragma unroll 1
  for (int step = 1 - STAGES; step < steps; step++) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();  // this step has landed, and every warp has left the one before
    const int ahead = step + STAGES - 1;
    if (ahead < steps) {
      stages[ahead % STAGES].a.load(ahead, in_a, cursors[0], a_steps);
      stages[ahead % STAGES].b.load(ahead, in_b, cursors[THREADS], b_steps);
    }
    cp_async_commit();
    if (step >= 0 && has_work) multiply(acc, stages[step % STAGES], dtype);
  }
  __syncthreads();
  store_sums(static_cast<float *>(memory) + warp_row() * ACC_PITCH + warp_col(), acc, stages);
  __syncthreads();
}

// Calls `work` for each tile of this block. `find(slot)` is called by one thread, and leaves the
// tile in shared memory.
template <typename Find, typename Work>
__device__ void for_each_tile(int64_t slots, Find find, Work work) {
  // It is shared to spare registers, and volatile so that no other thread reads it in advance.
  __shared__ volatile int64_t slot;
  if (threadIdx.x == 0) slot = blockIdx.x;
  for (;;) {
    __syncthreads();
    bool found = false;
    if (threadIdx.x == 0) {
      int64_t next = slot;
      for (; !found && next < slots; next += gridDim.x) found = find(int32_t(next));
      slot = next;
    }
    if (!__syncthreads_or(found)) return;
    work();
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
