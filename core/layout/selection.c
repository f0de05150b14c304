// Layouts on a device: making one, reading it there, and fetching it.
#include "layout/selection.h"

#include <stdlib.h>

#include "ops/selection/elements.h"

uint64_t selection_version(const layout_selection *s) {
  return (s->grid ? s->grid->storage->version : 0) + (s->spans ? s->spans->storage->version : 0);
}

// A graph's first run counts as no write, so until its second nothing is known.
bool selection_is_at(const layout_selection *s, uint64_t version) {
  return version == selection_version(s) && (version > 0 || !s->is_recorded);
}

void selection_free(layout_selection *s) {
  if (!s) return;
  gk_tensor_release(s->grid);
  gk_tensor_release(s->spans);
  gk_layout_release(s->within);
  gk_layout_release(s->fetched);
  for (int i = 0; i < TILE_SIZES; i++) gk_tensor_release(s->built[i].tensor);
  free(s);
}

// A copy, since the outer layout may change at a replay that does not make this one.
static const gk_tensor *own_or_inherited(op_frame *op, const gk_tensor *own,
                                         const gk_tensor *outer) {
  if (own || !outer) return own;
  gk_tensor *copy = op_temporary(op, outer->dtype, outer->shape);
  op_copy(op, copy, outer);
  return copy;
}

gk_layout *op_layout_on_device(op_frame *op, layout_view sizes, const gk_tensor *grid,
                               const gk_tensor *spans, bool is_causal, const gk_layout *outer) {
  const layout_selection parts = outer && outer->selection
                                     ? *outer->selection
                                     : (layout_selection){.within = (gk_layout *)outer};
  grid = own_or_inherited(op, grid, parts.grid);
  spans = own_or_inherited(op, spans, parts.spans);
  if (!op_ok(op)) return NULL;
  gk_layout *layout = malloc(sizeof *layout);
  layout_selection *s = malloc(sizeof *s);
  if (!layout || !s) {
    free(layout);
    free(s);
    op_fail(op, GK_ERROR_MEMORY, "out of host memory");
    return NULL;
  }
  *s = (layout_selection){gk_tensor_retain(grid), gk_tensor_retain(spans),
                          gk_layout_retain(parts.within), is_causal || parts.is_causal,
                          recording_number(op->device) != 0};
  *layout = (gk_layout){.references = 1,
                        .watchers = 1,
                        .host = sizes,
                        .tables = gk_tensor_retain(grid ? grid : spans),
                        .selection = s};
  return layout;
}

gk_status gk_layout_within(gk_context *cx, const gk_layout *layout, const gk_layout *within,
                           gk_layout **out) {
  const layout_selection *own = layout->selection;
  if (!own) return gk_layout_combine(cx, GK_LAYOUT_AND, layout, within, out);
  op_frame op = op_begin(cx, "layout");
  SCOPED_LAYOUT both = NULL;
  op_check(&op,
           gk_layout_combine(cx, GK_LAYOUT_AND, own->within ? own->within : within, within, &both));
  if (!op_ok(&op)) return op_end(&op);
  if (both->host.count == 0) return op_end_layout(&op, gk_layout_retain(both), out);
  op_optional(&op, "layout", own->grid, TYPE(GK_I32));
  op_optional(&op, "layout", own->spans, TYPE(GK_I32));
  gk_layout *made = op_layout_on_device(&op, layout->host, NULL, NULL, false, layout);
  if (made) {
    gk_layout_release(made->selection->within);
    made->selection->within = gk_layout_retain(both);
  }
  return op_end_layout(&op, made, out);
}

// ---- Reading ----

// All but `within`.
static selection selection_of(const gk_layout *layout, gk_layout_shape shape) {
  selection s = {.tiles = layout_sizes(shape)};
  const layout_selection *own = layout ? layout->selection : NULL;
  if (own && own->grid) {
    s.grid = own->grid->data;
    s.grid_batch = (int32_t)own->grid->shape.size[0];
    s.grid_shift = layout->host.shift;
  }
  if (own && own->spans) {
    s.spans = own->spans->data;
    s.span_batch = (int32_t)own->spans->shape.size[0];
  }
  return s;
}

