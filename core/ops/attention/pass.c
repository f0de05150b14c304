// Turns attention's tensors and layout into the arguments of its kernels.
#include "ops/attention/pass.h"

#include "ops/attention/tables.h"

// ---- Tensors ----

head_stack stack_of(const gk_tensor *t) {
  if (!t) return (head_stack){0};
  int64_t stride[DIM];
  for (int axis = 0; axis < DIM; axis++) {
    stride[axis] = t->shape.size[axis] > 1 ? t->stride[axis] : round_up(t->shape.size[DIM], 8);
  }
  return (head_stack){t->data, stride[BATCH], stride[HEADS], stride[ROWS]};
}

head_stack read_stack(op_frame *op, const gk_tensor *t) {
  if (t->shape.size[DIM] == 0) {
    gk_tensor *zeros = op_temporary(op, t->dtype, with_dim(t->shape, 1));
    op_fill(op, zeros, gk_integer(0));
    return stack_of(zeros);
  }
  return stack_of(t->shape.size[DIM] == 1 || t->stride[DIM] == 1 ? t : op_contiguous(op, t));
}

void describe_inputs(op_frame *op, attention_args *a, const attention_tensors *t) {
  a->dtype = t->q->dtype;
  a->bias_dtype = t->bias ? t->bias->dtype : a->dtype;
  a->sinks_dtype = t->sinks ? t->sinks->dtype : GK_F32;
  a->q = read_stack(op, t->q);
  a->k = read_stack(op, t->k);
  a->v = read_stack(op, t->v);
  a->sinks = data_or_null(op_contiguous(op, t->sinks));
  a->relative.table = data_or_null(op_as(op, t->relative, GK_F32));
  a->totals = data_or_null(t->totals);
}

// GQA packing for decoding: with one query a head, the heads that share a key head become the rows
// of one head, so that the keys are read once. Returns how many heads are packed together.
static int32_t fold_heads(attention_args *a) {
  int32_t group = gqa_group(a);
  if (group == 1 || a->rows > 1 || a->score.has_bias || sharing_heads(a) < group) return 1;
  head_stack *stacks[] = {&a->q, &a->out, &a->dout, &a->dq};
  for (int i = 0; i < 4; i++) {
    stacks[i]->row_stride = stacks[i]->head_stride;
    stacks[i]->head_stride *= group;
  }
  a->heads = a->kv_heads;
  a->rows = group;
  a->heads_per_entry = 1;
  a->rows_are_heads = true;
  return group;
}

// ---- Layouts ----

// The counts of a full layout, for a plan. The layout itself is made only in the plan's tiles.
static layout_view full_counts(const attention_args *a) {
  int32_t down = (int32_t)ceil_div(a->rows, MAX_BLOCK);
  int32_t across = (int32_t)ceil_div(a->cols, MAX_BLOCK);
  return (layout_view){.batch = 1,
                       .rows = a->rows,
                       .cols = a->cols,
                       .block = MAX_BLOCK,
                       .shift = __builtin_ctz(MAX_BLOCK),
                       .block_rows = down,
                       .block_cols = across,
                       .count = (int32_t)min64((int64_t)down * across, INT32_MAX),
                       .masks = a->rows % MAX_BLOCK != 0 || a->cols % MAX_BLOCK != 0,
                       .longest_row = across,
                       .longest_col = down};
}

static gk_layout *in_tiles(op_frame *op, const attention_args *a, const gk_layout *layout,
                           int32_t tile) {
  return layout ? op_layout_reblock(op, layout, tile) : op_layout_full(op, a->rows, a->cols, tile);
}

static void add_tiles(op_frame *op, attention_args *a, const gk_layout *tiled) {
  op_layout(op, tiled, &a->layout);
  if (a->plan.transposes) {
    SCOPED_LAYOUT transposed = op_layout_transpose(op, tiled);
    op_layout(op, transposed, &a->transposed);
  }
  add_walk_tables(op, a, tiled);
}

static const gk_tensor *bias_in_tiles(op_frame *op, const gk_tensor *bias, const gk_layout *layout,
                                      const gk_layout *tiled) {
  if (serves_as_tiles(bias, layout, tiled)) return bias;
  gk_tensor *moved = op_blocks(op, bias->dtype, tiled);
  op_adapt(op, tiled, moved, layout, bias);
  return moved;
}

gk_layout *plan_pass(op_frame *op, attention_args *a, const gk_layout *layout,
                     const gk_tensor *bias, bool backward) {
  int32_t group = fold_heads(a);
  SCOPED_LAYOUT folded = layout ? op_layout_tile(op, layout, (int64_t[]){1, group, 1}) : NULL;
  a->layout = folded ? folded->host : full_counts(a);
  attention_plan plan = {0};
  if (!OP_RUN(op, plan_attention, a, backward, &plan)) return NULL;
  a->plan = plan;
  SCOPED_LAYOUT tiled = in_tiles(op, a, folded, plan.tile);
  add_tiles(op, a, tiled);
  if (plan.scratch_bytes > 0) {
    a->scratch = data_or_null(op_temporary(op, GK_U8, SHAPE((int64_t)plan.scratch_bytes)));
  }
  if (!bias && !a->relative.gradient) return NULL;
  gk_layout *bias_tiled = in_tiles(op, a, folded, plan.bias_tile);
  op_layout(op, bias_tiled, &a->bias_layout);
  if (bias && op_ok(op)) {
    a->bias = data_or_null(bias_in_tiles(op, bias, folded, bias_tiled));
    if (plan.bias_tile < plan.tile) add_quarters(op, a, tiled, bias_tiled);
  }
  return bias_tiled;
}
