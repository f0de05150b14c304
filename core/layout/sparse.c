// A sparse tensor's lifetime, and the checks of one as an argument.
#include "layout/sparse.h"

#include <stdlib.h>

gk_sparse *gk_sparse_retain(const gk_sparse *s) {
  gk_sparse *shared = (gk_sparse *)s;
  if (shared) atomic_fetch_add_explicit(&shared->references, 1, memory_order_relaxed);
  return shared;
}

void gk_sparse_release(gk_sparse *s) {
  if (!s || atomic_fetch_sub(&s->references, 1) > 1) return;
  gk_layout_release(s->layout);
  gk_tensor_release(s->blocks);
  free(s);
}

const gk_layout *gk_sparse_layout(const gk_sparse *s) {
  return s->layout;
}

const gk_tensor *gk_sparse_blocks(const gk_sparse *s) {
  return s->blocks;
}

gk_shape blocks_shape(const gk_layout *layout) {
  return SHAPE(layout->host.count, layout->host.block, layout->host.block);
}

gk_sparse *op_sparse(op_frame *op, const gk_layout *layout, const gk_tensor *blocks) {
  if (!op_ok(op)) return NULL;
  gk_sparse *s = malloc(sizeof *s);
  if (!s) {
    op_fail(op, GK_ERROR_MEMORY, "out of host memory");
    return NULL;
  }
  *s = (gk_sparse){1, gk_layout_retain(layout), gk_tensor_retain(blocks)};
  s->blocks->storage->read_only = true;
  return s;
}

bool op_sparse_input(op_frame *op, const char *name, const gk_sparse *s, unsigned types) {
  return op_input(op, name, s ? s->blocks : NULL, types) && s;
}

bool op_same_layout(op_frame *op, const char *name_a, const gk_layout *a, const char *name_b,
                    const gk_layout *b) {
  if (!op_ok(op) || gk_layout_equal(a, b)) return op_ok(op);
  gk_layout_shape u = gk_layout_get_shape(a), v = gk_layout_get_shape(b);
  if (memcmp(&u, &v, sizeof u) != 0) {
    return op_fail(op, GK_ERROR_ARGUMENT, "%s and %s must have the same layout, got %s and %s",
                   name_a, name_b, LAYOUT_TEXT(a), LAYOUT_TEXT(b));
  }
  return op_fail(op, GK_ERROR_ARGUMENT,
                 "%s and %s must have the same layout, got different elements (%" PRId64
                 " and %" PRId64 ") of %s",
                 name_a, name_b, a->elements, b->elements, LAYOUT_TEXT(a));
}
