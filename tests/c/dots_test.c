// The CPU's microkernel, in the portable form too, which no op reaches on a CPU with AVX2.
#include "cpu/dots.c"  // NOLINT(bugprone-suspicious-include)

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
    run_passes(&a, buffer, round % 4 < 2 ? BEST_PASS : portable_pass);
    check(&a);
  }
}

// So neither the number of threads nor the other rows of a batch can change a result.
static void a_sum_has_the_same_bits_in_any_tile(void **state) {
  float whole[M][SUMS_PITCH];
  draw(GK_F16, 999, &(unsigned){1});
  dots_args a = problem(GK_F16, M, N, K);
  cpu_dots(&a, buffer);
  memcpy(whole, sums, sizeof sums);
  for (int m = 1; m <= M; m++) {
    for (int n = 1; n <= N; n++) {
      a = problem(GK_F16, m, n, K);
      cpu_dots(&a, buffer);
      for (int i = 0; i < m; i++) assert_memory_equal(sums[i], whole[i], (size_t)n * sizeof(float));
    }
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(both_forms_are_exact),
      cmocka_unit_test(a_sum_has_the_same_bits_in_any_tile),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
