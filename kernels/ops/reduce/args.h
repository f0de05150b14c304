// Sum, mean, max, min, argmax, argmin and running sums over the middle axis of a contiguous
// [outer, length, inner] array. An "extreme" is a maximum or a minimum.
#ifndef GK_KERNELS_OPS_REDUCE_ARGS_H
#define GK_KERNELS_OPS_REDUCE_ARGS_H

#include "common/queue.h"
#include "gk/reduction.h"

typedef struct {
  int64_t outer, length, inner;
} reduce_sizes;

// The results are [outer, inner]. An extreme needs a length above 0, and either of its results may
// be NULL. The sum of integers is i64.
typedef struct {
  gk_reduction which;
  reduce_sizes size;
  const void *x;
  void *y;
  gk_dtype x_dtype, y_dtype;
  int64_t *position;  // of the first extreme
} reduce_args;

// The backward pass of max and min: scatters each element of dy [outer, inner] to its position in
// dx, and leaves the rest of dx alone.
typedef struct {
  reduce_sizes size;
  void *dx;
  const void *dy;
  gk_dtype dtype;
  const int64_t *position;
} place_extremes_args;

// An inclusive scan, from the end of the axis if `reverse`. No size is 0, and y is like x. Floats
// add up in f64, and integers in i64, which y then is.
typedef struct {
  reduce_sizes size;
  const void *x;
  void *y;
  gk_dtype x_dtype, y_dtype;
  bool reverse;
} cumsum_args;

#define REDUCE_KERNELS(X) X(reduce) X(place_extremes) X(cumsum)

#endif
