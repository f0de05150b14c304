// The tables by which the attention kernels walk a layout. The kernels' args.h defines them.
#include "ops/attention/tables.h"

#include "ops/attention/schedule.h"

// ---- Orders and turns ----

static void rank_columns(op_frame *op, int32_t *order, const layout_view *v) {
  ranked_line *room = op_host_memory(op, (size_t)v->block_cols, sizeof *room);
  if (op_ok(op)) rank_lines(order, v->col_start, v->batch, v->block_cols, room);
}

// The rows, then the columns. The note says where those start.
static void make_orders(op_frame *op, const gk_layout *layout, const layout_key *key,
                        host_table *out) {
  const layout_view *v = &layout->host;
  int64_t rows = (int64_t)v->batch * v->block_rows, cols = (int64_t)v->batch * v->block_cols;
  int32_t *order = op_host_memory(op, (size_t)(rows + cols), sizeof *order);
  ranked_line *room = op_host_memory(op, (size_t)v->block_rows, sizeof *room);
  if (!op_ok(op)) return;
  rank_lines(order, v->row_start, v->batch, v->block_rows, room);
  rank_columns(op, order + rows, v);
  *out = (host_table){order, (size_t)(rows + cols) * sizeof *order, {rows}};
}

// The note says whether they are worth taking.
static void make_turns(op_frame *op, const gk_layout *layout, const layout_key *key,
                       host_table *out) {
  const layout_view *v = &layout->host;
  int32_t *turns = op_host_memory(op, (size_t)v->count, sizeof *turns);
  int32_t *order = op_host_memory(op, (size_t)v->batch * (size_t)v->block_cols, sizeof *order);
  row_visits *room = op_host_memory(op, (size_t)v->block_rows, sizeof *room);
  rank_columns(op, order, v);
  if (!op_ok(op)) return;
  turns[0] = 0;
  bool pays = deal_turns(turns, v, order, room);
  *out = (host_table){turns, (pays ? (size_t)v->count : 1) * sizeof *turns, {pays}};
}

void add_walk_tables(op_frame *op, attention_args *a, const gk_layout *tiled) {
  device_table table;
  if (!op_layout_table(op, tiled, make_orders, (layout_key){0}, &table)) return;
  a->row_order = table.data;
  a->col_order = a->row_order + table.note[0];
  if (a->plan.takes_turns && op_layout_table(op, tiled, make_turns, (layout_key){0}, &table)) {
    a->turns = table.note[0] ? table.data : NULL;
  }
}

// ---- The quarters of tiles ----

static void make_quarters(op_frame *op, const gk_layout *layout, const layout_key *key,
                          host_table *out) {
  const layout_view *v = &layout->host, *halved = &key->other[0]->host;
  tile_quarters *quarters = op_host_memory(op, (size_t)v->count, sizeof *quarters);
  if (!quarters) return;
  for (int32_t number = 0; number < v->count; number++) {
    block_place tile = layout_place(v, number);
    for (int i = 0; i < 4; i++) {
      int32_t row = 2 * tile.row + i / 2, col = 2 * tile.col + i % 2;
      bool is_inside = row < halved->block_rows && col < halved->block_cols;
      quarters[number].at[i / 2][i % 2] =
          is_inside ? layout_find(halved, tile.batch, row, col) : NO_BLOCK;
    }
  }
  *out = (host_table){quarters, (size_t)v->count * sizeof *quarters, {0}};
}

void add_quarters(op_frame *op, attention_args *a, const gk_layout *tiled,
                  const gk_layout *halved) {
  device_table table;
  if (op_layout_table(op, tiled, make_quarters, (layout_key){.other = {halved}}, &table)) {
    a->quarters = table.data;
  }
}
