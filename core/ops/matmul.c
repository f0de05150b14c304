// Dense batched GEMM on the BLAS, or on the GEMV for a few rows. The forward pass and both
// gradients are one routine, `multiply`, over three stacks of matrices of equal rank. Transposing
// and folding only rearrange sizes and strides, in tensors that live on the C stack and own
// nothing.
//
// No BLAS reads a quantised weight, so there the grouped GEMM, with one group, takes its place.
#include "ops/matmul.h"

#include "ops/gemm/gemm.h"
#include "ops/gemv.h"
#include "ops/groups.h"
#include "ops/saved.h"

typedef struct {
  bool add, tf32, fp8;
  const gk_tensor *bias;  // contiguous, or NULL
} gemm_mode;

// ---- Stacks of matrices ----

static int row_axis(const gk_tensor *t) {
  return t->shape.rank - 2;
}

static int column_axis(const gk_tensor *t) {
  return t->shape.rank - 1;
}

static int64_t rows(const gk_tensor *t) {
  return t->shape.size[row_axis(t)];
}

static int64_t columns(const gk_tensor *t) {
  return t->shape.size[column_axis(t)];
}

static gk_tensor borrow(const gk_tensor *t) {
  gk_tensor view = {.storage = t->storage, .data = t->data, .dtype = t->dtype, .shape = t->shape};
  memcpy(view.stride, t->stride, sizeof view.stride);
  return view;
}

static void insert_axis(gk_tensor *t, int position) {
  for (int axis = t->shape.rank++; axis > position; axis--) {
    t->shape.size[axis] = t->shape.size[axis - 1];
    t->stride[axis] = t->stride[axis - 1];
  }
  t->shape.size[position] = t->stride[position] = 1;
}

static gk_tensor transposed(const gk_tensor *t) {
  gk_tensor view = borrow(t);
  view.shape.size[row_axis(t)] = columns(t);
  view.shape.size[column_axis(t)] = rows(t);
  view.stride[row_axis(t)] = t->stride[column_axis(t)];
  view.stride[column_axis(t)] = t->stride[row_axis(t)];
  return view;
}

// The first element of each matrix.
static gk_tensor corners(const gk_tensor *t) {
  gk_tensor view = borrow(t);
  view.shape.rank -= 2;
  return view;
}

// Moves the batch axes in the bit set `axes` into the axis `into`, as its slower part. The shape of
// `view` is always right; the result says whether its strides are.
static bool fold(const gk_tensor *t, unsigned axes, int into, gk_tensor *view) {
  *view = borrow(t);
  int64_t *size = view->shape.size;
  bool even = true;
  for (int axis = GK_MAX_AXES - 1; axis >= 0; axis--) {
    if (!(axes >> axis & 1) || size[axis] == 1) continue;
    if (size[into] == 1) view->stride[into] = t->stride[axis];
    even = even && t->stride[axis] == view->stride[into] * size[into];
    size[into] *= size[axis];
    size[axis] = 1;
  }
  return even;
}

// The same, by way of a copy where the strides do not allow it.
static gk_tensor folded(op_frame *op, const gk_tensor *t, unsigned axes, int into) {
  gk_tensor view;
  if (fold(t, axes, into, &view)) return view;
  const gk_tensor *copy = op_temporary(op, t->dtype, view.shape);
  if (!copy) return view;
  gk_tensor unfolded = borrow(copy);
  unfolded.shape = t->shape;
  int64_t stride = copy->stride[into] * t->shape.size[into];
  for (int axis = GK_MAX_AXES - 1; axis >= 0; axis--) {
    if (!(axes >> axis & 1)) continue;
    unfolded.stride[axis] = stride;
    stride *= t->shape.size[axis];
  }
  op_copy(op, &unfolded, t);
  return borrow(copy);
}

// ---- The GEMM ----

// The distance between rows, or 0 unless each is contiguous and clear of the next.
static int64_t row_pitch(const gk_tensor *t) {
  if (columns(t) > 1 && t->stride[column_axis(t)] != 1) return 0;
  if (rows(t) == 1) return columns(t);
  return t->stride[row_axis(t)] >= columns(t) ? t->stride[row_axis(t)] : 0;
}

// Replaces `t` by a copy if a BLAS cannot read it where it lies.
static matrix_layout blas_layout(op_frame *op, gk_tensor *t) {
  if (row_pitch(t) > 0) return (matrix_layout){false, row_pitch(t)};
  gk_tensor flipped = transposed(t);
  if (row_pitch(&flipped) > 0) return (matrix_layout){true, row_pitch(&flipped)};
  const gk_tensor *copy = op_contiguous(op, t);
  if (copy) *t = borrow(copy);
  return (matrix_layout){false, columns(t)};
}

