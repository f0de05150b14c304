// Ops that work element by element, with NumPy's broadcasting.
//
// Two tensors give the wider of their types: bool < u8 < i32 < i64 < f16, bf16 < f32, and f16 with
// bf16 gives f32. A number leaves a tensor's type as it is, except that a real number makes
// integers f32. Floats are computed in f32; integers are exact and wrap round. f64 is refused.
//
// Hosts compile in the values of these enums, so a new one goes at the end.
#ifndef GK_ELEMENTWISE_H
#define GK_ELEMENTWISE_H

#include "gk/tensor.h"

typedef enum {
  GK_NEG,
  GK_ABS,
  GK_RELU,
  GK_BNOT,  // of integers; of bools, the logical not
  // These turn integers into f32.
  GK_EXP,
  GK_LOG,
  GK_SQRT,
  GK_RSQRT,
  GK_TANH,
  GK_SIN,
  GK_COS,
  GK_SIGMOID,
  GK_SILU,
  GK_GELU,  // the erf form
  GK_GELU_TANH,
  GK_SOFTPLUS,
  GK_LOG1P,
  // These keep the dtype, and their gradient is 0.
  GK_FLOOR,
  GK_CEIL,
  GK_ROUND,  // a tie goes to the even integer
  GK_SIGN,   // 0 for NaN
  // These give bools.
  GK_ISNAN,
  GK_ISINF,
  GK_ISFINITE,
} gk_unary_op;

typedef enum {
  GK_ADD,
  GK_SUB,
  GK_MUL,
  GK_DIV,   // integers give f32
  GK_POW,   // a negative power of an integer is a GK_ERROR_DATA
  GK_IDIV,  // rounds down; an integer divisor of 0 is a GK_ERROR_DATA
  GK_MOD,   // the remainder of GK_IDIV, which has the divisor's sign
  GK_MAXIMUM,
  GK_MINIMUM,
  // Of integers and bools. Shifts fill with zeros, and a negative one goes the other way.
  GK_BAND,
  GK_BOR,
  GK_BXOR,
  GK_SHL,
  GK_SHR,
  // These give bools.
  GK_LT,
  GK_LE,
  GK_GT,
  GK_GE,
  GK_EQ,
  GK_NE,
} gk_binary_op;

// A tensor or, where that is NULL, a number.
typedef struct {
  const gk_tensor *tensor;
  gk_scalar number;
} gk_operand;

static inline gk_operand gk_tensor_operand(const gk_tensor *tensor) {
  gk_operand operand = {tensor, gk_integer(0)};
  return operand;
}

static inline gk_operand gk_number_operand(gk_scalar number) {
  gk_operand operand = {NULL, number};
  return operand;
}

// Gradients: x.
GK_API gk_status gk_unary(gk_context *cx, gk_unary_op which, const gk_tensor *x, gk_tensor **y,
                          gk_saved **saved);

// At least one operand is a tensor. Gradients: a, b (none for comparisons).
GK_API gk_status gk_binary(gk_context *cx, gk_binary_op which, gk_operand a, gk_operand b,
                           gk_tensor **y, gk_saved **saved);

// target = target `which` b, in the target's type, for GK_ADD, GK_SUB, GK_MUL and GK_DIV. `b`
// broadcasts to the target and may overlap it. An integer target cannot take a float result.
GK_API gk_status gk_update(gk_context *cx, gk_binary_op which, gk_tensor *target, gk_operand b);

// `a` where the bool or integer `mask` is not 0, else `b`. Gradients: a, b.
GK_API gk_status gk_where(gk_context *cx, const gk_tensor *mask, gk_operand a, gk_operand b,
                          gk_tensor **y, gk_saved **saved);

// min(max(x, low), high), in the type in which the three meet. One of the bounds may be NULL. An
// element on a bound counts as x's. Gradients: x, low, high.
GK_API gk_status gk_clamp(gk_context *cx, const gk_tensor *x, const gk_operand *low,
                          const gk_operand *high, gk_tensor **y, gk_saved **saved);

// Whether |a - b| <= atol + rtol |b| everywhere. An infinity is close only to itself, and NaN to
// nothing. It waits for the device.
GK_API gk_status gk_allclose(gk_context *cx, gk_operand a, gk_operand b, double rtol, double atol,
                             bool *close);

#endif
