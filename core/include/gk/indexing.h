// Ops that join tensors, or pick or place elements. They take every dtype, and have gradients in
// f32, f16 and bf16. Indices are i32 or i64 and count from 0; one that is out of range is wrong
// data, and picks a zero. Where an index repeats, its gradients are added in f32, in the same order
// on every run.
#ifndef GK_INDEXING_H
#define GK_INDEXING_H

#include "gk/elementwise.h"

// The parts have one dtype, and the same sizes but for `axis`. Gradients: each part.
GK_API gk_status gk_cat(gk_context *cx, const gk_tensor *const *parts, int count, int axis,
                        gk_tensor **y, gk_saved **saved);

// The parts have one dtype and one shape, and `axis` of the result is new. Gradients: each part.
GK_API gk_status gk_stack(gk_context *cx, const gk_tensor *const *parts, int count, int axis,
                          gk_tensor **y, gk_saved **saved);

// With axis 1, y[i][j][k] = x[i][index[i][j][k]][k]. `index` has the rank of x, and no other axis
// of it is longer than x's. Gradients: x.
GK_API gk_status gk_gather(gk_context *cx, const gk_tensor *x, int axis, const gk_tensor *index,
                           gk_tensor **y, gk_saved **saved);

// The slices of x at these positions of `axis`, which the axes of `index` replace. Gradients: x.
GK_API gk_status gk_index_select(gk_context *cx, const gk_tensor *x, int axis,
                                 const gk_tensor *index, gk_tensor **y, gk_saved **saved);

// The rows of a [V, D] weight: ids of shape [...] give [..., D]. Gradients: weight.
GK_API gk_status gk_embedding(gk_context *cx, const gk_tensor *weight, const gk_tensor *ids,
                              gk_tensor **y, gk_saved **saved);

// The k largest values along `axis`, largest first, and their i64 positions. NaN is the largest
// value, and a tie goes to the lower position. `indices` may be NULL. Backward takes the gradient
// of `values`. Gradients: x. By-products: "indices".
GK_API gk_status gk_topk(gk_context *cx, const gk_tensor *x, int64_t k, int axis,
                         gk_tensor **values, gk_tensor **indices, gk_saved **saved);

// A stable sort along `axis`, with the results and the gradient of gk_topk.
GK_API gk_status gk_sort(gk_context *cx, const gk_tensor *x, int axis, bool descending,
                         gk_tensor **values, gk_tensor **indices, gk_saved **saved);

// The reverse of gk_gather: a copy of x in which, with axis 1, y[i][index[i][j][k]][k] is
// source[i][j][k], or gains it. `source` is a number, or has x's dtype and no axis shorter than
// that of `index`. In gk_scatter, the last source of a repeated index wins, and it alone has a
// gradient. Gradients: x, source.
GK_API gk_status gk_scatter(gk_context *cx, const gk_tensor *x, int axis, const gk_tensor *index,
                            gk_operand source, gk_tensor **y, gk_saved **saved);
GK_API gk_status gk_scatter_add(gk_context *cx, const gk_tensor *x, int axis,
                                const gk_tensor *index, gk_operand source, gk_tensor **y,
                                gk_saved **saved);

// A copy of x in which slice index[i] of `axis` gains slice i of `source`. The index has one axis.
// Gradients: x, source.
GK_API gk_status gk_index_add(gk_context *cx, const gk_tensor *x, int axis, const gk_tensor *index,
                              const gk_tensor *source, gk_tensor **y, gk_saved **saved);

// Overwrites those slices of `target`, in time that follows `source` alone. The last one wins.
GK_API gk_status gk_index_copy(gk_context *cx, gk_tensor *target, int axis, const gk_tensor *index,
                               const gk_tensor *source);

// [..., classes] for `ids` of [...], with 1 at each id and 0 elsewhere. With -1 for `classes` it
// takes the largest id plus one, and waits for the device.
GK_API gk_status gk_one_hot(gk_context *cx, const gk_tensor *ids, int64_t classes, gk_dtype dtype,
                            gk_tensor **y);

// i64 [count, axes of x]: the positions of the elements that are not 0, in row-major order. It
// waits for the device.
GK_API gk_status gk_nonzero(gk_context *cx, const gk_tensor *x, gk_tensor **y);

#endif
