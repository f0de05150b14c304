// SwiGLU and its gradient, for the op of that name and for the GEMM epilogues.
#ifndef GK_KERNELS_COMMON_SWIGLU_H
#define GK_KERNELS_COMMON_SWIGLU_H

#include "common/activation.h"

// With g = min(gate, limit): g sigmoid(alpha g) (clamp(value, -limit, limit) + shift). All zeros
// stand for the plain silu(gate) value.
typedef struct {
  float alpha, limit, shift;
} swiglu_form;

HOST_DEVICE bool is_plain_swiglu(swiglu_form form) {
  return form.alpha == 0;
}

// NaN stays NaN in both.
HOST_DEVICE float clamped_gate(swiglu_form form, float gate) {
  return gate > form.limit ? form.limit : gate;
}

HOST_DEVICE float shifted_value(swiglu_form form, float value) {
  return (value < -form.limit ? -form.limit : clamped_gate(form, value)) + form.shift;
}

HOST_DEVICE float swish(swiglu_form form, float gate) {
  return above_minus_infinity(gate) * sigmoid(form.alpha * gate);
}

// Callers branch on `is_plain` outside their loops, and pass it as a constant.
HOST_DEVICE float swiglu_of(bool is_plain, swiglu_form form, float gate, float value) {
  if (is_plain) return activate(GK_ACT_SILU, gate) * value;
  return swish(form, clamped_gate(form, gate)) * shifted_value(form, value);
}

// Replaces a gate and its value by their gradients. At the limit itself they still pass.
HOST_DEVICE void swiglu_gradients(bool is_plain, swiglu_form form, float *gate, float *value,
                                  float dy) {
  if (is_plain) {
    float dgate = dy * (*value * activation_slope(GK_ACT_SILU, *gate));
    *value = activate(GK_ACT_SILU, *gate) * dy;
    *gate = dgate;
    return;
  }
  float g = clamped_gate(form, *gate);
  float dgate = dy * (shifted_value(form, *value) * activation_slope(GK_ACT_SILU, form.alpha * g));
  float dvalue = swish(form, g) * dy;
  *gate = *gate > form.limit ? 0 : dgate;
  *value = fabsf(*value) > form.limit ? 0 : dvalue;
}

// Runs the statements with a constant `is_plain`, which says whether `form` is.
#define WITH_SWIGLU_FORM(form, ...) \
  do {                              \
    if (is_plain_swiglu(form)) {    \
      const bool is_plain = true;   \
      __VA_ARGS__;                  \
    } else {                        \
      const bool is_plain = false;  \
      __VA_ARGS__;                  \
    }                               \
  } while (0)

#endif
