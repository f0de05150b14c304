// Attention on a paged KV cache: its checks. The kernels' args.h describes the method.
#include <float.h>

#include "ops/attention/pass.h"
#include "ops/rotary.h"

#define MOST_POSITIONS ((1 << 30) - 1)
#define DEFAULT_EPS 1e-5

typedef gk_paged_attention_options paged_options;

static bool has_adjacent_features(const gk_tensor *t) {
  return t->shape.size[DIM] == 1 || t->stride[DIM] == 1;
}

// ---- Checks ----

static bool check_pool(op_frame *op, const char *name, gk_tensor *pool, const gk_tensor *q,
                       bool is_written) {
  return (is_written ? op_target(op, name, pool, FLOAT_TYPES) && pool
                     : op_input(op, name, pool, FLOAT_TYPES)) &&
         op_rank(op, name, pool, 4) && op_same_dtype(op, "q", q, name, pool) &&
         OP_REQUIRE(op, gk_tensor_numel(pool) > 0, "%s must not be empty, got shape %s", name,
                    SHAPE_TEXT(pool->shape)) &&
         OP_REQUIRE(op, has_adjacent_features(pool),
                    "%s must have contiguous features, got a stride of %" PRId64, name,
                    pool->stride[DIM]);
}

static bool check_cache(op_frame *op, const gk_tensor *q, gk_tensor *keys, gk_tensor *values,
                        const paged_options *o) {
  if (!op_input(op, "q", q, FLOAT_TYPES) || !op_rank(op, "q", q, 4) ||
      !OP_REQUIRE(op, !o->k == !o->v, "k and v go together, but there is only %s",
                  o->k ? "k" : "v") ||
      !check_pool(op, "keys", keys, q, o->k) || !check_pool(op, "values", values, q, o->k)) {
    return false;
  }
  const int64_t *size = q->shape.size;
  OP_REQUIRE(op, keys->shape.size[DIM] == size[DIM],
             "q is %s, but keys is %s: the head size must agree", SHAPE_TEXT(q->shape),
             SHAPE_TEXT(keys->shape));
  op_shape(op, "values", values, with_dim(keys->shape, values->shape.size[DIM]));
  check_heads(op, q, "keys", keys, "values", values);
  OP_REQUIRE(op, size[HEADS] > 0, "q must have a head, got shape %s", SHAPE_TEXT(q->shape));
  OP_REQUIRE(op, !o->k || keys->data != values->data,
             "keys and values are the same memory, so k and v cannot both be written");
  OP_REQUIRE(op, keys->shape.size[BATCH] <= INT32_MAX, "keys is %s, but the most pages are %d",
             SHAPE_TEXT(keys->shape), INT32_MAX);
  return OP_REQUIRE(op,
                    size[ROWS] <= MOST_POSITIONS && shape_numel(with_dim(q->shape, 1)) <= INT32_MAX,
                    "q is %s, but it may have at most %d queries, and %d rows in all",
                    SHAPE_TEXT(q->shape), MOST_POSITIONS, INT32_MAX);
}

static bool check_table(op_frame *op, const gk_tensor *q, const gk_tensor *keys,
                        const gk_tensor *pages, const gk_tensor *lengths) {
  const int64_t batch = q->shape.size[BATCH], page_size = keys->shape.size[ROWS];
  if (!op_input(op, "pages", pages, INDEX_TYPES) || !op_rank(op, "pages", pages, 2)) return false;
  const int64_t width = pages->shape.size[1];
  return op_shape(op, "pages", pages, SHAPE(batch, width)) &&
         OP_REQUIRE(op, width > 0, "pages must have a column, got shape %s",
                    SHAPE_TEXT(pages->shape)) &&
         OP_REQUIRE(op, width <= MOST_POSITIONS / page_size,
                    "pages is %s for pages of %" PRId64
                    ", but a sequence may have at most %d positions",
                    SHAPE_TEXT(pages->shape), page_size, MOST_POSITIONS) &&
         op_input(op, "lengths", lengths, INDEX_TYPES) &&
         op_shape(op, "lengths", lengths, SHAPE(batch));
}

static bool check_new_rows(op_frame *op, const char *name, const gk_tensor *t, const gk_tensor *q,
                           const gk_tensor *pool) {
  const int64_t *size = q->shape.size;
  return !t ||
         (op_input(op, name, t, FLOAT_TYPES) && op_same_dtype(op, "q", q, name, t) &&
          op_shape(op, name, t,
                   SHAPE(size[BATCH], pool->shape.size[HEADS], size[ROWS], pool->shape.size[DIM])));
}

