// Running sums of [outer, length, inner] along the middle axis. A task is a band of columns of one
// outer position, with a sum for each column. A band that is a whole row takes many rows at a time.
#include "cpu/cpu.h"

#define BAND 256

typedef union {
  double real[BAND];
  uint64_t integer[BAND];
} column_sums;

// Scans `rows` rows of `width` adjacent elements, from element `first` of x on.
static void scan_span(const cumsum_args *args, column_sums *sums, int64_t first, int64_t rows,
                      int64_t width) {
#define SCAN(values, sum, Value)                                              \
  for (int64_t step = 0; step < rows; step++) {                               \
    Value *row = (values) + (args->reverse ? rows - 1 - step : step) * width; \
    for (int64_t i = 0; i < width; i++) row[i] = (Value)((sum)[i] += row[i]); \
  }
  if (dtype_is_real(args->x_dtype)) {
    float values[SPAN];
    load_at(values, args->x, args->x_dtype, first, rows * width);
    SCAN(values, sums->real, float)
    store_at(args->y, args->y_dtype, first, values, rows * width);
  } else {
    int64_t *y = (int64_t *)args->y + first;
    load_integer_span(y, element_at(args->x, args->x_dtype, first), args->x_dtype, 1, rows * width);
    SCAN(y, sums->integer, int64_t)
  }
#undef SCAN
}

static void scan_bands(task_range r) {
  const cumsum_args *args = r.args;
  const reduce_sizes size = args->size;
  const int64_t bands = ceil_div(size.inner, BAND), most = bands == 1 ? SPAN / size.inner : 1;
  FOR_RANGE (task, r) {
    int64_t column = task % bands * BAND, width = min64(BAND, size.inner - column);
    column_sums sums;
    memset(&sums, 0, (size_t)width * sizeof(double));
    for (int64_t done = 0; done < size.length; done += most) {
      int64_t rows = min64(most, size.length - done);
      int64_t row = task / bands * size.length + (args->reverse ? size.length - done - rows : done);
      scan_span(args, &sums, row * size.inner + column, rows, width);
    }
  }
}

gk_status cpu_cumsum(queue *q, const cumsum_args *args) {
  reduce_sizes size = args->size;
  parallel_for(q, size.outer * ceil_div(size.inner, BAND), size.outer * size.length * size.inner,
               scan_bands, args);
  return GK_OK;
}
