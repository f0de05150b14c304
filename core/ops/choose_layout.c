// Layouts that are chosen by the values of a tensor: block indices, scores, or documents' lengths.
// On a GPU the result stays there. On the CPU it is built at once.
#include "layout/selection.h"
#include "ops/indexing/topk.h"
#include "ops/selection/steps.h"

// ---- What all three check ----

// A source has an optional batch axis, and `axes` others. Returns its batch, or -1.
static int64_t source_batch(op_frame *op, const char *name, const gk_tensor *t, unsigned types,
                            int axes, gk_layout_shape shape) {
  if (!op_input(op, name, t, types) || !op_layout_shape(op, shape) ||
      !OP_REQUIRE(op, t->shape.rank == axes || t->shape.rank == axes + 1,
                  "%s must have %d or %d axes, got shape %s", name, axes, axes + 1,
                  SHAPE_TEXT(t->shape))) {
    return -1;
  }
  int64_t batch = t->shape.rank == axes ? 1 : t->shape.size[0];
  return OP_REQUIRE(op, batch == 1 || batch == shape.batch,
                    "%s has a batch of %" PRId64 ", but the layout has one of %" PRId64, name,
                    batch, shape.batch)
             ? batch
             : -1;
}

static bool check_within(op_frame *op, const gk_layout **within, gk_layout_shape shape) {
  if (!*within) return op_ok(op);
  if (!op_device_layout_input(op, "within", within)) return false;
  const layout_view *v = &(*within)->host;
  return OP_REQUIRE(op,
                    v->rows == shape.rows && v->cols == shape.cols && v->block == shape.block &&
                        (v->batch == 1 || v->batch == shape.batch),
                    "within is %s, but the layout is %s in blocks of %" PRId64,
                    LAYOUT_TEXT(*within), SHAPE_TEXT(SHAPE(shape.batch, shape.rows, shape.cols)),
                    shape.block);
}

// `axis` counts from the end.
static bool check_blocks(op_frame *op, const char *name, const gk_tensor *t, int axis,
                         gk_layout_shape shape) {
  int64_t size = axis == -2 ? shape.rows : shape.cols, blocks = t->shape.size[t->shape.rank + axis];
  return OP_REQUIRE(op, ceil_div(size, shape.block) == blocks,
                    "%s = %" PRId64 " does not fit %" PRId64 " %s for blocks of %" PRId64,
                    axis == -2 ? "rows" : "cols", size, blocks, name, shape.block);
}

static bool is_void(const selection *outer, const gk_layout *within) {
  const layout_view *v = &outer->tiles;
  return v->batch == 0 || v->rows == 0 || v->cols == 0 || (within && within->host.count == 0);
}

static gk_layout *empty_layout(op_frame *op, const layout_view *v) {
  layout_builder b = builder_begin(op, (gk_layout_shape){v->batch, v->rows, v->cols, v->block});
  return builder_end(op, &b);
}

// ---- From indices ----

// Sorts each list of indices by itself, so time follows the indices and not the grid.
static gk_layout *build_on_host(op_frame *op, const mark_blocks_args *a) {
  const layout_view *v = &a->outer.tiles;
  layout_builder b = builder_begin(op, (gk_layout_shape){v->batch, v->rows, v->cols, v->block});
  int64_t *places = op_host_memory(op, (size_t)a->count, sizeof *places);
  const fault_sink faults = {op->device->queue->fault, op->name, "indices"};
  const int64_t total = v->batch * indices_per_entry(a);
  for (int64_t first = 0; first < total && op_ok(op); first += a->count) {
    block_place block = {0};
    size_t count = 0;
    for (int64_t i = first; i < first + a->count; i++) {
      if (!indexed_block(a, faults, i, &block)) continue;
      places[count++] = (int64_t)block.row * v->block_cols + block.col;
    }
    count = sort_places(places, count);
    for (size_t i = 0; i < count; i++) {
      block.row = (int32_t)(places[i] / v->block_cols);
      block.col = (int32_t)(places[i] % v->block_cols);
      builder_add_selected(op, &b, &a->outer, block);
    }
  }
  if (op_ok(op)) op_check(op, device_take_fault(op->device));
  return builder_end(op, &b);
}

static gk_layout *mark_on_device(op_frame *op, mark_blocks_args *a, const gk_layout *within) {
  layout_view v = a->outer.tiles;
  const int64_t places = (int64_t)v.block_rows * v.block_cols;
  const int64_t count = v.batch * min64(indices_per_entry(a), places);
  if (!OP_REQUIRE(op, count <= INT32_MAX,
                  "a layout has at most %d blocks, but %" PRId64 " are chosen", INT32_MAX, count)) {
    return NULL;
  }
  gk_tensor *grid = op_temporary(op, GK_I32, SHAPE(v.batch, v.block_rows, bit_words(v.block_cols)));
  op_fill(op, grid, gk_integer(0));
  a->grid = data_or_null(grid);
  OP_RUN_ARGS(op, mark_blocks, a);
  if (count == 0 || is_void(&a->outer, within)) return empty_layout(op, &v);
  v.count = (int32_t)count;
  v.longest_row = (int32_t)min64(a->count, v.block_cols);
  return op_layout_on_device(op, v, grid, NULL, false, within);
}

