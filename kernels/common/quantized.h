// Block-scaled formats: how their matrices lie in memory, and what their codes mean. An element is
// the value of its code times the scale of its block.
//
//   dtype        code   block (rows by columns)   scale
//   GK_FP8       e4m3   128 by 128                f32
//   GK_FP8_ROWS  e4m3   1 by 128                  f32
//   GK_MXFP4     e2m1   1 by 32                   e8m0: a byte s, for 2^(s - 127)
//
// So in every format a row has one 32-bit word of scales for each 128 columns. Rows of codes and
// rows of scales are padded with zeros to whole 16 bytes, which lets TMA and cp.async load any
// shape. Blocks at the edges of a matrix are smaller, and none reaches into the next matrix.
#ifndef GK_KERNELS_COMMON_QUANTIZED_H
#define GK_KERNELS_COMMON_QUANTIZED_H

#include <float.h>

#include "common/numeric.h"

#define SCALE_COLUMNS 128  // to a word of scales
#define FP8_BLOCK 128
#define MX_BLOCK 32

// A stack of quantised matrices. Both arrays start on 16 bytes. All zeros stand for none.
typedef struct {
  uint8_t *codes;
  uint32_t *scales;
  gk_dtype format;
  int32_t rows, cols;  // of one matrix
} quantized;

// ---- Places ----

// The same for a 16-bit dtype, whose code is the element.
HOST_DEVICE int code_bits(gk_dtype format) {
  return format == GK_MXFP4 ? 4 : dtype_is_quantized(format) ? 8 : 16;
}

// From row to row: of codes in bytes, and of scales in words.
HOST_DEVICE int64_t code_pitch(gk_dtype format, int64_t cols) {
  return (cols * code_bits(format) + 127) >> 7 << 4;
}

HOST_DEVICE int64_t scale_pitch(int64_t cols) {
  return (cols + 511) >> 9 << 2;
}

// The base-2 logarithm of a block's rows.
HOST_DEVICE int block_shift(gk_dtype format) {
  return format == GK_FP8 ? 7 : 0;
}

// The rows of scales in a matrix of `rows` rows.
HOST_DEVICE int32_t scale_rows(gk_dtype format, int32_t rows) {
  return ((rows - 1) >> block_shift(format)) + 1;
}

HOST_DEVICE uint8_t *codes_of_row(const quantized *q, int64_t matrix, int32_t row) {
  return q->codes + (matrix * q->rows + row) * code_pitch(q->format, q->cols);
}

HOST_DEVICE uint32_t *scales_of_row(const quantized *q, int64_t matrix, int32_t row) {
  int64_t own = matrix * scale_rows(q->format, q->rows) + (row >> block_shift(q->format));
  return q->scales + own * scale_pitch(q->cols);
}

// A word holds eight e2m1 codes. Checkpoints have them in order from the low bits on. In memory the
// order is 0 4 2 6 1 5 3 7, so that one mask takes two neighbours into the halves of a register.
// This turns either order into the other.
HOST_DEVICE uint32_t reorder_e2m1(uint32_t word) {
  uint32_t differ = (word ^ word >> 12) & 0xF0F0U;
  return word ^ differ ^ differ << 12;
}

// ---- Codes. The host forms have no branches, so that loops over them vectorise. ----

#define E4M3_MAX 448.0F
#define E2M1_MAX 6.0F

// 0x7F and 0xFF are NaN, and there is no infinity.
HOST_DEVICE float e4m3_to_float(uint32_t code) {
  uint32_t magnitude = code & 0x7F;
  uint32_t normal = magnitude == 0x7F ? 0x7FC00000 : (magnitude << 20) + (120U << 23);
  uint32_t subnormal = float_bits((float)(int32_t)magnitude * 0x1p-9F);
  return bits_float((magnitude < 8 ? subnormal : normal) | (code & 0x80) << 24);
}

