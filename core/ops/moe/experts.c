// The fused experts under the caller's own routing. body.h has the method.
#include "ops/moe/body.h"
#include "ops/reduce/reduce.h"
#include "ops/routing/routing.h"

// The combine takes the parts back to their choices' places, with zeros for those of no expert.
static void backward_to_weights(op_frame *op, const moe_slots *slots, const gk_tensor *parts) {
  if (!op_ok(op) || !slots->drouting.tensor) return;
  gk_tensor *by_choice = op_temporary(op, GK_F32, parts->shape);
  op_combine(op, by_choice, parts, slots->inverse, NULL, NULL);
  gk_tensor *sums = op_view(op, slots->drouting.tensor, 0, SHAPE(parts->shape.size[0], 1), NULL);
  if (op_ok(op)) op_sum_to(op, sums, by_choice);
}

static void experts_backward(op_frame *op, void *state) {
  moe_slots *slots = state;
  expert_gradients g = op_backward_through_experts(op, slots);
  backward_to_weights(op, slots, g.dweights);
  if (slots->dx.tensor) op_combine(op, slots->dx.tensor, g.dx_rows, slots->inverse, NULL, NULL);
  op_backward_to_experts(op, slots, &g);
}

static bool check_choices(op_frame *op, const gk_tensor *x, const gk_tensor *ids,
                          const gk_tensor *weights) {
  gk_shape shape;
  return op_input(op, "ids", ids, INDEX_TYPES) && op_input(op, "weights", weights, FLOAT_TYPES) &&
         op_choices_shape(op, x, ids->shape.rank > 0 ? shape_last(ids->shape) : 0, &shape) &&
         OP_REQUIRE(
             op, shape_equal(ids->shape, shape),
             "ids must be [..., top_k] for x [..., D], got ids of shape %s and x of shape %s",
             SHAPE_TEXT(ids->shape), SHAPE_TEXT(x->shape)) &&
         op_shape(op, "weights", weights, shape);
}

gk_status gk_experts_sized(gk_context *cx, const gk_tensor *x, const gk_tensor *ids,
                           const gk_tensor *weights, const gk_tensor *up, const gk_tensor *down,
                           const gk_experts_options *options, gk_tensor **y, gk_saved **saved,
                           size_t options_size) {
  op_frame op = op_begin(cx, "experts");
  gk_experts_options o = OP_OPTIONS(&op, gk_experts_options, options, options_size);
  expert_pass pass = {x, .saves = saved, .is_partial = true};
  if (!op_expert_inputs(&op, x, up, down, &o, &pass.experts) ||
      !OP_REQUIRE(&op, down->shape.size[0] > 0, "down must have at least one expert, got shape %s",
                  SHAPE_TEXT(down->shape)) ||
      !op_expert_shapes(&op, x, &pass.experts, down->shape.size[0]) ||
      !check_choices(&op, x, ids, weights)) {
    return op_end(&op);
  }
  int64_t top_k = shape_last(ids->shape);
  bool is_gemv = experts_suit_gemv(&op, x, &pass.experts, top_k);
  // The sort also reports a wrong i64 id, which could look right as an i32.
  if (!is_gemv || saved || ids->dtype != GK_I32) {
    op_sort_partial(&op, "ids", ids, down->shape.size[0], top_k, &pass.sorted);
  }
  pass.weights = op_as(&op, weights, GK_F32);
  if (is_gemv) op_gemv_choices(&op, &pass, op_as(&op, ids, GK_I32));
  const gk_tensor *out = op_run_experts(&op, &pass, y);
  moe_slots *slots =
      save_experts(&op, saved, experts_backward, &pass, out, o.up_bias || o.down_bias);
  if (slots) {
    save_gradient(&op, &slots->drouting, "weights", weights);
    save_report(&op, &slots->counts, "counts", pass.sorted.sizes);
  }
  return op_end(&op);
}
