// The products of args.h on the CPU. The few rows of activations are widened to f32 once. Threads
// then take slabs of the weights' rows, in the order in which those lie in memory, and dots.h
// multiplies each with all the rows that need it. The steps around a product are small beside it,
// and are the other families' kernels, run in f32.
#include "cpu/cpu.h"

#include "common/fault.h"
#include "cpu/dots.h"

enum { SLAB = 4 * DOTS_COLUMNS };

// Rows first .. first + count - 1 are multiplied by one matrix of a stack.
typedef struct {
  int32_t matrix, first, count;
} row_group;

typedef struct {
  int32_t rows, count;
  row_group group[GEMV_ASSIGNMENTS];
} row_groups;

static float *new_floats(queue *q, int64_t rows, int64_t width) {
  return queue_scratch(q, (size_t)(max64(rows, 1) * width) * sizeof(float));
}

// ---- The steps. Each returns NULL for lack of memory, also if its input is NULL. ----

// Row i is row source[i] of the input, after the norm.
static float *widen_input(queue *q, const gemv_input *in, const int32_t *source, int32_t rows) {
  row_layout layout = {in->dtype, in->rows, in->k};
  const void *x = in->x;
  if (in->norm) {
    row_norm_args norm = {
        .rows = layout, .eps = in->eps, .x = x, .weight = {(void *)in->norm, in->dtype}};
    x = norm.y = queue_scratch(q, (size_t)(layout.count * layout.length * dtype_size(in->dtype)));
    if (!x || cpu_row_norm(q, &norm) != GK_OK) return NULL;
  }
  float *wide = new_floats(q, rows, in->k);
  for (int64_t i = 0; wide && i < rows; i++)
    load_row(wide + i * in->k, x, layout, source ? source[i] : i);
  return wide;
}

typedef struct {
  const row_groups *groups;
  const gemv_weights *weights;
  dots_args whole;  // with the first matrix, and no count of rows
} product_call;

static void multiply_slabs(task_range r) {
  const product_call *call = r.args;
  const gemv_weights *weights = call->weights;
  int64_t n = call->whole.n, slabs = ceil_div(n, SLAB);
  FOR_RANGE (task, r) {
    row_group g = call->groups->group[task / slabs];
    int64_t column = task % slabs * SLAB, weight_row = g.matrix * n + column;
    dots_args slab = call->whole;
    slab.sums += g.first * n + column;
    slab.x += g.first * slab.k;
    slab.w += weight_row * slab.k;
    slab.m = g.count;
    slab.n = min64(SLAB, n - column);
    slab.add = weights->bias;
    for (int64_t i = 0; slab.add && i < slab.m; i++) {
      load_at(slab.sums + i * n, weights->bias, weights->bias_dtype, weight_row, slab.n);
    }
    cpu_dots(&slab);
  }
}

// x [rows, k] times the transposes of the groups' matrices [n, k], plus their biases.
static float *multiply(queue *q, const float *x, const row_groups *groups,
                       const gemv_weights *weights, gk_dtype dtype, int64_t n, int64_t k) {
  float *sums = x ? new_floats(q, groups->rows, n) : NULL;
  if (!sums) return NULL;
  product_call call = {groups, weights, {sums, x, weights->data, dtype, 0, n, k, n, k, k}};
  parallel_for(q, groups->count * ceil_div(n, SLAB), groups->rows * n * k / 4, multiply_slabs,
               &call);
  return sums;
}

static float *gate(queue *q, const float *h, swiglu_form form, int64_t rows, int64_t width) {
  float *s = h ? new_floats(q, rows, width) : NULL;
  if (s) cpu_swiglu(q, &(swiglu_args){s, h, NULL, GK_F32, rows, width, form});
  return s;
}

static void round_all(float *x, gk_dtype dtype, int64_t count) {
  uint16_t rounded[SPAN];
  for (int64_t at = 0; at < count; at += SPAN) {
    store_span(rounded, dtype, 1, x + at, min64(SPAN, count - at));
    load_span(x + at, rounded, dtype, 1, min64(SPAN, count - at));
  }
}

typedef struct {
  const gemv_output *out;
  float *product;
  int64_t count;
} output_call;

VECTORISED static void store_product_spans(task_range r) {
  const output_call *call = r.args;
  const gemv_output out = *call->out;
  FOR_RANGE (number, r) {
    int64_t at = number * SPAN, count = min64(SPAN, call->count - at);
    float *y = call->product + at, residual[SPAN];
    for (int64_t i = 0; i < count; i++) y[i] *= out.scale;
    if (out.residual) {
      load_at(residual, out.residual, out.dtype, at, count);
      for (int64_t i = 0; i < count; i++) y[i] += residual[i];
    }
    store_at(out.y, out.dtype, at, y, count);
  }
}

static gk_status store_product(queue *q, const gemv_output *out, float *product, int64_t rows) {
  if (!product) return GK_ERROR_MEMORY;
  output_call call = {out, product, rows * out->n};
  parallel_for(q, ceil_div(call.count, SPAN), call.count, store_product_spans, &call);
  return GK_OK;
}

// ---- The kernels ----

gk_status cpu_gemv(queue *q, const gemv_args *args) {
  const gemv_input *in = &args->in;
  int64_t n = args->out.n;
  row_groups all = {in->rows, 1, {{0, 0, in->rows}}};
  const float *x = widen_input(q, in, NULL, in->rows);
  float *product =
      multiply(q, x, &all, &args->weights, in->dtype, args->is_gated ? 2 * n : n, in->k);
  if (args->is_gated) product = gate(q, product, args->swiglu, in->rows, n);
  return store_product(q, &args->out, product, in->rows);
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

  const float *x = widen_input(q, in, choices.token, groups->rows);
  const float *h = multiply(q, x, groups, &args->up, in->dtype, 2 * hidden, in->k);
  float *s = gate(q, h, args->swiglu, groups->rows, hidden);
  if (!s) return GK_ERROR_MEMORY;
  for (int32_t i = 0; args->h && i < count; i++) {
    if (choices.row[i] < 0) continue;
    store_at(args->h, in->dtype, 2 * hidden * args->inverse[i], h + 2 * hidden * choices.row[i],
             2 * hidden);
  }
  round_all(s, in->dtype, groups->rows * hidden);
  const float *results = multiply(q, s, groups, &args->down, in->dtype, n, hidden);
  float *sum = results ? new_floats(q, in->rows, n) : NULL;
  expert_rows rows = {results, GK_F32, choices.row, route.weights, in->rows, route.top_k, n};
  if (sum) cpu_combine(q, &(combine_args){rows, sum, NULL, GK_F32});
  return store_product(q, &args->out, sum, in->rows);
}
