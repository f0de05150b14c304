// How split-KV decoding divides its work.
//
// A unit is up to 16 rows that see one list of keys: the heads that share a key head, times a few
// queries. The units of a sequence are cut into splits in proportion to its length, so one long
// sequence among short ones still spreads over the device. An item is one split of one unit.
#ifndef GK_KERNELS_OPS_PAGED_ATTENTION_SCHEDULE_H
#define GK_KERNELS_OPS_PAGED_ATTENTION_SCHEDULE_H

#include "ops/paged_attention/keys.h"

#define UNIT_ROWS 16

// A sequence's units are numbered by run of queries, group of heads, and run of heads in the group.
typedef struct {
  int32_t count, group, queries;  // the heads with one list, and the most queries of a unit
  fast_divisor heads;             // the most of a unit
  fast_divisor head_runs, groups, per_sequence;
} unit_shape;

static inline unit_shape shape_units(const paged_attention_args *args) {
  const int32_t groups = (int32_t)max64(args->kv_heads, args->layout.batch);
  const int32_t group = args->heads / groups, heads = (int32_t)min64(group, UNIT_ROWS);
  const int32_t queries = lists_blocks(args) ? 1 : (int32_t)min64(UNIT_ROWS / heads, args->queries);
  const int64_t head_runs = ceil_div(group, heads), query_runs = ceil_div(args->queries, queries);
  unit_shape shape = {(int32_t)(args->batch * query_runs * groups * head_runs),
                      group,
                      queries,
                      divisor_of(heads),
                      divisor_of(head_runs),
                      divisor_of(groups),
                      divisor_of(query_runs * groups * head_runs)};
  return shape;
}

// Row r of a unit is query r / shape.heads and head r % shape.heads, if the unit has those.
typedef struct {
  int32_t sequence, head, heads, query, queries;
} work_unit;

// Returns the remainder.
HOST_DEVICE int32_t divide_by(int32_t *number, fast_divisor by) {
  const int32_t whole = *number;
  *number = (int32_t)quotient((uint32_t)whole, by);
  return whole - *number * (int32_t)by.value;
}

HOST_DEVICE work_unit unit_at(const paged_attention_args *args, const unit_shape *shape,
                              int32_t sequence, int32_t number) {
  const int32_t most = (int32_t)shape->heads.value;
  const int32_t in_group = divide_by(&number, shape->head_runs) * most;
  const int32_t head = divide_by(&number, shape->groups) * shape->group + in_group;
  const int32_t query = number * shape->queries;
  const int32_t heads = shape->group - in_group, queries = args->queries - query;
  work_unit unit = {sequence, head, heads < most ? heads : most, query,
                    queries < shape->queries ? queries : shape->queries};
  return unit;
}

// Gives a row's head and query, and returns whether the unit has that row.
HOST_DEVICE bool unit_row(const unit_shape *shape, const work_unit *unit, int32_t row,
                          int32_t *head, int32_t *query) {
  const int32_t own_head = divide_by(&row, shape->heads);
  *head = unit->head + own_head;
  *query = unit->query + row;
  return own_head < unit->heads && row < unit->queries;
}

// No list of a sequence of any length has many more slots than this.
static inline int32_t most_slots(const paged_attention_args *args) {
  if (args->blocks) return args->block_count << args->block_shift;
  const int64_t capacity = (int64_t)args->table_width * args->page_size.value;
  if (args->layout.batch == 0) return (int32_t)min64(capacity, args->window);
  return (int32_t)min64(capacity, (int64_t)args->layout.longest_row << args->layout.shift);
}

// The splits of units that have work for `rounds` blocks, where `rate` is the splits wanted for
// each such round of all sequences. The margin keeps a whole quotient from being rounded down. The
// FMA is explicit, since two kernels must agree.
HOST_DEVICE int32_t count_splits(int32_t rounds, float rate) {
  const int32_t wanted = (int32_t)fmaf((float)rounds, rate, 1e-3F);
  const int32_t splits = wanted < rounds ? wanted : rounds;
  return splits > 1 ? splits : 1;
}

// A bound on the items that this gives.
static inline int64_t most_items(int64_t units, int64_t wanted) {
  return wanted + units + 1;
}

#endif
