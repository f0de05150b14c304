// Hopper's PTX for flags, thread block clusters and warpgroups, named after the instructions.
#pragma once

#include "cuda/pdl.cuh"
#include "cuda/ptx.cuh"

// True in one lane of a whole warp. The compiler then knows that a single thread goes on.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

// A flag in global memory, by which blocks order their other accesses.
__device__ inline int32_t ld_acquire(const int32_t *flag) {
  int32_t value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

__device__ inline void st_release(int32_t *flag, int32_t value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// ---- Clusters ----

__device__ inline int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ inline int cluster_size() {
  int size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

// Every thread of the cluster must call it, converged or not.
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of another block of the cluster (distributed shared memory).
__device__ inline uint32_t cluster_address(const void *pointer, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

__device__ inline void st_shared_cluster(void *pointer, int rank, uint4 v) {
  asm volatile(
      "st.shared::cluster.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(cluster_address(pointer, rank)),
      "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
      : "memory");
}

// ---- Warpgroups ----

constexpr int WARPGROUP_WARPS = 4, WARPGROUP = WARPGROUP_WARPS * WARP;

// A named barrier, which opens once THREADS threads have arrived. Id 0 belongs to __syncthreads.
template <int THREADS>
__device__ void named_barrier_sync(int id) {
  __syncwarp();
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}

// Arrives at a named barrier without waiting.
template <int THREADS>
__device__ void named_barrier_arrive(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}

template <int REGISTERS>
__device__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
__device__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Stores four 8x8 matrices of 16-bit elements. Lane 8 i + r gives the address that receives row r
// of matrix i or, with TRANSPOSE, column r.
template <bool TRANSPOSE>
__device__ void stmatrix_x4(uint32_t address, uint4 v) {
  if (TRANSPOSE) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
        "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
        : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
  }
}
