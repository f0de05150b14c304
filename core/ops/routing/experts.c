// The steps around the experts' GEMMs: dispatch copies tokens to their experts' rows, SwiGLU sits
// between the two GEMMs, and combine sums each token's weighted results.
#include "layout/groups.h"
#include "ops/groups.h"
#include "ops/routing/routing.h"
#include "ops/saved.h"

// The rows behind `sum`, which is [T, D].
static expert_rows rows_behind(const gk_tensor *sum, const gk_tensor *rows,
                               const gk_tensor *inverse, const gk_tensor *weights) {
  int64_t tokens = shape_product(sum->shape, 0, sum->shape.rank - 1);
  return (expert_rows){.data = data_or_null(rows),
                       .dtype = rows ? rows->dtype : sum->dtype,
                       .inverse = inverse->data,
                       .weights = data_or_null(weights),
                       .tokens = tokens,
                       .top_k = tokens > 0 ? gk_tensor_numel(inverse) / tokens : 0,
                       .width = shape_last(sum->shape)};
}

bool op_combine(op_frame *op, gk_tensor *out, const gk_tensor *rows, const gk_tensor *inverse,
                const gk_tensor *weights, const gk_tensor *base) {
  return OP_RUN(op, combine, .rows = rows_behind(out, rows, inverse, weights), .out = out->data,
                .base = data_or_null(base), .dtype = out->dtype);
}

// Declares groups whose ids are [..., top_k].
static bool op_choices(op_frame *op, const gk_groups *groups, sorted_ids *sorted) {
  return op_groups(op, groups, sorted) &&
         OP_REQUIRE(op, groups->shape.rank > 0,
                    "groups must come from ids of shape [..., top_k], got shape []");
}

// [..., width], for ids [..., top_k].
static gk_shape tokens_shape(const gk_groups *groups, int64_t width) {
  gk_shape shape = groups->shape;
  shape.size[shape.rank - 1] = width;
  return shape;
}

typedef struct {
  const gk_tensor *dy;
  grad_slot dx;
  const gk_tensor *inverse;
} dispatch_slots;

static void dispatch_backward(op_frame *op, void *state) {
  const dispatch_slots *slots = state;
  if (!slots->dx.tensor) return;
  op_combine(op, slots->dx.tensor, op_contiguous(op, slots->dy), slots->inverse, NULL, NULL);
}

gk_status gk_dispatch(gk_context *cx, const gk_tensor *x, const gk_groups *groups, gk_tensor **y,
                      gk_saved **saved) {
  op_frame op = op_begin(cx, "dispatch");
  sorted_ids sorted;
  if (!op_input(&op, "x", x, FLOAT_TYPES) || !op_choices(&op, groups, &sorted) ||
      !OP_REQUIRE(
          &op,
          x->shape.rank > 0 && shape_equal(x->shape, tokens_shape(groups, shape_last(x->shape))),
          "x must be [..., D] for ids [..., top_k], got x of shape %s and ids of shape %s",
          SHAPE_TEXT(x->shape), SHAPE_TEXT(groups->shape))) {
    return op_end(&op);
  }
  gk_shape shape = SHAPE(shape_numel(groups->shape), shape_last(x->shape));
  gk_tensor *out = op_result(&op, "y", y, x->dtype, shape);
  op_take_rows(&op, out, op_contiguous(&op, x), sorted.source);
  dispatch_slots *slots = op_save(&op, saved, dispatch_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_gradient(&op, &slots->dx, "x", x);
    save_tensor(&op, &slots->inverse, "groups", sorted.inverse);
  }
  return op_end(&op);
}

typedef struct {
  const gk_tensor *dy;
  grad_slot drows, dweights;
  const gk_tensor *inverse, *weights, *rows;
} combine_slots;

static void combine_backward(op_frame *op, void *state) {
  const combine_slots *slots = state;
  gk_tensor *drows = slots->drows.tensor, *dweights = slots->dweights.tensor;
  if (!drows && !dweights) return;
  const gk_tensor *dout = op_contiguous(op, slots->dy), *inverse = slots->inverse;
  const gk_tensor *weights = op_as(op, slots->weights, GK_F32);
  const gk_tensor *rows = dweights ? op_contiguous(op, slots->rows) : NULL;
  OP_RUN(op, combine_backward, .rows = rows_behind(dout, rows, inverse, weights),
         .dout = dout->data, .drows = data_or_null(drows), .dweights = data_or_null(dweights),
         .dweights_dtype = dweights ? dweights->dtype : GK_F32);
}

