// The CUDA back end on a mock machine with two GPUs, whose kernels do nothing. The mock follows the
// runtime's manual: a call that needs a context creates that of the thread's device, which is GPU 0
// until another is set, and a copy from pinned memory happens only when the stream is waited for.
#include "../../c/support.h"

#if __has_include(<cuda_runtime_api.h>)
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "driver.h"

#define GPU(index) ((gk_device){GK_CUDA, index})

// ---- The mock ----

typedef struct {
  int gpu;
  bool is_active;
} context;

enum { UPLOAD_BYTES = 1 << 20 };

static struct {
  context primary[2];
  _Alignas(16) char pinned[UPLOAD_BYTES];
  void *target;  // of the copy from `pinned` that is queued
  int waits;
  int strays;  // calls that ran on another GPU than `expected`
  int expected;
  int events;           // that exist
  int launches;         // each takes a millisecond of the GPU's time
  int event_waits;      // calls of cudaEventSynchronize
  bool refuses_events;  // cudaEventCreate fails

  cudaStream_t waiting;   // the latest stream to wait for an event
  cudaStream_t captured;  // by the host, or NULL
  enum cudaStreamCaptureMode mode;
  int ruinous_calls;  // which that capture does not allow
  void (*graph_is_gone)(void *data), *graph_data;
  atomic_int allocations;  // that exist
} mock;

static context *current(void) {
  void *in_use;
  cuCtxGetCurrent(&in_use);
  return in_use;
}

// The linker sends gk's calls of each function `name` here. Some names are macros.
#define PASTED(name) __wrap_##name
#define MOCK(name) cudaError_t PASTED(name)

MOCK(cudaSetDevice)(int gpu) {
  mock.primary[gpu] = (context){gpu, true};
  return cuCtxSetCurrent(&mock.primary[gpu]);
}

static cudaError_t use_context(void) {
  if (!current()) PASTED(cudaSetDevice)(0);
  mock.strays += current()->gpu != mock.expected;
  return cudaSuccess;
}

static cudaError_t make(void *handle) {
  *(void **)handle = &mock;
  return use_context();
}

static cudaError_t count_allocations(int more) {
  mock.ruinous_calls += mock.captured && mock.mode != cudaStreamCaptureModeRelaxed;
  mock.allocations += more;
  return use_context();
}

// clang-format off
MOCK(cudaGetDeviceCount)(int *count) { *count = 2; return cudaSuccess; }
MOCK(cudaGetDevice)(int *gpu) { *gpu = current() ? current()->gpu : 0; return cudaSuccess; }
MOCK(cudaMalloc)(void **memory, size_t bytes) { *memory = malloc(bytes); return count_allocations(1); }
MOCK(cudaHostAlloc)(void **memory, size_t bytes) { *memory = malloc(bytes); return use_context(); }
MOCK(cudaFree)(void *memory) { free(memory); return count_allocations(-1); }
MOCK(cudaFreeHost)(void *memory) { free(memory); return use_context(); }
MOCK(cudaStreamCreateWithFlags)(cudaStream_t *stream) { return make(stream); }
MOCK(cudaStreamEndCapture)(cudaStream_t stream, cudaGraph_t *graph) { return make(graph); }
MOCK(cudaGraphInstantiate)(cudaGraphExec_t *graph) { return make(graph); }
MOCK(cudaStreamBeginCapture)(void) { return use_context(); }
MOCK(cudaGraphDestroy)(void) { return use_context(); }
MOCK(cudaGraphExecDestroy)(void) { return use_context(); }
MOCK(cudaStreamDestroy)(void) { return use_context(); }
MOCK(cudaMemsetAsync)(void) { return use_context(); }
MOCK(cudaFuncSetAttribute)(void) { return use_context(); }
MOCK(cudaLaunchKernelExC)(void) { mock.launches++; return use_context(); }
MOCK(cudaEventSynchronize)(void) { mock.event_waits++; return use_context(); }
MOCK(cudaStreamWaitEvent)(cudaStream_t stream) { mock.waiting = stream; return use_context(); }
MOCK(cudaGraphRetainUserObject)(void) { return use_context(); }
// clang-format on

MOCK(cudaThreadExchangeStreamCaptureMode)(enum cudaStreamCaptureMode *mode) {
  enum cudaStreamCaptureMode before = mock.mode;
  mock.mode = *mode;
  *mode = before;
  return use_context();
}

