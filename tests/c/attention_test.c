// Attention through the C interface.
#include "support.h"

// Two heads of two tokens, which lie in memory token by token. At a scale of 0 the second token
// gets the mean of v.
static void a_destination_keeps_its_own_order(void **state) {
  gk_context *cx = *state;
  gk_tensor *mask = new_floats(cx, CPU, SHAPE(2, 2), FLOATS(1, 0, 1, 1));
  gk_tensor *tokens = new_floats(cx, CPU, SHAPE(1, 2, 2, 1), FLOATS(2, 20, 4, 40)), *x = NULL;
  gk_layout *layout;
  OK(gk_layout_from_mask(cx, mask, 2, &layout));
  OK(gk_transpose(cx, tokens, 1, 2, &x));
  gk_attention_options options = {.has_scale = true, .scale = 0};
  gk_tensor *y = NULL, *given = new_floats(cx, CPU, SHAPE(1, 2, 2, 1), FLOATS(9, 9, 9, 9));
  gk_saved *saved;
  OK(gk_attention(cx, x, x, x, layout, &options, &y, NULL));
  OK(gk_attention(cx, x, x, x, layout, &options, &given, &saved));
  assert_false(gk_tensor_is_contiguous(y));
  assert_true(gk_tensor_is_contiguous(given));
  assert_floats(cx, y, FLOATS(2, 3, 20, 30));
  assert_floats(cx, given, FLOATS(2, 3, 20, 30));

  gk_tensor *dv = new_floats(cx, CPU, SHAPE(1, 2, 2, 1), FLOATS(9, 9, 9, 9));
  gk_grad grads[3] = {{.mode = GK_GRAD_SKIP}, {.mode = GK_GRAD_SKIP}, {dv}};
  const gk_tensor *dy = x;
  OK(gk_backward(cx, saved, &dy, 1, grads, 3));
  assert_true(gk_tensor_is_contiguous(dv));
  assert_floats(cx, dv, FLOATS(4, 2, 40, 20));

  // A destination may be an input.
  OK(gk_attention(cx, x, x, x, layout, &options, &x, NULL));
  assert_floats(cx, tokens, FLOATS(2, 20, 3, 30));

  options.per = (gk_attention_per)7;
  FAILS(gk_attention(cx, x, x, x, layout, &options, &y, NULL), GK_ERROR_ARGUMENT, "got 7");
  FAILS(gk_attention(cx, x, x, NULL, layout, NULL, &y, NULL), GK_ERROR_ARGUMENT, "v is missing");
  gk_saved_release(saved);
  gk_layout_release(layout);
  RELEASE(mask, tokens, x, y, given, dv);
}

int main(void) {
  const struct CMUnitTest tests[] = {CONTEXT_TEST(a_destination_keeps_its_own_order)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
