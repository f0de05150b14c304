// Rotary positions. The gradient is the same op turning the other way, so x is not kept.
#include "ops/rotary.h"

#include <float.h>

#include "gk/layer_bindings.h"
#include "ops/rotary/common.h"
#include "ops/saved.h"

#define DEFAULT_BASE 10000

// The options with their defaults filled in, and the axis counted from 0.
typedef struct {
  gk_rotary_options options;
  int axis;
  const gk_tensor *norm;  // the contiguous weight of an RMSNorm that comes first, or NULL
  double eps;
} rotary_params;

// Whether the position changes along an axis of x.
static bool is_token_axis(const rotary_params *p, int axis) {
  const gk_tensor *positions = p->options.positions;
  return axis == p->axis || (axis == 0 && positions && positions->shape.rank == 2);
}

// The first feature of each token's first head, or of each head of the first token.
static const gk_tensor *row_starts(op_frame *op, const rotary_params *p, const gk_tensor *t,
                                   bool of_tokens) {
  gk_shape shape = {0};
  int64_t stride[GK_MAX_AXES] = {0};
  for (int axis = 0; axis < t->shape.rank - 1; axis++) {
    if (is_token_axis(p, axis) != of_tokens) continue;
    stride[shape.rank] = t->stride[axis];
    shape.size[shape.rank++] = t->shape.size[axis];
  }
  return op_view(op, t, 0, shape, stride);
}

static void copy_unturned(op_frame *op, gk_tensor *y, const gk_tensor *x, int64_t features) {
  int last = x->shape.rank - 1;
  gk_shape rest = x->shape;
  rest.size[last] -= features;
  if (rest.size[last] == 0 || tensors_coincide(y, x)) return;
  gk_tensor *to = op_view(op, y, features * y->stride[last], rest, y->stride);
  op_copy(op, to, op_view(op, x, features * x->stride[last], rest, x->stride));
}

static void run_rotary(op_frame *op, const rotary_params *p, gk_tensor *y, const gk_tensor *x) {
  if (!op_ok(op) || shape_numel(x->shape) == 0) return;
  const gk_rotary_options *o = &p->options;
  const gk_tensor *y_tokens = row_starts(op, p, y, true), *y_heads = row_starts(op, p, y, false);
  const gk_tensor *x_tokens = row_starts(op, p, x, true), *x_heads = row_starts(op, p, x, false);
  const gk_tensor *table = op_as(op, o->frequencies, GK_F64);
  int last = x->shape.rank - 1;
  OP_RUN(op, rotary, .tokens = WALK(y_tokens->shape, y_tokens, x_tokens, o->positions),
         .heads = WALK(y_heads->shape, y_heads, x_heads), .offset = o->offset,
         .pairs = o->features / 2, .y_stride = y->stride[last], .x_stride = x->stride[last],
         .interleaved = o->interleaved, .turns_per_radian = (o->inverse ? -1 : 1) / TURN,
         .frequencies = table ? table->data : NULL, .log2_ratio = rotary_log2_ratio(o),
         .scale = (float)(o->inverse ? 1 / o->scale : o->scale),
         .norm_weight = data_or_null(p->norm), .norm_dtype = p->norm ? p->norm->dtype : GK_F32,
         .norm_eps = (float)p->eps);
  copy_unturned(op, y, x, o->features);
}

typedef struct {
  const gk_tensor *dy;
  grad_slot dx;
  rotary_params params;
} rotary_slots;

static void rotary_backward(op_frame *op, void *state) {
  const rotary_slots *slots = state;
  rotary_params p = slots->params;
  // The transpose rotates back as the inverse does, but has the forward pass's own factor.
  p.options.inverse = !p.options.inverse;
  p.options.scale = 1 / p.options.scale;
  if (slots->dx.tensor) run_rotary(op, &p, slots->dx.tensor, slots->dy);
}

static bool check_positions(op_frame *op, const rotary_params *p, const gk_tensor *x) {
  const gk_tensor *positions = p->options.positions;
  if (!positions) return true;
  gk_shape shared = SHAPE(x->shape.size[p->axis]);
  gk_shape each = SHAPE(x->shape.size[0], shared.size[0]);
  return op_input(op, "positions", positions, INDEX_TYPES) &&
         (p->axis == 0
              ? op_shape(op, "positions", positions, shared)
              : OP_REQUIRE(
                    op,
                    shape_equal(positions->shape, shared) || shape_equal(positions->shape, each),
                    "positions must have shape %s or %s, got %s", SHAPE_TEXT(shared),
                    SHAPE_TEXT(each), SHAPE_TEXT(positions->shape)));
}

// A table takes the place of the base, and sets the number of features.
static bool check_frequencies(op_frame *op, gk_rotary_options *o, const char *prefix,
                              const char *name, const gk_tensor *x) {
  const gk_tensor *table = o->frequencies;
  if (!table) return true;
  if (!op_input(op, "frequencies", table, TYPE(GK_F32) | TYPE(GK_F64)) ||
      !op_rank(op, "frequencies", table, 1) ||
      !OP_REQUIRE(op, o->base == 0, "%sbase must be left out if there are frequencies, got %g",
                  prefix, o->base)) {
    return false;
  }
  int64_t pairs = table->shape.size[0], most = shape_last(x->shape) / 2;
  if (!OP_REQUIRE(op, pairs >= 1 && pairs <= most,
                  "frequencies must have 1 to %" PRId64 " elements for %s %s, got %" PRId64, most,
                  name, SHAPE_TEXT(x->shape), pairs)) {
    return false;
  }
  if (o->features == 0) o->features = 2 * pairs;
  return OP_REQUIRE(op, o->features == 2 * pairs,
                    "%sfeatures must be twice the %" PRId64 " frequencies, got %" PRId64, prefix,
                    pairs, o->features);
}

