// Paged attention on the CPU, in three loops: the new rows are normed, rotated and appended; each
// tile of query rows runs an online softmax over one split of its keys; and the splits are merged
// in order. The rows of a tile share their keys (GQA), so decoding reads the cache once.
//
// A sequence's splits depend on its own keys alone, so neither the batch nor the number of threads
// changes a bit of its result.
#include "cpu/cpu.h"
#include "cpu/blas.h"
#include "ops/attention/softmax.h"
#include "ops/paged_attention/cpu_products.h"
#include "ops/paged_attention/keys.h"
#include "ops/paged_attention/steps.h"

enum {
  TILE_ROWS = 64,
  SPLIT_QUERIES = 8,  // more make enough tiles without splits
  LEAST_SPLIT = 512,  // slots
  MOST_SPLITS = 32,
};

typedef struct {
  const paged_attention_args *a;
  const cpu_blas *blas;  // for the products, on a CPU without AVX2
  bool is_direct;        // the products read the cache where it lies
  head_rows q;           // after its steps

  // Each `sharing` heads have one list of keys, and are cut into `head_tiles`.
  int32_t sharing, tile_heads, head_tiles, tile_queries, query_tiles;

  int32_t splits;
  float *partials;  // [batch, heads, queries, splits]: a softmax_row, and then its sums
} paged_plan;

static void *row_at(const paged_attention_args *a, const head_rows *rows, int32_t outer,
                    int32_t head, int32_t position) {
  return element_at(rows->data, a->dtype, row_offset(rows, outer, head, position));
}

static float *partial_at(const paged_plan *p, int64_t row, int32_t split) {
  return p->partials + (row * p->splits + split) * (2 + p->a->value_size);
}

// ---- The new rows ----

// In f32, where the loops vectorise.
FLATTENED VECTORISED static void take_head_steps(const paged_attention_args *a, void *to,
                                                 const void *from, const float *norm,
                                                 const rotation *rotations) {
  float before[MAX_HEAD_SIZE], after[MAX_HEAD_SIZE];
  load_span(before, from, a->dtype, 1, a->size);
  const head_row row = {before, norm, after, GK_F32, a->size, 0, 1};
  const head_steps steps = a->steps;
  write_head(&steps, &row, norm ? head_squares(&row) : 1, rotations);
  store_span(to, a->dtype, 1, after, a->size);
}

static const float *widen_norm(const paged_attention_args *a, float *buffer, const void *norm) {
  return norm ? view_span(buffer, norm, a->dtype, 1, a->size) : NULL;
}

static void prepare_token(const row_worker *thread, int64_t token) {
  const paged_plan *p = thread->args;
  const paged_attention_args *a = p->a;
  const int32_t b = (int32_t)(token / a->queries), i = (int32_t)(token % a->queries);
  const int32_t position = first_position(a, b) + i;
  rotation rotations[MAX_HEAD_SIZE / 2];
  for (int32_t pair = 0; pair < a->steps.pairs; pair++) {
    rotations[pair] = rotation_at(&a->steps, position, pair);
  }
  float buffers[2][MAX_HEAD_SIZE];
  const float *q_norm = widen_norm(a, buffers[0], a->steps.q_norm);
  const float *k_norm = widen_norm(a, buffers[1], a->steps.k_norm);
  for (int32_t h = 0; p->q.data != a->q.data && h < a->heads; h++) {
    take_head_steps(a, row_at(a, &p->q, b, h, i), row_at(a, &a->q, b, h, i), q_norm, rotations);
  }
  const page_place at = place_of_key(a, b, a->k.data ? position : NO_KEY);
  for (int32_t h = 0; at.page >= 0 && h < a->kv_heads; h++) {
    take_head_steps(a, row_at(a, &a->keys, at.page, h, at.position), row_at(a, &a->k, b, h, i),
                    k_norm, rotations);
    memcpy(row_at(a, &a->values, at.page, h, at.position), row_at(a, &a->v, b, h, i),
           (size_t)a->value_size * (size_t)dtype_size(a->dtype));
  }
}

// ---- Tiles ----

// Row r is query `query` + r / heads of head `head` + r % heads.
typedef struct {
  int32_t sequence, head, heads, query, queries;
  int32_t start;  // first_position
  key_list list;
} query_tile;

static query_tile tile_at(const paged_plan *p, int64_t number) {
  const paged_attention_args *a = p->a;
  const int32_t per_sequence = a->heads / p->sharing * p->head_tiles;
  const int32_t nth = (int32_t)(number / p->query_tiles % per_sequence);
  const int32_t inside = nth % p->head_tiles * p->tile_heads;
  query_tile t = {.sequence = (int32_t)(number / p->query_tiles / per_sequence),
                  .head = nth / p->head_tiles * p->sharing + inside,
                  .heads = (int32_t)min64(p->tile_heads, p->sharing - inside),
                  .query = (int32_t)(number % p->query_tiles) * p->tile_queries};
  t.queries = (int32_t)min64(p->tile_queries, a->queries - t.query);
  t.start = first_position(a, t.sequence);
  t.list = list_keys(a, t.sequence, t.head, t.start, t.query, t.queries);
  return t;
}

