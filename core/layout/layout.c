// A layout's lifetime, what it tells about itself, and its tables on a device.
#include "layout/layout.h"

#include <stdio.h>
#include <stdlib.h>

#include "gk/bindings.h"
#include "layout/selection.h"

gk_layout *gk_layout_retain(const gk_layout *layout) {
  gk_layout *shared = (gk_layout *)layout;
  if (shared) atomic_fetch_add_explicit(&shared->references, 1, memory_order_relaxed);
  return shared;
}

void gk_layout_release(gk_layout *layout) {
  if (!layout || atomic_fetch_sub(&layout->references, 1) > 1) return;
  layout_clear_cache(layout);
  layout_unwatch(layout->parent);
  selection_free(layout->selection);
  gk_tensor_release(layout->tables);
  layout_unwatch(layout);
}

gk_context *gk_layout_context(const gk_layout *layout) {
  return gk_tensor_context(layout->tables);
}

gk_layout *layout_watch(const gk_layout *layout) {
  gk_layout *shared = (gk_layout *)layout;
  if (shared) atomic_fetch_add_explicit(&shared->watchers, 1, memory_order_relaxed);
  return shared;
}

void layout_unwatch(gk_layout *layout) {
  if (layout && atomic_fetch_sub(&layout->watchers, 1) == 1) free(layout);
}

gk_layout *layout_revive(gk_layout *layout) {
  int references = layout ? atomic_load(&layout->references) : 0;
  while (references > 0) {
    if (atomic_compare_exchange_weak(&layout->references, &references, references + 1)) {
      return layout;
    }
  }
  return NULL;
}

gk_layout_shape gk_layout_get_shape(const gk_layout *layout) {
  const layout_view *v = &layout->host;
  return (gk_layout_shape){v->batch, v->rows, v->cols, v->block};
}

layout_view layout_sizes(gk_layout_shape s) {
  return (layout_view){.batch = (int32_t)s.batch,
                       .rows = (int32_t)s.rows,
                       .cols = (int32_t)s.cols,
                       .block = (int32_t)s.block,
                       .shift = __builtin_ctzll((uint64_t)s.block),
                       .block_rows = (int32_t)ceil_div(s.rows, s.block),
                       .block_cols = (int32_t)ceil_div(s.cols, s.block)};
}

// For the functions that return no status. NULL if fetching fails.
static const gk_layout *on_host(const gk_layout *layout) {
  if (!layout->selection) return layout;
  op_frame op = op_begin(gk_tensor_context(layout->tables), "layout");
  layout = op_fetch_layout(&op, layout);
  op_end(&op);
  return layout;
}

int64_t gk_layout_count(const gk_layout *layout) {
  layout = on_host(layout);
  return layout ? layout->host.count : -1;
}

int64_t gk_layout_elements(const gk_layout *layout) {
  layout = on_host(layout);
  return layout ? layout->elements : -1;
}

bool gk_layout_equal(const gk_layout *a, const gk_layout *b) {
  if (a == b) return true;
  a = on_host(a);
  b = on_host(b);
  if (!a || !b) return false;
  const layout_view *u = &a->host, *v = &b->host;
  return a->hash == b->hash && u->batch == v->batch && layouts_alike(a, b) &&
         u->count == v->count && u->masks == v->masks &&
         memcmp(a->tables->data, b->tables->data, tensor_bytes(a->tables)) == 0;
}

bool gk_layout_has(const gk_layout *layout, int64_t batch, int64_t row, int64_t col) {
  layout = on_host(layout);
  if (!layout) return false;
  const layout_view *v = &layout->host;
  return batch >= 0 && batch < v->batch && row >= 0 && row < v->rows && col >= 0 && col < v->cols &&
         layout_offset(v, (int32_t)batch, (int32_t)row, (int32_t)col) >= 0;
}

const char *layout_text(const gk_layout *layout, char *text) {
  const layout_view *v = &layout->host;
  snprintf(text, LAYOUT_TEXT_SIZE, "[%d, %d, %d] in blocks of %d", v->batch, v->rows, v->cols,
           v->block);
  return text;
}

bool op_layout_input(op_frame *op, const char *name, const gk_layout **layout) {
  if (!OP_REQUIRE(op, *layout, "%s is missing", name) ||
      !OP_REQUIRE(op, tensor_device((*layout)->tables)->cx == op->cx,
                  "%s belongs to another context", name)) {
    return false;
  }
  const gk_layout *fetched = (*layout)->selection ? op_fetch_layout(op, *layout) : *layout;
  if (fetched) *layout = fetched;
  return fetched;
}

int64_t op_batch(op_frame *op, const char *name_a, int64_t a, const char *name_b, int64_t b) {
  bool fits =
      OP_REQUIRE(op, a == b || a == 1 || b == 1,
                 "%s has a batch of %" PRId64 ", but %s has one of %" PRId64, name_a, a, name_b, b);
  return !fits ? -1 : a == 1 ? b : a;
}

int64_t op_common_batch(op_frame *op, const gk_layout **a, const gk_layout **b) {
  if (!op_layout_input(op, "a", a) || !op_layout_input(op, "b", b)) return -1;
  return op_batch(op, "the left operand", (*a)->host.batch, "the right operand", (*b)->host.batch);
}

gk_status op_end_layout(op_frame *op, gk_layout *layout, gk_layout **out) {
  bool has_place = OP_REQUIRE(op, out, "the layout has nowhere to go");
  gk_status status = op_end(op);
  if (has_place && status == GK_OK) {
    *out = layout;
  } else {
    gk_layout_release(layout);
  }
  return status;
}

static const void *next_array(const char *tables, size_t *offset, int64_t bytes) {
  const void *array = tables ? tables + *offset : NULL;
  *offset += (size_t)round_up(bytes, 16);
  return array;
}

size_t layout_locate(layout_view *v, const void *tables) {
  const int64_t entry = sizeof(int32_t), batch = v->batch;
  size_t offset = 0;
  v->row_start = next_array(tables, &offset, entry * (batch * v->block_rows + 1));
  v->line = next_array(tables, &offset, entry * v->count);
  v->col = next_array(tables, &offset, entry * v->count);
  v->mask = next_array(tables, &offset, entry * v->count);
  v->col_start = next_array(tables, &offset, entry * (batch * v->block_cols + 1));
  v->col_row = next_array(tables, &offset, entry * v->count);
  v->col_block = next_array(tables, &offset, entry * v->count);
  v->bits = next_array(tables, &offset, (int64_t)v->masks * layout_mask_bytes(v->block));
  return offset;
}

static void own_tables(op_frame *op, const gk_layout *layout, const layout_key *key,
                       host_table *out) {
  out->data = layout->tables->data;
  out->bytes = tensor_bytes(layout->tables);
}

bool op_layout(op_frame *op, const gk_layout *layout, layout_view *view) {
  *view = (layout_view){0};
  if (!op_layout_input(op, "layout", &layout)) return false;
  *view = layout->host;
  if (op->device->backend->is_host) return op_adopt(op, gk_tensor_retain(layout->tables));
  device_table table;
  op_layout_table(op, layout, own_tables, (layout_key){0}, &table);
  layout_locate(view, table.data);
  return op_ok(op);
}
