// The gradient of a relative bias, for the CPU and a GPU alike. All tiles on one diagonal of a
// layout have the same distances in the same places. So a first pass adds up their dS as whole
// tiles, and only then sums along the diagonals of the result. A second pass adds those sums into
// the table.
#ifndef GK_KERNELS_OPS_ATTENTION_DIAGONALS_H
#define GK_KERNELS_OPS_ATTENTION_DIAGONALS_H

#include "ops/attention/args.h"

// [heads][diagonals.count][parts][2 bias_tile]. Element x sums dS over the elements (i, j) of a
// diagonal's tiles that have j - i + bias_tile = x. The parts are to be added.
typedef struct {
  float *data;
  int32_t parts;
} diagonal_sums;

HOST_DEVICE int64_t diagonal_sums_offset(const attention_args *a, int32_t parts, int32_t head,
                                         int32_t diagonal) {
  return ((int64_t)head * a->diagonals.count + diagonal) * parts * 2 * a->plan.bias_tile;
}

// A list in diagonals.tiles lies between this and the next element.
HOST_DEVICE const int32_t *diagonal_start(const attention_args *a, head_place at,
                                          int32_t diagonal) {
  const int64_t entry = attention_entry(a, at.batch, at.head);
  return a->diagonals.start + entry * a->diagonals.count + diagonal;
}

HOST_DEVICE int32_t relative_rows(const attention_args *a) {
  return a->relative.head_stride ? a->heads : 1;
}

// Distances are numbered so that element x of diagonal d has the number d bias_tile + x.
typedef struct {
  int32_t first, end;
} distance_range;

// Those that take a column of the table: at most one, unless the column is an end.
HOST_DEVICE distance_range distances_of(const attention_args *a, int32_t column) {
  const int64_t tile = a->plan.bias_tile, all = (a->diagonals.count + 1) * tile;
  const int64_t own = (int64_t)column - a->relative.origin - (a->diagonals.first - 1) * tile;
  const int64_t first = column == 0 ? 0 : own;
  const int64_t end = column == a->relative.length - 1 ? all : own + 1;
  distance_range range = {(int32_t)min64(max64(first, 0), all), (int32_t)min64(max64(end, 0), all)};
  return range;
}

// The sum of dS at one distance, over the heads that use a row of the table.
HOST_DEVICE float sum_at_distance(const attention_args *a, diagonal_sums sums, int32_t row,
                                  int32_t distance) {
  const int32_t tile = a->plan.bias_tile, diagonal = distance / tile;
  const int32_t end = a->relative.head_stride ? row + 1 : a->heads;
  float sum = 0;
  for (int32_t head = row; head < end; head++) {
    for (int32_t d = diagonal - 1; d <= diagonal; d++) {
      if (d < 0 || d == a->diagonals.count) continue;
      const float *x = sums.data + diagonal_sums_offset(a, sums.parts, head, d);
      for (int32_t i = 0; i < sums.parts; i++) sum += x[2 * i * tile + distance - d * tile];
    }
  }
  return sum;
}

#endif
