// The Tensor Memory Accelerator (TMA): tensor maps, the asynchronous loads that
// bring boxes of them into shared memory, and stores and reductions into global memory.
#pragma once

#include <cudaTypedefs.h>

#include "cuda/sm90/ring.cuh"

// ---- The host ----

// How TMA sees a tensor's elements, and how it lays out and fetches a box.
struct map_style {
  CUtensorMapDataType type;
  int element_bytes;
  CUtensorMapSwizzle swizzle;
  CUtensorMapL2promotion promotion;
};

// Axes run from the contiguous one outwards, and `strides` has the others' in elements. A box is
// `lines` by `length` elements. `origin` must be the tensor's own: TMA touches memory there on
// behalf of elements that are out of bounds.
template <int RANK>
gk_status encode_styled_map(queue *q, CUtensorMap *map, const void *origin,
                            const int64_t (&sizes)[RANK], const int64_t (&strides)[RANK - 1],
                            int lines, int length, map_style style) {
  cuuint64_t extents[RANK], pitches[RANK - 1];
  cuuint32_t box[RANK], steps[RANK];
  for (int axis = 0; axis < RANK; axis++) {
    extents[axis] = sizes[axis];
    if (axis > 0) pitches[axis - 1] = style.element_bytes * strides[axis - 1];
    box[axis] = axis == 0 ? length : axis == 1 ? lines : 1;
    steps[axis] = 1;
  }
  auto encode = reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(cuda_of(q)->encode_tensor_map);
  CUresult result = encode(map, style.type, RANK, const_cast<void *>(origin), extents, pitches, box,
                           steps, CU_TENSOR_MAP_INTERLEAVE_NONE, style.swizzle, style.promotion,
                           CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return GK_OK;
  return queue_fail(q, GK_ERROR_DEVICE,
                    "the driver refuses to map a %lld by %lld matrix (error %d)",
                    (long long)sizes[1], (long long)sizes[0], int(result));
}

// The same for 16-bit elements, whose lines are 16, 32 or 64 long, and swizzled by that length.
//
// L2 fetches 256 bytes at a time, unless lines are short and not `dense`: the neighbours of those
// are mostly absent blocks.
template <int RANK>
gk_status encode_tensor_map(queue *q, CUtensorMap *map, const void *origin,
                            const int64_t (&sizes)[RANK], const int64_t (&strides)[RANK - 1],
                            int lines, int length, bool dense = false) {
  const CUtensorMapSwizzle swizzle = length == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : length == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                    : CU_TENSOR_MAP_SWIZZLE_32B;
  const CUtensorMapL2promotion promotion =
      length == 64 || dense ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_NONE;
  return encode_styled_map(q, map, origin, sizes, strides, lines, length,
                           {CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, swizzle, promotion});
}

// ---- The device ----

// Loads the box at `at` of a tensor map. The barrier counts all of its bytes, also those out of
// bounds, which become zeros.
__device__ inline void tma_load(uint32_t to, mbarrier &full, const CUtensorMap *map, int3 at) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%2, {%3, %4, %5}], [%1];" ::"r"(to),
      "r"(shared_address(&full)), "l"(map), "r"(at.x), "r"(at.y), "r"(at.z)
      : "memory");
}

// The same for data that is read once: L2 gives these lines up before any other.
__device__ inline void tma_load_evict_first(uint32_t to, mbarrier &full, const CUtensorMap *map,
                                            int3 at) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%2, {%3, %4, %5}], [%1], policy; }" ::"r"(to),
      "r"(shared_address(&full)), "l"(map), "r"(at.x), "r"(at.y), "r"(at.z)
      : "memory");
}

// tma_load into both blocks of a cluster of two, each with its own barrier.
__device__ inline void tma_load_multicast(uint32_t to, mbarrier &full, const CUtensorMap *map,
                                          int3 at) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%2, {%3, %4, %5}], [%1], %6;" ::"r"(to),
      "r"(shared_address(&full)), "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "h"(uint16_t(3))
      : "memory");
}

__device__ inline void tma_load_4d(uint32_t to, mbarrier &full, const CUtensorMap *map, int4 at) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%2, {%3, %4, %5, %6}], [%1];" ::"r"(to),
      "r"(shared_address(&full)), "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
      : "memory");
}

// Brings a box into L2.
__device__ inline void tma_prefetch(const CUtensorMap *map, int3 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(map),
               "r"(at.x), "r"(at.y), "r"(at.z));
}

__device__ inline void tma_prefetch_4d(const CUtensorMap *map, int4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w));
}

// Both addresses and the size are multiples of 16.
__device__ inline void tma_load_bulk(uint32_t to, mbarrier &full, const void *from, int bytes) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(shared_address(&full))
      : "memory");
}

// Copies a multiple of 16 bytes to the same place in block `rank`, whose barrier counts them.
__device__ inline void tma_copy_to_block(int rank, const void *from, mbarrier &full, int bytes) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(cluster_address(from, rank)),
      "r"(shared_address(from)), "r"(bytes), "r"(cluster_address(&full, rank))
      : "memory");
}

__device__ inline void tma_prefetch_bulk(const void *from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Starts to store a box, but for what is out of bounds. It joins the next tma_commit's group.
__device__ inline void tma_store(const CUtensorMap *map, int3 at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(map),
      "r"(from), "r"(at.x), "r"(at.y), "r"(at.z)
      : "memory");
}

// The same, but it adds the box's floats to those that are there.
__device__ inline void tma_reduce_add(const CUtensorMap *map, int3 at, uint32_t from) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%2, %3, %4}], "
      "[%1];" ::"l"(map),
      "r"(from), "r"(at.x), "r"(at.y), "r"(at.z)
      : "memory");
}

__device__ inline void tma_commit() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Starts to add floats in shared memory to those in global memory, as one group.
__device__ inline void tma_reduce_add(float *to, uint32_t from, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

// Waits until all but the thread's latest PENDING groups have read their sources.
template <int PENDING>
__device__ void tma_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Waits until they are all complete.
__device__ inline void tma_wait() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// Orders ordinary accesses to global memory and TMA's.
__device__ inline void fence_proxy_async_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// For a map in global memory, whose address may have held another map before.
__device__ inline void fence_tensormap_acquire(const CUtensorMap *map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}

// Orders ordinary writes to shared memory before reads by wgmma or TMA.
__device__ inline void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
