// Conversions between floats and the block-scaled formats of common/quantized.h. No size is 0.
#ifndef GK_KERNELS_OPS_QUANTIZE_ARGS_H
#define GK_KERNELS_OPS_QUANTIZE_ARGS_H

#include "common/quantized.h"

// A block's scale is fp8_scale or mx_scale, and a code is the one nearest to the element times the
// f32 reciprocal of that scale. The padding is written too.
typedef struct {
  quantized to;
  int64_t matrices;
  const void *x;  // the rows of all matrices, in a float dtype
  gk_dtype dtype;
  int64_t pitch;  // from row to row, in elements

  // If not NULL, there is one matrix in GK_FP8_ROWS, and its row i is row gather[i] of x.
  const int32_t *gather;
} quantize_args;

// Each element is quantized_element, rounded once.
typedef struct {
  quantized from;
  int64_t matrices;
  void *y;  // contiguous, in a float dtype
  gk_dtype dtype;
} dequantize_args;

// reorder_e2m1 on each word, in place.
typedef struct {
  uint32_t *words;
  int64_t count;
} reorder_codes_args;

#define QUANTIZE_KERNELS(X) X(quantize) X(dequantize) X(reorder_codes)

#endif
