// The part of the backward pass that all ops share: recording what it will need, checking that and
// dy when it runs, and delivering the gradients.
#include "ops/saved.h"

#include <stdalign.h>
#include <stdlib.h>

#include "layout/sparse.h"

typedef enum { ENTRY_RESULT, ENTRY_GRADIENT, ENTRY_TENSOR, ENTRY_LAYOUT, ENTRY_KINDS } entry_kind;

// What the frame knows about one slot of an op's struct.
typedef struct {
  entry_kind kind;
  size_t offset;  // of the slot
  const char *name;
  bool present, is_optional, adds, adds_to_any;
  bool is_frozen;  // the gradient of a quantised argument
  gk_dtype dtype;
  gk_shape shape;
  gk_tensor *tensor;  // of an ENTRY_TENSOR
  gk_layout *layout;  // of an ENTRY_LAYOUT, or of a sparse result or gradient
  bool is_public, is_unread;
  uint64_t version;
  bool survives;  // no result of the forward call replaces it
} entry;

struct gk_saved {
  device *device;  // holds a reference to its context
  const char *op;
  backward_function *backward;
  agreement *agree;  // or NULL
  f32_support f32;
  gk_saved *inner;
  gk_saved **destination;  // the caller's, until the forward call ends
  entry *entries;          // sorted by offset
  int count, capacity, of_kind[ENTRY_KINDS], optional_results;
  bool has_sparse_gradient;
  size_t size;
  alignas(max_align_t) char slots[];  // the op's struct
};

// ---- Recording ----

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

// ---- The backward pass ----

// How one pass treats what the forward call had in 16 bits.
typedef enum { AS_FORWARD, DY_MAY_BE_F32, ALL_F32 } precision;

static gk_dtype at_least_f32(gk_dtype dtype) {
  return dtype_is_half(dtype) ? GK_F32 : dtype;
}

static bool has_f32_buffer(const entry *e, const gk_grad *grad) {
  return e->present && grad->mode == GK_GRAD_ADD && grad->tensor && grad->tensor->dtype == GK_F32;
}

static bool declare_saved_tensor(op_frame *op, const entry *e) {
  return OP_REQUIRE(op, e->is_unread || e->version == e->tensor->storage->version,
                    "backward needs %s, which has been written to in place since forward",
                    e->name) &&
         op_input(op, e->name, e->tensor, ALL_TYPES + QUANTIZED_TYPES);
}

static const gk_tensor *incoming_gradient(op_frame *op, const entry *e, const gk_tensor *dy,
                                          const gk_layout *layout, precision p) {
  if (!OP_REQUIRE(op, !e->layout == !layout, "dy must be %s, as the result is",
                  e->layout ? "sparse" : "dense") ||
      (layout && !op_same_layout(op, "dy", layout, "the result", e->layout)) ||
      !op_input(op, e->name, dy, FLOAT_TYPES | TYPE(GK_F64)) ||
      !op_shape(op, e->name, dy, e->shape)) {
    return NULL;
  }
  bool is_wide = p == ALL_F32 || (p == DY_MAY_BE_F32 && dy->dtype != e->dtype);
  gk_dtype dtype = is_wide ? at_least_f32(e->dtype) : e->dtype;
  return dy->dtype == dtype ? dy : op_as(op, dy, dtype);
}

static bool wants_sparse(const gk_layout *layout, const gk_grad *grad) {
  return layout && grad->mode == GK_GRAD_WRITE && !grad->tensor;
}

// These two give the tensor that the backward function fills in.

static gk_tensor *written_gradient(op_frame *op, const entry *e, gk_grad *grad, precision p,
                                   gk_tensor **narrow) {
  gk_tensor *result = wants_sparse(e->layout, grad)
                          ? op_temporary(op, e->dtype, e->shape)
                          : op_result(op, "a gradient", &grad->tensor, e->dtype, e->shape);
  if (p != ALL_F32 || !dtype_is_half(e->dtype)) return result;
  *narrow = result;
  return op_temporary(op, GK_F32, e->shape);
}

