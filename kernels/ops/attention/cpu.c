// FlashAttention on the CPU: online softmax over 64 by 64 tiles of scores, with BLAS for the GEMMs.
// args.h has the shapes.
//
// Forward, a thread takes one row of tiles of one head. Backward, it takes a whole head of k and v
// if there are enough of those. Otherwise the rows (for dq) and the columns (for dk and dv) are
// separate tasks, and each tile is computed twice. Both ways add the same terms in the same order.
// The gradients of the biases compute the tiles once more. Scores are always in the general mode.
#include "cpu/cpu.h"
#include "cpu/blas.h"
#include "ops/attention/diagonals.h"
#include "ops/attention/softmax.h"

enum { TILE = 64 };

typedef float tile_rows[TILE * MAX_HEAD_SIZE];
typedef float tile_scores[TILE][TILE];

// Up to TILE rows of a head, in f32.
typedef struct {
  const float *data;
  int64_t pitch;
  int32_t count, dim;
} panel;

typedef struct {
  const attention_args *a;
  const cpu_blas *blas;
  float *deltas;     // backward only; like lse
  float *head_sums;  // backward by heads: all of a head's dk, then its dv
  diagonal_sums diagonals;
  panel q, k, v, dout;  // of the tile in hand
  tile_rows q_copy, k_copy, v_copy, dout_copy, sums[2];
  tile_scores ratios, p, ds, ds_sum;
} worker;

typedef void task_function(worker *w, int64_t task);

// ---- Tiles ----

static panel load_panel(const worker *w, const head_stack *x, head_place at, int32_t line,
                        int32_t length, int32_t dim, float *copy) {
  const attention_args *a = w->a;
  int32_t count = (int32_t)min64(TILE, length - line * TILE);
  const void *from = element_at(x->data, a->dtype, head_offset(x, at.batch, at.head, line * TILE));
  if (a->dtype == GK_F32 && x->row_stride >= dim && x->row_stride <= INT32_MAX / TILE) {
    return (panel){from, x->row_stride, count, dim};
  }
  for (int64_t i = 0; i < count; i++) {
    load_span(copy + i * dim, element_at(from, a->dtype, i * x->row_stride), a->dtype, 1, dim);
  }
  return (panel){copy, dim, count, dim};
}

// It skips a gradient that is not wanted.
static void store_rows(const attention_args *a, const head_stack *x, head_place at, int64_t first,
                       int64_t count, int32_t dim, const float *sums) {
  for (int64_t i = 0; x->data && i < count; i++) {
    void *to = element_at(x->data, a->dtype, head_offset(x, at.batch, at.head, first + i));
    store_span(to, a->dtype, 1, sums + i * dim, dim);
  }
}

static void load_queries(worker *w, head_place at, int32_t row) {
  const attention_args *a = w->a;
  w->q = load_panel(w, &a->q, at, row, a->rows, a->dim, w->q_copy);
  if (w->deltas) w->dout = load_panel(w, &a->dout, at, row, a->rows, a->value_dim, w->dout_copy);
}

// `at` is a head of q.
static void load_keys(worker *w, head_place at, int32_t col) {
  const attention_args *a = w->a;
  at.head /= gqa_group(a);
  w->k = load_panel(w, &a->k, at, col, a->cols, a->dim, w->k_copy);
  w->v = load_panel(w, &a->v, at, col, a->cols, a->value_dim, w->v_copy);
}

// to = x y^T
static void gemm_abt(const worker *w, tile_scores to, panel x, panel y) {
  cpu_sgemm(w->blas, false, true, x.count, y.count, x.dim, x.data, x.pitch, y.data, y.pitch, 0,
            to[0], TILE);
}

// sums += p x, or p^T x
static void gemm_ab(const worker *w, float *sums, tile_scores p, bool transposed, panel x) {
  cpu_sgemm(w->blas, transposed, false, transposed ? w->k.count : w->q.count, x.dim, x.count, p[0],
            TILE, x.data, x.pitch, 1, sums, x.dim);
}

static void clear_sums(float *sums, int64_t rows, int32_t dim) {
  memset(sums, 0, (size_t)(rows * dim) * sizeof *sums);
}

