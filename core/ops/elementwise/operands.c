// What ops of several broadcast operands share: their types, their numbers and their gradients.
#include "ops/elementwise/elementwise.h"
#include "ops/reduce/reduce.h"

gk_dtype dtype_wider(gk_dtype a, gk_dtype b) {
  if (dtype_is_real(a) && dtype_is_real(b)) return a == b ? a : GK_F32;
  if (dtype_is_real(a) || dtype_is_real(b)) return dtype_is_real(a) ? a : b;
  return dtype_highest_integer(a) > dtype_highest_integer(b) ? a : b;
}

gk_shape operand_shape(gk_operand x) {
  return x.tensor ? x.tensor->shape : SCALAR_SHAPE;
}

bool op_number_fits(op_frame *op, const char *name, gk_operand x, gk_dtype dtype) {
  if (x.tensor || dtype_is_real(dtype)) return true;
  int64_t low = dtype_lowest_integer(dtype), high = dtype_highest_integer(dtype);
  return OP_REQUIRE(op, x.number.integer >= low && x.number.integer <= high,
                    "%s is %" PRId64 ", which does not fit %s", name, x.number.integer,
                    gk_dtype_name(dtype));
}

void round_number(gk_operand *x, gk_dtype dtype) {
  if (x->tensor || !dtype_is_half(dtype)) return;
  float rounded = round_scalar(dtype, x->number);
  if (isnormal(rounded)) x->number = gk_real(rounded);
}

void op_map_gradient(op_frame *op, formula f, gk_tensor *grad, gk_shape shape,
                     const gk_operand in[MAP_INPUTS]) {
  if (shape_numel(shape) == gk_tensor_numel(grad)) {
    op_map(op, f, op_view(op, grad, 0, shape, NULL), in);
    return;
  }
  gk_tensor *terms = op_temporary(op, GK_F32, shape);
  op_map(op, f, terms, in);
  op_sum_to(op, grad, terms);
}
