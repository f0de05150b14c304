// Elementwise ops on the present elements of sparse tensors. Each is the dense op on the packed
// blocks, after which the absent elements are set back to 0; so is its backward.
#include "ops/elementwise/elementwise.h"
#include "ops/sparse/sparse.h"

#define MAX_OPERANDS 3

// One call. The operands that can have a gradient come first.
typedef struct {
  int count, differentiable;
  const char *name[MAX_OPERANDS];
  gk_sparse_operand operand[MAX_OPERANDS];

  // A dense argument, or NULL. Operand `dense_side` is its values on the layout.
  const gk_tensor *dense;
  int dense_side;
  gk_shape folded;

  gk_layout *layout;  // the result's
  gk_operand packed[MAX_OPERANDS];
  gk_tensor *result;  // these two come from the dense op
  gk_saved *inner;
} mapping;

// ---- Operands ----

static int64_t declare_operands(op_frame *op, const mapping *m) {
  const char *source = NULL;
  int64_t batch = 1;
  for (int i = 0; i < m->count; i++) {
    const gk_sparse *s = m->operand[i].sparse;
    if (!s || !op_sparse_input(op, m->name[i], s, ALL_TYPES)) continue;
    batch = op_batch(op, source, batch, m->name[i], s->layout->host.batch);
    if (!source || s->layout->host.batch != 1) source = m->name[i];
  }
  if (!source) op_fail(op, GK_ERROR_ARGUMENT, "no operand is a sparse tensor");
  return batch;
}

// Sets the result's layout. Returns whether some operand has to be repeated to fit it.
static bool match_layouts(op_frame *op, mapping *m, int64_t batch) {
  const char *source = NULL;
  bool repeats = false;
  for (int i = 0; i < m->count && op_ok(op); i++) {
    const gk_sparse *s = m->operand[i].sparse;
    if (!s) continue;
    repeats |= s->layout->host.batch != batch;
    SCOPED_LAYOUT own = op_layout_repeat(op, s->layout, batch);
    if (source) {
      op_same_layout(op, source, m->layout, m->name[i], own);
    } else {
      source = m->name[i];
      m->layout = gk_layout_retain(own);
    }
  }
  return repeats;
}

// The blocks become [1, all] or, if an operand is repeated, [batch, entry], which broadcasts.
static bool prepare(op_frame *op, mapping *m) {
  bool repeats = match_layouts(op, m, declare_operands(op, m));
  for (int i = 0; i < m->count && op_ok(op); i++) {
    const gk_sparse *s = m->operand[i].sparse;
    m->packed[i].number = m->operand[i].number;
    if (!s) continue;
    int64_t entries = repeats ? s->layout->host.batch : 1;
    int64_t size = m->layout->host.count > 0 ? gk_tensor_numel(s->blocks) / entries : 0;
    m->packed[i].tensor = op_view(op, s->blocks, 0, SHAPE(entries, size), NULL);
  }
  return op_ok(op);
}

// ---- Results and gradients ----

typedef struct {
  sparse_dy dy;
  grad_slot grad[MAX_OPERANDS];
  int count;  // of the gradients
  const gk_saved *inner;
  gk_shape result, operand[MAX_OPERANDS];  // as the dense op saw them
  gk_dtype dtype[MAX_OPERANDS];
  int dense_side;  // or -1
  gk_shape folded;
} mapping_slots;

static void mapping_backward(op_frame *op, void *state) {
  const mapping_slots *slots = state;
  const gk_tensor *dy = op_view(op, slots->dy.blocks, 0, slots->result, NULL);
  gk_grad grads[MAX_OPERANDS] = {0};
  gk_tensor *packed[MAX_OPERANDS] = {0};
  for (int i = 0; i < slots->count && op_ok(op); i++) {
    gk_tensor *grad = slots->grad[i].tensor;
    if (grad && i == slots->dense_side) grad = op_blocks(op, GK_F32, slots->dy.layout);
    packed[i] = grad;
    if (grad && gk_tensor_numel(dy) > 0) {
      grads[i].tensor = op_view(op, grad, 0, slots->operand[i], NULL);
      // Only by adding does the dense op give a gradient that is wider than its operand.
      if (grad->dtype != slots->dtype[i] && op_fill(op, grad, gk_integer(0))) {
        grads[i].mode = GK_GRAD_ADD;
      }
      continue;
    }
    grads[i].mode = GK_GRAD_SKIP;
    if (grad) op_fill(op, grad, gk_integer(0));
  }
  if (op_ok(op)) op_check(op, gk_backward(op->cx, slots->inner, &dy, 1, grads, slots->count));
  for (int i = 0; i < slots->count; i++) {
    grad_slot grad = slots->grad[i];
    if (!packed[i]) continue;
    op_clear_absent(op, grad.layout ? grad.layout : slots->dy.layout, packed[i]);
    if (!grad.layout) op_unspread(op, grad.tensor, slots->folded, slots->dy.layout, packed[i]);
  }
}

