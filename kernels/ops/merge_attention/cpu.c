// merge_attention on the CPU, a query at a time; args.h has the formulas.
#include "cpu/cpu.h"
#include "ops/merge_attention/common.h"

VECTORISED static void merge_row(const row_worker *worker, int64_t index) {
  const merge_attention_args *a = worker->args;
  merged_query query = merge_query(a, (int32_t)index);
  float *sum = worker->workspace, *y = sum + a->dim;
  memset(sum, 0, (size_t)a->dim * sizeof *sum);
  for (int32_t n = 0; n < a->count; n++) {
    const merge_part *part = nth_part(a, n);
    float weight = part_weight(&query, part);
    if (weight == 0) continue;
    load_at(y, part->y.data, a->dtype, query_offset(&query, &part->y), a->dim);
    for (int64_t d = 0; d < a->dim; d++) sum[d] += weight * y[d];
  }
  store_at(a->y.data, a->dtype, query_offset(&query, &a->y), sum, a->dim);
  a->lse[index] = query.end.lse;
}

VECTORISED static void merge_row_backward(const row_worker *worker, int64_t index) {
  const merge_attention_args *a = worker->args;
  merged_query query = merge_query(a, (int32_t)index);
  float *dy = worker->workspace, *row = dy + a->dim, whole_dot = 0;
  load_at(dy, a->dy.data, a->dtype, query_offset(&query, &a->dy), a->dim);
  for (int32_t n = 0; n < a->count; n++) {
    const merge_part *part = nth_part(a, n);
    float weight = part_weight(&query, part), dot = 0;
    if (a->wants_dlse && weight != 0) {
      load_at(row, part->y.data, a->dtype, query_offset(&query, &part->y), a->dim);
#pragma omp simd reduction(+ : dot)
      for (int64_t d = 0; d < a->dim; d++) dot += dy[d] * row[d];
    }
    whole_dot += weight * dot;
    if (part->dlse) part->dlse[index] = dot;
    if (!part->dy.data) continue;
    for (int64_t d = 0; d < a->dim; d++) row[d] = weight == 0 ? 0 : weight * dy[d];
    store_at(part->dy.data, a->dtype, query_offset(&query, &part->dy), row, a->dim);
  }
  finish_dlses(a, &query, whole_dot);
}

static gk_status for_each_query(queue *q, const merge_attention_args *a, row_function *visit) {
  size_t workspace = (size_t)(2 * a->dim + 1) * sizeof(float);
  return for_each_row(q, a->queries, (a->dim + 1) * a->count, workspace, visit, a);
}

gk_status cpu_merge_attention(queue *q, const merge_attention_args *a) {
  return for_each_query(q, a, merge_row);
}

gk_status cpu_merge_attention_backward(queue *q, const merge_attention_args *a) {
  return for_each_query(q, a, merge_row_backward);
}
