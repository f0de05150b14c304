// wgmma: a warpgroup's asynchronous matrix multiplication, acc[64, N] += A[64, 16] B[16, N], and
// the descriptors of its operands in shared memory. B is in shared memory; A is there (ss) or in
// registers (rs).
//
// Operands are made of panels: 64 lines of 64 16-bit elements, with the 128-byte swizzle, as TMA
// writes them. A line runs along K in a K-major operand, and across it in a transposed (MN-major)
// one.
#pragma once

#include "cuda/sm90/accumulator.cuh"

// ---- Operands in shared memory ----

constexpr int PANEL = 64, LINE_BYTES = 128, PANEL_BYTES = PANEL * LINE_BYTES;

// Where the 16-byte chunk `chunk` of line `line` lies in consecutive panels.
__device__ inline int swizzled(unsigned line, unsigned chunk) {
  return line * LINE_BYTES + (chunk ^ (line % 8)) * 16;
}

// How PANEL elements of an operand's K lie in shared memory: as boxes of `across` by `along`
// elements, each swizzled by the length of its lines. With both at PANEL, the boxes are panels.
struct operand_layout {
  static constexpr int SLICES = PANEL / 16;  // one wgmma takes 16 elements of K

  bool transposed;
  int across, along;
  int extent;  // of the whole operand across K

  __host__ __device__ constexpr int line_length() const { return transposed ? across : along; }

  // In bytes, to the box or slice that starts at `i` across and `k` along K.
  __host__ __device__ constexpr int offset(int i, int k) const {
    return 2 * (transposed ? i * PANEL + k * across
                           : k / along * along * extent + i * along + k % along);
  }

  // The descriptor's fields but the start, in units of 16 bytes: from box to box across K (the
  // leading byte offset), and from 8 lines to the next 8 (the stride byte offset); then the
  // swizzle.
  __host__ __device__ constexpr uint64_t fields() const {
    uint64_t swizzle = line_length() == 64 ? 1 : line_length() == 32 ? 2 : 3;
    return uint64_t(PANEL * across / 8) << 16 | uint64_t(line_length()) << 32 | swizzle << 62;
  }
};

// The descriptors of an operand's slices, but for its address.
struct slice_descriptors {
  uint32_t low[operand_layout::SLICES] = {}, high = 0;

  slice_descriptors() = default;
  __host__ __device__ constexpr explicit slice_descriptors(operand_layout format)
      : high(uint32_t(format.fields() >> 32)) {
    for (int i = 0; i < format.SLICES; i++)
      low[i] = uint32_t(format.fields()) + format.offset(0, 16 * i) / 16;
  }

  __device__ uint64_t at(uint32_t address, int slice) const {
    return uint64_t(high) << 32 | ((address & 0x3FFFF) / 16 + low[slice]);
  }
};

// ROWS rows in shared memory, as one swizzled box of ROWS lines for every PANEL columns. In a
// cluster it must be K-major: an address's high bits then spill into a field that is not used.
template <int ROWS>
struct smem_tile {
  static constexpr int BOX_BYTES = ROWS * LINE_BYTES;
  uint32_t start;  // the low word of a descriptor

  __device__ explicit smem_tile(const void *first)
      : start(shared_address(first) / 16 + (BOX_BYTES / 16 << 16)) {}

  // The tile that lies `bytes` further on.
  __device__ smem_tile operator+(uint32_t bytes) const {
    smem_tile other = *this;
    other.start += bytes / 16;
    return other;
  }

  __device__ uint64_t descriptor(int row, int col) const {
    constexpr uint64_t HIGH = operand_layout{false, PANEL, PANEL}.fields() >> 32 << 32;
    return HIGH | (start + (col / PANEL * BOX_BYTES + row * LINE_BYTES + col % PANEL * 2) / 16);
  }
};

// ---- The instructions ----

