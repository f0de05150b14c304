// The steps of sorting rows into groups that the CPU and the GPU share.
#ifndef GK_KERNELS_OPS_GROUPS_COMMON_H
#define GK_KERNELS_OPS_GROUPS_COMMON_H

#include "common/fault.h"
#include "common/numeric.h"
#include "ops/groups/args.h"

// Saturating addition of two sizes, neither negative, so that wrong sizes cannot wrap round to the
// right total.
HOST_DEVICE int64_t add_sizes(int64_t a, int64_t b) {
  return a > INT64_MAX - b ? INT64_MAX : a + b;
}

HOST_DEVICE int64_t checked_size(const partition_args *args, fault_sink faults, int64_t group) {
  int64_t size = load_integer(args->sizes, args->dtype, group * args->stride);
  if (size < 0) report_fault(faults, FAULT_NEGATIVE, size, 0);
  return max64(size, 0);
}

// Closes the last group, given the sum of all sizes.
HOST_DEVICE void end_partition(const group_table *table, fault_sink faults, int64_t sum) {
  if (sum != table->rows) report_fault(faults, FAULT_SUM, sum, table->rows);
  table->offsets[table->count] = (int32_t)table->rows;
}

// Writes a group into `by_size` by rank sort: its index there is the number of groups that precede
// it. `offsets` are the table's, or a copy in faster memory.
HOST_DEVICE void rank_group(const group_table *table, const int32_t *offsets, int64_t group) {
  int32_t self = (int32_t)group, place = self;
  int32_t ranked = (int32_t)table->count - table->ends_with_none;
  if (table->count <= MAX_RANKED_GROUPS && self < ranked) {
    int32_t size = offsets[self + 1] - offsets[self];
    place = 0;
    for (int32_t other = 0; other < ranked; other++) {
      place += offsets[other + 1] - offsets[other] > size - (other < self);
    }
  }
  table->by_size[place] = self;
}

// The group of the id at `position`.
HOST_DEVICE int32_t checked_id(const sort_ids_args *args, fault_sink faults, int64_t position) {
  int64_t id = load_integer(args->ids, args->dtype, position);
  int64_t count = args->table.count - args->table.ends_with_none;
  if (id == -1 && args->table.ends_with_none) return (int32_t)count;
  return check_index(faults, id, count) ? (int32_t)id : 0;
}

// Records that the id at `position` is sorted to `row`. Without `inverse`, `source` is not written.
HOST_DEVICE void place_id(const sort_ids_args *args, int32_t id, int32_t position, int32_t row) {
  bool is_none = args->table.ends_with_none && id == args->table.count - 1;
  args->sorted[row] = is_none ? -1 : id;
  args->order[row] = position;
  if (!args->inverse) return;
  args->inverse[position] = is_none ? -1 : row;
  args->source[row] = position / args->per_source;
}

// The first row of a group, or with `count` the end of the last.
HOST_DEVICE int64_t group_start(const group_sums_args *args, int64_t group) {
  return args->offsets ? args->offsets[group] : group * args->rows;
}

#endif
