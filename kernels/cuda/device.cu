// A GPU as a device: finding and opening it, its memory, stream, timer and graphs, and its table.
#include <stdio.h>
#include <stdlib.h>

#include "common/symbol.h"
#include "cuda/cuda.cuh"

gk_status cuda_check(queue *q, cudaError_t error) {
  if (error == cudaSuccess) return GK_OK;
  cudaGetLastError();  // or the next call would report it again
  gk_status status = error == cudaErrorMemoryAllocation ? GK_ERROR_MEMORY : GK_ERROR_DEVICE;
  return queue_fail(q, status, "CUDA reports: %s", cudaGetErrorString(error));
}

gk_status allow_shared_memory(queue *q, const void *kernel, size_t bytes, bool prefers_shared) {
  auto &cache = cuda_of(q)->allowed;
  auto &known = cache[reinterpret_cast<uintptr_t>(kernel) % (sizeof cache / sizeof *cache)];
  if (known.kernel == kernel && known.bytes == bytes) return GK_OK;
  TRY(cuda_check(
      q, cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(bytes))));
  if (prefers_shared) {
    TRY(cuda_check(q, cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                           cudaSharedmemCarveoutMaxShared)));
  }
  known = {kernel, bytes};
  return GK_OK;
}

namespace {

// ---- The thread's current CUDA context ----
//
// gk saves and restores the context, through the driver, and not the device. To the runtime, a
// thread with no context is on GPU 0, and "restoring" that would create a context there, which
// takes about 500 MiB.

// Returns the context that it replaced, which may be none.
void *push_context(const cuda_queue *cuda) {
  void *outer = nullptr;
  cuda->get_context(&outer);
  if (outer != cuda->context) cuda->set_context(cuda->context);
  return outer;
}

// GPU 0's context may stay on a thread that had none, as after any call to the runtime.
void pop_context(const cuda_queue *cuda, void *outer) {
  if (outer != cuda->context && (outer || cuda->index != 0)) cuda->set_context(outer);
}

struct pushed_context {
  const cuda_queue *cuda;
  void *outer;
  explicit pushed_context(queue *q) : cuda(cuda_of(q)), outer(push_context(cuda)) {}
  ~pushed_context() { pop_context(cuda, outer); }
};

// For taking and freeing resources. Unlike `enter`, it does not write to the queue, so it serves
// any thread.
struct context_scope : pushed_context {
  using pushed_context::pushed_context;
  relaxed_capture relaxed;
};

void enter(queue *q) {
  cuda_queue *cuda = cuda_of(q);
  if (cuda->depth++ == 0) cuda->outer_context = push_context(cuda);
}

void leave(queue *q) {
  cuda_queue *cuda = cuda_of(q);
  if (--cuda->depth == 0) pop_context(cuda, cuda->outer_context);
}

// Takes the thread's context if that is on the queue's GPU, and else the GPU's primary context.
gk_status choose_context(cuda_queue *cuda) {
  queue *q = &cuda->base;
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY), *outer = nullptr;
  if (!driver || !find_symbol(driver, "cuCtxGetCurrent", &cuda->get_context) ||
      !find_symbol(driver, "cuCtxSetCurrent", &cuda->set_context)) {
    return queue_fail(q, GK_ERROR_DEVICE, "%s", dlerror());
  }
  int outer_index = -1;
  cuda->get_context(&outer);
  if (outer) cudaGetDevice(&outer_index);
  const cudaError_t error = outer_index == cuda->index ? cudaSuccess : cudaSetDevice(cuda->index);
  cuda->get_context(&cuda->context);
  pop_context(cuda, outer);
  if (error != cudaSuccess) cuda->context = nullptr;
  return cuda_check(q, error);
}

// ---- Streams ----

// Identifies the capture that the stream is part of, or gives 0. The null stream never is.
uint64_t capture_of(cudaStream_t stream, cudaGraph_t *graph = nullptr) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  if (stream && cudaStreamGetCaptureInfo(stream, &status, &id, graph) != cudaSuccess) {
    cudaGetLastError();  // or the next launch could report it
  }
  return status == cudaStreamCaptureStatusActive ? id + 1 : 0;
}

void *stream_of(queue *q) {
  return cuda_of(q)->stream;
}

