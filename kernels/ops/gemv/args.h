// Products of a few rows of 16-bit activations with weights, as decoding meets them: a linear layer
// and the experts of a mixture. Reading the weights is all the cost, so each is read once, and the
// steps around the product run in the same kernel. Sums are f32, and a result is rounded once.
#ifndef GK_KERNELS_OPS_GEMV_ARGS_H
#define GK_KERNELS_OPS_GEMV_ARGS_H

#include "common/quantized.h"
#include "ops/routing/args.h"

#define GEMV_ROWS 8           // the most rows of x
#define GEMV_ASSIGNMENTS 128  // the most rows times top_k

// x [rows, k], contiguous. With `norm`, which is [k] and of the same dtype, the product takes the
// RMSNorm of x, rounded to that dtype.
typedef struct {
  const void *x, *norm;
  gk_dtype dtype;
  int32_t rows, k;
  float eps;
} gemv_input;

// Matrices whose rows run along K, and a bias for each of their rows, or NULL. They are either
// `data`, contiguous and in the input's dtype, or `packed`.
typedef struct {
  const void *data, *bias;
  gk_dtype bias_dtype;
  quantized packed;
} gemv_weights;

// y [rows, n] = residual + scale product. Both are contiguous, and `residual` may be NULL.
typedef struct {
  void *y;
  const void *residual;
  gk_dtype dtype;  // of both: the input's, or f32
  int32_t n;
  float scale;
} gemv_output;

// The product is x weights^T + bias, for weights [n, k]. With `is_gated` they are [2 n, k], with
// the gates' rows first, and the product is the SwiGLU of that.
typedef struct {
  gemv_input in;
  gemv_weights weights;
  gemv_output out;
  bool is_gated;
  swiglu_form swiglu;
} gemv_args;

// The product is the sum, over a token's choices of an expert e, of the choice's weight times
// SwiGLU(x up[e]^T + up.bias[e]) down[e]^T + down.bias[e]. SwiGLU's result is rounded to the dtype.
// up is [experts, 2 hidden, k], and down [experts, n, hidden].
typedef struct {
  gemv_input in;
  gemv_weights up, down;
  gemv_output out;
  swiglu_form swiglu;
  int32_t hidden;

  // With logits, which are f32, the kernel makes the choices, and `ids` and `weights` are NULL.
  // Without, only the count of experts and `top_k` are set besides, and those two are read. An id
  // of -1 is no expert, and another that is out of range is a fault and no expert.
  route_args route;

  // For a backward pass, or NULL: row inverse[i] of h [rows top_k, 2 hidden] receives what goes
  // into the SwiGLU of choice i, if that has an expert.
  void *h;
  const int32_t *inverse;
} gemv_experts_args;

// A GPU's block keeps a product's whole input in shared memory, in rows that are padded to its
// steps along K. A step takes 256 bytes from a row of weights, whose dtype is `format`.
HOST_DEVICE int gemv_step(gk_dtype format) {
  return 2048 / code_bits(format);
}

HOST_DEVICE int64_t gemv_padded(gk_dtype format, int64_t k) {
  return (k + gemv_step(format) - 1) & -(int64_t)gemv_step(format);
}

// With FP8, a float for each block follows the row.
HOST_DEVICE int64_t gemv_row_bytes(gk_dtype format, int64_t k) {
  return 2 * gemv_padded(format, k) + (code_bits(format) == 8 ? (k + 4095) >> 12 << 7 : 0);
}

// The shared memory that it needs beside those rows, and so much more for scales.
#define GEMV_OTHER_BYTES (84 << 10)
#define GEMV_SCALE_BYTES (4 << 10)

// Whether the kernels take `rows` of k features as the input of one product; a norm's weight counts
// as a row. They also need x, the norm's weight and the weights to start on 16 bytes, and every
// size to be from 1 to 2^30. `bytes` is the queue's `shared_bytes`.
static inline bool gemv_takes(size_t bytes, gk_dtype dtype, gk_dtype format, int64_t rows,
                              int64_t k) {
  int64_t other = GEMV_OTHER_BYTES + (dtype_is_quantized(format) ? GEMV_SCALE_BYTES : 0);
  return dtype_is_half(dtype) && k > 0 && k % 8 == 0 && k <= 1 << 30 &&
         (bytes == 0 || rows * gemv_row_bytes(format, k) + other <= (int64_t)bytes);
}

#define GEMV_KERNELS(X) X(gemv) X(gemv_experts)

#endif
