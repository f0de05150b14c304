// The functions that the formulas in args.h call, on the CPU and on a GPU.
#ifndef GK_KERNELS_OPS_ELEMENTWISE_COMMON_H
#define GK_KERNELS_OPS_ELEMENTWISE_COMMON_H

#include "common/activation.h"
#include "common/fault.h"
#include "ops/elementwise/args.h"

// A GPU thread applies a formula to eight elements. These functions are too long to inline eight
// times.
#ifdef __CUDACC__
#define LONG_FUNCTION static __device__ __noinline__
#else
#define LONG_FUNCTION static inline
#include "ops/elementwise/host_power.h"
#endif

HOST_DEVICE float inverse_sqrt(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1 / sqrtf(x);
#endif
}

LONG_FUNCTION float sine(float x) {
  return sinf(x);
}

LONG_FUNCTION float cosine(float x) {
  return cosf(x);
}

LONG_FUNCTION float power(float base, float exponent) {
#ifdef __CUDACC__
  return powf(base, exponent);
#else
  return host_power(base, exponent);
#endif
}

// The partial derivatives of a power by its base and by its exponent. Each is 0 where the power is
// constant, although the general formula gives 0 times infinity there.

LONG_FUNCTION float pow_grad_base(float base, float exponent) {
  return exponent * power(base, exponent - (float)(exponent != 0));
}

LONG_FUNCTION float pow_grad_exponent(float base, float exponent) {
  return power(base, exponent) * logf(base == 0 && exponent >= 0 ? 1 : base);
}

// 0 for NaN.
HOST_DEVICE float sign_of(float x) {
  return (float)(x > 0) - (float)(x < 0);
}

// Any NaN wins, and `high` does where the bounds cross.
HOST_DEVICE float clamp(float x, float low, float high) {
  float raised = ((x < low) | (low != low)) ? low : x;
  return ((raised > high) | (high != high)) ? high : raised;
}

LONG_FUNCTION float log_one_plus(float x) {
  return log1pf(x);
}

LONG_FUNCTION float softplus(float x) {
  return (x < 0 ? 0 : x) + log1pf(exp_float(-fabsf(x)));
}

// The tanh form of GELU is x sigmoid(v), where v = 2 sqrt(2 / pi) (x + 0.044715 x^3).
#define GELU_LINEAR 1.59576912F
#define GELU_CUBIC (GELU_LINEAR * 0.044715F)

HOST_DEVICE float gelu_tanh(float x) {
  return above_minus_infinity(x) * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x));
}

HOST_DEVICE float gelu_tanh_slope(float given) {
  float x = clamp(given, -100, 100);  // the slope is 0 or 1 long before, and no cube overflows
  float v = x * (GELU_LINEAR + GELU_CUBIC * x * x);
  return sigmoid(v) * (1 + x * sigmoid(-v) * (GELU_LINEAR + 3 * GELU_CUBIC * x * x));
}

// From a logit. A class with no weight costs nothing, even where its logit is infinite.
LONG_FUNCTION float binary_cross_entropy(float x, float target, float positive_weight) {
  float tail = log1pf(exp_float(-fabsf(x))), yes = positive_weight * target, no = 1 - target;
  float weight = x < 0 ? yes : no;
  return (weight == 0 ? 0 : weight * fabsf(x)) + (yes + no) * tail;
}

// The derivative of a p-norm by its element x.
LONG_FUNCTION float norm_slope(float x, float norm, float p) {
  float slope = copysignf(power(fabsf(x) / norm, p - 1), x);
  return ((x == 0) | (norm == 0)) ? 0 : slope;
}

HOST_DEVICE float with_sign_of_divisor(float rest, float b) {
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

LONG_FUNCTION float real_modulo(float a, float b) {
  return with_sign_of_divisor(fmodf(a, b), b);
}

HOST_DEVICE uint64_t floor_divide(int64_t a, int64_t b, fault_sink faults) {
  if (b == 0) {
    report_fault(faults, FAULT_ZERO, 0, 0);
    return 0;
  }
  if (b == -1) return 0 - (uint64_t)a;  // dividing INT64_MIN would trap
  int64_t quotient = a / b;
  return (uint64_t)(quotient - (quotient * b != a && (a < 0) != (b < 0)));
}

HOST_DEVICE uint64_t integer_power(int64_t base, int64_t exponent, fault_sink faults) {
  if (exponent < 0) report_fault(faults, FAULT_NEGATIVE, exponent, 0);
  uint64_t result = 1;
  for (uint64_t square = (uint64_t)base; exponent > 0; exponent /= 2, square *= square) {
    if (exponent % 2 == 1) result *= square;
  }
  return result;
}

// `places` is in two's complement, and a negative number of them shifts right.
HOST_DEVICE uint64_t shift_left(int64_t bits, uint64_t places) {
  uint64_t back = 0 - places;
  return places < 64 ? (uint64_t)bits << places : back < 64 ? (uint64_t)bits >> back : 0;
}

// total * fraction / 2^FRACTION_BITS, rounded down.
HOST_DEVICE int64_t share_of(int64_t total, int64_t fraction) {
  return (int64_t)((__uint128_t)(uint64_t)total * (uint64_t)fraction >> FRACTION_BITS);
}

// |a - b|, or INT64_MAX if it is more.
HOST_DEVICE int64_t integer_gap(int64_t a, int64_t b) {
  uint64_t gap = (uint64_t)max64(a, b) - (uint64_t)min64(a, b);
  return gap > INT64_MAX ? INT64_MAX : (int64_t)gap;
}

#endif
