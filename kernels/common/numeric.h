// Integer helpers, and the conversions between dtypes, the same on the host and on a GPU.
#ifndef GK_KERNELS_COMMON_NUMERIC_H
#define GK_KERNELS_COMMON_NUMERIC_H

#include <math.h>
#include <string.h>

#include "common/dtype.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#define LOG2_EF 1.44269504F  // log2(e)

HOST_DEVICE int64_t min64(int64_t a, int64_t b) {
  return a < b ? a : b;
}

HOST_DEVICE int64_t max64(int64_t a, int64_t b) {
  return a > b ? a : b;
}

HOST_DEVICE int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

HOST_DEVICE int64_t round_up(int64_t a, int64_t multiple) {
  return ceil_div(a, multiple) * multiple;
}

HOST_DEVICE void *element_at(const void *data, gk_dtype dtype, int64_t index) {
  return (char *)data + index * dtype_size(dtype);
}

HOST_DEVICE uint32_t float_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

HOST_DEVICE float bits_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// The host forms of the 16-bit conversions have no branches, so that loops over them vectorise.
// They round to nearest even and give the GPU's NaN.

HOST_DEVICE float bf16_to_float(uint16_t bits) {
  return bits_float((uint32_t)bits << 16);
}

HOST_DEVICE uint16_t float_to_bf16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  uint32_t bits = float_bits(value);
  uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return (uint16_t)((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF : rounded);
#endif
}

HOST_DEVICE float f16_to_float(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  uint32_t magnitude = bits & 0x7FFFU;
  uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7C00 ? 224U : 112U) << 23);
  uint32_t subnormal = float_bits((float)(int32_t)magnitude * 0x1p-24F);
  return bits_float((magnitude < 0x400 ? subnormal : normal) | (uint32_t)(bits & 0x8000U) << 16);
#endif
}

