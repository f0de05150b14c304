// What other ops use of the elementwise ones.
#ifndef GK_OPS_ELEMENTWISE_ELEMENTWISE_H
#define GK_OPS_ELEMENTWISE_ELEMENTWISE_H

#include "runtime/op.h"

// dx = dy times the derivative of `act` at x, the value before the activation. The three have one
// shape, any strides and any float types, and dx may be dy or x itself.
void op_activation_backward(op_frame *op, gk_activation act, gk_tensor *dx, const gk_tensor *dy,
                            const gk_tensor *x);

// Applies a formula to inputs that broadcast to `y`. Those that are left out are 0.
bool op_map(op_frame *op, formula f, gk_tensor *y, const gk_operand in[MAP_INPUTS]);
#define OP_MAP(op, f, y, ...) op_map(op, f, y, (const gk_operand[MAP_INPUTS]){__VA_ARGS__})

// op_input for a tensor to compute with. Its message for f64 says what to do.
bool op_arithmetic_input(op_frame *op, const char *name, const gk_tensor *t, unsigned types);
#define ARITHMETIC_TYPES (FLOAT_TYPES | INTEGER_TYPES)

// ---- operands.c ----

// The type in which two meet. Any float type is wider than any integer type, and two float types
// meet in f32.
gk_dtype dtype_wider(gk_dtype a, gk_dtype b);

gk_shape operand_shape(gk_operand x);

// Fails if `x` is a number that an integer `dtype` cannot hold.
bool op_number_fits(op_frame *op, const char *name, gk_operand x, gk_dtype dtype);

// Rounds a number as a tensor of `dtype` would hold it, so that a bf16 0.1 equals 0.1. One that is
// out of the type's range stays as it is.
void round_number(gk_operand *x, gk_dtype dtype);

// Applies a formula over `shape`, and sums the result over the axes that `grad` is broadcast along.
void op_map_gradient(op_frame *op, formula f, gk_tensor *grad, gk_shape shape,
                     const gk_operand in[MAP_INPUTS]);

#endif
