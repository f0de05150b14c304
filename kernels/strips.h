// The schedule of a block-sparse product, and where its tiles' elements lie.
#ifndef GK_KERNELS_STRIPS_H
#define GK_KERNELS_STRIPS_H

#include "args/sparse_matmul.h"
#include "schedule.h"

// A dense output's tiles go down all strips this many columns at a time, so that those columns of b
// stay in L2, and a is read once for all of them.
#define STRIP_BAND 512

// The tiles of at most `width` columns in a strip. `width` is 128 or 256.
HOST_DEVICE int32_t strip_tiles(const sparse_product_args *p, int32_t width) {
  return parts_of(p->pieces ? STRIP_WIDTH : p->n, width);
}

static inline schedule strip_schedule(const sparse_product_args *p, int32_t width) {
  schedule s = {
      {p->dtype}, {p->block, width, p->block}, (int64_t)p->strip_count * strip_tiles(p, width)};
  return s;
}

// The tile in `slot`, if there is one. Its `group` is the batch entry. In a sampled output its
// columns count along the strip's pieces, and rows past m are its own too.
HOST_DEVICE bool strip_tile(const sparse_product_args *p, int32_t width, int32_t slot, tile *t) {
  int32_t across = strip_tiles(p, width), band = min32(STRIP_BAND / width, across);
  int32_t left = slot / band / p->strip_count * band, within = slot - left * p->strip_count;
  band = min32(band, across - left);
  strip s = p->strips[within / band];
  t->group = s.batch;
  t->row = s.row * p->block;
  t->rows = p->pieces ? p->block : min32(p->block, p->m - t->row);
  t->col = (left + within % band) * width;
  t->cols = min32(width, (p->pieces ? s.pieces * p->block : p->n) - t->col);
  t->depth = p->terms ? s.terms * p->block : p->k;
  t->first_term = s.first_term;
  t->first_piece = s.first_piece;
  return t->cols > 0;
}

// `at` divided by the block size, and what remains.
HOST_DEVICE int32_t whole_blocks(const sparse_product_args *p, int32_t at) {
#ifdef __CUDA_ARCH__
  return at >> (__ffs(p->block) - 1);
#else
  return at >> __builtin_ctz((unsigned)p->block);
#endif
}

HOST_DEVICE int32_t in_block(const sparse_product_args *p, int32_t at) {
  return at & (p->block - 1);
}

// Where row `i` of a tile lies in a's matrix, or its column `i` in b's.
HOST_DEVICE int32_t stack_across(const sparse_product_args *p, const tile *t, bool is_b,
                                 int32_t i) {
  if (!is_b) return p->a.sparse ? i : t->row + i;
  if (p->b.sparse) return i;
  int32_t col = t->col + i;
  if (!p->pieces) return col;
  return p->pieces[t->first_piece + whole_blocks(p, col)].col * p->block + in_block(p, col);
}

// What an operand needs of the term at position `k` of a tile's reduction: the block's number if it
// is sparse, else its place along k. -1 past the end.
HOST_DEVICE int32_t stack_term(const sparse_product_args *p, const tile *t, bool is_b, int32_t k) {
  if (k >= t->depth) return -1;
  if (!p->terms) return whole_blocks(p, k);
  const strip_term *term = &p->terms[t->first_term + whole_blocks(p, k)];
  return *((is_b ? p->b.sparse : p->a.sparse) ? (is_b ? &term->b : &term->a) : &term->k);
}

typedef struct {
  int32_t col, row, matrix;  // the matrix is -1 past the reduction's end
} stack_place;

// Puts together the results of the two functions above.
HOST_DEVICE stack_place place_in_stack(const sparse_product_args *p, const matrix_stack *x,
                                       const tile *t, int32_t across, int32_t term, int32_t k) {
  int32_t along = in_block(p, k) + (x->sparse || term < 0 ? 0 : term * p->block);
  int32_t matrix = x->sparse || term < 0 ? term : x->count == 1 ? 0 : t->group;
  stack_place place = {x->transposed ? across : along, x->transposed ? along : across, matrix};
  return place;
}

// The offset of an operand's element at row or column `i` of a tile and position `k` of its
// reduction, and how many elements its stored row has from there on: 0 or less if it has none. The
// tile's next ones lie side by side there at least to the end of their block.
HOST_DEVICE int64_t stack_run(const sparse_product_args *p, const tile *t, bool is_b, int32_t i,
                              int32_t k, int32_t *count) {
  const matrix_stack *x = is_b ? &p->b : &p->a;
  *count = 0;
  if (i >= (is_b ? t->cols : t->rows) || k >= t->depth) return 0;
  stack_place at =
      place_in_stack(p, x, t, stack_across(p, t, is_b, i), stack_term(p, t, is_b, k), k);
  if (at.row < x->rows) *count = x->cols - at.col;
  return at.matrix * x->spacing + at.row * x->pitch + at.col;
}

// From row to row of the output, as it is stored.
HOST_DEVICE int32_t strip_pitch(const sparse_product_args *p) {
  return p->pieces ? p->block : p->transposed_out ? p->m : p->n;
}

// The offset in the output of a tile's row `i` and column `j`.
HOST_DEVICE int64_t strip_output(const sparse_product_args *p, const tile *t, int32_t i,
                                 int32_t j) {
  int32_t row = t->row + i, col = t->col + j;
  if (p->pieces) {
    int64_t block = p->pieces[t->first_piece + whole_blocks(p, col)].block;
    return (block * p->block + i) * p->block + in_block(p, col);
  }
  if (p->transposed_out) return ((int64_t)t->group * p->n + col) * p->m + row;
  return ((int64_t)t->group * p->m + row) * p->n + col;
}

#endif
