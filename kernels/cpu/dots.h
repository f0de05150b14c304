// The CPU's GEMM with 16-bit weights, which it reads where they lie and widens in registers.
#ifndef GK_KERNELS_CPU_DOTS_H
#define GK_KERNELS_CPU_DOTS_H

#include "common/numeric.h"

#define DOTS_LANES 8
#define DOTS_COLUMNS 6  // it is fastest where this divides n

// sums [m, n] = x [m, k] w [n, k]^T, or with `add` grows by that. DOTS_LANES divides k, which is
// positive. Pitches are from row to row, in elements.
typedef struct {
  float *sums;
  const float *x;
  const uint16_t *w;
  gk_dtype dtype;  // of w
  int64_t m, n, k;
  int64_t sums_pitch, x_pitch, w_pitch;
  bool add;
} dots_args;

// Runs on the calling thread. The bits of a sum depend on its two rows alone, and not on m or n.
void cpu_dots(const dots_args *args);

#endif