static bool check_features(op_frame *op, gk_rotary_options *o, const char *prefix, const char *name,
                           const gk_tensor *x) {
  int64_t width = shape_last(x->shape);
  if (o->features != 0) {
    return OP_REQUIRE(op, o->features > 0 && o->features <= width && o->features % 2 == 0,
                      "%sfeatures must be even and from 2 to %s's %" PRId64 ", got %" PRId64,
                      prefix, name, width, o->features);
  }
  o->features = width;
  return OP_REQUIRE(op, width % 2 == 0, "%s must have a last axis of even size, got shape %s", name,
                    SHAPE_TEXT(x->shape));
}

// Kernels multiply by the scale or by its reciprocal, in f32.
bool check_rotation(op_frame *op, gk_rotary_options *o, const char *prefix, const char *name,
                    const gk_tensor *x) {
  if (!check_frequencies(op, o, prefix, name, x) || !check_features(op, o, prefix, name, x)) {
    return false;
  }
  if (o->base == 0) o->base = DEFAULT_BASE;
  if (o->scale == 0) o->scale = 1;
  return OP_REQUIRE(op, o->base >= 1 && isfinite(o->base),
                    "%sbase must be a finite number of at least 1, got %g", prefix, o->base) &&
         OP_REQUIRE(op, o->scale >= FLT_MIN && o->scale <= FLT_MAX,
                    "%sscale must be above 0 and in the range of f32, got %g", prefix, o->scale);
}

static bool check_arguments(op_frame *op, rotary_params *p, const gk_tensor *x) {
  gk_rotary_options *o = &p->options;
  return op_input(op, "x", x, FLOAT_TYPES) &&
         OP_REQUIRE(op, x->shape.rank >= 2, "x must have at least 2 axes, got shape %s",
                    SHAPE_TEXT(x->shape)) &&
         op_axis(op, x, &p->axis) &&
         OP_REQUIRE(op, p->axis < x->shape.rank - 1,
                    "axis must not be the last of x %s, which holds the features",
                    SHAPE_TEXT(x->shape)) &&
         check_rotation(op, o, "", "x", x) &&
         OP_REQUIRE(op, o->offset >= -GK_ROTARY_MAX_OFFSET && o->offset <= GK_ROTARY_MAX_OFFSET,
                    "offset must be from -2^32 to 2^32, got %" PRId64, o->offset) &&
         check_positions(op, p, x);
}

// The kernel takes any strides, so a destination needs no temporary.
static gk_tensor *result_like(op_frame *op, gk_tensor **y, const gk_tensor *x) {
  if (!y || !*y) return op_result(op, "y", y, x->dtype, x->shape);
  return op_target(op, "y", *y, TYPE(x->dtype)) && op_shape(op, "y", *y, x->shape) ? *y : NULL;
}

gk_status gk_rotary_sized(gk_context *cx, const gk_tensor *x, int axis,
                          const gk_rotary_options *options, gk_tensor **y, gk_saved **saved,
                          size_t options_size) {
  op_frame op = op_begin(cx, "rotary");
  rotary_params p = {OP_OPTIONS(&op, gk_rotary_options, options, options_size), axis};
  gk_tensor *out = check_arguments(&op, &p, x) ? result_like(&op, y, x) : NULL;
  if (!out) return op_end(&op);
  run_rotary(&op, &p, out, op_unaliased(&op, x, out));
  rotary_slots *slots = op_save(&op, saved, rotary_backward, sizeof *slots);
  if (slots) {
    slots->params = p;
    save_result(&op, &slots->dy, out);
    save_gradient(&op, &slots->dx, "x", x);
    save_tensor(&op, &slots->params.options.positions, "positions", p.options.positions);
    save_tensor(&op, &slots->params.options.frequencies, "frequencies", p.options.frequencies);
  }
  return op_end(&op);
}

gk_status gk_normed_rotary(gk_context *cx, const gk_tensor *x, int axis,
                           const gk_rotary_options *options, const gk_tensor *weight, double eps,
                           gk_tensor **y) {
  op_frame op = op_begin(cx, "rotary");
  rotary_params p = {*options, axis, .eps = eps};
  if (check_arguments(&op, &p, x) && op_input(&op, "the norm's weight", weight, FLOAT_TYPES) &&
      op_shape(&op, "the norm's weight", weight, SHAPE(shape_last(x->shape))) &&
      OP_REQUIRE(&op, p.options.features == shape_last(x->shape), "all features must turn") &&
      OP_REQUIRE(&op, eps >= 0 && eps <= FLT_MAX, "eps must be finite and not negative, got %g",
                 eps)) {
    p.norm = op_contiguous(&op, weight);
    gk_tensor *out = op_result(&op, "y", y, x->dtype, x->shape);
    op_order_like(&op, out, x);
    run_rotary(&op, &p, out, x);
  }
  return op_end(&op);
}
