// The products of args.h on the CPU. Threads take slabs of the weights' rows, in the order in which
// those lie in memory, and dots.h multiplies each with all the rows of activations that need it.
// The steps around a product are small beside it, and are the other families' kernels, run in f32.
#include "cpu/cpu.h"

#include "common/fault.h"
#include "cpu/dots.h"

enum { LONGEST_SLAB = 64 * DOTS_COLUMNS };

// Rows first .. first + count - 1 are multiplied by one matrix of a stack.
typedef struct {
  int32_t matrix, first, count;
} row_group;

typedef struct {
  int32_t rows, count;
  row_group group[GEMV_ASSIGNMENTS];
} row_groups;

static void *new_rows(queue *q, gk_dtype dtype, int64_t rows, int64_t width) {
  return queue_scratch(q, (size_t)(max64(rows, 1) * width * dtype_size(dtype)));
}

// ---- The steps. Each gives NULL for lack of memory, and also if its input is NULL. ----

static const void *normed(queue *q, const gemv_input *in) {
  if (!in->norm) return in->x;
  row_norm_args norm = {.rows = {in->dtype, in->rows, in->k},
                        .eps = in->eps,
                        .x = in->x,
                        .weight = {(void *)in->norm, in->dtype},
                        .y = new_rows(q, in->dtype, in->rows, in->k)};
  return norm.y && cpu_row_norm(q, &norm) == GK_OK ? norm.y : NULL;
}

// The rows of x times the transposes of their groups' matrices [n, k], plus the biases.
typedef struct {
  const void *x;
  const int32_t *gather;  // as in dots_args
  const row_groups *groups;
  const gemv_weights *weights;
  gk_dtype dtype;
  int64_t n, k;

  int64_t slab;  // `multiply` sets these two
  float *sums;
} product;

static void multiply_slab(const row_worker *worker, int64_t task) {
  const product *p = worker->args;
  const gemv_weights *weights = p->weights;
  int64_t n = p->n, k = p->k, slabs = ceil_div(n, p->slab), column = task % slabs * p->slab;
  row_group group = p->groups->group[task / slabs];
  int64_t weight_row = group.matrix * n + column;
  dots_args slab = {.sums = p->sums + group.first * n + column,
                    .x = p->gather ? p->x : element_at(p->x, p->dtype, group.first * k),
                    .w = weights->data,
                    .dtype = p->dtype,
                    .packed = weights->packed,
                    .first_row = weight_row,
                    .m = group.count,
                    .n = min64(p->slab, n - column),
                    .k = k,
                    .sums_pitch = n,
                    .x_pitch = k,
                    .w_pitch = k,
                    .gather = p->gather ? p->gather + group.first : NULL,
                    .add = weights->bias};
  for (int64_t i = 0; slab.add && i < slab.m; i++) {
    load_at(slab.sums + i * n, weights->bias, weights->bias_dtype, weight_row, slab.n);
  }
  cpu_dots(&slab, worker->workspace);
}

// The slabs are cut so that the threads have equal shares. That changes no bit of the result.
static float *multiply(queue *q, product p) {
  int64_t groups = p.groups->count;
  p.sums = p.x ? new_rows(q, GK_F32, p.groups->rows, p.n) : NULL;
  if (!p.sums || groups == 0) return p.sums;
  int64_t tasks = round_up(groups * ceil_div(p.n, LONGEST_SLAB), q->sm_count);
  p.slab = round_up(ceil_div(p.n, ceil_div(tasks, groups)), DOTS_COLUMNS);
  gk_status status = for_each_row(q, groups * ceil_div(p.n, p.slab), p.slab * p.k / 4,
                                  (size_t)(DOTS_ROWS * p.k) * sizeof(float), multiply_slab, &p);
  return status == GK_OK ? p.sums : NULL;
}

static float *gate(queue *q, const float *h, swiglu_form form, int64_t rows, int64_t width) {
  float *s = h ? new_rows(q, GK_F32, rows, width) : NULL;
  if (s) cpu_swiglu(q, &(swiglu_args){s, h, NULL, GK_F32, rows, width, form});
  return s;
}

typedef struct {
  const gemv_output *out;
  float *sums;
  int64_t count;
} output_call;

