// The full layouts that ops make for themselves. A context keeps the latest few, so that a repeated
// call does no host work, and their caches serve it as a caller's layout would.
#include "layout/builder.h"

// This many stay whatever their size, and older ones within the budget.
#define LATEST 4
#define BUDGET_BYTES ((size_t)16 << 20)

// Decoding needs a new one for each token, so a row of blocks works out at most two masks.
static gk_layout *make_full(op_frame *op, gk_layout_shape shape) {
  layout_builder b = builder_begin(op, shape);
  const layout_view *v = &b.view;
  int32_t whole = v->cols >> v->shift;
  op_layout_room(op, shape, (int64_t)v->block_rows * v->block_cols);
  for (int32_t row = 0; row < v->block_rows && op_ok(op); row++) {
    int height = (int)min64(v->block, v->rows - row * v->block);
    if (whole > 0 && builder_add(op, &b, 0, row, 0, NULL)) {
      builder_repeat(op, &b, whole - 1, height * v->block);
    }
    if (whole < v->block_cols) builder_add(op, &b, 0, row, whole, NULL);
  }
  return builder_end(op, &b);
}

// Releasing a layout takes the lock, so these functions do that once they have let go of it.
static void release_all(gk_layout *const *layouts) {
  for (int i = 0; i < FULL_LAYOUTS; i++) gk_layout_release(layouts[i]);
}

static void drop_full_layouts(gk_context *cx) {
  gk_layout *dropped[FULL_LAYOUTS];
  pthread_mutex_lock(&cx->caching_lock);
  memcpy(dropped, cx->full_layouts, sizeof dropped);
  memset(cx->full_layouts, 0, sizeof dropped);
  pthread_mutex_unlock(&cx->caching_lock);
  release_all(dropped);
}

// Overwrites the layout at `place`.
static void put_first(gk_layout **list, int place, gk_layout *layout) {
  for (; place > 0; place--) list[place] = list[place - 1];
  list[0] = layout;
}

static gk_layout *find_full(gk_context *cx, gk_layout_shape shape) {
  gk_layout **list = cx->full_layouts, *found = NULL;
  pthread_mutex_lock(&cx->caching_lock);
  for (int i = 0; i < FULL_LAYOUTS && list[i] && !found; i++) {
    gk_layout_shape own = gk_layout_get_shape(list[i]);
    if (memcmp(&own, &shape, sizeof shape) != 0) continue;
    found = gk_layout_retain(list[i]);
    put_first(list, i, found);
  }
  pthread_mutex_unlock(&cx->caching_lock);
  return found;
}

// A context that only its tensors keep alive gets no entry, since nothing would release it.
static void keep_full(gk_context *cx, const gk_layout *layout) {
  gk_layout **list = cx->full_layouts, *dropped[FULL_LAYOUTS] = {0};
  cx->drop_full_layouts = drop_full_layouts;
  pthread_mutex_lock(&cx->caching_lock);
  if (atomic_load(&cx->owners) > 0) {
    dropped[0] = list[FULL_LAYOUTS - 1];
    put_first(list, FULL_LAYOUTS - 1, gk_layout_retain(layout));
  }
  size_t bytes = 0;
  for (int i = 0; i < FULL_LAYOUTS && list[i]; i++) {
    bytes += tensor_bytes(list[i]->tables);
    if (i < LATEST || bytes <= BUDGET_BYTES) continue;
    dropped[i] = list[i];
    list[i] = NULL;
  }
  pthread_mutex_unlock(&cx->caching_lock);
  release_all(dropped);
}

gk_layout *op_layout_full(op_frame *op, int32_t rows, int32_t cols, int32_t block_size) {
  if (!op_ok(op)) return NULL;
  gk_layout_shape shape = {1, rows, cols, block_size};
  gk_layout *layout = find_full(op->cx, shape);
  if (layout) return layout;
  layout = make_full(op, shape);
  if (layout) keep_full(op->cx, layout);
  return layout;
}
