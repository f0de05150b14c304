// Running a function on each row of a matrix, from several threads, with a workspace.
#ifndef GK_KERNELS_CPU_ROWS_H
#define GK_KERNELS_CPU_ROWS_H

#include "cpu/cpu.h"

// What a visit gets besides its row's number.
typedef struct {
  const queue *queue;
  const void *args;
  void *workspace;  // the thread's own
} row_worker;

typedef void row_function(const row_worker *worker, int64_t row);

// Visits rows 0 .. count - 1, each of which costs about as much as `length` elements.
gk_status for_each_row(queue *q, int64_t count, int64_t length, size_t workspace_bytes,
                       row_function *visit, const void *args);

// The size of `count` rows as f32.
static inline size_t float_rows(row_layout rows, int count) {
  return (size_t)(count * rows.length) * sizeof(float);
}

static inline float *load_row(float *to, const void *matrix, row_layout rows, int64_t row) {
  load_span(to, element_at(matrix, rows.dtype, row * rows.length), rows.dtype, 1, rows.length);
  return to;
}

static inline void store_row(void *matrix, row_layout rows, int64_t row, const float *from) {
  store_span(element_at(matrix, rows.dtype, row * rows.length), rows.dtype, 1, from, rows.length);
}

// Writes each term of the sum to `terms`, which may be `x`.
exp_sum sum_exponentials(float *terms, const float *x, int64_t length);

// Turns dy into the gradient of the row whose softmax, or log_softmax, is y.
void differentiate_softmax(float *dy, const float *y, int64_t length, bool logarithm);

#endif
