// Softmax, logsumexp and cross-entropy of x [rows, length]. A thread converts one row at a time to
// f32, subtracts its maximum (the safe softmax), and sums the exponentials in f64. Cross-entropy
// stores no probabilities: its backward pass recomputes them from each row's maximum and sum.
#include "cpu/cpu.h"
#include "ops/rowwise/common.h"

VECTORISED static exp_sum sum_exponentials_loops(float *terms, const float *x, int64_t length,
                                                 float rate) {
  float shift = -FLT_MAX;
#pragma omp simd reduction(max : shift)
  for (int64_t i = 0; i < length; i++) shift = x[i] > shift ? x[i] : shift;
  shift = shift > FLT_MAX ? FLT_MAX : shift;
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < length; i++) {
    terms[i] = exp_float((x[i] - shift) * rate);
    sum += terms[i];
  }
  return (exp_sum){shift, (float)sum};
}

exp_sum sum_exponentials(float *terms, const float *x, int64_t length, float rate) {
  return sum_exponentials_loops(terms, x, length, rate);
}

VECTORISED static void softmax_row(const row_worker *worker, int64_t row) {
  const softmax_args *args = worker->args;
  int64_t length = args->rows.length;
  const float *x = view_row(worker->workspace, args->x, args->rows, row);
  float *y = (float *)worker->workspace + length;
  exp_sum s = sum_exponentials(y, x, length, 1);
  if (args->logarithm) {
    float logarithm = log_sum(s);
    for (int64_t i = 0; i < length; i++) y[i] = x[i] - s.shift - logarithm;
  } else {
    float inverse = inverse_sum(s);
    for (int64_t i = 0; i < length; i++) y[i] *= inverse;
  }
  store_row(args->y, args->rows, row, y);
}

gk_status cpu_softmax(queue *q, const softmax_args *args) {
  row_layout rows = args->rows;
  return for_each_row(q, rows.count, rows.length, float_rows(rows, 2), softmax_row, args);
}

VECTORISED static void differentiate_softmax_loops(float *dy, const float *y, int64_t length,
                                                   bool logarithm) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < length; i++) total += softmax_term(logarithm, y[i], dy[i]);
  for (int64_t i = 0; i < length; i++)
    dy[i] = softmax_gradient(logarithm, y[i], dy[i], (float)total);
}

void differentiate_softmax(float *dy, const float *y, int64_t length, bool logarithm) {
  differentiate_softmax_loops(dy, y, length, logarithm);
}

static void softmax_backward_row(const row_worker *worker, int64_t row) {
  const softmax_backward_args *args = worker->args;
  float *y = load_row(worker->workspace, args->y, args->rows, row);
  float *dy = load_row(y + args->rows.length, args->dy, args->rows, row);
  differentiate_softmax(dy, y, args->rows.length, args->logarithm);
  store_row(args->dx, args->rows, row, dy);
}

gk_status cpu_softmax_backward(queue *q, const softmax_backward_args *args) {
  row_layout rows = args->rows;
  return for_each_row(q, rows.count, rows.length, float_rows(rows, 2), softmax_backward_row, args);
}

static void logsumexp_row(const row_worker *worker, int64_t row) {
  const logsumexp_args *args = worker->args;
  float *x = load_row(worker->workspace, args->x, args->rows, row);
  exp_sum s = sum_exponentials(x, x, args->rows.length, 1);
  finish_logsumexp(args, row, s, queue_faults(worker->queue, "labels"));
}

gk_status cpu_logsumexp(queue *q, const logsumexp_args *args) {
  row_layout rows = args->rows;
  return for_each_row(q, rows.count, rows.length, float_rows(rows, 1), logsumexp_row, args);
}

VECTORISED static void logsumexp_backward_row(const row_worker *worker, int64_t row) {
  const logsumexp_backward_args *args = worker->args;
  int64_t length = args->rows.length, label = label_of(&args->labels, row);
  float *x = worker->workspace;
  if (is_ignored(&args->labels, row)) {
    memset(x, 0, float_rows(args->rows, 1));
  } else {
    row_gradient g = gradient_of_row(args, row);
    load_row(x, args->x, args->rows, row);
    for (int64_t i = 0; i < length; i++) x[i] = exp_float(x[i] - g.shift) * g.factor - g.at_each;
    if (label >= 0 && label < length) x[label] -= g.at_label;
  }
  store_row(args->dx, args->rows, row, x);
}

gk_status cpu_logsumexp_backward(queue *q, const logsumexp_backward_args *args) {
  row_layout rows = args->rows;
  return for_each_row(q, rows.count, rows.length, float_rows(rows, 1), logsumexp_backward_row,
                      args);
}

gk_status cpu_total_loss(queue *q, const total_loss_args *args) {
  double total = 0;
  int64_t counted = 0;
  for (int64_t row = 0; row < args->count; row++) {
    total += args->losses[row];
    counted += !is_ignored(&args->labels, row);
  }
  finish_total_loss(args, total, counted);
  return GK_OK;
}
