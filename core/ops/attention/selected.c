// Attention on the key blocks that each token selects. The kernels' args.h describes the method.
#include "layout/sort.h"
#include "ops/attention/pass.h"

typedef struct {
  const gk_tensor *indices;
  int32_t block;
  bool causal;
} token_selection;

typedef struct {
  const gk_tensor *dy, *dlse;
  grad_slot dq, dk, dv;
  attention_tensors saved;
  token_selection selection;
  const gk_tensor *lse;
  attention_args args;
} selected_slots;

bool check_selection(op_frame *op, const attention_args *a, const char *name,
                     const gk_tensor *indices, int64_t *block) {
  const int64_t side = *block = *block ? *block : 64;
  return op_input(op, name, indices, INDEX_TYPES) && op_rank(op, name, indices, 4) &&
         op_shape(op, name, indices,
                  SHAPE(a->batch, a->kv_heads, a->rows, indices->shape.size[DIM])) &&
         OP_REQUIRE(op, side >= MIN_SELECTED_BLOCK && side <= MAX_BLOCK && !(side & (side - 1)),
                    "block must be a power of two from %d to %d, got %" PRId64, MIN_SELECTED_BLOCK,
                    MAX_BLOCK, side);
}

static bool has_pairs(const attention_args *a, const token_selection *s) {
  return a->heads > 0 && gk_tensor_numel(s->indices) > 0;
}

// A section has about as many pairs as lists or more, so that memory stays linear in the length.
static pair_lists sort_pairs(op_frame *op, const attention_args *a, const token_selection *s,
                             selected_plan plan) {
  if (!op_ok(op)) return (pair_lists){0};
  const int32_t tile = plan.tile;
  const int64_t count = s->indices->shape.size[DIM], heads = (int64_t)a->batch * a->kv_heads;
  const int64_t slots = count * max64(s->block / tile, 1), tiles = ceil_div(a->cols, tile);
  const int64_t list_pairs = max64(plan.list_queries / gqa_group(a), 1);
  const int64_t least_rows = max64(plan.section_rows, ceil_div(tiles * list_pairs, slots));
  const int64_t section_rows = ceil_div(a->rows, ceil_div(a->rows, least_rows));
  pair_lists p = {tile, (int32_t)tiles, (int32_t)slots, (int32_t)section_rows,
                  (int32_t)ceil_div(a->rows, section_rows)};
  if (!OP_REQUIRE(
          op, slots <= INT32_MAX / (heads * a->rows) && tiles < INT32_MAX / (heads * p.sections),
          "indices is %s, for %d keys: there may be at most %d pairs of a token and a tile "
          "of %d keys, and as many tiles",
          SHAPE_TEXT(s->indices->shape), a->cols, INT32_MAX, tile)) {
    return p;
  }
  const gk_tensor *indices = op_contiguous(op, s->indices);
  gk_tensor *keys = op_temporary(op, GK_I64, SHAPE(heads * a->rows * slots));
  gk_tensor *lists = op_temporary(op, GK_I32, SHAPE(heads * a->rows * slots));
  OP_RUN(op, find_pairs, p, indices->data, indices->dtype, (int32_t)count, s->block, a->rows,
         a->cols, heads * a->rows, s->causal, keys->data, lists->data);
  sorted_ids sorted;
  if (!op_sort(op, "indices", lists, heads * p.sections * (tiles + 1), 1, &sorted)) return p;
  p.keys = keys->data;
  p.lists = sorted.ids->data;
  p.order = sorted.order->data;
  p.start = sorted.offsets->data;
  return p;
}

static selected_attention_args dispatch(op_frame *op, const attention_args *a,
                                        const token_selection *s) {
  selected_plan plan = {0};
  OP_RUN(op, plan_selected_attention, a, &plan);
  selected_attention_args args = {*a, plan.hopper};
  const bool by_section = !a->dout.data || a->dq.data, by_head = a->dk.data || a->dv.data;
  if (by_section) args.by_section = sort_pairs(op, a, s, plan);
  plan.section_rows = a->rows;
  args.by_head =
      by_head && args.by_section.sections != 1 ? sort_pairs(op, a, s, plan) : args.by_section;
  return args;
}

