#include "ops/moe/body.h"

#include "ops/gemm/gemm.h"
#include "ops/groups.h"
#include "ops/routing/routing.h"

// ---- Checks ----

bool op_expert_inputs(op_frame *op, const gk_tensor *x, const gk_tensor *up, const gk_tensor *down,
                      const gk_experts_options *o, expert_weights *w) {
  gk_swiglu_options swiglu = {o->swiglu_alpha, o->swiglu_limit, o->swiglu_shift};
  *w = (expert_weights){
      up, down, o->up_bias, o->down_bias, op_swiglu_form(op, "swiglu_", swiglu), o->fp8, o->tf32};
  return op_input(op, "x", x, FLOAT_TYPES) && op_weight(op, "up", up, "x", x) &&
         op_weight(op, "down", down, "x", x) &&
         op_optional(op, "up_bias", w->up_bias, FLOAT_TYPES) &&
         op_optional(op, "down_bias", w->down_bias, FLOAT_TYPES) &&
         OP_REQUIRE(op, x->shape.rank >= 1, "x must have at least one axis, got shape []") &&
         op_rank(op, "down", down, 3);
}

bool op_expert_shapes(op_frame *op, const gk_tensor *x, const expert_weights *w, int64_t count) {
  int64_t width = shape_last(x->shape), hidden = w->down->shape.size[2];
  return op_shape(op, "down", w->down, SHAPE(count, width, hidden)) &&
         op_shape(op, "up", w->up, SHAPE(count, 2 * hidden, width)) &&
         (!w->up_bias || op_shape(op, "up_bias", w->up_bias, SHAPE(count, 2 * hidden))) &&
         (!w->down_bias || op_shape(op, "down_bias", w->down_bias, SHAPE(count, width)));
}

bool op_choices_shape(op_frame *op, const gk_tensor *x, int64_t top_k, gk_shape *shape) {
  int64_t tokens = shape_product(x->shape, 0, x->shape.rank - 1);
  *shape = x->shape;
  shape->size[shape->rank - 1] = top_k;
  return OP_REQUIRE(op, tokens <= MAX_GEMM_SIZE / max64(top_k, 1),
                    "%" PRId64 " tokens times top_k = %" PRId64 " is more than %d rows", tokens,
                    top_k, MAX_GEMM_SIZE);
}

bool experts_suit_gemv(const op_frame *op, const gk_tensor *x, const expert_weights *w,
                       int64_t top_k) {
  int64_t tokens = row_count(x);
  return tokens <= GEMV_ROWS && gemv_suits(op, x->dtype, tokens, w->up) &&
         top_k <= GEMV_ASSIGNMENTS / tokens && gemv_suits(op, x->dtype, tokens * top_k, w->down);
}

gk_tensor *as_tokens(op_frame *op, const gk_tensor *t) {
  if (!op_ok(op) || !t) return NULL;
  gk_shape shape = SHAPE(shape_product(t->shape, 0, t->shape.rank - 1), shape_last(t->shape));
  return op_view(op, op_contiguous(op, t), 0, shape, NULL);
}

// ---- Forward ----

// The first GEMM. Returns s, which is rounded if the GEMM's rows are.
static const gk_tensor *multiply_up(op_frame *op, expert_pass *pass) {
  const expert_weights *w = &pass->experts;
  const sorted_ids *sorted = &pass->rows_sorted;
  gk_dtype dtype = pass->x->dtype;
  int64_t rows = sorted->source->shape.size[0];
  gk_shape shape = SHAPE(rows, w->down->shape.size[2]);
  pass->h = pass->saves ? op_temporary(op, dtype, SHAPE(rows, w->up->shape.size[1])) : NULL;
  gk_tensor *s = op_temporary(op, dtype, shape);
  gemm_problem first = {op_gathered(op, "x", pass->rows, sorted->source),
                        op_matrix(op, "up", w->up), output_of(s)};
  first.out.n = (int32_t)w->up->shape.size[1];
  first.out.raw = data_or_null(pass->h);
  op_set_bias(op, &first.out, w->up_bias);

  const gk_tensor *rounded_x = NULL, *rounded_s = NULL;
  bool rounds_s = w->fp8 && takes_rounded(w->down);
  if (rounds_s && takes_rounded(w->up) && shape.size[1] % FP8_BLOCK == 0) {
    rounded_x = op_rounded(op, first.a, dtype);
    rounded_s = op_temporary(op, GK_FP8_ROWS, shape);
    first.a = op_matrix(op, "x", rounded_x);
  } else if (rounds_s && pass->is_partial) {
    op_fill(op, s, gk_integer(0));  // the rounding also reads the rows of no expert
  }
  gemm_kind kind = {dtype, FORM_NT, EPILOGUE_SWIGLU, .swiglu = w->swiglu, .tf32 = w->tf32};
  op_grouped_gemm(op, kind, sorted->partition, first, formats_of(rounded_x, w->up, rounded_s));
  return rounded_s ? rounded_s : s;
}

