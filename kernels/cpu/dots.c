// A register-blocked microkernel of dot products. Both operands run along K, so nothing is packed:
// a tile keeps a vector of partial sums for each pair of a row of x and a row of w, and adds up the
// lanes after K_CHUNK steps.
#include "cpu/dots.h"

#define K_CHUNK 1024  // a tile's rows of x stay in the L1 cache while the weights pass
#define TILE_ROWS 4

static void portable_dots(const dots_args *a) {
  for (int64_t j = 0; j < a->n; j++) {
    for (int64_t i = 0; i < a->m; i++) {
      const float *x = a->x + i * a->x_pitch;
      const uint16_t *w = a->w + j * a->w_pitch;
      float lanes[DOTS_LANES] = {0}, *sum = a->sums + i * a->sums_pitch + j;
      for (int64_t s = 0; s < a->k; s += DOTS_LANES) {
        for (int l = 0; l < DOTS_LANES; l++)
          lanes[l] += x[s + l] * half_to_float(a->dtype, w[s + l]);
      }
      if (!a->add) *sum = 0;
      for (int l = 0; l < DOTS_LANES; l++) *sum += lanes[l];
    }
  }
}

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define INLINED __attribute__((always_inline)) static inline
#define UNROLLED _Pragma("GCC unroll 8")

AVX2 INLINED __m256 widen(gk_dtype dtype, const uint16_t *w) {
  __m128i bits = _mm_loadu_si128((const __m128i_u *)w);
  if (dtype == GK_F16) return _mm256_cvtph_ps(bits);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

AVX2 INLINED float add_lanes(__m256 v) {
  __m128 sum = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  sum += _mm_movehl_ps(sum, sum);
  return sum[0] + sum[1];
}

// `dtype`, `rows` and `columns` are constants, so that the sums stay in registers.
AVX2 INLINED void tile(const dots_args *a, gk_dtype dtype, int rows, int columns, int64_t row,
                       int64_t column, int64_t first) {
  const float *x = a->x + row * a->x_pitch + first;
  const uint16_t *w = a->w + column * a->w_pitch + first;
  int64_t k = min64(K_CHUNK, a->k - first);
  __m256 sums[TILE_ROWS][DOTS_COLUMNS] = {0};
  for (int64_t s = 0; s < k; s += DOTS_LANES) {
    UNROLLED for (int j = 0; j < columns; j++) {
      __m256 weights = widen(dtype, w + j * a->w_pitch + s);
      UNROLLED for (int i = 0; i < rows; i++) {
        sums[i][j] = _mm256_fmadd_ps(_mm256_loadu_ps(x + i * a->x_pitch + s), weights, sums[i][j]);
      }
    }
  }
  UNROLLED for (int i = 0; i < rows; i++) {
    float *out = a->sums + (row + i) * a->sums_pitch + column;
    UNROLLED for (int j = 0; j < columns; j++) {
      out[j] = (a->add || first > 0 ? out[j] : 0) + add_lanes(sums[i][j]);
    }
  }
}

AVX2 INLINED void tile_row(const dots_args *a, gk_dtype dtype, int rows, int64_t row,
                           int64_t first) {
  int64_t column = 0;
  for (; column + 3 <= a->n; column += 3) tile(a, dtype, rows, 3, row, column, first);
  for (; column < a->n; column++) tile(a, dtype, rows, 1, row, column, first);
}

AVX2 INLINED void all_tiles(const dots_args *a, gk_dtype dtype) {
  for (int64_t first = 0; first < a->k; first += K_CHUNK) {
    for (int64_t row = 0; row < a->m; row += TILE_ROWS) {
      switch (a->m - row) {
        case 1: tile_row(a, dtype, 1, row, first); break;
        case 2: tile_row(a, dtype, 2, row, first); break;
        case 3: tile_row(a, dtype, 3, row, first); break;
        default: tile_row(a, dtype, TILE_ROWS, row, first);
      }
    }
  }
}

AVX2 static void avx2_dots(const dots_args *a) {
  if (a->dtype == GK_F16)
    all_tiles(a, GK_F16);
  else
    all_tiles(a, GK_BF16);
}
#endif

void cpu_dots(const dots_args *args) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    avx2_dots(args);
    return;
  }
#endif
  portable_dots(args);
}
