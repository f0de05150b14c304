// Kernels on binary codes: the gather_lse loss, bit packing, and top-k by Hamming distance.
// gk/hashing.h defines them. Every array is contiguous.
#ifndef GK_KERNELS_OPS_HASHING_ARGS_H
#define GK_KERNELS_OPS_HASHING_ARGS_H

#include "common/queue.h"

#define MAX_CODE_BITS 64
#define MAX_SET_WORDS 8  // of 32 bits, in a set of labels

// Of i32 or i64.
typedef struct {
  const void *data;
  gk_dtype dtype;
} integer_list;

// There is at least one row, and `columns`, the number of codes, is from 1 to 2^31 - 1.
typedef struct {
  int64_t rows, columns;
  int bits;
  gk_dtype dtype;
  const void *x;  // [rows, bits, 2]
  integer_list codes, row_labels, code_labels;
  double scale;
  bool use_count;
  float *loss;
  float *bit_grads;  // [rows, bits]: the loss's derivatives by x[..][1]; or NULL

  // If not 0, each row and each code has a set of labels instead of one: a bit mask of this many
  // 32-bit words, whatever the dtype of its list. A code is a positive where the two masks meet.
  int set_words;
} gather_lse_args;

typedef struct {
  int64_t rows;
  int bits;
  const float *bit_grads, *dy;
  int64_t dy_stride;
  gk_dtype dtype;
  void *dx;
} gather_lse_backward_args;

typedef struct {
  int64_t count;
  int bits;
  gk_dtype dtype;
  const void *x;
  int64_t *codes;
} pack_codes_args;

typedef struct {
  int64_t count;
  int bits;
  integer_list codes;
  gk_dtype dtype;
  void *x;
} unpack_codes_args;

// There is at least one query, and 0 < k <= code_count < 2^31.
typedef struct {
  int64_t query_count, code_count, k;
  uint64_t mask;  // of the bits that count
  const int64_t *queries, *codes;
  int32_t *distances;
  int64_t *indices;
} hamming_topk_args;

#define HASHING_KERNELS(X) \
  X(gather_lse) X(gather_lse_backward) X(pack_codes) X(unpack_codes) X(hamming_topk)

#endif
