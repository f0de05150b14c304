// Casts, fills, and copies within a device, between devices, and to or from the host.
#include "ops/saved.h"
#include "runtime/quantized.h"

typedef struct {
  const gk_tensor *dy;
  grad_slot dx;
} cast_slots;

static void cast_backward(op_frame *op, void *state) {
  const cast_slots *slots = state;
  if (slots->dx.tensor) op_copy(op, slots->dx.tensor, slots->dy);
}

static bool check_conversion(op_frame *op, const gk_tensor *t, gk_dtype dtype) {
  return op_dtype(op, "dtype", dtype, MOVABLE_TYPES) && op_same_format(op, dtype, t);
}

gk_status gk_cast(gk_context *cx, const gk_tensor *x, gk_dtype dtype, gk_tensor **y,
                  gk_saved **saved) {
  op_frame op = op_begin(cx, "cast");
  if (!op_input(&op, "x", x, MOVABLE_TYPES) || !check_conversion(&op, x, dtype)) return op_end(&op);
  gk_tensor *out = op_result(&op, "y", y, dtype, x->shape);
  op_copy(&op, out, x);
  cast_slots *slots = op_save(&op, saved, cast_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_f32_support(&op, F32_GRADIENTS_AND_DY);
    save_gradient(&op, &slots->dx, "x", dtype_is_real(dtype) ? x : NULL);
  }
  return op_end(&op);
}

static bool check_bytes(op_frame *op, const gk_tensor *t, const void *host, size_t bytes) {
  return OP_REQUIRE(op, bytes == tensor_bytes(t), "the tensor has %zu bytes, not %zu",
                    tensor_bytes(t), bytes) &&
         OP_REQUIRE(op, host || bytes == 0, "the host buffer is missing");
}

gk_status gk_tensor_write(gk_context *cx, gk_tensor *t, const void *source, size_t bytes) {
  op_frame op = op_begin(cx, "write");
  if (!op_target(&op, "the tensor", t, ALL_TYPES) || !check_bytes(&op, t, source, bytes)) {
    return op_end(&op);
  }
  gk_tensor *packed = gk_tensor_is_contiguous(t) ? t : op_temporary(&op, t->dtype, t->shape);
  OP_RUN(&op, upload, packed->data, source, bytes);
  if (packed != t) op_copy(&op, t, packed);
  return op_end(&op);
}

gk_status gk_tensor_read(gk_context *cx, const gk_tensor *t, void *target, size_t bytes) {
  op_frame op = op_begin(cx, "read");
  if (!op_check(&op, refuse_capture(cx, "reading a tensor's values")) ||
      !op_input(&op, "the tensor", t, ALL_TYPES) || !check_bytes(&op, t, target, bytes)) {
    return op_end(&op);
  }
  const gk_tensor *packed = op_contiguous(&op, t);
  if (packed) op_download(&op, target, packed->data, bytes);
  return op_end(&op);
}

// A contiguous copy of `t` on the op's device, by way of the host.
static gk_tensor *fetch(op_frame *op, const gk_tensor *t) {
  device *from = tensor_device(t);
  if (op->cx->recording) {
    op_fail(op, GK_ERROR_CAPTURE, "a copy from %s to %s cannot be captured",
            gk_device_name(from->id), gk_device_name(op->device->id));
  }
  size_t bytes = tensor_bytes(t);
  gk_tensor *copy = op_temporary(op, t->dtype, t->shape);
  t = op_words(op, t);
  if (!op_ok(op)) return NULL;
  if (op->device->backend->is_host) {
    op_check(op, gk_tensor_read(op->cx, t, copy->data, bytes));
  } else if (from->backend->is_host && gk_tensor_is_contiguous(t)) {
    OP_RUN(op, upload, copy->data, t->data, bytes);
  } else {
    void *staged = op_host_memory(op, bytes, 1);
    if (staged) op_check(op, gk_tensor_read(op->cx, t, staged, bytes));
    OP_RUN(op, upload, copy->data, staged, bytes);
  }
  return op_ok(op) ? copy : NULL;
}

static bool is_ours(op_frame *op, const char *name, const gk_tensor *t) {
  return OP_REQUIRE(op, t, "%s is missing", name) &&
         OP_REQUIRE(op, tensor_device(t)->cx == op->cx, "%s belongs to another context", name);
}

gk_status gk_copy(gk_context *cx, gk_tensor *target, const gk_tensor *source) {
  op_frame op = op_begin(cx, "copy");
  if (!op_target(&op, "the target", target, MOVABLE_TYPES) || !is_ours(&op, "the source", source) ||
      !op_same_format(&op, target->dtype, source) ||
      !OP_REQUIRE(&op, shape_broadcasts_to(source->shape, target->shape),
                  "a source of shape %s does not broadcast to %s", SHAPE_TEXT(source->shape),
                  SHAPE_TEXT(target->shape))) {
    return op_end(&op);
  }
  if (tensor_device(source) != op.device) {
    op_copy(&op, target, fetch(&op, source));
  } else if (op_input(&op, "the source", source, MOVABLE_TYPES)) {
    op_copy(&op, target, op_unaliased(&op, source, target));
  }
  return op_end(&op);
}

gk_status gk_to(gk_context *cx, const gk_tensor *t, gk_device device, gk_dtype dtype,
                gk_tensor **out) {
  op_frame op = op_begin(cx, "to");
  if (!is_ours(&op, "the tensor", t) || !check_conversion(&op, t, dtype) ||
      !op_device(&op, device)) {
    return op_end(&op);
  }
  const gk_tensor *result = t;
  if (tensor_device(t) != op.device) {
    result = op_as(&op, fetch(&op, t), dtype);
  } else if (t->dtype != dtype && op_input(&op, "the tensor", t, ALL_TYPES)) {
    result = op_as(&op, t, dtype);
  }
  if (op_ok(&op)) *out = gk_tensor_retain(result);
  return op_end(&op);
}

// ---- Uninitialised and constant tensors ----

gk_status gk_empty(gk_context *cx, gk_device device, gk_dtype dtype, gk_shape shape,
                   gk_tensor **out) {
  op_frame op = op_begin(cx, "empty");
  *out = NULL;
  if (op_dtype(&op, "dtype", dtype, ALL_TYPES) && op_device(&op, device)) {
    op_result(&op, "out", out, dtype, shape);
  }
  return op_end(&op);
}

gk_status gk_fill(gk_context *cx, gk_tensor *target, gk_scalar value) {
  op_frame op = op_begin(cx, "fill");
  if (!op_target(&op, "the target", target, ALL_TYPES)) return op_end(&op);
  if (TYPE(target->dtype) & INTEGER_TYPES & ~(TYPE(GK_I64) | TYPE(GK_BOOL))) {
    double low = (double)dtype_lowest_integer(target->dtype);
    double high = (double)dtype_highest_integer(target->dtype);
    if (!OP_REQUIRE(&op, value.real >= low && value.real <= high, "value %.17g does not fit %s",
                    value.real, gk_dtype_name(target->dtype))) {
      return op_end(&op);
    }
  }
  op_fill(&op, target, value);
  return op_end(&op);
}
