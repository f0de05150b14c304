// Groups of rows on the CPU. The scan of the sizes and the stable counting sort of the ids run on
// one thread. Threads take whole rows of a permutation. In the segmented sum of x [rows, width], a
// thread takes SUM_COLUMNS columns of one group and adds its rows in order, so the number of
// threads does not change the result.
#include <stdlib.h>

#include "cpu/cpu.h"
#include "ops/groups/common.h"

// The columns that one thread sums: few enough that a single group keeps several threads busy.
#define SUM_COLUMNS 256

VECTORISED static void rank_groups(const group_table *table) {
  for (int64_t group = 0; group < table->count; group++) rank_group(table, table->offsets, group);
}

gk_status cpu_partition(queue *q, const partition_args *args) {
  const group_table *table = &args->table;
  fault_sink faults = queue_faults(q, "sizes");
  int64_t sum = 0;
  for (int64_t group = 0; group < table->count; group++) {
    table->offsets[group] = (int32_t)min64(sum, table->rows);
    sum = add_sizes(sum, checked_size(args, faults, group));
  }
  end_partition(table, faults, sum);
  rank_groups(table);
  return GK_OK;
}

static int compare_keys(const void *a, const void *b) {
  int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;
  return (x > y) - (x < y);
}

// Each key is an id above its position.
static gk_status sort_by_comparing(queue *q, const sort_ids_args *args) {
  int64_t rows = args->table.rows, *keys = queue_scratch(q, (size_t)rows * sizeof *keys);
  if (!keys) return GK_ERROR_MEMORY;
  fault_sink faults = queue_faults(q, args->name);
  for (int64_t i = 0; i < rows; i++) keys[i] = (int64_t)checked_id(args, faults, i) << 32 | i;
  qsort(keys, (size_t)rows, sizeof *keys, compare_keys);
  for (int32_t row = 0; row < rows; row++) {
    place_id(args, (int32_t)(keys[row] >> 32), (int32_t)(keys[row] & INT32_MAX), row);
  }
  return GK_OK;
}

gk_status cpu_sort_ids(queue *q, const sort_ids_args *args) {
  if (!args->sizes) return sort_by_comparing(q, args);
  const group_table *table = &args->table;
  fault_sink faults = queue_faults(q, args->name);
  int32_t *offsets = table->offsets, *sizes = args->sizes;
  memset(sizes, 0, (size_t)table->count * sizeof *sizes);
  for (int64_t i = 0; i < table->rows; i++) sizes[checked_id(args, faults, i)]++;

  // next[g] runs from the start of group g to its end, which is the offset of group g + 1.
  int32_t *next = offsets + 1, start = 0;
  offsets[0] = 0;
  for (int64_t group = 0; group < table->count; group++) {
    next[group] = start;
    start += sizes[group];
  }
  for (int32_t position = 0; position < table->rows; position++) {
    int32_t id = checked_id(args, faults, position);
    place_id(args, id, position, next[id]++);
  }
  rank_groups(table);
  return GK_OK;
}

static void take_rows(task_range r) {
  const take_rows_args *args = r.args;
  int64_t bytes = args->row_bytes;
  FOR_RANGE (row, r) {
    memcpy((char *)args->out + row * bytes, (const char *)args->x + args->index[row] * bytes,
           (size_t)bytes);
  }
}

gk_status cpu_take_rows(queue *q, const take_rows_args *args) {
  parallel_for(q, args->rows, args->rows * args->row_bytes / 4, take_rows, args);
  return GK_OK;
}

// Sums in f64, since a running f32 sum stops growing long before the rows run out.
VECTORISED static void sum_group(const group_sums_args *args, int64_t group, int64_t column) {
  int64_t count = min64(SUM_COLUMNS, args->width - column), end = group_start(args, group + 1);
  double sum[SUM_COLUMNS] = {0};
  float values[SUM_COLUMNS];
  for (int64_t row = group_start(args, group); row < end; row++) {
    int64_t stored = args->gather ? args->gather[row] : row;
    float weight = args->gather ? args->weights[row] : 1;
    load_at(values, args->x, args->dtype, stored * args->pitch + column, count);
    for (int64_t i = 0; i < count; i++) sum[i] += weight * values[i];
  }
  void *out = element_at(args->out, args->out_dtype, group * args->width + column);
  if (args->add) load_span(values, out, args->out_dtype, 1, count);
  for (int64_t i = 0; i < count; i++) values[i] = (float)(args->add ? sum[i] + values[i] : sum[i]);
  store_span(out, args->out_dtype, 1, values, count);
}

static void sum_groups(task_range r) {
  const group_sums_args *args = r.args;
  int64_t spans = ceil_div(args->width, SUM_COLUMNS);
  FOR_RANGE (i, r) sum_group(args, i / spans, i % spans * SUM_COLUMNS);
}

gk_status cpu_group_sums(queue *q, const group_sums_args *args) {
  int64_t spans = ceil_div(args->width, SUM_COLUMNS);
  parallel_for(q, args->count * spans, args->rows * args->width, sum_groups, args);
  return GK_OK;
}
