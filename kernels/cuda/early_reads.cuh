// Which memory a kernel may read before its pdl_wait, while the kernel before it still runs.
//
// Suppose that a kernel lets the next one start only after its own wait. Everything older has then
// finished, so the next may read all memory but what that kernel writes. The same holds for an op
// of two kernels, with the writes of both, if the first does so and the second passes at once.
//
// Nothing else may come between the two, and a host may share the stream. So early reads are only
// made in a graph, whose order is known while it is recorded. That is also where the time matters.
#pragma once

#include <initializer_list>

#include "cuda/pdl.cuh"

#if CUDART_VERSION < 13000
#define CAPTURE_INFO cudaStreamGetCaptureInfo_v3
#else
#define CAPTURE_INFO cudaStreamGetCaptureInfo
#endif

// Comes before early reads that go through L1. It drops old lines, as the wait would have.
__device__ inline void begin_early_reads() {
  __threadfence();
}

// A launch with PDL of a kernel that is to share SMs with the ones before and after it. For that
// they must all divide L1 and shared memory alike.
static inline launch_shape beside_others(queue *q, launch_shape shape, size_t most_shared_bytes) {
  shape.most_shared_bytes = most_shared_bytes;
  shape.prefers_shared = true;
  return with_pdl(q, shape);
}

static inline byte_range range_of(const void *data, int64_t bytes) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(data);
  return {first, data ? first + bytes : first};
}

// The node of the graph being recorded that the next launch will follow, if there is just one.
static inline graph_place recorded_last(queue *q) {
  cudaStreamCaptureStatus status;
  graph_place place = {};
  const cudaGraphNode_t *nodes;
  size_t count = 0;
  if (!cuda_of(q)->hopper || !cuda_of(q)->capturing) return place;
  const cudaGraphEdgeData *edges;
  const cudaError_t error =
      CAPTURE_INFO(cuda_of(q)->stream, &status, &place.recording, nullptr, &nodes, &edges, &count);
  if (error == cudaSuccess && status == cudaStreamCaptureStatusActive && count == 1) {
    place.node = nodes[0];
  }
  return place;
}

// Follows the launches of an op whose next kernel starts only once all older ops have finished.
static inline void allow_early_reads(queue *q, byte_range written, byte_range second = {},
                                     byte_range third = {}) {
  cuda_of(q)->running = {recorded_last(q), {written, second, third}};
}

// Whether the next kernel to be launched may read all of these before it waits.
static inline bool may_read_early(queue *q, std::initializer_list<byte_range> reads) {
  const graph_place last = recorded_last(q), noted = cuda_of(q)->running.place;
  if (!last.node || last.node != noted.node || last.recording != noted.recording) return false;
  for (const byte_range &written : cuda_of(q)->running.written) {
    for (const byte_range &read : reads) {
      if (read.first < written.end && written.first < read.end) return false;
    }
  }
  return true;
}
