// The frame of an op on sparse tensors:
//
//   op_frame op = op_begin(cx, "sparse.softmax");
//   if (!op_sparse_input(&op, "s", s, FLOAT_TYPES)) return op_end(&op);
//   layout_view view;
//   op_layout(&op, s->layout, &view);
//   gk_tensor *out = op_blocks(&op, s->blocks->dtype, s->layout);
//   OP_RUN(&op, sparse_softmax, .layout = view, .x = s->blocks->data, .y = out->data);
//   softmax_slots *slots = op_save(&op, saved, softmax_backward, sizeof *slots);
//   if (slots) {
//     save_sparse_result(&op, &slots->dy, s->layout, out);
//     save_sparse_gradient(&op, &slots->ds, "s", s);
//     save_tensor(&op, &slots->y, "y", out);
//   }
//   return op_end_sparse(&op, s->layout, out, y);
//
// Results and gradients must have 0 for their absent elements: the kernel writes it, or
// op_clear_absent does. After a failure every call does nothing, and takes NULL for any object.
#ifndef GK_OPS_SPARSE_SPARSE_H
#define GK_OPS_SPARSE_SPARSE_H

#include "layout/sparse.h"
#include "ops/saved.h"

// ---- Results ----

// Unwritten blocks for a layout, which the frame owns.
gk_tensor *op_blocks(op_frame *op, gk_dtype dtype, const gk_layout *layout);

// Writes 0 to the absent elements of contiguous blocks. It costs nothing if no block is partial.
bool op_clear_absent(op_frame *op, const gk_layout *layout, gk_tensor *blocks);

// Ends an op whose result is these blocks on this layout. It takes over neither reference.
gk_status op_end_sparse(op_frame *op, const gk_layout *layout, const gk_tensor *blocks,
                        gk_sparse **out);

// ---- Batches ----

// A declared dense argument as [B, rows, cols], a view if it can be; B is 1 if it has two axes.
const gk_tensor *op_matrices(op_frame *op, const char *name, const gk_tensor *x);

// A reference to `s` if it has this batch, else to a copy with its one entry repeated.
gk_sparse *op_sparse_repeat(op_frame *op, const gk_sparse *s, int64_t batch);

// The gradient of what was repeated. `grad` and `copies` are contiguous, packed or dense, and
// `copies` holds a whole number of gradients one after another. They are summed in f32.
//
//   gk_tensor *copies = op_gradient_copies(op, grad, times);  // `grad` itself if times is 1
//   ... fill in copies ...
//   op_sum_copies(op, grad, copies);
gk_tensor *op_gradient_copies(op_frame *op, gk_tensor *grad, int64_t times);
bool op_sum_copies(op_frame *op, gk_tensor *grad, const gk_tensor *copies);

// ---- Dense tensors that broadcast over a layout (broadcast.c) ----

// A dense tensor's shape as [batch, rows, cols]. With `per_row` it is [..., rows], and otherwise
// its last two axes are the layout's or 1. False after a failure.
bool op_broadcast_shape(op_frame *op, const char *name, const gk_tensor *dense, bool per_row,
                        const gk_layout *layout, gk_shape *folded);

// Its value at each present element.
gk_sparse *op_spread(op_frame *op, const gk_tensor *dense, gk_shape folded,
                     const gk_layout *layout);

// The gradient of that, from packed f32 blocks. `grad` is contiguous.
void op_unspread(op_frame *op, gk_tensor *grad, gk_shape folded, const gk_layout *layout,
                 const gk_tensor *blocks);

// `grad` becomes `factor` times the sums along each row, or down each column, of packed blocks. It
// is [..., rows] or [..., cols], with the layout's batch or one entry for all (sparse_rows/rows.c).
void op_sum_rows(op_frame *op, gk_tensor *grad, const layout_view *view, const gk_tensor *dy,
                 float factor);
void op_sum_columns(op_frame *op, gk_tensor *grad, const layout_view *view, const gk_tensor *dy,
                    float factor);

// ---- Moving elements, of any one dtype, between contiguous tensors ----

// `blocks` become the elements of `dense`, which holds the layout's batch of matrices or one. It
// may have any strides.
bool op_pack(op_frame *op, const gk_layout *layout, gk_tensor *blocks, const gk_tensor *dense);

// The reverse, for the layout's whole batch. Absent elements become `fill`.
bool op_unpack(op_frame *op, gk_tensor *dense, const gk_layout *layout, const gk_tensor *blocks,
               gk_scalar fill);

// `target` becomes the elements of `source`, as in gk_sparse_adapt, where the batch of `from` is
// that of `to`, or 1.
void op_adapt(op_frame *op, const gk_layout *to, gk_tensor *target, const gk_layout *from,
              const gk_tensor *source);

#endif
