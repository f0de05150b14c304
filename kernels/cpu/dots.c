// A register-blocked microkernel of dot products. Both operands run along K, so the weights need no
// packing: a tile keeps a vector of partial sums for each pair of a row of x and a row of w, and
// adds up the lanes at the end of K. With one row of x it is bound by memory, and from about eight
// on by its multiplications.
//
// A tile's rows of w are far apart, and the next tile takes the row after each. So w is read as a
// few long streams, which the hardware prefetches better than one, or than many short ones.
//
// Quantised weights are widened as codes.h says, which on Zen 3 takes longer than reading them.
#include "cpu/dots.h"

#include "cpu/codes.h"
#include "cpu/cpu.h"

// The rows of x in one pass over w, as f32, and their sums.
typedef struct {
  float *x, *sums;
  int64_t rows;
} dots_pass;

typedef void pass_function(const dots_args *a, dots_pass pass);

static bool is_packed(const dots_args *a) {
  return dtype_is_quantized(a->packed.format);
}

static gk_dtype plain_dtype(const dots_args *a) {
  return a->is_w_f32 ? GK_F32 : a->dtype;
}

static void portable_pass(const dots_args *a, dots_pass pass) {
  float w[SPAN];
  for (int64_t j = 0; j < a->n; j++) {
    float lanes[DOTS_ROWS][DOTS_LANES] = {0};
    for (int64_t first = 0; first < a->k; first += SPAN) {
      int64_t count = min64(SPAN, a->k - first);
      if (is_packed(a)) {
        load_quantized_span(w, &a->packed, a->first_row + j, first, count);
      } else {
        load_at(w, a->w, plain_dtype(a), (a->first_row + j) * a->w_pitch + first, count);
      }
      for (int64_t i = 0; i < pass.rows; i++) {
        const float *x = pass.x + i * a->k + first;
        for (int64_t s = 0; s < count; s += DOTS_LANES) {
#pragma omp simd
          for (int lane = 0; lane < DOTS_LANES; lane++) lanes[i][lane] += x[s + lane] * w[s + lane];
        }
      }
    }
    for (int64_t i = 0; i < pass.rows; i++) {
      float sum = 0, *out = pass.sums + i * a->sums_pitch + j;
      for (int lane = 0; lane < DOTS_LANES; lane++) sum += lanes[i][lane];
      *out = a->add ? *out + sum : sum;
    }
  }
}

#ifdef __x86_64__
AVX2_INLINE __m256 widen_f16(__m128i bits) {
  return _mm256_cvtph_ps(bits);
}

// The load broadcasts for nothing, so this costs one shuffle. An index of 0x80 gives a zero byte.
AVX2_INLINE __m256 widen_bf16(__m128i bits) {
  __m256i places = _mm256_setr_epi32(0x01008080, 0x03028080, 0x05048080, 0x07068080, 0x09088080,
                                     0x0B0A8080, 0x0D0C8080, 0x0F0E8080);
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bits), places));
}

AVX2_INLINE __m256 widen(gk_dtype dtype, const void *w) {
  if (dtype == GK_F32) return _mm256_loadu_ps(w);
#define ROW(listed, name, ...) \
  if (dtype == listed) return widen_##name(_mm_loadu_si128((const __m128i_u *)w));
  HALF_DTYPES(ROW)
#undef ROW
  __builtin_unreachable();
}

AVX2_INLINE float add_lanes(__m256 lanes) {
  __m128 sum = _mm256_castps256_ps128(lanes) + _mm256_extractf128_ps(lanes, 1);
  sum += _mm_movehl_ps(sum, sum);
  return sum[0] + sum[1];
}

// The first three are constants wherever this is used, so that a tile's sums stay in registers.
typedef struct {
  gk_dtype dtype;
  int64_t rows, columns;
  const float *x;
  const void *w;
  int64_t k, w_pitch;
} tile_operands;

AVX2_INLINE void step(tile_operands t, int64_t s, __m256 lanes[DOTS_ROWS][DOTS_COLUMNS]) {
  UNROLLED for (int j = 0; j < t.columns; j++) {
    __m256 weights = widen(t.dtype, element_at(t.w, t.dtype, j * t.w_pitch + s));
    UNROLLED for (int i = 0; i < t.rows; i++) {
      lanes[i][j] = _mm256_fmadd_ps(_mm256_loadu_ps(t.x + i * t.k + s), weights, lanes[i][j]);
    }
  }
}

