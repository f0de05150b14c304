// Saved state, and the part of the backward pass that all ops share.
#include "runtime/saved.h"

#include <stdalign.h>
#include <stdlib.h>

typedef enum { ENTRY_RESULT, ENTRY_GRADIENT, ENTRY_TENSOR, ENTRY_KINDS } entry_kind;

typedef struct {
  entry_kind kind;
  const char *name;
  bool present, adds;
  gk_dtype dtype;
  gk_shape shape;
  gk_tensor *tensor;  // of an ENTRY_TENSOR
  bool is_public;
  uint64_t version;
  bool survives;  // no result of the forward call replaces it
} entry;

struct gk_saved {
  device *device;  // holds a reference to its context
  const char *op;
  backward_function *backward;
  entry *entries;
  int count, capacity, of_kind[ENTRY_KINDS];
  alignas(max_align_t) char params[];
};

bool op_save(op_frame *op, gk_saved **slot, backward_function *backward, const void *params,
             size_t size) {
  if (!slot || !op_ok(op)) return false;
  gk_saved *saved = malloc(sizeof *saved + size);
  if (!saved) return op_fail(op, GK_ERROR_MEMORY, "out of host memory");
  context_retain(op->cx);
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

static void keep(op_frame *op, const char *name, const gk_tensor *t, bool is_public) {
  entry *e = append(op, ENTRY_TENSOR, name, t);
  if (!e || !t) return;
  e->is_public = is_public;
  e->tensor = gk_tensor_retain(t);
  e->version = t->storage->version;
  e->survives = !op_overwrites(op, t);
}

void save_tensor(op_frame *op, const char *name, const gk_tensor *t) {
  keep(op, name, t, false);
}

void save_by_product(op_frame *op, const char *name, const gk_tensor *t) {
  keep(op, name, t, true);
}

void saved_seal(gk_saved *saved) {
  for (entry *e = saved->entries; e && e < saved->entries + saved->count; e++) {
    if (e->tensor && e->survives) e->version = e->tensor->storage->version;
  }
}

void gk_saved_release(gk_saved *saved) {
  if (!saved) return;
  for (int i = 0; i < saved->count; i++) gk_tensor_release(saved->entries[i].tensor);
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

const gk_tensor *gk_saved_tensor(const gk_saved *saved, const char *name) {
  for (int i = 0; i < saved->count; i++) {
    const entry *e = &saved->entries[i];
    if (e->is_public && strcmp(e->name, name) == 0) return e->tensor;
  }
  return NULL;
}

static const gk_tensor *kept_tensor(op_frame *op, const entry *e) {
  if (!e->tensor) return NULL;
  bool sound =
      OP_REQUIRE(op, e->version == e->tensor->storage->version,
                 "backward needs %s, which has been written to in place since forward", e->name) &&
      op_input(op, e->name, e->tensor, ALL_TYPES);
  return sound ? e->tensor : NULL;
}

static const gk_tensor *incoming_gradient(op_frame *op, const entry *e, const gk_tensor *dy) {
  if (!op_input(op, "dy", dy, FLOAT_TYPES | TYPE(GK_F64)) || !op_shape(op, "dy", dy, e->shape)) {
    return NULL;
  }
  return dy->dtype == e->dtype ? dy : op_as(op, dy, e->dtype);
}

// The tensor that the backward function fills in. If `*add` stays false for GK_GRAD_ADD, it is a
// temporary that is added afterwards.
static gk_tensor *outgoing_gradient(op_frame *op, const entry *e, gk_grad *grad, bool *add) {
  if (!e->present || grad->mode == GK_GRAD_SKIP) return NULL;
  if (grad->mode == GK_GRAD_WRITE) {
    return op_result(op, "a gradient", &grad->tensor, e->dtype, e->shape);
  }
  gk_tensor *buffer = grad->tensor;
  bool alone = buffer && !op_overlaps(op, buffer);
  if (!op_target(op, "a gradient buffer", buffer, TYPE(GK_F32) | TYPE(e->dtype)) ||
      !OP_REQUIRE(op, shape_equal(buffer->shape, e->shape),
                  "the gradient buffer of %s must have shape %s, got %s", e->name,
                  SHAPE_TEXT(e->shape), SHAPE_TEXT(buffer->shape))) {
    return NULL;
  }
  *add = e->adds && alone && buffer->dtype == GK_F32 && gk_tensor_is_contiguous(buffer);
  return *add ? buffer : op_temporary(op, e->dtype, e->shape);
}

static void run_backward(op_frame *op, const gk_saved *saved, const gk_tensor *const *dy,
                         gk_grad *grads, int grad_count) {
  const int *total = saved->of_kind;
  const gk_tensor **tensor = op_host_memory(op, (size_t)total[ENTRY_TENSOR], sizeof(gk_tensor *));
  const gk_tensor **incoming = op_host_memory(op, (size_t)total[ENTRY_RESULT], sizeof(gk_tensor *));
  gk_tensor **grad = op_host_memory(op, (size_t)total[ENTRY_GRADIENT], sizeof(gk_tensor *));
  bool *add = op_host_memory(op, (size_t)total[ENTRY_GRADIENT], sizeof(bool));

  int tensors = 0, results = 0, wanted = 0;
  for (int i = 0; i < saved->count && op_ok(op); i++) {
    const entry *e = &saved->entries[i];
    if (e->kind == ENTRY_TENSOR) tensor[tensors++] = kept_tensor(op, e);
    if (e->kind != ENTRY_RESULT) continue;
    incoming[results] = incoming_gradient(op, e, dy[results]);
    results++;
  }
  for (int i = 0; i < saved->count && wanted < grad_count && op_ok(op); i++) {
    if (saved->entries[i].kind != ENTRY_GRADIENT) continue;
    grad[wanted] = outgoing_gradient(op, &saved->entries[i], &grads[wanted], &add[wanted]);
    wanted++;
  }
  if (!op_ok(op)) return;

  saved->backward(op, &(backward_call){saved->params, tensor, incoming, grad, add, results,
                                       total[ENTRY_GRADIENT]});
  for (int i = 0; i < wanted; i++) {
    if (grad[i] && grads[i].mode == GK_GRAD_ADD && !add[i]) op_add(op, grads[i].tensor, grad[i]);
  }
}

gk_status gk_backward(gk_context *cx, const gk_saved *saved, const gk_tensor *const *dy,
                      int dy_count, gk_grad *grads, int grad_count) {
  op_frame op = op_begin(cx, saved ? saved->op : "backward");
  if (OP_REQUIRE(&op, saved, "the saved state is missing") &&
      OP_REQUIRE(&op, saved->device->cx == cx, "the saved state belongs to another context") &&
      OP_REQUIRE(&op, dy && dy_count == saved->of_kind[ENTRY_RESULT],
                 "backward needs a dy for each of %d results, got %d", saved->of_kind[ENTRY_RESULT],
                 dy ? dy_count : 0) &&
      op_device(&op, saved->device->id)) {
    run_backward(&op, saved, dy, grads, grads ? grad_count : 0);
  }
  return op_end(&op);
}
