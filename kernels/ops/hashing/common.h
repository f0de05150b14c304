// The arithmetic on binary codes that the CPU and the GPU share.
//
// gather_lse depends on x only through h = scale (x[..][1] - x[..][0]) / 2. With a code's bits as
// signs s = -1 or 1, its score is the dot product of h and s, plus a constant of the row that
// cancels in the loss. A row's codes have two sides: the positives, which have its label, and the
// negatives. A negative has the weight exp(score), and a positive exp(-score). The loss needs each
// side's total weight, which is a logsumexp, and its gradient needs each side's weighted mean of
// every sign. So the forward pass computes both, and the backward pass only multiplies by dy.
//
// Scores here are in base 2.
#ifndef GK_KERNELS_OPS_HASHING_COMMON_H
#define GK_KERNELS_OPS_HASHING_COMMON_H

#include <float.h>

#include "common/numeric.h"
#include "ops/hashing/args.h"

enum { NEGATIVES, POSITIVES, SIDES };

#define LOG2_E 1.4426950408889634
#define LN_2 0.6931471805599453

// A row whose sum of |h| is not below this has a loss of NaN.
#define SCORE_LIMIT 0x1p126F

// One row's sums over some of the codes. Weights are divided by 2^shift.
typedef struct {
  float shift[SIDES];  // -FLT_MAX will do for a side with no codes; NaN past SCORE_LIMIT
  float total[SIDES];
  int positives;
} lse_totals;

// The sums of weight times sign, for one bit.
typedef struct {
  float of[SIDES];
} lse_moments;

// The partial sums of a call whose codes are split into `count` parts.
typedef struct {
  int count;
  lse_totals *totals;    // [count, rows]
  lse_moments *moments;  // [count, rows, bits]
} lse_parts;

static inline bool allocate_parts(queue *q, const gather_lse_args *args, lse_parts *parts) {
  size_t rows = (size_t)(parts->count * args->rows);
  parts->totals = (lse_totals *)queue_scratch(q, rows * sizeof(lse_totals));
  parts->moments = (lse_moments *)queue_scratch(q, rows * (size_t)args->bits * sizeof(lse_moments));
  return parts->totals && parts->moments;
}

// frexpf, for a total weight: a normal float above 0, or NaN.
HOST_DEVICE float split_total(float total, int *exponent) {
  *exponent = (int)(float_bits(total) >> 23 & 0xFF) - 126;
  return total == total ? bits_float((float_bits(total) & 0x7FFFFF) | 126U << 23) : total;
}

// For a divisor below 2^126. An exact division is long, and would make small calls wait for its
// code.
HOST_DEVICE float quick_quotient(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fdividef(a, b);
#else
  return a / b;
#endif
}

// Writes one bit's gradient and, for bit 0, the loss, from the sums over all codes.
HOST_DEVICE void finish_loss(const gather_lse_args *args, int64_t row, int bit, lse_totals t,
                             lse_moments m) {
  float loss = 0, bit_grad = 0;
  if (t.positives > 0 && t.positives < args->columns) {
    // The exponents are added separately, so that totals far from 1 cost no precision.
    int up, down;
    float fraction = split_total(t.total[NEGATIVES], &up) * split_total(t.total[POSITIVES], &down);
    if (args->use_count) fraction = quick_quotient(fraction, (float)t.positives);
    float margin = t.shift[NEGATIVES] + t.shift[POSITIVES] + (float)(up + down) + log2f(fraction);
    float lesser = exp2f(-fabsf(margin));
    loss = (margin > 0 ? margin * (float)LN_2 : 0) + log1pf(lesser);
    float mean_difference = quick_quotient(m.of[NEGATIVES], t.total[NEGATIVES]) -
                            quick_quotient(m.of[POSITIVES], t.total[POSITIVES]);
    bit_grad = quick_quotient(margin > 0 ? 1 : lesser, 1 + lesser) * (0.5F * (float)args->scale) *
               mean_difference;
  }
  if (bit == 0) args->loss[row] = loss;
  if (args->bit_grads) args->bit_grads[row * args->bits + bit] = bit_grad;
}

HOST_DEVICE void store_bit_gradient(const gather_lse_backward_args *args, int64_t row, int bit) {
  int64_t at = row * args->bits + bit;
  float gradient = args->dy[row * args->dy_stride] * args->bit_grads[at];
  store_float(args->dx, args->dtype, 2 * at, 0 - gradient);
  store_float(args->dx, args->dtype, 2 * at + 1, gradient);
}

HOST_DEVICE bool prefers_one(const pack_codes_args *args, int64_t row, int bit) {
  int64_t at = 2 * (row * args->bits + bit);
  return load_float(args->x, args->dtype, at + 1) > load_float(args->x, args->dtype, at);
}

HOST_DEVICE void unpack_bit(const unpack_codes_args *args, int64_t row, int bit) {
  int64_t at = 2 * (row * args->bits + bit);
  uint64_t code = (uint64_t)load_integer(args->codes.data, args->codes.dtype, row);
  float state = (float)(code >> bit & 1);
  store_float(args->x, args->dtype, at, 1 - state);
  store_float(args->x, args->dtype, at + 1, state);
}

#endif