// Batch axes that `out` lacks are summed over, so they join K.
static void fold_summed_axes(op_frame *op, const gk_tensor *out, gk_tensor *a, gk_tensor *b) {
  unsigned summed = 0;
  for (int axis = 0; axis < row_axis(out); axis++) {
    if (out->shape.size[axis] == 1 && a->shape.size[axis] > 1) summed |= 1U << axis;
  }
  if (!summed) return;
  *a = folded(op, a, summed, column_axis(a));
  *b = folded(op, b, summed, row_axis(b));
}

// Matrices that are all multiplied by the same b are faster as one tall matrix.
static void fold_shared_axes(gk_tensor *out, gk_tensor *a, const gk_tensor *b) {
  gk_tensor tall;
  if (row_axis(b) == 0 || shape_product(b->shape, 0, row_axis(b)) > 1) return;
  unsigned batch = (1U << row_axis(a)) - 1;
  if (!fold(a, batch, row_axis(a), &tall)) return;
  *a = tall;
  fold(out, batch, row_axis(out), &tall);
  *out = tall;
}

// A few rows times one transposed weight. A shorter K is too little work for the GEMV to gain, and
// a longer one has to be split.
static bool is_gemv(const op_frame *op, const gk_tensor *out, const gk_tensor *weight) {
  return row_count(out) == rows(out) && rows(out) <= GEMV_ROWS && columns(weight) >= 256 &&
         columns(weight) <= 1 << 16 && gemv_suits(op, weight->dtype, rows(out), weight);
}

// `out` is contiguous or, with no bias, the transpose of a tensor that is.
static bool multiply(op_frame *op, gk_tensor out, gk_tensor a, gk_tensor b, gemm_mode mode) {
  if (gk_tensor_numel(&out) == 0) return op_ok(op);
  if (!gk_tensor_is_contiguous(&out)) {
    return multiply(op, transposed(&out), transposed(&b), transposed(&a), mode);
  }
  if (gk_tensor_numel(&a) == 0 && mode.bias) return op_copy(op, &out, mode.bias);
  if (gk_tensor_numel(&a) == 0) return mode.add ? op_ok(op) : op_fill(op, &out, gk_integer(0));
  fold_summed_axes(op, &out, &a, &b);
  fold_shared_axes(&out, &a, &b);
  gk_tensor weight = transposed(&b);
  if (!mode.add && is_gemv(op, &out, &weight)) {
    return op_gemv(op, &out, &a, &weight, mode.bias, &(residual_block){0});
  }
  matrix_layout a_layout = blas_layout(op, &a), b_layout = blas_layout(op, &b);
  gk_tensor starts[] = {corners(&out), corners(&a), corners(&b)};
  return OP_RUN(op, matmul, .batch = WALK(starts[0].shape, &starts[0], &starts[1], &starts[2]),
                .m = rows(&a), .n = columns(&b), .k = columns(&a), .a = a_layout, .b = b_layout,
                .add = mode.add, .tf32 = mode.tf32, .bias = data_or_null(mode.bias));
}

bool op_matmul(op_frame *op, gk_tensor *out, const gk_tensor *a, const gk_tensor *b, bool add) {
  return op_ok(op) && multiply(op, borrow(out), borrow(a), borrow(b), (gemm_mode){.add = add});
}

// `multiply` for one quantised matrix, which has no transposed view. It never adds.
static bool multiply_quantized(op_frame *op, gk_tensor out, gk_tensor a, const gk_tensor *b,
                               bool trans_b, gemm_mode mode) {
  if (!op_ok(op) || gk_tensor_numel(&out) == 0) return op_ok(op);
  if (!gk_tensor_is_contiguous(&out)) {
    const gk_tensor *product = op_temporary(op, out.dtype, out.shape);
    return product && multiply_quantized(op, borrow(product), a, b, trans_b, mode) &&
           op_copy(op, &out, product);
  }
  if (trans_b && row_count(&a) <= GEMV_ROWS && gemv_suits(op, a.dtype, row_count(&a), b)) {
    return op_gemv(op, &out, &a, b, mode.bias, &(residual_block){0});
  }
  gemm_problem p = {op_matrix(op, "the input", &a), op_matrix(op, "the weight", b),
                    output_of(&out)};
  op_set_bias(op, &p.out, mode.bias);
  gemm_kind kind = {out.dtype, trans_b ? FORM_NT : FORM_NN, .tf32 = mode.tf32};
  return op_times_weight(op, kind, (partition){0}, p, &a, b, mode.fp8);
}

