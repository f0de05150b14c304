// What other ops use of the reductions.
#ifndef GK_OPS_REDUCE_H
#define GK_OPS_REDUCE_H

#include "runtime/op.h"

// Undoes a broadcast: sums `from` over the axes that `to` lacks or has with size 1. Both have float
// types, and `to` is contiguous.
void op_sum_to(op_frame *op, gk_tensor *to, const gk_tensor *from);

#endif
