// Layouts from the values of tensors.
#include "layout/builder.h"

const void *op_host_values(op_frame *op, const char *name, const gk_tensor *t, unsigned types) {
  if (!op_ok(op)) return NULL;
  op_frame reading = op_begin(op->cx, op->name);  // its own, since the device is not the op's
  op_check(&reading, refuse_capture(op->cx, "making a layout from a tensor"));
  op_input(&reading, name, t, types);
  if (!op_check(op, op_end(&reading))) return NULL;
  if (tensor_device(t)->backend->is_host && gk_tensor_is_contiguous(t)) return t->data;
  void *values = op_host_memory(op, tensor_bytes(t), 1);
  return values && op_check(op, gk_tensor_read(op->cx, t, values, tensor_bytes(t))) ? values : NULL;
}

typedef struct {
  const char *name;
  const void *values;
  gk_dtype dtype;
  int64_t batch, rows, cols;
  bool is_binary;  // values other than 0 and 1 are refused
} matrices;

static matrices read_matrices(op_frame *op, const char *name, const gk_tensor *t, bool is_binary) {
  const void *values = op_host_values(op, name, t, ALL_TYPES);
  if (!OP_REQUIRE(op, t->shape.rank >= 2, "%s must have at least 2 axes, got shape %s", name,
                  SHAPE_TEXT(t->shape))) {
    return (matrices){0};
  }
  int axis = t->shape.rank - 2;
  return (matrices){.name = name,
                    .values = values,
                    .dtype = t->dtype,
                    .batch = shape_product(t->shape, 0, axis),
                    .rows = t->shape.size[axis],
                    .cols = t->shape.size[axis + 1],
                    .is_binary = is_binary};
}

// An additive mask, of 0 and -inf, would otherwise turn into its opposite.
static bool is_set(op_frame *op, const matrices *m, int64_t batch, int64_t row, int64_t col) {
  double value = load_real(m->values, m->dtype, (batch * m->rows + row) * m->cols + col);
  if (m->is_binary && value != 0 && value != 1) {
    op_fail(op, GK_ERROR_DATA, "%s must hold only 0 and 1, got %g", m->name, value);
  }
  return value != 0;
}

// Reads the non-zero elements of a square of side `side`, and returns whether there are any.
static bool scan_square(op_frame *op, const matrices *m, block_place p, int64_t side,
                        bit_row *bits) {
  int64_t top = p.row * side, left = p.col * side, width = min64(side, m->cols - left);
  bool any = false;
  for (int64_t i = 0; i < min64(side, m->rows - top); i++) {
    bit_row row = 0;
    for (int64_t j = width - 1; j >= 0; j--)
      row = row << 1 | is_set(op, m, p.batch, top + i, left + j);
    bits[i] = row;
    any |= row != 0;
  }
  return any;
}

typedef enum { PER_BLOCK, PER_ELEMENT, DENSE } tensor_role;

static gk_status scan(op_frame *op, const char *name, const gk_tensor *t, int64_t block_size,
                      tensor_role role, gk_layout **out) {
  op_block_size(op, block_size);
  matrices m = read_matrices(op, name, t, role != DENSE);
  int64_t side = role == PER_BLOCK ? 1 : block_size, scale = role == PER_BLOCK ? block_size : 1;
  if (!OP_REQUIRE(op, max64(m.rows, m.cols) <= INT32_MAX / scale,
                  "%s of shape %s is too large for a layout", name, SHAPE_TEXT(t->shape))) {
    return op_end(op);
  }
  layout_builder b =
      builder_begin(op, (gk_layout_shape){m.batch, m.rows * scale, m.cols * scale, block_size});
  bit_row bits[MAX_BLOCK];
  FOR_EACH_PLACE(op, &b.view, p) {
    if (!scan_square(op, &m, p, side, bits)) continue;
    builder_add(op, &b, p.batch, p.row, p.col, role == PER_ELEMENT ? bits : NULL);
  }
  return op_end_layout(op, builder_end(op, &b), out);
}

gk_status gk_layout_from_blocks(gk_context *cx, const gk_tensor *grid, int64_t block_size,
                                gk_layout **out) {
  op_frame op = op_begin(cx, "layout.from_blocks");
  return scan(&op, "grid", grid, block_size, PER_BLOCK, out);
}

gk_status gk_layout_from_mask(gk_context *cx, const gk_tensor *mask, int64_t block_size,
                              gk_layout **out) {
  op_frame op = op_begin(cx, "layout.from_mask");
  return scan(&op, "mask", mask, block_size, PER_ELEMENT, out);
}

gk_status gk_layout_from_dense(gk_context *cx, const gk_tensor *x, int64_t block_size,
                               gk_layout **out) {
  op_frame op = op_begin(cx, "layout.from_dense");
  return scan(&op, "x", x, block_size, DENSE, out);
}
