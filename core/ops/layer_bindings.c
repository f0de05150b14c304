// What gk's own layers need of the core: the count of writes, and the generator's state in place.
#include "gk/layer_bindings.h"

#include "runtime/op.h"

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
