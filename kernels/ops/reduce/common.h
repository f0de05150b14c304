// Multi-pass reduction, which the CPU and the GPU share. A long axis is split into parts that are
// reduced in parallel, and their partial results are the input of the next pass. That occupies
// every SM or core whatever the shape, fixes the order without atomics, and keeps each running sum
// short, and so accurate.
#ifndef GK_KERNELS_OPS_REDUCE_COMMON_H
#define GK_KERNELS_OPS_REDUCE_COMMON_H

#include "common/numeric.h"
#include "ops/reduce/args.h"

// Reduces [outer, length, inner] to [outer, parts, inner].
typedef struct {
  reduce_args args;
  int64_t part_length, parts;
  double divisor;         // of a sum. It is 1 except in a mean
  const int64_t *origin;  // each element's position in the original axis; NULL in the first pass
  bool follows;           // another pass

  // A sum of i64 wraps round, but their mean must not. So it first sums their high words, and then
  // the whole values, and the two sums together give the true one.
  bool of_high_words;
  const int64_t *high_sums;  // for each result of the last pass, or NULL
} reduce_pass;

// What a device supplies: the longest part that it reduces in one pass, and the kernel for a pass.
typedef struct {
  int64_t (*part_length)(reduce_sizes size);  // at least 2
  gk_status (*run)(queue *q, const reduce_pass *pass);
} reducer;

C_LINKAGE gk_status reduce_in_passes(queue *q, const reduce_args *args, reducer device);

HOST_DEVICE bool is_sum(gk_reduction which) {
  return which == GK_SUM || which == GK_MEAN;
}

// Keys are integers that rank values: the extreme has the highest. `flip` is 0 to find the
// maximum, and -1 for the minimum. An integer's key is `value ^ flip`.
HOST_DEVICE int32_t key_flip(gk_reduction which) {
  return which == GK_MIN || which == GK_ARGMIN ? -1 : 0;
}

HOST_DEVICE int32_t real_key(float value, int32_t flip) {
  int32_t bits = (int32_t)float_bits(value), magnitude = bits & INT32_MAX;
  return value != value ? INT32_MAX : (bits < 0 ? -magnitude : magnitude) ^ flip;
}

// A value is its high word times 2^32, plus a signed low word.
HOST_DEVICE int64_t high_word(int64_t value) {
  return (value >> 32) + (value >> 31 & 1);
}

// The true sum, from the wrapped one and that of the high words.
HOST_DEVICE double unwrap_sum(int64_t wrapped, int64_t high) {
  int64_t low = (int64_t)((uint64_t)wrapped - ((uint64_t)high << 32));
  return (double)(int64_t)((uint64_t)high + (uint64_t)(low >> 32)) * 0x1p32 + (double)(uint32_t)low;
}

// Each of these writes result `at` of a pass.

HOST_DEVICE void emit_real_sum(const reduce_pass *pass, int64_t at, double sum) {
  store_float(pass->args.y, pass->args.y_dtype, at, (float)(sum / pass->divisor));
}

HOST_DEVICE void emit_integer_sum(const reduce_pass *pass, int64_t at, int64_t sum) {
  if (pass->args.y_dtype == GK_I64) {
    ((int64_t *)pass->args.y)[at] = sum;
  } else {
    emit_real_sum(pass, at, pass->high_sums ? unwrap_sum(sum, pass->high_sums[at]) : (double)sum);
  }
}

// The extreme is element `source` of x, at `position` along the reduced axis.
HOST_DEVICE void emit_extreme(const reduce_pass *pass, int64_t at, int64_t source,
                              int64_t position) {
  const reduce_args *args = &pass->args;
  if (args->position) args->position[at] = pass->origin ? pass->origin[source] : position;
  if (args->y && dtype_is_real(args->x_dtype)) {
    store_float(args->y, args->x_dtype, at, load_float(args->x, args->x_dtype, source));
  } else if (args->y) {
    store_integer(args->y, args->x_dtype, at, load_integer(args->x, args->x_dtype, source));
  }
}

HOST_DEVICE void place_extreme(const place_extremes_args *args, int64_t at) {
  int64_t inner = args->size.inner, row = at / inner * args->size.length + args->position[at];
  store_float(args->dx, args->dtype, row * inner + at % inner,
              load_float(args->dy, args->dtype, at));
}

#endif
