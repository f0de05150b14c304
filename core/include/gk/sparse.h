// Sparse tensors: a layout, and its blocks packed as [count, block, block] in order of (batch
// entry, block row, block column). Absent elements of a partial block are stored as 0.
//
// A sparse tensor is immutable, so a `gk_sparse **` receives a reference that the caller releases
// and is never a destination. A dense argument is [..., rows, cols], with its leading axes folded
// into the batch. Whatever has a batch of 1 is repeated to fit the other arguments.
#ifndef GK_SPARSE_H
#define GK_SPARSE_H

#include "gk/elementwise.h"
#include "gk/layout.h"

GK_API gk_sparse *gk_sparse_retain(const gk_sparse *s);
GK_API void gk_sparse_release(gk_sparse *s);  // NULL is ignored

// Both live as long as `s`. The blocks are contiguous and read-only.
GK_API const gk_layout *gk_sparse_layout(const gk_sparse *s);
GK_API const gk_tensor *gk_sparse_blocks(const gk_sparse *s);

// ---- Conversions, of every dtype ----

// Copies packed blocks, and sets their absent elements to 0. Gradients: blocks.
GK_API gk_status gk_sparse_new(gk_context *cx, const gk_tensor *blocks, const gk_layout *layout,
                               gk_sparse **y, gk_saved **saved);

// Gradients: x.
GK_API gk_status gk_sparse_from_dense(gk_context *cx, const gk_tensor *x, const gk_layout *layout,
                                      gk_sparse **y, gk_saved **saved);

// [batch, rows, cols], with `fill` for the absent elements. Gradients: s.
GK_API gk_status gk_sparse_to_dense(gk_context *cx, const gk_sparse *s, gk_scalar fill,
                                    gk_tensor **y, gk_saved **saved);

#endif
