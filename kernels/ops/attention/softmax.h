// Attention's arithmetic on one score and on one row, for the CPU, portable and sm90 kernels alike:
// how a dot product becomes a score, the online softmax, the end of a row, and dS. The kernels add
// only the loops over their own registers.
//
// A kernel works in one of two modes. In the general one it computes each score, and subtracts its
// row's maximum before it goes to base 2, so that a mask may be as large as any float. If
// score_is_linear, a GPU's kernels keep the dot products as they are and a row's base in base 2,
// so that an element of P takes one FMA and one ex2.
#ifndef GK_KERNELS_OPS_ATTENTION_SOFTMAX_H
#define GK_KERNELS_OPS_ATTENTION_SOFTMAX_H

#include <float.h>

#include "common/activation.h"
#include "ops/attention/args.h"

#ifdef __CUDACC__
#include "cuda/ptx.cuh"
#endif

// A GPU rounds once. Not every CPU can do that quickly.
HOST_DEVICE float multiply_add(float a, float b, float c) {
#ifdef __CUDA_ARCH__
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// On the CPU, results under 2^-100 become 0, so that no GEMM meets a subnormal number.
HOST_DEVICE float softmax_exp2(float x) {
#ifdef __CUDA_ARCH__
  return ex2_approx(x);
#else
  const float least = -100;
  float result = exp_float((x < least ? 0 : x) * (1 / LOG2_EF));
  return x < least ? 0 : result;
#endif
}

// ---- Scores ----

// With `approximate`, here and below, a GPU uses its special function unit, which is ample for
// results of 16 bits.

// The capped score over the cap, from -1 to 1.
HOST_DEVICE float cap_ratio(score_options options, float dot, bool approximate) {
#ifdef __CUDA_ARCH__
  if (approximate) return tanh_approx(dot * options.cap_rate);
#endif
  return tanhf(dot * options.cap_rate);
}

// The derivative of a capped score by the scaled dot product. The kernels multiply dS by it for dq
// and dk, and then by the scale.
HOST_DEVICE float cap_derivative(float ratio) {
  return multiply_add(-ratio, ratio, 1);
}

// The score of the dot product q . k, before any bias is added.
HOST_DEVICE float score_of(score_options options, float dot, bool approximate) {
  return options.softcap > 0 ? options.softcap * cap_ratio(options, dot, approximate)
                             : options.scale * dot;
}

// Where a head's row of the table has the bias for a key that is `distance` after its query.
HOST_DEVICE int32_t relative_column(const relative_bias *r, int32_t distance) {
  const int32_t column = distance + r->origin;
  const int32_t last = r->length - 1, capped = column < last ? column : last;
  return capped > 0 ? capped : 0;
}

// Whether a score in base 2 is the dot product times a positive number, linear_rate.
HOST_DEVICE bool score_is_linear(score_options options) {
  return options.scale > 0 && options.softcap == 0 && !options.has_bias;
}

HOST_DEVICE float linear_rate(score_options options) {
  return options.scale * LOG2_EF;
}

// The base for a row whose largest score is x times `rate`. linear_probability does not round
// that product, and from 2^31 on the difference passes the range of exp2. Rounding down then makes
// the row NaN, where rounding up would make it look empty.
HOST_DEVICE float base_for(float x, float rate) {
#ifdef __CUDA_ARCH__
  return __fmul_rd(x, rate);
#else
  return x * rate;
#endif
}

// An element of P in the linear mode. `base` is the row's base in the forward pass. In the backward
// pass it is the log_sum of its total, whose shift is 0.
HOST_DEVICE float linear_probability(float dot, float rate, float base) {
  return softmax_exp2(multiply_add(dot, rate, -base));
}

// The same in the general mode. In the forward pass the total is {the row's base, 0}.
HOST_DEVICE float probability(float score, row_total total) {
  return softmax_exp2(multiply_add(score - total.shift, LOG2_EF, -total.log_sum));
}

// An element of dS, which is also the bias's gradient.
HOST_DEVICE float score_gradient(float p, float dp, float delta) {
  return p * (dp - delta);
}

// ---- Rows ----

// The online softmax of the keys so far: `sum` adds up e^(score - base), and the base is in base 2
// if the mode is `linear`. It is always finite, so that absent scores, which are -inf, give 0 and
// not NaN.
typedef struct {
  float base, sum;
} softmax_row;

HOST_DEVICE softmax_row empty_softmax_row(void) {
  softmax_row row = {-FLT_MAX, 0};
  return row;
}

// e^difference, for two bases.
HOST_DEVICE float base_ratio(float difference, bool linear) {
  return softmax_exp2(linear ? difference : difference * LOG2_EF);
}

// Moves the base up to `largest`, if that is above it. Rescales the row's sum, and returns the
// factor by which the caller must rescale its output.
HOST_DEVICE float raise_base(softmax_row *row, float largest, bool linear) {
  const float old = row->base;
  if (largest > old) row->base = largest;
  const float factor = base_ratio(old - row->base, linear);
  row->sum *= factor;
  return factor;
}

// What a row comes to once all its keys and its sink are in.
typedef struct {
  bool is_empty;  // it has no key, and its output is 0
  float lse;
  row_total total;
  float factor, divisor;  // of the output
  float inverse;          // factor / divisor, or 0 if the row is empty
} softmax_end;

// `sink` is -inf if there is none.
HOST_DEVICE softmax_end end_softmax_row(softmax_row row, float sink, bool linear,
                                        bool approximate) {
  softmax_end end;
  end.is_empty = row.sum == 0;
  if (linear) sink = base_for(sink, LOG2_EF);
  const float sum = row.sum;  // an explicit FMA gives the same bits wherever this is inlined
  end.factor = raise_base(&row, sink, linear);
  end.divisor = multiply_add(sum, end.factor, base_ratio(sink - row.base, linear));
#ifdef __CUDA_ARCH__
  const float log = approximate ? __log2f(end.divisor) : log2f(end.divisor);
  const float inverse =
      approximate ? __fdividef(end.factor, end.divisor) : end.factor / end.divisor;
#else
  const float log = log2f(end.divisor), inverse = end.factor / end.divisor;
#endif
  end.inverse = end.is_empty ? 0 : inverse;
  end.total.shift = linear || end.divisor == 0 ? 0 : row.base;
  end.total.log_sum = linear ? row.base + log : log;
  end.lse = multiply_add(end.total.log_sum, 1 / LOG2_EF, end.total.shift);
  if (end.divisor == 0) end.total.log_sum = INFINITY;
  return end;
}

// A row's term of its sink's gradient: dS for a score whose dP is 0.
HOST_DEVICE float sink_gradient(float sink, row_total total, float delta, bool linear) {
  const float p =
      linear ? softmax_exp2(base_for(sink, LOG2_EF) - total.log_sum) : probability(sink, total);
  return sink == -INFINITY ? 0 : score_gradient(p, 0, delta);
}

#ifdef __CUDACC__

// In an accumulator of mma.sync or wgmma, four neighbouring lanes share a row.
__device__ inline float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

// Each of the four has summed its own columns.
__device__ inline softmax_row join_quad(softmax_row row) {
  row.sum += __shfl_xor_sync(ALL_LANES, row.sum, 1);
  row.sum += __shfl_xor_sync(ALL_LANES, row.sum, 2);
  return row;
}

#endif

#endif