HOST_DEVICE uint16_t float_to_f16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  uint32_t bits = float_bits(value), magnitude = bits & 0x7FFFFFFF;
  uint32_t normal = (magnitude - (112U << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  // Floats near 0.5 are spaced as f16's subnormals are, so this sum does the rounding.
  uint32_t subnormal = float_bits(bits_float(magnitude) + 0.5F) - float_bits(0.5F);
  uint32_t result = magnitude < (113U << 23) ? subnormal : normal < 0x7C00 ? normal : 0x7C00;
  return (uint16_t)(magnitude > 0x7F800000 ? 0x7FFF : result | ((bits >> 16) & 0x8000));
#endif
}

// The same for any 16-bit dtype.
HOST_DEVICE float half_to_float(gk_dtype dtype, uint16_t bits) {
#define ROW(listed, name, ...) \
  if (dtype == listed) return name##_to_float(bits);
  HALF_DTYPES(ROW)
#undef ROW
  __builtin_unreachable();
}

HOST_DEVICE uint16_t float_to_half(gk_dtype dtype, float value) {
#define ROW(listed, name, ...) \
  if (dtype == listed) return float_to_##name(value);
  HALF_DTYPES(ROW)
#undef ROW
  __builtin_unreachable();
}

// A number that goes to 16 bits by way of f32 could land on a tie there, and then round the wrong
// way. These two round to odd instead: an inexact result has its last bit set, so it is no tie, and
// the second rounding gives what a single one would.

HOST_DEVICE float real_to_odd_float(double value) {
  float nearest = (float)value;
  if ((double)nearest == value || value != value) return nearest;
  return bits_float((float_bits(nearest) - (fabs((double)nearest) > fabs(value))) | 1);
}

HOST_DEVICE float integer_to_odd_float(int64_t value) {
  const int64_t exact = (int64_t)1 << 53, low_bits = 0x7FF;
  bool fits_f64 = (value >= -exact && value <= exact) || (value & low_bits) == 0;
  return real_to_odd_float((double)(fits_f64 ? value : (value & ~low_bits) | (low_bits + 1)));
}

// An element of an array of a float dtype.
HOST_DEVICE float load_float(const void *data, gk_dtype dtype, int64_t index) {
  if (dtype == GK_F32) return ((const float *)data)[index];
  return half_to_float(dtype, ((const uint16_t *)data)[index]);
}

HOST_DEVICE void store_float(void *data, gk_dtype dtype, int64_t index, float value) {
  if (dtype == GK_F32) {
    ((float *)data)[index] = value;
  } else {
    ((uint16_t *)data)[index] = float_to_half(dtype, value);
  }
}

// An element of an array of an integer dtype or bool.
HOST_DEVICE int64_t load_integer(const void *data, gk_dtype dtype, int64_t index) {
#define ROW(listed, name, Bits, ...) \
  if (dtype == listed) return ((const Bits *)data)[index];
  INTEGER_DTYPES(ROW)
#undef ROW
  __builtin_unreachable();
}

// store_integer, load_real and store_real take any dtype. Their switches have no default, so a new
// one that is neither a float nor an integer type does not compile until it has a case.

// A narrower integer type keeps the low bits.
HOST_DEVICE void store_integer(void *data, gk_dtype dtype, int64_t index, int64_t value) {
  // clang-format off
  switch (dtype) {
    HALF_DTYPES(DTYPE_CASE) store_float(data, dtype, index, integer_to_odd_float(value)); break;
    case GK_F32: ((float *)data)[index] = (float)value; break;
    case GK_F64: ((double *)data)[index] = (double)value; break;
    case GK_I64: ((int64_t *)data)[index] = value; break;
    case GK_I32: ((uint32_t *)data)[index] = (uint32_t)value; break;
    case GK_U8: ((uint8_t *)data)[index] = (uint8_t)value; break;
    case GK_BOOL: ((uint8_t *)data)[index] = value != 0; break;
    NO_QUANTIZED_CASE
  }
  // clang-format on
}

HOST_DEVICE double load_real(const void *data, gk_dtype dtype, int64_t index) {
  // clang-format off
  switch (dtype) {
    FLOAT_DTYPES(DTYPE_CASE) return load_float(data, dtype, index);
    case GK_F64: return ((const double *)data)[index];
    INTEGER_DTYPES(DTYPE_CASE) break;
    NO_QUANTIZED_CASE
  }
  // clang-format on
  return (double)load_integer(data, dtype, index);
}

HOST_DEVICE int64_t saturate(double value, int64_t low, int64_t high) {
  if (value != value) return 0;
  return value <= (double)low ? low : value >= (double)high ? high : (int64_t)value;
}

// An integer type truncates and saturates, and takes NaN as 0.
HOST_DEVICE void store_real(void *data, gk_dtype dtype, int64_t index, double value) {
  // clang-format off
  switch (dtype) {
    HALF_DTYPES(DTYPE_CASE) store_float(data, dtype, index, real_to_odd_float(value)); break;
    case GK_F32: ((float *)data)[index] = (float)value; break;
    case GK_F64: ((double *)data)[index] = value; break;
    case GK_I64: store_integer(data, dtype, index, saturate(value, INT64_MIN, INT64_MAX)); break;
    case GK_I32: store_integer(data, dtype, index, saturate(value, INT32_MIN, INT32_MAX)); break;
    case GK_U8: store_integer(data, dtype, index, saturate(value, 0, UINT8_MAX)); break;
    case GK_BOOL: store_integer(data, dtype, index, value != 0); break;
    NO_QUANTIZED_CASE
  }
  // clang-format on
}

HOST_DEVICE void store_scalar(void *data, gk_dtype dtype, int64_t index, gk_scalar value) {
  if (value.is_integer) {
    store_integer(data, dtype, index, value.integer);
  } else {
    store_real(data, dtype, index, value.real);
  }
}

// A number as a float dtype holds it.
HOST_DEVICE float round_scalar(gk_dtype dtype, gk_scalar value) {
  if (dtype == GK_F32) return value.is_integer ? (float)value.integer : (float)value.real;
  float odd =
      value.is_integer ? integer_to_odd_float(value.integer) : real_to_odd_float(value.real);
  return half_to_float(dtype, float_to_half(dtype, odd));
}

// One step of a copy or, with `add`, of an accumulation, between any two dtypes.
HOST_DEVICE void convert_element(void *to, gk_dtype to_dtype, int64_t to_index, const void *from,
                                 gk_dtype from_dtype, int64_t from_index, bool add) {
  if (!dtype_is_real(from_dtype)) {
    store_integer(to, to_dtype, to_index, load_integer(from, from_dtype, from_index));
    return;
  }
  double value = load_real(from, from_dtype, from_index);
  store_real(to, to_dtype, to_index, add ? value + load_real(to, to_dtype, to_index) : value);
}

#endif
