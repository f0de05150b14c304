// gk inside a host's allocator, and on a GPU inside its streams and graphs. The host's side of
// those calls the driver, which is loaded at run time.
#include <dlfcn.h>
#include <unistd.h>

#include "support.h"

#define GPU ((gk_device){GK_CUDA, 0})

// ---- The allocator ----

typedef struct {
  int live, taken, budget;
  size_t skew;
} pool;

static void *take(void *data, const gk_allocation *request, void **owner) {
  pool *p = data;
  if (p->taken == p->budget || posix_memalign(owner, 64, request->bytes + p->skew)) return NULL;
  size_t exact = request->shape ? gk_dtype_size(request->dtype) : request->bytes;
  for (int i = 0; request->shape && i < request->shape->rank; i++) exact *= request->shape->size[i];
  assert_int_equal(request->bytes, exact);
  p->live++, p->taken++;
  return (char *)*owner + p->skew;
}

static void give(void *data, void *memory, void *owner) {
  pool *p = data;
  assert_ptr_equal(memory, (char *)owner + p->skew);
  p->live--;
  free(owner);
}

static void tensors_go_back_to_the_allocator_that_made_them(void **state) {
  gk_context *cx = *state;
  pool p = {.budget = -1};
  gk_tensor *own = new_floats(cx, CPU, SHAPE(2), FLOATS(1, 2)), *y = NULL;
  OK(gk_set_allocator(cx, CPU, &(gk_allocator_options){take, give, &p}));
  OK(gk_unary(cx, GK_NEG, own, &y, NULL));
  assert_floats(cx, y, FLOATS(-1, -2));
  assert_int_equal(p.live, 1);
  RELEASE(own);
  assert_int_equal(p.live, 1);

  OK(gk_set_allocator(cx, CPU, NULL));
  RELEASE(new_floats(cx, CPU, SHAPE(1), FLOATS(1)), y);
  assert_true(p.live == 0 && p.taken == 1);
  gk_memory_info memory;
  OK(gk_trim_memory(cx, CPU));
  OK(gk_memory(cx, CPU, &memory));
  assert_true(memory.live == 0 && memory.reserved == 0);
}

static gk_status attend(gk_context *cx, const gk_tensor *x, const gk_layout *layout,
                        gk_tensor **y) {
  return gk_attention(cx, x, x, x, layout, NULL, y, NULL);
}

static gk_layout *causal(gk_context *cx, int64_t rows) {
  gk_layout *layout;
  OK(gk_layout_dilated(cx, (gk_layout_shape){1, rows, rows, 32}, rows, 0, 1, 0, &layout));
  return layout;
}

static void any_allocation_may_fail_and_no_table_stays_with_the_host(void **state) {
  gk_context *cx = *state;
  gk_tensor *x = NULL, *y = NULL, *other = NULL;
  OK(gk_randn(cx, CPU, GK_F32, SHAPE(1, 2, 70, 8), &x));
  pool p = {0};
  OK(gk_set_allocator(cx, CPU, &(gk_allocator_options){take, give, &p}));
  gk_layout *layout = causal(cx, 70);
  for (; attend(cx, x, layout, &y) != GK_OK; p = (pool){.budget = p.budget + 1}) {
    assert_non_null(strstr(gk_last_error(cx), "attention: out of memory on cpu"));
    assert_int_equal(p.live, 0);
  }
  assert_true(p.budget > 1 && p.live == 1);

  p.budget = p.taken + 1;  // for the result
  OK(gk_set_allocator(cx, CPU,
                      &(gk_allocator_options){take, give, &p, .min_temporary_bytes = SIZE_MAX}));
  OK(attend(cx, x, layout, &other));
  assert_int_equal(p.live, 2);
  RELEASE(x, y, other);
  gk_layout_release(layout);
}

