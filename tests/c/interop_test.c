// Lent buffers, DLPack, the host's stream and the memory ceiling.
#include "io/dlpack_versioned.h"
#include "support.h"

#define GPU ((gk_device){GK_CUDA, 0})
#define STRIDES(...) ((const int64_t[]){__VA_ARGS__})

static void count_release(void *count) {
  ++*(int *)count;
}

static gk_tensor *lend(gk_context *cx, gk_buffer buffer) {
  gk_tensor *t;
  OK(gk_tensor_from_buffer(cx, &buffer, &t));
  return t;
}

static gk_status negate(gk_context *cx, const gk_tensor *x, gk_tensor **y) {
  return gk_unary(cx, GK_NEG, x, y, NULL);
}

static void a_loan_ends_with_its_last_view(void **state) {
  gk_context *cx = *state;
  float data[] = {1, 2, 3, 4};
  int released = 0;
  gk_tensor *row, *t = lend(cx, (gk_buffer){data, CPU, GK_F32, SHAPE(2, 2),
                                            .release = count_release, .owner = &released});
  assert_ptr_equal(gk_tensor_data(t), data);
  assert_int_equal(gk_live_bytes(cx), sizeof data);
  OK(gk_select(cx, t, 0, 1, &row));
  RELEASE(t);
  assert_int_equal(released, 0);
  assert_floats(cx, row, FLOATS(3, 4));
  RELEASE(row);
  assert_int_equal(released, 1);

  RELEASE(lend(cx, (gk_buffer){NULL, CPU, GK_F32, SHAPE(0, 3), .release = count_release,
                               .owner = &released}));
  assert_int_equal(released, 2);
}

static void results_go_into_strided_buffers(void **state) {
  gk_context *cx = *state;
  float from[] = {1, 2, 3, 4}, to[] = {9, 9, 9, 9, 9, 9};
  gk_tensor *x = lend(cx, (gk_buffer){from, CPU, GK_F32, SHAPE(2, 2), .read_only = true});
  gk_tensor *y = lend(cx, (gk_buffer){to, CPU, GK_F32, SHAPE(2, 2), STRIDES(1, 3)});
  OK(negate(cx, x, &y));
  assert_memory_equal(to, ((float[]){-1, -3, 9, -2, -4, 9}), sizeof to);
  FAILS(negate(cx, y, &x), GK_ERROR_ARGUMENT, "is read-only");
  RELEASE(x, y);
}

static void overlap_is_seen_across_loans(void **state) {
  gk_context *cx = *state;
  gk_tensor *own = new_floats(cx, CPU, SHAPE(2, 2), FLOATS(1, 2, 3, 4));
  gk_buffer same = {gk_tensor_data(own), CPU, GK_F32, SHAPE(2, 2)};
  gk_tensor *straight = lend(cx, same);
  same.strides = STRIDES(1, 2);
  gk_tensor *transposed = lend(cx, same);
  OK(gk_copy(cx, straight, transposed));
  assert_floats(cx, own, FLOATS(1, 3, 2, 4));
  OK(negate(cx, transposed, &own));
  assert_floats(cx, own, FLOATS(-1, -2, -3, -4));
  RELEASE(straight, transposed, own);
}

static void a_sliding_window_is_read_only(void **state) {
  gk_context *cx = *state;
  float data[] = {1, 2, 3};
  gk_tensor *windows = lend(cx, (gk_buffer){data, CPU, GK_F32, SHAPE(2, 2), STRIDES(1, 1)});
  assert_floats(cx, windows, FLOATS(1, 2, 2, 3));
  FAILS(gk_fill(cx, windows, gk_real(0)), GK_ERROR_ARGUMENT, "is read-only");
  RELEASE(windows);
}

static void wrong_buffers_stay_with_the_host(void **state) {
  gk_context *cx = *state;
  float data[4];
  const struct {
    gk_buffer buffer;
    const char *message;
  } cases[] = {
      {{NULL, CPU, GK_F32, SHAPE(2)}, "data is missing"},
      {{(char *)data + 1, CPU, GK_F32, SHAPE(2)}, "is not aligned for f32"},
      {{data, CPU, 99, SHAPE(2)}, "is 99, which is no dtype"},
      {{data, CPU, GK_F32, SHAPE(-2)}, "negative size"},
      {{data, {GK_CPU, 1}, GK_F32, SHAPE(2)}, "there is no device"},
      {{data, CPU, GK_F32, SHAPE(2), STRIDES(-1)}, "axis 0 is -1, which is negative"},
      {{data, CPU, GK_F32, SHAPE(3), STRIDES(INT64_MAX)}, "too large"},
  };
  int released = 0;
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
    gk_buffer buffer = cases[i].buffer;
    buffer.release = count_release;
    buffer.owner = &released;
    gk_tensor *t;
    FAILS(gk_tensor_from_buffer(cx, &buffer, &t), GK_ERROR_ARGUMENT, cases[i].message);
    assert_null(t);
  }
  assert_int_equal(released, 0);
}