// Leaves the tile's scores in `p`, with -inf where absent. With a cap, it also sets `ratios`.
VECTORISED static void compute_scores(worker *w, int32_t head, int32_t number) {
  const attention_args *a = w->a;
  gemm_abt(w, w->p, w->q, w->k);
  int32_t mask = a->layout.mask[number];
  block_place tile = layout_place(&a->layout, number);
  score_options options = a->score;
  relative_bias relative = a->relative;
  for (int i = 0; i < w->q.count; i++) {
    float *s = w->p[i];
    if (options.softcap > 0) {
      for (int j = 0; j < TILE; j++) {
        w->ratios[i][j] = j < w->k.count ? cap_ratio(options, s[j], false) : 0;
        s[j] = options.softcap * w->ratios[i][j];
      }
    } else {
      for (int j = 0; j < TILE; j++) s[j] *= options.scale;
    }
    if (a->bias) {
      float bias[TILE];
      load_at(bias, a->bias, a->bias_dtype, ((int64_t)number * TILE + i) * TILE, TILE);
      for (int j = 0; j < TILE; j++) s[j] += bias[j];
    }
    if (relative.table) {
      const float *table = relative.table + (int64_t)head * relative.head_stride;
      int32_t distance = (tile.col - tile.row) * TILE - i;
      for (int j = 0; j < TILE; j++) s[j] += table[relative_column(&relative, distance + j)];
    }
    for (int first = 0; mask != FULL_BLOCK && first < TILE; first += 32) {
      uint32_t bits;
      memcpy(&bits, layout_mask_bits(&a->layout, mask) + (i * TILE + first) / 8, sizeof bits);
#pragma omp simd
      for (int j = 0; j < 32; j++) s[first + j] = bits >> j & 1 ? s[first + j] : -INFINITY;
    }
  }
}

// ---- Forward ----

// Turns a row of S into P, and rescales its output so far to the new maximum.
VECTORISED static void online_softmax(softmax_row *row, float *s, float *out, int32_t dim) {
  float largest = -INFINITY, sum = 0;
#pragma omp simd reduction(max : largest)
  for (int j = 0; j < TILE; j++) largest = s[j] > largest ? s[j] : largest;
  float factor = raise_base(row, largest, false), base = row->base;
#pragma omp simd reduction(+ : sum)
  for (int j = 0; j < TILE; j++) {
    s[j] = probability(s[j], (row_total){base, 0});
    sum += s[j];
  }
  for (int32_t d = 0; d < dim; d++) out[d] *= factor;
  row->sum += sum;
}

static head_place nth_head(int64_t n, int32_t heads) {
  return (head_place){(int32_t)(n / heads), (int32_t)(n % heads)};
}

static int32_t line_of(const attention_args *a, head_place at, int32_t row) {
  return attention_entry(a, at.batch, at.head) * a->layout.block_rows + row;
}

static void forward_row(worker *w, int64_t task) {
  const attention_args *a = w->a;
  const layout_view *v = &a->layout;
  head_place at = nth_head(task / v->block_rows, a->heads);
  int32_t row = a->row_order[line_of(a, at, (int32_t)(task % v->block_rows))];
  int32_t line = line_of(a, at, row), dim = a->value_dim;
  float *sums = w->sums[0];
  softmax_row rows[TILE];
  for (int i = 0; i < TILE; i++) rows[i] = empty_softmax_row();
  load_queries(w, at, row);
  clear_sums(sums, w->q.count, dim);
  for (int32_t number = v->row_start[line]; number < v->row_start[line + 1]; number++) {
    load_keys(w, at, v->col[number]);
    compute_scores(w, at.head, number);
    for (int64_t i = 0; i < w->q.count; i++) online_softmax(&rows[i], w->p[i], sums + i * dim, dim);
    gemm_ab(w, sums, w->p, false, w->v);
  }
  int64_t first = query_index(a, at.batch, at.head, row * TILE);
  for (int32_t i = 0; i < w->q.count; i++) {
    float sink = attention_sink(a, at.head, row * TILE + i), *out = sums + (int64_t)i * dim;
    softmax_end end = end_softmax_row(rows[i], sink, false, false);
    for (int32_t d = 0; d < dim; d++) out[d] = end.is_empty ? 0 : out[d] * end.factor / end.divisor;
    a->lse[first + i] = end.lse;
    a->totals[first + i] = end.total;
  }
  store_rows(a, &a->out, at, (int64_t)row * TILE, w->q.count, dim, sums);
}

// ---- Backward ----