MOCK(cudaStreamGetCaptureInfo)(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = stream == mock.captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return use_context();
}

MOCK(cudaUserObjectCreate)(cudaUserObject_t *object, void *data, cudaHostFn_t destroy) {
  mock.graph_is_gone = destroy;
  mock.graph_data = data;
  return make(object);
}

// An event is the number of launches before it.
MOCK(cudaEventCreate)(int **event) {
  if (mock.refuses_events) return cudaErrorMemoryAllocation;
  *event = malloc(sizeof **event);
  mock.events++;
  return use_context();
}

MOCK(cudaEventCreateWithFlags)(int **event) {
  return PASTED(cudaEventCreate)(event);
}

MOCK(cudaEventRecord)(int *event) {
  *event = mock.launches;
  return use_context();
}

MOCK(cudaEventElapsedTime)(float *milliseconds, const int *from, const int *to) {
  *milliseconds = (float)(*to - *from);
  return *to < *from ? cudaErrorInvalidValue : use_context();  // one was reused too early
}

MOCK(cudaEventDestroy)(int *event) {
  free(event);
  mock.events--;
  return use_context();
}

MOCK(cudaGetDeviceProperties)(struct cudaDeviceProp *properties) {
  *properties =
      (struct cudaDeviceProp){.major = 8, .multiProcessorCount = 4, .totalGlobalMem = 1 << 30};
  return cudaSuccess;
}

MOCK(cudaPointerGetAttributes)(struct cudaPointerAttributes *memory, const void *address) {
  memory->type = address == mock.pinned ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  return use_context();
}

MOCK(cudaMemcpyAsync)(void *target, const void *source, size_t bytes) {
  if (source == mock.pinned) {
    mock.target = target;
  } else {
    memcpy(target, source, bytes);
  }
  return use_context();
}

MOCK(cudaStreamSynchronize)(cudaStream_t stream) {
  mock.ruinous_calls += mock.captured && stream == mock.captured;
  if (mock.target) memcpy(mock.target, mock.pinned, UPLOAD_BYTES);
  mock.target = NULL;
  mock.waits++;
  return use_context();
}

static int reset(void **state) {
  memset(&mock, 0, sizeof mock);
  cuCtxSetCurrent(NULL);
  unsetenv("GK_DEVICE");
  return setenv("GK_MEMORY_CHECK", "guards", 1);
}

// ---- The tests ----

static void *release_graph(void *graph) {
  gk_graph_release(graph);
  return current();
}

// Works on the default device, with a kernel that takes scratch memory, and releases a graph and
// the context on another thread. No call may leave another context current than it found.
static void work_and_close(gk_context *cx) {
  context *own = current();
  gk_device gpu;
  gk_tensor *x = NULL, *values = NULL, *places = NULL;
  gk_graph *graph;
  assert_int_equal(gk_gpu_count(cx), 2);
  OK(gk_default_device(cx, &gpu));
  OK(gk_empty(cx, gpu, GK_F32, SHAPE(1, 100000), &x));
  OK(gk_topk(cx, x, 5000, 1, &values, &places, NULL));
  assert_ptr_equal(current(), own);
  OK(gk_sync(cx));
  OK(gk_capture_begin(cx, gpu));
  OK(gk_capture_end(cx, &graph));
  RELEASE(x, values, places);
  OK(gk_trim_memory(cx, gpu));
  gk_context_release(cx);
  assert_ptr_equal(current(), own);

  pthread_t thread;
  void *left_current;
  assert_int_equal(pthread_create(&thread, NULL, release_graph, graph), 0);
  assert_int_equal(pthread_join(thread, &left_current), 0);
  assert_null(left_current);
  assert_int_equal(mock.strays, 0);
}

static gk_context *new_context(void) {
  gk_context *cx;
  assert_int_equal(gk_context_create(&cx), GK_OK);
  return cx;
}

static void a_process_on_gpu_1_leaves_gpu_0_alone(void **state) {
  mock.expected = 1;
  gk_context *cx = new_context();
  OK(gk_set_default_device(cx, GPU(1)));
  assert_null(current());
  work_and_close(cx);

  setenv("GK_DEVICE", "cuda:1", 1);
  work_and_close(new_context());
  assert_false(mock.primary[0].is_active);
}