// The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
HOST_DEVICE float e2m1_to_float(uint32_t code) {
  uint32_t magnitude = code & 7;
  uint32_t normal = (magnitude << 22) + (126U << 23), subnormal = magnitude * (126U << 23);
  return bits_float((magnitude < 2 ? subnormal : normal) | (code & 8) << 28);
}

// 255 is NaN.
HOST_DEVICE float e8m0_to_float(uint32_t code) {
  return bits_float(code << 23 | (code == 0 || code == 255 ? 1U << 22 : 0));
}

// The magnitude's code in a format with so many bits of mantissa and this bias: the nearest, the
// even one at a tie, and `highest` for all above it.
HOST_DEVICE uint32_t nearest_code(float value, int mantissa, uint32_t bias, uint32_t highest) {
  uint32_t magnitude = float_bits(value) & 0x7FFFFFFF;
  int dropped = 23 - mantissa;
  uint32_t half = (1U << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
  uint32_t normal = (magnitude - ((127 - bias) << 23) + half) >> dropped;
  // Floats near this one are spaced as the format's subnormals are, so the sum does the rounding.
  uint32_t anchor = (128 - bias + (uint32_t)dropped) << 23;
  uint32_t subnormal = float_bits(bits_float(magnitude) + bits_float(anchor)) - anchor;
  return magnitude < (128 - bias) << 23 ? subnormal : normal < highest ? normal : highest;
}

HOST_DEVICE uint32_t float_to_e4m3(float value) {
  return value != value ? 0x7F : nearest_code(value, 3, 7, 0x7E) | (float_bits(value) >> 24 & 0x80);
}

HOST_DEVICE uint32_t float_to_e2m1(float value) {
  return value != value ? 0 : nearest_code(value, 1, 1, 7) | (float_bits(value) >> 28 & 8);
}

// ---- Scales. `largest` is the greatest of magnitude_bits over a block. ----

// As integers these are in the order of the magnitudes, and NaN is above all.
HOST_DEVICE uint32_t magnitude_bits(float value) {
  return float_bits(value) & 0x7FFFFFFF;
}

// The largest element gets the highest code. A block with an infinity or a NaN becomes all NaN.
HOST_DEVICE float fp8_scale(uint32_t largest) {
  float scale = bits_float(largest) * (1 / E4M3_MAX);
  return largest >= 0x7F800000 ? bits_float(0x7FC00000)
         : largest == 0        ? 1
         : scale < FLT_MIN     ? FLT_MIN
                               : scale;
}

// The least power of two that brings the largest element under 7, so that clipping it to 6 moves it
// no further than rounding may. An infinity or a NaN gives NaN here too.
HOST_DEVICE uint32_t mx_scale(uint32_t largest) {
  uint32_t exponent = (largest + (1U << 21)) >> 23;
  return largest >= 0x7F800000 ? 255 : exponent < 2 ? 0 : exponent > 254 ? 252 : exponent - 2;
}

// ---- Elements ----

// The scale for a column, from the word that covers it.
HOST_DEVICE float scale_in_word(gk_dtype format, uint32_t word, uint32_t col) {
  if (format != GK_MXFP4) return bits_float(word);
  return e8m0_to_float(word >> col / MX_BLOCK % 4 * 8 & 0xFF);
}

// The definition, which faster code has to match.
HOST_DEVICE float quantized_element(const quantized *q, int64_t matrix, int32_t row, int32_t col) {
  const uint8_t *codes = codes_of_row(q, matrix, row);
  uint32_t word = scales_of_row(q, matrix, row)[col / SCALE_COLUMNS];
  float scale = scale_in_word(q->format, word, (uint32_t)col);
  if (q->format != GK_MXFP4) return e4m3_to_float(codes[col]) * scale;
  return e2m1_to_float(reorder_e2m1(((const uint32_t *)codes)[col / 8]) >> col % 8 * 4) * scale;
}

#endif
