// Running sums. The gradient of one is the running sum of dy from the other end.
#include "ops/elementwise/elementwise.h"
#include "ops/reduce/reduce.h"
#include "ops/saved.h"

void op_cumsum(op_frame *op, gk_tensor *y, const gk_tensor *x, int axis, bool reverse) {
  const gk_tensor *in = op_contiguous(op, x);
  if (!in || gk_tensor_numel(in) == 0) return;
  gk_shape shape = in->shape;
  OP_RUN(op, cumsum,
         .size = {shape_product(shape, 0, axis), shape.size[axis],
                  shape_product(shape, axis + 1, shape.rank)},
         .x = in->data, .y = y->data, .x_dtype = in->dtype, .y_dtype = y->dtype,
         .reverse = reverse);
}

typedef struct {
  const gk_tensor *dy;
  grad_slot dx;
  int axis;
} cumsum_slots;

static void cumsum_backward(op_frame *op, void *state) {
  const cumsum_slots *slots = state;
  if (slots->dx.tensor) op_cumsum(op, slots->dx.tensor, slots->dy, slots->axis, true);
}

gk_status gk_cumsum(gk_context *cx, const gk_tensor *x, int axis, gk_tensor **y, gk_saved **saved) {
  op_frame op = op_begin(cx, "cumsum");
  if (!op_arithmetic_input(&op, "x", x, ARITHMETIC_TYPES) || !op_axis(&op, x, &axis)) {
    return op_end(&op);
  }
  gk_tensor *out = op_result(&op, "y", y, dtype_is_real(x->dtype) ? x->dtype : GK_I64, x->shape);
  op_cumsum(&op, out, x, axis, false);
  cumsum_slots *slots = op_save(&op, saved, cumsum_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_f32_support(&op, F32_GRADIENTS_AND_DY);
    save_gradient(&op, &slots->dx, "x", x);
    slots->axis = axis;
  }
  return op_end(&op);
}