static void a_process_on_the_cpu_counts_gpus_and_opens_none(void **state) {
  setenv("GK_DEVICE", "cpu", 1);
  gk_context *cx = new_context();
  assert_int_equal(gk_gpu_count(cx), 2);
  gk_context_release(cx);
  assert_false(mock.primary[0].is_active || mock.primary[1].is_active);
}

static void the_hosts_own_context_is_put_back(void **state) {
  context own = {0, true};
  cuCtxSetCurrent(&own);
  mock.expected = 1;
  setenv("GK_DEVICE", "cuda:1", 1);
  work_and_close(new_context());
  assert_false(mock.primary[0].is_active);
}

static void the_hosts_context_on_the_same_gpu_is_used(void **state) {
  context own = {1, true};
  cuCtxSetCurrent(&own);
  mock.expected = 1;
  setenv("GK_DEVICE", "cuda:1", 1);
  work_and_close(new_context());
  assert_false(mock.primary[0].is_active || mock.primary[1].is_active);
}

static void only_a_write_from_pinned_memory_waits(void **state) {
  static char pageable[UPLOAD_BYTES];
  gk_context *cx = new_context();
  gk_tensor *t;
  OK(gk_empty(cx, GPU(0), GK_U8, SHAPE(UPLOAD_BYTES), &t));
  OK(gk_tensor_write(cx, t, pageable, UPLOAD_BYTES));
  assert_int_equal(mock.waits, 0);
  memset(mock.pinned, 1, UPLOAD_BYTES);
  OK(gk_tensor_write(cx, t, mock.pinned, UPLOAD_BYTES));
  memset(mock.pinned, 2, UPLOAD_BYTES);
  OK(gk_sync(cx));
  assert_int_equal(((char *)gk_tensor_data(t))[UPLOAD_BYTES - 1], 1);
  RELEASE(t);
  gk_context_release(cx);
}

// Returns a tensor on GPU 1, with a profile running and nothing launched in it.
static gk_tensor *begin_profile(gk_context *cx) {
  gk_tensor *t;
  mock.expected = 1;
  unsetenv("GK_MEMORY_CHECK");  // whose checks are launches too
  OK(gk_empty(cx, GPU(1), GK_F32, SHAPE(64), &t));
  OK(gk_profile_begin(cx));
  mock.waits = mock.launches = 0;
  return t;
}

static void a_profile_reads_the_gpus_clock_and_no_op_waits(void **state) {
  enum { FEW = 1000, MANY = 5000 };
  gk_context *cx = new_context();
  gk_tensor *t = begin_profile(cx);
  int events_of_the_device = mock.events;
  for (int i = 1; i <= MANY; i++) {
    OK(gk_unary(cx, GK_EXP, t, &(gk_tensor *){t}, NULL));
    if (i == FEW) assert_int_equal(mock.event_waits, 0);
  }
  assert_int_equal(mock.waits, 0);
  assert_true(mock.launches >= MANY && mock.events < MANY);  // events are reused
  gk_profile *profile;
  OK(gk_profile_end(cx, &profile));
  const gk_profile_row *row = gk_profile_get_row(profile, 0);
  assert_string_equal(row->name, "exp");
  assert_int_equal(row->calls, MANY);
  assert_int_equal(row->device.index, 1);
  assert_int_equal((int)(row->seconds * 1e3 + 0.5), mock.launches);
  assert_null(gk_profile_get_row(profile, 1));
  assert_int_equal(mock.events, events_of_the_device);
  gk_profile_release(profile);
  RELEASE(t);
  gk_context_release(cx);
  assert_int_equal(mock.strays, 0);
}

static void a_profile_without_events_fails_at_its_end_and_no_op_does(void **state) {
  gk_context *cx = new_context();
  gk_tensor *t = begin_profile(cx);
  OK(gk_unary(cx, GK_EXP, t, &(gk_tensor *){t}, NULL));
  mock.refuses_events = true;
  OK(gk_unary(cx, GK_EXP, t, &(gk_tensor *){t}, NULL));
  gk_profile *profile;
  FAILS(gk_profile_end(cx, &profile), GK_ERROR_MEMORY, "profile: CUDA reports: out of memory");
  assert_null(profile);

  mock.refuses_events = false;
  OK(gk_profile_begin(cx));  // and this one is still running when the context goes
  OK(gk_unary(cx, GK_EXP, t, &(gk_tensor *){t}, NULL));
  RELEASE(t);
  gk_context_release(cx);
  assert_int_equal(mock.events, 0);
}

