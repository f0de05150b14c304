// Random fills from the counter-based Philox generator, and arange. Threads take spans of the
// output. A value depends only on the seed and its counter, so the split does not change it.
#include "ops/random/common.h"

#include "cpu/cpu.h"
#include "ops/random/philox.h"

VECTORISED FLATTENED static void draw_floats(const draw_args *args, rng_state state, int64_t first,
                                             int64_t count) {
  float values[SPAN], most = below_one(args->dtype);
  int64_t blocks = ceil_div(count, PHILOX_WORDS), start = first / PHILOX_WORDS;
  if (args->distribution == DRAW_NORMAL) {
    for (int64_t i = 0; i < blocks; i++)
      draw_normals(philox(state, start + i), &values[i * PHILOX_WORDS]);
  } else if (args->distribution == DRAW_EXPONENTIAL) {
    for (int64_t i = 0; i < blocks; i++)
      draw_exponentials(philox(state, start + i), &values[i * PHILOX_WORDS]);
  } else {
    for (int64_t i = 0; i < blocks; i++)
      draw_uniforms(philox(state, start + i), most, &values[i * PHILOX_WORDS]);
  }
  if (args->distribution == DRAW_BERNOULLI) {
    uint8_t *restrict y = (uint8_t *)args->y + first;
    // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): the blocks cover `count`
    for (int64_t i = 0; i < count; i++) y[i] = values[i] >= args->threshold;
  } else {
    store_span(element_at(args->y, args->dtype, first), args->dtype, 1, values, count);
  }
}

static void draw_integers(const draw_args *args, rng_state state, int64_t first, int64_t count) {
  for (int64_t i = first; i < first + count; i++) {
    store_integer(args->y, args->dtype, i, draw_integer(philox(state, i), args->high));
  }
}

static void draw_spans(task_range r) {
  const draw_args *args = r.args;
  FOR_RANGE (number, r) {
    int64_t first = number * SPAN, count = min64(SPAN, args->count - first);
    if (args->distribution == DRAW_INTEGERS) {
      draw_integers(args, *r.queue->rng, first, count);
    } else {
      draw_floats(args, *r.queue->rng, first, count);
    }
  }
}

gk_status cpu_draw(queue *q, const draw_args *args) {
  if (args->y) parallel_for(q, ceil_div(args->count, SPAN), args->count, draw_spans, args);
  q->rng->position += (uint64_t)counters_used(args);
  return GK_OK;
}

static void store_positions(task_range r) {
  const arange_args args = *(const arange_args *)r.args;
  FOR_RANGE (i, r) store_arange(&args, i);
}

gk_status cpu_arange(queue *q, const arange_args *args) {
  parallel_for(q, args->count, args->count, store_positions, args);
  return GK_OK;
}

gk_status cpu_check_weights(queue *q, const check_weights_args *args) {
  for (int64_t row = 0; row < args->rows; row++) check_row(args, row, queue_faults(q, "weights"));
  return GK_OK;
}