// Each sorted row's result from its expert.
static const gk_tensor *multiply_rows(op_frame *op, expert_pass *pass) {
  const gk_tensor *s = op_ok(op) ? multiply_up(op, pass) : NULL;
  if (!s) return NULL;
  const expert_weights *w = &pass->experts;
  gk_dtype dtype = pass->x->dtype;
  gk_tensor *results = op_temporary(op, dtype, SHAPE(s->shape.size[0], w->down->shape.size[1]));
  gemm_problem second = {op_matrix(op, "h", s), op_matrix(op, "down", w->down), output_of(results)};
  op_set_bias(op, &second.out, w->down_bias);
  gemm_kind kind = {dtype, FORM_NT, .tf32 = w->tf32};
  op_times_weight(op, kind, pass->rows_sorted.partition, second, s, w->down, w->fp8);
  return results;
}

static const gk_tensor *multiply_on_all_ranks(op_frame *op, expert_pass *pass) {
  if (!op_plan_all_to_all(op, pass->sorted.sizes, &pass->plan, &pass->rows_sorted)) return NULL;
  pass->rows = op_send_rows(op, pass->plan, as_tokens(op, pass->x), pass->sorted.source);
  return op_return_rows(op, pass->plan, multiply_rows(op, pass), pass->rows_sorted.inverse);
}

void op_gemv_choices(op_frame *op, expert_pass *pass, const gk_tensor *ids) {
  if (!op_ok(op)) return;
  pass->route = (route_args){.logits.experts = (int32_t)pass->experts.up->shape.size[0],
                             .top_k = (int32_t)shape_last(ids->shape),
                             .ids = ids->data,
                             .weights = pass->weights->data};
}

static gk_tensor *run_gemv(op_frame *op, expert_pass *pass, gk_tensor **y) {
  const expert_weights *w = &pass->experts;
  gk_tensor *out = op_result(op, "y", y, pass->x->dtype, pass->x->shape);
  gemv_experts_args args = {op_gemv_input(op, pass->x, &pass->block), .swiglu = w->swiglu,
                            .hidden = (int32_t)w->down->shape.size[2], .route = pass->route};
  args.up = op_gemv_weights(op, w->up, w->up_bias);
  args.down = op_gemv_weights(op, w->down, w->down_bias);
  args.out = op_gemv_output(op, out, &pass->block);
  if (pass->saves) {
    int64_t rows = pass->sorted.inverse->shape.size[0];
    pass->h = op_temporary(op, pass->x->dtype, SHAPE(rows, w->up->shape.size[1]));
    args.h = data_or_null(pass->h);
    args.inverse = pass->sorted.inverse->data;
  }
  OP_RUN_ARGS(op, gemv_experts, &args);
  return out;
}

gk_tensor *op_run_experts(op_frame *op, expert_pass *pass, gk_tensor **y) {
  pass->rows = pass->x;
  pass->rows_sorted = pass->sorted;
  if (op_ok(op) && pass->route.top_k > 0) return run_gemv(op, pass, y);
  const gk_tensor *results =
      pass->is_sharded ? multiply_on_all_ranks(op, pass) : multiply_rows(op, pass);
  gk_tensor *out = op_result(op, "y", y, pass->x->dtype, pass->x->shape);
  op_combine(op, out, results, pass->sorted.inverse, pass->weights, NULL);
  op_unfused_tail(op, out, out, &pass->block);
  return out;
}

// ---- Saving ----

