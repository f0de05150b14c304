// For kernels that are written in AVX2's intrinsics, with FMA and F16C, and chosen at run time.
#ifndef GK_KERNELS_CPU_AVX2_H
#define GK_KERNELS_CPU_AVX2_H

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define AVX2_INLINE AVX2 __attribute__((always_inline)) static inline
#define UNROLLED _Pragma("GCC unroll 8")

// Not every compiler can test for F16C, but every CPU with AVX2 has it.
#define HAS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#else
#define HAS_AVX2 false
#endif

#endif
