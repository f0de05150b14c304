// Rotary position embedding (RoPE). A row of features belongs to one head of one token, and the
// token has a position.
#ifndef GK_KERNELS_OPS_ROTARY_ARGS_H
#define GK_KERNELS_OPS_ROTARY_ARGS_H

#include "common/walk.h"

enum { ROTARY_Y, ROTARY_X, ROTARY_POSITIONS };

// y and x are the same elements, or do not overlap. Neither is empty.
typedef struct {
  walk tokens;  // y, x and the positions; if those have no data, token i is at position i
  walk heads;   // y and x: each head's offset from its token's
  int64_t offset;
  int64_t pairs, y_stride, x_stride;  // the strides are between features
  bool interleaved;                   // pair i is features (2i, 2i + 1), and not (i, i + pairs)
  const double *frequencies;          // of each pair, in radians per position; or NULL, and then
  double log2_ratio;                  // pair i has the frequency 2^(i log2_ratio)
  double turns_per_radian;            // negative to rotate the other way
  float scale;                        // of the result

  // Unless it is NULL, each row of x first goes through an RMSNorm with this weight, [2 pairs]. y
  // and x then do not overlap.
  const void *norm_weight;
  gk_dtype norm_dtype;
  float norm_eps;
} rotary_args;

#define ROTARY_KERNELS(X) X(rotary)

#endif
