// Tables that say which rows belong to which group, built on the op's device with no sync.
//
// Every tensor here is a contiguous i32 temporary of the op's frame. Rows and groups must number
// less than 2^31. After a failure the tensors are not to be used.
#ifndef GK_LAYOUT_SORT_H
#define GK_LAYOUT_SORT_H

#include "runtime/op.h"

typedef struct {
  // [count + 1]. It rises from 0 to exactly `rows`, even after a fault, so kernels need no guards.
  const gk_tensor *offsets;
  // [count]. The longest group first, and the lower id of two as long. Above MAX_RANKED_GROUPS it
  // lists the groups by id.
  const gk_tensor *by_size;
} partition;

// Declares `sizes`, an i32 or i64 vector, as an input. Sizes that are negative or do not add up to
// `rows` are a fault. They may lie on the CPU while the op runs on a GPU: then they are checked at
// once.
bool op_partition(op_frame *op, const gk_tensor *sizes, int64_t rows, partition *out);

// The same from an array on the host. A recorded graph keeps its present values.
bool op_partition_array(op_frame *op, const int64_t *sizes, int64_t count, int64_t rows,
                        partition *out);

typedef struct {
  partition partition;
  const gk_tensor *offsets;  // the partition's
  const gk_tensor *sizes;    // [count]
  const gk_tensor *ids;      // [rows], sorted
  const gk_tensor *order;    // each row's position in the unsorted ids
  const gk_tensor *inverse;  // each position's row
  const gk_tensor *source;   // order / per_source
} sorted_ids;

// Sorts the elements of `ids`, an i32 or i64 tensor of the op, and keeps equal ones in order. An id
// outside 0 .. count - 1 is a fault, reported under the static `name`, and counts as 0.
bool op_sort(op_frame *op, const char *name, const gk_tensor *ids, int64_t count,
             int64_t per_source, sorted_ids *out);

// The same, where -1 stands for no group. Those ids sort last, so `offsets` may end before `rows`,
// and their `inverse` is -1.
bool op_sort_partial(op_frame *op, const char *name, const gk_tensor *ids, int64_t count,
                     int64_t per_source, sorted_ids *out);

// op_sort, but where the ids are few for `count`, it leaves out what has an entry for each group.
bool op_sort_few(op_frame *op, const char *name, const gk_tensor *ids, int64_t count,
                 sorted_ids *out);

#endif