// Up to KEY_STEP of a list's keys, without its empty slots. Rows of zeros fill it up.
typedef struct {
  int32_t count;
  int32_t key[KEY_STEP];
  const void *k[KEY_STEP], *v[KEY_STEP];
} key_step;

// How many slots, from that of a seen key on, are sure to hold the keys that follow it.
static int64_t run_of_keys(const paged_attention_args *a, const key_list *list, int32_t key) {
  if (!lists_blocks(a)) return list->count;
  if (!a->blocks) return 1;  // a layout's masks have a bit for each key
  return min64(key | ((1 << a->block_shift) - 1), list->position) + 1 - key;
}

// Returns the slot to go on from.
static int32_t gather_keys(const paged_attention_args *a, const query_tile *t, int32_t slot,
                           int32_t end, key_step *step) {
  const int32_t head = t->head / (a->heads / a->kv_heads);
  const int64_t k_pitch = a->keys.position * dtype_size(a->dtype);
  const int64_t v_pitch = a->values.position * dtype_size(a->dtype);
  static const float zeros[MAX_HEAD_SIZE];
  int32_t count = 0;
  for (int32_t run; slot < end && count < KEY_STEP; slot += run) {
    const int32_t key = key_in_slot(a, &t->list, slot);
    const page_place at = place_of_key(a, t->sequence, key);
    run = 1;
    if (at.page < 0) continue;
    run = (int32_t)min64(min64(end - slot, KEY_STEP - count),
                         min64(run_of_keys(a, &t->list, key), a->page_size.value - at.position));
    const char *k = row_at(a, &a->keys, at.page, head, at.position);
    const char *v = row_at(a, &a->values, at.page, head, at.position);
    for (int32_t i = 0; i < run; i++) {
      step->key[count + i] = key + i;
      step->k[count + i] = k + i * k_pitch;
      step->v[count + i] = v + i * v_pitch;
    }
    count += run;
  }
  step->count = count;
  for (int32_t i = count; i < KEY_STEP; i++) {
    step->key[i] = NO_KEY;
    step->k[i] = step->v[i] = zeros;
  }
  return slot;
}

// A thread's workspace. Rows of features are padded with zeros to a multiple of FEATURE_STEP.
typedef struct {
  float q[TILE_ROWS * MAX_HEAD_SIZE], sums[TILE_ROWS * MAX_HEAD_SIZE];
  float k[KEY_STEP * MAX_HEAD_SIZE], v[KEY_STEP * MAX_HEAD_SIZE];
  float scores[TILE_ROWS][KEY_STEP];
  softmax_row softmax[TILE_ROWS];
  key_step steps[2];
} tile_memory;

static int64_t padded(int32_t size) {
  return round_up(size, FEATURE_STEP);
}

// Of the rows that the products get.
static gk_dtype read_dtype(const paged_plan *p) {
  return p->is_direct ? p->a->dtype : GK_F32;
}

// Converts rows to f32 in `to`, and points them there.
static void widen_rows(float *to, const void **rows, int32_t count, gk_dtype dtype, int32_t size) {
  for (int32_t j = 0; j < count; j++, to += padded(size)) {
    load_span(to, rows[j], dtype, 1, size);
    for (int64_t d = size; d < padded(size); d++) to[d] = 0;
    rows[j] = to;
  }
}

// softmax_exp2 for x up to 0, which needs under half the operations: the Taylor series of 2^r, and
// a sum of exponents. Beside a narrow group's products, the general one takes a quarter of the
// time.
static inline float exp2_up_to_0(float x) {
  const float shifted = x + 0x1.8p23F;  // its low bits hold the nearest integer
  const float r = x - (shifted - 0x1.8p23F), rr = r * r;
  const float high = (9.61812911e-3F + r * 1.33335581e-3F) + rr * 1.54035304e-4F;
  const float series =
      (1 + r * 0.693147181F) + rr * ((0.240226507F + r * 5.55041087e-2F) + rr * high);
  const float power = series * bits_float((float_bits(shifted) + 127) << 23);
  return bits_float(float_bits(power) & -(uint32_t) !(x < -100));
}

