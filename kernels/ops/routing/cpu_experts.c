// SwiGLU of h [rows, 2 * width], and the MoE combine of [assignments, width] into [tokens, width].
// A thread takes a span of one row of the result, so the combine is a gather and needs no atomics.
// In the combine's backward pass a thread takes a whole assignment, whose weight's gradient is a
// dot product along the row.
#include "ops/routing/experts.h"

#include "cpu/cpu.h"

VECTORISED static void swiglu_span(const swiglu_args *args, int64_t row, int64_t column) {
  float gate[SPAN], value[SPAN], dy[SPAN];
  const swiglu_form form = args->form;
  int64_t count = min64(SPAN, args->width - column);
  int64_t in_y = row * args->width + column, in_h = in_y + row * args->width;
  load_at(gate, args->h, args->dtype, in_h, count);
  load_at(value, args->h, args->dtype, in_h + args->width, count);
  if (!args->dy) {
    WITH_SWIGLU_FORM(form, {
      for (int64_t i = 0; i < count; i++) value[i] = swiglu_of(is_plain, form, gate[i], value[i]);
    });
    store_at(args->out, args->dtype, in_y, value, count);
    return;
  }
  load_at(dy, args->dy, args->dtype, in_y, count);
  WITH_SWIGLU_FORM(form, {
    for (int64_t i = 0; i < count; i++)
      swiglu_gradients(is_plain, form, gate + i, value + i, dy[i]);
  });
  store_at(args->out, args->dtype, in_h, gate, count);
  store_at(args->out, args->dtype, in_h + args->width, value, count);
}

static void swiglu_spans(task_range r) {
  const swiglu_args *args = r.args;
  int64_t spans = ceil_div(args->width, SPAN);
  FOR_RANGE (i, r) swiglu_span(args, i / spans, i % spans * SPAN);
}

gk_status cpu_swiglu(queue *q, const swiglu_args *args) {
  int64_t spans = ceil_div(args->width, SPAN);
  parallel_for(q, args->rows * spans, args->rows * args->width, swiglu_spans, args);
  return GK_OK;
}

static int64_t element_count(const expert_rows *rows) {
  return rows->tokens * rows->top_k * rows->width;
}

VECTORISED static void combine_span(const combine_args *args, int64_t token, int64_t column) {
  const expert_rows *rows = &args->rows;
  float sum[SPAN], row[SPAN];
  int64_t count = min64(SPAN, rows->width - column), at = token * rows->width + column;
  if (args->base) {
    load_at(sum, args->base, args->dtype, at, count);
  } else {
    memset(sum, 0, (size_t)count * sizeof *sum);
  }
  for (int64_t choice = 0; choice < rows->top_k; choice++) {
    int64_t assignment = token * rows->top_k + choice;
    if (assignment_start(rows, assignment) < 0) continue;
    float weight = assignment_weight(rows, assignment);
    load_at(row, rows->data, rows->dtype, assignment_start(rows, assignment) + column, count);
    for (int64_t i = 0; i < count; i++) sum[i] += weight * row[i];
  }
  store_at(args->out, args->dtype, at, sum, count);
}

static void combine_spans(task_range r) {
  const combine_args *args = r.args;
  int64_t spans = ceil_div(args->rows.width, SPAN);
  FOR_RANGE (i, r) combine_span(args, i / spans, i % spans * SPAN);
}

gk_status cpu_combine(queue *q, const combine_args *args) {
  int64_t spans = ceil_div(args->rows.width, SPAN), total = args->rows.tokens * spans;
  parallel_for(q, total, element_count(&args->rows), combine_spans, args);
  return GK_OK;
}

VECTORISED static void assignment_backward(const combine_backward_args *args, int64_t assignment) {
  const expert_rows *rows = &args->rows;
  int64_t in_dout = assignment / rows->top_k * rows->width;
  int64_t in_rows = assignment_start(rows, assignment);
  float weight = assignment_weight(rows, assignment), dot = 0, dout[SPAN], row[SPAN];
  for (int64_t column = 0; column < rows->width; column += SPAN) {
    int64_t count = min64(SPAN, rows->width - column);
    load_at(dout, args->dout, rows->dtype, in_dout + column, count);
    if (args->dweights) {
      load_at(row, rows->data, rows->dtype, in_rows + column, count);
#pragma omp simd reduction(+ : dot)
      for (int64_t i = 0; i < count; i++) dot += dout[i] * row[i];
    }
    if (args->drows) {
      for (int64_t i = 0; i < count; i++) dout[i] *= weight;
      store_at(args->drows, rows->dtype, in_rows + column, dout, count);
    }
  }
  if (args->dweights) store_float(args->dweights, args->dweights_dtype, assignment, dot);
}

static void assignments_backward(task_range r) {
  FOR_RANGE (i, r) assignment_backward(r.args, i);
}

gk_status cpu_combine_backward(queue *q, const combine_backward_args *args) {
  int64_t assignments = args->rows.tokens * args->rows.top_k;
  parallel_for(q, assignments, element_count(&args->rows), assignments_backward, args);
  return GK_OK;
}

VECTORISED static void add_bias_dot(const bias_dots_args *args, int64_t row) {
  float dot = 0, dy[SPAN], bias[SPAN];
  for (int64_t column = 0; column < args->width; column += SPAN) {
    int64_t count = min64(SPAN, args->width - column);
    load_at(dy, args->dy, args->dtype, args->source[row] * args->width + column, count);
    load_at(bias, args->bias, args->bias_dtype, args->ids[row] * args->width + column, count);
#pragma omp simd reduction(+ : dot)
    for (int64_t i = 0; i < count; i++) dot += dy[i] * bias[i];
  }
  args->dots[row * args->pitch] += dot;
}

static void add_bias_dots(task_range r) {
  const bias_dots_args *args = r.args;
  FOR_RANGE (row, r) {
    if (args->ids[row] >= 0) add_bias_dot(args, row);
  }
}

gk_status cpu_bias_dots(queue *q, const bias_dots_args *args) {
  parallel_for(q, args->rows, args->rows * args->width, add_bias_dots, args);
  return GK_OK;
}