VECTORISED static void compute_deltas(worker *w, int64_t task) {
  const attention_args *a = w->a;
  head_place at = nth_head(task / a->layout.block_rows, a->heads);
  int32_t row = (int32_t)(task % a->layout.block_rows);
  panel out = load_panel(w, &a->out, at, row, a->rows, a->value_dim, w->q_copy);
  panel dout = load_panel(w, &a->dout, at, row, a->rows, a->value_dim, w->dout_copy);
  int64_t first = query_index(a, at.batch, at.head, row * TILE);
  for (int64_t i = 0; i < out.count; i++) {
    const float *x = out.data + i * out.pitch, *y = dout.data + i * dout.pitch;
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int32_t d = 0; d < out.dim; d++) sum += x[d] * y[d];
    w->deltas[first + i] = a->dlse ? sum - a->dlse[first + i] : sum;
  }
}

// What a tile is computed for: P alone, dS, or the gradient of the dot products.
typedef enum { FOR_DV, FOR_BIAS, FOR_DOTS } tile_use;

// Leaves the tile's P in `p`, and in `ds` what else the use needs.
VECTORISED static void recompute_tile(worker *w, head_place at, int32_t row, int32_t number,
                                      tile_use use) {
  score_options options = w->a->score;
  compute_scores(w, at.head, number);
  if (use != FOR_DV) gemm_abt(w, w->ds, w->dout, w->v);
  int64_t first = query_index(w->a, at.batch, at.head, row * TILE);
  for (int i = 0; i < w->q.count; i++) {
    row_total total = w->a->totals[first + i];
    float delta = w->deltas[first + i], factor = use == FOR_DOTS ? options.scale : 1;
    float *p = w->p[i], *ds = w->ds[i];
#pragma omp simd
    for (int j = 0; j < TILE; j++) p[j] = probability(p[j], total);
    if (use == FOR_DV) continue;
#pragma omp simd
    for (int j = 0; j < TILE; j++) ds[j] = score_gradient(p[j], ds[j], delta) * factor;
    if (use == FOR_DOTS && options.softcap > 0) {
      for (int j = 0; j < TILE; j++) ds[j] *= cap_derivative(w->ratios[i][j]);
    }
#pragma omp simd
    for (int j = 0; j < TILE; j++) ds[j] = p[j] == 0 ? 0 : ds[j];
  }
}

static void add_key_gradients(worker *w, float *dk, float *dv) {
  if (w->a->dk.data) gemm_ab(w, dk, w->ds, true, w->q);
  if (w->a->dv.data) gemm_ab(w, dv, w->p, true, w->dout);
}

// Computes a row of dq, and adds to the head's sums if there are any.
static void backward_row(worker *w, int64_t task) {
  const attention_args *a = w->a;
  const layout_view *v = &a->layout;
  head_place at = nth_head(task / v->block_rows, a->heads);
  int32_t row = (int32_t)(task % v->block_rows), line = line_of(a, at, row);
  load_queries(w, at, row);
  clear_sums(w->sums[0], w->q.count, a->dim);
  for (int32_t number = v->row_start[line]; number < v->row_start[line + 1]; number++) {
    load_keys(w, at, v->col[number]);
    recompute_tile(w, at, row, number, FOR_DOTS);
    gemm_ab(w, w->sums[0], w->ds, false, w->k);
    if (!w->head_sums) continue;
    int64_t key = (int64_t)v->col[number] * TILE;
    float *dk = w->head_sums, *dv = dk + (int64_t)a->cols * a->dim;
    add_key_gradients(w, dk + key * a->dim, dv + key * a->value_dim);
  }
  store_rows(a, &a->dq, at, (int64_t)row * TILE, w->q.count, a->dim, w->sums[0]);
}

static void backward_head(worker *w, int64_t task) {
  const attention_args *a = w->a;
  int64_t rows = (int64_t)gqa_group(a) * a->layout.block_rows;
  clear_sums(w->head_sums, a->cols, a->dim + a->value_dim);
  for (int64_t row = 0; row < rows; row++) backward_row(w, task * rows + row);
  head_place at = nth_head(task, a->kv_heads);
  store_rows(a, &a->dk, at, 0, a->cols, a->dim, w->head_sums);
  store_rows(a, &a->dv, at, 0, a->cols, a->value_dim, w->head_sums + (int64_t)a->cols * a->dim);
}

