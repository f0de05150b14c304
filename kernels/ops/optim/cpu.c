// Fused multi-tensor AdamW and SGD, over a list of contiguous parameters.
//
// One parallel loop covers the tasks of the whole list. A task is a span of a dense parameter, or a
// band of rows of a row-sparse table. For clipping, each task's sum of squares is stored and those
// are added in order, so the norm does not depend on the number of threads.
#include <float.h>

#include "cpu/cpu.h"
#include "ops/optim/common.h"

#define LANES 16
#define BAND_ROWS 256

static int64_t task_count(const optim_parameter *p) {
  return ceil_div(dense_count(p), SPAN) + ceil_div(table_rows(p), BAND_ROWS);
}

static int64_t total_tasks(const optim_parameter *parameters, int count) {
  int64_t total = 0;
  for (int i = 0; i < count; i++) total += task_count(&parameters[i]);
  return total;
}

// The elements of a parameter from `first` on: a span of them, or as many as there are until `end`.
static parameter_arrays span_of(parameter_arrays p, int64_t first, int64_t end) {
  p.count = min64(SPAN, end - first);
  p.grad = element_at(p.grad, p.grad_dtype, first);
  if (p.value) p.value = element_at(p.value, p.dtype, first);
  if (p.master) p.master += first;
  if (p.momentum) p.momentum += first;
  if (p.variance) p.variance += first;
  return p;
}

// `position` is that of the span's task among those of all parameters.
typedef void parameter_function(parameter_arrays p, int64_t position, void *data);

typedef struct {
  const optim_parameter *parameters;
  parameter_function *visit;
  void *data;
  bool clears;  // it visits even the flagged rows that are 0, and then clears their flags
} parameter_loop;

VECTORISED static bool any_flag(const uint8_t *flags, int64_t count) {
  uint8_t any = 0;
  for (int64_t i = 0; i < count; i++) any |= flags[i];
  return any != 0;
}

VECTORISED static bool has_gradient(const parameter_arrays *p, int64_t first, int64_t end) {
  float buffer[SPAN];
  uint32_t bits = 0;
  for (int64_t at = first; at < end && bits == 0; at += SPAN) {
    int64_t count = min64(SPAN, end - at);
    const float *grad =
        view_span(buffer, element_at(p->grad, p->grad_dtype, at), p->grad_dtype, 1, count);
    for (int64_t i = 0; i < count; i++) bits |= float_bits(grad[i]) << 1;  // all but the sign
  }
  return bits != 0;
}

static void visit_band(const parameter_loop *loop, const optim_parameter *p, int64_t band,
                       int64_t position) {
  int64_t first_row = band * BAND_ROWS, end_row = min64(first_row + BAND_ROWS, table_rows(p));
  if (!any_flag(p->touched + first_row, end_row - first_row)) return;
  for (int64_t row = first_row; row < end_row; row++) {
    int64_t first = row * p->width, end = first + p->width;
    if (!p->touched[row] || !(loop->clears || has_gradient(&p->arrays, first, end))) continue;
    for (int64_t at = first; at < end; at += SPAN) {
      loop->visit(span_of(p->arrays, at, end), position, loop->data);
    }
    if (loop->clears) p->touched[row] = 0;
  }
}

static void visit_parameters(task_range r) {
  const parameter_loop *loop = r.args;
  const optim_parameter *p = loop->parameters;
  int64_t before = 0;
  FOR_RANGE (position, r) {
    while (before + task_count(p) <= position) before += task_count(p++);
    int64_t task = position - before;
    if (p->touched) {
      visit_band(loop, p, task, position);
    } else {
      loop->visit(span_of(p->arrays, task * SPAN, p->arrays.count), position, loop->data);
    }
  }
}

// Each range searches the list for its start, so the ranges grow with the list.
static void for_each_parameter_span(queue *q, int count, parameter_loop loop) {
  int64_t tasks = total_tasks(loop.parameters, count);
  task_range all = {q, &loop, 0, tasks};
  pool_run(cpu_of(q)->pool, loop_threads(q, tasks, tasks * SPAN), 16 + count / 8, visit_parameters,
           all);
}

// In f64, where no f32 gradient can overflow, and in a fixed order that vectorises.
VECTORISED static void square_span(parameter_arrays p, int64_t position, void *sums) {
  float grad[SPAN];
  load_span(grad, p.grad, p.grad_dtype, 1, p.count);
  for (int64_t i = p.count; i % LANES != 0; i++) grad[i] = 0;
  double lane[LANES] = {0}, sum = 0;
  for (int64_t first = 0; first < p.count; first += LANES) {
    for (int i = 0; i < LANES; i++) lane[i] += (double)grad[first + i] * grad[first + i];
  }
  for (int i = 0; i < LANES; i++) sum += lane[i];
  ((double *)sums)[position] += sum;
}

