// What gk's own layers need of the core: the count of writes, the generator's state in place, and
// a scaled residual.
#include "gk/layer_bindings.h"

#include "ops/elementwise/elementwise.h"

uint64_t gk_tensor_version(const gk_tensor *t) {
  return t->storage->version;
}

// The generator of the op's device, as a tensor like `state`.
static gk_tensor *generator_like(op_frame *op, const gk_tensor *state) {
  if (!op_shape(op, "state", state, SHAPE(2))) return NULL;
  gk_tensor *t = tensor_over(op->device, op->name, GK_I64, state->shape, op->device->queue->rng);
  if (!t) op_check(op, GK_ERROR_MEMORY);
  return op_adopt(op, t);
}

gk_status gk_store_rng_state(gk_context *cx, gk_tensor *state) {
  op_frame op = op_begin(cx, "rng_state");
  if (op_target(&op, "state", state, TYPE(GK_I64))) op_copy(&op, state, generator_like(&op, state));
  return op_end(&op);
}

gk_status gk_restore_rng_state(gk_context *cx, const gk_tensor *state) {
  op_frame op = op_begin(cx, "set_rng_state");
  if (op_input(&op, "state", state, TYPE(GK_I64))) op_copy(&op, generator_like(&op, state), state);
  return op_end(&op);
}

uint64_t gk_draw_count(const gk_context *cx) {
  return cx->draws;
}

gk_status gk_add_scaled(gk_context *cx, const gk_tensor *a, const gk_tensor *b, double scale,
                        gk_tensor **y) {
  op_frame op = op_begin(cx, "add");
  if (op_input(&op, "a", a, FLOAT_TYPES) && op_input(&op, "b", b, FLOAT_TYPES) &&
      op_shape(&op, "b", b, a->shape)) {
    gk_tensor *out = op_result(&op, "y", y, dtype_wider(a->dtype, b->dtype), a->shape);
    OP_MAP(&op, REAL_ADD_SCALED, out, {a}, {b}, {NULL, gk_real(scale)});
  }
  return op_end(&op);
}
