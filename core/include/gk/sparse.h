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

// `s` on this device and in this dtype. The two share their blocks if nothing changes.
GK_API gk_status gk_sparse_to(gk_context *cx, const gk_sparse *s, gk_device device, gk_dtype dtype,
                              gk_sparse **out);

// ---- Rearranging, of every dtype. Gradients: s. ----

// The values of `s` on another layout of the same rows and columns. Absent ones read as 0.
GK_API gk_status gk_sparse_adapt(gk_context *cx, const gk_sparse *s, const gk_layout *layout,
                                 gk_sparse **y, gk_saved **saved);

GK_API gk_status gk_sparse_transpose(gk_context *cx, const gk_sparse *s, gk_sparse **y,
                                     gk_saved **saved);

// [B, M, N] to [B parts, M, N / parts], where entry b parts + h is part h of entry b; and back.
GK_API gk_status gk_sparse_split(gk_context *cx, const gk_sparse *s, int64_t parts, gk_sparse **y,
                                 gk_saved **saved);
GK_API gk_status gk_sparse_merge(gk_context *cx, const gk_sparse *s, int64_t parts, gk_sparse **y,
                                 gk_saved **saved);

// The whole repeated along each axis; and each batch entry `times` times in a row.
GK_API gk_status gk_sparse_tile(gk_context *cx, const gk_sparse *s, const int64_t times[3],
                                gk_sparse **y, gk_saved **saved);
GK_API gk_status gk_sparse_repeat_interleave(gk_context *cx, const gk_sparse *s, int64_t times,
                                             gk_sparse **y, gk_saved **saved);

// ---- The ops of gk/elementwise.h and gk_cast, with their dtypes and gradients, on the present
// elements. The sparse operands have equal layouts, once a batch of 1 is repeated. ----

// A sparse tensor or, where that is NULL, a number.
typedef struct {
  const gk_sparse *sparse;
  gk_scalar number;
} gk_sparse_operand;

GK_API gk_status gk_sparse_unary(gk_context *cx, gk_unary_op which, const gk_sparse *s,
                                 gk_sparse **y, gk_saved **saved);
GK_API gk_status gk_sparse_binary(gk_context *cx, gk_binary_op which, gk_sparse_operand a,
                                  gk_sparse_operand b, gk_sparse **y, gk_saved **saved);

// s `which` dense or, with `dense_first`, dense `which` s. The last two axes of `dense` broadcast
// to the rows and columns. Gradients: the two operands, in that order.
GK_API gk_status gk_sparse_binary_dense(gk_context *cx, gk_binary_op which, const gk_sparse *s,
                                        const gk_tensor *dense, bool dense_first, gk_sparse **y,
                                        gk_saved **saved);

GK_API gk_status gk_sparse_where(gk_context *cx, const gk_sparse *mask, gk_sparse_operand a,
                                 gk_sparse_operand b, gk_sparse **y, gk_saved **saved);
GK_API gk_status gk_sparse_cast(gk_context *cx, const gk_sparse *s, gk_dtype dtype, gk_sparse **y,
                                gk_saved **saved);

#endif
