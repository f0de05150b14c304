// Choosing the next token from each row of logits.
#include "ops/random/random.h"

// NOLINTNEXTLINE(misc-redundant-expression)
static_assert(GK_SAMPLE_MAX_VOCABULARY == 1 << TOKEN_BITS, "the kernels' limit is the stated one");

// Beyond these, logits that differ at all are infinitely far apart, or all are equal.
#define LEAST_TEMPERATURE 1e-200
#define GREATEST_TEMPERATURE 1e200

static bool check_logits(op_frame *op, const gk_tensor *logits) {
  return op_input(op, "logits", logits, FLOAT_TYPES) &&
         OP_REQUIRE(op,
                    logits->shape.rank > 0 && shape_last(logits->shape) > 0 &&
                        shape_last(logits->shape) <= GK_SAMPLE_MAX_VOCABULARY,
                    "logits must have a last axis of 1 to %d tokens, got shape %s",
                    GK_SAMPLE_MAX_VOCABULARY, SHAPE_TEXT(logits->shape));
}

static bool check_for_each_row(op_frame *op, const char *name, const gk_tensor *t, unsigned types,
                               gk_shape rows) {
  return !t || (op_input(op, name, t, types) && op_shape(op, name, t, rows));
}

static bool check_options(op_frame *op, double temperature, const gk_sample_options *o,
                          gk_shape rows) {
  return OP_REQUIRE(op, temperature >= 0 && isfinite(temperature),
                    "temperature must be finite and not negative, got %g", temperature) &&
         op_count(op, "top_k", o->top_k) &&
         OP_REQUIRE(op, o->top_p >= 0 && o->top_p <= 1, "top_p must be from 0 to 1, got %g",
                    o->top_p) &&
         OP_REQUIRE(op, o->seeds || !o->positions, "positions need seeds") &&
         check_for_each_row(op, "seeds", o->seeds, TYPE(GK_I64), rows) &&
         check_for_each_row(op, "positions", o->positions, INDEX_TYPES, rows);
}

gk_status gk_sample_sized(gk_context *cx, const gk_tensor *logits, double temperature,
                          const gk_sample_options *options, gk_tensor **ids, size_t options_size) {
  op_frame op = op_begin(cx, "sample");
  gk_sample_options o = OP_OPTIONS(&op, gk_sample_options, options, options_size);
  if (!check_logits(&op, logits)) return op_end(&op);
  int last = logits->shape.rank - 1;
  gk_shape rows = shape_without(logits->shape, last);
  if (!check_options(&op, temperature, &o, rows)) return op_end(&op);
  gk_tensor *out = op_result(&op, "ids", ids, GK_I64, rows);
  if (!out || shape_numel(rows) == 0) return op_end(&op);

  const gk_tensor *x = logits->stride[last] == 1 ? logits : op_contiguous(&op, logits);
  const gk_tensor *starts = x ? op_view(&op, x, 0, rows, x->stride) : NULL;
  if (!starts) return op_end(&op);
  sample_args args = {WALK(rows, starts, o.seeds, o.positions), shape_last(x->shape), .top_p = 1,
                      .ids = out->data};
  if (temperature > 0 && o.top_k != 1) {
    args.inverse_temperature = 1 / fmin(fmax(temperature, LEAST_TEMPERATURE), GREATEST_TEMPERATURE);
    if (o.top_k < args.length) args.top_k = o.top_k;
    if (o.top_p > 0) args.top_p = o.top_p;
  }
  OP_RUN_ARGS(&op, sample, &args);
  if (temperature > 0 && !o.seeds) OP_DRAW(&op, DRAW_INTEGERS, .count = args.rows.count);
  return op_end(&op);
}
