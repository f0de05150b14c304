// Sparse tensors through the C interface.
#include "support.h"

// {{1, 2, 0}, {0, 4, 5}} in blocks of 2: two partial blocks.
static gk_sparse *new_example(gk_context *cx) {
  gk_tensor *x = new_floats(cx, CPU, SHAPE(2, 3), FLOATS(1, 2, 3, 9, 4, 5));
  gk_tensor *mask = new_floats(cx, CPU, SHAPE(2, 3), FLOATS(1, 1, 0, 0, 1, 1));
  gk_layout *layout;
  gk_sparse *s;
  OK(gk_layout_from_mask(cx, mask, 2, &layout));
  OK(gk_sparse_from_dense(cx, x, layout, &s, NULL));
  gk_layout_release(layout);
  RELEASE(x, mask);
  return s;
}

static void a_gradient_is_sparse_or_goes_to_packed_blocks(void **state) {
  gk_context *cx = *state;
  gk_sparse *s = new_example(cx), *y;
  gk_saved *saved;
  OK(gk_sparse_binary(cx, GK_MUL, (gk_sparse_operand){s}, (gk_sparse_operand){s}, &y, &saved));
  assert_true(gk_saved_grad_is_sparse(saved, 1));
  gk_tensor *packed = new_floats(cx, CPU, SHAPE(2, 2, 2), FLOATS(9, 9, 9, 9, 9, 9, 9, 9));
  gk_grad grads[2] = {{0}, {packed, GK_GRAD_WRITE}};
  const gk_tensor *dense_dy = packed;
  FAILS(gk_backward(cx, saved, &dense_dy, 1, grads, 2), GK_ERROR_ARGUMENT, "dy must be sparse");
  OK(gk_sparse_backward(cx, saved, s, grads, 2));
  assert_null(grads[0].tensor);
  assert_null(grads[1].sparse);
  assert_floats(cx, gk_sparse_blocks(grads[0].sparse), FLOATS(1, 4, 0, 16, 0, 0, 25, 0));
  assert_floats(cx, packed, FLOATS(1, 4, 0, 16, 0, 0, 25, 0));
  gk_saved_release(saved);
  gk_sparse_release(grads[0].sparse);
  gk_sparse_release(y);
  gk_sparse_release(s);
  RELEASE(packed);
}

static void a_retained_one_outlives_its_first_owner(void **state) {
  gk_context *cx = *state;
  gk_sparse *s = new_example(cx), *kept = gk_sparse_retain(s);
  gk_sparse_release(s);
  assert_floats(cx, gk_sparse_blocks(kept), FLOATS(1, 2, 0, 4, 0, 0, 5, 0));
  gk_sparse_release(kept);
}

static void packed_blocks_are_a_factor(void **state) {
  gk_context *cx = *state;
  gk_sparse *s = new_example(cx);
  gk_tensor *blocks = new_floats(cx, CPU, SHAPE(2, 2, 2), FLOATS(1, 2, 9, 4, 9, 9, 5, 9));
  gk_tensor *x = new_floats(cx, CPU, SHAPE(3, 1), FLOATS(1, 10, 100)), *y = NULL;
  gk_sparse_factor a = {.blocks = blocks, .layout = gk_sparse_layout(s)}, b = {.dense = x};
  gk_saved *saved;
  OK(gk_sparse_matmul(cx, a, b, NULL, &y, NULL, &saved));
  assert_floats(cx, y, FLOATS(21, 540));
  gk_grad grads[2] = {{0}, {.mode = GK_GRAD_SKIP}};
  const gk_tensor *dy = y;
  OK(gk_backward(cx, saved, &dy, 1, grads, 2));
  assert_floats(cx, grads[0].tensor, FLOATS(21, 210, 0, 5400, 0, 0, 54000, 0));
  a.blocks = x;
  FAILS(gk_sparse_matmul(cx, a, b, NULL, &y, NULL, NULL), GK_ERROR_ARGUMENT, "shape [2, 2, 2]");
  a.layout = NULL;
  FAILS(gk_sparse_matmul(cx, a, b, NULL, &y, NULL, NULL), GK_ERROR_ARGUMENT, "layout is missing");
  a.sparse = s;
  FAILS(gk_sparse_matmul(cx, a, b, NULL, &y, NULL, NULL), GK_ERROR_ARGUMENT, "only one of");
  gk_saved_release(saved);
  gk_sparse_release(s);
  RELEASE(blocks, x, y, grads[0].tensor);
}