// An asm statement names each register by its number, and N columns take N / 2 of them. AFTER_n
// applies f to the eight numbers that follow those of n columns. UP_TO_n covers those of n columns:
// the first eight with f, and each further eight with g.
// clang-format off
#define AFTER_0(f) f(0, 1, 2, 3, 4, 5, 6, 7)
#define AFTER_16(f) f(8, 9, 10, 11, 12, 13, 14, 15)
#define AFTER_32(f) f(16, 17, 18, 19, 20, 21, 22, 23)
#define AFTER_48(f) f(24, 25, 26, 27, 28, 29, 30, 31)
#define AFTER_64(f) f(32, 33, 34, 35, 36, 37, 38, 39)
#define AFTER_80(f) f(40, 41, 42, 43, 44, 45, 46, 47)
#define AFTER_96(f) f(48, 49, 50, 51, 52, 53, 54, 55)
#define AFTER_112(f) f(56, 57, 58, 59, 60, 61, 62, 63)
#define AFTER_128(f) f(64, 65, 66, 67, 68, 69, 70, 71)
#define AFTER_144(f) f(72, 73, 74, 75, 76, 77, 78, 79)
#define AFTER_160(f) f(80, 81, 82, 83, 84, 85, 86, 87)
#define AFTER_176(f) f(88, 89, 90, 91, 92, 93, 94, 95)
#define AFTER_192(f) f(96, 97, 98, 99, 100, 101, 102, 103)
#define AFTER_208(f) f(104, 105, 106, 107, 108, 109, 110, 111)
#define AFTER_224(f) f(112, 113, 114, 115, 116, 117, 118, 119)
#define AFTER_240(f) f(120, 121, 122, 123, 124, 125, 126, 127)
#define AFTER_256(f) f(128, 129, 130, 131, 132, 133, 134, 135)

#define UP_TO_16(f, g) AFTER_0(f)
#define UP_TO_32(f, g) UP_TO_16(f, g) AFTER_16(g)
#define UP_TO_48(f, g) UP_TO_32(f, g) AFTER_32(g)
#define UP_TO_64(f, g) UP_TO_48(f, g) AFTER_48(g)
#define UP_TO_80(f, g) UP_TO_64(f, g) AFTER_64(g)
#define UP_TO_96(f, g) UP_TO_80(f, g) AFTER_80(g)
#define UP_TO_112(f, g) UP_TO_96(f, g) AFTER_96(g)
#define UP_TO_128(f, g) UP_TO_112(f, g) AFTER_112(g)
#define UP_TO_144(f, g) UP_TO_128(f, g) AFTER_128(g)
#define UP_TO_160(f, g) UP_TO_144(f, g) AFTER_144(g)
#define UP_TO_176(f, g) UP_TO_160(f, g) AFTER_160(g)
#define UP_TO_192(f, g) UP_TO_176(f, g) AFTER_176(g)
#define UP_TO_208(f, g) UP_TO_192(f, g) AFTER_192(g)
#define UP_TO_224(f, g) UP_TO_208(f, g) AFTER_208(g)
#define UP_TO_240(f, g) UP_TO_224(f, g) AFTER_224(g)
#define UP_TO_256(f, g) UP_TO_240(f, g) AFTER_240(g)

// A few odd multiples of 8, which take four more numbers.
#define AFTER_24(f) f(12, 13, 14, 15, 16, 17, 18, 19)
#define AFTER_40(f) f(20, 21, 22, 23, 24, 25, 26, 27)
#define AFTER_56(f) f(28, 29, 30, 31, 32, 33, 34, 35)
#define AFTER_72(f) f(36, 37, 38, 39, 40, 41, 42, 43)
#define UP_TO_24(f, g) UP_TO_16(f, g) AFTER_16(g##_4)
#define UP_TO_40(f, g) UP_TO_32(f, g) AFTER_32(g##_4)
#define UP_TO_56(f, g) UP_TO_48(f, g) AFTER_48(g##_4)
#define UP_TO_72(f, g) UP_TO_64(f, g) AFTER_64(g##_4)
#define MORE_NAMES_4(a, b, c, d, ...) ", %" #a ", %" #b ", %" #c ", %" #d
#define MORE_UPDATED_4(i, ...) , "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])

