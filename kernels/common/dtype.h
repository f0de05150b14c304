// The table of dtypes. Sizes, names, the core's sets of accepted types, conversions and the
// kernels' dispatch all come from it.
//
// A new dtype is one more value at the end of gk_dtype, and one more row here. The build then fails
// at each place that needs code for it. A row outside FLOAT_DTYPES and INTEGER_DTYPES is for
// storage and casts, as f64's is: the core lets it reach no arithmetic kernel.
#ifndef GK_KERNELS_COMMON_DTYPE_H
#define GK_KERNELS_COMMON_DTYPE_H

#include <assert.h>

#include "common/queue.h"

// A row has the dtype, its name, the C type of its bits, and the range of integers that it holds
// exactly. Kernels rely on every float type being f32 or one of 16 bits.
// clang-format off
#define HALF_DTYPES(X)                                 \
  X(GK_F16,  f16,  uint16_t, -(1 << 11),   1 << 11)    \
  X(GK_BF16, bf16, uint16_t, -(1 << 8),    1 << 8)

#define FLOAT_DTYPES(X)                                \
  X(GK_F32,  f32,  float,    -(1 << 24),   1 << 24)    \
  HALF_DTYPES(X)

#define REAL_DTYPES(X)                                 \
  FLOAT_DTYPES(X)                                      \
  X(GK_F64,  f64,  double,   -(1LL << 53), 1LL << 53)

#define INTEGER_DTYPES(X)                              \
  X(GK_I32,  i32,  int32_t,  INT32_MIN,    INT32_MAX)  \
  X(GK_I64,  i64,  int64_t,  INT64_MIN,    INT64_MAX)  \
  X(GK_U8,   u8,   uint8_t,  0,            UINT8_MAX)  \
  X(GK_BOOL, bool, uint8_t,  0,            1)
// clang-format on

#define ALL_DTYPES(X) REAL_DTYPES(X) INTEGER_DTYPES(X)

// The formats of quantized.h have no elements that stand alone, so they are in none of the above.
#define QUANTIZED_DTYPES(X) X(GK_FP8, fp8, ) X(GK_FP8_ROWS, fp8_rows, ) X(GK_MXFP4, mxfp4, )
#define NO_QUANTIZED_CASE QUANTIZED_DTYPES(DTYPE_CASE) __builtin_unreachable();

// Sets of dtypes, as bits.
#define TYPE(dtype) (1U << (dtype))
#define OR_TYPE(dtype, ...) | TYPE(dtype)
#define FLOAT_TYPES (0 FLOAT_DTYPES(OR_TYPE))
#define INTEGER_TYPES (0 INTEGER_DTYPES(OR_TYPE))
#define ALL_TYPES (0 ALL_DTYPES(OR_TYPE))
#define QUANTIZED_TYPES (0 QUANTIZED_DTYPES(OR_TYPE))
#define INDEX_TYPES (TYPE(GK_I32) | TYPE(GK_I64))

// FLOAT_DTYPES(DTYPE_CASE), for one, gives the labels of those rows in a switch.
#define DTYPE_CASE(dtype, ...) case dtype:

#define ROW(dtype, ...) +1
enum { DTYPE_COUNT = ALL_DTYPES(ROW) };
#undef ROW

#define ROW(dtype, name, Bits, ...) static_assert(sizeof(Bits) == 2, #name " must have 16 bits");
HALF_DTYPES(ROW)
#undef ROW

#define ROW(listed, ...) || dtype == listed
HOST_DEVICE bool dtype_is_half(gk_dtype dtype) {
  return false HALF_DTYPES(ROW);
}

HOST_DEVICE bool dtype_is_float(gk_dtype dtype) {
  return false FLOAT_DTYPES(ROW);
}

HOST_DEVICE bool dtype_is_real(gk_dtype dtype) {
  return false REAL_DTYPES(ROW);
}

HOST_DEVICE bool dtype_is_quantized(gk_dtype dtype) {
  return false QUANTIZED_DTYPES(ROW);
}
#undef ROW

// Kernels ask for every vector that they load, so the sizes are four bits each of one constant.
HOST_DEVICE int dtype_size(gk_dtype dtype) {
#define ROW(listed, name, Bits, ...) | (uint64_t)sizeof(Bits) << 4 * (listed)
  return (int)((0 ALL_DTYPES(ROW)) >> 4 * dtype & 15);
#undef ROW
}

// These switches have no default, so a dtype without a row does not compile.

HOST_DEVICE int64_t dtype_lowest_integer(gk_dtype dtype) {
#define ROW(listed, name, Bits, lowest, highest) \
  case listed: return lowest;
  switch (dtype) { ALL_DTYPES(ROW) NO_QUANTIZED_CASE }  // NOLINT(bugprone-branch-clone)
#undef ROW
  return 0;
}

HOST_DEVICE int64_t dtype_highest_integer(gk_dtype dtype) {
#define ROW(listed, name, Bits, lowest, highest) \
  case listed: return highest;
  switch (dtype) { ALL_DTYPES(ROW) NO_QUANTIZED_CASE }
#undef ROW
  return 0;
}

#ifdef __CUDACC__

// with_half, with_float and with_integer turn a dtype of their class into a compile-time constant:
//
//   with_float(dtype, [&](auto type) { return launch(q, kernel<type.value>, ...); });
//
// The function is compiled for every row of the class, on the host or on the device.
template <gk_dtype DTYPE>
struct dtype_constant {
  static constexpr gk_dtype value = DTYPE;
};

#pragma nv_exec_check_disable
template <typename Use, gk_dtype FIRST, gk_dtype... REST>
__host__ __device__ __forceinline__ auto with_one_of(gk_dtype dtype, Use &use) {
  if constexpr (sizeof...(REST) == 0) {
    return use(dtype_constant<FIRST>());
  } else {
    return dtype == FIRST ? use(dtype_constant<FIRST>()) : with_one_of<Use, REST...>(dtype, use);
  }
}

#define ROW(listed, ...) , listed
template <typename Use>
__host__ __device__ __forceinline__ auto with_half(gk_dtype dtype, Use &&use) {
  return with_one_of<Use HALF_DTYPES(ROW)>(dtype, use);
}

template <typename Use>
__host__ __device__ __forceinline__ auto with_float(gk_dtype dtype, Use &&use) {
  return with_one_of<Use FLOAT_DTYPES(ROW)>(dtype, use);
}

template <typename Use>
__host__ __device__ __forceinline__ auto with_integer(gk_dtype dtype, Use &&use) {
  return with_one_of<Use INTEGER_DTYPES(ROW)>(dtype, use);
}
#undef ROW

// The same dtype, but the compiler then knows that it has 16 bits, and drops the code for f32.
__device__ inline gk_dtype known_half(gk_dtype dtype) {
  return with_half(dtype, [](auto type) { return type.value; });
}

#endif

#endif