static void missing_arguments_are_errors(void **state) {
  gk_context *cx = *state;
  gk_sparse *s = new_example(cx), *y = NULL;
  FAILS(gk_sparse_transpose(cx, NULL, &y, NULL), GK_ERROR_ARGUMENT, "s is missing");
  FAILS(gk_sparse_adapt(cx, s, NULL, &y, NULL), GK_ERROR_ARGUMENT, "layout is missing");
  FAILS(gk_sparse_unary(cx, GK_EXP, s, NULL, NULL), GK_ERROR_ARGUMENT, "nowhere to go");
  FAILS(gk_sparse_unary(cx, GK_EXP, NULL, &y, NULL), GK_ERROR_ARGUMENT, "no operand is a sparse");
  assert_null(y);
  gk_sparse_release(s);
}

// The forward and backward passes of tile(s) squared. Only the gradient outlives them.
static gk_status square_tiles(gk_context *cx, const gk_sparse *s, gk_grad *ds) {
  gk_sparse *tiled = NULL, *y = NULL;
  gk_saved *tiling = NULL, *squaring = NULL;
  gk_grad grads[2] = {0};
  gk_status status = gk_sparse_tile(cx, s, (int64_t[]){1, 2, 2}, &tiled, &tiling);
  gk_sparse_operand operand = {tiled};
  if (status == GK_OK) status = gk_sparse_binary(cx, GK_MUL, operand, operand, &y, &squaring);
  if (status == GK_OK) status = gk_sparse_backward(cx, squaring, tiled, grads, 2);
  if (status == GK_OK) status = gk_sparse_backward(cx, tiling, grads[0].sparse, ds, 1);
  gk_sparse *made[] = {tiled, y, grads[0].sparse, grads[1].sparse};
  for (int i = 0; i < 4; i++) gk_sparse_release(made[i]);
  gk_saved_release(tiling);
  gk_saved_release(squaring);
  return status;
}

static void running_out_anywhere_loses_nothing(void **state) {
  gk_context *cx = *state;
  int failures = 0;
  for (gk_status status = GK_ERROR_MEMORY; status != GK_OK; failures++) {
    gk_sparse *s = new_example(cx);
    gk_grad ds = {0};
    OK(gk_set_memory_limit(cx, CPU, gk_live_bytes(cx) + (size_t)failures * 16));
    status = square_tiles(cx, s, &ds);
    OK(gk_set_memory_limit(cx, CPU, 0));
    if (status == GK_OK) {
      assert_floats(cx, gk_sparse_blocks(ds.sparse), FLOATS(4, 16, 0, 64, 0, 0, 100, 0));
    } else {
      FAILS(status, GK_ERROR_MEMORY, "out of memory");
    }
    gk_sparse_release(ds.sparse);
    gk_sparse_release(s);
    assert_int_equal(gk_live_bytes(cx), 0);
  }
  assert_true(failures > 8);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      CONTEXT_TEST(a_gradient_is_sparse_or_goes_to_packed_blocks),
      CONTEXT_TEST(a_retained_one_outlives_its_first_owner),
      CONTEXT_TEST(packed_blocks_are_a_factor),
      CONTEXT_TEST(missing_arguments_are_errors),
      CONTEXT_TEST(running_out_anywhere_loses_nothing),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