// Steps through whole cache lines, and returns how far. Its non-temporal prefetches, which may go
// past the end of w, make a token 3 to 8% faster on Zen 3. On Intel's cores they would bypass the
// L2 cache's prefetcher.
AVX2_INLINE int64_t stream(tile_operands t, __m256 lanes[DOTS_ROWS][DOTS_COLUMNS]) {
  enum { LINE = CACHE_LINE / sizeof(uint16_t), AHEAD = 5 * CACHE_LINE };
  bool prefetches = __builtin_cpu_is("amd");
  int64_t s = 0;
  for (; s + LINE <= t.k; s += LINE) {
    if (prefetches) {
      UNROLLED for (int j = 0; j < t.columns; j++) {
        __builtin_prefetch((const char *)element_at(t.w, t.dtype, j * t.w_pitch + s) + AHEAD, 0, 0);
      }
    }
    UNROLLED for (int within = 0; within < LINE; within += DOTS_LANES) step(t, s + within, lanes);
  }
  return s;
}

// ---- Quantised weights ----

AVX2_INLINE void multiply_e2m1(tile_operands t, const quantized_row *w,
                               __m256 lanes[DOTS_ROWS][DOTS_COLUMNS]) {
  const e2m1_table *tables = e2m1_tables();
  for (int64_t block = 0; block < t.k / MX_BLOCK; block++) {
    UNROLLED for (int j = 0; j < t.columns; j++) {
      __m256 weights[4];
      const uint8_t *codes = w[j].codes + block * (MX_BLOCK / 2);
      widen_e2m1(codes, &tables[((const uint8_t *)w[j].scales)[block]], weights);
      UNROLLED for (int v = 0; v < 4; v++) {
        UNROLLED for (int i = 0; i < t.rows; i++) {
          __m256 x = _mm256_loadu_ps(t.x + i * t.k + block * MX_BLOCK + v * DOTS_LANES);
          lanes[i][j] = _mm256_fmadd_ps(x, weights[v], lanes[i][j]);
        }
      }
    }
  }
}

static bool has_nan_code(const uint8_t *codes, int64_t count) {
  return memchr(codes, 0x7F, (size_t)count) || memchr(codes, 0xFF, (size_t)count);
}

// Each block goes through the stack as f16, which Zen widens twice as fast from memory as from a
// register, and its scale is applied to its sums. NaN codes are rare, so the loop only notes
// whether the tile has one: without its sign, it is the highest code.
AVX2_INLINE void multiply_e4m3(tile_operands t, const quantized_row *w,
                               __m256 lanes[DOTS_ROWS][DOTS_COLUMNS]) {
  __m256i highest = {0}, halves[DOTS_COLUMNS][FP8_BLOCK / 16];
  tile_operands staged = {GK_F16, t.rows, t.columns, t.x, halves, t.k, FP8_BLOCK};
  for (int64_t first = 0; first < t.k; first += FP8_BLOCK, staged.x += FP8_BLOCK) {
    int64_t count = min64(FP8_BLOCK, t.k - first);
    for (int64_t s = 0; s < count; s += CODES_STEP) {
      UNROLLED for (int j = 0; j < t.columns; j++) {
        const uint8_t *at = w[j].codes + first + s;
        __m256i codes = _mm256_loadu_si256((const __m256i_u *)at);
        highest = _mm256_max_epu8(highest, _mm256_add_epi8(codes, codes));
        halves[j][s / 16] = e4m3_as_f16(at);
        halves[j][s / 16 + 1] = e4m3_as_f16(at + 16);
      }
    }
    __m256 block[DOTS_ROWS][DOTS_COLUMNS] = {0};
    for (int64_t s = 0; s < count; s += DOTS_LANES) step(staged, s, block);
    UNROLLED for (int j = 0; j < t.columns; j++) {
      __m256 scale = _mm256_set1_ps(bits_float(w[j].scales[first / FP8_BLOCK]));
      UNROLLED for (int i = 0; i < t.rows; i++) {
        lanes[i][j] = _mm256_fmadd_ps(block[i][j], scale, lanes[i][j]);
      }
    }
  }
  bool has_nan = _mm256_movemask_epi8(_mm256_cmpeq_epi8(highest, _mm256_set1_epi8(-2)));
  UNROLLED for (int j = 0; j < t.columns; j++) {
    float factor = has_nan && has_nan_code(w[j].codes, t.k) ? NAN : E4M3_OVER_F16;
    UNROLLED for (int i = 0; i < t.rows; i++) lanes[i][j] *= factor;
  }
}

// ---- Tiles ----

