// Groups: the tables of one sort, kept read-only for any number of ops.
#include "layout/groups.h"

#include <stdlib.h>

// Every tensor of a sorted_ids once, as the elements of an array.
#define TABLES(s) \
  { (s).offsets, (s).partition.by_size, (s).sizes, (s).ids, (s).order, (s).inverse, (s).source }
#define TABLE_COUNT 7

static gk_groups *new_groups(op_frame *op, gk_shape shape, sorted_ids sorted) {
  gk_groups *groups = malloc(sizeof *groups);
  if (!groups) {
    op_fail(op, GK_ERROR_MEMORY, "out of host memory");
    return NULL;
  }
  *groups = (gk_groups){.references = 1, .shape = shape, .sorted = sorted};
  const gk_tensor *tables[TABLE_COUNT] = TABLES(sorted);
  for (int i = 0; i < TABLE_COUNT; i++) gk_tensor_retain(tables[i])->storage->read_only = true;
  return groups;
}

gk_status gk_groups_create(gk_context *cx, const gk_tensor *ids, int64_t n_groups,
                           gk_groups **out) {
  op_frame op = op_begin(cx, "groups");
  sorted_ids sorted;
  gk_groups *groups = NULL;
  if (OP_REQUIRE(&op, out, "the groups have nowhere to go") &&
      op_input(&op, "ids", ids, INDEX_TYPES) &&
      OP_REQUIRE(&op, n_groups >= 0, "n_groups must not be negative, got %" PRId64, n_groups) &&
      op_sort(&op, "ids", ids, n_groups, ids->shape.rank > 0 ? shape_last(ids->shape) : 1,
              &sorted)) {
    groups = new_groups(&op, ids->shape, sorted);
  }
  gk_status status = op_end(&op);
  if (status == GK_OK) {
    *out = groups;
  } else {
    gk_groups_release(groups);
  }
  return status;
}

gk_groups *gk_groups_retain(const gk_groups *groups) {
  gk_groups *shared = (gk_groups *)groups;
  if (shared) atomic_fetch_add_explicit(&shared->references, 1, memory_order_relaxed);
  return shared;
}

void gk_groups_release(gk_groups *groups) {
  if (!groups || atomic_fetch_sub(&groups->references, 1) > 1) return;
  const gk_tensor *tables[TABLE_COUNT] = TABLES(groups->sorted);
  for (int i = 0; i < TABLE_COUNT; i++) gk_tensor_release((gk_tensor *)tables[i]);
  free(groups);
}

const gk_shape *gk_groups_shape(const gk_groups *groups) {
  return &groups->shape;
}

const gk_tensor *gk_groups_sizes(const gk_groups *groups) {
  return groups->sorted.sizes;
}

const gk_tensor *gk_groups_order(const gk_groups *groups) {
  return groups->sorted.order;
}

const gk_tensor *gk_groups_ids(const gk_groups *groups) {
  return groups->sorted.ids;
}

bool op_groups(op_frame *op, const gk_groups *groups, sorted_ids *out) {
  *out = (sorted_ids){0};
  if (!OP_REQUIRE(op, groups, "groups is missing")) return false;
  const gk_tensor *tables[TABLE_COUNT] = TABLES(groups->sorted);
  for (int i = 0; i < TABLE_COUNT; i++) op_input(op, "groups", tables[i], TYPE(GK_I32));
  if (op_ok(op)) *out = groups->sorted;
  return op_ok(op);
}