// It is the buffer itself, or a temporary that is added to the buffer afterwards.
static gk_tensor *added_gradient(op_frame *op, const entry *e, gk_tensor *buffer, precision p,
                                 bool *add) {
  bool alone = buffer && !op_overlaps(op, buffer);
  if (!op_target(op, "a gradient buffer", buffer, TYPE(GK_F32) | TYPE(e->dtype)) || !buffer ||
      !OP_REQUIRE(op, shape_equal(buffer->shape, e->shape),
                  "the gradient buffer of %s must have shape %s, got %s", e->name,
                  SHAPE_TEXT(e->shape), SHAPE_TEXT(buffer->shape))) {
    return NULL;
  }
  *add = (e->adds_to_any && alone) || (e->adds && buffer->dtype == GK_F32);
  if (*add && alone && (e->adds_to_any || gk_tensor_is_contiguous(buffer))) return buffer;
  bool is_wide = p == ALL_F32 || buffer->dtype == GK_F32;
  gk_tensor *sum = op_temporary(op, is_wide ? at_least_f32(e->dtype) : e->dtype, e->shape);
  if (*add) op_fill(op, sum, gk_integer(0));
  return sum;
}

// The caller's side of one backward pass.
typedef struct {
  const gk_tensor *const *dy;
  int dy_count;
  const gk_layout *dy_layout;
  gk_grad *grads;
  int grad_count;
} request;

static void *slot_of(void *slots, const entry *e) {
  return (char *)slots + e->offset;
}

// Here and below, `n` is a position in one of the caller's arrays.
static precision choose_precision(const gk_saved *saved, const request *r) {
  precision p = AS_FORWARD;
  for (int i = 0, n = 0; i < saved->count && n < r->grad_count; i++) {
    const entry *e = &saved->entries[i];
    if (e->kind != ENTRY_GRADIENT || !has_f32_buffer(e, &r->grads[n++])) continue;
    if (saved->f32 == F32_NOTHING && !e->adds && dtype_is_half(e->dtype)) return ALL_F32;
    if (saved->f32 == F32_GRADIENTS_AND_DY) p = DY_MAY_BE_F32;
  }
  return p;
}

static void prepare_inputs(op_frame *op, const gk_saved *saved, const request *r, precision p,
                           void *slots) {
  for (int i = 0, n = 0; i < saved->count && op_ok(op); i++) {
    const entry *e = &saved->entries[i];
    if (e->kind == ENTRY_TENSOR) {
      if (declare_saved_tensor(op, e) && p == ALL_F32 && dtype_is_half(e->dtype)) {
        *(const gk_tensor **)slot_of(slots, e) = op_as(op, e->tensor, GK_F32);
      }
    } else if (e->kind == ENTRY_RESULT) {
      const gk_tensor **dy = slot_of(slots, e), *given = n < r->dy_count ? r->dy[n++] : NULL;
      OP_REQUIRE(op, given || e->is_optional, "%s is missing", e->name);
      if (given) *dy = incoming_gradient(op, e, given, r->dy_layout, p);
    }
  }
}

static void prepare_gradients(op_frame *op, const gk_saved *saved, const request *r, precision p,
                              void *slots) {
  for (int i = 0, n = 0; i < saved->count && n < r->grad_count && op_ok(op); i++) {
    const entry *e = &saved->entries[i];
    if (e->kind != ENTRY_GRADIENT) continue;
    grad_slot *slot = slot_of(slots, e);
    gk_grad *grad = &r->grads[n++];
    OP_REQUIRE(op, !e->is_frozen || !grad->tensor || grad->mode == GK_GRAD_SKIP,
               "%s is quantised and has no gradient, so it takes no gradient buffer", e->name);
    if (!e->present || grad->mode == GK_GRAD_SKIP) continue;
    slot->tensor = grad->mode == GK_GRAD_WRITE ? written_gradient(op, e, grad, p, &slot->narrow)
                                               : added_gradient(op, e, grad->tensor, p, &slot->add);
  }
}