static void selected_backward(op_frame *op, void *state) {
  const selected_slots *slots = state;
  attention_args a = slots->args;
  if (!has_pairs(&a, &slots->selection) || a.cols == 0) {
    gk_tensor *gradients[] = {slots->dq.tensor, slots->dk.tensor, slots->dv.tensor};
    for (int i = 0; i < 3; i++) {
      if (gradients[i]) op_fill(op, gradients[i], gk_integer(0));
    }
    return;
  }
  a.dq = gradient_stack(op, slots->dq.tensor, slots->saved.q);
  a.dk = gradient_stack(op, slots->dk.tensor, slots->saved.k);
  a.dv = gradient_stack(op, slots->dv.tensor, slots->saved.v);
  if (!a.dq.data && !a.dk.data && !a.dv.data) return;
  describe_inputs(op, &a, &slots->saved);
  a.out = read_stack(op, slots->saved.out);
  a.dout = read_stack(op, slots->dy);
  a.dlse = data_or_null(op_contiguous(op, slots->dlse));
  const selected_attention_args args = dispatch(op, &a, &slots->selection);
  OP_RUN_ARGS(op, selected_attention_backward, &args);
}

// With no keys, the indices are still checked.
static void attend(op_frame *op, attention_args a, const attention_tensors *t,
                   const token_selection *s, gk_tensor *lse) {
  selected_attention_args args = {0};
  if (has_pairs(&a, s)) {
    describe_forward(op, &a, t, lse);
    args = dispatch(op, &a, s);
  }
  if (has_pairs(&a, s) && a.cols > 0) {
    OP_RUN_ARGS(op, selected_attention, &args);
  } else {
    op_fill(op, (gk_tensor *)t->out, gk_integer(0));
    op_fill(op, lse, gk_real(-INFINITY));
  }
}

gk_status gk_selected_attention_sized(gk_context *cx, const gk_tensor *q, const gk_tensor *k,
                                      const gk_tensor *v, const gk_tensor *indices,
                                      const gk_selected_attention_options *options, gk_tensor **y,
                                      gk_saved **saved, size_t options_size) {
  op_frame op = op_begin(cx, "selected_attention");
  const gk_selected_attention_options given =
      OP_OPTIONS(&op, gk_selected_attention_options, options, options_size);
  int64_t block = given.block;
  if (!check_attention_inputs(&op, q, k, v)) return op_end(&op);
  attention_args a = attention_sizes(q, v);
  if (!check_selection(&op, &a, "indices", indices, &block) ||
      !set_scores(&op, &a, &(gk_attention_options){given.has_scale, given.scale})) {
    return op_end(&op);
  }
  gk_tensor *out = op_result(&op, "y", y, q->dtype, with_dim(q->shape, v->shape.size[DIM]));
  gk_tensor *lse = op_temporary(&op, GK_F32, SHAPE(a.batch, a.heads, a.rows));
  gk_tensor *totals = op_temporary(&op, GK_F32, with_dim(q->shape, 2));
  if (!totals) return op_end(&op);
  op_order_like(&op, out, q);
  const token_selection selection = {indices, (int32_t)block, !given.not_causal};
  const attention_tensors t = {q, k, v, .out = out, .totals = totals};
  attend(&op, a, &t, &selection, lse);

  selected_slots *slots = op_save(&op, saved, selected_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_optional_result(&op, &slots->dlse, "dlse", lse);
    save_gradient(&op, &slots->dq, "q", q);
    save_gradient(&op, &slots->dk, "k", k);
    save_gradient(&op, &slots->dv, "v", v);
    save_attention_tensors(&op, &slots->saved, &t);
    save_tensor(&op, &slots->selection.indices, "indices", indices);
    save_report(&op, &slots->lse, "lse", lse);
    slots->selection.block = selection.block;
    slots->selection.causal = selection.causal;
    slots->args = a;
  }
  return op_end(&op);
}
