// Reading the codes of common/quantized.h inside the CPU's products: as spans of f32, or into
// registers. Rows are counted through the whole stack of matrices.
#ifndef GK_KERNELS_CPU_CODES_H
#define GK_KERNELS_CPU_CODES_H

#include "common/quantized.h"
#include "cpu/avx2.h"

#define CODES_STEP MX_BLOCK  // the columns that are widened at a time

// As load_span, from column `col` on, which CODES_STEP divides.
void load_quantized_span(float *to, const quantized *q, int64_t row, int64_t col, int64_t count);

typedef struct {
  const uint8_t *codes;
  const uint32_t *scales;
} quantized_row;

static inline quantized_row stacked_row(const quantized *q, int64_t row) {
  int32_t within = (int32_t)(row % q->rows);
  return (quantized_row){codes_of_row(q, row / q->rows, within),
                         scales_of_row(q, row / q->rows, within)};
}

#ifdef __x86_64__

// The seven bits of an e4m3 magnitude are also an f16's, which is this many times smaller. So are
// the subnormals, but NaN becomes 480.
#define E4M3_OVER_F16 256.0F

AVX2_INLINE __m256i e4m3_as_f16(const uint8_t *codes) {
  __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i_u *)codes));
  return _mm256_slli_epi16(wide, 7) & _mm256_set1_epi16((int16_t)0xBF80);
}

// Every e2m1 code times every e8m0 scale is a bf16. These are its two bytes, for one scale.
typedef struct {
  uint8_t low[16], high[16];
} e2m1_table;

// One for each scale.
const e2m1_table *e2m1_tables(void);

AVX2_INLINE __m256i in_both_lanes(const uint8_t *bytes) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i_u *)bytes));
}

// A block's elements as four vectors, of which each two need swap_pairs to be in order. The first
// lane takes the bytes' low codes, which are elements 0, 2, 1 and 3 of each eight, and the second
// the other four.
AVX2_INLINE void widen_e2m1(const uint8_t *codes, const e2m1_table *table, __m256 *to) {
  __m256i shifts = _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4);
  __m256i index = _mm256_srlv_epi32(in_both_lanes(codes), shifts) & _mm256_set1_epi8(15);
  __m256i low = _mm256_shuffle_epi8(in_both_lanes(table->low), index);
  __m256i high = _mm256_shuffle_epi8(in_both_lanes(table->high), index);
  __m256i halves[] = {_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)};
  UNROLLED for (int i = 0; i < 2; i++, to += 2) {
    to[0] = _mm256_castsi256_ps(_mm256_slli_epi32(halves[i], 16));
    to[1] = _mm256_castsi256_ps(halves[i] & _mm256_set1_epi32(~0xFFFF));
  }
}

// Stores two vectors, with the second pair of each lane of `a` and the first of `b` swapped. Doing
// it twice changes nothing.
AVX2_INLINE void swap_pairs(float *to, __m256 a, __m256 b) {
  _mm256_storeu_ps(to, _mm256_shuffle_ps(a, b, _MM_SHUFFLE(1, 0, 1, 0)));
  _mm256_storeu_ps(to + 8, _mm256_shuffle_ps(a, b, _MM_SHUFFLE(3, 2, 3, 2)));
}

#endif

#endif
