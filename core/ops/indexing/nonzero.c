// The positions of the elements that are not 0. A running count of them is sorted, so a binary
// search finds where the first, the second and so on lie.
#include "ops/elementwise/elementwise.h"
#include "ops/reduce/reduce.h"

gk_status gk_nonzero(gk_context *cx, const gk_tensor *x, gk_tensor **y) {
  op_frame op = op_begin(cx, "nonzero");
  if (!op_check(&op, refuse_capture(cx, op.name)) || !op_input(&op, "x", x, ALL_TYPES)) {
    return op_end(&op);
  }
  int rank = x->shape.rank;
  int64_t size = gk_tensor_numel(x), count = 0;
  gk_tensor *counts = op_temporary(&op, GK_I64, SHAPE(size));
  op_cumsum(&op, counts, op_view(&op, op_as(&op, x, GK_BOOL), 0, SHAPE(size), NULL), 0, false);
  if (op_ok(&op) && size > 0) {
    op_download(&op, &count, element_at(counts->data, GK_I64, size - 1), sizeof count);
  }
  gk_tensor *out = op_result(&op, "y", y, GK_I64, SHAPE(count, rank));
  gk_tensor *offsets = op_temporary(&op, GK_I64, SHAPE(count));
  OP_RUN(&op, search, 1, size, count, counts->data, NULL, offsets->data);
  for (int axis = 0; axis < rank && count > 0; axis++) {
    OP_MAP(&op, INTEGER_DIGIT, op_view(&op, out, axis, SHAPE(count), (int64_t[]){rank}), {offsets},
           {NULL, gk_integer(shape_product(x->shape, axis + 1, rank))},
           {NULL, gk_integer(x->shape.size[axis])});
  }
  return op_end(&op);
}
