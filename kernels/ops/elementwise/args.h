// Elementwise ops with broadcasting: one formula of up to three inputs, mapped over a strided walk.
#ifndef GK_KERNELS_OPS_ELEMENTWISE_ARGS_H
#define GK_KERNELS_OPS_ELEMENTWISE_ARGS_H

#include "common/walk.h"

// X(name, number of inputs, value in terms of the f32 inputs a, b and c). The functions are those
// of common.h. In a gradient (_GRAD), the last input is dy.
// clang-format off
#define REAL_FORMULAS(X)                                                     \
  X(COPY,          1, a)                                                     \
  X(NEG,           1, -a)                                                    \
  X(ABS,           1, fabsf(a))                                              \
  X(SQUARE,        1, a * a)                                                 \
  X(EXP,           1, exp_float(a))                                          \
  X(LOG,           1, logf(a))                                               \
  X(SQRT,          1, sqrtf(a))                                              \
  X(RSQRT,         1, inverse_sqrt(a))                                       \
  X(TANH,          1, tanhf(a))                                              \
  X(SIN,           1, sine(a))                                               \
  X(COS,           1, cosine(a))                                             \
  X(RELU,          1, activate(GK_ACT_RELU, a))                              \
  X(SIGMOID,       1, activate(GK_ACT_SIGMOID, a))                           \
  X(SILU,          1, activate(GK_ACT_SILU, a))                              \
  X(GELU,          1, activate(GK_ACT_GELU, a))                              \
  X(GELU_TANH,     1, gelu_tanh(a))                                          \
  X(SOFTPLUS,      1, softplus(a))                                           \
  X(LOG1P,         1, log_one_plus(a))                                       \
  X(FLOOR,         1, floorf(a))                                             \
  X(CEIL,          1, ceilf(a))                                              \
  X(ROUND,         1, rintf(a))                                              \
  X(SIGN,          1, sign_of(a))                                            \
  X(ISNAN,         1, a != a)                                                \
  X(ISINF,         1, fabsf(a) == INFINITY)                                  \
  X(ISFINITE,      1, fabsf(a) < INFINITY)                                   \
  X(NEG_GRAD,      2, -b)                                                    \
  X(ABS_GRAD,      2, a > 0 ? b : a < 0 ? -b : a == 0 ? 0 : a)               \
  X(EXP_GRAD,      2, b * exp_float(a))                                      \
  X(LOG_GRAD,      2, b / a)                                                 \
  X(SQRT_GRAD,     2, 0.5F * b * inverse_sqrt(a))                            \
  X(RSQRT_GRAD,    2, -0.5F * b * inverse_sqrt(a) / a)                       \
  X(TANH_GRAD,     2, b * (4 * activation_slope(GK_ACT_SIGMOID, 2 * a)))     \
  X(SIN_GRAD,      2, b * cosine(a))                                         \
  X(COS_GRAD,      2, -b * sine(a))                                          \
  X(RELU_GRAD,     2, b * activation_slope(GK_ACT_RELU, a))                  \
  X(SIGMOID_GRAD,  2, b * activation_slope(GK_ACT_SIGMOID, a))               \
  X(SILU_GRAD,     2, b * activation_slope(GK_ACT_SILU, a))                  \
  X(GELU_GRAD,     2, b * activation_slope(GK_ACT_GELU, a))                  \
  X(GELU_TANH_GRAD, 2, b * gelu_tanh_slope(a))                               \
  X(SOFTPLUS_GRAD, 2, b * sigmoid(a))                                        \
  X(LOG1P_GRAD,    2, b / (1 + a))                                           \
  X(ADD,           2, a + b)                                                 \
  X(SUB,           2, a - b)                                                 \
  X(MUL,           2, a * b)                                                 \
  X(DIV,           2, a / b)                                                 \
  X(POW,           2, power(a, b))                                           \
  X(IDIV,          2, floorf(a / b))                                         \
  X(MOD,           2, real_modulo(a, b))                                     \
  X(MAXIMUM,       2, a > b || a != a ? a : b)                               \
  X(MINIMUM,       2, a < b || a != a ? a : b)                               \
  X(LT,            2, a < b)                                                 \
  X(LE,            2, a <= b)                                                \
  X(GT,            2, a > b)                                                 \
  X(GE,            2, a >= b)                                                \
  X(EQ,            2, a == b)                                                \
  X(NE,            2, a != b)                                                \
  X(GAP,           2, a == b ? 0 : fabsf(a - b))                             \
  X(SQUARED_GAP,   2, (a - b) * (a - b))                                     \
  X(ABS_POW,       2, power(fabsf(a), b))                                    \
  X(SIGN_AT,       2, fabsf(a) == b ? sign_of(a) : 0)                        \
  X(ADD_SCALED,    3, a + b * c)                                             \
  X(SUB_MUL,       3, (a - b) * c)                                           \
  X(MUL_MUL,       3, a * b * c)                                             \
  X(DIV_MUL,       3, b == 0 ? 0 : a / b * c)                                \
  X(NORM_SLOPE,    3, norm_slope(a, b, c))                                   \
  X(CLAMP,         3, clamp(a, b, c))                                        \
  X(TAKES_X,       3, (a >= b) & (a <= c))                                   \
  X(TAKES_MIN,     3, (a < b) & (b < c))                                     \
  X(TAKES_MAX,     3, (a > c) | (c < b))                                     \
  X(BCE,           3, binary_cross_entropy(a, b, c))                         \
  X(BCE_SLOPE_A,   3, (1 - b) * sigmoid(a) - c * b * sigmoid(-a))            \
  X(BCE_SLOPE_B,   3, c * softplus(-a) - softplus(a))                        \
  X(IS_WEIGHT,     1, ((a >= 0) & (a < INFINITY)) ? (float)(a > 0) : NAN)    \
  X(RACE,          3, a > 0 ? a / b / c : -1)                                \
  X(EXCESS,        3, a == 0 ? 0 : a - c * fabsf(b))                         \
  X(WHERE,         3, a != 0 ? b : c)                                        \
  X(ZERO_GRAD,     3, 0)                                                     \
  X(ADD_GRAD,      3, c)                                                     \
  X(SUB_GRAD_B,    3, -c)                                                    \
  X(MUL_GRAD_A,    3, c * b)                                                 \
  X(MUL_GRAD_B,    3, c * a)                                                 \
  X(DIV_GRAD_A,    3, c / b)                                                 \
  X(DIV_GRAD_B,    3, -c * (a / b) / b)                                      \
  X(SQUARE_GRAD,   3, 2 * a * c)                                             \
  X(POW_GRAD_A,    3, c * pow_grad_base(a, b))                               \
  X(POW_GRAD_B,    3, c * pow_grad_exponent(a, b))                           \
  X(MOD_GRAD_B,    3, -c * floorf(a / b))                                    \
  X(GREATER_GRAD,  3, a < b ? 0 : a == b ? 0.5F * c : c)                     \
  X(LESSER_GRAD,   3, a > b ? 0 : a == b ? 0.5F * c : c)

