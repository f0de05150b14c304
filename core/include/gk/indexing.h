// Ops that join tensors or pick elements. They take every dtype, and have gradients in f32, f16 and
// bf16. Indices are i32 or i64 and count from 0; one that is out of range is wrong data, and picks
// a zero. Where an index repeats, its gradients are added in f32, in the same order on every run.
#ifndef GK_INDEXING_H
#define GK_INDEXING_H

#include "gk/tensor.h"

// The parts have one dtype, and the same sizes but for `axis`. Gradients: each part.
GK_API gk_status gk_cat(gk_context *cx, const gk_tensor *const *parts, int count, int axis,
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

#endif