selection op_selection(op_frame *op, const gk_layout *layout, gk_layout_shape shape) {
  if (!op_ok(op)) return (selection){0};
  selection s = selection_of(layout, shape);
  const layout_selection *own = layout ? layout->selection : NULL;
  const gk_layout *within = own ? own->within : layout;
  if (own) {
    op_optional(op, "layout", own->grid, TYPE(GK_I32));
    op_optional(op, "layout", own->spans, TYPE(GK_I32));
  }
  if (within) {
    SCOPED_LAYOUT tiled = op_layout_reblock(op, within, shape.block);
    op_layout(op, tiled, &s.within);
  }
  return s;
}

// ---- To the host ----

void builder_add_selected(op_frame *op, layout_builder *b, const selection *s, block_place block) {
  const layout_view *within = &s->within;
  const int32_t number = within->batch ? layout_find(within, block.batch, block.row, block.col) : 0;
  if (number == NO_BLOCK) return;
  const int32_t mask = within->batch ? within->mask[number] : FULL_BLOCK;
  if (s->span_batch == 0 && builder_add_known(op, b, block, (block_name){mask})) return;
  const bool is_full = tile_coverage(s, block, mask) == COVERS_ALL;
  bit_row bits[MAX_BLOCK];
  for (int i = 0; !is_full && i < s->tiles.block; i++) {
    bits[i] = 0;
    for (int j = 0; j < s->tiles.block; j += 32) {
      bits[i] |= (bit_row)tile_elements(s, block, mask, i, j) << j;
    }
  }
  builder_add(op, b, block.batch, block.row, block.col, is_full ? NULL : bits);
}

gk_layout *op_layout_of_selection(op_frame *op, const selection *s) {
  const layout_view *v = &s->tiles;
  layout_builder b = builder_begin(op, (gk_layout_shape){v->batch, v->rows, v->cols, v->block});
  for (int32_t line = 0; line < v->batch * v->block_rows && op_ok(op); line++) {
    block_place block = {line / v->block_rows, line % v->block_rows};
    const col_span reach = tiles_in_reach(s, block);
    const int32_t end = bit_words(min64(reach.end, v->block_cols));
    for (int32_t word = (int32_t)max64(reach.first, 0) / 32; word < end; word++) {
      for (uint32_t bits = classify_tiles(s, line, word).present; bits; bits &= bits - 1) {
        block.col = 32 * word + lowest_bit(bits);
        builder_add_selected(op, &b, s, block);
      }
    }
  }
  return builder_end(op, &b);
}

const gk_layout *op_fetch_layout(op_frame *op, const gk_layout *layout) {
  layout_selection *own = layout->selection;
  const bool may_go_stale = own->is_recorded && recording_number(tensor_device(layout->tables));
  if (own->fetched && selection_is_at(own, own->fetched_version) && !may_go_stale) {
    return own->fetched;
  }
  op_check(op, refuse_capture(op->cx, "fetching a layout that a GPU has chosen"));
  selection s = selection_of(layout, gk_layout_get_shape(layout));
  if (own->grid) s.grid = op_host_values(op, "layout", own->grid, TYPE(GK_I32));
  if (own->spans) s.spans = op_host_values(op, "layout", own->spans, TYPE(GK_I32));
  if (own->within) s.within = own->within->host;
  SCOPED_LAYOUT fetched = op_layout_of_selection(op, &s);
  if (!fetched) return NULL;
  if (!own->fetched || !gk_layout_equal(own->fetched, fetched)) {  // an op may hold the old one
    gk_layout_release(own->fetched);
    own->fetched = gk_layout_retain(fetched);
  }
  own->fetched_version = selection_version(own);
  return own->fetched;
}

gk_status gk_layout_fetch(gk_context *cx, const gk_layout *layout, gk_layout **out) {
  op_frame op = op_begin(cx, "layout");
  if (!op_layout_input(&op, "layout", &layout)) return op_end(&op);
  return op_end_layout(&op, gk_layout_retain(layout), out);
}

bool op_device_layout_input(op_frame *op, const char *name, const gk_layout **layout) {
  return lies_on(*layout, op->device) ? op_ok(op) : op_layout_input(op, name, layout);
}
