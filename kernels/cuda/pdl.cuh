// Programmatic dependent launch (PDL): on Hopper, a kernel that is launched with `pdl` may start
// while the one before it in the stream is still running. It must call pdl_wait before it writes
// memory, and before it reads any that early_reads.cuh does not allow. Cards without PDL never
// start a kernel early, so there these functions do nothing.
#pragma once

#include "cuda/cuda.cuh"

// Lets the next kernel start, if that one was launched with `pdl`.
__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the kernels before this one have finished, and their writes are visible.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For a short kernel that starts with both of the above, and is launched with `with_pdl`: the
// launch's latency then passes while the kernel before it runs.
__device__ inline void pdl_wait_and_pass() {
  pdl_wait();
  pdl_launch_dependents();
}

static inline launch_shape with_pdl(queue *q, launch_shape shape) {
  shape.pdl = cuda_of(q)->hopper;
  return shape;
}