// With a plan, the backward pass repeats its all-to-all, and so is a collective.
static moe_slots *start_saving(op_frame *op, gk_saved **saved, backward_function *backward,
                               all_to_all_plan plan) {
  const job *j = plan.sent ? job_of(op->cx) : NULL;
  size_t each = j ? (size_t)j->place.size * sizeof *plan.sent : 0;
  moe_slots *slots = op_save(op, saved, backward, sizeof *slots + 2 * each);
  if (!slots || !j) return slots;
  slots->ranks = j->place.size;
  slots->serial = j->agreements;
  memcpy(slots->rank_rows, plan.sent, each);
  memcpy(slots->rank_rows + slots->ranks, plan.received, each);
  save_agreement(op, op_agree);
  return slots;
}

moe_slots *save_experts(op_frame *op, gk_saved **saved, backward_function *backward,
                        const expert_pass *pass, const gk_tensor *y, bool with_biases) {
  moe_slots *slots = start_saving(op, saved, backward, pass->plan);
  if (!slots) return NULL;
  const expert_weights *w = &pass->experts;
  save_result(op, &slots->dy, y);
  save_f32_support(op, F32_GRADIENTS);
  save_gradient(op, &slots->dx, "x", pass->x);
  save_weight_gradient(op, &slots->dup, "up", w->up);
  save_weight_gradient(op, &slots->ddown, "down", w->down);
  if (with_biases) {
    save_weight_gradient(op, &slots->ddown_bias, "down_bias", w->down_bias);
    save_weight_gradient(op, &slots->dup_bias, "up_bias", w->up_bias);
  }
  save_tensor(op, &slots->x, "x", pass->x);
  save_tensor(op, &slots->up, "up", w->up);
  save_tensor(op, &slots->down, "down", w->down);
  save_tensor(op, &slots->down_bias, "down_bias", w->down_bias);
  save_tensor(op, &slots->weights, "weights", pass->weights);
  slots->swiglu = w->swiglu;
  slots->tf32 = w->tf32;

  const char *name = "the routing";
  save_tensor(op, &slots->order, name, pass->sorted.order);
  save_tensor(op, &slots->inverse, name, pass->sorted.inverse);
  save_tensor(op, &slots->source, name, pass->sorted.source);
  save_tensor(op, &slots->rows, name, pass->rows);
  save_tensor(op, &slots->rows_source, name, pass->rows_sorted.source);
  save_tensor(op, &slots->rows_inverse, name, pass->rows_sorted.inverse);
  save_tensor(op, &slots->rows_ids, name, w->down_bias ? pass->rows_sorted.ids : NULL);
  save_tensor(op, &slots->h, name, pass->h);
  save_tensor(op, &slots->groups.offsets, name, pass->rows_sorted.offsets);
  save_tensor(op, &slots->groups.by_size, name, pass->rows_sorted.partition.by_size);
  return slots;
}

// ---- Backward ----

static all_to_all_plan plan_of(const moe_slots *slots) {
  return (all_to_all_plan){slots->rank_rows, slots->rank_rows + slots->ranks};
}

// Each sorted row's routing weight, on the rank of that row's expert.
static const gk_tensor *row_weights(op_frame *op, const moe_slots *slots) {
  const gk_tensor *weights = op_view(op, slots->weights, 0, slots->order->shape, NULL);
  const gk_tensor *order = slots->order;
  if (slots->ranks > 0) {
    weights = op_send_rows(op, plan_of(slots), weights, order);
    order = slots->rows_source;
  }
  gk_tensor *sorted = op_temporary(op, GK_F32, order->shape);
  return op_take_rows(op, sorted, weights, order) ? sorted : NULL;
}

// What the experts have computed by sorted row, back on the rank of its token.
static const gk_tensor *return_to_tokens(op_frame *op, const moe_slots *slots,
                                         const gk_tensor *rows) {
  if (slots->ranks == 0) return rows;
  return op_return_rows(op, plan_of(slots), rows, slots->rows_inverse);
}

