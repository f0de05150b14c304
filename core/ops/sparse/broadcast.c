// A dense operand of a sparse op: spreading it over the layout, and summing its gradient back.
#include "ops/reduce/reduce.h"
#include "ops/sparse/sparse.h"

bool op_broadcast_shape(op_frame *op, const char *name, const gk_tensor *dense, bool per_row,
                        const gk_layout *layout, gk_shape *folded) {
  gk_shape shape = dense->shape;
  int64_t cols = per_row || shape.rank == 0 ? 1 : shape.size[--shape.rank];
  int64_t rows = shape.rank == 0 ? 1 : shape.size[--shape.rank];
  *folded = SHAPE(shape_numel(shape), rows, cols);
  const layout_view *v = &layout->host;
  if (per_row) {
    return OP_REQUIRE(op, dense->shape.rank > 0 && rows == v->rows,
                      "%s must have shape [..., %d] for a layout of %s, got %s", name, v->rows,
                      LAYOUT_TEXT(layout), SHAPE_TEXT(dense->shape));
  }
  return OP_REQUIRE(op, (rows == 1 || rows == v->rows) && (cols == 1 || cols == v->cols),
                    "%s of shape %s does not broadcast to a layout of %s", name,
                    SHAPE_TEXT(dense->shape), LAYOUT_TEXT(layout));
}

static bool is_whole(gk_shape folded, const gk_layout *layout) {
  return folded.size[1] == layout->host.rows && folded.size[2] == layout->host.cols;
}

gk_sparse *op_spread(op_frame *op, const gk_tensor *dense, gk_shape folded,
                     const gk_layout *layout) {
  gk_tensor *blocks = op_blocks(op, dense->dtype, layout);
  if (!blocks) return NULL;
  int rank = dense->shape.rank;
  bool has_matrices = rank >= 2 && dense->shape.size[rank - 2] == folded.size[1] &&
                      shape_last(dense->shape) == folded.size[2];
  if (!has_matrices || !is_whole(folded, layout)) {
    int64_t rows = folded.size[1], cols = folded.size[2];
    int64_t stride[] = {rows * cols, rows == 1 ? 0 : cols, cols == 1 ? 0 : 1};
    gk_shape shape = SHAPE(folded.size[0], layout->host.rows, layout->host.cols);
    dense = op_view(op, op_contiguous(op, dense), 0, shape, stride);
  }
  op_pack(op, layout, blocks, dense);
  return op_sparse(op, layout, blocks);
}

void op_unspread(op_frame *op, gk_tensor *grad, gk_shape folded, const gk_layout *layout,
                 const gk_tensor *blocks) {
  layout_view view;
  if (!op_layout(op, layout, &view)) return;
  if (is_whole(folded, layout)) {
    gk_tensor *copies = op_gradient_copies(op, grad, folded.size[0] == view.batch ? 1 : view.batch);
    op_unpack(op, copies, layout, op_as(op, blocks, grad->dtype), gk_integer(0));
    op_sum_copies(op, grad, copies);
    return;
  }
  bool by_rows = folded.size[2] == 1;
  gk_tensor *sums = op_temporary(op, GK_F32, SHAPE(view.batch, by_rows ? view.rows : view.cols));
  if (!sums) return;
  (by_rows ? op_sum_rows : op_sum_columns)(op, sums, &view, blocks, 1);
  gk_shape kept = SHAPE(folded.size[0], folded.size[by_rows ? 1 : 2]);
  op_sum_to(op, op_view(op, grad, 0, kept, NULL), sums);
}
