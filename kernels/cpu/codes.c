#include "cpu/codes.h"

#include <pthread.h>

#ifdef __x86_64__
static _Alignas(sizeof(e2m1_table)) e2m1_table tables[256];

static void fill_tables(void) {
  for (uint32_t scale = 0; scale < 256; scale++) {
    for (uint32_t code = 0; code < 16; code++) {
      uint32_t bits = float_bits(e2m1_to_float(code) * e8m0_to_float(scale));
      tables[scale].low[code] = (uint8_t)(bits >> 16);
      tables[scale].high[code] = (uint8_t)(bits >> 24);
    }
  }
}

const e2m1_table *e2m1_tables(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, fill_tables);
  return tables;
}

// These two take whole steps.

AVX2 static void load_e4m3_steps(float *to, quantized_row row, int64_t col, int64_t end) {
  for (; col < end; col += 16, to += 16) {
    __m256i halves = e4m3_as_f16(row.codes + col), nan = _mm256_set1_epi16(0x3F80);
    halves |= _mm256_cmpeq_epi16(halves & nan, nan);
    __m256 low = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    __m256 high = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
    float scale = bits_float(row.scales[col / SCALE_COLUMNS]);
    _mm256_storeu_ps(to, low * E4M3_OVER_F16 * scale);
    _mm256_storeu_ps(to + 8, high * E4M3_OVER_F16 * scale);
  }
}

AVX2 static void load_e2m1_steps(float *to, quantized_row row, int64_t col, int64_t end) {
  const e2m1_table *by_scale = e2m1_tables();
  for (; col < end; col += MX_BLOCK, to += MX_BLOCK) {
    __m256 values[4];
    widen_e2m1(row.codes + col / 2, &by_scale[((const uint8_t *)row.scales)[col / MX_BLOCK]],
               values);
    swap_pairs(to, values[0], values[1]);
    swap_pairs(to + 16, values[2], values[3]);
  }
}
#endif

void load_quantized_span(float *to, const quantized *q, int64_t row, int64_t col, int64_t count) {
  int64_t done = HAS_AVX2 ? count / CODES_STEP * CODES_STEP : 0;
#ifdef __x86_64__
  if (done > 0) {
    (q->format == GK_MXFP4 ? load_e2m1_steps : load_e4m3_steps)(to, stacked_row(q, row), col,
                                                                col + done);
  }
#endif
  int64_t matrix = row / q->rows;
  for (int32_t within = (int32_t)(row % q->rows); done < count; done++) {
    to[done] = quantized_element(q, matrix, within, (int32_t)(col + done));
  }
}
