// The tables of a layout that lies on a device: bounds on their counts, and their memory.
#include "layout/selection.h"

// A bound on some of a layout's counts, for a batch of `batch`.
static void limit_by(layout_view *v, int64_t *count, const layout_view *within) {
  *count = min64(*count, (int64_t)within->count * (v->batch / within->batch));
  v->longest_row = (int32_t)min64(v->longest_row, within->longest_row);
  v->longest_col = (int32_t)min64(v->longest_col, within->longest_col);
}

// Spans never fall, so their two ends together cross few tiles in each row and column.
static int64_t most_masks(const gk_layout *layout, const layout_view *v, const gk_layout *within) {
  const layout_selection *own = layout->selection;
  if (own->grid && layout->host.block < v->block) return INT64_MAX;
  const int64_t lines = (int64_t)v->batch * (v->block_rows + (int64_t)v->block_cols);
  const bool is_ragged = (v->rows | v->cols) % v->block != 0;
  return (own->spans ? 4 * lines : 0) +
         (within ? within->partial_blocks * (v->batch / within->host.batch) : is_ragged * lines);
}

layout_view op_selection_bounds(op_frame *op, const gk_layout *layout, int32_t tile) {
  const layout_view *blocks = &layout->host;
  const layout_selection *own = layout->selection;
  layout_view v = layout_sizes((gk_layout_shape){blocks->batch, blocks->rows, blocks->cols, tile});
  const int64_t tiles_a_side = max64(blocks->block / tile, 1);
  const int64_t blocks_a_side = max64(tile / blocks->block, 1);
  int64_t count = (int64_t)v.batch * v.block_rows * v.block_cols;
  v.longest_row = v.block_cols;
  v.longest_col = v.block_rows;
  if (own->is_causal) {
    const int64_t side = min64(v.block_rows, v.block_cols);
    count = v.batch * (side * (side + 1) / 2 + (v.block_rows - side) * side);
  }
  if (own->grid) {
    count = min64(count, blocks->count * tiles_a_side * tiles_a_side);
    v.longest_row =
        (int32_t)min64(v.block_cols, blocks->longest_row * tiles_a_side * blocks_a_side);
  }
  SCOPED_LAYOUT within = own->within ? op_layout_reblock(op, own->within, tile) : NULL;
  if (within) limit_by(&v, &count, &within->host);
  OP_REQUIRE(op,
             count <= INT32_MAX &&
                 layout_lines((gk_layout_shape){v.batch, v.rows, v.cols, tile}) < INT32_MAX,
             "a layout of %s may have %" PRId64 " tiles of %d, but the most is %d",
             LAYOUT_TEXT(layout), count, tile, INT32_MAX);
  v.count = (int32_t)min64(count, INT32_MAX);
  v.masks = (int32_t)min64(v.count, most_masks(layout, &v, within));
  return v;
}

// Hands out the arrays of one tensor. With no tensor it only counts their bytes.
typedef struct {
  char *data;
  int64_t bytes;
} arena;

static void *take_words(arena *from, int64_t count) {
  void *array = from->data ? from->data + from->bytes : NULL;
  from->bytes += round_up(4 * count, 16);
  return array;
}

