// Ops along the rows of sparse tensors, and gather and scatter. Only present elements take part.
// Arithmetic takes f32, f16 and bf16, and sums in f32 or better, in a fixed order.
#ifndef GK_SPARSE_ROWS_H
#define GK_SPARSE_ROWS_H

#include "gk/sparse.h"

// The softmax of scale * s along each row. A row of only -inf gives 0. Gradients: s.
GK_API gk_status gk_sparse_softmax(gk_context *cx, const gk_sparse *s, double scale, gk_sparse **y,
                                   gk_saved **saved);

// Dense [batch, rows]. A row with nothing present gives 0, or -inf. NaN is the greatest value, and
// the first maximum gets the gradient. Gradients: s.
GK_API gk_status gk_sparse_row_sum(gk_context *cx, const gk_sparse *s, gk_tensor **y,
                                   gk_saved **saved);
GK_API gk_status gk_sparse_row_max(gk_context *cx, const gk_sparse *s, gk_tensor **y,
                                   gk_saved **saved);

// The sum of all elements, with no axes. That of integers or bools is i64. Gradients: s.
GK_API gk_status gk_sparse_sum(gk_context *cx, const gk_sparse *s, gk_tensor **y, gk_saved **saved);

// s[b][i][j] +- v[b][i], for v of [..., rows]. Unequal dtypes give f32. Gradients: s, v.
GK_API gk_status gk_sparse_row_add(gk_context *cx, const gk_sparse *s, const gk_tensor *v,
                                   gk_sparse **y, gk_saved **saved);
GK_API gk_status gk_sparse_row_sub(gk_context *cx, const gk_sparse *s, const gk_tensor *v,
                                   gk_sparse **y, gk_saved **saved);

// s[b][i][j] times or over v[b][i], with the dtypes of gk_binary. Gradients: s, v.
GK_API gk_status gk_sparse_row_mul(gk_context *cx, const gk_sparse *s, const gk_tensor *v,
                                   gk_sparse **y, gk_saved **saved);
GK_API gk_status gk_sparse_row_div(gk_context *cx, const gk_sparse *s, const gk_tensor *v,
                                   gk_sparse **y, gk_saved **saved);

// x[b][i] +- y[b][j] on the layout, for x of [..., rows] and y of [..., cols]. Unequal dtypes give
// f32. Gradients: x, y.
GK_API gk_status gk_sparse_broadcast_add(gk_context *cx, const gk_tensor *x, const gk_tensor *y,
                                         const gk_layout *layout, gk_sparse **out,
                                         gk_saved **saved);
GK_API gk_status gk_sparse_broadcast_sub(gk_context *cx, const gk_tensor *x, const gk_tensor *y,
                                         const gk_layout *layout, gk_sparse **out,
                                         gk_saved **saved);

// In both ops below, `index` holds an i32 or i64 sparse tensor, or NULL, for each of the batch, the
// rows and the columns. There is at least one, and all have one layout. Each of their elements
// points at a position: along an axis with no index, at its own. An index out of range is a fault.

// The elements of s, of any dtype, that the indices point at; an absent one reads as 0. The result
// has the indices' layout. Gradients: s.
GK_API gk_status gk_sparse_gather(gk_context *cx, const gk_sparse *s,
                                  const gk_sparse *const index[3], gk_sparse **y, gk_saved **saved);

typedef enum {
  GK_SCATTER_SUM,   // integers keep their dtype, and wrap round
  GK_SCATTER_NONE,  // the last source in order of (batch entry, row, column) wins; of any dtype
} gk_scatter_reduction;

// Sends each element of s to where the indices, which have its layout, point on `layout`. Writes
// to absent elements are dropped, and an element that gets none is 0. Gradients: s.
GK_API gk_status gk_sparse_scatter(gk_context *cx, const gk_sparse *s,
                                   const gk_sparse *const index[3], const gk_layout *layout,
                                   gk_scatter_reduction reduce, gk_sparse **y, gk_saved **saved);

#endif