VECTORISED static void store_product_spans(task_range r) {
  const output_call *call = r.args;
  const gemv_output out = *call->out;
  FOR_RANGE (number, r) {
    int64_t at = number * SPAN, count = min64(SPAN, call->count - at);
    float *y = call->sums + at, residual[SPAN];
    for (int64_t i = 0; i < count; i++) y[i] *= out.scale;
    if (out.residual) {
      load_at(residual, out.residual, out.dtype, at, count);
      for (int64_t i = 0; i < count; i++) y[i] += residual[i];
    }
    store_at(out.y, out.dtype, at, y, count);
  }
}

static gk_status store_product(queue *q, const gemv_output *out, float *sums, int64_t rows) {
  if (!sums) return GK_ERROR_MEMORY;
  output_call call = {out, sums, rows * out->n};
  parallel_for(q, ceil_div(call.count, SPAN), call.count, store_product_spans, &call);
  return GK_OK;
}

// ---- The kernels ----

gk_status cpu_gemv(queue *q, const gemv_args *args) {
  const gemv_input *in = &args->in;
  int64_t n = args->out.n;
  row_groups all = {in->rows, 1, {{0, 0, in->rows}}};
  float *sums = multiply(q, (product){normed(q, in), NULL, &all, &args->weights, in->dtype,
                                      args->is_gated ? 2 * n : n, in->k});
  if (args->is_gated) sums = gate(q, sums, args->swiglu, in->rows, n);
  return store_product(q, &args->out, sums, in->rows);
}

// The choices that have an expert, as rows that are grouped by it.
typedef struct {
  row_groups groups;
  int32_t token[GEMV_ASSIGNMENTS];  // of each row
  int32_t row[GEMV_ASSIGNMENTS];    // of each choice, or -1
} grouped_choices;

static void group_choices(queue *q, const route_args *route, int32_t count, grouped_choices *out) {
  row_groups *groups = &out->groups;
  groups->rows = groups->count = 0;
  for (int32_t i = 0; i < count; i++) out->row[i] = -1;
  for (int32_t i = 0; i < count; i++) {
    int32_t expert = route->ids[i], first = groups->rows;
    if (out->row[i] >= 0 || expert == -1 ||
        !check_index(queue_faults(q, "ids"), expert, route->logits.experts)) {
      continue;
    }
    for (int32_t same = i; same < count; same++) {
      if (route->ids[same] != expert) continue;
      out->token[groups->rows] = same / route->top_k;
      out->row[same] = groups->rows++;
    }
    groups->group[groups->count++] = (row_group){expert, first, groups->rows - first};
  }
}

gk_status cpu_gemv_experts(queue *q, const gemv_experts_args *args) {
  const gemv_input *in = &args->in;
  int32_t ids[GEMV_ASSIGNMENTS], count = in->rows * args->route.top_k;
  float weights[GEMV_ASSIGNMENTS];
  route_args route = args->route;
  if (route.logits.data) {
    route.ids = ids;
    route.weights = weights;
    cpu_route(q, &route);
  }
  grouped_choices choices;
  group_choices(q, &route, count, &choices);
  const row_groups *groups = &choices.groups;
  int64_t hidden = args->hidden, n = args->out.n;

  const float *h = multiply(
      q, (product){normed(q, in), choices.token, groups, &args->up, in->dtype, 2 * hidden, in->k});
  const float *s = gate(q, h, args->swiglu, groups->rows, hidden);
  void *rounded = s ? new_rows(q, in->dtype, groups->rows, hidden) : NULL;
  if (!rounded) return GK_ERROR_MEMORY;
  store_at(rounded, in->dtype, 0, s, groups->rows * hidden);
  for (int32_t i = 0; args->h && i < count; i++) {
    if (choices.row[i] < 0) continue;
    store_at(args->h, in->dtype, 2 * hidden * args->inverse[i], h + 2 * hidden * choices.row[i],
             2 * hidden);
  }
  const float *results =
      multiply(q, (product){rounded, NULL, groups, &args->down, in->dtype, n, hidden});
  float *sum = results ? new_rows(q, GK_F32, in->rows, n) : NULL;
  expert_rows rows = {results, GK_F32, choices.row, route.weights, in->rows, route.top_k, n};
  if (sum) cpu_combine(q, &(combine_args){rows, sum, NULL, GK_F32});
  return store_product(q, &args->out, sum, in->rows);
}