static bool check_norm(op_frame *op, const char *name, const gk_tensor *weight,
                       const gk_tensor *q) {
  return !weight || (op_input(op, name, weight, FLOAT_TYPES) &&
                     op_shape(op, name, weight, SHAPE(q->shape.size[DIM])));
}

static bool check_steps(op_frame *op, const gk_tensor *q, const paged_options *o,
                        gk_rotary_options *rotary) {
  return check_norm(op, "q_norm", o->q_norm, q) && check_norm(op, "k_norm", o->k_norm, q) &&
         OP_REQUIRE(op, o->k || !o->k_norm, "there is a k_norm, but no k") &&
         OP_REQUIRE(op, o->eps >= 0 && o->eps <= FLT_MAX,
                    "eps must be finite and not negative, got %g", o->eps) &&
         (!o->rotary || check_rotation(op, rotary, "rotary.", "q", q));
}

static bool check_layout(op_frame *op, const attention_args *a, paged_options *o) {
  const bool by_kv_head = o->per == GK_PER_KV_HEAD;
  if (!OP_REQUIRE(op, by_kv_head || o->per == GK_PER_HEAD,
                  "per must be GK_PER_HEAD or GK_PER_KV_HEAD, got %" PRId64, o->per) ||
      !o->layout || !op_device_layout_input(op, "layout", &o->layout)) {
    return op_ok(op);
  }
  const layout_view *v = &o->layout->host;
  const int32_t heads = by_kv_head ? a->kv_heads : a->heads;
  return OP_REQUIRE(op, !o->blocks, "there cannot be both a layout and blocks") &&
         OP_REQUIRE(op, v->batch == 1 || v->batch == heads,
                    "the layout has a batch of %d, but with per = \"%s\" it must be 1 or %d",
                    v->batch, by_kv_head ? "kv_head" : "head", heads) &&
         OP_REQUIRE(op, v->cols <= MOST_POSITIONS,
                    "the layout is %s, but a sequence may have at most %d positions",
                    LAYOUT_TEXT(o->layout), MOST_POSITIONS);
}

static bool check_blocks(op_frame *op, const attention_args *a, paged_options *o) {
  if (!o->blocks) {
    return OP_REQUIRE(op, o->block == 0, "block is %" PRId64 ", but there are no blocks", o->block);
  }
  return check_selection(op, a, "blocks", o->blocks, &o->block) &&
         OP_REQUIRE(op, o->blocks->shape.size[DIM] <= MOST_POSITIONS / o->block,
                    "blocks is %s in blocks of %" PRId64 ", but a query may list at most %d keys",
                    SHAPE_TEXT(o->blocks->shape), o->block, MOST_POSITIONS);
}

// ---- The kernel's arguments ----

static head_rows rows_of(const gk_tensor *t) {
  const head_stack s = stack_of(t);
  return (head_rows){s.data, s.batch_stride, s.head_stride, s.row_stride};
}

// A copy if the kernel cannot read the rows, or might write over them first.
static head_rows read_rows(op_frame *op, const gk_tensor *t, const gk_tensor *keys,
                           const gk_tensor *values, bool appends) {
  if (!t || (has_adjacent_features(t) &&
             !(appends && (tensors_overlap(t, keys) || tensors_overlap(t, values))))) {
    return rows_of(t);
  }
  gk_tensor *copy = op_temporary(op, t->dtype, t->shape);
  op_copy(op, copy, t);
  return rows_of(copy);
}

// By way of f64 an i64 saturates, where its low bits alone might be in range.
static const int32_t *read_indices(op_frame *op, const gk_tensor *t) {
  return data_or_null(op_as(op, t->dtype == GK_I64 ? op_as(op, t, GK_F64) : t, GK_I32));
}

static head_steps read_steps(op_frame *op, gk_dtype dtype, const paged_options *o,
                             const gk_rotary_options *rotary) {
  head_steps steps = {data_or_null(op_as(op, o->q_norm, dtype)),
                      data_or_null(op_as(op, o->k_norm, dtype)),
                      (float)(o->has_eps ? o->eps : DEFAULT_EPS)};
  if (!o->rotary) return steps;
  steps.pairs = (int32_t)(rotary->features / 2);
  steps.interleaved = rotary->interleaved;
  steps.frequencies = data_or_null(op_as(op, rotary->frequencies, GK_F64));
  steps.log2_ratio = rotary_log2_ratio(rotary);
  steps.scale = (float)rotary->scale;
  return steps;
}