static void backward_column(worker *w, int64_t task) {
  const attention_args *a = w->a;
  const layout_view *v = &a->layout;
  head_place keys = nth_head(task / v->block_cols, a->kv_heads);
  head_place at = {keys.batch, keys.head * gqa_group(a)};
  int32_t col = (int32_t)(task % v->block_cols);
  load_keys(w, at, col);
  clear_sums(w->sums[0], w->k.count, a->dim);
  clear_sums(w->sums[1], w->k.count, a->value_dim);
  for (int32_t n = 0; n < gqa_group(a); n++, at.head++) {
    int32_t line = attention_entry(a, at.batch, at.head) * v->block_cols + col;
    for (int32_t i = v->col_start[line]; i < v->col_start[line + 1]; i++) {
      load_queries(w, at, v->col_row[i]);
      recompute_tile(w, at, v->col_row[i], v->col_block[i], a->dk.data ? FOR_DOTS : FOR_DV);
      add_key_gradients(w, w->sums[0], w->sums[1]);
    }
  }
  store_rows(a, &a->dk, keys, (int64_t)col * TILE, w->k.count, a->dim, w->sums[0]);
  store_rows(a, &a->dv, keys, (int64_t)col * TILE, w->k.count, a->value_dim, w->sums[1]);
}

// ---- The gradients of the sinks and the biases ----

static void backward_sink(worker *w, int64_t task) {
  const attention_args *a = w->a;
  int32_t rows = a->rows_are_heads ? 1 : a->rows;
  float sink = load_float(a->sinks, a->sinks_dtype, task);
  double sum = 0;
  for (int32_t batch = 0; batch < a->batch; batch++) {
    int64_t first = query_index(a, batch, 0, 0) + task * rows;
    for (int64_t i = first; i < first + rows; i++) {
      sum += sink_gradient(sink, a->totals[i], w->deltas[i], false);
    }
  }
  a->dsinks[task] = (float)sum;
}

static void add_to_ds_sum(worker *w, head_place at, int32_t number) {
  block_place tile = layout_place(&w->a->layout, number);
  load_queries(w, at, tile.row);
  load_keys(w, at, tile.col);
  recompute_tile(w, at, tile.row, number, FOR_BIAS);
  for (int i = 0; i < w->q.count; i++) {
    for (int j = 0; j < TILE; j++) w->ds_sum[i][j] += w->ds[i][j];
  }
}

static void backward_bias(worker *w, int64_t number) {
  const attention_args *a = w->a;
  int32_t entry = layout_place(&a->layout, (int32_t)number).batch;
  memset(w->ds_sum, 0, sizeof w->ds_sum);
  for (int32_t n = 0; n < attention_sharers(a); n++) {
    add_to_ds_sum(w, attention_sharer(a, entry, n), (int32_t)number);
  }
  store_span(element_at(a->dbias, a->bias_dtype, number * TILE * TILE), a->bias_dtype, 1,
             (const float *)w->ds_sum, (int64_t)TILE * TILE);
}

static void backward_diagonal(worker *w, int64_t task) {
  const attention_args *a = w->a;
  int32_t diagonal = (int32_t)(task % a->diagonals.count);
  head_place at = {0, (int32_t)(task / a->diagonals.count)};
  memset(w->ds_sum, 0, sizeof w->ds_sum);
  for (; at.batch < a->batch; at.batch++) {
    const int32_t *start = diagonal_start(a, at, diagonal);
    for (int32_t i = start[0]; i < start[1]; i++) add_to_ds_sum(w, at, a->diagonals.tiles[i]);
  }
  float *sums = w->diagonals.data + diagonal_sums_offset(a, 1, at.head, diagonal);
  clear_sums(sums, 2, TILE);
  for (int i = 0; i < TILE; i++) {
    for (int j = 0; j < TILE; j++) sums[j - i + TILE] += w->ds_sum[i][j];
  }
}

static void backward_table_row(worker *w, int64_t row) {
  const attention_args *a = w->a;
  for (int32_t column = 0; column < a->relative.length; column++) {
    distance_range range = distances_of(a, column);
    double sum = 0;
    for (int32_t distance = range.first; distance < range.end; distance++) {
      sum += sum_at_distance(a, w->diagonals, (int32_t)row, distance);
    }
    a->relative.gradient[row * a->relative.length + column] = (float)sum;
  }
}

