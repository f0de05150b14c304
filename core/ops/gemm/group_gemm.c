// A list of independent GEMMs, each with its own shapes, in one launch.
#include "ops/gemm/gemm.h"
#include "ops/groups.h"
#include "ops/saved.h"

// With `concat`, the first problem's dy and raw hold the columns of all, and the others have no dy.
typedef struct {
  const gk_tensor *dy;
  grad_slot da, db, dbias;
  const gk_tensor *a, *b;
  const gk_tensor *raw;  // the activation's input
} problem_slots;

typedef struct {
  gk_activation act;
  bool tf32;
  int count;
  problem_slots problem[];
} group_gemm_slots;

// Room for `capacity` GEMMs.
static gemm_list_args new_list(op_frame *op, gemm_kind kind, int capacity) {
  return (gemm_list_args){kind, op_host_memory(op, (size_t)capacity, sizeof(gemm_problem)), 0};
}

static void append(op_frame *op, gemm_list_args *list, gemm_problem p) {
  bool has_output = p.out.n > 0 && (list->kind.form == FORM_TN ? p.a.cols : p.a.rows) > 0;
  if (op_ok(op) && has_output) list->problems[list->count++] = p;
}

static void run_list(op_frame *op, const gemm_list_args *list) {
  if (list->count > 0) OP_RUN_ARGS(op, gemm_list, list);
}

// The columns of `t` that belong to a problem with N columns, after the `first` of the others.
static const gk_tensor *columns_of(op_frame *op, const gk_tensor *t, int64_t first, int64_t n) {
  return t ? op_view(op, t, first * t->stride[1], SHAPE(t->shape.size[0], n), t->stride) : NULL;
}

// A column of ones, as long as the longest problem that wants a bias gradient. That gradient is the
// GEMM ones^T dy, so it joins the list and needs no launch of its own. The pitch is one that TMA
// can load.
static matrix ones_for_bias(op_frame *op, const group_gemm_slots *slots, gk_dtype dtype) {
  int64_t rows = -1, pitch = 8;
  for (int i = 0; i < slots->count; i++) {
    const problem_slots *p = &slots->problem[i];
    if (p->dbias.tensor) rows = max64(rows, p->a->shape.size[0]);
  }
  gk_tensor *ones = rows < 0 ? NULL : op_temporary(op, dtype, SHAPE(rows, pitch));
  if (ones) op_fill(op, ones, gk_real(1));
  return (matrix){data_or_null(ones), pitch, 0, 1};
}

static void group_gemm_backward(op_frame *op, void *state) {
  const group_gemm_slots *slots = state;
  int count = slots->count;
  gk_dtype dtype = slots->problem[0].a->dtype;
  gemm_list_args inputs = new_list(op, (gemm_kind){dtype, FORM_NN, .tf32 = slots->tf32}, count);
  gemm_kind written = {dtype, FORM_TN, EPILOGUE_STORE, .tf32 = slots->tf32};
  gemm_kind added = {dtype, FORM_TN, EPILOGUE_ADD, .tf32 = slots->tf32};
  gemm_list_args weights[2] = {new_list(op, written, 2 * count), new_list(op, added, 2 * count)};
  matrix ones = ones_for_bias(op, slots, dtype);

  const gk_tensor *dz = NULL;
  int64_t first = 0;
  for (int i = 0; i < count && op_ok(op); i++) {
    const problem_slots *p = &slots->problem[i];
    const gk_tensor *a = p->a, *b = p->b;
    if (p->dy) {
      dz = op_before_activation(op, slots->act, p->dy, p->raw);
      dz = op_dense_rows(op, dz);
      first = 0;
    }
    const gk_tensor *own = columns_of(op, dz, first, b->shape.size[0]);
    first += b->shape.size[0];
    matrix own_rows = op_matrix(op, "dy", own);
    gk_tensor *da = p->da.tensor, *db = p->db.tensor, *dbias = p->dbias.tensor;
    bool adds_bias = p->dbias.add;

    if (da) append(op, &inputs, (gemm_problem){own_rows, op_matrix(op, "b", b), output_of(da)});
    if (db) {
      append(op, &weights[p->db.add],
             (gemm_problem){own_rows, op_matrix(op, "a", a), output_of(db)});
    }
    if (dbias && (adds_bias || dbias->dtype == dtype)) {
      ones.rows = own_rows.rows;
      append(op, &weights[adds_bias], (gemm_problem){ones, own_rows, output_of(dbias)});
    } else if (dbias) {
      op_group_sums(op, op_view(op, dbias, 0, SHAPE(1, own_rows.cols), NULL), own, NULL, false);
    }
  }
  run_list(op, &inputs);
  run_list(op, &weights[0]);
  run_list(op, &weights[1]);
}

