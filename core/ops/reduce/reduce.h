// What other ops use of the reductions. A set of axes has bit i for axis i.
#ifndef GK_OPS_REDUCE_REDUCE_H
#define GK_OPS_REDUCE_REDUCE_H

#include "runtime/op.h"

#define ALL_AXES (~0U)

// What a reduction's options ask of x.
typedef struct {
  unsigned axes;
  int64_t length;         // the elements that make one result
  gk_shape kept, result;  // x's shape with size 1 along the axes, and the result's
} reduction_plan;

bool op_plan_reduction(op_frame *op, const gk_tensor *x, gk_reduce_options options,
                       reduction_plan *plan);

// Fails if there is nothing to take an extreme of.
bool op_can_choose(op_frame *op, const gk_tensor *x, const reduction_plan *plan);

// A sum, a mean or an extreme. `y` and `position` are contiguous, of any shape that has the right
// number of elements, or NULL. An extreme has the dtype of x.
void op_reduce(op_frame *op, gk_reduction which, const gk_tensor *x, unsigned axes, gk_tensor *y,
               gk_tensor *position);

// Undoes a broadcast: sums `from` over the axes that `to` lacks or has with size 1. Both have float
// types, and `to` is contiguous.
void op_sum_to(op_frame *op, gk_tensor *to, const gk_tensor *from);

// Running sums into the contiguous `y`, from the start of the axis or, if `reverse`, from its end.
void op_cumsum(op_frame *op, gk_tensor *y, const gk_tensor *x, int axis, bool reverse);

#endif
