// Sums, means, extremes, variances and norms over any axes, and running sums.
#ifndef GK_REDUCE_H
#define GK_REDUCE_H

#include "gk/options.h"
#include "gk/reduction.h"
#include "gk/tensor.h"

typedef struct {
  bool has_axis;  // without one, and without `axes`, all elements are reduced
  int axis;
  bool keepdim;  // the reduced axes stay, with size 1
  int64_t axes;  // a set of further axes to reduce
} gk_reduce_options;

// Floats keep their type, and add up in f32 or better, in a fixed order. The sum of integers is
// i64, and their mean f32. NaN is the largest and the smallest value. GK_ARGMAX and GK_ARGMIN give
// the i64 position of the first extreme, in row-major order of the reduced axes. GK_ANY and GK_ALL
// give bools: whether any element, or each, is not 0.
// Gradients: x, of which only the first extreme gets one.
GK_WITH_OPTIONS(gk_reduce, (cx, which, x, options, y, saved), gk_context *cx, gk_reduction which,
                const gk_tensor *x, const gk_reduce_options *options, gk_tensor **y,
                gk_saved **saved);

// The sum of squared deviations from the mean, over the count less `correction`; and its root. A
// correction of 1 gives the sample variance. Integers give f32. Gradients: x.
GK_WITH_OPTIONS(gk_var, (cx, x, correction, options, y, saved), gk_context *cx, const gk_tensor *x,
                double correction, const gk_reduce_options *options, gk_tensor **y,
                gk_saved **saved);
GK_WITH_OPTIONS(gk_std, (cx, x, correction, options, y, saved), gk_context *cx, const gk_tensor *x,
                double correction, const gk_reduce_options *options, gk_tensor **y,
                gk_saved **saved);

// The vector norm (sum |x|^p)^(1/p). A p of 0 counts what is not 0, and an infinite one gives the
// largest or smallest |x|. Integers give f32. Gradients: x, and 0 where the norm is 0.
GK_WITH_OPTIONS(gk_norm, (cx, x, p, options, y, saved), gk_context *cx, const gk_tensor *x,
                double p, const gk_reduce_options *options, gk_tensor **y, gk_saved **saved);

// Running sums along `axis`. Floats keep their type and add up in f64; integers give i64.
// Gradients: x.
GK_API gk_status gk_cumsum(gk_context *cx, const gk_tensor *x, int axis, gk_tensor **y,
                           gk_saved **saved);

#endif