// X(name, value in terms of the i64 inputs a, b and c). Unsigned arithmetic wraps round. For a
// shift, c has the bits of the result's type set.
#define INTEGER_FORMULAS(X)                                                  \
  X(NEG,     0 - (uint64_t)a)                                                \
  X(ABS,     a < 0 ? 0 - (uint64_t)a : (uint64_t)a)                          \
  X(ADD,     (uint64_t)a + (uint64_t)b)                                      \
  X(SUB,     (uint64_t)a - (uint64_t)b)                                      \
  X(MUL,     (uint64_t)a * (uint64_t)b)                                      \
  X(POW,     integer_power(a, b, faults))                                    \
  X(IDIV,    floor_divide(a, b, faults))                                     \
  X(MOD,     (uint64_t)a - (uint64_t)b * floor_divide(a, b, faults))         \
  X(MAXIMUM, max64(a, b))                                                    \
  X(MINIMUM, min64(a, b))                                                    \
  X(SIGN,    (a > 0) - (a < 0))                                              \
  X(CLAMP,   min64(max64(a, b), c))                                          \
  X(DIGIT,   a / b % c)                                                      \
  X(SHARE,   share_of(a, b))                                                 \
  X(BNOT,    ~a)                                                             \
  X(BAND,    a & b)                                                          \
  X(BOR,     a | b)                                                          \
  X(BXOR,    a ^ b)                                                          \
  X(SHL,     shift_left(a & c, (uint64_t)b))                                 \
  X(SHR,     shift_left(a & c, 0 - (uint64_t)b))                             \
  X(LT,      a < b)                                                          \
  X(LE,      a <= b)                                                         \
  X(GT,      a > b)                                                          \
  X(GE,      a >= b)                                                         \
  X(EQ,      a == b)                                                         \
  X(NE,      a != b)                                                         \
  X(GAP,     integer_gap(a, b))                                              \
  X(WHERE,   a != 0 ? b : c)
// clang-format on

#define REAL_NAME(name, ...) REAL_##name,
#define INTEGER_NAME(name, ...) INTEGER_##name,
typedef enum {
  NO_FORMULA,
  REAL_FORMULAS(REAL_NAME) END_OF_REAL_FORMULAS,
  INTEGER_FORMULAS(INTEGER_NAME)
} formula;
#undef REAL_NAME
#undef INTEGER_NAME

#define MAP_INPUTS 3
#define FRACTION_BITS 62  // of the second input of SHARE

// Operand 0 of the walk is the result, and may coincide with an input. An input with no data is
// its entry in `number`. Inputs have any dtype but f64, and the result is a float or a bool.
typedef struct {
  walk walk;
  formula formula;
  float number[MAP_INPUTS];
} map_reals_args;

// The same, with integer or bool inputs and a result of any dtype.
typedef struct {
  walk walk;
  formula formula;
  int64_t number[MAP_INPUTS];
} map_integers_args;

#define ELEMENTWISE_KERNELS(X) X(map_reals) X(map_integers)

#endif