// ---- Threads ----

typedef struct {
  queue *queue;
  worker *workers;
  int size;
  task_function *run;
} worker_pool;

static gk_status make_workers(queue *q, const attention_args *a, worker_pool *c) {
  q->path = "cpu";
  const cpu_blas *blas = cpu_blas_open(q);
  if (!blas) return GK_ERROR_DEVICE;
  int64_t tiles = max64((int64_t)a->layout.count * attention_sharers(a), 1);
  c->queue = q;
  c->size = loop_threads(q, tiles, HEAVY_WORK);
  c->workers = queue_scratch(q, (size_t)c->size * sizeof(worker));
  if (!c->workers) return GK_ERROR_MEMORY;
  for (worker *w = c->workers; w < c->workers + c->size; w++) {
    w->a = a;
    w->blas = blas;
    w->deltas = a->scratch;
    w->head_sums = NULL;
  }
  return GK_OK;
}

static void run_range(task_range r) {
  const worker_pool *c = r.args;
  FOR_RANGE (task, r) c->run(&c->workers[r.thread], task);
}

static void run_tasks(worker_pool c, task_function *run, int64_t count) {
  c.run = run;
  pool_run(cpu_of(c.queue)->pool, (int)min64(c.size, count), 1, run_range,
           (task_range){c.queue, &c, 0, count});
}

gk_status cpu_plan_attention(queue *q, const plan_attention_args *args) {
  const attention_args *a = args->problem;
  size_t deltas = args->backward ? (size_t)query_index(a, a->batch, 0, 0) : 0;
  *args->plan = (attention_plan){TILE, TILE, .splits = 1, .scratch_bytes = deltas * sizeof(float)};
  return GK_OK;
}

gk_status cpu_attention(queue *q, const attention_args *a) {
  worker_pool c;
  gk_status status = make_workers(q, a, &c);
  if (status != GK_OK) return status;
  run_tasks(c, forward_row, (int64_t)a->batch * a->heads * a->layout.block_rows);
  return GK_OK;
}

static gk_status run_dq_dk_dv(worker_pool c, const attention_args *a) {
  int64_t key_heads = (int64_t)a->batch * a->kv_heads;
  bool by_rows = a->dq.data, by_columns = a->dk.data || a->dv.data;
  // A tile takes 5 GEMMs by heads, where threads may idle, and 7 by rows and columns.
  if (by_rows && by_columns && 5 * round_up(key_heads, c.size) <= 7 * key_heads) {
    size_t length = (size_t)a->cols * (size_t)(a->dim + a->value_dim);
    float *sums = queue_scratch(c.queue, (size_t)c.size * length * sizeof *sums);
    if (!sums) return GK_ERROR_MEMORY;
    for (int i = 0; i < c.size; i++) c.workers[i].head_sums = sums + (size_t)i * length;
    run_tasks(c, backward_head, key_heads);
    return GK_OK;
  }
  if (by_rows) run_tasks(c, backward_row, (int64_t)a->batch * a->heads * a->layout.block_rows);
  if (by_columns) run_tasks(c, backward_column, key_heads * a->layout.block_cols);
  return GK_OK;
}

static gk_status run_relative_gradient(worker_pool c, const attention_args *a) {
  float *sums =
      queue_scratch(c.queue, (size_t)diagonal_sums_offset(a, 1, a->heads, 0) * sizeof *sums);
  if (!sums) return GK_ERROR_MEMORY;
  for (int i = 0; i < c.size; i++) c.workers[i].diagonals = (diagonal_sums){sums, 1};
  run_tasks(c, backward_diagonal, (int64_t)a->heads * a->diagonals.count);
  run_tasks(c, backward_table_row, relative_rows(a));
  return GK_OK;
}

gk_status cpu_attention_backward(queue *q, const attention_args *a) {
  worker_pool c;
  gk_status status = make_workers(q, a, &c);
  if (status != GK_OK) return status;
  run_tasks(c, compute_deltas, (int64_t)a->batch * a->heads * a->layout.block_rows);
  if (a->dsinks) run_tasks(c, backward_sink, attention_sink_count(a));
  if (a->dbias) run_tasks(c, backward_bias, a->layout.count);
  status = run_dq_dk_dv(c, a);
  return status == GK_OK && a->relative.gradient ? run_relative_gradient(c, a) : status;
}
