// The optimisers' options for single parameters, and row-sparse gradients.
#include <math.h>

#include "support.h"

static gk_tensor *zeros(gk_context *cx, gk_dtype dtype, gk_shape shape) {
  gk_tensor *t;
  OK(gk_empty(cx, CPU, dtype, shape, &t));
  OK(gk_fill(cx, t, gk_integer(0)));
  return t;
}

static void each_parameter_may_have_a_rate_and_a_decay(void **state) {
  gk_context *cx = *state;
  gk_tensor *lr = new_floats(cx, CPU, (gk_shape){0}, FLOATS(0.5F));
  gk_tensor *own_lr = new_floats(cx, CPU, (gk_shape){0}, FLOATS(2));
  gk_tensor *grad = new_floats(cx, CPU, SHAPE(1), FLOATS(1));
  gk_optimizer_state shared = {lr, zeros(cx, GK_I64, (gk_shape){0})};
  gk_parameter list[] = {{new_floats(cx, CPU, SHAPE(1), FLOATS(8)), grad},
                         {new_floats(cx, CPU, SHAPE(1), FLOATS(8)), grad}};
  gk_sgd_options options = {.lrs = (const gk_tensor *[]){NULL, own_lr},
                            .weight_decays = (const double[]){0.25, -1}};
  FAILS(gk_sgd_step(cx, list, 2, &shared, &options), GK_ERROR_ARGUMENT,
        "weight_decay must be finite and at least 0, got -1 (parameter 2 of 2)");
  options.weight_decays = (const double[]){0.25, 0};
  OK(gk_sgd_step(cx, list, 2, &shared, &options));
  assert_floats(cx, list[0].value, FLOATS(6.5F));
  assert_floats(cx, list[1].value, FLOATS(6));
  assert_int_equal(*(int64_t *)gk_tensor_data(shared.step), 1);
  RELEASE(lr, own_lr, grad, shared.step, list[0].value, list[1].value);
}

// The NaN would make the norm NaN, and the step would be skipped.
static void a_row_without_a_flag_is_never_read(void **state) {
  gk_context *cx = *state;
  gk_tensor *lr = new_floats(cx, CPU, (gk_shape){0}, FLOATS(1));
  gk_optimizer_state shared = {lr, zeros(cx, GK_I64, (gk_shape){0})};
  gk_parameter p = {new_floats(cx, CPU, SHAPE(3, 1), FLOATS(8, 8, 8)),
                    new_floats(cx, CPU, SHAPE(3, 1), FLOATS(0, NAN, 2))};
  gk_tensor *touched = zeros(cx, GK_BOOL, SHAPE(3)), *ids = zeros(cx, GK_I32, SHAPE(2));
  int32_t *second_id = (int32_t *)gk_tensor_data(ids) + 1;
  *second_id = 3;
  assert_int_not_equal(gk_mark_rows(cx, touched, ids), GK_OK);
  *second_id = 2;
  OK(gk_mark_rows(cx, touched, ids));
  assert_memory_equal(gk_tensor_data(touched), "\1\0\1", 3);

  gk_sgd_options options = {.weight_decay = 0.5, .clip = 1, .touched = (const gk_tensor *[]){ids}};
  FAILS(gk_sgd_step(cx, &p, 1, &shared, &options), GK_ERROR_ARGUMENT, "touched must be");
  options.touched = (const gk_tensor *[]){touched};
  OK(gk_sgd_step(cx, &p, 1, &shared, &options));
  assert_floats(cx, p.value, FLOATS(8, 8, 3));

  OK(gk_zero_rows(cx, p.grad, touched));
  const float *grad = gk_tensor_data(p.grad);
  assert_true(isnan(grad[1]) && grad[2] == 0);
  assert_memory_equal(gk_tensor_data(touched), "\0\0\0", 3);
  RELEASE(lr, shared.step, p.value, p.grad, touched, ids);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      CONTEXT_TEST(each_parameter_may_have_a_rate_and_a_decay),
      CONTEXT_TEST(a_row_without_a_flag_is_never_read),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
