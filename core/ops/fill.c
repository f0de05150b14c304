// Tensors with no values yet, or with one value throughout.
#include "runtime/op.h"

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
  if (target->dtype == GK_I32 || target->dtype == GK_U8) {
    double low = target->dtype == GK_U8 ? 0 : INT32_MIN;
    double high = target->dtype == GK_U8 ? UINT8_MAX : INT32_MAX;
    if (!OP_REQUIRE(&op, value.real >= low && value.real <= high, "value %.17g does not fit %s",
                    value.real, gk_dtype_name(target->dtype))) {
      return op_end(&op);
    }
  }
  op_fill(&op, target, value);
  return op_end(&op);
}