// A moment that nothing feeds decays until it is subnormal, and rounding then holds it there for
// good. Arithmetic on subnormals is slow on a CPU, so it becomes 0.
static inline void settle(float *moment, const float *fed_by, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    bool is_stuck = (fabsf(moment[i]) < FLT_MIN) & (fed_by[i] == 0);
    moment[i] = bits_float(float_bits(moment[i]) & ((uint32_t)is_stuck - 1));
  }
}

VECTORISED static void update_span(parameter_arrays p, int64_t position, void *shared_plan) {
  update_plan plan = *(const update_plan *)shared_plan;
  if (!p.decays) plan.decay = 0;
  float weight_buffer[SPAN], grad_buffer[SPAN];
  float *weight = (float *)view_span(weight_buffer, p.value, p.dtype, 1, p.count);
  const float *grad = view_span(grad_buffer, p.grad, p.grad_dtype, 1, p.count);
  // A loop for each dtype, so that they vectorise.
#define ROW(listed, ...)                                          \
  if (p.master && p.dtype == listed) {                            \
    for (int64_t i = 0; i < p.count; i++)                         \
      weight[i] = current_weight(listed, weight[i], p.master[i]); \
  }
  HALF_DTYPES(ROW)
#undef ROW
  if (plan.adam) {
    for (int64_t i = 0; i < p.count; i++) {
      weight[i] = adamw_update(&plan, weight[i], grad[i], &p.momentum[i], &p.variance[i]);
    }
  } else if (p.momentum) {
    for (int64_t i = 0; i < p.count; i++) {
      weight[i] = sgd_update(&plan, weight[i], grad[i], &p.momentum[i]);
    }
  } else {
    for (int64_t i = 0; i < p.count; i++) {
      weight[i] = sgd_update(&plan, weight[i], grad[i], &(float){0});
    }
  }
  if (p.momentum) settle(p.momentum, grad, p.count);
  // The variance stays for as long as there is a momentum for it to divide.
  if (p.momentum && plan.adam) settle(p.variance, p.momentum, p.count);
  if (p.master) store_span(p.master, GK_F32, 1, weight, p.count);
  if (weight != p.value) store_span(p.value, p.dtype, 1, weight, p.count);
}

gk_status cpu_grad_squares(queue *q, const grad_squares_args *args) {
  *args->sum = 0;
  int64_t tasks = total_tasks(args->parameters, args->count);
  if (tasks > 0) {
    double *sums = queue_scratch(q, (size_t)tasks * sizeof *sums);
    if (!sums) return GK_ERROR_MEMORY;
    memset(sums, 0, (size_t)tasks * sizeof *sums);
    for_each_parameter_span(q, args->count, (parameter_loop){args->parameters, square_span, sums});
    for (int64_t i = 0; i < tasks; i++) *args->sum += sums[i];
  }
  return GK_OK;
}

gk_status cpu_optimizer_step(queue *q, const optimizer_step_args *args) {
  double squares = args->squares ? args->squares[0] + args->squares[1] : 0;
  if (args->rule.clip > 0 && !args->squares) {
    gk_status status =
        cpu_grad_squares(q, &(grad_squares_args){args->parameters, args->count, &squares});
    if (status != GK_OK) return status;
  }
  update_rule rule = args->rule;
  int first = 0;
  do {
    int end = next_group(args, first, &rule);
    update_plan plan = plan_update(&rule, squares);
    parameter_loop loop = {args->parameters + first, update_span, &plan};
    if (!plan.skip) for_each_parameter_span(q, end - first, loop);
    first = end;
  } while (first < args->count);
  return GK_OK;
}

static void zero_span(parameter_arrays p, int64_t position, void *unused) {
  memset(p.grad, 0, (size_t)(p.count * dtype_size(p.grad_dtype)));
}

gk_status cpu_zero_grad(queue *q, const zero_grad_args *args) {
  parameter_loop loop = {args->parameters, zero_span, .clears = true};
  for_each_parameter_span(q, args->count, loop);
  return GK_OK;
}

gk_status cpu_mark_rows(queue *q, const mark_rows_args *args) {
  for (int64_t i = 0; i < args->count; i++) mark_row(args, i, queue_faults(q, "ids"));
  return GK_OK;
}