// ---- The op ----

// How the caller's tensors, and their gradients, are read as stacks of `rank` axes.
typedef struct {
  bool trans_a, trans_b, tf32;
  bool a_is_vector, b_is_vector;
  int rank;
} matmul_form;

static gk_tensor operand_stack(const gk_tensor *t, int rank, bool transpose) {
  gk_tensor view = borrow(t);
  while (view.shape.rank < rank) insert_axis(&view, 0);
  return transpose ? transposed(&view) : view;
}

static gk_tensor a_stack(const matmul_form *form, const gk_tensor *a) {
  return operand_stack(a, form->rank, form->trans_a && !form->a_is_vector);
}

static gk_tensor b_stack(const matmul_form *form, const gk_tensor *b) {
  return operand_stack(b, form->rank, form->trans_b || form->b_is_vector);
}

static gk_tensor y_stack(const matmul_form *form, const gk_tensor *y) {
  gk_tensor view = borrow(y);
  if (form->a_is_vector) insert_axis(&view, form->rank - 2);
  if (form->b_is_vector) insert_axis(&view, form->rank - 1);
  return view;
}

static bool run_forward(op_frame *op, const matmul_form *form, gk_tensor *y, const gk_tensor *a,
                        const gk_tensor *b, gemm_mode mode) {
  return dtype_is_quantized(b->dtype)
             ? multiply_quantized(op, y_stack(form, y), a_stack(form, a), b, form->trans_b, mode)
             : multiply(op, y_stack(form, y), a_stack(form, a), b_stack(form, b), mode);
}

bool op_linear(op_frame *op, gk_tensor *out, const gk_tensor *x, const gk_tensor *weight,
               const gk_tensor *bias, bool fp8) {
  gemm_mode mode = {.fp8 = fp8, .bias = op_contiguous(op, bias)};
  if (!op_ok(op)) return false;
  matmul_form form = {
      .trans_b = true, .a_is_vector = x->shape.rank == 1, .rank = (int)max64(2, x->shape.rank)};
  return run_forward(op, &form, out, x, weight, mode);
}

// A row of ones times dy, so that this sum too can go into an f32 buffer unrounded.
static void sum_rows(op_frame *op, gk_tensor *out, gk_tensor dy, bool add) {
  gk_shape shape = dy.shape;
  shape.size[column_axis(&dy)] = rows(&dy);
  shape.size[row_axis(&dy)] = 1;
  gk_tensor *ones = op_temporary(op, dy.dtype, shape);
  if (!op_fill(op, ones, gk_integer(1))) return;
  multiply(op, operand_stack(out, shape.rank, false), borrow(ones), dy, (gemm_mode){.add = add});
}

// The same for the grouped GEMM, whose bias need not have the dtype of dy.
static void sum_rows_in_any_dtype(op_frame *op, const grad_slot *dbias, const gk_tensor *dy) {
  gk_tensor sums = operand_stack(dbias->tensor, 2, false);
  const gk_tensor *all =
      op_view(op, op_contiguous(op, dy), 0, SHAPE(row_count(dy), columns(dy)), NULL);
  if (all) op_group_sums(op, &sums, all, NULL, dbias->add);
}

typedef struct {
  const gk_tensor *dy;
  grad_slot da, db, dbias;
  const gk_tensor *a, *b;  // a only if b has a gradient
  matmul_form form;
} matmul_slots;

static void matmul_backward(op_frame *op, void *state) {
  matmul_slots *slots = state;
  const matmul_form *form = &slots->form;
  gk_tensor dy = y_stack(form, slots->dy);
  if (slots->da.tensor && dtype_is_quantized(slots->b->dtype)) {
    multiply_quantized(op, a_stack(form, slots->da.tensor), dy, slots->b, !form->trans_b,
                       (gemm_mode){0});
  } else if (slots->da.tensor) {
    gk_tensor b = b_stack(form, slots->b);
    multiply(op, a_stack(form, slots->da.tensor), dy, transposed(&b),
             (gemm_mode){slots->da.add, form->tf32});
    note_added(op, &slots->da);
  }
  if (slots->db.tensor) {
    gk_tensor a = a_stack(form, slots->a);
    multiply(op, b_stack(form, slots->db.tensor), transposed(&a), dy,
             (gemm_mode){slots->db.add, form->tf32});
    note_added(op, &slots->db);
  }
  if (slots->dbias.tensor && dtype_is_quantized(slots->b->dtype)) {
    sum_rows_in_any_dtype(op, &slots->dbias, &dy);
  } else if (slots->dbias.tensor) {
    sum_rows(op, slots->dbias.tensor, dy, slots->dbias.add);
  }
}

