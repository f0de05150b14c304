// Choosing a token from each row of logits: the first of the largest, or a draw with a temperature,
// top-k and top-p.
#ifndef GK_KERNELS_OPS_SAMPLING_ARGS_H
#define GK_KERNELS_OPS_SAMPLING_ARGS_H

#include "common/walk.h"

// A row has at most 2^TOKEN_BITS logits.
#define TOKEN_BITS 24

enum { SAMPLE_LOGITS, SAMPLE_SEEDS, SAMPLE_POSITIONS, SAMPLE_OPERANDS };

// Without seeds, row i reads counter i of the queue's generator, which the caller then advances.
// A row with a NaN or no finite maximum gets -1.
typedef struct {
  walk rows;                   // each row's first logit, and its seed and position if it has them
  int64_t length;              // of a row, whose logits are adjacent
  double inverse_temperature;  // 1e-200 to 1e200; or 0 for greedy, which has no top_k or top_p
  int64_t top_k;               // below `length`; 0 means all
  double top_p;                // above 0; 1 means all
  int64_t *ids;
} sample_args;

#define SAMPLING_KERNELS(X) X(sample)

#endif
