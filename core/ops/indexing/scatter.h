// Picking by index, and its reverse. In the gradient of an op that picks, each dy is added where it
// was picked from, with no atomics.
#ifndef GK_OPS_INDEXING_SCATTER_H
#define GK_OPS_INDEXING_SCATTER_H

#include "ops/saved.h"

// The elements of `t` that `index` picks along `axis`, as gk_gather defines them.
picks op_picks(op_frame *op, const gk_tensor *t, int axis, const char *name,
               const gk_tensor *index);

// Checks that the shape of `index` suits that.
bool op_index_fits(op_frame *op, const gk_tensor *x, int axis, const gk_tensor *index);

// Writes to those elements: see put_step. `source` and `wins` broadcast to `index`, or are NULL.
void op_put(op_frame *op, put_step step, gk_tensor *t, int axis, const char *name,
            const gk_tensor *index, const gk_tensor *source, const gk_tensor *wins);

// The index with which a gather from `t` picks the slices that `ids` name. It repeats them.
const gk_tensor *op_slice_index(op_frame *op, const gk_tensor *t, int axis, const gk_tensor *ids);

// Each function below writes a gradient or adds it to any buffer, as allow_any_buffer promises.

// That of a gather. `distinct` promises that no index repeats.
void op_scatter(op_frame *op, grad_slot dx, int axis, const gk_tensor *index, const gk_tensor *dy,
                bool distinct);

// That of an index_select.
void op_scatter_slices(op_frame *op, grad_slot dx, int axis, const char *name, const gk_tensor *ids,
                       const gk_tensor *dy);

// Each dy goes to the element with its offset in row-major order. An offset just past the last
// element drops it.
void op_scatter_offsets(op_frame *op, grad_slot dx, const gk_tensor *offsets, const gk_tensor *dy);

#endif