// Turns a row's dot products into P, and rescales its sums so far.
VECTORISED static void weigh_step(const paged_attention_args *a, const key_step *step,
                                  int32_t position, softmax_row *row, float *restrict s,
                                  float *restrict sums) {
  const bool is_capped = a->scores.softcap > 0;
  for (int j = 0; is_capped && j < step->count; j++) s[j] = score_of(a->scores, s[j], false);
  const float scale = is_capped ? 1 : a->scores.scale;
  const int32_t first = position < a->window ? 0 : position - a->window + 1;
  float largest = -INFINITY, sum = 0;
#pragma omp simd reduction(max : largest)
  for (int j = 0; j < KEY_STEP; j++) {
    const float score = scale * s[j];
    const bool is_seen = (step->key[j] >= first) & (step->key[j] <= position);
    s[j] = is_seen ? score : -INFINITY;
    largest = s[j] > largest ? s[j] : largest;
  }
  if (largest > row->base) {
    const float factor = raise_base(row, largest, false);
    for (int64_t d = 0, size = padded(a->value_size); d < size; d++) sums[d] *= factor;
  }
  const float base = row->base;
#pragma omp simd reduction(+ : sum)
  for (int j = 0; j < KEY_STEP; j++) sum += s[j] = exp2_up_to_0((s[j] - base) * LOG2_EF);
  row->sum += sum;
}

static void attend_to_step(const paged_plan *p, const query_tile *t, tile_memory *m, key_step *step,
                           const key_step *next) {
  const paged_attention_args *a = p->a;
  const int32_t rows = t->heads * t->queries, count = step->count;
  const cache_rows keys = {step->k, step->v, read_dtype(p), count, padded(a->size)};
  const cache_rows values = {step->v, next->k, read_dtype(p), count, padded(a->value_size)};
  if (!p->is_direct) widen_rows(m->k, step->k, count, a->dtype, a->size);
  if (p->blas) {
    cpu_sgemm(p->blas, false, true, rows, count, keys.size, m->q, keys.size, m->k, keys.size, 0,
              m->scores[0], KEY_STEP);
  }
  for (int32_t r = 0; !p->blas && r < rows; r += 2) {
    score_row_pair(&keys, m->q + r * keys.size, m->scores[r]);
  }
  for (int32_t r = 0; r < rows; r++) {
    weigh_step(a, step, t->start + t->query + r / t->heads, &m->softmax[r], m->scores[r],
               m->sums + r * values.size);
  }
  if (!p->is_direct) widen_rows(m->v, step->v, count, a->dtype, a->value_size);
  if (p->blas) {
    cpu_sgemm(p->blas, false, false, rows, values.size, count, m->scores[0], KEY_STEP, m->v,
              values.size, 1, m->sums, values.size);
  }
  for (int32_t r = 0; !p->blas && r < rows; r += 2) {
    sum_row_pair(&values, m->scores[r], m->sums + r * values.size);
  }
}

// An odd number of rows gets one more of zeros, to make pairs.
static void begin_tile(const paged_plan *p, const query_tile *t, tile_memory *m) {
  const paged_attention_args *a = p->a;
  const int32_t rows = t->heads * t->queries;
  const size_t paired = (size_t)round_up(rows, 2);
  memset(m->q, 0, paired * (size_t)padded(a->size) * sizeof(float));
  memset(m->sums, 0, paired * (size_t)padded(a->value_size) * sizeof(float));
  memset(m->scores, 0, paired * sizeof m->scores[0]);
  for (int32_t r = 0; r < rows; r++) {
    float q[MAX_HEAD_SIZE], *to = m->q + r * padded(a->size);
    load_span(q, row_at(a, &p->q, t->sequence, t->head + r % t->heads, t->query + r / t->heads),
              a->dtype, 1, a->size);
    for (int32_t d = 0; d < a->size; d++) to[lane_of(read_dtype(p), d)] = q[d];
    m->softmax[r] = empty_softmax_row();
  }
}

static void end_tile(const paged_plan *p, const query_tile *t, const tile_memory *m,
                     int32_t split) {
  const paged_attention_args *a = p->a;
  for (int32_t r = 0; r < t->heads * t->queries; r++) {
    const int64_t head = (int64_t)t->sequence * a->heads + t->head + r % t->heads;
    float *to = partial_at(p, head * a->queries + t->query + r / t->heads, split);
    const float *sums = m->sums + r * padded(a->value_size);
    to[0] = m->softmax[r].base;
    to[1] = m->softmax[r].sum;
    for (int32_t d = 0; d < a->value_size; d++) {
      to[2 + d] = sums[lane_of(read_dtype(p), d)];
    }
  }
}

static int32_t split_slots(const paged_attention_args *a, int32_t slots) {
  const int64_t even = a->queries > SPLIT_QUERIES ? slots : ceil_div(slots, MOST_SPLITS);
  return (int32_t)round_up(max64(even, LEAST_SPLIT), KEY_STEP);
}

