// What sparse ops share, and the conversions to and from dense tensors.
#include "ops/sparse.h"

#include "ops/reduce.h"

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
  return op_view(op, op_contiguous(op, x), 0, folded, NULL);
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
  int64_t batch = gk_tensor_numel(dense) / to.rows / to.cols;
  layout_view from = {.batch = (int32_t)batch, .rows = to.rows, .cols = to.cols};
  return OP_RUN(op, sparse_move, .kind = MOVE_TILE, .to = to, .from = from, .target = blocks->data,
                .source = dense->data, .size = dtype_size(dense->dtype));
}

bool op_unpack(op_frame *op, gk_tensor *dense, const gk_layout *layout, const gk_tensor *blocks,
               gk_scalar fill) {
  layout_view view;
  if (!op_layout(op, layout, &view)) return false;
  if (layout->elements < gk_tensor_numel(dense)) op_fill(op, dense, fill);
  return OP_RUN(op, sparse_unpack, .layout = view, .dense = dense->data, .blocks = blocks->data,
                .size = dtype_size(dense->dtype));
}

// ---- Conversions ----

static void new_backward(op_frame *op, const backward_call *call) {
  if (call->grad[0]) op_copy(op, call->grad[0], call->dy[0]);
}

gk_status gk_sparse_new(gk_context *cx, const gk_tensor *blocks, const gk_layout *layout,
                        gk_sparse **y, gk_saved **saved) {
  op_frame op = op_begin(cx, "sparse.new");
  if (!op_input(&op, "blocks", blocks, ALL_TYPES) || !op_layout_input(&op, "layout", layout) ||
      !op_shape(&op, "blocks", blocks, blocks_shape(layout))) {
    return op_end(&op);
  }
  gk_tensor *out = op_blocks(&op, blocks->dtype, layout);
  op_copy(&op, out, blocks);
  op_clear_absent(&op, layout, out);
  if (op_save(&op, saved, new_backward, NULL, 0)) {
    save_sparse_result(&op, layout, out);
    save_gradient(&op, "blocks", blocks);
  }
  return op_end_sparse(&op, layout, out, y);
}

static void from_dense_backward(op_frame *op, const backward_call *call) {
  const int64_t *times = call->params;
  if (!call->grad[0]) return;
  gk_tensor *copies = op_gradient_copies(op, call->grad[0], *times);
  op_unpack(op, copies, call->dy_layout, call->dy[0], gk_integer(0));
  op_sum_copies(op, call->grad[0], copies);
}

gk_status gk_sparse_from_dense(gk_context *cx, const gk_tensor *x, const gk_layout *layout,
                               gk_sparse **y, gk_saved **saved) {
  op_frame op = op_begin(cx, "sparse.from_dense");
  if (!op_input(&op, "x", x, ALL_TYPES) || !op_layout_input(&op, "layout", layout)) {
    return op_end(&op);
  }
  const gk_tensor *dense = op_matrices(&op, "x", x);
  if (!OP_REQUIRE(
          &op,
          dense->shape.size[1] == layout->host.rows && dense->shape.size[2] == layout->host.cols,
          "x has shape %s, but the layout is %s", SHAPE_TEXT(x->shape), LAYOUT_TEXT(layout))) {
    return op_end(&op);
  }
  int64_t batch = op_batch(&op, "x", dense->shape.size[0], "the layout", layout->host.batch);
  SCOPED_LAYOUT repeated = op_layout_repeat(&op, layout, batch);
  gk_tensor *out = op_blocks(&op, x->dtype, repeated);
  op_pack(&op, repeated, out, dense);
  int64_t times = dense->shape.size[0] == batch ? 1 : batch;
  if (op_save(&op, saved, from_dense_backward, &times, sizeof times)) {
    save_sparse_result(&op, repeated, out);
    save_gradient(&op, "x", x);
  }
  return op_end_sparse(&op, repeated, out, y);
}

static void to_dense_backward(op_frame *op, const backward_call *call) {
  if (!call->grad[0]) return;
  op_pack(op, call->grad_layout[0], call->grad[0], op_contiguous(op, call->dy[0]));
}

gk_status gk_sparse_to_dense(gk_context *cx, const gk_sparse *s, gk_scalar fill, gk_tensor **y,
                             gk_saved **saved) {
  op_frame op = op_begin(cx, "sparse.to_dense");
  if (!op_sparse_input(&op, "s", s, ALL_TYPES)) return op_end(&op);
  const layout_view *v = &s->layout->host;
  gk_tensor *out = op_result(&op, "y", y, s->blocks->dtype, SHAPE(v->batch, v->rows, v->cols));
  op_unpack(&op, out, s->layout, s->blocks, fill);
  if (op_save(&op, saved, to_dense_backward, NULL, 0)) {
    save_result(&op, out);
    save_sparse_gradient(&op, "s", s);
  }
  return op_end(&op);
}

gk_status gk_sparse_to(gk_context *cx, const gk_sparse *s, gk_device device, gk_dtype dtype,
                       gk_sparse **out) {
  op_frame op = op_begin(cx, "to");
  if (!OP_REQUIRE(&op, s, "the sparse tensor is missing")) return op_end(&op);
  gk_tensor *blocks = NULL;
  op_check(&op, gk_to(cx, s->blocks, device, dtype, &blocks));
  return op_end_sparse(&op, s->layout, op_adopt(&op, blocks), out);
}
