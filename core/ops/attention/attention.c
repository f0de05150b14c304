// Fused attention: its checks and its forward pass.
#include <float.h>

#include "ops/attention/pass.h"

// ---- Checks ----

static bool check_head_size(op_frame *op, const char *name, const gk_tensor *t) {
  return OP_REQUIRE(op, t->shape.size[DIM] <= MAX_HEAD_SIZE,
                    "the head size of %s is %" PRId64 ", but the most is %d", name,
                    t->shape.size[DIM], MAX_HEAD_SIZE);
}

bool check_heads(op_frame *op, const gk_tensor *q, const char *k_name, const gk_tensor *k,
                 const char *v_name, const gk_tensor *v) {
  int64_t heads = q->shape.size[HEADS], kv_heads = k->shape.size[HEADS];
  return OP_REQUIRE(op, kv_heads > 0 ? heads % kv_heads == 0 : heads == 0,
                    "the %" PRId64 " heads of %s do not divide the %" PRId64 " heads of q",
                    kv_heads, k_name, heads) &&
         check_head_size(op, "q", q) && check_head_size(op, v_name, v);
}

bool check_attention_inputs(op_frame *op, const gk_tensor *q, const gk_tensor *k,
                            const gk_tensor *v) {
  if (!op_input(op, "q", q, FLOAT_TYPES) || !op_input(op, "k", k, FLOAT_TYPES) ||
      !op_input(op, "v", v, FLOAT_TYPES) || !op_rank(op, "q", q, 4) || !op_rank(op, "k", k, 4) ||
      !op_rank(op, "v", v, 4)) {
    return false;
  }
  const int64_t *size = q->shape.size;
  op_same_dtype(op, "q", q, "k", k);
  op_same_dtype(op, "q", q, "v", v);
  OP_REQUIRE(op, k->shape.size[BATCH] == size[BATCH] && k->shape.size[DIM] == size[DIM],
             "q is %s, but k is %s: the batch and the head size must agree", SHAPE_TEXT(q->shape),
             SHAPE_TEXT(k->shape));
  op_shape(op, "v", v, with_dim(k->shape, v->shape.size[DIM]));
  check_heads(op, q, "k", k, "v", v);
  OP_REQUIRE(op, max64(size[ROWS], k->shape.size[ROWS]) <= INT32_MAX,
             "q is %s and k is %s, but neither may have more than %d rows", SHAPE_TEXT(q->shape),
             SHAPE_TEXT(k->shape), INT32_MAX);
  return OP_REQUIRE(op, max64(size[HEADS], 1) <= INT32_MAX / max64(size[BATCH], 1),
                    "q is %s, but the batch times the heads may not exceed %d",
                    SHAPE_TEXT(q->shape), INT32_MAX);
}

static bool check_size(op_frame *op, const attention_args *a, const char *name,
                       const gk_layout *layout) {
  return OP_REQUIRE(op, layout->host.rows == a->rows && layout->host.cols == a->cols,
                    "there are %d queries and %d keys, but the %s is %s", a->rows, a->cols, name,
                    LAYOUT_TEXT(layout));
}

// A sparse bias is known to lie on the layout only once that is on the host.
static bool check_layouts(op_frame *op, const attention_args *a, const gk_layout **given,
                          const gk_sparse *bias) {
  if (*given && !(bias ? op_layout_input : op_device_layout_input)(op, "layout", given)) {
    return false;
  }
  const gk_layout *layout = *given;
  if (layout && !check_size(op, a, "layout", layout)) return false;
  if (!bias) return true;
  if (!op_sparse_input(op, "bias", bias, TYPE(a->dtype) | TYPE(GK_F32))) return false;
  int64_t batch = bias->layout->host.batch;
  if (!layout) {
    __int128 absent = (__int128)batch * a->rows * a->cols - bias->layout->elements;
    return check_size(op, a, "bias", bias->layout) &&
           OP_REQUIRE(op, absent == 0,
                      "with no layout, bias must have every element, but it has %" PRId64
                      " of %s: pass its layout to attend to those alone",
                      bias->layout->elements, LAYOUT_TEXT(bias->layout));
  }
  SCOPED_LAYOUT repeated =
      op_layout_repeat(op, layout, layout->host.batch == 1 ? batch : layout->host.batch);
  return op_same_layout(op, "bias", bias->layout, "the attention", repeated);
}

// To a program that was compiled against 0.1, a NULL layout is one that it has failed to make.
static bool check_null_layout(op_frame *op, const gk_layout *layout, size_t options_size) {
  size_t first_size = offsetof(gk_attention_options, per) + sizeof(gk_attention_per);
  return OP_REQUIRE(op, layout || options_size != first_size, "layout is missing");
}

