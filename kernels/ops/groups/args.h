// Sorting rows into groups, as MoE routing does with tokens and experts; permuting the rows; and
// segmented sums over the groups. Rows and groups number less than 2^31.
#ifndef GK_KERNELS_OPS_GROUPS_ARGS_H
#define GK_KERNELS_OPS_GROUPS_ARGS_H

#include "common/queue.h"

// With more groups than this, `by_size` lists them by id.
#define MAX_RANKED_GROUPS 1024

// The extents of `count` consecutive groups among `rows` rows. Every row is in a group.
typedef struct {
  int64_t rows, count;
  int32_t *offsets;     // [count + 1]: rises from 0 to `rows`, even after a fault
  int32_t *by_size;     // [count]: ids by falling size; of two equal sizes, the lower id first
  bool ends_with_none;  // the last group is that of the id -1, and is last in `by_size` too
} group_table;

// Fills the table from the sizes, by an exclusive scan. Reports FAULT_NEGATIVE or FAULT_SUM.
typedef struct {
  group_table table;
  const void *sizes;  // [count]
  gk_dtype dtype;
  int64_t stride;
} partition_args;

// A stable sort. An id outside 0 .. count - 1 is reported under `name`, and counts as 0. With
// more than MAX_RANKED_GROUPS groups, `sizes` and the table's arrays may all be NULL, and the cost
// then follows the rows alone. If the table ends with none, -1 is an id too: it sorts last, and its
// `inverse` is -1.
typedef struct {
  group_table table;
  const char *name;
  const void *ids;  // [rows]
  gk_dtype dtype;
  int32_t per_source;
  int32_t *sizes;                              // [count]
  int32_t *sorted, *order, *inverse, *source;  // [rows]
} sort_ids_args;

// out[r] = x[index[r]], for rows of `row_bytes`. Every index is valid.
typedef struct {
  void *out;
  const void *x;
  const int32_t *index;
  int64_t rows, row_bytes;
} take_rows_args;

// A segmented sum: row g of `out` is set to the sum of group g's rows of x or, with `add`,
// accumulates it.
typedef struct {
  void *out;      // [count, width]
  const void *x;  // [rows, width], with rows `pitch` elements apart
  gk_dtype out_dtype, dtype;
  const int32_t *offsets;  // NULL for one group
  int64_t rows, count, width, pitch;
  bool add;
  const int32_t *gather;  // if not NULL, row r is weights[r] times the stored row gather[r]
  const float *weights;
} group_sums_args;

#define GROUPS_KERNELS(X) X(partition) X(sort_ids) X(take_rows) X(group_sums)

#endif
