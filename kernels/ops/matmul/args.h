// Dense batched GEMM, which each device hands to its BLAS.
#ifndef GK_KERNELS_OPS_MATMUL_ARGS_H
#define GK_KERNELS_OPS_MATMUL_ARGS_H

#include "common/walk.h"

// A matrix is row-major or, if `transposed`, column-major. `pitch` is its leading dimension.
typedef struct {
  bool transposed;
  int64_t pitch;
} matrix_layout;

// For each position of `batch`, whose operands are c, a and b: c [m, n] = a [m, k] b [k, n] + bias,
// summed in f32 and rounded once. c is contiguous, and no size is 0. a and b have one dtype, and c
// has that or f32. With `add`, c is f32, there is no bias, and c += a b.
typedef struct {
  walk batch;
  int64_t m, n, k;
  matrix_layout a, b;
  bool add, tf32;
  const void *bias;  // [n] and of the operands' dtype, which c then has too; or NULL
} matmul_args;

#define MATMUL_KERNELS(X) X(matmul)

#endif
