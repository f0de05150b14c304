// What only a C host sees of products and optimisers: destinations, defaults, failed allocations,
// and the OpenBLAS that it shares with gk.
#include <dlfcn.h>

#include "support.h"

static void a_product_may_replace_its_operand(void **state) {
  gk_context *cx = *state;
  gk_tensor *a = new_floats(cx, CPU, SHAPE(2, 2), FLOATS(1, 2, 3, 4));
  OK(gk_matmul(cx, a, a, NULL, &a, NULL));
  assert_memory_equal(gk_tensor_data(a), ((float[]){7, 10, 15, 22}), 4 * sizeof(float));
  gk_tensor_release(a);
}

static void the_host_keeps_its_openblas_threads(void **state) {
  gk_context *cx = *state;
  void *library = dlopen("libopenblas.so.0", RTLD_LAZY | RTLD_NODELETE);
  assert_non_null(library);
  void (*set_threads)(int) = (void (*)(int))dlsym(library, "openblas_set_num_threads");
  int (*get_threads)(void) = (int (*)(void))dlsym(library, "openblas_get_num_threads");
  set_threads(2);
  int chosen = get_threads();
  gk_tensor *a = new_floats(cx, CPU, SHAPE(2), FLOATS(3, 4)), *y = NULL;
  OK(gk_matmul(cx, a, a, NULL, &y, NULL));
  assert_float_equal(*(float *)gk_tensor_data(y), 25, 0);
  assert_int_equal(get_threads(), chosen);
  gk_tensor_release(a);
  gk_tensor_release(y);
  dlclose(library);
}

static void a_step_is_all_or_nothing(void **state) {
  gk_context *cx = *state;
  gk_tensor *stored = new_floats(cx, CPU, SHAPE(2, 2), FLOATS(1, 1, 1, 1));
  gk_tensor *lr = new_floats(cx, CPU, (gk_shape){0}, FLOATS(0.25F)), *step;
  OK(gk_empty(cx, CPU, GK_I64, (gk_shape){0}, &step));
  OK(gk_fill(cx, step, gk_integer(0)));
  gk_optimizer_state shared = {lr, step};
  gk_parameter p = {.grad = new_floats(cx, CPU, SHAPE(2, 2), FLOATS(1, -2, 3, 4)),
                    .momentum = new_floats(cx, CPU, SHAPE(2, 2), FLOATS(0, 0, 0, 0))};
  OK(gk_transpose(cx, stored, 0, 1, &p.value));
  const float *values = gk_tensor_data(stored);

  FAILS(gk_adamw_step(cx, &p, 1, &shared, NULL), GK_ERROR_ARGUMENT,
        "AdamW: variance is missing (parameter 1 of 1)");
  FAILS(gk_sgd_step(cx, &p, 1, &shared, &(gk_sgd_options){.momentum = 1}), GK_ERROR_ARGUMENT,
        "SGD: momentum must be at least 0 and below 1, got 1");
  p.variance = new_floats(cx, CPU, SHAPE(2, 2), FLOATS(0, 0, 0, 0));
  int failures = 0;
  for (size_t limit = gk_live_bytes(cx);; limit += 8, failures++) {
    OK(gk_set_memory_limit(cx, CPU, limit));
    gk_status status = gk_adamw_step(cx, &p, 1, &shared, &(gk_adamw_options){.clip = 1});
    if (status == GK_OK) break;
    assert_int_equal(status, GK_ERROR_MEMORY);
    assert_float_equal(values[0], 1, 0);
  }
  assert_true(failures > 0);
  assert_int_equal(*(int64_t *)gk_tensor_data(step), 1);
  assert_float_equal(values[1], 0.75, 1e-6);
  assert_float_equal(values[2], 1.25, 1e-6);

  gk_tensor *all[] = {stored, lr, step, p.value, p.grad, p.momentum, p.variance};
  for (size_t i = 0; i < sizeof all / sizeof(gk_tensor *); i++) gk_tensor_release(all[i]);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      CONTEXT_TEST(a_product_may_replace_its_operand),
      CONTEXT_TEST(the_host_keeps_its_openblas_threads),
      CONTEXT_TEST(a_step_is_all_or_nothing),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
