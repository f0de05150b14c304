// The generators' state, and random tensors.
#include "ops/random/random.h"

#include "ops/indexing/topk.h"

static gk_status set_state(gk_context *cx, const char *name, gk_device device, rng_state state) {
  op_frame op = op_begin(cx, name);
  if (op_device(&op, device)) OP_RUN(&op, upload, op.device->queue->rng, &state, sizeof state);
  return op_end(&op);
}

gk_status gk_seed(gk_context *cx, uint64_t seed) {
  gk_status status = refuse_capture(cx, "seed");
  for (int slot = 0; slot < DEVICE_SLOTS && status == GK_OK; slot++) {
    if (cx->devices[slot]) status = set_state(cx, "seed", cx->devices[slot]->id, (rng_state){seed});
  }
  if (status == GK_OK) cx->seed = seed, cx->spawned = 0;
  return status;
}

gk_status gk_set_rng_state(gk_context *cx, gk_device device, gk_rng_state state) {
  return set_state(cx, "set_rng_state", device, (rng_state){state.seed, state.position});
}

gk_status gk_get_rng_state(gk_context *cx, gk_device device, gk_rng_state *state) {
  op_frame op = op_begin(cx, "rng_state");
  rng_state found;
  if (op_check(&op, refuse_capture(cx, op.name)) && op_device(&op, device) &&
      op_download(&op, &found, op.device->queue->rng, sizeof found)) {
    *state = (gk_rng_state){found.seed, found.position};
  }
  return op_end(&op);
}

static void draw(op_frame *op, distribution from, gk_device device, gk_dtype dtype, gk_shape shape,
                 int64_t high, gk_tensor **y) {
  if (!op_device(op, device)) return;
  gk_tensor *out = op_result(op, "y", y, dtype, shape);
  OP_DRAW(op, from, out->data, dtype, shape_numel(shape), high);
}

gk_status gk_rand(gk_context *cx, gk_device device, gk_dtype dtype, gk_shape shape, gk_tensor **y) {
  op_frame op = op_begin(cx, "rand");
  if (op_dtype(&op, "dtype", dtype, FLOAT_TYPES))
    draw(&op, DRAW_UNIFORM, device, dtype, shape, 0, y);
  return op_end(&op);
}

gk_status gk_randn(gk_context *cx, gk_device device, gk_dtype dtype, gk_shape shape,
                   gk_tensor **y) {
  op_frame op = op_begin(cx, "randn");
  if (op_dtype(&op, "dtype", dtype, FLOAT_TYPES))
    draw(&op, DRAW_NORMAL, device, dtype, shape, 0, y);
  return op_end(&op);
}

bool op_holds_range(op_frame *op, const char *name, int64_t end, gk_dtype dtype) {
  int64_t largest = dtype_highest_integer(dtype);
  return OP_REQUIRE(op, end - 1 <= largest,
                    "%s is %" PRId64 ", but %s holds the integers only up to %" PRId64, name, end,
                    gk_dtype_name(dtype), largest);
}

gk_status gk_randint(gk_context *cx, gk_device device, gk_dtype dtype, int64_t high, gk_shape shape,
                     gk_tensor **y) {
  op_frame op = op_begin(cx, "randint");
  if (op_dtype(&op, "dtype", dtype, ALL_TYPES) &&
      OP_REQUIRE(&op, high > 0, "high must be at least 1, got %" PRId64, high) &&
      op_holds_range(&op, "high", high, dtype)) {
    draw(&op, DRAW_INTEGERS, device, dtype, shape, high, y);
  }
  return op_end(&op);
}

// Sorts random keys, which are long enough that ties make no difference.
gk_status gk_randperm(gk_context *cx, gk_device device, gk_dtype dtype, int64_t count,
                      gk_tensor **y) {
  op_frame op = op_begin(cx, "randperm");
  if (op_dtype(&op, "dtype", dtype, ALL_TYPES) && op_count(&op, "count", count) &&
      op_holds_range(&op, "count", count, dtype) && op_device(&op, device)) {
    gk_tensor *out = op_result(&op, "y", y, dtype, SHAPE(count));
    gk_tensor *keys = op_temporary(&op, GK_I64, SHAPE(count));
    gk_tensor *sorted = op_temporary(&op, GK_I64, SHAPE(count));
    gk_tensor *order = dtype == GK_I64 ? out : op_temporary(&op, GK_I64, SHAPE(count));
    OP_DRAW(&op, DRAW_INTEGERS, keys->data, GK_I64, count, INT64_MAX, .peeks = true);
    op_topk(&op, keys, 0, false, sorted, order);
    if (order != out) op_copy(&op, out, order);
    OP_DRAW(&op, DRAW_INTEGERS, .count = count);
  }
  return op_end(&op);
}
