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
  assert_int_equal(gk_saved_grad_count(saved), 4);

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

// One query, whose score is 0 for both keys, and a sink of log 2: the keys weigh 1/4 each.
static void the_lse_has_an_optional_gradient(void **state) {
  gk_context *cx = *state;
  gk_tensor *q = new_floats(cx, CPU, SHAPE(1, 1, 1, 1), FLOATS(0)), *y = NULL, *merged = NULL;
  gk_tensor *kv = new_floats(cx, CPU, SHAPE(1, 1, 2, 1), FLOATS(4, 8));
  gk_tensor *sinks = new_floats(cx, CPU, SHAPE(1), FLOATS(0.69314718F));
  gk_tensor *dlse = new_floats(cx, CPU, SHAPE(1, 1, 1), FLOATS(10));
  gk_saved *saved;
  OK(gk_attention(cx, q, kv, kv, NULL, &(gk_attention_options){.sinks = sinks}, &y, &saved));
  const gk_tensor *lse = gk_saved_tensor(saved, "lse");
  assert_floats(cx, y, FLOATS(3));
  assert_int_equal(gk_saved_result_count(saved), 2);
  assert_int_equal(gk_saved_grad_count(saved), 5);

  gk_grad grads[5] = {{0}};
  OK(gk_backward(cx, saved, (const gk_tensor *[]){y}, 1, grads, 5));
  assert_floats(cx, grads[4].tensor, FLOATS(-4.5F));
  OK(gk_backward(cx, saved, (const gk_tensor *[]){y, dlse}, 2, grads, 5));
  assert_floats(cx, grads[4].tensor, FLOATS(0.5F));
  OK(gk_backward(cx, saved, (const gk_tensor *[]){y, NULL}, 2, grads, 5));
  assert_floats(cx, grads[4].tensor, FLOATS(-4.5F));
  FAILS(gk_backward(cx, saved, (const gk_tensor *[]){NULL, dlse}, 2, grads, 5), GK_ERROR_ARGUMENT,
        "dy is missing");

  const gk_tensor *ys[] = {y, q}, *lses[] = {lse, lse};
  OK(gk_merge_attention(cx, ys, lses, 2, &merged, NULL));
  assert_floats(cx, merged, FLOATS(1.5F));
  FAILS(gk_merge_attention(cx, ys, lses, 0, &merged, NULL), GK_ERROR_ARGUMENT, "got 0");
  FAILS(gk_merge_attention(cx, ys, NULL, 2, &merged, NULL), GK_ERROR_ARGUMENT, "lses is missing");
  for (int i = 0; i < 5; i++) gk_tensor_release(grads[i].tensor);
  gk_saved_release(saved);
  RELEASE(q, kv, sinks, dlse, y, merged);
  OK(gk_trim_memory(cx, CPU));
}

// The layout that a context caches for a NULL one must not keep that context alive.
static void a_context_with_no_owner_caches_no_layout(void **state) {
  gk_context *cx;
  assert_int_equal(gk_context_create(&cx), GK_OK);
  gk_tensor *x = new_floats(cx, CPU, SHAPE(1, 1, 2, 1), FLOATS(1, 2));
  size_t bare = gk_live_bytes(cx);
  OK(gk_attention(cx, x, x, x, NULL, NULL, &x, NULL));
  assert_true(gk_live_bytes(cx) > bare);
  gk_context_release(cx);  // x keeps it alive
  assert_int_equal(gk_live_bytes(cx), bare);
  OK(gk_attention(cx, x, x, x, NULL, NULL, &x, NULL));
  assert_int_equal(gk_live_bytes(cx), bare);
  RELEASE(x);
}

int main(void) {
  const struct CMUnitTest tests[] = {CONTEXT_TEST(a_destination_keeps_its_own_order),
                                     CONTEXT_TEST(the_lse_has_an_optional_gradient),
                                     cmocka_unit_test(a_context_with_no_owner_caches_no_layout)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
