// Activations and their derivatives, for elementwise ops and for GEMM epilogues.
#ifndef GK_KERNELS_COMMON_ACTIVATION_H
#define GK_KERNELS_COMMON_ACTIVATION_H

#include <float.h>

#include "common/numeric.h"

// e^x to about 2 units in the last place. The host form has no call and no branch, so that loops
// over it vectorise.
HOST_DEVICE float exp_float(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  float bounded = x < -104.0F ? -104.0F : x > 89.0F ? 89.0F : x;
  float shifted = bounded * 1.44269504F + 0x1.8p23F;  // its low bits hold the nearest integer
  int32_t n = (int32_t)(float_bits(shifted) - float_bits(0x1.8p23F));
  float r = bounded - (float)n * 0.693359375F + (float)n * 2.12194440e-4F;
  float tail = 1 / 24.0F + r * (1 / 120.0F + r * (1 / 720.0F + r * (1 / 5040.0F)));
  float series = 1 + (r + r * r * (0.5F + r * (1 / 6.0F + r * tail)));
  uint32_t half = (uint32_t)(n >> 1);  // two factors, since 2^n alone may be out of range
  // A product that underflows is slow, and every masked score would make one.
  uint32_t last = ((uint32_t)n - half + 127) << 23 & -(uint32_t)(x > -104.0F);
  return series * bits_float((half + 127) << 23) * bits_float(last);
#endif
}

HOST_DEVICE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  float power;  // a subnormal one would be lost in the sum anyway
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.44269504F));
  return __fdividef(1.0F, 1.0F + power);
#else
  return 1.0F / (1.0F + exp_float(-x));
#endif
}

// The host form vectorises too. It writes the tail beyond |x| as exp(-x^2 / 2) t P(1 - t), where P
// is a minimax fit whose relative error is 2e-7.
HOST_DEVICE float normal_cdf(float x) {
#ifdef __CUDA_ARCH__
  return 0.5F * erfcf(-0.70710678F * x);
#else
  float t = 1 / (1 + 0.3F * fabsf(x)), u = 1 - t;
  float high = -0.131577422F + u * (-0.0117817258F + u * (0.0919880966F + u * -0.0354706236F));
  float fit = 0.5F + u * (-0.829804985F + u * (0.618158311F + u * (-0.0818795121F + u * high)));
  float tail = exp_float(-0.5F * x * x) * (t * fit);
  return (float)(x > 0) + copysignf(tail, 0 - x);
#endif
}

// SiLU and GELU multiply x by a factor that is 0 at an infinity, where the product must be 0 too.
// These two give them the nearest finite x, in one instruction on Hopper.

// NaN may be lost, so the factor has to carry it.
HOST_DEVICE float above_minus_infinity(float x) {
#ifdef __CUDA_ARCH__
  return fmaxf(x, -FLT_MAX);
#else
  return x < -FLT_MAX ? -FLT_MAX : x;
#endif
}

// NaN stays NaN.
HOST_DEVICE float nearest_finite(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(FLT_MAX));
  return x;
#else
  return x < -FLT_MAX ? -FLT_MAX : x > FLT_MAX ? FLT_MAX : x;
#endif
}

// NaN passes through every activation and its slope, and an infinity gives the limit.
HOST_DEVICE float activate(gk_activation act, float x) {
  switch (act) {
    case GK_ACT_RELU: return x < 0 ? 0 : x;
    case GK_ACT_SIGMOID: return sigmoid(x);
    case GK_ACT_SILU: return above_minus_infinity(x) * sigmoid(x);
    case GK_ACT_GELU: return above_minus_infinity(x) * normal_cdf(x);
    default: return x;
  }
}

HOST_DEVICE float activation_slope(gk_activation act, float x) {
  switch (act) {
    case GK_ACT_RELU: return x > 0 ? 1.0F : x <= 0 ? 0.0F : x;
    case GK_ACT_SIGMOID: return sigmoid(x) * sigmoid(-x);
    case GK_ACT_SILU: return sigmoid(x) * (1 + nearest_finite(x) * (1 - sigmoid(x)));
    case GK_ACT_GELU:
      return normal_cdf(x) + nearest_finite(x) * 0.39894228F * exp_float(-0.5F * x * x);
    default: return 1;
  }
}

#endif