static void save_mapping(op_frame *op, mapping *m, const gk_tensor *blocks, gk_saved **saved) {
  mapping_slots *slots = op_save(op, saved, mapping_backward, sizeof *slots);
  if (!slots) return;
  slots->count = m->differentiable;
  slots->result = m->result->shape;
  slots->dense_side = m->dense ? m->dense_side : -1;
  slots->folded = m->folded;
  save_inner(op, &slots->inner, &m->inner);
  save_f32_support(op, F32_GRADIENTS_AND_DY);
  save_sparse_result(op, &slots->dy, m->layout, blocks);
  for (int i = 0; i < m->differentiable; i++) {
    if (m->packed[i].tensor) {
      slots->operand[i] = m->packed[i].tensor->shape;
      slots->dtype[i] = m->packed[i].tensor->dtype;
    }
    bool is_real = dtype_is_real(blocks->dtype);
    if (i == slots->dense_side) {
      save_gradient(op, &slots->grad[i], m->name[i], is_real ? m->dense : NULL);
    } else {
      save_sparse_gradient(op, &slots->grad[i], m->name[i], is_real ? m->operand[i].sparse : NULL);
    }
  }
}

static gk_status finish(op_frame *op, mapping *m, gk_sparse **y, gk_saved **saved) {
  SCOPED_LAYOUT layout = m->layout;
  gk_tensor *blocks = NULL;
  if (m->result) blocks = op_view(op, op_adopt(op, m->result), 0, blocks_shape(layout), NULL);
  if (blocks && op_clear_absent(op, layout, blocks)) save_mapping(op, m, blocks, saved);
  gk_saved_release(m->inner);
  return op_end_sparse(op, layout, blocks, y);
}

// ---- The ops ----

#define NAME(name, which) [which] = "sparse." #name,

gk_status gk_sparse_unary(gk_context *cx, gk_unary_op which, const gk_sparse *s, gk_sparse **y,
                          gk_saved **saved) {
  static const char *const names[] = {NAME(gelu, GK_GELU_TANH) GK_UNARY_OPS(NAME)
                                          GK_UNARY_OPS_WITHOUT_BACKWARD(NAME)};
  if ((size_t)which >= sizeof names / sizeof *names) {
    return context_fail(cx, GK_ERROR_ARGUMENT, "there is no unary op %d", (int)which);
  }
  op_frame op = op_begin(cx, names[which]);
  mapping m = {1, 1, {"s"}, {{s}}};
  if (prepare(&op, &m)) {
    op_check(&op, gk_unary(cx, which, m.packed[0].tensor, &m.result, saved ? &m.inner : NULL));
  }
  return finish(&op, &m, y, saved);
}

// An integer divisor with 1 for its absent elements, since a 0 would be reported.
static const gk_tensor *safe_divisor(op_frame *op, const gk_sparse *s, const gk_tensor *packed) {
  if (!s || dtype_is_real(packed->dtype) || s->layout->host.masks == 0) return packed;
  gk_tensor *divisor = op_blocks(op, packed->dtype, s->layout);
  op_fill(op, divisor, gk_integer(1));
  op_clear_absent(op, s->layout, divisor);
  OP_MAP(op, INTEGER_WHERE, divisor, {divisor}, {s->blocks}, {NULL, gk_integer(1)});
  return op_view(op, divisor, 0, packed->shape, NULL);
}

static gk_status binary(op_frame *op, gk_binary_op which, mapping *m, gk_sparse **y,
                        gk_saved **saved) {
  if (op_ok(op) && prepare(op, m) && (which == GK_IDIV || which == GK_MOD)) {
    m->packed[1].tensor = safe_divisor(op, m->operand[1].sparse, m->packed[1].tensor);
  }
  if (op_ok(op)) {
    op_check(op, gk_binary(op->cx, which, m->packed[0], m->packed[1], &m->result,
                           saved ? &m->inner : NULL));
  }
  return finish(op, m, y, saved);
}

