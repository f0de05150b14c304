// The codes of common/quantized.h in a GPU's registers, eight at a time.
#pragma once

#include "common/quantized.h"
#include "cuda/ptx.cuh"
#include "cuda/vector.cuh"

// The product of two pairs of a 16-bit dtype. Subnormals are kept.
template <gk_dtype DTYPE>
__device__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
  if constexpr (DTYPE == GK_F16) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  } else {  // Ampere has no mul for bf16, and adding -0 changes nothing
    static_assert(DTYPE == GK_BF16, "no packed product for this dtype");
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000U));
  }
  return product;
}

__device__ inline uint32_t largest_magnitude(const float8 &v) {
  uint32_t largest = 0;
#pragma unroll
  for (float value : v.at) largest = max(largest, magnitude_bits(value));
  return largest;
}

// ---- e4m3 ----

// Ada and Hopper convert it in hardware.
#define CONVERTS_E4M3 (__CUDA_ARCH__ >= 890)

// Two codes as a pair of f16, which is exact.
__device__ inline uint32_t e4m3_pair_to_f16(uint16_t codes) {
  uint32_t pair;
#if CONVERTS_E4M3
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
#else  // with each code's fields at the top of f16's, a value is 2^8 too small
  const uint32_t apart = __byte_perm(codes, 0, 0x1404), fields = apart >> 1 & 0x3F803F80;
  const uint32_t nan = (fields + 0x00800080) & 0x40004000;
  pair = multiply_pairs<GK_F16>(fields | nan | (apart & 0x80008000), 0x5C005C00);
#endif
  return pair;
}

__device__ inline uint16_t floats_to_e4m3(float low, float high) {
  uint16_t codes;
#if CONVERTS_E4M3
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
#else
  codes = uint16_t(float_to_e4m3(low) | float_to_e4m3(high) << 8);
#endif
  return codes;
}

#undef CONVERTS_E4M3

// The codes' own values, as f16.
__device__ inline uint4 widen_e4m3(uint2 codes) {
  uint16_t two[4];  // taken apart like this, they need no shifts
  asm("mov.b32 {%0, %1}, %2;" : "=h"(two[0]), "=h"(two[1]) : "r"(codes.x));
  asm("mov.b32 {%0, %1}, %2;" : "=h"(two[2]), "=h"(two[3]) : "r"(codes.y));
  return {e4m3_pair_to_f16(two[0]), e4m3_pair_to_f16(two[1]), e4m3_pair_to_f16(two[2]),
          e4m3_pair_to_f16(two[3])};
}

__device__ inline float8 dequantize_e4m3(uint2 codes, float scale) {
  float8 values = unpack_vector(GK_F16, widen_e4m3(codes));
#pragma unroll
  for (float &value : values.at) value *= scale;
  return values;
}

// ---- e2m1 ----

// Up to this code of a scale, one factor of bf16 is enough.
constexpr uint32_t MX_SMALL_SCALE = 128;

// A block of MXFP4 as a 16-bit dtype. A code's sign goes to the dtype's, and its other bits to
// either side of the point between exponent and mantissa. That gives its value times the least
// normal number, and two factors then apply the scale, since one could be out of range.
template <gk_dtype DTYPE>
class mx_block {
  static constexpr int LOWEST_BIT = DTYPE == GK_F16 ? 9 : 6;
  uint32_t first, second;
  bool is_small;

 public:
  // With `small`, which is for bf16 alone, the code is at most MX_SMALL_SCALE.
  __device__ explicit mx_block(uint32_t scale_code, bool small = false) : is_small(small) {
    float scale = e8m0_to_float(scale_code), restores = DTYPE == GK_F16 ? 0x1p14F : 0x1p126F;
    if (DTYPE == GK_F16) {  // its range is narrow, so the first factor takes a share
      restores *= scale > 1 ? 2 : 0x1p-8F;
      scale *= scale > 1 ? 0.5F : 0x1p8F;
    }
    first = pack_pair(DTYPE, restores, restores);
    second = pack_pair(DTYPE, scale, scale);
    if (is_small) first = (scale_code + 126) * 0x00800080;
  }

  __device__ uint4 dequantize(uint32_t codes) const {
    // One shift places the signs, and another the rest. In bf16 they share no bit, so their sum
    // serves, which is one multiplication.
    const auto pair = [&](uint32_t word, int bit) {
      const uint32_t two = word & 0x000F000FU << bit;
      const uint32_t signs = two << (12 - bit), rest = two << (LOWEST_BIT - bit);
      const uint32_t spread = DTYPE == GK_F16 ? signs | rest : two * (0x1040U >> bit);
      const uint32_t fields = spread & (0x8000U + (7 << LOWEST_BIT)) * 0x10001;
      const uint32_t product = multiply_pairs<DTYPE>(fields, first);
      return is_small ? product : multiply_pairs<DTYPE>(product, second);
    };
    return {pair(codes, 0), pair(codes >> 8, 0), pair(codes, 4), pair(codes >> 8, 4)};
  }
};

// ---- Any format ----

// The eight elements from `col` on, a multiple of 8.
__device__ inline float8 load_dequantized(const quantized &q, int64_t matrix, int row, int col) {
  const uint8_t *codes = codes_of_row(&q, matrix, row);
  const uint32_t word = __ldg(scales_of_row(&q, matrix, row) + unsigned(col) / SCALE_COLUMNS);
  const float scale = scale_in_word(q.format, word, col);
  if (q.format != GK_MXFP4) {
    return dequantize_e4m3(__ldg(reinterpret_cast<const uint2 *>(codes + col)), scale);
  }
  const uint32_t eight = __ldg(reinterpret_cast<const uint32_t *>(codes + col / 2));
  float8 values = unpack_vector(GK_BF16, mx_block<GK_BF16>(127, true).dequantize(eight));
#pragma unroll
  for (float &value : values.at) value *= scale;
  return values;
}