static void wrong_allocators_and_limits_are_reported(void **state) {
  gk_context *cx = *state;
  gk_tensor *t;
  pool p = {.budget = -1, .skew = 8};
  FAILS(gk_set_allocator(cx, CPU, &(gk_allocator_options){take}), GK_ERROR_ARGUMENT,
        "release is missing");
  FAILS(gk_set_allocator(cx, (gk_device){GK_CPU, 1}, NULL), GK_ERROR_ARGUMENT, "index 1");
  OK(gk_set_allocator(cx, CPU, &(gk_allocator_options){take, give, &p}));
  FAILS(gk_empty(cx, CPU, GK_F32, SHAPE(4), &t), GK_ERROR_MEMORY, "must align memory to 64 bytes");
  assert_int_equal(p.live, 0);
  p = (pool){.budget = -1};
  gk_set_memory_ceiling(cx, 4096);
  FAILS(gk_empty(cx, CPU, GK_F32, SHAPE(4096), &t), GK_ERROR_MEMORY, "out of memory on cpu");
  assert_int_equal(p.taken, 0);
}

// ---- Streams and graphs ----

// Every argument of these functions fits a register.
#define CU(name, a, b, c) call_driver(name, (uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c))

static void call_driver(const char *name, uintptr_t a, uintptr_t b, uintptr_t c) {
  int (*function)(uintptr_t, uintptr_t, uintptr_t);
  *(void **)&function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  int error = function(a, b, c);
  if (error) fail_msg("%s gave error %d", name, error);
}

static void *new_stream(void) {
  void *stream;
  CU("cuStreamCreate", &stream, 1 /* does not block */, 0);
  return stream;
}

static void work_keeps_its_order_across_streams(void **state) {
  gk_context *cx = *state;
  need_gpu(cx);
  void *own, *streams[] = {new_stream(), NULL, new_stream()};
  OK(gk_get_stream(cx, GPU, &own));
  gk_tensor *x = new_floats(cx, GPU, SHAPE(1, 1), FLOATS(0));
  gk_tensor *two = new_floats(cx, GPU, SHAPE(1, 1), FLOATS(2));
  for (int i = 0; i < 3; i++) {
    OK(gk_set_stream(cx, GPU, streams[i]));
    OK(gk_timer_start(cx, GPU, 0.03 - 0.01 * i));  // left alone, the later streams would win
    OK(gk_update(cx, GK_ADD, x, gk_number_operand(gk_real(i + 1))));
    OK(gk_matmul(cx, x, two, NULL, &x, NULL));
  }
  OK(gk_set_stream(cx, GPU, own));
  assert_floats(cx, x, FLOATS(22));
  RELEASE(x, two);
  CU("cuStreamDestroy_v2", streams[0], 0, 0);
  CU("cuStreamDestroy_v2", streams[2], 0, 0);
}

static void assert_equal_tensors(gk_context *cx, const gk_tensor *got, const gk_tensor *wanted) {
  size_t bytes = gk_tensor_nbytes(wanted);
  float *values = test_malloc(bytes);
  OK(gk_tensor_read(cx, wanted, values, bytes));
  assert_floats(cx, got, values, bytes);
  test_free(values);
}