static layout_view read_layout(op_frame *op, const gk_layout *layout) {
  selection_tables t = {0};
  if (layout->selection) {
    op_selection_tables(op, layout, (int32_t)max64(layout->host.block, LEAST_TILE), false, &t);
  } else {
    op_layout(op, layout, &t.layout);
  }
  return t.layout;
}

// An empty list of blocks is read as one -1.
static void read_blocks(op_frame *op, paged_attention_args *args, const paged_options *o) {
  const gk_tensor *blocks = o->blocks;
  if (blocks->shape.size[DIM] == 0) {
    gk_tensor *none = op_temporary(op, GK_I32, with_dim(blocks->shape, 1));
    if (!op_fill(op, none, gk_integer(-1))) return;
    blocks = none;
  }
  args->blocks = read_indices(op, blocks);
  args->block_count = (int32_t)blocks->shape.size[DIM];
  args->block_shift = __builtin_ctzll((uint64_t)o->block);
}

static fault_sink faults_of(const op_frame *op, const char *argument) {
  return (fault_sink){op->device->queue->fault, op->name, argument};
}

gk_status gk_paged_attention_sized(gk_context *cx, const gk_tensor *q, gk_tensor *keys,
                                   gk_tensor *values, const gk_tensor *pages,
                                   const gk_tensor *lengths, const paged_options *options,
                                   gk_tensor **y, size_t options_size) {
  op_frame op = op_begin(cx, "paged_attention");
  paged_options o = OP_OPTIONS(&op, paged_options, options, options_size);
  if (!check_cache(&op, q, keys, values, &o) || !check_table(&op, q, keys, pages, lengths)) {
    return op_end(&op);
  }
  attention_args a = attention_sizes(q, values);
  gk_rotary_options rotary = {o.rotary_base, o.rotary_features, o.rotary_interleaved,
                              .frequencies = o.rotary_frequencies, .scale = o.rotary_scale};
  if (!check_new_rows(&op, "k", o.k, q, keys) || !check_new_rows(&op, "v", o.v, q, values) ||
      !check_steps(&op, q, &o, &rotary) ||
      !set_scores(&op, &a, &(gk_attention_options){o.has_scale, o.scale, .softcap = o.softcap}) ||
      !check_sinks(&op, &a, o.sinks) ||
      !OP_REQUIRE(&op, o.window >= 0, "window must be at least 1, got %" PRId64, o.window) ||
      !check_layout(&op, &a, &o) || !check_blocks(&op, &a, &o)) {
    return op_end(&op);
  }
  gk_tensor *out = op_result(&op, "y", y, q->dtype, with_dim(q->shape, a.value_dim));
  if (!out || gk_tensor_numel(out) == 0) return op_end(&op);
  op_order_like(&op, out, &(gk_tensor){.shape = SHAPE(1, 1, 1, 1), .stride = {4, 2, 3, 1}});

  paged_attention_args args = {
      a.dtype,
      a.batch,
      a.heads,
      a.kv_heads,
      a.rows,
      a.dim,
      a.value_dim,
      .q = read_rows(&op, q, keys, values, o.k),
      .y = rows_of(out),
      .k = read_rows(&op, o.k, keys, values, true),
      .v = read_rows(&op, o.v, keys, values, true),
      .keys = rows_of(keys),
      .values = rows_of(values),
      .steps = read_steps(&op, q->dtype, &o, &rotary),
      .lengths = read_indices(&op, lengths),
      .pages = read_indices(&op, pages),
      .table_width = (int32_t)pages->shape.size[1],
      .page_count = (int32_t)keys->shape.size[BATCH],
      .page_size = divisor_of(a.cols),
      .window = o.window ? (int32_t)min64(o.window, INT32_MAX) : INT32_MAX,
      .scores = a.score,
      .sinks = data_or_null(op_contiguous(&op, o.sinks)),
      .sinks_dtype = o.sinks ? o.sinks->dtype : GK_F32,
      .length_faults = faults_of(&op, "lengths"),
      .page_faults = faults_of(&op, "pages"),
      .block_faults = faults_of(&op, "blocks"),
  };
  if (o.layout) args.layout = read_layout(&op, o.layout);
  if (o.blocks) read_blocks(&op, &args, &o);
  OP_RUN_ARGS(&op, paged_attention, &args);
  return op_end(&op);
}
