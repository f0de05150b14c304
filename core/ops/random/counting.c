// Tensors that follow a rule: arange, linspace and eye.
#include "ops/elementwise/elementwise.h"
#include "ops/random/random.h"

static gk_status ramp(op_frame *op, gk_device device, arange_args args, gk_tensor **y) {
  if (op_device(op, device)) {
    args.y = data_or_null(op_result(op, "y", y, args.dtype, SHAPE(args.count)));
    OP_RUN_ARGS(op, arange, &args);
  }
  return op_end(op);
}

gk_status gk_arange(gk_context *cx, gk_device device, gk_dtype dtype, int64_t count,
                    gk_tensor **y) {
  op_frame op = op_begin(cx, "arange");
  if (op_dtype(&op, "dtype", dtype, ALL_TYPES) && op_count(&op, "count", count) &&
      !dtype_is_real(dtype)) {
    op_holds_range(&op, "count", count, dtype);
  }
  return ramp(&op, device, (arange_args){NULL, dtype, count, gk_integer(0), gk_integer(1)}, y);
}

// Finite, and an integer if `dtype` is no float type.
static bool check_number(op_frame *op, const char *name, gk_scalar *number, gk_dtype dtype) {
  double real = number->real;
  if (!OP_REQUIRE(op, isfinite(real), "%s must be finite, got %g", name, real)) return false;
  if (number->is_integer || dtype_is_real(dtype)) return true;
  if (!OP_REQUIRE(op, real == floor(real) && fabs(real) < 0x1p63,
                  "%s must be an integer for %s, got %g", name, gk_dtype_name(dtype), real)) {
    return false;
  }
  *number = gk_integer((int64_t)real);
  return true;
}

// The number of steps from `first` that stay before `end`, or -1 if they lead away from it.
static double count_steps(gk_scalar first, gk_scalar end, gk_scalar step) {
  if (!first.is_integer || !end.is_integer || !step.is_integer) {
    double steps = (end.real - first.real) / step.real;
    return steps < 0 ? -1 : ceil(steps);
  }
  if (first.integer == end.integer) return 0;
  if ((end.integer > first.integer) != (step.integer > 0)) return -1;
  uint64_t sign = step.integer > 0 ? 1 : UINT64_MAX;
  uint64_t gap = ((uint64_t)end.integer - (uint64_t)first.integer) * sign;
  uint64_t whole_steps = (gap - 1) / ((uint64_t)step.integer * sign);
  return (double)whole_steps + 1;
}

gk_status gk_arange_from(gk_context *cx, gk_device device, gk_dtype dtype, gk_scalar first,
                         gk_scalar end, gk_scalar step, gk_tensor **y) {
  op_frame op = op_begin(cx, "arange");
  if (!op_dtype(&op, "dtype", dtype, ALL_TYPES) || !check_number(&op, "first", &first, dtype) ||
      !check_number(&op, "last", &end, end.is_integer ? dtype : GK_F64) ||
      !check_number(&op, "step", &step, dtype) ||
      !OP_REQUIRE(&op, step.real != 0, "step must not be 0")) {
    return op_end(&op);
  }
  double count = count_steps(first, end, step);
  if (!OP_REQUIRE(&op, count >= 0, "a step of %g does not lead from %g to %g", step.real,
                  first.real, end.real) ||
      !OP_REQUIRE(&op, count < 0x1p53, "steps of %g from %g to %g are too many", step.real,
                  first.real, end.real)) {
    return op_end(&op);
  }
  if (count > 0) {
    uint64_t last = (uint64_t)first.integer + (uint64_t)(count - 1) * (uint64_t)step.integer;
    op_number_fits(&op, "first", gk_number_operand(first), dtype);
    op_number_fits(&op, "the last value", gk_number_operand(gk_integer((int64_t)last)), dtype);
  }
  return ramp(&op, device, (arange_args){NULL, dtype, (int64_t)count, first, step}, y);
}

static bool check_end(op_frame *op, const char *name, double value, gk_dtype dtype) {
  return OP_REQUIRE(op, isfinite(value), "%s must be finite, got %g", name, value) &&
         OP_REQUIRE(op,
                    dtype_is_real(dtype) || (value >= (double)dtype_lowest_integer(dtype) &&
                                             value <= (double)dtype_highest_integer(dtype)),
                    "%s is %g, which does not fit %s", name, value, gk_dtype_name(dtype));
}

gk_status gk_linspace(gk_context *cx, gk_device device, gk_dtype dtype, double first, double last,
                      int64_t count, gk_tensor **y) {
  op_frame op = op_begin(cx, "linspace");
  if (!op_dtype(&op, "dtype", dtype, ALL_TYPES) || !check_end(&op, "first", first, dtype) ||
      !check_end(&op, "last", last, dtype) || !op_count(&op, "count", count)) {
    return op_end(&op);
  }
  double step = count > 2 ? (last / 2 - first / 2) / (double)(count - 1) * 2 : 0;
  arange_args args = {NULL, dtype, count, gk_real(first), gk_real(step), true, last};
  return ramp(&op, device, args, y);
}

gk_status gk_eye(gk_context *cx, gk_device device, gk_dtype dtype, int64_t rows, int64_t columns,
                 gk_tensor **y) {
  op_frame op = op_begin(cx, "eye");
  if (op_dtype(&op, "dtype", dtype, ALL_TYPES) && op_count(&op, "rows", rows) &&
      op_count(&op, "columns", columns) && op_device(&op, device)) {
    gk_tensor *out = op_result(&op, "y", y, dtype, SHAPE(rows, columns));
    if (op_fill(&op, out, gk_integer(0))) {
      gk_shape diagonal = SHAPE(min64(rows, columns));
      op_fill(&op, op_view(&op, out, 0, diagonal, (int64_t[]){columns + 1}), gk_integer(1));
    }
  }
  return op_end(&op);
}
