// Recording what a backward pass will need.
#include <stdlib.h>

#include "layout/sparse.h"
#include "runtime/saved_state.h"

bool op_save(op_frame *op, gk_saved **slot, backward_function *backward, const void *params,
             size_t size) {
  if (!slot || !op_ok(op)) return false;
  gk_saved *saved = malloc(sizeof *saved + size);
  if (!saved) return op_fail(op, GK_ERROR_MEMORY, "out of host memory");
  gk_context_retain(op->cx);
  *saved = (gk_saved){.device = op->device, .op = op->name, .backward = backward};
  if (size > 0) memcpy(saved->params, params, size);
  op->saved = saved;
  op->saved_slot = slot;
  return true;
}

static entry *append(op_frame *op, entry_kind kind, const char *name, const gk_tensor *t) {
  if (!op_ok(op)) return NULL;
  gk_saved *saved = op->saved;
  if (saved->count == saved->capacity) {
    int capacity = saved->capacity > 0 ? 2 * saved->capacity : 6;
    entry *entries = realloc(saved->entries, (size_t)capacity * sizeof *entries);
    if (!entries) {
      op_fail(op, GK_ERROR_MEMORY, "out of host memory");
      return NULL;
    }
    saved->entries = entries;
    saved->capacity = capacity;
  }
  saved->of_kind[kind]++;
  entry *e = &saved->entries[saved->count++];
  *e = (entry){.kind = kind, .name = name, .present = t != NULL};
  if (t) {
    e->dtype = t->dtype;
    e->shape = t->shape;
  }
  return e;
}

void save_result(op_frame *op, const gk_tensor *result) {
  append(op, ENTRY_RESULT, "dy", result);
}

static entry *append_gradient(op_frame *op, const char *name, const gk_tensor *argument) {
  bool is_real = argument && dtype_is_real(argument->dtype);
  return append(op, ENTRY_GRADIENT, name, is_real ? argument : NULL);
}

void save_gradient(op_frame *op, const char *name, const gk_tensor *argument) {
  append_gradient(op, name, argument);
}

void save_weight_gradient(op_frame *op, const char *name, const gk_tensor *argument) {
  entry *e = append_gradient(op, name, argument);
  if (e) e->adds = true;
}

static entry *keep(op_frame *op, const char *name, const gk_tensor *t, bool is_public) {
  entry *e = append(op, ENTRY_TENSOR, name, t);
  if (!e || !t) return e;
  e->is_public = is_public;
  e->tensor = gk_tensor_retain(t);
  e->version = t->storage->version;
  e->survives = !op_overwrites(op, t);
  return e;
}

void save_tensor(op_frame *op, const char *name, const gk_tensor *t) {
  keep(op, name, t, false);
}

void save_by_product(op_frame *op, const char *name, const gk_tensor *t) {
  keep(op, name, t, true);
}

static void attach_layout(entry *e, const gk_layout *layout) {
  if (e) e->layout = gk_layout_retain(layout);
}

void save_sparse_result(op_frame *op, const gk_layout *layout, const gk_tensor *blocks) {
  attach_layout(append(op, ENTRY_RESULT, "dy", blocks), layout);
}

void save_sparse_gradient(op_frame *op, const char *name, const gk_sparse *argument) {
  entry *e = append_gradient(op, name, argument ? argument->blocks : NULL);
  if (argument) attach_layout(e, argument->layout);
}

void save_sparse(op_frame *op, const char *name, const gk_sparse *s) {
  entry *e = keep(op, name, s ? s->blocks : NULL, false);
  if (s) attach_layout(e, s->layout);
}

void save_layout(op_frame *op, const gk_layout *layout) {
  attach_layout(keep(op, "layout", NULL, false), layout);
}

void save_inner(op_frame *op, gk_saved **inner) {
  op->saved->inner = *inner;
  *inner = NULL;
}

void save_agreement(op_frame *op, agreement *agree) {
  op->saved->agree = agree;
}

void save_report(op_frame *op, const char *name, const gk_tensor *t) {
  save_by_product(op, name, t);
  if (op_ok(op)) op->saved->entries[op->saved->count - 1].is_unread = true;
}

void saved_seal(gk_saved *saved) {
  for (entry *e = saved->entries; e && e < saved->entries + saved->count; e++) {
    if (e->tensor && e->survives) e->version = e->tensor->storage->version;
  }
}

void gk_saved_release(gk_saved *saved) {
  if (!saved) return;
  for (int i = 0; i < saved->count; i++) {
    gk_tensor_release(saved->entries[i].tensor);
    gk_layout_release(saved->entries[i].layout);
  }
  gk_saved_release(saved->inner);
  gk_context_release(saved->device->cx);
  free(saved->entries);
  free(saved);
}

const char *gk_saved_op(const gk_saved *saved) {
  return saved->op;
}

gk_device gk_saved_device(const gk_saved *saved) {
  return saved->device->id;
}

int gk_saved_grad_count(const gk_saved *saved) {
  return saved->of_kind[ENTRY_GRADIENT];
}

bool gk_saved_grad_is_sparse(const gk_saved *saved, int position) {
  for (int i = 0; i < saved->count; i++) {
    const entry *e = &saved->entries[i];
    if (e->kind == ENTRY_GRADIENT && position-- == 0) return e->layout != NULL;
  }
  return false;
}

const gk_tensor *gk_saved_tensor(const gk_saved *saved, const char *name) {
  for (int i = 0; i < saved->count; i++) {
    const entry *e = &saved->entries[i];
    if (e->is_public && strcmp(e->name, name) == 0) return e->tensor;
  }
  return NULL;
}
