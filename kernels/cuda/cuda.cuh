// What the CUDA kernels share: their declarations, the device's state, and launching.
#pragma once

#include <cuda_runtime.h>

#include "backend.h"
#include "common/numeric.h"

#define DECLARE_KERNEL(name) C_LINKAGE gk_status cuda_##name(queue *q, const name##_args *args);
ALL_KERNELS(DECLARE_KERNEL)
#undef DECLARE_KERNEL

constexpr int ARRIVAL_COUNTERS = 1024, MAILBOX_WORDS = 1 << 17;

// For early_reads.cuh.
struct byte_range {
  uintptr_t first, end;
};

struct graph_place {
  unsigned long long recording;
  cudaGraphNode_t node;
};

struct cuda_queue {
  queue base;
  int index;
  int depth;                      // of `enter`
  void *context, *outer_context;  // this device's CUcontext, and the thread's before `enter`
  int (*get_context)(void **context), (*set_context)(void *context);  // the driver's
  cudaStream_t stream, own_stream;  // the first may be the host's, and even the null one
  cudaEvent_t started, stopped;
  cudaEvent_t switched[2];  // a change of stream outside a capture, and inside one
  bool owes_wait;           // for switched[0], which a capture could not wait for
  bool capturing;           // for gk or for the host
  bool reads_pageable;      // the GPU shares the CPU's page tables, as on Grace Hopper
  bool hopper;              // the sm_90a kernels may run
  unsigned *tile_counter;   // hands out tiles, or counts finished blocks; 0 between launches
  unsigned *arrivals;       // ARRIVAL_COUNTERS counts of finished blocks; 0 between launches
  int largest_cluster;      // of GroupNorm's blocks; 0 until it is needed
  void *encode_tensor_map;  // the driver's cuTensorMapEncodeTiled
  struct {
    const void *kernel;
    size_t bytes;
  } allowed[61];  // a cache for allow_shared_memory
  void *blas;     // cuBLAS, from its first use on
  void (*close_blas)(void *blas);
  struct {
    graph_place place;
    byte_range written[3];
  } running;           // the last op that has allowed early reads
  bool stores_by_tma;  // unless compute-sanitizer's initcheck is to see every store
  unsigned long long
      *mailbox;  // MAILBOX_WORDS words that blocks hand to others; 0 between launches
};

static inline cuda_queue *cuda_of(queue *q) {
  return reinterpret_cast<cuda_queue *>(q);
}

// While it lives, this thread may allocate and free memory although a capture is in progress. In
// CUDA's default mode that would ruin a host's capture, even one on another thread.
struct relaxed_capture {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  relaxed_capture() { cudaThreadExchangeStreamCaptureMode(&mode); }
  ~relaxed_capture() { cudaThreadExchangeStreamCaptureMode(&mode); }
};

// Turns a CUDA error into a status and a message.
gk_status cuda_check(queue *q, cudaError_t error);

// Raises a kernel's limit of dynamic shared memory, unless this queue has done so.
gk_status allow_shared_memory(queue *q, const void *kernel, size_t bytes,
                              bool prefers_shared = false);

#define TRY(call)                         \
  do {                                    \
    gk_status status_ = (call);           \
    if (status_ != GK_OK) return status_; \
  } while (0)

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;

struct launch_shape {
  int64_t blocks;  // always along grid.x; with none, nothing is launched
  int threads;
  size_t shared_bytes = 0;
  int cluster = 0;   // blocks per cluster, for a kernel that uses them
  bool pdl = false;  // programmatic dependent launch; see pdl.cuh
  // A kernel whose shared_bytes vary gives their bound, since all contexts share its one limit.
  size_t most_shared_bytes = 0;
  bool prefers_shared = false;  // the SM gives L1 as little as it can
  bool cooperative = false;     // all blocks run at once; not with `cluster` or `pdl`
};

// Queues a kernel on the context's stream.
template <typename... Params, typename... Args>
gk_status launch(queue *q, void (*kernel)(Params...), launch_shape shape, const Args &...args) {
  if (shape.blocks == 0) return GK_OK;
  if (shape.blocks > INT32_MAX) return queue_fail(q, GK_ERROR_ARGUMENT, "too large for one launch");
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeClusterDimension},
                                       {cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.clusterDim = {unsigned(shape.cluster), 1, 1};
  attributes[1].val.programmaticStreamSerializationAllowed = shape.pdl;
  cudaLaunchConfig_t config = {
      dim3(unsigned(shape.blocks)), dim3(shape.threads), shape.shared_bytes,
      cuda_of(q)->stream,           attributes,          shape.cluster > 0 ? 2U : 0U};
  if (shape.pdl && shape.cluster == 0) config.attrs = &attributes[1], config.numAttrs = 1;
  if (shape.cooperative) {
    attributes[0] = {cudaLaunchAttributeCooperative};
    attributes[0].val.cooperative = 1;
    config.numAttrs = 1;
  }
  if (shape.shared_bytes > 48 << 10 || shape.prefers_shared) {
    size_t limit = shape.most_shared_bytes ? shape.most_shared_bytes : shape.shared_bytes;
    TRY(allow_shared_memory(q, reinterpret_cast<const void *>(kernel), limit,
                            shape.prefers_shared));
  }
  return cuda_check(q, cudaLaunchKernelEx(&config, kernel, args...));
}

// A grid for `count` items, one a thread, that a kernel covers with GRID_LOOP.
static inline launch_shape grid_for(const queue *q, int64_t count, int threads = 256) {
  return {min64(ceil_div(count, threads), q->sm_count * 64), threads};
}

#define GRID_LOOP(i, count)                                                     \
  for (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < (count); \
       i += int64_t(gridDim.x) * blockDim.x)

__host__ __device__ inline bool is_aligned(const void *pointer, size_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}