// dy times down, and SwiGLU's gradient. Returns the parts of the weights' gradient.
static const gk_tensor *backward_to_hidden(op_frame *op, const moe_slots *slots,
                                           expert_gradients *g) {
  const gk_tensor *h = slots->h, *bias = op_contiguous(op, slots->down_bias);
  int64_t rows = h->shape.size[0], hidden = h->shape.size[1] / 2;
  int64_t parts = max64(ceil_div(hidden, DOT_COLUMNS), 1);
  gk_tensor *dots = op_temporary(op, GK_F32, SHAPE(rows, parts));
  if (hidden == 0) op_fill(op, dots, gk_integer(0));
  g->dh = op_temporary(op, h->dtype, h->shape);
  g->weighted = op_temporary(op, h->dtype, SHAPE(rows, hidden));
  gemm_problem p = {op_gathered(op, "dy", g->dy, slots->rows_source),
                    op_matrix(op, "down", slots->down), output_of(g->dh)};
  p.out.n = (int32_t)hidden;
  p.out.raw = h->data;
  p.out.scale = data_or_null(g->weights);
  p.out.scaled = data_or_null(g->weighted);
  p.out.dots = data_or_null(dots);
  gemm_kind kind = {h->dtype, FORM_NN, EPILOGUE_SWIGLU_BACKWARD, .swiglu = slots->swiglu,
                    .tf32 = slots->tf32};
  op_grouped_gemm(op, kind, slots->groups, p, formats_of(NULL, slots->down, NULL));
  if (bias) {
    OP_RUN(op, bias_dots, g->dy->data, bias->data, g->dy->dtype, bias->dtype,
           slots->rows_source->data, slots->rows_ids->data, dots->data, rows, bias->shape.size[1],
           parts);
  }
  return dots;
}

// dh times up: what the experts add to dx.
static const gk_tensor *backward_to_rows(op_frame *op, const moe_slots *slots, matrix dh) {
  const gk_tensor *x = slots->x;
  gk_tensor *rows = op_temporary(op, x->dtype, SHAPE(dh.rows, shape_last(x->shape)));
  gemm_problem p = {dh, op_matrix(op, "up", slots->up), output_of(rows)};
  op_grouped_gemm(op, (gemm_kind){x->dtype, FORM_NN, .tf32 = slots->tf32}, slots->groups, p,
                  formats_of(NULL, slots->up, NULL));
  return return_to_tokens(op, slots, rows);
}

expert_gradients op_backward_through_experts(op_frame *op, const moe_slots *slots) {
  expert_gradients g = {0};
  if (slots->ranks > 0) {
    OP_AGREE(op, 0, "backward, %s dx, number %" PRIu64, slots->dx.tensor ? "with" : "without",
             slots->serial);
    g.dy = op_send_rows(op, plan_of(slots), as_tokens(op, slots->dy), slots->source);
  } else {
    g.dy = slots->down_bias ? op_contiguous(op, slots->dy) : op_dense_rows(op, slots->dy);
  }
  g.weights = row_weights(op, slots);
  g.dweights = return_to_tokens(op, slots, backward_to_hidden(op, slots, &g));
  if (slots->dx.tensor) g.dx_rows = backward_to_rows(op, slots, op_matrix(op, "h", g.dh));
  return g;
}

void op_backward_to_experts(op_frame *op, moe_slots *slots, const expert_gradients *g) {
  gk_dtype dtype = slots->x->dtype;
  partition groups = slots->groups;
  if (slots->ddown.tensor) {
    op_weight_gradient(op, dtype, groups, op_gathered(op, "dy", g->dy, slots->rows_source),
                       op_matrix(op, "h", g->weighted), slots->ddown.tensor, slots->ddown.add,
                       slots->tf32);
    note_added(op, &slots->ddown);
  }
  if (slots->dup.tensor) {
    op_weight_gradient(op, dtype, groups, op_matrix(op, "h", g->dh),
                       op_gathered(op, "x", slots->rows, slots->rows_source), slots->dup.tensor,
                       slots->dup.add, slots->tf32);
    note_added(op, &slots->dup);
  }
  if (slots->ddown_bias.tensor) {
    op_weighted_group_sums(op, slots->ddown_bias.tensor, as_tokens(op, g->dy), slots->rows_source,
                           g->weights, groups.offsets, slots->ddown_bias.add);
    note_added(op, &slots->ddown_bias);
  }
  if (slots->dup_bias.tensor) {
    op_group_sums(op, slots->dup_bias.tensor, g->dh, groups.offsets, slots->dup_bias.add);
    note_added(op, &slots->dup_bias);
  }
}
