// Random fills and arange, into contiguous arrays. A random fill advances the queue's generator.
#ifndef GK_KERNELS_OPS_RANDOM_ARGS_H
#define GK_KERNELS_OPS_RANDOM_ARGS_H

#include "common/queue.h"

typedef enum {
  DRAW_UNIFORM,
  DRAW_NORMAL,
  DRAW_INTEGERS,
  DRAW_EXPONENTIAL,  // with a mean of 2, and never 0
  DRAW_BERNOULLI,    // bools: whether a uniform number is at least `threshold`
} distribution;

// Integers are below `high`, use one Philox counter each, and may be stored as any dtype. Floats
// use one counter for every four.
typedef struct {
  distribution distribution;
  void *y;
  gk_dtype dtype;
  int64_t count, high;
  float threshold;
  // An op that allocates after its draw may fail, and be called again. So it draws with `peeks`,
  // which leaves the generator as it is, and ends with the same draw into a `y` of NULL.
  bool peeks;
} draw_args;

// first + i step, in any dtype: exactly if both are integers, and otherwise computed in f64. With
// `from_both_ends`, the upper half counts back from `last`, which is then met exactly.
typedef struct {
  void *y;
  gk_dtype dtype;
  int64_t count;
  gk_scalar first, step;
  bool from_both_ends;
  double last;
} arange_args;

// Reports a row whose count of positive weights is NaN, or less than `needed`.
typedef struct {
  const float *counts;
  int64_t rows, needed;
} check_weights_args;

#define RANDOM_KERNELS(X) X(draw) X(arange) X(check_weights)

#endif