uint64_t host_capture(queue *q) {
  cuda_queue *cuda = cuda_of(q);
  const uint64_t id = capture_of(cuda->stream);
  cuda->capturing = id != 0;
  if (cuda->owes_wait && !id) {
    cuda->owes_wait = cudaStreamWaitEvent(cuda->stream, cuda->switched[0]) != cudaSuccess;
  }
  return id;
}

// The null stream is out of bounds while a stream that synchronises with it is captured.
bool is_usable(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  if (stream || cudaStreamIsCapturing(stream, &status) == cudaSuccess) return true;
  cudaGetLastError();  // or the next launch could report it
  return false;
}

// The cache of memory, the layouts' tables and the kernels' counters rely on one order of all
// work. A capture cannot wait for what lies outside it, so the first work after it does. gk's own
// stream may hold the device's set-up, which the graph needs too, so that one is waited for.
gk_status set_stream(queue *q, void *stream) {
  cuda_queue *cuda = cuda_of(q);
  const cudaStream_t from = cuda->stream, to = static_cast<cudaStream_t>(stream);
  const uint64_t left = host_capture(q), entered = capture_of(to);
  if (left == entered) {
    TRY(cuda_check(q, cudaEventRecord(cuda->switched[left != 0], from)));
    TRY(cuda_check(q, cudaStreamWaitEvent(to, cuda->switched[left != 0])));
  } else if (!left && from == cuda->own_stream) {
    relaxed_capture relaxed;
    TRY(cuda_check(q, cudaStreamSynchronize(from)));
  } else if (!left && is_usable(from)) {
    TRY(cuda_check(q, cudaEventRecord(cuda->switched[0], from)));
    cuda->owes_wait = true;
  }
  cuda->stream = to;
  return GK_OK;
}