// The tile of the rows `first`, first + gap and so on of w. GK_FP8 stands for both its formats.
AVX2_INLINE void tile(const dots_args *a, gk_dtype dtype, dots_pass pass, int columns,
                      int64_t first, int64_t gap) {
  tile_operands t = {dtype, pass.rows, columns, pass.x, .k = a->k, .w_pitch = gap * a->w_pitch};
  __m256 lanes[DOTS_ROWS][DOTS_COLUMNS] = {0};
  if (dtype_is_quantized(dtype)) {
    quantized_row w[DOTS_COLUMNS];
    for (int j = 0; j < columns; j++)
      w[j] = stacked_row(&a->packed, a->first_row + first + j * gap);
    if (dtype == GK_MXFP4) multiply_e2m1(t, w, lanes);
    if (dtype == GK_FP8) multiply_e4m3(t, w, lanes);
  } else {
    t.w = element_at(a->w, dtype, (a->first_row + first) * a->w_pitch);
    for (int64_t s = t.rows == 1 && dtype != GK_F32 ? stream(t, lanes) : 0; s < t.k;
         s += DOTS_LANES)
      step(t, s, lanes);
  }
  UNROLLED for (int i = 0; i < pass.rows; i++) {
    UNROLLED for (int j = 0; j < columns; j++) {
      float sum = add_lanes(lanes[i][j]), *out = pass.sums + i * a->sums_pitch + first + j * gap;
      *out = a->add ? *out + sum : sum;
    }
  }
}

// Twelve sums fill the registers. One row needs six, to hide the latency of their additions.
AVX2_INLINE void tiles(const dots_args *a, gk_dtype dtype, dots_pass pass, int rows) {
  int columns = rows == 1 ? DOTS_COLUMNS : DOTS_COLUMNS / 2;
  if (dtype == GK_MXFP4 && rows > 2) columns = 2;  // its widening takes more registers
  int64_t gap = a->n / columns;
  pass.rows = rows;
  for (int64_t j = 0; j < gap; j++) tile(a, dtype, pass, columns, j, gap);
  for (int64_t j = gap * columns; j < a->n; j++) tile(a, dtype, pass, 1, j, 0);
}

AVX2_INLINE void pass_in(const dots_args *a, gk_dtype dtype, dots_pass pass) {
  // It costs less to give x the order of widen_e2m1, once, than to put the weights in order.
  for (float *x = pass.x; dtype == GK_MXFP4 && x < pass.x + pass.rows * a->k; x += 16) {
    swap_pairs(x, _mm256_loadu_ps(x), _mm256_loadu_ps(x + 8));
  }
  switch (pass.rows) {
    case 1: tiles(a, dtype, pass, 1); break;
    case 2: tiles(a, dtype, pass, 2); break;
    case 3: tiles(a, dtype, pass, 3); break;
    default: tiles(a, dtype, pass, DOTS_ROWS);
  }
}

// A function for each, which spares the compiler's register allocator.
#define ROW(listed, name, ...)                                       \
  AVX2 static void name##_pass(const dots_args *a, dots_pass pass) { \
    pass_in(a, listed, pass);                                        \
  }
HALF_DTYPES(ROW)
ROW(GK_F32, f32, )
ROW(GK_FP8, fp8, )
ROW(GK_MXFP4, mxfp4, )
#undef ROW

static pass_function *avx2_pass(const dots_args *a) {
  if (is_packed(a) && a->k % CODES_STEP != 0) return portable_pass;
  if (is_packed(a)) return a->packed.format == GK_MXFP4 ? mxfp4_pass : fp8_pass;
  if (a->is_w_f32) return f32_pass;
#define ROW(listed, name, ...) \
  if (a->dtype == listed) return name##_pass;
  HALF_DTYPES(ROW)
#undef ROW
  __builtin_unreachable();
}

#define BEST_PASS(args) (HAS_AVX2 ? avx2_pass(args) : portable_pass)
#define HAS_AVX512 __builtin_cpu_supports("avx512f")
#else
#define BEST_PASS(args) portable_pass
#define HAS_AVX512 false
#endif

static void run_passes(const dots_args *args, float *buffer, pass_function *run) {
  for (int64_t first = 0; first < args->m; first += DOTS_ROWS) {
    dots_pass pass = {buffer, args->sums + first * args->sums_pitch,
                      min64(DOTS_ROWS, args->m - first)};
    for (int64_t i = 0; i < pass.rows; i++) {
      int64_t row = args->gather ? args->gather[first + i] : first + i;
      load_at(buffer + i * args->k, args->x, args->dtype, row * args->x_pitch, args->k);
    }
    run(args, pass);
  }
}

void cpu_dots(const dots_args *args, float *buffer) {
  run_passes(args, buffer, BEST_PASS(args));
}

// With the same vectors it wins from a K that pays for adding up the lanes. Otherwise the BLAS has
// only to make up for widening and packing the weights.
bool dots_beat_blas(gk_dtype format, int64_t m, int64_t k) {
  int step = dtype_is_quantized(format) ? CODES_STEP : DOTS_LANES;
  if (format == GK_F32 || k % step != 0 || k < 64 || k > DOTS_LONGEST_K) return false;
  return HAS_AVX2 ? m <= 32 || (k >= 256 && !HAS_AVX512) : m <= DOTS_ROWS;
}