static char streams[2];
#define HOST_STREAM(index) ((cudaStream_t)&streams[index])

static void a_new_stream_waits_for_the_old_one(void **state) {
  gk_context *cx = new_context();
  for (int turn = 0; turn < 4; turn++) {
    OK(gk_set_stream(cx, GPU(0), HOST_STREAM(turn % 2)));
    assert_ptr_equal(mock.waiting, HOST_STREAM(turn % 2));
  }
  assert_int_equal(mock.waits, 0);

  mock.waiting = NULL;
  mock.captured = HOST_STREAM(0);
  OK(gk_set_stream(cx, GPU(0), HOST_STREAM(0)));
  assert_null(mock.waiting);
  mock.captured = NULL;
  OK(gk_sync(cx));
  assert_ptr_equal(mock.waiting, HOST_STREAM(0));  // once the capture is over
  gk_context_release(cx);
}

static void *exp_of(gk_context *cx, const gk_tensor *x) {
  gk_tensor *y = NULL;
  OK(gk_unary(cx, GK_EXP, x, &y, NULL));
  void *data = gk_tensor_data(y);
  RELEASE(y);
  return data;
}

// The capture has begun before gk first opens the GPU.
static void the_hosts_graph_keeps_gks_memory_and_the_context(void **state) {
  gk_context *cx = new_context();
  gk_tensor *x;
  gk_graph *graph;
  float value;
  mock.captured = HOST_STREAM(0);
  OK(gk_set_stream(cx, GPU(0), mock.captured));
  OK(gk_empty(cx, GPU(0), GK_F32, SHAPE(1), &x));
  void *recorded = exp_of(cx, x);
  FAILS(gk_sync(cx), GK_ERROR_CAPTURE, "sync cannot be captured");
  FAILS(gk_tensor_read(cx, x, &value, sizeof value), GK_ERROR_CAPTURE, "cannot be captured");
  FAILS(gk_timer_start(cx, GPU(0), 0), GK_ERROR_CAPTURE, "time cannot be captured");
  FAILS(gk_capture_begin(cx, GPU(0)), GK_ERROR_CAPTURE, "while the host captures");
  OK(gk_trim_memory(cx, GPU(0)));
  RELEASE(new_floats(cx, CPU, SHAPE(1), FLOATS(1)));
  assert_int_equal(mock.ruinous_calls, 0);

  mock.captured = NULL;
  assert_ptr_not_equal(exp_of(cx, x), recorded);
  OK(gk_sync(cx));
  OK(gk_capture_begin(cx, GPU(0)));
  FAILS(gk_set_stream(cx, GPU(0), HOST_STREAM(1)), GK_ERROR_CAPTURE, "while gk records it");
  OK(gk_capture_end(cx, &graph));
  gk_graph_release(graph);
  RELEASE(x);
  int allocations = mock.allocations;
  gk_context_release(cx);
  assert_int_equal(mock.allocations, allocations);
  mock.graph_is_gone(mock.graph_data);
  while (mock.allocations > 0) sched_yield();
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test_setup(a_process_on_gpu_1_leaves_gpu_0_alone, reset),
      cmocka_unit_test_setup(a_process_on_the_cpu_counts_gpus_and_opens_none, reset),
      cmocka_unit_test_setup(the_hosts_own_context_is_put_back, reset),
      cmocka_unit_test_setup(the_hosts_context_on_the_same_gpu_is_used, reset),
      cmocka_unit_test_setup(only_a_write_from_pinned_memory_waits, reset),
      cmocka_unit_test_setup(a_profile_reads_the_gpus_clock_and_no_op_waits, reset),
      cmocka_unit_test_setup(a_profile_without_events_fails_at_its_end_and_no_op_does, reset),
      cmocka_unit_test_setup(a_new_stream_waits_for_the_old_one, reset),
      cmocka_unit_test_setup(the_hosts_graph_keeps_gks_memory_and_the_context, reset),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
#endif
