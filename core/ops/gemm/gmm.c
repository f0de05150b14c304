// Grouped GEMM: each group of consecutive rows is multiplied by its own weight matrix.
#include "layout/groups.h"
#include "ops/gemm/gemm.h"
#include "ops/groups.h"
#include "ops/saved.h"

typedef struct {
  const gk_tensor *dy;
  grad_slot dx, dw, dbias;
  const gk_tensor *x, *w;  // x only if w has a gradient
  const gk_tensor *raw;    // the activation's input
  partition groups;
  bool trans_b, tf32;
  gk_activation act;
} gmm_slots;

static void gmm_backward(op_frame *op, void *state) {
  gmm_slots *slots = state;
  gk_dtype dtype = slots->dy->dtype;
  partition groups = slots->groups;
  const gk_tensor *dz =
      op_dense_rows(op, op_before_activation(op, slots->act, slots->dy, slots->raw));
  matrix dz_rows = op_matrix(op, "dy", dz);

  if (slots->dx.tensor) {
    gemm_problem p = {dz_rows, op_matrix(op, "w", slots->w), output_of(slots->dx.tensor)};
    gemm_kind kind = {dtype, slots->trans_b ? FORM_NN : FORM_NT, .tf32 = slots->tf32};
    op_grouped_gemm(op, kind, groups, p, formats_of(NULL, slots->w, NULL));
  }
  if (slots->dw.tensor) {
    matrix x = op_matrix(op, "x", slots->x);
    op_weight_gradient(op, dtype, groups, slots->trans_b ? dz_rows : x,
                       slots->trans_b ? x : dz_rows, slots->dw.tensor, slots->dw.add, slots->tf32);
    note_added(op, &slots->dw);
  }
  if (slots->dbias.tensor) {
    op_group_sums(op, slots->dbias.tensor, dz, groups.offsets, slots->dbias.add);
  }
}

static bool check_operands(op_frame *op, const gk_tensor *x, const gk_tensor *w,
                           const gk_gmm_options *o) {
  if (!op_operands(op, "x", x, "w", w, o->trans_b) ||
      !op_optional(op, "bias", o->bias, FLOAT_TYPES) || !op_rank(op, "x", x, 2) ||
      !op_rank(op, "w", w, 3) || !op_activation(op, o->act)) {
    return false;
  }
  const int64_t *size = w->shape.size;
  return OP_REQUIRE(op, x->shape.size[1] == size[o->trans_b ? 2 : 1],
                    "x has shape %s, so w must be %s with K = %" PRId64 ", got %s",
                    SHAPE_TEXT(x->shape), o->trans_b ? "[G, N, K]" : "[G, K, N]", x->shape.size[1],
                    SHAPE_TEXT(w->shape)) &&
         (!o->bias || op_shape(op, "bias", o->bias, SHAPE(size[0], size[o->trans_b ? 1 : 2])));
}

static bool check_count(op_frame *op, int64_t count, const gk_tensor *w) {
  return OP_REQUIRE(op, count == w->shape.size[0],
                    "sizes has length %" PRId64 ", but w has shape %s", count,
                    SHAPE_TEXT(w->shape));
}

static bool read_sizes(op_frame *op, gk_sizes sizes, int64_t rows, const gk_tensor *w,
                       partition *out) {
  if (sizes.tensor) {
    return op_rank(op, "sizes", sizes.tensor, 1) &&
           check_count(op, sizes.tensor->shape.size[0], w) &&
           op_partition(op, sizes.tensor, rows, out);
  }
  if (!sizes.groups) {
    return OP_REQUIRE(op, sizes.array || sizes.count == 0, "sizes is missing") &&
           check_count(op, sizes.count, w) &&
           op_partition_array(op, sizes.array, sizes.count, rows, out);
  }
  sorted_ids sorted;
  if (!op_groups(op, sizes.groups, &sorted)) return false;
  *out = sorted.partition;
  return check_count(op, sorted.sizes->shape.size[0], w) &&
         OP_REQUIRE(op, sorted.order->shape.size[0] == rows,
                    "sizes add up to %" PRId64 ", but there are %" PRId64 " rows",
                    sorted.order->shape.size[0], rows);
}

gk_status gk_gmm_sized(gk_context *cx, const gk_tensor *x, const gk_tensor *w, gk_sizes sizes,
                       const gk_gmm_options *options, gk_tensor **y, gk_saved **saved,
                       size_t options_size) {
  op_frame op = op_begin(cx, "gmm");
  gk_gmm_options o = OP_OPTIONS(&op, gk_gmm_options, options, options_size);
  partition groups;
  if (!check_operands(&op, x, w, &o) || !read_sizes(&op, sizes, x->shape.size[0], w, &groups)) {
    return op_end(&op);
  }
  gemm_problem p = {op_matrix(&op, "x", x), op_matrix(&op, "w", w)};
  gk_shape shape = SHAPE(x->shape.size[0], w->shape.size[o.trans_b ? 1 : 2]);
  gk_dtype dtype = product_dtype(x);
  gk_tensor *out = op_result(&op, "y", y, dtype, shape);
  gk_tensor *raw = saved && o.act != GK_ACT_NONE ? op_temporary(&op, dtype, shape) : NULL;
  p.out = output_of(out);
  p.out.raw = data_or_null(raw);
  op_set_bias(&op, &p.out, o.bias);
  gemm_kind kind = {dtype, o.trans_b ? FORM_NT : FORM_NN, EPILOGUE_STORE, o.act, .tf32 = o.tf32};
  op_times_weight(&op, kind, groups, p, x, w, o.fp8);

  gmm_slots *slots = op_save(&op, saved, gmm_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_gradient(&op, &slots->dx, "x", x);
    save_weight_gradient(&op, &slots->dw, "w", w);
    save_weight_gradient(&op, &slots->dbias, "bias", o.bias);
    save_tensor(&op, &slots->x, "x", dtype_is_quantized(w->dtype) ? NULL : x);
    save_tensor(&op, &slots->w, "w", w);
    save_tensor(&op, &slots->raw, "the activation's input", raw);
    save_tensor(&op, &slots->groups.offsets, "sizes", groups.offsets);
    save_tensor(&op, &slots->groups.by_size, "sizes", groups.by_size);
    slots->trans_b = o.trans_b;
    slots->tf32 = o.tf32;
    slots->act = o.act;
  }
  return op_end(&op);
}
