// Block-sparse products: out(batch, r, c) = sum over k of a(batch, r, k) b(batch, c, k), as a table
// of strips. A strip is one block row of the output, or up to STRIP_WIDTH columns' worth of its
// present blocks, with its own list of the blocks along k that it sums over.
//
//   a        b        out       terms   pieces a strip
//   sparse   dense    dense     yes     none: the strip is the whole block row
//   dense    dense    sampled   no      1 .. STRIP_WIDTH / block
//   any      any      sampled   yes     1
//
// Dense times sparse is the first of these with both sides exchanged and `transposed_out` set.
#ifndef GK_KERNELS_ARGS_SPARSE_MATMUL_H
#define GK_KERNELS_ARGS_SPARSE_MATMUL_H

#include "args/products.h"

#define LEAST_PRODUCT_BLOCK 16
#define STRIP_WIDTH 256

typedef struct {
  int32_t k;     // in blocks
  int32_t a, b;  // the numbers of the blocks, where that operand is sparse
} strip_term;

typedef struct {
  int32_t col;    // in blocks
  int32_t block;  // its number in the output
} strip_piece;

// A strip with no terms stores zeros.
typedef struct {
  int32_t batch, row;  // the row in blocks
  int32_t first_term, terms;
  int32_t first_piece, pieces;
} strip;

// A stack of matrices: a sparse operand's blocks, or a dense one's batch. A dense stack of one
// serves every batch entry.
typedef struct {
  const void *data;
  int64_t pitch, spacing;  // from row to row and from matrix to matrix, in elements
  int32_t count, rows, cols;
  bool sparse;
  bool transposed;  // k runs down the stored rows
} matrix_stack;

// A sampled output is packed blocks, and gets the sums of their absent elements too. A dense one is
// a contiguous [batch, m, n] or, with `transposed_out`, [batch, n, m], and has a strip for every
// block row.
typedef struct {
  gk_dtype dtype;
  int32_t block;  // a power of two from LEAST_PRODUCT_BLOCK to 128
  int32_t m, n, k;
  matrix_stack a, b;
  void *out;
  bool transposed_out;
  int32_t strip_count;
  const strip *strips;        // taken in this order
  const strip_term *terms;    // NULL if every strip sums over all of k
  const strip_piece *pieces;  // NULL if the output is dense
} sparse_product_args;

#define SPARSE_MATMUL_KERNELS(X) X(sparse_product)

#endif
