// The part of the backward pass that all ops share: checking dy, and delivering the gradients.
#include "layout/sparse.h"
#include "runtime/saved_state.h"

static const gk_tensor *kept_tensor(op_frame *op, const entry *e) {
  if (!e->tensor) return NULL;
  bool sound =
      OP_REQUIRE(op, e->is_unread || e->version == e->tensor->storage->version,
                 "backward needs %s, which has been written to in place since forward", e->name) &&
      op_input(op, e->name, e->tensor, ALL_TYPES);
  return sound ? e->tensor : NULL;
}

static const gk_tensor *incoming_gradient(op_frame *op, const entry *e, const gk_tensor *dy,
                                          const gk_layout *layout) {
  if (!OP_REQUIRE(op, !e->layout == !layout, "dy must be %s, as the result is",
                  e->layout ? "sparse" : "dense") ||
      (layout && !op_same_layout(op, "dy", layout, "the result", e->layout)) ||
      !op_input(op, "dy", dy, FLOAT_TYPES | TYPE(GK_F64)) || !op_shape(op, "dy", dy, e->shape)) {
    return NULL;
  }
  return dy->dtype == e->dtype ? dy : op_as(op, dy, e->dtype);
}

static bool wants_sparse(const gk_layout *layout, const gk_grad *grad) {
  return layout && grad->mode == GK_GRAD_WRITE && !grad->tensor;
}

// The tensor that the backward function fills in. If `*add` stays false for GK_GRAD_ADD, it is a
// temporary that is added afterwards.
static gk_tensor *outgoing_gradient(op_frame *op, const entry *e, gk_grad *grad, bool *add) {
  if (!e->present || grad->mode == GK_GRAD_SKIP) return NULL;
  if (wants_sparse(e->layout, grad)) return op_temporary(op, e->dtype, e->shape);
  if (grad->mode == GK_GRAD_WRITE) {
    return op_result(op, "a gradient", &grad->tensor, e->dtype, e->shape);
  }
  gk_tensor *buffer = grad->tensor;
  bool alone = buffer && !op_overlaps(op, buffer);
  if (!op_target(op, "a gradient buffer", buffer, TYPE(GK_F32) | TYPE(e->dtype)) || !buffer ||
      !OP_REQUIRE(op, shape_equal(buffer->shape, e->shape),
                  "the gradient buffer of %s must have shape %s, got %s", e->name,
                  SHAPE_TEXT(e->shape), SHAPE_TEXT(buffer->shape))) {
    return NULL;
  }
  *add = e->adds && alone && buffer->dtype == GK_F32 && gk_tensor_is_contiguous(buffer);
  return *add ? buffer : op_temporary(op, e->dtype, e->shape);
}

// The caller's side of one backward pass.
typedef struct {
  const gk_tensor *const *dy;
  int dy_count;
  const gk_layout *dy_layout;
  gk_grad *grads;
  int grad_count;
} request;

static void *pointers(op_frame *op, const gk_saved *saved, entry_kind kind) {
  return op_host_memory(op, (size_t)saved->of_kind[kind], sizeof(void *));
}

static void gather_inputs(op_frame *op, const gk_saved *saved, const request *r,
                          backward_call *call) {
  const gk_tensor **tensor = pointers(op, saved, ENTRY_TENSOR);
  const gk_layout **layout = pointers(op, saved, ENTRY_TENSOR);
  const gk_tensor **dy = pointers(op, saved, ENTRY_RESULT);
  for (int i = 0, kept = 0; i < saved->count && op_ok(op); i++) {
    const entry *e = &saved->entries[i];
    if (e->kind == ENTRY_TENSOR) {
      layout[kept] = e->layout;
      tensor[kept++] = kept_tensor(op, e);
    } else if (e->kind == ENTRY_RESULT) {
      dy[call->results] = incoming_gradient(op, e, r->dy[call->results], r->dy_layout);
      call->dy_layout = e->layout;  // dy's own is equal, but may have an empty cache
      call->results++;
    }
  }
  call->tensor = tensor;
  call->layout = layout;
  call->dy = dy;
}

static void gather_outputs(op_frame *op, const gk_saved *saved, const request *r,
                           backward_call *call) {
  gk_tensor **grad = pointers(op, saved, ENTRY_GRADIENT);
  const gk_layout **layout = pointers(op, saved, ENTRY_GRADIENT);
  bool *add = op_host_memory(op, (size_t)saved->of_kind[ENTRY_GRADIENT], sizeof *add);
  call->added = op_host_memory(op, (size_t)saved->of_kind[ENTRY_GRADIENT], sizeof *add);
  for (int i = 0; i < saved->count && op_ok(op); i++) {
    const entry *e = &saved->entries[i];
    if (e->kind != ENTRY_GRADIENT) continue;
    int n = call->grads++;
    layout[n] = e->layout;
    if (n < r->grad_count) grad[n] = outgoing_gradient(op, e, &r->grads[n], &add[n]);
  }
  call->grad = grad;
  call->grad_layout = layout;
  call->add = add;
}

static void deliver_gradients(op_frame *op, const gk_saved *saved, const request *r,
                              const backward_call *call) {
  int count = call->grads < r->grad_count ? call->grads : r->grad_count;
  for (int i = 0; i < count; i++) note_added(op, call, i);
  for (int i = 0; i < count; i++) {
    if (call->grad[i] && wants_sparse(call->grad_layout[i], &r->grads[i])) {
      r->grads[i].sparse = op_sparse(op, call->grad_layout[i], call->grad[i]);
    }
  }
  if (saved->agree) saved->agree(op);
  // Nothing is allocated from here on.
  for (int i = 0; i < count; i++) {
    gk_grad *grad = &r->grads[i];
    if (!call->grad[i] || grad->mode != GK_GRAD_ADD) continue;
    if (!call->add[i]) op_add(op, grad->tensor, call->grad[i]);
    if (call->added[i] && op->status == GK_ERROR_MEMORY) grad->mode = GK_GRAD_SKIP;
  }
}

static void run_backward(op_frame *op, const gk_saved *saved, const request *r) {
  backward_call call = {.params = saved->params, .inner = saved->inner};
  gather_inputs(op, saved, r, &call);
  gather_outputs(op, saved, r, &call);
  if (op_ok(op)) {
    saved->backward(op, &call);
    deliver_gradients(op, saved, r, &call);
  } else if (saved->agree) {
    saved->agree(op);
  }
}

static gk_status backward(gk_context *cx, const gk_saved *saved, request r) {
  op_frame op = op_begin(cx, saved ? saved->op : "backward");
  if (!r.grads) r.grad_count = 0;
  for (int i = 0; i < r.grad_count; i++) r.grads[i].sparse = NULL;
  if (OP_REQUIRE(&op, saved, "the saved state is missing") &&
      OP_REQUIRE(&op, saved->device->cx == cx, "the saved state belongs to another context") &&
      OP_REQUIRE(&op, r.dy && r.dy_count == saved->of_kind[ENTRY_RESULT],
                 "backward needs a dy for each of %d results, got %d", saved->of_kind[ENTRY_RESULT],
                 r.dy ? r.dy_count : 0) &&
      op_device(&op, saved->device->id)) {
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
