// The two products of paged attention on the CPU, for a pair of query rows and up to KEY_STEP rows
// of the cache, which are widened in registers. Sums are kept in vectors of eight on every CPU, so
// their order is fixed.
#ifndef GK_KERNELS_OPS_PAGED_ATTENTION_CPU_PRODUCTS_H
#define GK_KERNELS_OPS_PAGED_ATTENTION_CPU_PRODUCTS_H

#include "cpu/cpu.h"

enum { KEY_STEP = 64, FEATURE_STEP = 32 };

typedef float floats8 __attribute__((vector_size(32), aligned(4), may_alias));
typedef uint32_t words8 __attribute__((vector_size(32), aligned(2), may_alias));

#ifdef __clang__
#define SHUFFLE8(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE8(a, b, ...) __builtin_shuffle(a, b, (words8){__VA_ARGS__})
#endif

// The sums of neighbours, as x86's vhaddps.
#define PAIR_SUMS(a, b) \
  (SHUFFLE8(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + SHUFFLE8(a, b, 1, 3, 9, 11, 5, 7, 13, 15))

#define INLINED __attribute__((always_inline)) static inline

typedef struct {
  const void *const *rows;
  gk_dtype dtype;
  int32_t count;
  int64_t size;

  // KEY_STEP other rows to prefetch meanwhile, of which some may be NULL; or NULL.
  const void *const *ahead;
  int32_t ahead_bytes;
} row_pair;

static inline bool reads_directly(gk_dtype dtype, int32_t size) {
  return (dtype == GK_F32 || dtype == GK_BF16) && size % FEATURE_STEP == 0;
}

// A shift and a mask widen sixteen bf16: first the even features, then the odd ones. The f32 rows
// that go with them, of q and of the sums, have feature d at this place.
static inline int32_t lane_of(gk_dtype dtype, int32_t d) {
  return dtype == GK_BF16 ? (d & ~15) | (d & 1) << 3 | (d & 15) >> 1 : d;
}

INLINED void load_sixteen(floats8 *low, floats8 *high, const void *row, gk_dtype dtype, int64_t d) {
  if (dtype == GK_BF16) {
    const words8 bits = *(const words8 *)((const uint16_t *)row + d);
    *low = (floats8)(bits << 16);
    *high = (floats8)(bits & 0xFFFF0000);
  } else {
    *low = *(const floats8 *)((const float *)row + d);
    *high = *(const floats8 *)((const float *)row + d + 8);
  }
}

INLINED void prefetch_row(const row_pair *p, int32_t j, int64_t first, int64_t end) {
  if (!p->ahead || !p->ahead[j]) return;
  for (int64_t at = first; at < end; at += CACHE_LINE) {
    __builtin_prefetch((const char *)p->ahead[j] + at);
  }
}

INLINED void score_row_pair_of(gk_dtype dtype, const row_pair *p, const float *q, float *scores) {
  for (int32_t j = 0; j < p->count; j += 4) {
    const void *k[4];
    floats8 dots[2][4] = {0};
    for (int i = 0; i < 4; i++) {
      k[i] = p->rows[j + i < p->count ? j + i : j];
      prefetch_row(p, j + i, 0, p->ahead_bytes);
    }
    for (int64_t d = 0; d < p->size; d += 16) {
      const floats8 *first = (const floats8 *)(q + d), *second = (const floats8 *)(q + p->size + d);
#pragma GCC unroll 4
      for (int i = 0; i < 4; i++) {
        floats8 low, high;
        load_sixteen(&low, &high, k[i], dtype, d);
        dots[0][i] += low * first[0] + high * first[1];
        dots[1][i] += low * second[0] + high * second[1];
      }
    }
#pragma GCC unroll 2
    for (int r = 0; r < 2; r++) {
      const floats8 left = PAIR_SUMS(dots[r][0], dots[r][1]);
      const floats8 right = PAIR_SUMS(dots[r][2], dots[r][3]);
      floats8 all = PAIR_SUMS(left, right);
      all += SHUFFLE8(all, all, 4, 5, 6, 7, 0, 1, 2, 3);
      memcpy(scores + (r ? KEY_STEP : 0) + j, &all, 4 * sizeof(float));
    }
  }
}

INLINED void sum_row_pair_of(gk_dtype dtype, const row_pair *p, const float *weights, float *sums) {
  const int64_t share = round_up(ceil_div(p->ahead_bytes, p->size / FEATURE_STEP), CACHE_LINE);
  for (int64_t d = 0, at = 0; d < p->size; d += FEATURE_STEP, at += share) {
    floats8 *first = (floats8 *)(sums + d), *second = (floats8 *)(sums + p->size + d);
    floats8 parts[2][4] = {0};
    const int64_t end = min64(at + share, p->ahead_bytes);
    for (int32_t j = 0; j < p->count; j++) {
      floats8 v[4];
      prefetch_row(p, j, at, end);
      load_sixteen(&v[0], &v[1], p->rows[j], dtype, d);
      load_sixteen(&v[2], &v[3], p->rows[j], dtype, d + 16);
#pragma GCC unroll 4
      for (int i = 0; i < 4; i++) {
        parts[0][i] += v[i] * weights[j];
        parts[1][i] += v[i] * weights[KEY_STEP + j];
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
      first[i] += parts[0][i];
      second[i] += parts[1][i];
    }
  }
}

// scores [2, KEY_STEP] = q [2, size] rows^T. It may write up to three more scores in each row.
VECTORISED static void score_row_pair(const row_pair *pair, const float *q, float *scores) {
  const row_pair p = *pair;
  p.dtype == GK_BF16 ? score_row_pair_of(GK_BF16, &p, q, scores)
                     : score_row_pair_of(GK_F32, &p, q, scores);
}

// sums [2, size] += weights [2, KEY_STEP] rows.
VECTORISED static void sum_row_pair(const row_pair *pair, const float *weights, float *sums) {
  const row_pair p = *pair;
  p.dtype == GK_BF16 ? sum_row_pair_of(GK_BF16, &p, weights, sums)
                     : sum_row_pair_of(GK_F32, &p, weights, sums);
}

#endif