static void dlpack_carries_every_dtype_and_strides(void **state) {
  gk_context *cx = *state;
  for (gk_dtype dtype = 0; dtype <= GK_BOOL; dtype++) {
    gk_tensor *t, *view, *back;
    DLManagedTensor *managed;
    OK(gk_empty(cx, CPU, dtype, SHAPE(2, 3), &t));
    OK(gk_transpose(cx, t, 0, 1, &view));
    OK(gk_tensor_to_dlpack(cx, view, &managed));
    assert_int_equal(managed->dl_tensor.dtype.bits, 8 * gk_dtype_size(dtype));
    OK(gk_tensor_from_dlpack(cx, managed, &back));
    assert_int_equal(gk_tensor_dtype(back), dtype);
    assert_ptr_equal(gk_tensor_data(back), gk_tensor_data(t));
    assert_memory_equal(gk_tensor_strides(back), STRIDES(1, 3), 2 * sizeof(int64_t));
    RELEASE(t, view, back);
  }
}

static void dlpack_checks_what_it_is_given(void **state) {
  gk_context *cx = *state;
  float data[] = {1, 2, 3};
  DLManagedTensor managed = {
      {data, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, (int64_t[]){2}, .byte_offset = sizeof(float)}};
  gk_tensor *t;
  OK(gk_tensor_from_dlpack(cx, &managed, &t));
  assert_floats(cx, t, FLOATS(2, 3));
  RELEASE(t);
  managed.dl_tensor.device.device_type = kDLMetal;
  FAILS(gk_tensor_from_dlpack(cx, &managed, &t), GK_ERROR_ARGUMENT, "device type 8");
  managed.dl_tensor.dtype.code = kDLComplex;
  FAILS(gk_tensor_from_dlpack(cx, &managed, &t), GK_ERROR_ARGUMENT, "no dtype of code 5");
  FAILS(gk_tensor_from_dlpack(cx, NULL, &t), GK_ERROR_ARGUMENT, "is missing");
}

// The plain struct gets a copy, which the consumer may write to. The versioned one gets the flag.
static void assert_exported_read_only(gk_context *cx, const gk_tensor *t) {
  DLManagedTensor *plain;
  OK(gk_tensor_to_dlpack(cx, t, &plain));
  assert_memory_equal(plain->dl_tensor.data, ((float[]){1, 2}), 2 * sizeof(float));
  *(float *)plain->dl_tensor.data = 9;
  plain->deleter(plain);

  struct DLManagedTensorVersioned *managed;
  gk_tensor *back;
  OK(gk_tensor_to_dlpack_versioned(cx, t, &managed));
  assert_int_equal(managed->flags, DLPACK_FLAG_BITMASK_READ_ONLY);
  managed->version.major++;
  FAILS(gk_tensor_from_dlpack_versioned(cx, managed, &back), GK_ERROR_ARGUMENT, "major version");
  managed->version.major--;
  OK(gk_tensor_from_dlpack_versioned(cx, managed, &back));
  assert_ptr_equal(gk_tensor_data(back), gk_tensor_data(t));
  assert_floats(cx, back, FLOATS(1, 2));
  FAILS(gk_fill(cx, back, gk_real(0)), GK_ERROR_ARGUMENT, "is read-only");
  RELEASE(back);
}

static void read_only_tensors_leave_by_dlpack(void **state) {
  gk_context *cx = *state, *other;
  float data[] = {1, 7, 2};
  gk_tensor *lent =
      lend(cx, (gk_buffer){data, CPU, GK_F32, SHAPE(2), STRIDES(2), .read_only = true});
  assert_exported_read_only(cx, lent);

  gk_tensor *own = new_floats(cx, CPU, SHAPE(2), FLOATS(1, 2)), *share;
  OK(gk_context_spawn(cx, &other));
  assert_int_equal(gk_tensor_share(other, own, &share), GK_OK);
  assert_exported_read_only(cx, own);
  assert_exported_read_only(other, share);
  RELEASE(lent, share);
  gk_context_release(other);

  struct DLManagedTensorVersioned *managed;
  OK(gk_tensor_to_dlpack_versioned(cx, own, &managed));
  assert_int_equal(managed->flags, 0);
  managed->deleter(managed);
  RELEASE(own);
}