// One layout has its tables before the capture, and the other gets them in it. Both are gone, and
// their memory has had every chance to be reused, before the graph runs.
static void the_hosts_graph_keeps_what_it_needs(void **state) {
  gk_context *cx = *state;
  need_gpu(cx);
  void *own, *stream = new_stream(), *graph, *runnable;
  OK(gk_get_stream(cx, GPU, &own));
  gk_layout *warm = causal(cx, 200), *cold = causal(cx, 200);
  gk_tensor *x = NULL, *once = NULL, *wanted = NULL, *inner = NULL, *y = NULL;
  OK(gk_randn(cx, GPU, GK_F32, SHAPE(1, 2, 200, 32), &x));
  OK(attend(cx, x, warm, &once));
  OK(attend(cx, once, warm, &wanted));
  OK(gk_set_stream(cx, GPU, stream));
  OK(gk_sync(cx));

  CU("cuStreamBeginCapture_v2", stream, 0 /* the strictest mode */, 0);
  OK(attend(cx, x, warm, &inner));
  OK(attend(cx, inner, cold, &y));
  FAILS(gk_sync(cx), GK_ERROR_CAPTURE, "cannot be captured");
  CU("cuStreamEndCapture", stream, &graph, 0);
  CU("cuGraphInstantiateWithFlags", &runnable, graph, 0);
  CU("cuGraphDestroy", graph, 0, 0);

  OK(attend(cx, once, cold, &once));  // the tables that only the graph uploads will not do
  assert_equal_tensors(cx, once, wanted);
  gk_layout_release(warm);
  gk_layout_release(cold);
  RELEASE(x, once, inner);
  gk_tensor *others[64] = {0};
  for (int i = 0; i < 64; i++) {
    OK(gk_randn(cx, GPU, GK_F32, SHAPE(i % 2 ? 64 : 2 * 200 * 32), &others[i]));
  }
  CU("cuGraphLaunch", runnable, stream, 0);
  assert_equal_tensors(cx, y, wanted);
  release_all(others, 64);
  RELEASE(y, wanted);

  assert_true(gk_live_bytes(cx) > 0);
  CU("cuGraphExecDestroy", runnable, 0, 0);
  for (int waited = 0; gk_live_bytes(cx) > 0 && waited < 10000; waited++) usleep(1000);
  OK(gk_set_stream(cx, GPU, own));
  CU("cuStreamDestroy_v2", stream, 0, 0);
}

static void square(gk_context *cx, gk_tensor *x) {
  OK(gk_matmul(cx, x, x, NULL, &x, NULL));
}

static void other_contexts_may_come_and_go_during_a_capture(void **state) {
  gk_context *cx = *state, *other;
  need_gpu(cx);
  gk_tensor *x = new_floats(cx, GPU, SHAPE(1, 1), FLOATS(3));
  gk_graph *graph;
  OK(gk_capture_begin(cx, GPU));
  for (int turn = 0; turn < 2; turn++) {
    OK(gk_context_spawn(cx, &other));
    gk_tensor *y = new_floats(other, GPU, SHAPE(1, 1), FLOATS(2));
    square(other, y);
    assert_floats(other, y, FLOATS(4));
    RELEASE(y);
    gk_context_release(other);
    square(cx, x);
  }
  OK(gk_capture_end(cx, &graph));
  OK(gk_graph_launch(cx, graph));
  assert_floats(cx, x, FLOATS(81));
  gk_graph_release(graph);
  RELEASE(x);
}

static void polling_reports_a_wrong_value_once(void **state) {
  gk_context *cx = *state;
  OK(gk_poll(cx, GPU));
  need_gpu(cx);
  gk_tensor *ids = NULL;
  gk_groups *groups;
  void *stream;
  OK(gk_arange(cx, GPU, GK_I64, 5, &ids));
  OK(gk_groups_create(cx, ids, 4, &groups));
  OK(gk_get_stream(cx, GPU, &stream));
  CU("cuStreamSynchronize", stream, 0, 0);
  FAILS(gk_poll(cx, GPU), GK_ERROR_DATA, "holds 4, outside 0 .. 3");
  OK(gk_poll(cx, GPU));
  gk_groups_release(groups);
  RELEASE(ids);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      CONTEXT_TEST(tensors_go_back_to_the_allocator_that_made_them),
      CONTEXT_TEST(any_allocation_may_fail_and_no_table_stays_with_the_host),
      CONTEXT_TEST(wrong_allocators_and_limits_are_reported),
      CONTEXT_TEST(work_keeps_its_order_across_streams),
      CONTEXT_TEST(the_hosts_graph_keeps_what_it_needs),
      CONTEXT_TEST(other_contexts_may_come_and_go_during_a_capture),
      CONTEXT_TEST(polling_reports_a_wrong_value_once),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