static bool assign_entries(op_frame *op, attention_args *a, const char *owner, int32_t entries,
                           gk_attention_per per) {
  if (!OP_REQUIRE(op, per == GK_PER_HEAD || per == GK_PER_BATCH || per == GK_PER_KV_HEAD,
                  "per must be GK_PER_HEAD, GK_PER_BATCH or GK_PER_KV_HEAD, got %d", (int)per)) {
    return false;
  }
  if (entries == 1) return true;
  int32_t heads = per == GK_PER_KV_HEAD ? a->kv_heads : a->heads;
  int64_t both = (int64_t)a->batch * heads;
  if (per == GK_PER_KV_HEAD && a->heads > 0) a->heads_per_entry = gqa_group(a);
  if (entries == both) {
    a->entry_per_batch = heads;
    a->entry_per_head = 1;
    return true;
  }
  *(per == GK_PER_BATCH ? &a->entry_per_batch : &a->entry_per_head) = 1;
  static const char *const names[] = {"head", "batch", "kv_head"};
  int32_t named = per == GK_PER_BATCH ? a->batch : heads;
  return OP_REQUIRE(op, entries == named,
                    "the %s has a batch of %d, but a batch of %d with %d %s takes 1, %" PRId64
                    " or, with per = \"%s\", %d",
                    owner, entries, a->batch, heads, per == GK_PER_KV_HEAD ? "key heads" : "heads",
                    both, names[per], named);
}

bool set_scores(op_frame *op, attention_args *a, const gk_attention_options *given) {
  double scale = given->has_scale ? given->scale : 1 / sqrt(a->dim), cap = given->softcap;
  if (!OP_REQUIRE(op, fabs(scale) <= FLT_MAX / 2, "scale must be finite in f32, got %g", scale) ||
      !OP_REQUIRE(op, cap == 0 || (cap >= FLT_MIN && cap <= FLT_MAX),
                  "softcap must be positive and finite in f32, got %g", cap)) {
    return false;
  }
  double rate = cap > 0 ? fmin(fmax(scale / cap, -FLT_MAX), FLT_MAX) : 0;
  a->score = (score_options){(float)scale, (float)cap, (float)rate,
                             .has_bias = given->bias || given->relative_bias};
  return true;
}

bool check_sinks(op_frame *op, const attention_args *a, const gk_tensor *sinks) {
  return !sinks || (op_input(op, "sinks", sinks, FLOAT_TYPES) &&
                    op_shape(op, "sinks", sinks, SHAPE(a->heads)));
}

static bool set_relative_bias(op_frame *op, attention_args *a, const gk_attention_options *given) {
  const gk_tensor *table = given->relative_bias;
  if (!table) {
    return OP_REQUIRE(op, !given->has_relative_first,
                      "relative_first is %" PRId64 ", but there is no relative_bias",
                      given->relative_first);
  }
  if (!op_input(op, "relative_bias", table, FLOAT_TYPES) ||
      !op_rank(op, "relative_bias", table, 2)) {
    return false;
  }
  int64_t heads = table->shape.size[0], length = table->shape.size[1];
  int64_t most = (int64_t)INT32_MAX - 4 * (int64_t)MAX_BLOCK - a->rows - a->cols;
  if (!OP_REQUIRE(op, (heads == a->heads || heads == 1) && length > 0,
                  "relative_bias must be [%d, n] or [1, n] with n at least 1, got %s", a->heads,
                  SHAPE_TEXT(table->shape)) ||
      !OP_REQUIRE(op, length <= most,
                  "relative_bias is %s, which is too long for %d queries and %d keys",
                  SHAPE_TEXT(table->shape), a->rows, a->cols)) {
    return false;
  }
  // Beyond these bounds, every distance takes the same end of the table.
  int64_t first = given->has_relative_first ? given->relative_first : -((length - 1) / 2);
  first = min64(max64(first, -length - a->cols), a->rows);
  a->relative = (relative_bias){.length = (int32_t)length,
                                .origin = (int32_t)((int64_t)a->rows - a->cols - first),
                                .head_stride = heads == 1 ? 0 : (int32_t)length};
  return true;
}

// ---- Forward ----

attention_args attention_sizes(const gk_tensor *q, const gk_tensor *v) {
  return (attention_args){.dtype = q->dtype,
                          .batch = (int32_t)q->shape.size[BATCH],
                          .heads = (int32_t)q->shape.size[HEADS],
                          .kv_heads = (int32_t)v->shape.size[HEADS],
                          .rows = (int32_t)q->shape.size[ROWS],
                          .cols = (int32_t)v->shape.size[ROWS],
                          .dim = (int32_t)max64(q->shape.size[DIM], 1),
                          .value_dim = (int32_t)max64(v->shape.size[DIM], 1),
                          .heads_per_entry = 1};
}