static void the_ceiling_bounds_every_limit(void **state) {
  gk_context *cx = *state;
  gk_tensor *t;
  gk_set_memory_ceiling(cx, 1 << 16);
  FAILS(gk_empty(cx, CPU, GK_U8, SHAPE(1 << 17), &t), GK_ERROR_MEMORY, "out of memory");
  OK(gk_set_memory_limit(cx, CPU, 1 << 20));
  FAILS(gk_empty(cx, CPU, GK_U8, SHAPE(1 << 17), &t), GK_ERROR_MEMORY, "out of memory");
  gk_set_memory_ceiling(cx, 0);
  gk_memory_info memory;
  OK(gk_memory(cx, CPU, &memory));
  assert_int_equal(memory.limit, 1 << 20);
}

static void the_cpu_has_no_stream(void **state) {
  gk_context *cx = *state;
  FAILS(gk_set_stream(cx, CPU, NULL), GK_ERROR_ARGUMENT, "cpu has no streams");
}

// The test's context plays the host, and lends its stream and memory to a guest.
static gk_context *open_guest(gk_context *cx, bool on_default_stream) {
  need_gpu(cx);
  void *stream = NULL;
  if (!on_default_stream) OK(gk_get_stream(cx, GPU, &stream));
  gk_context *guest;
  assert_int_equal(gk_context_create(&guest), GK_OK);
  assert_int_equal(gk_set_stream(guest, GPU, stream), GK_OK);
  return guest;
}

static void a_graph_keeps_a_loan_on_the_hosts_stream(void **state) {
  gk_context *host = *state, *cx = open_guest(host, false);
  gk_tensor *own = new_floats(host, GPU, SHAPE(2), FLOATS(1, 2));
  int released = 0;
  gk_tensor *lent = lend(cx, (gk_buffer){gk_tensor_data(own), GPU, GK_F32, SHAPE(2),
                                         .release = count_release, .owner = &released});
  gk_graph *graph;
  OK(gk_capture_begin(cx, GPU));
  OK(gk_update(cx, GK_MUL, lent, gk_number_operand(gk_real(3))));
  OK(gk_capture_end(cx, &graph));
  RELEASE(lent);
  OK(gk_timer_start(cx, GPU, 0.02));  // on another stream, the host would read too early
  OK(gk_graph_launch(cx, graph));
  assert_floats(host, own, FLOATS(3, 6));
  assert_int_equal(released, 0);
  gk_graph_release(graph);
  assert_int_equal(released, 1);
  gk_context_release(cx);
  assert_floats(host, own, FLOATS(3, 6));  // the stream is still there
  RELEASE(own);
}

static void the_default_stream_serves_too(void **state) {
  gk_context *cx = open_guest(*state, true);
  gk_tensor *t = new_floats(cx, GPU, SHAPE(2), FLOATS(1, 2));
  OK(negate(cx, t, &t));
  assert_floats(cx, t, FLOATS(-1, -2));
  RELEASE(t);
  float on_host[2];
  FAILS(gk_tensor_from_buffer(cx, &(gk_buffer){on_host, GPU, GK_F32, SHAPE(2)}, &t),
        GK_ERROR_ARGUMENT, "is not memory of cuda");
  gk_context_release(cx);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      CONTEXT_TEST(a_loan_ends_with_its_last_view),
      CONTEXT_TEST(results_go_into_strided_buffers),
      CONTEXT_TEST(overlap_is_seen_across_loans),
      CONTEXT_TEST(a_sliding_window_is_read_only),
      CONTEXT_TEST(wrong_buffers_stay_with_the_host),
      CONTEXT_TEST(dlpack_carries_every_dtype_and_strides),
      CONTEXT_TEST(dlpack_checks_what_it_is_given),
      CONTEXT_TEST(read_only_tensors_leave_by_dlpack),
      CONTEXT_TEST(the_ceiling_bounds_every_limit),
      CONTEXT_TEST(the_cpu_has_no_stream),
      CONTEXT_TEST(a_graph_keeps_a_loan_on_the_hosts_stream),
      CONTEXT_TEST(the_default_stream_serves_too),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
