// Overlapping launches, for a portable file that the build also compiles as Hopper's own PTX.
#pragma once

#include "cuda/cuda.cuh"

// A kernel that is launched with `overlaps` calls it before it touches memory.
__device__ inline void follow_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;\ngriddepcontrol.wait;" ::: "memory");
#endif
}