static void attend_to_split(const row_worker *thread, int64_t task) {
  const paged_plan *p = thread->args;
  tile_memory *m = thread->workspace;
  const query_tile t = tile_at(p, task / p->splits);
  const int32_t split = (int32_t)(task % p->splits);
  const int64_t length = split_slots(p->a, t.list.count);
  const int32_t end = (int32_t)min64((split + 1) * length, t.list.count);
  begin_tile(p, &t, m);
  int32_t slot = gather_keys(p->a, &t, (int32_t)min64(split * length, end), end, &m->steps[0]);
  for (int now = 0; m->steps[now].count > 0; now ^= 1) {
    slot = gather_keys(p->a, &t, slot, end, &m->steps[now ^ 1]);
    attend_to_step(p, &t, m, &m->steps[now], &m->steps[now ^ 1]);
  }
  end_tile(p, &t, m, split);
}

// ---- Merging ----

VECTORISED static void merge_paged_splits(const row_worker *thread, int64_t number) {
  const paged_plan *p = thread->args;
  const paged_attention_args *a = p->a;
  const int32_t head = (int32_t)(number / a->queries % a->heads), size = a->value_size;
  softmax_row row = empty_softmax_row();
  for (int32_t i = 0; i < p->splits; i++) row.base = fmaxf(row.base, partial_at(p, number, i)[0]);
  float y[MAX_HEAD_SIZE];
  memset(y, 0, (size_t)size * sizeof(float));
  for (int32_t i = 0; i < p->splits; i++) {
    const float *part = partial_at(p, number, i), factor = base_ratio(part[0] - row.base, false);
    row.sum += part[1] * factor;
    for (int32_t d = 0; d < size; d++) y[d] += part[2 + d] * factor;
  }
  const float sink = a->sinks ? load_float(a->sinks, a->sinks_dtype, head) : -INFINITY;
  const softmax_end end = end_softmax_row(row, sink, false, false);
  for (int32_t d = 0; d < size; d++) y[d] = end.is_empty ? 0 : y[d] * end.inverse;
  store_span(row_at(a, &a->y, (int32_t)(number / a->queries / a->heads), head,
                    (int32_t)(number % a->queries)),
             a->dtype, 1, y, size);
}

// ---- The kernel ----

static paged_plan plan_tiles(const paged_attention_args *a) {
  paged_plan p = {a, .q = a->q, .splits = 1};
  p.sharing = a->layout.batch > a->kv_heads ? 1 : a->heads / a->kv_heads;
  p.tile_heads = (int32_t)min64(p.sharing, TILE_ROWS);
  p.head_tiles = (int32_t)ceil_div(p.sharing, p.tile_heads);
  p.tile_queries = lists_blocks(a) ? 1 : (int32_t)min64(TILE_ROWS / p.tile_heads, a->queries);
  p.query_tiles = (int32_t)ceil_div(a->queries, p.tile_queries);
  return p;
}

gk_status cpu_paged_attention(queue *q, const paged_attention_args *a) {
  q->path = "cpu";
  paged_plan p = plan_tiles(a);
  if (!HAS_AVX2) {
    p.blas = cpu_blas_open(q);
    if (!p.blas) return GK_ERROR_DEVICE;
  }
  p.is_direct = !p.blas && (a->size | a->value_size) % FEATURE_STEP == 0;

  const int64_t tokens = (int64_t)a->batch * a->queries, rows = tokens * a->heads;
  const int64_t tiles = (int64_t)a->batch * (a->heads / p.sharing) * p.head_tiles * p.query_tiles;
  int64_t slots = 0;
  for (int64_t i = 0; i < tiles; i++) {
    const int32_t count = tile_at(&p, i).list.count;
    p.splits = (int32_t)max64(p.splits, ceil_div(count, split_slots(a, count)));
    slots += count;
  }
  if (a->steps.q_norm || a->steps.pairs > 0) {
    const int64_t head = (int64_t)a->queries * a->size;
    p.q = (head_rows){queue_scratch(q, (size_t)(rows * a->size * dtype_size(a->dtype))),
                      a->heads * head, head, a->size};
  }
  p.partials = queue_scratch(q, (size_t)(rows * p.splits * (2 + a->value_size)) * sizeof(float));
  if (!p.q.data || !p.partials) return GK_ERROR_MEMORY;

  // The append does not depend on the pools, so it can be repeated if the second loop lacks memory.
  for_each_row(q, tokens, (int64_t)a->heads * a->size, 0, prepare_token, &p);
  const int64_t task_work =
      (slots / (tiles * p.splits) + 1) * p.tile_heads * p.tile_queries * a->size / 4;
  const gk_status status = for_each_row(q, tiles * p.splits, min64(task_work, INT32_MAX),
                                        sizeof(tile_memory), attend_to_split, &p);
  if (status != GK_OK) return status;
  return for_each_row(q, rows, (int64_t)p.splits * a->value_size, 0, merge_paged_splits, &p);
}