static void attend(op_frame *op, attention_args a, const attention_tensors *t,
                   const gk_layout *layout, gk_tensor *lse) {
  describe_forward(op, &a, t, lse);
  gk_layout_release(plan_pass(op, &a, layout, t->bias, false));
  OP_RUN_ARGS(op, attention, &a);
}

// A query's LSE is then its sink, and its total is {sink, 0}.
static void attend_to_nothing(op_frame *op, gk_tensor *out, gk_tensor *lse, gk_tensor *totals,
                              const gk_tensor *sinks) {
  op_fill(op, out, gk_integer(0));
  op_fill(op, totals, gk_integer(0));
  if (!sinks) {
    op_fill(op, lse, gk_real(-INFINITY));
    return;
  }
  const gk_tensor *column =
      op_view(op, sinks, 0, SHAPE(sinks->shape.size[0], 1), (int64_t[]){sinks->stride[0], 0});
  op_copy(op, lse, column);
  op_copy(op, op_view(op, totals, 0, lse->shape, totals->stride), column);
}

void save_attention_tensors(op_frame *op, attention_tensors *slots, const attention_tensors *t) {
  save_tensor(op, &slots->q, "q", t->q);
  save_tensor(op, &slots->k, "k", t->k);
  save_tensor(op, &slots->v, "v", t->v);
  save_tensor(op, &slots->bias, "bias", t->bias);
  save_tensor(op, &slots->sinks, "sinks", t->sinks);
  save_tensor(op, &slots->relative, "relative_bias", t->relative);
  save_tensor(op, &slots->out, "y", t->out);
  save_tensor(op, &slots->totals, "totals", t->totals);
}

// A program that knows neither option has room for only four gradients.
static void save_option_gradients(op_frame *op, attention_slots *slots,
                                  const attention_tensors *t) {
  if (t->sinks || t->relative) save_weight_gradient(op, &slots->dsinks, "sinks", t->sinks);
  if (t->relative) save_weight_gradient(op, &slots->drelative, "relative_bias", t->relative);
}

gk_status gk_attention_sized(gk_context *cx, const gk_tensor *q, const gk_tensor *k,
                             const gk_tensor *v, const gk_layout *layout,
                             const gk_attention_options *options, gk_tensor **y, gk_saved **saved,
                             size_t options_size) {
  op_frame op = op_begin(cx, "attention");
  gk_attention_options given = OP_OPTIONS(&op, gk_attention_options, options, options_size);
  if (!check_attention_inputs(&op, q, k, v) || !check_null_layout(&op, layout, options_size)) {
    return op_end(&op);
  }
  attention_args a = attention_sizes(q, v);
  if (!check_layouts(&op, &a, &layout, given.bias) || !set_scores(&op, &a, &given) ||
      !check_sinks(&op, &a, given.sinks) || !set_relative_bias(&op, &a, &given)) {
    return op_end(&op);
  }
  const char *owner = layout && layout->host.batch != 1 ? "layout" : "bias";
  if (given.bias) layout = given.bias->layout;
  assign_entries(&op, &a, owner, layout ? layout->host.batch : 1, given.per);
  gk_tensor *out = op_result(&op, "y", y, q->dtype, with_dim(q->shape, v->shape.size[DIM]));
  gk_tensor *lse = op_temporary(&op, GK_F32, SHAPE(a.batch, a.heads, a.rows));
  gk_tensor *totals = op_temporary(&op, GK_F32, with_dim(q->shape, 2));
  if (!totals) return op_end(&op);
  op_order_like(&op, out, q);
  const gk_tensor *bias = given.bias ? given.bias->blocks : NULL;
  attention_tensors t = {q, k, v, bias, given.sinks, given.relative_bias, out, totals};
  if (has_no_scores(&a, layout)) {
    attend_to_nothing(&op, out, lse, totals, given.sinks);
  } else {
    attend(&op, a, &t, layout, lse);
  }

  attention_slots *slots = op_save(&op, saved, attention_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_optional_result(&op, &slots->dlse, "dlse", lse);
    save_gradient(&op, &slots->dq, "q", q);
    save_gradient(&op, &slots->dk, "k", k);
    save_gradient(&op, &slots->dv, "v", v);
    save_sparse_gradient(&op, &slots->dbias, "bias", given.bias);
    save_option_gradients(&op, slots, &t);
    save_attention_tensors(&op, &slots->saved, &t);
    save_report(&op, &slots->lse, "lse", lse);
    save_layout(&op, &slots->layout, layout);
    if (layout && layout->selection) {
      save_tensor(&op, &slots->grid, "layout", layout->selection->grid);
      save_tensor(&op, &slots->spans, "layout", layout->selection->spans);
    }
    slots->args = a;
  }
  return op_end(&op);
}
