// Softmax, reductions, broadcasts, gather and scatter on block-sparse (BSR) tensors.
//
// For the softmax and the row reductions, a thread takes one row at a time. It copies the row's
// segments, one from each block of its block row (its "line"), end to end as f32, and then treats
// it as a dense row. The other kernels are parallel loops over elements or segments.
#include "ops/sparse_rows/common.h"

#include "cpu/cpu.h"
#include "ops/rowwise/common.h"

#define RUN 8  // the elements that broadcast_run takes

typedef struct {
  const layout_view *layout;
  int32_t line, first, end;  // the last two are block numbers
  int i;                     // within the blocks
  int64_t length;
} packed_row;

static packed_row row_at(const layout_view *v, int64_t row) {
  int32_t line = (int32_t)(row >> v->shift);
  int32_t first = v->row_start[line], end = v->row_start[line + 1];
  return (packed_row){
      v, line, first, end, (int)(row & (v->block - 1)), (int64_t)(end - first) * v->block};
}

static int64_t segment_offset(const packed_row *r, int32_t number) {
  return ((int64_t)number * r->layout->block + r->i) * r->layout->block;
}

static float *segment_of(const packed_row *r, float *values, int32_t number) {
  return values + (int64_t)(number - r->first) * r->layout->block;
}

static float *load_segments(const packed_row *r, float *to, const void *blocks, gk_dtype dtype) {
  for (int32_t number = r->first; number < r->end; number++) {
    const void *from = element_at(blocks, dtype, segment_offset(r, number));
    load_span(segment_of(r, to, number), from, dtype, 1, r->layout->block);
  }
  return to;
}

static void fill_absent(const packed_row *r, float *values, float filler) {
  const layout_view *v = r->layout;
  for (int32_t number = r->first; number < r->end; number++) {
    if (v->mask[number] == FULL_BLOCK) continue;
    for (int j = 0; j < v->block; j++) {
      if (!layout_bit(v, v->mask[number], r->i, j)) segment_of(r, values, number)[j] = filler;
    }
  }
}

static void store_segments(const packed_row *r, void *blocks, gk_dtype dtype, float *from) {
  fill_absent(r, from, 0);
  for (int32_t number = r->first; number < r->end; number++) {
    void *to = element_at(blocks, dtype, segment_offset(r, number));
    store_span(to, dtype, 1, segment_of(r, from, number), r->layout->block);
  }
}

// Gives each visit room for `copies` of the longest row.
static gk_status for_each_packed_row(queue *q, const layout_view *v, int copies,
                                     row_function *visit, const void *args) {
  int64_t rows = (int64_t)v->batch * v->block_rows * v->block;
  size_t bytes = (size_t)v->longest_row * (size_t)(v->block * copies) * sizeof(float);
  return for_each_row(q, rows, packed_size(v) / max64(rows, 1) + 1, bytes, visit, args);
}

VECTORISED static void softmax_packed_row(const row_worker *worker, int64_t row) {
  const sparse_softmax_args *args = worker->args;
  packed_row r = row_at(&args->layout, row);
  float *x = load_segments(&r, worker->workspace, args->x, args->dtype), scale = args->scale;
  float sign = (float)((scale > 0) - (scale < 0));
  for (int64_t i = 0; i < r.length; i++) x[i] *= sign;
  fill_absent(&r, x, -INFINITY);
  float inverse = inverse_sum(sum_exponentials(x, x, r.length, scale == 0 ? 1 : fabsf(scale)));
  for (int64_t i = 0; i < r.length; i++) x[i] *= inverse;
  store_segments(&r, args->y, args->dtype, x);
}

gk_status cpu_sparse_softmax(queue *q, const sparse_softmax_args *args) {
  return for_each_packed_row(q, &args->layout, 1, softmax_packed_row, args);
}

