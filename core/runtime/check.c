// The op frame's checks of arguments, and their messages.
#include <stdarg.h>
#include <stdio.h>

#include "runtime/op.h"

bool op_fail(op_frame *op, gk_status status, const char *format, ...) {
  if (!op_ok(op)) return false;
  char reason[sizeof op->cx->message];
  va_list values;
  va_start(values, format);
  vsnprintf(reason, sizeof reason, format, values);
  va_end(values);
  op->status = context_fail(op->cx, status, "%s: %s", op->name, reason);
  return false;
}

bool op_check(op_frame *op, gk_status status) {
  if (op_ok(op)) op->status = status;
  return op_ok(op);
}

bool op_rank(op_frame *op, const char *name, const gk_tensor *t, int rank) {
  return OP_REQUIRE(op, t->shape.rank == rank, "%s must have %d %s, got shape %s", name, rank,
                    rank == 1 ? "axis" : "axes", SHAPE_TEXT(t->shape));
}

bool op_shape(op_frame *op, const char *name, const gk_tensor *t, gk_shape shape) {
  return OP_REQUIRE(op, shape_equal(t->shape, shape), "%s must have shape %s, got %s", name,
                    SHAPE_TEXT(shape), SHAPE_TEXT(t->shape));
}

bool op_valid_shape(op_frame *op, gk_shape shape) {
  if (!OP_REQUIRE(op, shape.rank >= 0 && shape.rank <= GK_MAX_AXES,
                  "a tensor has at most %d axes, not %d", GK_MAX_AXES, shape.rank)) {
    return false;
  }
  for (int axis = 0; axis < shape.rank; axis++) {
    if (shape.size[axis] >= 0) continue;
    return op_fail(op, GK_ERROR_ARGUMENT, "shape %s has a negative size", SHAPE_TEXT(shape));
  }
  return OP_REQUIRE(op, shape_is_valid(shape), "shape %s is too large: the most is 2^%d elements",
                    SHAPE_TEXT(shape), MAX_ELEMENTS_POWER);
}

// "f32, f16 or bf16"
static const char *types_text(unsigned types, char *text, size_t size) {
  size_t length = 0;
  for (gk_dtype dtype = 0; gk_dtype_name(dtype); dtype++) {
    if (!(types & TYPE(dtype))) continue;
    const char *before = length == 0 ? "" : types >> dtype == 1 ? " or " : ", ";
    length += (size_t)snprintf(text + length, size - length, "%s%s", before, gk_dtype_name(dtype));
  }
  return text;
}

bool op_dtype(op_frame *op, const char *name, gk_dtype dtype, unsigned types) {
  char text[96];
  return OP_REQUIRE(op, gk_dtype_name(dtype), "%s is %d, which is no dtype", name, (int)dtype) &&
         OP_REQUIRE(op, types & TYPE(dtype), "%s must be %s, got %s", name,
                    types_text(types, text, sizeof text), gk_dtype_name(dtype));
}

bool op_same_dtype(op_frame *op, const char *name_a, const gk_tensor *a, const char *name_b,
                   const gk_tensor *b) {
  return OP_REQUIRE(op, a->dtype == b->dtype, "%s is %s, but %s is %s", name_a,
                    gk_dtype_name(a->dtype), name_b, gk_dtype_name(b->dtype));
}

bool op_axis(op_frame *op, const gk_tensor *t, int *axis) {
  if (!OP_REQUIRE(op, *axis >= -t->shape.rank && *axis < t->shape.rank,
                  "there is no axis %d in shape %s", *axis, SHAPE_TEXT(t->shape))) {
    return false;
  }
  if (*axis < 0) *axis += t->shape.rank;
  return true;
}
