// PTX that every GPU from sm_80 on has, named after the instructions: ex2, tanh, cp.async,
// prefetch, ldmatrix and mma.sync. Shared memory is addressed by its 32-bit offset.
#pragma once

#include "cuda/cuda.cuh"

__device__ inline unsigned lane() {
  return threadIdx.x % WARP;
}

__device__ inline uint32_t shared_address(const void *pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// The value of lane 0. The compiler then knows that the whole warp has it, and that a branch on it
// keeps the warp together.
__device__ inline int uniform(int value) {
  return __shfl_sync(ALL_LANES, value, 0);
}

template <typename T>
__device__ T &at_shared(uint32_t address) {
  return *static_cast<T *>(__cvta_shared_to_generic(address));
}

// To about two units in the last place. Results below the normal range are 0.
__device__ inline float ex2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// To a relative error of 2^-11 at worst.
__device__ inline float tanh_approx(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The offset of a byte in a row of shared memory, whose 16-byte chunks are permuted so that
// ldmatrix has no bank conflicts. Padding would do that too, but cp.async then asks L2 for half as
// many sectors again. Rows start on 128 bytes, so this also applies to an address.
__device__ inline uint32_t swizzled_byte(uint32_t byte, uint32_t row) {
  return byte ^ row % 8 * 16;
}

// The swizzled address `bytes` further along a row. Unswizzled, the two offsets share no bit.
__device__ inline uint32_t along_swizzled(uint32_t address, uint32_t bytes) {
  return (address ^ bytes % 128) + bytes / 128 * 128;
}

// Starts a copy of 16 bytes.
__device__ inline void cp_async(uint32_t to, const void *from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// The same if `present`; otherwise nothing is read, and zeros are written.
__device__ inline void cp_async_zfill(uint32_t to, const void *from, bool present) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.eq.b32 p, %2, 0;\ncp.async.cg.shared.global [%0], [%1], 16, p;\n}" ::
          "r"(to),
      "l"(from), "r"(int(present))
      : "memory");
}

// The same for data that is read once, and should be the first to leave L2.
__device__ inline void cp_async_once(uint32_t to, const void *from, bool present) {
  asm volatile(
      "{\n.reg .pred p;\n.reg .b64 policy;\nsetp.eq.b32 p, %2, 0;\n"
      "createpolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, policy;\n}" ::"r"(to),
      "l"(from), "r"(int(present))
      : "memory");
}

// cp_async_zfill for 4 or 8 bytes.
template <int BYTES>
__device__ void cp_async_small(uint32_t to, const void *from, bool present) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.eq.b32 p, %2, 0;\ncp.async.ca.shared.global [%0], [%1], %3, p;\n}" ::
          "r"(to),
      "l"(from), "r"(int(present)), "n"(BYTES)
      : "memory");
}

__device__ inline void cp_async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most PENDING of this thread's committed groups of copies are unfinished.
template <int PENDING>
__device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

__device__ inline void prefetch_l2(const void *pointer) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer));
}

// The block brings an array into L2, which may be a kernel's parameter. Each thread takes a line.
template <typename T>
__device__ void prefetch_array(const T *array, int count) {
  const size_t offset = threadIdx.x * size_t(128);
  if (offset >= count * sizeof(T)) return;
  asm volatile("prefetch.L2 [%0];" ::"l"(reinterpret_cast<const char *>(array) + offset));
}

// Loads four 8x8 matrices of 16-bit elements. Lane 8 i + r gives the address of row r of matrix i.
template <bool TRANSPOSE>
__device__ void ldmatrix_x4(uint32_t (&to)[4], uint32_t row_address) {
  if (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row_address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row_address)
                 : "memory");
  }
}

#define MMA_16x8x16(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))

// A warp's acc[16, 8] += a[16, 16] b[16, 8].
template <gk_dtype DTYPE>
__device__ void mma_m16n8k16(float (&acc)[4], const uint32_t (&a)[4], uint32_t b_low,
                             uint32_t b_high) {
  if constexpr (DTYPE == GK_F16) {
    MMA_16x8x16("f16");
  } else {
    static_assert(DTYPE == GK_BF16, "no mma.sync for this dtype");
    MMA_16x8x16("bf16");
  }
}

#undef MMA_16x8x16

// To the nearest, with ties away from zero.
__device__ inline uint32_t round_to_tf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// A warp's acc[16, 8] += a[16, 8] b[8, 8].
__device__ inline void mma_m16n8k8_tf32(float (&acc)[4], const uint32_t (&a)[4], uint32_t b_low,
                                        uint32_t b_high) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

// A warp's acc[16, 8] += the number of bits that each row of a[16, 256] shares with each column of
// b[256, 8].
__device__ inline void mma_m16n8k256_and(uint32_t (&acc)[4], const uint32_t (&a)[4], uint2 b) {
  asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y));
}
