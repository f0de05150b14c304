// The part of the backward pass that all ops share: checking the saved tensors and dy, and
// delivering the gradients.
#include "layout/sparse.h"
#include "ops/saved_state.h"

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