gk_status gk_combine(gk_context *cx, const gk_tensor *y, const gk_groups *groups,
                     const gk_tensor *weights, gk_tensor **out, gk_saved **saved) {
  op_frame op = op_begin(cx, "combine");
  sorted_ids sorted;
  if (!op_input(&op, "y", y, FLOAT_TYPES) || !op_choices(&op, groups, &sorted) ||
      !op_optional(&op, "weights", weights, FLOAT_TYPES) || !op_rank(&op, "y", y, 2) ||
      !op_shape(&op, "y", y, SHAPE(shape_numel(groups->shape), y->shape.size[1])) ||
      (weights && !op_shape(&op, "weights", weights, groups->shape))) {
    return op_end(&op);
  }
  gk_tensor *sum = op_result(&op, "out", out, y->dtype, tokens_shape(groups, y->shape.size[1]));
  const gk_tensor *rows = op_contiguous(&op, y);
  op_combine(&op, sum, rows, sorted.inverse, op_as(&op, weights, GK_F32), NULL);
  combine_slots *slots = op_save(&op, saved, combine_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, sum);
    save_gradient(&op, &slots->drows, "y", y);
    save_gradient(&op, &slots->dweights, "weights", weights);
    save_tensor(&op, &slots->inverse, "groups", sorted.inverse);
    save_tensor(&op, &slots->weights, "weights", weights);
    save_tensor(&op, &slots->rows, "y", weights ? y : NULL);
  }
  return op_end(&op);
}

// ---- SwiGLU, over a last axis that holds the gates and then the values ----

swiglu_form op_swiglu_form(op_frame *op, const char *prefix, gk_swiglu_options o) {
  op_positive_option(op, prefix, "alpha", o.alpha);
  op_positive_option(op, prefix, "limit", o.limit == INFINITY ? 0 : o.limit);
  OP_REQUIRE(op, fabs(o.shift) <= FLT_MAX, "%sshift must be finite, got %g", prefix, o.shift);
  swiglu_form form = {o.alpha != 0 ? (float)o.alpha : 1, o.limit != 0 ? (float)o.limit : INFINITY,
                      (float)o.shift};
  return form.alpha == 1 && form.limit == INFINITY && form.shift == 0 ? (swiglu_form){0} : form;
}

void op_swiglu(op_frame *op, swiglu_form form, gk_tensor *out, const gk_tensor *h,
               const gk_tensor *dy) {
  h = op_contiguous(op, h);
  dy = op_contiguous(op, dy);
  OP_RUN(op, swiglu, .out = out->data, .h = h->data, .dy = data_or_null(dy), .dtype = h->dtype,
         .rows = shape_product(h->shape, 0, h->shape.rank - 1), .width = shape_last(h->shape) / 2,
         .form = form);
}

typedef struct {
  const gk_tensor *dy;
  grad_slot dh;
  const gk_tensor *h;
  swiglu_form form;
} swiglu_slots;

static void swiglu_backward(op_frame *op, void *state) {
  const swiglu_slots *slots = state;
  if (slots->dh.tensor) op_swiglu(op, slots->form, slots->dh.tensor, slots->h, slots->dy);
}

gk_status gk_swiglu_with_sized(gk_context *cx, const gk_tensor *h, const gk_swiglu_options *options,
                               gk_tensor **y, gk_saved **saved, size_t options_size) {
  op_frame op = op_begin(cx, "swiglu");
  swiglu_form form =
      op_swiglu_form(&op, "", OP_OPTIONS(&op, gk_swiglu_options, options, options_size));
  if (!op_input(&op, "h", h, FLOAT_TYPES) ||
      !OP_REQUIRE(&op, h->shape.rank > 0 && shape_last(h->shape) % 2 == 0,
                  "h must have a last axis of even size, got shape %s", SHAPE_TEXT(h->shape))) {
    return op_end(&op);
  }
  gk_shape shape = h->shape;
  shape.size[shape.rank - 1] /= 2;
  gk_tensor *out = op_result(&op, "y", y, h->dtype, shape);
  op_swiglu(&op, form, out, h, NULL);
  swiglu_slots *slots = op_save(&op, saved, swiglu_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_gradient(&op, &slots->dh, "h", h);
    save_tensor(&op, &slots->h, "h", h);
    slots->form = form;
  }
  return op_end(&op);
}

gk_status gk_swiglu(gk_context *cx, const gk_tensor *h, gk_tensor **y, gk_saved **saved) {
  return gk_swiglu_with(cx, h, NULL, y, saved);
}
