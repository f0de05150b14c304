// The two products of paged attention in AVX2, for a pair of query rows and up to KEY_STEP rows of
// the cache, which are widened in registers. Each prefetches the rows that the other will read.
#ifndef GK_KERNELS_OPS_PAGED_ATTENTION_CPU_PRODUCTS_H
#define GK_KERNELS_OPS_PAGED_ATTENTION_CPU_PRODUCTS_H

#include "cpu/avx2.h"
#include "cpu/cpu.h"

enum { KEY_STEP = 64, FEATURE_STEP = 32 };

typedef struct {
  const void *const *rows, *const *ahead;  // all KEY_STEP of each can be read
  gk_dtype dtype;
  int32_t count;
  int64_t size;  // a multiple of FEATURE_STEP
} cache_rows;

// A shift and a mask widen sixteen bf16: first the even features, then the odd ones. The f32 rows
// that go with them, of q and of the sums, have feature d at this place.
static inline int32_t lane_of(gk_dtype dtype, int32_t d) {
  return dtype == GK_BF16 ? (d & ~15) | (d & 1) << 3 | (d & 15) >> 1 : d;
}

#ifdef __x86_64__
AVX2_INLINE void sixteen_f32(__m256 *to, const float *from) {
  to[0] = _mm256_loadu_ps(from);
  to[1] = _mm256_loadu_ps(from + 8);
}

AVX2_INLINE void sixteen_f16(__m256 *to, const __m128i_u *from) {
  to[0] = _mm256_cvtph_ps(from[0]);
  to[1] = _mm256_cvtph_ps(from[1]);
}

AVX2_INLINE void sixteen_bf16(__m256 *to, const __m256i_u *from) {
  to[0] = _mm256_castsi256_ps(_mm256_slli_epi32(*from, 16));
  to[1] = _mm256_castsi256_ps(*from & _mm256_set1_epi32(~0xFFFF));
}

// Sixteen features of row j from `d` on, which is `inside` its FEATURE_STEP.
AVX2_INLINE void load_sixteen(__m256 *to, const cache_rows *c, gk_dtype dtype, int64_t j, int64_t d,
                              int inside) {
  if (inside * dtype_size(dtype) % CACHE_LINE == 0) {
    __builtin_prefetch(element_at(c->ahead[j], dtype, d + inside));
  }
#define ROW(listed, name, ...) \
  if (dtype == listed) sixteen_##name(to, element_at(c->rows[j], dtype, d + inside));
  FLOAT_DTYPES(ROW)
#undef ROW
}

AVX2_INLINE void score_in(gk_dtype dtype, cache_rows c, const float *q, float *scores) {
  for (int64_t j = 0; j < c.count; j += 4) {
    __m256 dots[2][4] = {0};
    for (int64_t d = 0; d < c.size; d += FEATURE_STEP) {
      UNROLLED for (int inside = 0; inside < FEATURE_STEP; inside += 16) {
        __m256 x[2][2], k[2];
        sixteen_f32(x[0], q + d + inside);
        sixteen_f32(x[1], q + c.size + d + inside);
        UNROLLED for (int i = 0; i < 4; i++) {
          load_sixteen(k, &c, dtype, j + i, d, inside);
          UNROLLED for (int n = 0; n < 4; n++) {
            dots[n % 2][i] = _mm256_fmadd_ps(x[n % 2][n / 2], k[n / 2], dots[n % 2][i]);
          }
        }
      }
    }
    UNROLLED for (int64_t r = 0; r < 2; r++) {
      const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(dots[r][0], dots[r][1]),
                                           _mm256_hadd_ps(dots[r][2], dots[r][3]));
      _mm_storeu_ps(scores + r * KEY_STEP + j,
                    _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
    }
  }
}

AVX2_INLINE void sum_in(gk_dtype dtype, cache_rows c, const float *weights, float *sums) {
  for (int64_t d = 0; d < c.size; d += FEATURE_STEP) {
    __m256 parts[2][4] = {0};
    for (int64_t j = 0; j < c.count; j++) {
      __m256 v[4];
      load_sixteen(v, &c, dtype, j, d, 0);
      load_sixteen(v + 2, &c, dtype, j, d, 16);
      UNROLLED for (int64_t r = 0; r < 2; r++) {
        const __m256 weight = _mm256_set1_ps(weights[r * KEY_STEP + j]);
        UNROLLED for (int i = 0; i < 4; i++) parts[r][i] =
            _mm256_fmadd_ps(weight, v[i], parts[r][i]);
      }
    }
    UNROLLED for (int64_t n = 0; n < 8; n++) {
      float *to = sums + n / 4 * c.size + d + n % 4 * 8;
      _mm256_storeu_ps(to, _mm256_loadu_ps(to) + parts[n / 4][n % 4]);
    }
  }
}

// scores [2, KEY_STEP] = q [2, size] rows^T. It may write up to three more scores in each row.
AVX2 static void score_row_pair(const cache_rows *c, const float *q, float *scores) {
#define ROW(listed, ...) \
  if (c->dtype == listed) score_in(listed, *c, q, scores);
  FLOAT_DTYPES(ROW)
#undef ROW
}

// sums [2, size] += weights [2, KEY_STEP] rows.
AVX2 static void sum_row_pair(const cache_rows *c, const float *weights, float *sums) {
#define ROW(listed, ...) \
  if (c->dtype == listed) sum_in(listed, *c, weights, sums);
  FLOAT_DTYPES(ROW)
#undef ROW
}
#else
#define score_row_pair(c, q, scores) ((void)(c), __builtin_unreachable())
#define sum_row_pair(c, weights, sums) ((void)(c), __builtin_unreachable())
#endif

#endif