// A user object calls its function even if the graph does not take it, so that one is left alone.
gk_status tie_to_host_graph(queue *q, void (*done)(void *data), void *data) {
  cudaGraph_t graph = nullptr;
  cudaUserObject_t object;
  capture_of(cuda_of(q)->stream, &graph);
  TRY(cuda_check(q, cudaUserObjectCreate(&object, data, done, 1, cudaUserObjectNoDestructorSync)));
  return cuda_check(q, cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
}

// ---- Opening and closing ----

int count_devices(char *why, size_t size) {
  int count = 0, driver = 0;
  cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess && count > 0) return count;
  cudaGetLastError();
  cudaDriverGetVersion(&driver);
  if (error == cudaSuccess || error == cudaErrorNoDevice) {
    snprintf(why, size, "%s", cudaGetErrorString(cudaErrorNoDevice));
    return 0;
  }
  if (error != cudaErrorInsufficientDriver) {
    snprintf(why, size, "%s", cudaGetErrorString(error));
  } else if (driver > 0) {
    snprintf(why, size, "the NVIDIA driver supports CUDA %d.%d, and gk was built with %d.%d",
             driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  } else {
    snprintf(why, size, "no NVIDIA driver is installed");
    return 0;
  }
  return UNUSABLE_DRIVER;
}

gk_status describe(cuda_queue *cuda) {
  queue *q = &cuda->base;
  cudaDeviceProp properties;
  TRY(cuda_check(q, cudaGetDeviceProperties(&properties, cuda->index)));
  snprintf(q->model, sizeof q->model, "%s", properties.name);
  memcpy(q->identity, properties.uuid.bytes, sizeof q->identity);
  q->sm_count = properties.multiProcessorCount;
  q->capability = properties.major * 10 + properties.minor;
  q->capacity = properties.totalGlobalMem;
  q->shared_bytes = properties.sharedMemPerBlockOptin;
  cuda->reads_pageable = properties.pageableMemoryAccessUsesHostPageTables;
  if (q->capability < 80) {
    return queue_fail(q, GK_ERROR_DEVICE, "the %s is sm_%d, and gk needs sm_80 or later", q->model,
                      q->capability);
  }
  const char *path = getenv("GK_CUDA_PATH");
  bool portable = path && strcmp(path, "portable") == 0;
  cuda->stores_by_tma = !path || strcmp(path, "no_tma_stores") != 0;
  if (path && *path && !portable && cuda->stores_by_tma && strcmp(path, "auto") != 0) {
    return queue_fail(q, GK_ERROR_DEVICE,
                      "GK_CUDA_PATH is \"%.64s\", not auto, portable or no_tma_stores", path);
  }
  cuda->hopper = q->capability == 90 && !portable;
  q->best_path = cuda->hopper ? "hopper" : "portable";
  return GK_OK;
}

struct resident_state {
  rng_state rng;
  unsigned tile_counter;
  unsigned arrivals[ARRIVAL_COUNTERS];
  alignas(128) unsigned long long mailbox[MAILBOX_WORDS];
};

gk_status acquire(cuda_queue *cuda) {
  queue *q = &cuda->base;
  context_scope current(q);
  TRY(cuda_check(q, cudaStreamCreateWithFlags(&cuda->own_stream, cudaStreamNonBlocking)));
  cuda->stream = cuda->own_stream;
  for (cudaEvent_t &event : cuda->switched) {
    TRY(cuda_check(q, cudaEventCreateWithFlags(&event, cudaEventDisableTiming)));
  }
  TRY(cuda_check(q, cudaEventCreate(&cuda->started)));
  TRY(cuda_check(q, cudaEventCreate(&cuda->stopped)));
  TRY(cuda_check(q, cudaHostAlloc(&q->fault, sizeof *q->fault, cudaHostAllocMapped)));
  *q->fault = {};
  resident_state *state;
  TRY(cuda_check(q, cudaMalloc(&state, sizeof *state)));
  q->rng = &state->rng;
  cuda->tile_counter = &state->tile_counter;
  cuda->arrivals = state->arrivals;
  cuda->mailbox = state->mailbox;
  TRY(cuda_check(q, cudaMemsetAsync(state, 0, sizeof *state, cuda->stream)));
  if (!cuda->hopper) return GK_OK;
  return cuda_check(q, cudaGetDriverEntryPointByVersion(
                           "cuTensorMapEncodeTiled", &cuda->encode_tensor_map, 12000, 0, nullptr));
}

void close_device(queue *q) {
  cuda_queue *cuda = cuda_of(q);
  if (cuda->context && cuda->own_stream) {
    context_scope current(q);
    if (!capture_of(cuda->stream)) cudaStreamSynchronize(cuda->stream);
    if (cuda->blas) cuda->close_blas(cuda->blas);
    cudaFree(q->rng);
    cudaFreeHost(q->fault);
    if (cuda->started) cudaEventDestroy(cuda->started);
    if (cuda->stopped) cudaEventDestroy(cuda->stopped);
    for (cudaEvent_t event : cuda->switched) {
      if (event) cudaEventDestroy(event);
    }
    cudaStreamDestroy(cuda->own_stream);
  }
  free(cuda);
}

queue *open_device(int index, char *why, size_t size) {
  cuda_queue *cuda = static_cast<cuda_queue *>(calloc(1, sizeof *cuda));
  if (!cuda) {
    snprintf(why, size, "out of memory");
    return nullptr;
  }
  cuda->index = index;
  if (describe(cuda) == GK_OK && choose_context(cuda) == GK_OK && acquire(cuda) == GK_OK) {
    return &cuda->base;
  }
  snprintf(why, size, "%s", cuda->base.message);
  close_device(&cuda->base);
  return nullptr;
}

// ---- Memory, waiting and timing ----

void *allocate(queue *q, size_t bytes) {
  context_scope current(q);
  void *memory;
  if (cudaMalloc(&memory, bytes) == cudaSuccess) return memory;
  cudaGetLastError();
  return nullptr;
}

void release(queue *q, void *memory) {
  context_scope current(q);
  cudaFree(memory);
}

void *allocate_pinned(queue *q, size_t bytes) {
  void *memory;
  return cuda_check(q, cudaHostAlloc(&memory, bytes, cudaHostAllocDefault)) == GK_OK ? memory
                                                                                     : nullptr;
}

void release_pinned(queue *q, void *memory) {
  cudaFreeHost(memory);
}

bool reaches(queue *q, const void *address) {
  cudaPointerAttributes memory;
  if (cuda_check(q, cudaPointerGetAttributes(&memory, address)) != GK_OK) return false;
  if (memory.type == cudaMemoryTypeDevice) return memory.device == cuda_of(q)->index;
  return memory.type != cudaMemoryTypeUnregistered;
}

bool is_idle(queue *q) {
  if (cudaStreamQuery(cuda_of(q)->stream) != cudaErrorNotReady) return true;
  cudaGetLastError();  // or the next launch could report it
  return false;
}

gk_status sync(queue *q) {
  return cuda_check(q, cudaStreamSynchronize(cuda_of(q)->stream));
}

__global__ void idle(uint64_t nanoseconds) {
  uint64_t start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (now - start < nanoseconds);
}

gk_status timer_start(queue *q, double lead) {
  if (lead > 0) TRY(launch(q, idle, {1, 1}, uint64_t(lead * 1e9)));
  return cuda_check(q, cudaEventRecord(cuda_of(q)->started, cuda_of(q)->stream));
}

gk_status event_record(queue *q, void **event) {
  if (!*event) {
    cudaEvent_t created;
    TRY(cuda_check(q, cudaEventCreate(&created)));
    *event = created;
  }
  return cuda_check(q, cudaEventRecord(static_cast<cudaEvent_t>(*event), cuda_of(q)->stream));
}

gk_status event_query(queue *q, void *event, bool *is_reached) {
  const cudaError_t error = cudaEventQuery(static_cast<cudaEvent_t>(event));
  *is_reached = error == cudaSuccess;
  if (error != cudaErrorNotReady) return cuda_check(q, error);
  cudaGetLastError();  // or the next launch could report it
  return GK_OK;
}

gk_status event_elapsed(queue *q, void *from, void *to, double *seconds) {
  cudaEvent_t first = static_cast<cudaEvent_t>(from), last = static_cast<cudaEvent_t>(to);
  float milliseconds;
  TRY(cuda_check(q, cudaEventSynchronize(last)));
  TRY(cuda_check(q, cudaEventElapsedTime(&milliseconds, first, last)));
  *seconds = milliseconds * 1e-3;
  return GK_OK;
}

void event_release(queue *q, void *event) {
  cudaEventDestroy(static_cast<cudaEvent_t>(event));
}

gk_status timer_stop(queue *q, double *seconds) {
  cuda_queue *cuda = cuda_of(q);
  TRY(cuda_check(q, cudaEventRecord(cuda->stopped, cuda->stream)));
  return event_elapsed(q, cuda->started, cuda->stopped, seconds);
}

// ---- Graphs ----

// The relaxed mode leaves the host's other threads free to call CUDA during a recording.
gk_status capture_begin(queue *q) {
  TRY(cuda_check(q, cudaStreamBeginCapture(cuda_of(q)->stream, cudaStreamCaptureModeRelaxed)));
  cuda_of(q)->capturing = true;
  return GK_OK;
}

gk_status capture_end(queue *q, void **out) {
  cudaGraph_t graph;
  cuda_of(q)->capturing = false;
  TRY(cuda_check(q, cudaStreamEndCapture(cuda_of(q)->stream, &graph)));
  cudaGraphExec_t runnable = nullptr;
  cudaError_t error = out ? cudaGraphInstantiate(&runnable, graph) : cudaSuccess;
  cudaGraphDestroy(graph);
  if (out) *out = runnable;
  return cuda_check(q, error);
}

gk_status graph_launch(queue *q, void *graph) {
  return cuda_check(q, cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), cuda_of(q)->stream));
}

void graph_release(queue *q, void *graph) {
  context_scope current(q);
  cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph));
}

}  // namespace

const backend *cuda_backend(void) {
#define KERNEL_ENTRY(name) .name = cuda_##name,
  static const backend table = {.is_host = false,
                                .count = count_devices,
                                .open = open_device,
                                .close = close_device,
                                .stream = stream_of,
                                .set_stream = set_stream,
                                .enter = enter,
                                .leave = leave,
                                .allocate = allocate,
                                .release = release,
                                .allocate_pinned = allocate_pinned,
                                .release_pinned = release_pinned,
                                .reaches = reaches,
                                .is_idle = is_idle,
                                .sync = sync,
                                .timer_start = timer_start,
                                .timer_stop = timer_stop,
                                .event_record = event_record,
                                .event_query = event_query,
                                .event_elapsed = event_elapsed,
                                .event_release = event_release,
                                .capture_begin = capture_begin,
                                .capture_end = capture_end,
                                .graph_launch = graph_launch,
                                .graph_release = graph_release,
                                .host_capture = host_capture,
                                .tie_to_host_graph = tie_to_host_graph,
                                ALL_KERNELS(KERNEL_ENTRY)};
  return &table;
}
