// Rotary position embedding (RoPE) of x [tokens, heads, 2 * pairs], with any strides. A thread
// takes a token, computes its sines and cosines once, and rotates the rows of all its heads with
// them. The pairs are taken CHUNK at a time, so that everything fits on the stack.
#include "ops/rotary/common.h"

#include "cpu/cpu.h"

#define CHUNK 256  // pairs at a time

typedef struct {
  const rotary_args *args;
  int64_t first, count;
  double frequency[CHUNK];
} pair_chunk;

VECTORISED static void find_rotations(rotation *restrict r, const pair_chunk *p, double position) {
  float scale = p->args->scale;
  for (int64_t i = 0; i < p->count; i++) r[i] = rotation_by(position * p->frequency[i], scale);
}

VECTORISED static void rotate_all(const rotation *r, int64_t count, float *restrict first,
                                  float *restrict second) {
  for (int64_t i = 0; i < count; i++) rotate(r[i], &first[i], &second[i]);
}

VECTORISED static void norm_side(const rotary_args *args, float *side, int64_t count, float factor,
                                 int64_t start, int64_t step) {
  float weight[CHUNK];
  load_span(weight, element_at(args->norm_weight, args->norm_dtype, start), args->norm_dtype, step,
            count);
  for (int64_t i = 0; i < count; i++) side[i] = side[i] * factor * weight[i];
}

static void rotate_token(const rotary_args *args, const pair_chunk *p, int64_t number) {
  const strided *y = &args->tokens.operand[ROTARY_Y], *x = &args->tokens.operand[ROTARY_X];
  int64_t step = args->interleaved ? 2 : 1, partner = args->interleaved ? 1 : args->pairs;
  int64_t start[2] = {p->first * step, p->first * step + partner};
  rotary_token token = rotary_token_at(args, number);
  rotation r[CHUNK];
  float side[2][CHUNK];
  find_rotations(r, p, token.position);
  for (int64_t head = 0; head < args->heads.count; head++) {
    int64_t at[2];
    rotary_row(args, &token, head, at);
    float factor = args->norm_weight ? norm_factor(args, row_squares(args, at[ROTARY_X])) : 1;
    for (int s = 0; s < 2; s++) {
      const void *from = element_at(x->data, x->dtype, at[ROTARY_X] + start[s] * args->x_stride);
      load_span(side[s], from, x->dtype, step * args->x_stride, p->count);
      if (args->norm_weight) norm_side(args, side[s], p->count, factor, start[s], step);
    }
    rotate_all(r, p->count, side[0], side[1]);
    for (int s = 0; s < 2; s++) {
      void *to = element_at(y->data, y->dtype, at[ROTARY_Y] + start[s] * args->y_stride);
      store_span(to, y->dtype, step * args->y_stride, side[s], p->count);
    }
  }
}

static void rotate_tokens(task_range r) {
  const pair_chunk *p = r.args;
  FOR_RANGE (number, r) rotate_token(p->args, p, number);
}

gk_status cpu_rotary(queue *q, const rotary_args *args) {
  int64_t tokens = args->tokens.count, rows = tokens * args->heads.count;
  pair_chunk p;
  p.args = args;
  for (p.first = 0; p.first < args->pairs; p.first += CHUNK) {
    p.count = min64(CHUNK, args->pairs - p.first);
    for (int64_t i = 0; i < p.count; i++) p.frequency[i] = rotary_frequency(args, p.first + i);
    parallel_for(q, tokens, 2 * rows * p.count, rotate_tokens, &p);
  }
  return GK_OK;
}
