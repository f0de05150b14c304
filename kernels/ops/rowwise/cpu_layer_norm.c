// LayerNorm and RMSNorm of x [rows, length]. A thread converts one row at a time to f32, and sums
// along it in f64. LayerNorm's variance is two-pass: the mean first, then the squared deviations.
//
// The backward pass cuts the rows into chunks, each with its own partial sums of dweight and dbias.
// The chunks depend on the shape alone, so the number of threads does not change the result.
#include "cpu/cpu.h"
#include "ops/rowwise/common.h"

#define ENOUGH_CHUNKS 64
#define MIN_CHUNK_ROWS 16
#define MAX_CHUNK_ROWS 1024  // a longer running sum in f32 would drift

// The vector as f32, with `fallback` throughout if it is absent. NULL for lack of memory.
static const float *as_floats(queue *q, column_vector v, row_layout rows, float fallback) {
  if (v.data && v.dtype == GK_F32) return v.data;
  float *floats = queue_scratch(q, float_rows(rows, 1));
  if (!floats) return NULL;
  if (v.data) {
    load_span(floats, v.data, v.dtype, 1, rows.length);
  } else {
    for (int64_t i = 0; i < rows.length; i++) floats[i] = fallback;
  }
  return floats;
}

typedef struct {
  const row_norm_args *args;
  const float *weight, *bias;
} forward_plan;

VECTORISED static row_moments moments_of(const float *x, int64_t length, bool centred, float eps) {
  row_moments m = {0};
  if (centred) {
    double sum = 0;
    m.pivot = x[0];
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < length; i++) sum += x[i] - m.pivot;
    m.offset = (float)(sum / (double)length);
  }
  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < length; i++) squares += (double)centre(m, x[i]) * centre(m, x[i]);
  m.scale = squares < INFINITY ? (float)(1 / sqrt(squares / (double)length + eps)) : NAN;
  return m;
}

VECTORISED static void forward_row(const row_worker *worker, int64_t row) {
  const forward_plan *plan = worker->args;
  const row_norm_args *args = plan->args;
  int64_t length = args->rows.length;
  float *x = load_row(worker->workspace, args->x, args->rows, row);
  row_moments m = moments_of(x, length, args->centred, args->eps);
  for (int64_t i = 0; i < length; i++) x[i] = normalise(m, x[i]) * plan->weight[i] + plan->bias[i];
  store_row(args->y, args->rows, row, x);
  if (args->moments) args->moments[row] = m;
}

gk_status cpu_row_norm(queue *q, const row_norm_args *args) {
  row_layout rows = args->rows;
  if (rows.length == 0) return GK_OK;
  forward_plan plan = {args, as_floats(q, args->weight, rows, 1),
                       as_floats(q, args->bias, rows, 0)};
  if (!plan.weight || !plan.bias) return GK_ERROR_MEMORY;
  return for_each_row(q, rows.count, rows.length, float_rows(rows, 1), forward_row, &plan);
}

typedef struct {
  const row_norm_backward_args *args;
  const float *weight;
  int64_t chunk_rows;
  float *sums;  // [chunks, 2, length]: dweight, then dbias
} backward_plan;

// Turns dy into dx.
VECTORISED static void input_gradient(const backward_plan *plan, row_moments m, const float *x,
                                      float *dy) {
  int64_t length = plan->args->rows.length;
  const float *weight = plan->weight;
  double sum_g = 0, sum_gx = 0;
#pragma omp simd reduction(+ : sum_g, sum_gx)
  for (int64_t i = 0; i < length; i++) {
    dy[i] *= weight[i];
    sum_g += dy[i];
    sum_gx += dy[i] * normalise(m, x[i]);
  }
  float mean_g = plan->args->centred ? (float)(sum_g / (double)length) : 0;
  float mean_gx = (float)(sum_gx / (double)length);
  for (int64_t i = 0; i < length; i++) dy[i] = norm_gradient(m, x[i], dy[i], mean_g, mean_gx);
}

VECTORISED static void backward_chunk(const row_worker *worker, int64_t chunk) {
  const backward_plan *plan = worker->args;
  const row_norm_backward_args *args = plan->args;
  row_layout rows = args->rows;
  float *dweight = plan->sums + 2 * chunk * rows.length, *dbias = dweight + rows.length;
  memset(dweight, 0, float_rows(rows, 2));
  int64_t first = chunk * plan->chunk_rows, end = min64(first + plan->chunk_rows, rows.count);
  for (int64_t row = first; row < end; row++) {
    float *x = load_row(worker->workspace, args->x, rows, row);
    float *dy = load_row(x + rows.length, args->dy, rows, row);
    row_moments m = args->moments[row];
#pragma omp simd
    for (int64_t i = 0; i < rows.length; i++) {
      dweight[i] += dy[i] * normalise(m, x[i]);
      dbias[i] += dy[i];
    }
    if (!args->dx) continue;
    input_gradient(plan, m, x, dy);
    store_row(args->dx, rows, row, dy);
  }
}

// Adds the partial sums of all chunks to the first chunk's, as a tree, and stores them.
VECTORISED static void store_sums(const backward_plan *plan, int64_t chunks) {
  int64_t length = plan->args->rows.length;
  float *total = plan->sums;
  for (int64_t gap = 1; gap < chunks; gap *= 2) {
    for (int64_t chunk = 0; chunk + gap < chunks; chunk += 2 * gap) {
      float *sums = total + 2 * chunk * length;
      for (int64_t i = 0; i < 2 * length; i++) sums[i] += sums[2 * gap * length + i];
    }
  }
  for (int64_t i = 0; i < length; i++) {
    store_column(&plan->args->dweight, i, total[i]);
    store_column(&plan->args->dbias, i, total[length + i]);
  }
}

gk_status cpu_row_norm_backward(queue *q, const row_norm_backward_args *args) {
  row_layout rows = args->rows;
  if (rows.length == 0) return GK_OK;
  int64_t chunk_rows =
      max64(MIN_CHUNK_ROWS, min64(ceil_div(rows.count, ENOUGH_CHUNKS), MAX_CHUNK_ROWS));
  int chunks = (int)max64(1, ceil_div(rows.count, chunk_rows));
  backward_plan plan = {args, as_floats(q, args->weight, rows, 1), chunk_rows,
                        queue_scratch(q, float_rows(rows, 2 * chunks))};
  if (!plan.weight || !plan.sums) return GK_ERROR_MEMORY;
  gk_status status =
      for_each_row(q, chunks, chunk_rows * rows.length, float_rows(rows, 2), backward_chunk, &plan);
  if (status == GK_OK) store_sums(&plan, chunks);
  return status;
}
