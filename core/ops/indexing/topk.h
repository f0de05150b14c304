// Top-k and sorting, for other ops.
#ifndef GK_OPS_INDEXING_TOPK_H
#define GK_OPS_INDEXING_TOPK_H

#include "runtime/op.h"

// Fills the contiguous results, whose size along `axis` is k, with the largest or the smallest.
void op_topk(op_frame *op, const gk_tensor *x, int axis, bool smallest, gk_tensor *values,
             gk_tensor *indices);

#endif
