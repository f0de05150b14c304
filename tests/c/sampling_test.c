// The noise and the masses of gk_sample, in the tails that no test by drawing could reach.
#include "ops/sampling/cutoff.h"
#include "support.h"

static void check_noise(uint32_t word) {
  double exact = -log(-log1p(-(word + 0.5) * 0x1p-32));
  float noise = gumbel_noise(word);
  if (!(fabs(noise - exact) < 2e-6 && noise < noise_bound(word) - 1e-3F)) {
    fail_msg("word %u has the noise %.9g, not %.9g, and the bound %.9g", word, noise, exact,
             noise_bound(word));
  }
}

static void the_noise_is_gumbel_to_both_ends_and_under_its_bound(void **state) {
  for (uint64_t word = 0; word <= UINT32_MAX; word += 1 + word / 10000) {
    check_noise((uint32_t)word);
    check_noise(~(uint32_t)word);
  }
}

static void a_token_that_is_left_out_could_not_have_won(void **state) {
  assert_true(LEAST_LOG_WEIGHT + gumbel_noise(0) < gumbel_noise(UINT32_MAX));
}

static void masses_are_exponentials_and_never_0(void **state) {
  const int steps = 100000;
  for (int step = 0; step <= steps; step++) {
    float z = LEAST_LOG_WEIGHT * ((float)step / (float)steps);
    double exact = ldexp(exp((double)z), MASS_BITS);
    assert_true(mass_of(z) > 0 && fabs((double)mass_of(z) - exact) < 1 + 4e-7 * exact);
  }
  assert_int_equal(mass_of(0), UINT64_C(1) << MASS_BITS);
}

static void options_may_be_null(void **state) {
  gk_context *cx = *state;
  gk_tensor *logits = new_floats(cx, CPU, SHAPE(3), FLOATS(-INFINITY, -INFINITY, 2)), *ids = NULL;
  int64_t id;
  OK(gk_sample(cx, logits, 1, NULL, &ids));
  OK(gk_tensor_read(cx, ids, &id, sizeof id));
  assert_int_equal(id, 2);
  RELEASE(logits, ids);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(the_noise_is_gumbel_to_both_ends_and_under_its_bound),
      cmocka_unit_test(a_token_that_is_left_out_could_not_have_won),
      cmocka_unit_test(masses_are_exponentials_and_never_0),
      CONTEXT_TEST(options_may_be_null),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