static bool check_problem(op_frame *op, const gk_problem *p, const gk_problem *first, bool concat) {
  return op_input(op, "a", p->a, FLOAT_TYPES) && op_input(op, "b", p->b, FLOAT_TYPES) &&
         op_optional(op, "bias", p->bias, FLOAT_TYPES) && op_same_dtype(op, "a", p->a, "b", p->b) &&
         op_same_dtype(op, "the first a", first->a, "a", p->a) && op_rank(op, "a", p->a, 2) &&
         op_rank(op, "b", p->b, 2) &&
         OP_REQUIRE(op, p->a->shape.size[1] == p->b->shape.size[1],
                    "a must be [M, K] and b [N, K], got %s and %s", SHAPE_TEXT(p->a->shape),
                    SHAPE_TEXT(p->b->shape)) &&
         (!p->bias || op_shape(op, "bias", p->bias, SHAPE(p->b->shape.size[0]))) &&
         OP_REQUIRE(op, !concat || p->a->shape.size[0] == first->a->shape.size[0],
                    "concat needs one M, but the first a has shape %s and a has %s",
                    SHAPE_TEXT(first->a->shape), SHAPE_TEXT(p->a->shape));
}

// Also gives the sum of all N.
static bool check_problems(op_frame *op, const gk_problem *problems, int count, bool concat,
                           int64_t *width) {
  if (!OP_REQUIRE(op, problems, "problems is missing") ||
      !OP_REQUIRE(op, count >= 1 && count <= GK_MAX_PROBLEMS,
                  "there must be 1 to %d problems, got %d", GK_MAX_PROBLEMS, count)) {
    return false;
  }
  for (int i = 0; i < count; i++) {
    if (!check_problem(op, &problems[i], problems, concat)) {
      context_fail(op->cx, op->status, "%s, in problem %d of %d", op->cx->message, i + 1, count);
      return false;
    }
    *width += min64(problems[i].b->shape.size[0], INT32_MAX);
  }
  return true;
}

static void save_problem(op_frame *op, problem_slots *slots, const gk_problem *p,
                         const gk_tensor *raw) {
  save_gradient(op, &slots->da, "a", p->a);
  save_weight_gradient(op, &slots->db, "b", p->b);
  save_weight_gradient(op, &slots->dbias, "bias", p->bias);
  save_tensor(op, &slots->a, "a", p->a);
  save_tensor(op, &slots->b, "b", p->b);
  save_tensor(op, &slots->raw, "the activation's input", raw);
}

gk_status gk_group_gemm_sized(gk_context *cx, const gk_problem *problems, int count,
                              const gk_group_gemm_options *options, gk_tensor **y, gk_saved **saved,
                              size_t options_size) {
  op_frame op = op_begin(cx, "group_gemm");
  gk_group_gemm_options o = OP_OPTIONS(&op, gk_group_gemm_options, options, options_size);
  int64_t width = 0;
  if (!op_activation(&op, o.act) || !check_problems(&op, problems, count, o.concat, &width)) {
    return op_end(&op);
  }
  gk_dtype dtype = problems->a->dtype;
  gemm_list_args list =
      new_list(&op, (gemm_kind){dtype, FORM_NT, .act = o.act, .tf32 = o.tf32}, count);
  group_gemm_slots *slots = op_save(&op, saved, group_gemm_backward,
                                    sizeof *slots + (size_t)count * sizeof *slots->problem);
  if (slots) *slots = (group_gemm_slots){o.act, o.tf32, count};

  gk_tensor *out = NULL, *raw = NULL;
  int64_t first = 0;
  for (int i = 0; i < count && op_ok(&op); i++) {
    const gk_problem *problem = &problems[i];
    gemm_problem p = {op_matrix(&op, "a", problem->a), op_matrix(&op, "b", problem->b)};
    if (i == 0 || !o.concat) {
      gk_shape shape = SHAPE(p.a.rows, o.concat ? width : p.b.rows);
      out = op_result(&op, "y", y ? &y[i] : NULL, dtype, shape);
      raw = slots && o.act != GK_ACT_NONE ? op_temporary(&op, dtype, shape) : NULL;
      first = 0;
      if (slots) save_result(&op, &slots->problem[i].dy, out);
    }
    if (!out) break;
    p.out = (gemm_output){.data = element_at(out->data, dtype, first),
                          .raw = raw ? element_at(raw->data, dtype, first) : NULL,
                          .pitch = out->shape.size[1],
                          .n = p.b.rows};
    first += p.b.rows;
    op_set_bias(&op, &p.out, problem->bias);
    append(&op, &list, p);
    if (slots) save_problem(&op, &slots->problem[i], problem, raw);
  }
  run_list(&op, &list);
  return op_end(&op);
}