static selection_tables_args lay_out(const layout_view *v, bool with_diagonals, arena *kept,
                                     arena *scratch) {
  const int32_t rows = v->batch * v->block_rows, cols = v->batch * v->block_cols;
  const int32_t across = bit_words(v->block_cols), down = bit_words(v->block_rows);
  const int32_t diagonals = with_diagonals ? rows + cols - v->batch : 0;
  const int64_t mask_words = (int64_t)v->masks * layout_mask_bytes(v->block) / 4;
  selection_tables_args a = {.lists = {[BY_ROW] = {rows, across, .capacity = v->count},
                                       [PARTIAL] = {rows, across, .capacity = v->masks},
                                       [BY_COLUMN] = {cols, down, .capacity = v->count},
                                       [BY_DIAGONAL] = {diagonals, down, .capacity = v->count}}};
  for (bit_lists *x = a.lists; x < a.lists + BIT_LISTS; x++) {
    x->bits = take_words(scratch, (int64_t)x->lines * x->words);
    x->before = take_words(scratch, (int64_t)x->lines * x->words);
    x->start = take_words(kept, x->lines + (int64_t)1);
  }
  int32_t **by_tile[] = {&a.line, &a.col, &a.mask, &a.col_row, &a.col_block, &a.col_mask};
  for (size_t i = 0; i < sizeof by_tile / sizeof *by_tile; i++) {
    *by_tile[i] = take_words(kept, v->count);
  }
  a.bits = take_words(kept, mask_words);
  a.transposed_bits = take_words(kept, mask_words);
  a.row_order = take_words(kept, rows);
  a.col_order = take_words(kept, cols);
  a.diagonal_tiles = take_words(kept, with_diagonals ? v->count : 0);
  a.masked = take_words(scratch, v->masks);
  return a;
}

static gk_tensor *build(op_frame *op, const gk_layout *layout, const layout_view *v,
                        bool with_diagonals) {
  arena kept = {0}, scratch = {0};
  lay_out(v, with_diagonals, &kept, &scratch);
  gk_tensor *tables = op_temporary(op, GK_U8, SHAPE(kept.bytes));
  kept = (arena){data_or_null(tables)};
  scratch = (arena){data_or_null(op_temporary(op, GK_U8, SHAPE(scratch.bytes)))};
  selection_tables_args a = lay_out(v, with_diagonals, &kept, &scratch);
  a.source = op_selection(op, layout, (gk_layout_shape){v->batch, v->rows, v->cols, v->block});
  return OP_RUN_ARGS(op, selection_tables, &a) ? tables : NULL;
}

static selection_tables views_of(layout_view v, const built_tables *built) {
  const selection_tables_args a =
      lay_out(&v, built->has_diagonals, &(arena){built->tensor->data}, &(arena){0});
  layout_view t = layout_sizes((gk_layout_shape){v.batch, v.cols, v.rows, v.block});
  t.count = v.count;
  t.masks = v.masks;
  t.longest_row = v.longest_col;
  t.longest_col = v.longest_row;
  v.row_start = a.lists[BY_ROW].start;
  v.line = a.line;
  v.col = a.col;
  v.mask = a.mask;
  t.row_start = v.col_start = a.lists[BY_COLUMN].start;
  t.col = v.col_row = a.col_row;
  v.col_block = a.col_block;
  t.mask = a.col_mask;
  v.bits = (const uint8_t *)a.bits;
  t.bits = (const uint8_t *)a.transposed_bits;
  return (selection_tables){
      v, t, a.row_order, a.col_order, a.lists[BY_DIAGONAL].start, a.diagonal_tiles};
}

// A graph builds its own tables, since the layout may change between its replays.
bool op_selection_tables(op_frame *op, const gk_layout *layout, int32_t tile, bool with_diagonals,
                         selection_tables *out) {
  *out = (selection_tables){0};
  const layout_view v = op_selection_bounds(op, layout, tile);
  built_tables *built = &layout->selection->built[v.shift - 5];
  const uint64_t version = selection_version(layout->selection);
  const uint64_t recording = recording_number(op->device);
  if (!built->tensor || built->recording != recording ||
      (!recording && !selection_is_at(layout->selection, built->version)) ||
      (with_diagonals && !built->has_diagonals)) {
    const gk_tensor *tables = build(op, layout, &v, with_diagonals);
    if (!tables) return false;
    gk_tensor_release(built->tensor);
    *built = (built_tables){gk_tensor_retain(tables), version, recording, with_diagonals};
  }
  if (!op_adopt(op, gk_tensor_retain(built->tensor))) return false;
  *out = views_of(v, built);
  return true;
}