static bool check_axes(op_frame *op, const char *name, const gk_tensor *t) {
  return OP_REQUIRE(op, t->shape.rank > 0, "%s must have at least 1 axis, got shape []", name);
}

static bool check_operands(op_frame *op, const gk_tensor *a, const gk_tensor *b,
                           const gk_matmul_options *o) {
  return op_operands(op, "a", a, "b", b, o->trans_b) && check_axes(op, "a", a) &&
         check_axes(op, "b", b) &&
         OP_REQUIRE(op, !dtype_is_quantized(a->dtype) || !o->trans_a,
                    "a is fp8_rows, so trans_a cannot be set") &&
         OP_REQUIRE(op, !dtype_is_quantized(b->dtype) || b->shape.rank == 2,
                    "b is %s, so it must have 2 axes, got shape %s; gmm takes a stack of weights",
                    gk_dtype_name(b->dtype), SHAPE_TEXT(b->shape));
}

static bool result_shape(op_frame *op, const matmul_form *form, const gk_tensor *a,
                         const gk_tensor *b, gk_shape *shape) {
  gk_tensor left = a_stack(form, a), right = b_stack(form, b);
  if (!OP_REQUIRE(op, columns(&left) == rows(&right),
                  "a %s%s has %" PRId64 " columns, but b %s%s has %" PRId64 " rows",
                  SHAPE_TEXT(a->shape), form->trans_a ? " transposed" : "", columns(&left),
                  SHAPE_TEXT(b->shape), form->trans_b ? " transposed" : "", rows(&right)) ||
      !OP_REQUIRE(op, shape_broadcast(corners(&left).shape, corners(&right).shape, shape),
                  "the batch axes of a %s and b %s do not broadcast", SHAPE_TEXT(a->shape),
                  SHAPE_TEXT(b->shape))) {
    return false;
  }
  if (!form->a_is_vector) shape->size[shape->rank++] = rows(&left);
  if (!form->b_is_vector) shape->size[shape->rank++] = columns(&right);
  return true;
}

static bool check_bias(op_frame *op, const matmul_form *form, const gk_tensor *b,
                       const gk_tensor *bias) {
  if (!bias) return true;
  gk_tensor right = b_stack(form, b);
  return op_input(op, "bias", bias, FLOAT_TYPES) &&
         (dtype_is_quantized(b->dtype) || op_same_dtype(op, "b", b, "bias", bias)) &&
         op_shape(op, "bias", bias, SHAPE(columns(&right)));
}

gk_status gk_matmul_sized(gk_context *cx, const gk_tensor *a, const gk_tensor *b,
                          const gk_matmul_options *options, gk_tensor **y, gk_saved **saved,
                          size_t options_size) {
  op_frame op = op_begin(cx, "matmul");
  gk_matmul_options given = OP_OPTIONS(&op, gk_matmul_options, options, options_size);
  if (!check_operands(&op, a, b, &given)) return op_end(&op);
  matmul_form form = {.trans_a = given.trans_a,
                      .trans_b = given.trans_b,
                      .tf32 = given.tf32,
                      .a_is_vector = a->shape.rank == 1,
                      .b_is_vector = b->shape.rank == 1,
                      .rank = (int)max64(2, max64(a->shape.rank, b->shape.rank))};
  gk_shape shape;
  if (!result_shape(&op, &form, a, b, &shape) || !check_bias(&op, &form, b, given.bias)) {
    return op_end(&op);
  }
  gk_tensor *out = op_result(&op, "y", y, product_dtype(a), shape);
  if (!out) return op_end(&op);
  gemm_mode mode = {.tf32 = form.tf32, .fp8 = given.fp8, .bias = op_contiguous(&op, given.bias)};
  run_forward(&op, &form, out, a, b, mode);
  matmul_slots *slots = op_save(&op, saved, matmul_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    if (dtype_is_quantized(b->dtype)) {
      save_gradient(&op, &slots->da, "a", a);
    } else {
      save_weight_gradient(&op, &slots->da, "a", a);
      save_tensor(&op, &slots->a, "a", a);
    }
    save_weight_gradient(&op, &slots->db, "b", b);
    save_weight_gradient(&op, &slots->dbias, "bias", given.bias);
    save_tensor(&op, &slots->b, "b", b);
    slots->form = form;
  }
  return op_end(&op);
}
