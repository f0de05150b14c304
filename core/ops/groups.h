// Gathering rows by index and summing them by group, as steps of other ops. They check nothing:
// tensors are contiguous unless a comment says otherwise, and indices are valid i32.
#ifndef GK_OPS_GROUPS_H
#define GK_OPS_GROUPS_H

#include "runtime/op.h"

// out[r] = x[index[r]], in any dtype. `out` has one row for each index, and x's rows are as long.
bool op_take_rows(op_frame *op, gk_tensor *out, const gk_tensor *x, const gk_tensor *index);

// Sums each group's rows of x [rows, N] into `out` [G, N] or, with `add`, onto it. The two may have
// any float dtypes, and x any row pitch. `offsets` is a partition's, or NULL for one group.
bool op_group_sums(op_frame *op, gk_tensor *out, const gk_tensor *x, const gk_tensor *offsets,
                   bool add);

// The same where row r is weights[r], an f32, times x[index[r]].
bool op_weighted_group_sums(op_frame *op, gk_tensor *out, const gk_tensor *x,
                            const gk_tensor *index, const gk_tensor *weights,
                            const gk_tensor *offsets, bool add);

#endif
