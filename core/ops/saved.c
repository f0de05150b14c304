// Recording what an op's backward pass will need, and what callers can ask of that record.
#include <stdlib.h>

#include "layout/sparse.h"
#include "ops/saved_state.h"

static gk_saved *saved_of(const op_frame *op) {
  return op->attachment;
}

// The op has written its destinations by now, so the kept tensors' versions are final.
static void end_saved(op_frame *op) {
  gk_saved *saved = saved_of(op);
  if (!op_ok(op)) {
    gk_saved_release(saved);
    return;
  }
  for (int i = 0; i < saved->count; i++) {
    entry *e = &saved->entries[i];
    if (e->tensor && e->survives) e->version = e->tensor->storage->version;
  }
  *saved->destination = saved;
}

void *op_save(op_frame *op, gk_saved **destination, backward_function *backward, size_t size) {
  if (!destination || !op_ok(op)) return NULL;
  gk_saved *saved = malloc(sizeof *saved + size);
  if (!saved) {
    op_fail(op, GK_ERROR_MEMORY, "out of host memory");
    return NULL;
  }
  gk_context_retain(op->cx);
  *saved = (gk_saved){.device = op->device,
                      .op = op->name,
                      .backward = backward,
                      .destination = destination,
                      .size = size};
  op->attachment = saved;
  op->end_attachment = end_saved;
  return memset(saved->slots, 0, size);
}

static bool make_room(op_frame *op, gk_saved *saved) {
  if (saved->count < saved->capacity) return true;
  int capacity = saved->capacity > 0 ? 2 * saved->capacity : 6;
  entry *entries = realloc(saved->entries, (size_t)capacity * sizeof *entries);
  if (!entries) return op_fail(op, GK_ERROR_MEMORY, "out of host memory");
  saved->entries = entries;
  saved->capacity = capacity;
  return true;
}

// Keeping the entries in the order of the struct makes the order of the save_ calls irrelevant.
static entry *add_entry(op_frame *op, entry_kind kind, const void *slot, const char *name,
                        const gk_tensor *t) {
  gk_saved *saved = saved_of(op);
  if (!op_ok(op) || !make_room(op, saved)) return NULL;
  size_t offset = (size_t)((const char *)slot - saved->slots);
  saved->of_kind[kind]++;
  entry *e = &saved->entries[saved->count++];
  for (; e > saved->entries && e[-1].offset > offset; e--) *e = e[-1];
  *e = (entry){.kind = kind, .offset = offset, .name = name, .present = t != NULL};
  if (t) {
    e->dtype = t->dtype;
    e->shape = t->shape;
  }
  return e;
}

static void attach_layout(entry *e, const gk_layout **slot, const gk_layout *layout) {
  if (e) *slot = e->layout = gk_layout_retain(layout);
}

void save_result(op_frame *op, const gk_tensor **dy, const gk_tensor *result) {
  add_entry(op, ENTRY_RESULT, dy, "dy", result);
}

void save_optional_result(op_frame *op, const gk_tensor **dy, const char *name,
                          const gk_tensor *result) {
  entry *e = add_entry(op, ENTRY_RESULT, dy, name, result);
  if (!e) return;
  e->is_optional = true;
  saved_of(op)->optional_results++;
}

// The slot keeps the result's layout. That of the caller's dy is equal, but may have an empty
// cache.
void save_sparse_result(op_frame *op, sparse_dy *dy, const gk_layout *layout,
                        const gk_tensor *blocks) {
  attach_layout(add_entry(op, ENTRY_RESULT, &dy->blocks, "dy", blocks), &dy->layout, layout);
}

static entry *add_gradient(op_frame *op, grad_slot *grad, const char *name,
                           const gk_tensor *argument) {
  bool is_real = argument && dtype_is_real(argument->dtype);
  entry *e = add_entry(op, ENTRY_GRADIENT, grad, name, is_real ? argument : NULL);
  if (e) e->is_frozen = argument && dtype_is_quantized(argument->dtype);
  return e;
}

void save_gradient(op_frame *op, grad_slot *grad, const char *name, const gk_tensor *argument) {
  add_gradient(op, grad, name, argument);
}

void save_weight_gradient(op_frame *op, grad_slot *grad, const char *name,
                          const gk_tensor *argument) {
  entry *e = add_gradient(op, grad, name, argument);
  if (e) e->adds = true;
}

void save_sparse_gradient(op_frame *op, grad_slot *grad, const char *name,
                          const gk_sparse *argument) {
  entry *e = add_gradient(op, grad, name, argument ? argument->blocks : NULL);
  if (argument) attach_layout(e, &grad->layout, argument->layout);
  saved_of(op)->has_sparse_gradient = true;
}

void allow_any_buffer(op_frame *op, const grad_slot *grad) {
  gk_saved *saved = saved_of(op);
  for (entry *e = saved->entries; op_ok(op) && e < saved->entries + saved->count; e++) {
    if (saved->slots + e->offset == (const char *)grad) e->adds_to_any = true;
  }
}

void save_f32_support(op_frame *op, f32_support support) {
  saved_of(op)->f32 = support;
}

// NULL if there is nothing to keep, or after a failure.
static entry *keep(op_frame *op, const gk_tensor **slot, const char *name, const gk_tensor *t) {
  entry *e = t ? add_entry(op, ENTRY_TENSOR, slot, name, t) : NULL;
  if (!e) return NULL;
  *slot = e->tensor = gk_tensor_retain(t);
  e->version = t->storage->version;
  e->survives = !op_overwrites(op, t);
  return e;
}

void save_tensor(op_frame *op, const gk_tensor **slot, const char *name, const gk_tensor *t) {
  keep(op, slot, name, t);
}

void save_by_product(op_frame *op, const gk_tensor **slot, const char *name, const gk_tensor *t) {
  entry *e = keep(op, slot, name, t);
  if (e) e->is_public = true;
}

void save_report(op_frame *op, const gk_tensor **slot, const char *name, const gk_tensor *t) {
  entry *e = keep(op, slot, name, t);
  if (e) e->is_public = e->is_unread = true;
}

void save_layout(op_frame *op, const gk_layout **slot, const gk_layout *layout) {
  if (layout) attach_layout(add_entry(op, ENTRY_LAYOUT, slot, "layout", NULL), slot, layout);
}

void save_inner(op_frame *op, const gk_saved **slot, gk_saved **inner) {
  *slot = saved_of(op)->inner = *inner;
  *inner = NULL;
}

void save_agreement(op_frame *op, agreement *agree) {
  saved_of(op)->agree = agree;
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

int gk_saved_result_count(const gk_saved *saved) {
  return saved->of_kind[ENTRY_RESULT];
}

int gk_saved_grad_count(const gk_saved *saved) {
  return saved->of_kind[ENTRY_GRADIENT];
}

const char *gk_saved_grad_name(const gk_saved *saved, int position) {
  for (const entry *e = saved->entries; e < saved->entries + saved->count; e++) {
    if (e->kind == ENTRY_GRADIENT && position-- == 0) return e->present ? e->name : NULL;
  }
  return NULL;
}

// Callers ask this for every gradient. Only ops on dense lists have many, and those need no search.
bool gk_saved_grad_is_sparse(const gk_saved *saved, int position) {
  for (int i = 0; saved->has_sparse_gradient && i < saved->count; i++) {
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