#define NAMES(a, b, c, d, e, f, g, h) \
  "%" #a ", %" #b ", %" #c ", %" #d ", %" #e ", %" #f ", %" #g ", %" #h
#define MORE_NAMES(...) ", " NAMES(__VA_ARGS__)

#define BIND(as, i) as(d[i]), as(d[i + 1]), as(d[i + 2]), as(d[i + 3]), \
                    as(d[i + 4]), as(d[i + 5]), as(d[i + 6]), as(d[i + 7])
#define UPDATED(i, ...) BIND("+f", i)
#define WRITTEN(i, ...) BIND("=f", i)
#define MORE_UPDATED(i, ...) , UPDATED(i, )
#define MORE_WRITTEN(i, ...) , WRITTEN(i, )

// The first input says whether to add. The others, as each variant spells them:
#define SET_P(adds, ...) "setp.ne.b32 p, %" #adds ", 0;\n"
#define SS(adds, a, b, ta, tb, ...) "%" #a ", %" #b ", p, 1, 1, %" #ta ", %" #tb
#define RS(adds, a0, a1, a2, a3, b, tb, ...) \
  "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b ", p, 1, 1, %" #tb

#define WGMMA_AS(n, type, variant, use, ...)                                   \
  asm volatile("{\n.reg .pred p;\n" AFTER_##n(SET_P)                           \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
               " {" UP_TO_##n(NAMES, MORE_NAMES) "}, " AFTER_##n(variant) ";\n}" \
               : UP_TO_##n(use, MORE_##use) : __VA_ARGS__)

#define WGMMA_IF(n, ...)                                                     \
  if constexpr (N == n && DTYPE == GK_F16) WGMMA_AS(n, "f16", __VA_ARGS__);  \
  if constexpr (N == n && DTYPE == GK_BF16) WGMMA_AS(n, "bf16", __VA_ARGS__)

#define WGMMA(...)                                                                        \
  static_assert(DTYPE == GK_F16 || DTYPE == GK_BF16, "no wgmma for this dtype");          \
  static_assert(N % 16 == 0 && N >= 16 && N <= 256, "no wgmma of this width");            \
  WGMMA_IF(16, __VA_ARGS__);  WGMMA_IF(32, __VA_ARGS__);  WGMMA_IF(48, __VA_ARGS__);      \
  WGMMA_IF(64, __VA_ARGS__);  WGMMA_IF(80, __VA_ARGS__);  WGMMA_IF(96, __VA_ARGS__);      \
  WGMMA_IF(112, __VA_ARGS__); WGMMA_IF(128, __VA_ARGS__); WGMMA_IF(144, __VA_ARGS__);     \
  WGMMA_IF(160, __VA_ARGS__); WGMMA_IF(176, __VA_ARGS__); WGMMA_IF(192, __VA_ARGS__);     \
  WGMMA_IF(208, __VA_ARGS__); WGMMA_IF(224, __VA_ARGS__); WGMMA_IF(240, __VA_ARGS__);     \
  WGMMA_IF(256, __VA_ARGS__)
// clang-format on

// Issues acc = (acc if `adds`) + A B for the N columns of acc from FIRST_COL on. With FRESH, `adds`
// is false, and the compiler is told so: it then need not keep the registers' old values.
template <gk_dtype DTYPE, int N, bool A_TRANSPOSED, bool B_TRANSPOSED, int FIRST_COL = 0,
          bool FRESH = false, int COLS>
__device__ __forceinline__ void wgmma_ss(accumulator<COLS> &acc, uint64_t a, uint64_t b,
                                         bool adds) {
  static_assert(FIRST_COL + N <= COLS);
  float *d = acc.at + FIRST_COL / 2;
#define INPUTS "r"(int(adds)), "l"(a), "l"(b), "n"(int(A_TRANSPOSED)), "n"(int(B_TRANSPOSED))
  if constexpr (FRESH) {
    WGMMA(SS, WRITTEN, INPUTS);
  } else {
    WGMMA(SS, UPDATED, INPUTS);
  }
#undef INPUTS
}

// The same with A in four registers, for all of acc. Unless FRESH, N may also be 24, 40, 56 or 72.
template <gk_dtype DTYPE, bool B_TRANSPOSED, bool FRESH = false, int N>
__device__ __forceinline__ void wgmma_rs(accumulator<N> &acc, const uint32_t *a, uint64_t b,
                                         bool adds) {
  float *d = acc.at;
#define INPUTS \
  "r"(int(adds)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(B_TRANSPOSED))
  if constexpr (FRESH) {
    WGMMA(RS, WRITTEN, INPUTS);
  } else if constexpr (N % 16 == 0 || N < 24 || N > 72) {
    WGMMA(RS, UPDATED, INPUTS);
  } else {
    WGMMA_IF(24, RS, UPDATED, INPUTS);
    WGMMA_IF(40, RS, UPDATED, INPUTS);
    WGMMA_IF(56, RS, UPDATED, INPUTS);
    WGMMA_IF(72, RS, UPDATED, INPUTS);
  }
#undef INPUTS
}

// wgmma_ss for operands of e4m3, which are K-major. It takes the same 32 bytes of a line, so 32
// elements of K.
__device__ __forceinline__ void wgmma_e4m3(accumulator<128> &acc, uint64_t a, uint64_t b,
                                           bool adds) {
  float *d = acc.at;
  // clang-format off
  asm volatile("{\n.reg .pred p;\n" AFTER_128(SET_P)
               "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3"
               " {" UP_TO_128(NAMES, MORE_NAMES) "}, %65, %66, p, 1, 1;\n}"
               : UP_TO_128(UPDATED, MORE_UPDATED) : "r"(int(adds)), "l"(a), "l"(b));
  // clang-format on
}

// These two bracket the wgmmas of one group.
__device__ inline void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most PENDING groups are unfinished. The accumulators given are those that this
// completes, and no use of them can move above it.
template <int PENDING, int... COLS>
__device__ __forceinline__ void wgmma_wait(accumulator<COLS> &...completed) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  (completed.fence(), ...);
}

