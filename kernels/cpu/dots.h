// The CPU's GEMM for 16-bit or quantised weights, which reads the weights where they lie and widens
// them in registers.
#ifndef GK_KERNELS_CPU_DOTS_H
#define GK_KERNELS_CPU_DOTS_H

#include "common/quantized.h"

#define DOTS_LANES 8
#define DOTS_ROWS 4     // of x, which share a pass over w
#define DOTS_COLUMNS 6  // it is fastest where this divides n

// sums [m, n] = x [m, k] w [n, k]^T, or with `add` grows by that. DOTS_LANES divides k. Pitches are
// from row to row, in elements.
typedef struct {
  float *sums;
  const void *x, *w;
  gk_dtype dtype;  // of x and w
  int64_t m, n, k;
  int64_t sums_pitch, x_pitch, w_pitch;
  const int32_t *gather;  // if not NULL, row i of x is the stored row gather[i]
  bool add;
  quantized packed;   // if it has a format, it takes the place of w, and x may be f32 too
  int64_t first_row;  // the n rows start at this one of w, or of the whole stack in `packed`
  bool is_w_f32;      // whatever x is, which may then be f32 too
} dots_args;

// Runs on the calling thread, with a buffer of DOTS_ROWS k floats. The bits of a sum depend on its
// two rows alone, and not on m or n.
void cpu_dots(const dots_args *args, float *buffer);

// Whether cpu_dots takes m rows of k with weights in `format`, and is faster than widening both
// operands for the BLAS. If so, k is at most DOTS_LONGEST_K.
#define DOTS_LONGEST_K 16384
bool dots_beat_blas(gk_dtype format, int64_t m, int64_t k);

#endif