VECTORISED static void softmax_backward_row(const row_worker *worker, int64_t row) {
  const sparse_softmax_backward_args *args = worker->args;
  packed_row r = row_at(&args->layout, row);
  float *y = load_segments(&r, worker->workspace, args->y, args->dtype), scale = args->scale;
  float *dy = load_segments(&r, y + r.length, args->dy, args->dtype);
  differentiate_softmax(dy, y, r.length, false);
  for (int64_t i = 0; i < r.length; i++) dy[i] *= scale;
  store_segments(&r, args->dx, args->dtype, dy);
}

gk_status cpu_sparse_softmax_backward(queue *q, const sparse_softmax_backward_args *args) {
  return for_each_packed_row(q, &args->layout, 2, softmax_backward_row, args);
}

VECTORISED static float sum_of_row(const float *x, int64_t length) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < length; i++) sum += x[i];
  return (float)sum;
}

static row_argmax row_maximum(const packed_row *r, float *x) {
  const layout_view *v = r->layout;
  row_argmax best = {-INFINITY, NOWHERE};
  for (int32_t number = r->first; number < r->end; number++) {
    for (int j = 0; j < v->block; j++) {
      if (!layout_bit(v, v->mask[number], r->i, j)) continue;
      update_argmax(&best, segment_of(r, x, number)[j], segment_offset(r, number) + j);
    }
  }
  return best;
}

static void reduce_row(const row_worker *worker, int64_t row) {
  const sparse_row_reduce_args *args = worker->args;
  packed_row r = row_at(&args->layout, row);
  float *x = load_segments(&r, worker->workspace, args->x, args->x_dtype);
  finish_row(args, r.line, r.i,
             args->maximum ? row_maximum(&r, x) : (row_argmax){sum_of_row(x, r.length), NOWHERE});
}

gk_status cpu_sparse_row_reduce(queue *q, const sparse_row_reduce_args *args) {
  return for_each_packed_row(q, &args->layout, 1, reduce_row, args);
}

static void sum_columns(task_range r) {
  FOR_RANGE (i, r) sum_column(r.args, i);
}

gk_status cpu_sparse_column_sum(queue *q, const sparse_column_sum_args *args) {
  int64_t count = (int64_t)args->layout.batch * args->layout.cols;
  parallel_for(q, count, count, sum_columns, args);
  return GK_OK;
}

// Works on one row of one block.
static void broadcast_segment(const sparse_broadcast_args *args, int64_t offset) {
  int block = args->layout.block, count = block < RUN ? block : RUN;
  float values[MAX_BLOCK] = {0};
  if (args->x)
    load_span(values, element_at(args->x, args->x_dtype, offset), args->x_dtype, 1, block);
  for (int j = 0; j < block; j += RUN) broadcast_run(args, offset + j, count, values + j);
  store_span(element_at(args->y, args->y_dtype, offset), args->y_dtype, 1, values, block);
}

static void broadcast_segments(task_range r) {
  const sparse_broadcast_args *args = r.args;
  FOR_RANGE (i, r) broadcast_segment(args, i * args->layout.block);
}

gk_status cpu_sparse_broadcast(queue *q, const sparse_broadcast_args *args) {
  int64_t size = packed_size(&args->layout);
  parallel_for(q, size / args->layout.block, size, broadcast_segments, args);
  return GK_OK;
}

static void follow_elements(task_range r) {
  FOR_RANGE (i, r) follow_element(r.args, i, queue_faults(r.queue, NULL));
}

gk_status cpu_sparse_follow(queue *q, const sparse_follow_args *args) {
  int64_t count = packed_size(&args->pointers.own);
  parallel_for(q, count, count, follow_elements, args);
  return GK_OK;
}

static void store_elements(task_range r) {
  FOR_RANGE (i, r) store_element(r.args, i);
}

gk_status cpu_sparse_store(queue *q, const sparse_store_args *args) {
  int64_t count = packed_size(&args->own);
  parallel_for(q, count, count, store_elements, args);
  return GK_OK;
}

static void fetch_elements(task_range r) {
  FOR_RANGE (i, r) fetch_element(r.args, i);
}

gk_status cpu_sparse_fetch(queue *q, const sparse_fetch_args *args) {
  parallel_for(q, args->count, args->count, fetch_elements, args);
  return GK_OK;
}
