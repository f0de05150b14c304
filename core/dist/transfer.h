// The steps of collectives, for ops that are built from them. Tensors are contiguous and on the
// op's device, and arrays have an entry per rank. Each step starts with an agreement (see job.h),
// and takes NULL after a failure.
#ifndef GK_DIST_TRANSFER_H
#define GK_DIST_TRANSFER_H

#include "dist/job.h"

// Sets aside what a step on this many bytes needs, so that it cannot run out of memory.
bool op_reserve_transfer(op_frame *op, size_t bytes);

bool op_broadcast(op_frame *op, gk_tensor *t, int root);

// `t` is f32, f64, i32 or i64. Only the first two have a mean.
bool op_all_reduce(op_frame *op, gk_tensor *t, gk_reduction reduction);

// `out` and `x` have one dtype and differ in the size of their first axis alone.
bool op_all_gather(op_frame *op, gk_tensor *out, const gk_tensor *x, const int64_t *received);
bool op_all_to_all(op_frame *op, gk_tensor *out, const gk_tensor *x, const int64_t *sent,
                   const int64_t *received);

// Sends `each` numbers to every rank and receives as many, on the host.
bool op_trade_counts(op_frame *op, const int64_t *sent, int64_t *received, int each);

#endif
