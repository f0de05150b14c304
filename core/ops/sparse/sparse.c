// What sparse ops share.
#include "ops/sparse/sparse.h"

#include "ops/reduce/reduce.h"

// ---- Results ----

gk_tensor *op_blocks(op_frame *op, gk_dtype dtype, const gk_layout *layout) {
  return op_ok(op) ? op_temporary(op, dtype, blocks_shape(layout)) : NULL;
}

static void list_partial_blocks(op_frame *op, const gk_layout *layout, const layout_key *key,
                                host_table *out) {
  const layout_view *v = &layout->host;
  int32_t *numbers = op_host_memory(op, (size_t)v->count, sizeof *numbers), count = 0;
  for (int32_t number = 0; numbers && number < v->count; number++) {
    if (v->mask[number] != FULL_BLOCK) numbers[count++] = number;
  }
  *out = (host_table){numbers, (size_t)count * sizeof *numbers, {count}};
}

bool op_clear_absent(op_frame *op, const gk_layout *layout, gk_tensor *blocks) {
  if (!op_ok(op) || layout->host.masks == 0) return op_ok(op);
  layout_view view;
  device_table partial;
  op_layout(op, layout, &view);
  op_layout_table(op, layout, list_partial_blocks, (layout_key){0}, &partial);
  return OP_RUN(op, sparse_clear, .layout = view, .blocks = blocks->data,
                .size = dtype_size(blocks->dtype), .partial = partial.data,
                .count = partial.note[0]);
}

gk_status op_end_sparse(op_frame *op, const gk_layout *layout, const gk_tensor *blocks,
                        gk_sparse **out) {
  bool has_place = OP_REQUIRE(op, out, "the result has nowhere to go");
  SCOPED_SPARSE result = op_sparse(op, layout, blocks);
  gk_status status = op_end(op);
  if (has_place && status == GK_OK) *out = gk_sparse_retain(result);
  return status;
}

// ---- Batches ----

const gk_tensor *op_matrices(op_frame *op, const char *name, const gk_tensor *x) {
  if (!OP_REQUIRE(op, x->shape.rank >= 2, "%s must have at least 2 axes, got shape %s", name,
                  SHAPE_TEXT(x->shape))) {
    return NULL;
  }
  int rows = x->shape.rank - 2;
  gk_shape folded =
      SHAPE(shape_product(x->shape, 0, rows), x->shape.size[rows], shape_last(x->shape));
  gk_shape leading = x->shape;
  leading.rank = rows;
  const gk_tensor *entries = op_view(op, x, 0, leading, x->stride);
  walk w = WALK(leading, entries);
  if (w.rank > 1 || gk_tensor_is_contiguous(x)) {
    return op_view(op, op_contiguous(op, x), 0, folded, NULL);
  }
  int64_t stride[] = {w.count > 1 ? w.operand[0].stride[0] : 0, x->stride[rows],
                      x->stride[rows + 1]};
  return op_view(op, x, 0, folded, stride);
}

gk_sparse *op_sparse_repeat(op_frame *op, const gk_sparse *s, int64_t batch) {
  if (!op_ok(op)) return NULL;
  if (s->layout->host.batch == batch) return gk_sparse_retain(s);
  SCOPED_LAYOUT layout = op_layout_repeat(op, s->layout, batch);
  gk_tensor *blocks = op_blocks(op, s->blocks->dtype, layout);
  int64_t size = gk_tensor_numel(s->blocks);
  gk_tensor *entries = op_view(op, blocks, 0, SHAPE(batch, size), NULL);
  op_copy(op, entries, op_view(op, s->blocks, 0, SHAPE(size), NULL));
  return op_sparse(op, layout, blocks);
}

gk_tensor *op_gradient_copies(op_frame *op, gk_tensor *grad, int64_t times) {
  if (!op_ok(op)) return NULL;
  return times == 1 ? grad : op_temporary(op, grad->dtype, SHAPE(times, gk_tensor_numel(grad)));
}

bool op_sum_copies(op_frame *op, gk_tensor *grad, const gk_tensor *copies) {
  if (!op_ok(op) || copies == grad || gk_tensor_numel(grad) == 0) return op_ok(op);
  int64_t size = gk_tensor_numel(grad), times = gk_tensor_numel(copies) / size;
  if (times == 0) return op_fill(op, grad, gk_integer(0));
  if (!OP_REQUIRE(op, times == 1 || grad->dtype != GK_F64,
                  "gradients in f64 cannot be summed: convert the argument to f32")) {
    return false;
  }
  gk_tensor *sum = op_view(op, grad, 0, SHAPE(size), NULL);
  op_sum_to(op, sum, op_view(op, copies, 0, SHAPE(times, size), NULL));
  return op_ok(op);
}

// ---- Moving elements ----

bool op_pack(op_frame *op, const gk_layout *layout, gk_tensor *blocks, const gk_tensor *dense) {
  layout_view to;
  if (!op_layout(op, layout, &to) || to.count == 0) return op_ok(op);
  // A view is read more slowly than it is copied, so it is read in place only if a small part of it
  // is needed, or if it repeats a few elements.
  int64_t size = gk_tensor_numel(dense),
          stored = (int64_t)tensor_span(dense) / dtype_size(dense->dtype);
  bool reads_little = min64(gk_tensor_numel(blocks), stored) <= size / 4;
  const gk_tensor *x = op_matrices(op, "x", reads_little ? dense : op_contiguous(op, dense));
  if (!x) return false;
  layout_view from = {.batch = (int32_t)x->shape.size[0], .rows = to.rows, .cols = to.cols};
  return OP_RUN(op, sparse_move, .kind = MOVE_TILE, .to = to, .from = from, .target = blocks->data,
                .source = x->data, .size = dtype_size(x->dtype),
                .stride = {x->stride[0], x->stride[1], x->stride[2]});
}

bool op_unpack(op_frame *op, gk_tensor *dense, const gk_layout *layout, const gk_tensor *blocks,
               gk_scalar fill) {
  layout_view view;
  if (!op_layout(op, layout, &view)) return false;
  if (layout->elements < gk_tensor_numel(dense)) op_fill(op, dense, fill);
  return OP_RUN(op, sparse_unpack, .layout = view, .dense = dense->data, .blocks = blocks->data,
                .size = dtype_size(dense->dtype));
}
