// The work of one thread in the kernels of args.h, which the CPU and the GPU share.
#ifndef GK_KERNELS_OPS_SPARSE_ROWS_COMMON_H
#define GK_KERNELS_OPS_SPARSE_ROWS_COMMON_H

#include "ops/indexing/common.h"
#include "ops/sparse_rows/args.h"

HOST_DEVICE int64_t packed_size(const layout_view *v) {
  return (int64_t)v->count << 2 * v->shift;
}

// An element of packed blocks.
typedef struct {
  int32_t number;  // of its block
  int i, j;        // in that block
  int32_t at[3];   // its batch entry, row and column
} packed_element;

HOST_DEVICE packed_element element_of(const layout_view *v, int64_t offset) {
  int32_t number = (int32_t)(offset >> 2 * v->shift);
  int i = (int)(offset >> v->shift & (v->block - 1)), j = (int)(offset & (v->block - 1));
  block_place place = layout_place(v, number);
  packed_element e = {
      number, i, j, {place.batch, (place.row << v->shift) + i, (place.col << v->shift) + j}};
  return e;
}

// ---- Sums and maxima ----

// The best element so far of a row that is read from left to right.
typedef struct {
  float value;
  int64_t offset;
} row_argmax;

// NaN beats every number.
HOST_DEVICE void update_argmax(row_argmax *best, float value, int64_t offset) {
  if (best->offset == NOWHERE || (best->value == best->value && !(value <= best->value))) {
    best->value = value;
    best->offset = offset;
  }
}

// Writes the result for row i of a line, unless the layout ends before that row.
HOST_DEVICE void finish_row(const sparse_row_reduce_args *args, int32_t line, int i, row_argmax r) {
  const layout_view *v = &args->layout;
  int32_t row = (line % v->block_rows << v->shift) + i;
  if (row >= v->rows) return;
  int64_t at = (int64_t)(line / v->block_rows) * v->rows + row;
  store_float(args->y, args->y_dtype, at, args->maximum ? r.value : r.value * args->factor);
  if (args->winner) args->winner[at] = r.offset;
}

HOST_DEVICE void sum_column(const sparse_column_sum_args *args, int64_t at) {
  const layout_view *v = &args->layout;
  int64_t col = at % v->cols, list = at / v->cols * v->block_cols + (col >> v->shift);
  const float *sums = args->block_sums + (col & (v->block - 1));
  double sum = 0;
  for (int32_t entry = v->col_start[list]; entry < v->col_start[list + 1]; entry++) {
    sum += sums[(int64_t)v->col_block[entry] << v->shift];
  }
  store_float(args->y, args->y_dtype, at, (float)sum * args->factor);
}

// ---- Broadcasting vectors over a layout ----

HOST_DEVICE float axis_term(const axis_vector *v, int32_t batch, int32_t position) {
  if (!v->data) return 0;
  return v->factor * load_float(v->data, v->dtype, batch * v->batch_stride + position);
}

// Turns `count` elements of x, from `offset` on in one row of a block, into those of y. The count
// is the block size, or 8 if that is less.
HOST_DEVICE void broadcast_run(const sparse_broadcast_args *args, int64_t offset, int count,
                               float *run) {
  const layout_view *v = &args->layout;
  packed_element e = element_of(v, offset);
  int32_t batch = e.at[0], row = e.at[1], first = (e.i << v->shift) + e.j;
  unsigned present = layout_eight_bits(v, v->mask[e.number], first & ~7) >> (first & 7);
  present &= (1U << count) - 1;
  if (present && args->winner) {
    int64_t place = args->winner[(int64_t)batch * v->rows + row] - offset;
    present &= place >= 0 && place < count ? 1U << place : 0;
  }
  float term = present ? axis_term(&args->row, batch, row) : 0;
  for (int j = 0; j < 8; j++) {
    run[j] = present >> j & 1 ? run[j] + term + axis_term(&args->col, batch, e.at[2] + j) : 0;
  }
}

// ---- Gather and scatter ----

// Where element `offset` of `own` points, or NOWHERE.
HOST_DEVICE int64_t pointed_offset(const sparse_pointers *p, int64_t offset, fault_sink faults) {
  packed_element e = element_of(&p->own, offset);
  if (!layout_bit(&p->own, p->own.mask[e.number], e.i, e.j)) return NOWHERE;
  const int32_t size[3] = {p->other.batch, p->other.rows, p->other.cols};
  for (int axis = 0; axis < 3; axis++) {
    if (!p->index[axis].data) continue;
    int64_t index = load_integer(p->index[axis].data, p->index[axis].dtype, offset);
    faults.argument = p->index[axis].name;
    if (!check_index(faults, index, size[axis])) return NOWHERE;
    e.at[axis] = (int32_t)index;
  }
  return layout_offset(&p->other, e.at[0], e.at[1], e.at[2]);
}

// Counts from 1 in order of (batch entry, row, column), whatever the block size.
HOST_DEVICE int64_t element_rank(const layout_view *v, int64_t offset) {
  packed_element e = element_of(v, offset);
  int64_t first = v->row_start[v->line[e.number]], end = v->row_start[v->line[e.number] + 1];
  int64_t segment = first * v->block + e.i * (end - first) + (e.number - first);
  return segment * v->block + e.j + 1;
}

// A negative `from` writes a zero.
HOST_DEVICE void move_between(void *y, int64_t to, const void *x, int64_t from, int size) {
  move_element((char *)y + to * size, from < 0 ? NULL : (const char *)x + from * size, size);
}

HOST_DEVICE void follow_element(const sparse_follow_args *args, int64_t i, fault_sink faults) {
  const sparse_pointers *p = &args->pointers;
  int64_t offset = pointed_offset(p, i, faults);
  if (args->offsets) args->offsets[i] = offset == NOWHERE ? packed_size(&p->other) : offset;
  if (args->y) move_between(args->y, i, args->x, offset, args->element_size);
  if (args->claims && offset != NOWHERE) {
    raise_claim(args->claims + offset, element_rank(&p->own, i));
  }
}

HOST_DEVICE void store_element(const sparse_store_args *args, int64_t i) {
  int64_t offset = args->offsets[i];
  if (offset < args->size && args->claims[offset] == element_rank(&args->own, i)) {
    move_between(args->y, offset, args->x, i, args->element_size);
  } else {
    args->offsets[i] = args->size;
  }
}

HOST_DEVICE void fetch_element(const sparse_fetch_args *args, int64_t i) {
  int64_t offset = args->offsets[i];
  move_between(args->y, i, args->x, offset < args->size ? offset : NOWHERE, args->element_size);
}

#endif
