// Running sums of [outer, length, inner] along the middle axis. A task is a band of columns of one
// outer position, with a sum for each column; it converts as many adjacent rows at a time as fit a
// span. If whole outer positions fit one, a task takes several.
#include "cpu/cpu.h"

#define BAND 256

typedef union {
  double real[BAND];
  uint64_t integer[BAND];
} column_sums;

// Scans adjacent elements from `first` on, which lie as `part` says. Its first outer position goes
// on from `sums`, and any others start from 0.
static void scan_span(const cumsum_args *args, column_sums *sums, int64_t first,
                      reduce_sizes part) {
  const int64_t count = part.outer * part.length * part.inner;
  const int64_t step = args->reverse ? -part.inner : part.inner;
  const int64_t start = args->reverse ? (part.length - 1) * part.inner : 0;
// A single column keeps its sum in a register; several vectorise.
#define SCAN(values, sum, Value, Sum)                                                       \
  for (int64_t outer = 0; outer < part.outer; outer++) {                                    \
    __typeof__(&*(values)) first_row = (values) + outer * part.length * part.inner + start; \
    if (part.inner == 1) {                                                                  \
      Sum total = outer == 0 ? *(sum) : 0;                                                  \
      for (int64_t n = 0; n < part.length; n++)                                             \
        first_row[n * step] = (Value)(total += first_row[n * step]);                        \
      *(sum) = total;                                                                       \
      continue;                                                                             \
    }                                                                                       \
    if (outer > 0) memset(sum, 0, (size_t)part.inner * sizeof(Sum));                        \
    for (int64_t n = 0; n < part.length; n++) {                                             \
      for (int64_t i = n * step; i < n * step + part.inner; i++) {                          \
        first_row[i] = (Value)((sum)[i - n * step] += first_row[i]);                        \
      }                                                                                     \
    }                                                                                       \
  }
  if (dtype_is_real(args->x_dtype)) {
    float values[SPAN];
    load_at(values, args->x, args->x_dtype, first, count);
    SCAN(values, sums->real, float, double)
    store_at(args->y, args->y_dtype, first, values, count);
  } else {
    int64_t *y = (int64_t *)args->y + first;
    load_integer_span(y, element_at(args->x, args->x_dtype, first), args->x_dtype, 1, count);
    SCAN(y, sums->integer, int64_t, uint64_t)
  }
#undef SCAN
}

// The largest part that one span takes.
static reduce_sizes span_part(reduce_sizes size) {
  if (size.inner > BAND) return (reduce_sizes){1, 1, BAND};
  return (reduce_sizes){max64(1, SPAN / (size.length * size.inner)), SPAN / size.inner, size.inner};
}

static void scan_bands(task_range r) {
  const cumsum_args *args = r.args;
  const reduce_sizes size = args->size, most = span_part(size);
  const int64_t bands = ceil_div(size.inner, BAND);
  FOR_RANGE (task, r) {
    int64_t outer = task / bands * most.outer, column = task % bands * BAND;
    reduce_sizes part = {min64(most.outer, size.outer - outer), 0,
                         min64(BAND, size.inner - column)};
    column_sums sums;
    memset(&sums, 0, (size_t)part.inner * sizeof(double));
    for (int64_t done = 0; done < size.length; done += part.length) {
      part.length = min64(most.length, size.length - done);
      int64_t row = outer * size.length + (args->reverse ? size.length - done - part.length : done);
      scan_span(args, &sums, row * size.inner + column, part);
    }
  }
}

gk_status cpu_cumsum(queue *q, const cumsum_args *args) {
  reduce_sizes size = args->size;
  int64_t tasks = ceil_div(size.outer, span_part(size).outer) * ceil_div(size.inner, BAND);
  parallel_for(q, tasks, size.outer * size.length * size.inner, scan_bands, args);
  return GK_OK;
}
