// The CPU's microkernel, in the portable form too, which no op reaches on a CPU with AVX2.
#include "cpu/dots.c"   // NOLINT(bugprone-suspicious-include)
#include "cpu/codes.c"  // NOLINT(bugprone-suspicious-include)

#include <stdlib.h>

#include "support.h"

enum { M = 9, N = 20, K = SPAN + 72, PITCH = K + 3, SUMS_PITCH = N + 1, UNTOUCHED = 1000 };

static uint16_t x[M][PITCH], w[N][PITCH];
static float sums[M][SUMS_PITCH], buffer[DOTS_ROWS * K];
static const int32_t GATHER[M] = {8, 0, 3, 3, 1, 7, 2, 6, 5};

// With a small `denominator` that is a power of two, the sums are exact.
static void draw(gk_dtype dtype, int denominator, unsigned *seed) {
  for (int row = 0; row < M + N; row++) {
    for (int s = 0; s < PITCH; s++) {
      float value =
          (float)(rand_r(seed) % (2 * denominator + 1) - denominator) / (float)denominator;
      (row < M ? x[row] : w[row - M])[s] = float_to_half(dtype, value);
    }
  }
}

static dots_args problem(gk_dtype dtype, int m, int n, int k) {
  for (int i = 0; i < M * SUMS_PITCH; i++) sums[i / SUMS_PITCH][i % SUMS_PITCH] = UNTOUCHED;
  return (dots_args){sums[0], x, w, dtype, m, n, k, SUMS_PITCH, PITCH, PITCH};
}

static void check(const dots_args *a) {
  for (int i = 0; i < M; i++) {
    for (int j = 0; j < SUMS_PITCH; j++) {
      bool is_written = i < a->m && j < a->n;
      double want = is_written && !a->add ? 0 : UNTOUCHED;
      for (int s = 0; is_written && s < a->k; s++) {
        want += half_to_float(a->dtype, x[a->gather ? a->gather[i] : i][s]) *
                half_to_float(a->dtype, w[j][s]);
      }
      assert_true(sums[i][j] == want);
    }
  }
}

static void both_forms_are_exact(void **state) {
  unsigned seed = 1;
  for (int round = 0; round < 200; round++) {
    gk_dtype dtype = round % 2 ? GK_F16 : GK_BF16;
    draw(dtype, 8, &seed);
    int m = 1 + rand_r(&seed) % M, n = 1 + rand_r(&seed) % N;
    dots_args a = problem(dtype, m, n, round % 5 ? DOTS_LANES * (1 + rand_r(&seed) % 20) : K);
    a.add = rand_r(&seed) % 2;
    a.gather = rand_r(&seed) % 2 ? GATHER : NULL;
    run_passes(&a, buffer, round % 4 < 2 ? BEST_PASS(&a) : portable_pass);
    check(&a);
  }
}

// So neither the number of threads nor the other rows of a batch can change a result.
static void check_any_tile(quantized packed, int k) {
  float whole[M][SUMS_PITCH];
  draw(GK_F16, 999, &(unsigned){1});
  dots_args a = problem(GK_F16, M, N, k);
  a.packed = packed;
  cpu_dots(&a, buffer);
  memcpy(whole, sums, sizeof sums);
  for (int m = 1; m <= M; m++) {
    for (int n = 1; n <= N; n++) {
      a = problem(GK_F16, m, n, k);
      a.packed = packed;
      cpu_dots(&a, buffer);
      for (int i = 0; i < m; i++) assert_memory_equal(sums[i], whole[i], (size_t)n * sizeof(float));
    }
  }
}

static void a_sum_has_the_same_bits_in_any_tile(void **state) {
  check_any_tile((quantized){0}, K);
}

static void both_forms_take_weights_in_f32(void **state) {
  static float wide[N][PITCH];
  draw(GK_BF16, 8, &(unsigned){1});
  for (int j = 0; j < N; j++) load_at(wide[j], w[j], GK_BF16, 0, PITCH);
  for (int round = 0; round < 2 * M; round++) {
    dots_args a = problem(GK_BF16, 1 + round / 2, N, K);
    a.w = wide;
    a.is_w_f32 = true;
    run_passes(&a, buffer, round % 2 ? BEST_PASS(&a) : portable_pass);
    check(&a);
  }
}

