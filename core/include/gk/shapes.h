// Ops that change a tensor's shape or move its elements, and keep their values. They take every
// dtype. Gradients: x.
#ifndef GK_SHAPES_H
#define GK_SHAPES_H

#include "gk/tensor.h"

// ---- Views. They share the storage of x, and `*view` is never a destination. ----

// The positions first, first + step, ... of one axis. A step of 0 takes `first` alone, whatever the
// length, and drops the axis.
typedef struct {
  int64_t first, length, step;
} gk_range;

// A range of each of the first `count` axes.
GK_API gk_status gk_slice(gk_context *cx, const gk_tensor *x, const gk_range *ranges, int count,
                          gk_tensor **view, gk_saved **saved);

// Cuts `axis` into `count` parts, whose sizes must add up to its own. Backward takes a dy for each.
GK_API gk_status gk_split(gk_context *cx, const gk_tensor *x, const int64_t *sizes, int count,
                          int axis, gk_tensor **views, gk_saved **saved);

// Drops those of a set of axes that have size 1. The empty set stands for all.
GK_API gk_status gk_squeeze(gk_context *cx, const gk_tensor *x, int64_t axes, gk_tensor **view,
                            gk_saved **saved);

// Adds an axis of size 1, which is `axis` of the result.
GK_API gk_status gk_unsqueeze(gk_context *cx, const gk_tensor *x, int axis, gk_tensor **view,
                              gk_saved **saved);

// Swaps the axes of a matrix. A tensor with fewer axes stays as it is.
GK_API gk_status gk_transpose_matrix(gk_context *cx, const gk_tensor *x, gk_tensor **view,
                                     gk_saved **saved);

// ---- Copies ----

// Reverses each of a set of axes.
GK_API gk_status gk_flip(gk_context *cx, const gk_tensor *x, int64_t axes, gk_tensor **y,
                         gk_saved **saved);

// Surrounds x with `value`. The `count` widths come in pairs, before and after, for the last axis,
// then the one before it, and so on. A negative width cuts.
GK_API gk_status gk_pad(gk_context *cx, const gk_tensor *x, const int64_t *widths, int count,
                        gk_scalar value, gk_tensor **y, gk_saved **saved);

// Of each matrix in the last two axes, the elements whose column less their row is at most
// (gk_tril) or at least (gk_triu) `diagonal`. The others become 0. f64 is refused.
GK_API gk_status gk_tril(gk_context *cx, const gk_tensor *x, int64_t diagonal, gk_tensor **y,
                         gk_saved **saved);
GK_API gk_status gk_triu(gk_context *cx, const gk_tensor *x, int64_t diagonal, gk_tensor **y,
                         gk_saved **saved);

#endif