static gk_layout *layout_of_indices(op_frame *op, const selection *outer, const gk_layout *within,
                                    const gk_tensor *indices, int64_t batch, bool per_entry) {
  indices = op_contiguous(op, indices);
  if (!op_ok(op)) return NULL;
  mark_blocks_args a = {*outer,
                        indices->data,
                        indices->dtype,
                        (int32_t)batch,
                        indices->shape.size[indices->shape.rank - 1],
                        per_entry};
  return op->device->backend->is_host ? build_on_host(op, &a) : mark_on_device(op, &a, within);
}

gk_status gk_layout_select(gk_context *cx, const gk_tensor *indices, gk_layout_shape shape,
                           const gk_layout *within, gk_layout **out) {
  op_frame op = op_begin(cx, "layout.select");
  int64_t batch = source_batch(&op, "indices", indices, INDEX_TYPES, 2, shape);
  if (batch < 0 || !check_blocks(&op, "lists of indices", indices, -2, shape) ||
      !check_within(&op, &within, shape)) {
    return op_end(&op);
  }
  const selection outer = op_selection(&op, within, shape);
  return op_end_layout(&op, layout_of_indices(&op, &outer, within, indices, batch, false), out);
}

// ---- From scores ----

static const gk_tensor *rank_within(op_frame *op, const selection *outer, const gk_tensor *scores,
                                    int64_t batch) {
  const layout_view *v = &outer->tiles;
  gk_tensor *keys =
      op_temporary(op, key_dtype(scores->dtype), SHAPE(v->batch, v->block_rows, v->block_cols));
  OP_RUN(op, rank_blocks, *outer, scores->data, scores->dtype, (int32_t)batch, keys->data);
  return keys;
}

gk_status gk_layout_topk(gk_context *cx, const gk_tensor *scores, int64_t k, gk_layout_per per,
                         gk_layout_shape shape, const gk_layout *within, gk_layout **out) {
  op_frame op = op_begin(cx, "layout.topk");
  int64_t batch = source_batch(&op, "scores", scores, ALL_TYPES, 2, shape);
  if (batch < 0 || !check_blocks(&op, "scores", scores, -2, shape) ||
      !check_blocks(&op, "scores", scores, -1, shape) || !check_within(&op, &within, shape) ||
      !OP_REQUIRE(&op, k >= 0, "k must not be negative, got %" PRId64, k) ||
      !OP_REQUIRE(&op, per == GK_LAYOUT_PER_ENTRY || per == GK_LAYOUT_PER_ROW,
                  "per must be GK_LAYOUT_PER_ENTRY or GK_LAYOUT_PER_ROW, got %d", (int)per)) {
    return op_end(&op);
  }
  const selection outer = op_selection(&op, within, shape);
  const layout_view *v = &outer.tiles;
  if (is_void(&outer, within)) return op_end_layout(&op, empty_layout(&op, v), out);
  scores = op_contiguous(&op, scores);
  if (within && scores) {
    scores = rank_within(&op, &outer, scores, batch);
    batch = shape.batch;
  }
  const bool per_entry = per == GK_LAYOUT_PER_ENTRY;
  const int64_t lists = per_entry ? batch : batch * v->block_rows;
  const int64_t rivals = (int64_t)v->block_cols * (per_entry ? v->block_rows : 1);
  if (!scores) return op_end(&op);
  gk_tensor *values = op_temporary(&op, scores->dtype, SHAPE(lists, min64(k, rivals)));
  gk_tensor *indices = op_temporary(&op, GK_I64, SHAPE(lists, min64(k, rivals)));
  op_topk(&op, op_view(&op, scores, 0, SHAPE(lists, rivals), NULL), 1, false, values, indices);
  return op_end_layout(&op, layout_of_indices(&op, &outer, within, indices, batch, per_entry), out);
}

// ---- From lengths ----

gk_status gk_layout_documents_from_tensor(gk_context *cx, const gk_tensor *lengths, bool causal,
                                          gk_layout_shape shape, const gk_layout *within,
                                          gk_layout **out) {
  op_frame op = op_begin(cx, "layout.documents");
  int64_t batch = source_batch(&op, "lengths", lengths, INDEX_TYPES, 1, shape);
  if (batch < 0 || !check_within(&op, &within, shape)) return op_end(&op);
  selection s = op_selection(&op, within, shape);
  lengths = op_contiguous(&op, lengths);
  if (!lengths) return op_end(&op);
  gk_tensor *ends = op_temporary(&op, GK_I32, lengths->shape);
  gk_tensor *spans = op_temporary(&op, GK_I32, SHAPE(shape.batch, shape.rows, 2));
  if (!OP_RUN(&op, document_spans, s, lengths->data, lengths->dtype, (int32_t)batch,
              lengths->shape.size[lengths->shape.rank - 1], causal, ends->data, spans->data)) {
    return op_end(&op);
  }
  if (is_void(&s, within)) return op_end_layout(&op, empty_layout(&op, &s.tiles), out);
  if (op.device->backend->is_host) {
    s.spans = spans->data;
    s.span_batch = s.tiles.batch;
    return op_end_layout(&op, op_layout_of_selection(&op, &s), out);
  }
  layout_view v = s.tiles;
  v.count = INT32_MAX;
  v.longest_row = v.block_cols;
  if (s.grid_batch > 0) {
    v.count =
        (int32_t)min64((int64_t)within->host.count * (v.batch / within->host.batch), INT32_MAX);
    v.longest_row = within->host.longest_row;
  }
  return op_end_layout(&op, op_layout_on_device(&op, v, NULL, spans, causal, within), out);
}