static const char *const BINARY_NAMES[] = {GK_BINARY_OPS(NAME)
                                               GK_BINARY_OPS_WITHOUT_BACKWARD(NAME)};

static gk_status check_binary(gk_context *cx, gk_binary_op which) {
  if ((size_t)which < sizeof BINARY_NAMES / sizeof *BINARY_NAMES) return GK_OK;
  return context_fail(cx, GK_ERROR_ARGUMENT, "there is no binary op %d", (int)which);
}

gk_status gk_sparse_binary(gk_context *cx, gk_binary_op which, gk_sparse_operand a,
                           gk_sparse_operand b, gk_sparse **y, gk_saved **saved) {
  if (check_binary(cx, which) != GK_OK) return GK_ERROR_ARGUMENT;
  op_frame op = op_begin(cx, BINARY_NAMES[which]);
  return binary(&op, which, &(mapping){2, 2, {"a", "b"}, {a, b}}, y, saved);
}

// `m` has the names and the dense argument.
static gk_status with_dense(op_frame *op, gk_binary_op which, mapping m, const gk_sparse *s,
                            bool per_row, gk_sparse **y, gk_saved **saved) {
  const char *s_name = m.name[!m.dense_side], *dense_name = m.name[m.dense_side];
  if (!op_sparse_input(op, s_name, s, ALL_TYPES) ||
      !op_arithmetic_input(op, dense_name, m.dense, ARITHMETIC_TYPES) ||
      !op_broadcast_shape(op, dense_name, m.dense, per_row, s->layout, &m.folded)) {
    return op_end(op);
  }
  int64_t batch = op_batch(op, s_name, s->layout->host.batch, dense_name, m.folded.size[0]);
  SCOPED_LAYOUT layout = op_layout_repeat(op, s->layout, batch);
  SCOPED_SPARSE spread = op_spread(op, m.dense, m.folded, layout);
  m.operand[m.dense_side].sparse = spread;
  m.operand[!m.dense_side].sparse = s;
  return binary(op, which, &m, y, saved);
}

gk_status gk_sparse_binary_dense(gk_context *cx, gk_binary_op which, const gk_sparse *s,
                                 const gk_tensor *dense, bool dense_first, gk_sparse **y,
                                 gk_saved **saved) {
  if (check_binary(cx, which) != GK_OK) return GK_ERROR_ARGUMENT;
  op_frame op = op_begin(cx, BINARY_NAMES[which]);
  mapping m = {2, 2, {"a", "b"}, .dense = dense, .dense_side = !dense_first};
  return with_dense(&op, which, m, s, false, y, saved);
}

gk_status gk_sparse_row_mul(gk_context *cx, const gk_sparse *s, const gk_tensor *v, gk_sparse **y,
                            gk_saved **saved) {
  op_frame op = op_begin(cx, "sparse.row_mul");
  mapping m = {2, 2, {"s", "v"}, .dense = v, .dense_side = 1};
  return with_dense(&op, GK_MUL, m, s, true, y, saved);
}

gk_status gk_sparse_row_div(gk_context *cx, const gk_sparse *s, const gk_tensor *v, gk_sparse **y,
                            gk_saved **saved) {
  op_frame op = op_begin(cx, "sparse.row_div");
  mapping m = {2, 2, {"s", "v"}, .dense = v, .dense_side = 1};
  return with_dense(&op, GK_DIV, m, s, true, y, saved);
}

gk_status gk_sparse_where(gk_context *cx, const gk_sparse *mask, gk_sparse_operand a,
                          gk_sparse_operand b, gk_sparse **y, gk_saved **saved) {
  op_frame op = op_begin(cx, "sparse.where");
  mapping m = {3, 2, {"a", "b", "mask"}, {a, b, {mask}}};
  if (OP_REQUIRE(&op, mask, "mask is missing") && prepare(&op, &m)) {
    op_check(&op, gk_where(cx, m.packed[2].tensor, m.packed[0], m.packed[1], &m.result,
                           saved ? &m.inner : NULL));
  }
  return finish(&op, &m, y, saved);
}

gk_status gk_sparse_cast(gk_context *cx, const gk_sparse *s, gk_dtype dtype, gk_sparse **y,
                         gk_saved **saved) {
  op_frame op = op_begin(cx, "sparse.cast");
  mapping m = {1, 1, {"s"}, {{s}}};
  if (prepare(&op, &m)) {
    op_check(&op, gk_cast(cx, m.packed[0].tensor, dtype, &m.result, saved ? &m.inner : NULL));
  }
  return finish(&op, &m, y, saved);
}
