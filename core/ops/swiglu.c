// SwiGLU over a last axis that holds the gates, then the values.
#include "runtime/saved.h"

// Writes the result or, given dy, the gradient.
static void run_swiglu(op_frame *op, gk_tensor *out, const gk_tensor *h, const gk_tensor *dy) {
  h = op_contiguous(op, h);
  dy = op_contiguous(op, dy);
  OP_RUN(op, swiglu, .out = out->data, .h = h->data, .dy = data_or_null(dy), .dtype = h->dtype,
         .rows = shape_product(h->shape, 0, h->shape.rank - 1), .width = shape_last(h->shape) / 2);
}

static void swiglu_backward(op_frame *op, const backward_call *call) {
  if (call->grad[0]) run_swiglu(op, call->grad[0], call->tensor[0], call->dy[0]);
}

gk_status gk_swiglu(gk_context *cx, const gk_tensor *h, gk_tensor **y, gk_saved **saved) {
  op_frame op = op_begin(cx, "swiglu");
  if (!op_input(&op, "h", h, FLOAT_TYPES) ||
      !OP_REQUIRE(&op, h->shape.rank > 0 && shape_last(h->shape) % 2 == 0,
                  "h must have a last axis of even size, got shape %s", SHAPE_TEXT(h->shape))) {
    return op_end(&op);
  }
  gk_shape shape = h->shape;
  shape.size[shape.rank - 1] /= 2;
  gk_tensor *out = op_result(&op, "y", y, h->dtype, shape);
  run_swiglu(&op, out, h, NULL);
  if (op_save(&op, saved, swiglu_backward, NULL, 0)) {
    save_result(&op, out);
    save_gradient(&op, "h", h);
    save_tensor(&op, "h", h);
  }
  return op_end(&op);
}
