// The bookkeeping of graphs, with no GPU: the CPU gets graph calls that do nothing, so its ops run
// as they are recorded.
#include "layout/layout.h"
#include "runtime/context.h"
#undef SHAPE  // the tests have their own
#include "support.h"

static gk_status begin_nothing(queue *q) {
  return GK_OK;
}

static gk_status end_nothing(queue *q, void **graph) {
  return GK_OK;
}

static gk_status launch_nothing(queue *q, void *graph) {
  return GK_OK;
}

static void lend_graphs(gk_context *cx, backend *table) {
  *table = *cx->devices[0]->backend;
  table->capture_begin = begin_nothing;
  table->capture_end = end_nothing;
  table->graph_launch = launch_nothing;
  cx->devices[0]->backend = cx->devices[0]->allocator.backend = table;
}

static gk_tensor *relu(gk_context *cx, const gk_tensor *x, gk_saved **saved) {
  gk_tensor *y = NULL;
  OK(gk_unary(cx, GK_RELU, x, &y, saved));
  return y;
}

static gk_status backward(gk_context *cx, const gk_saved *saved, const gk_tensor *dy) {
  return gk_backward(cx, saved, &dy, 1, NULL, 0);
}

static void a_replay_overwrites_its_own_results(void **state) {
  static backend table;
  gk_context *cx = *state;
  gk_tensor *x = new_floats(cx, CPU, SHAPE(2), FLOATS(1, 2));
  lend_graphs(cx, &table);
  for (int turn = 0; turn < 3; turn++) {  // later graphs take the blocks of earlier ones
    gk_graph *graph;
    gk_saved *inside, *outside, *of_input;
    OK(gk_capture_begin(cx, CPU));
    RELEASE(relu(cx, x, NULL), relu(cx, x, NULL), relu(cx, x, NULL));
    gk_tensor *y = relu(cx, x, NULL);
    RELEASE(relu(cx, y, &inside));
    OK(gk_capture_end(cx, &graph));
    OK(gk_graph_launch(cx, graph));
    RELEASE(relu(cx, y, &outside), relu(cx, x, &of_input));
    OK(backward(cx, inside, x));
    OK(backward(cx, outside, x));

    OK(gk_graph_launch(cx, graph));
    FAILS(backward(cx, outside, x), GK_ERROR_ARGUMENT, "written to in place");
    OK(backward(cx, of_input, x));
    gk_graph_release(graph);
    gk_saved_release(inside);
    gk_saved_release(outside);
    gk_saved_release(of_input);
    RELEASE(y);
  }
  RELEASE(x);
}

static void a_replay_cannot_write_to_a_shared_tensor(void **state) {
  static backend table;
  gk_context *cx = *state, *guest;
  gk_tensor *x = new_floats(cx, CPU, SHAPE(1), FLOATS(1)), *y = relu(cx, x, NULL), *read, *written;
  gk_graph *graph;
  lend_graphs(cx, &table);
  OK(gk_capture_begin(cx, CPU));
  OK(gk_copy(cx, y, x));
  OK(gk_capture_end(cx, &graph));
  OK(gk_context_spawn(cx, &guest));
  assert_int_equal(gk_tensor_share(guest, x, &read), GK_OK);
  OK(gk_graph_launch(cx, graph));
  assert_int_equal(gk_tensor_share(guest, y, &written), GK_OK);
  FAILS(gk_graph_launch(cx, graph), GK_ERROR_ARGUMENT, "another context shares");
  RELEASE(read, written, x, y);
  OK(gk_graph_launch(cx, graph));
  gk_graph_release(graph);
  gk_context_release(guest);
}

// Writing the layout's grid stands for what each launch would do.
static void a_recorded_layout_is_fetched_after_every_launch(void **state) {
  static backend table;
  gk_context *cx = *state;
  gk_tensor *scores = new_floats(cx, CPU, SHAPE(1, 3), FLOATS(1, 3, 2));
  gk_layout *layout, *first;
  gk_graph *graph;
  lend_graphs(cx, &table);
  table.is_host = false;
  OK(gk_capture_begin(cx, CPU));
  OK(gk_layout_topk(cx, scores, 2, GK_LAYOUT_PER_ROW, (gk_layout_shape){1, 4, 12, 4}, NULL,
                    &layout));
  assert_int_equal(gk_layout_count(layout), -1);
  OK(gk_capture_end(cx, &graph));
  OK(gk_layout_fetch(cx, layout, &first));
  for (int col = 0; col < 3; col++) {
    *(uint32_t *)layout->tables->data = 1U << col;
    OK(gk_graph_launch(cx, graph));
    assert_int_equal(gk_layout_elements(layout), 16);
    assert_true(gk_layout_has(layout, 0, 0, 4 * (int64_t)col));
  }
  assert_true(gk_layout_count(first) == 2 && !gk_layout_has(first, 0, 0, 0));
  gk_graph_release(graph);
  gk_layout_release(layout);
  gk_layout_release(first);
  RELEASE(scores);
}

int main(void) {
  const struct CMUnitTest tests[] = {CONTEXT_TEST(a_replay_overwrites_its_own_results),
                                     CONTEXT_TEST(a_replay_cannot_write_to_a_shared_tensor),
                                     CONTEXT_TEST(a_recorded_layout_is_fetched_after_every_launch)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