// ---- Whole tiles ----

// Issues acc = a b^T, for rows of K elements.
template <gk_dtype DTYPE, int K, int N>
__device__ __forceinline__ void wgmma_abt(accumulator<N> &acc, smem_tile<64> a, smem_tile<N> b) {
  wgmma_ss<DTYPE, N, false, false, 0, true>(acc, a.descriptor(0, 0), b.descriptor(0, 0), false);
#pragma unroll
  for (int k = 16; k < K; k += 16) {
    wgmma_ss<DTYPE, N, false, false>(acc, a.descriptor(0, k), b.descriptor(0, k), true);
  }
}

// Issues and commits acc = a b^T, for rows of 128 elements of e4m3.
__device__ __forceinline__ void wgmma_abt_e4m3(accumulator<128> &acc, smem_tile<64> a,
                                               smem_tile<64> b) {
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < PANEL; k += 16)
    wgmma_e4m3(acc, a.descriptor(0, k), b.descriptor(0, k), k > 0);
  wgmma_commit();
}

// Issues acc = (acc if `adds`) + a b.
template <gk_dtype DTYPE, int N, int K>
__device__ __forceinline__ void wgmma_ab(accumulator<N> &acc, const register_operand<K, DTYPE> &a,
                                         smem_tile<K> b, bool adds) {
#pragma unroll
  for (int k = 0; k < K; k += 16) {
    wgmma_rs<DTYPE, true>(acc, a.at + k / 4, b.descriptor(k, 0), adds || k > 0);
  }
}