// Rounds those that were computed in f32, and makes those of sparse arguments sparse.
static void finish_written_gradients(op_frame *op, const gk_saved *saved, const request *r,
                                     void *slots) {
  for (int i = 0, n = 0; i < saved->count && n < r->grad_count; i++) {
    const entry *e = &saved->entries[i];
    if (e->kind != ENTRY_GRADIENT) continue;
    const grad_slot *slot = slot_of(slots, e);
    gk_grad *grad = &r->grads[n++];
    if (slot->narrow) op_copy(op, slot->narrow, slot->tensor);
    if (slot->tensor && wants_sparse(e->layout, grad)) {
      grad->sparse = op_sparse(op, e->layout, slot->narrow ? slot->narrow : slot->tensor);
    }
  }
}

// Allocates nothing. After a lack of memory it marks the gradients that are already in their
// buffers: all that the backward function adds itself if that has finished, else those that it has
// noted.
static void add_to_buffers(op_frame *op, const gk_saved *saved, const request *r, void *slots,
                           bool has_finished) {
  for (int i = 0, n = 0; i < saved->count && n < r->grad_count; i++) {
    const entry *e = &saved->entries[i];
    if (e->kind != ENTRY_GRADIENT) continue;
    const grad_slot *slot = slot_of(slots, e);
    gk_grad *grad = &r->grads[n++];
    if (!slot->tensor || grad->mode != GK_GRAD_ADD) continue;
    if (slot->tensor != grad->tensor) {
      op_add(op, grad->tensor, slot->tensor);
    } else if ((has_finished || slot->added) && op->status == GK_ERROR_MEMORY) {
      grad->mode = GK_GRAD_SKIP;
    }
  }
}

static void run_backward(op_frame *op, const gk_saved *saved, const request *r) {
  void *slots = op_host_memory(op, 1, saved->size);
  if (slots) {
    memcpy(slots, saved->slots, saved->size);
    precision p = choose_precision(saved, r);
    prepare_inputs(op, saved, r, p, slots);
    prepare_gradients(op, saved, r, p, slots);
  }
  if (!slots || !op_ok(op)) {
    if (saved->agree) saved->agree(op);
    return;
  }
  saved->backward(op, slots);
  bool has_finished = op_ok(op);
  finish_written_gradients(op, saved, r, slots);
  if (saved->agree) saved->agree(op);
  add_to_buffers(op, saved, r, slots, has_finished);
}

static bool check_dy_count(op_frame *op, const gk_saved *saved, int count) {
  int most = saved->of_kind[ENTRY_RESULT], least = most - saved->optional_results;
  if (least == most) {
    return OP_REQUIRE(op, count == most, "backward needs a dy for each of %d results, got %d", most,
                      count);
  }
  return OP_REQUIRE(op, count >= least && count <= most,
                    "backward takes the gradients of %d to %d results, got %d", least, most, count);
}

static gk_status backward(gk_context *cx, const gk_saved *saved, request r) {
  op_frame op = op_begin(cx, saved ? saved->op : "backward");
  op.is_backward = true;
  if (!r.grads) r.grad_count = 0;
  for (int i = 0; i < r.grad_count; i++) r.grads[i].sparse = NULL;
  if (OP_REQUIRE(&op, saved, "the saved state is missing") &&
      OP_REQUIRE(&op, saved->device->cx == cx, "the saved state belongs to another context") &&
      check_dy_count(&op, saved, r.dy ? r.dy_count : 0) && op_device(&op, saved->device->id)) {
    run_backward(&op, saved, &r);
  }
  gk_status status = op_end(&op);
  for (int i = 0; status != GK_OK && i < r.grad_count; i++) {
    gk_sparse_release(r.grads[i].sparse);
    r.grads[i].sparse = NULL;
  }
  return status;
}

gk_status gk_backward(gk_context *cx, const gk_saved *saved, const gk_tensor *const *dy,
                      int dy_count, gk_grad *grads, int grad_count) {
  return backward(cx, saved, (request){dy, dy_count, NULL, grads, grad_count});
}

gk_status gk_sparse_backward(gk_context *cx, const gk_saved *saved, const gk_sparse *dy,
                             gk_grad *grads, int grad_count) {
  if (!dy) return gk_backward(cx, saved, NULL, 0, grads, grad_count);
  const gk_tensor *blocks = dy->blocks;
  return backward(cx, saved, (request){&blocks, 1, dy->layout, grads, grad_count});
}