// ---- Quantised weights ----

enum { MATRIX_ROWS = 131, WIDTH = SPAN + 32, WORDS = 12 };

static _Alignas(16) uint8_t codes[2 * MATRIX_ROWS * WIDTH];
static uint32_t scales[2 * MATRIX_ROWS * WORDS];

// Two matrices of any codes, and scales near 1. With `has_nan`, a few of either are NaN.
static quantized draw_codes(gk_dtype format, int k, bool has_nan, unsigned *seed) {
  for (size_t i = 0; i < sizeof codes; i++) {
    codes[i] = (uint8_t)rand_r(seed);
    if ((codes[i] & 0x7F) == 0x7F && (!has_nan || rand_r(seed) % 40)) codes[i]--;
  }
  for (size_t i = 0; i < sizeof scales / sizeof *scales; i++) {
    uint32_t bits = (uint32_t)rand_r(seed);
    scales[i] =
        format == GK_MXFP4 ? 0x7C7C7C7C + (bits & 0x07070707) : 0x3E000000 + bits % (1 << 25);
    if (has_nan && rand_r(seed) % 50 == 0) scales[i] |= 0xFFFF0000;
  }
  return (quantized){codes, scales, format, MATRIX_ROWS, k};
}

static float element_of(const quantized *q, int64_t row, int col) {
  return quantized_element(q, row / MATRIX_ROWS, (int32_t)(row % MATRIX_ROWS), col);
}

static void check_quantized(const dots_args *a) {
  for (int i = 0; i < a->m; i++) {
    for (int j = 0; j < a->n; j++) {
      double want = 0, terms = 0;
      for (int s = 0; s < a->k; s++) {
        double term =
            half_to_float(a->dtype, x[i][s]) * element_of(&a->packed, a->first_row + j, s);
        want += term;
        terms += fabs(term);
      }
      assert_true(isnan(want) ? isnan(sums[i][j]) : fabs(sums[i][j] - want) <= 1e-6 * terms);
    }
  }
}

static const gk_dtype FORMATS[] = {GK_FP8, GK_FP8_ROWS, GK_MXFP4};

// The rows cross the end of a block, and that of a matrix.
static void both_forms_follow_the_formats(void **state) {
  unsigned seed = 1;
  draw(GK_BF16, 8, &seed);
  for (int round = 0; round < 90; round++) {
    gk_dtype format = FORMATS[round % 3];
    int unit = format != GK_MXFP4 && round % 7 < 2 ? DOTS_LANES : CODES_STEP;
    int m = 1 + rand_r(&seed) % M, k = round % 5 ? unit * (1 + rand_r(&seed) % 12) : WIDTH;
    dots_args a = problem(GK_BF16, m, N - rand_r(&seed) % 6, k);
    a.packed = draw_codes(format, k, round % 4 == 0, &seed);
    a.first_row = 120;
    run_passes(&a, buffer, portable_pass);
    check_quantized(&a);
    cpu_dots(&a, buffer);
    check_quantized(&a);

    float row[WIDTH];
    for (int j = 0; j < 2 * MATRIX_ROWS; j += 9) {
      load_quantized_span(row, &a.packed, j, 0, k - 3);
      for (int s = 0; s < k - 3; s++) {
        float want = element_of(&a.packed, j, s);
        assert_true(isnan(want) ? isnan(row[s]) : float_bits(row[s]) == float_bits(want));
      }
    }
  }
}

static void a_quantized_sum_has_the_same_bits_in_any_tile(void **state) {
  for (int i = 0; i < 3; i++)
    check_any_tile(draw_codes(FORMATS[i], WIDTH, false, &(unsigned){1}), WIDTH);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(both_forms_are_exact),
      cmocka_unit_test(a_sum_has_the_same_bits_in_any_tile),
      cmocka_unit_test(both_forms_take_weights_in_f32),
      cmocka_unit_test(both_forms_follow_the_formats),
      cmocka_unit_test(a_quantized_sum_has_the_same_bits_in_any_tile),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
