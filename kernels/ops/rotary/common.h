// The angles of RoPE, which the CPU and the GPU share. An angle is measured in turns, and stays in
// f64 until range reduction has removed the whole turns: in f32 it would be 0.004 radians off at
// position 100,000.
#ifndef GK_KERNELS_OPS_ROTARY_COMMON_H
#define GK_KERNELS_OPS_ROTARY_COMMON_H

#include "common/numeric.h"
#include "ops/rotary/args.h"
#include "ops/rowwise/common.h"

#define TURN 6.283185307179586

typedef struct {
  float cosine, sine;
} rotation;

typedef struct {
  int64_t at[3];  // in each operand
  double position;
} rotary_token;

HOST_DEVICE rotary_token rotary_token_at(const rotary_args *args, int64_t number) {
  const strided *given = &args->tokens.operand[ROTARY_POSITIONS];
  rotary_token token;
  walk_offsets(&args->tokens, number, 3, token.at);
  int64_t position =
      given->data ? load_integer(given->data, given->dtype, token.at[ROTARY_POSITIONS]) : number;
  token.position = (double)position + (double)args->offset;
  return token;
}

// Where a token's row for one head starts in y and in x.
HOST_DEVICE void rotary_row(const rotary_args *args, const rotary_token *token, int64_t head,
                            int64_t *at) {
  walk_offsets(&args->heads, head, 2, at);
  at[ROTARY_Y] += token->at[ROTARY_Y];
  at[ROTARY_X] += token->at[ROTARY_X];
}

// A pair's frequency, in turns per position.
HOST_DEVICE double rotary_frequency(const rotary_args *args, int64_t pair) {
  return args->turns_per_radian *
         (args->frequencies ? args->frequencies[pair] : exp2((double)pair * args->log2_ratio));
}

// The sine and cosine times `scale`, by Taylor series around the nearest quarter turn. It has no
// branch or call, so a loop over it vectorises.
HOST_DEVICE rotation rotation_by(double turns, float scale) {
  double quarters = 4 * (turns - rint(turns)), nearest = rint(quarters);
  float a = (float)((quarters - nearest) * (TURN / 4)), aa = a * a, quarter = (float)nearest;
  float sine =
      a + a * aa * (-1.F / 6 + aa * (1.F / 120 + aa * (-1.F / 5040 + aa * (1.F / 362880))));
  float cosine = 1 + aa * (-1.F / 2 + aa * (1.F / 24 + aa * (-1.F / 720 + aa * (1.F / 40320))));
  float along = 1 - fabsf(quarter), across = quarter * (1 + along);  // of that quarter, -2 .. 2
  rotation r = {scale * (cosine * along - sine * across), scale * (sine * along + cosine * across)};
  return r;
}

// What the RMSNorm multiplies a row by, besides its weight.
HOST_DEVICE float norm_factor(const rotary_args *args, float squares) {
  return inverse_deviation(squares / (float)(2 * args->pairs) + args->norm_eps);
}

HOST_DEVICE float row_squares(const rotary_args *args, int64_t start) {
  const strided *x = &args->tokens.operand[ROTARY_X];
  float sum = 0;
  for (int64_t i = 0; i < 2 * args->pairs; i++) {
    float value = load_float(x->data, x->dtype, start + i * args->x_stride);
    sum += value * value;
  }
  return sum;
}

HOST_DEVICE void rotate(rotation r, float *first, float *second) {
  float a = *first, b = *second;
  *first = a * r.cosine - b * r.sine;
  *second = a * r.sine + b * r.cosine;
}

#endif
