// Rotary positions: pairs of features are rotated by angles that grow with the position.
#ifndef GK_ROTARY_H
#define GK_ROTARY_H

#include "gk/options.h"
#include "gk/tensor.h"

// The largest magnitude of an offset. Up to there, an angle is right to 1e-5 or better.
#define GK_ROTARY_MAX_OFFSET (INT64_C(1) << 32)

typedef struct {
  double base;                 // at least 1; 0 means 10000
  int64_t features;            // how many of the last axis are rotated, an even number; 0 means all
  bool interleaved;            // pair i is features 2 i and 2 i + 1, not i and i + features / 2
  bool inverse;                // undoes the op: rotates the other way, and divides by `scale`
  int64_t offset;              // is added to every position
  const gk_tensor *positions;  // i32 or i64, [S] or [x's first axis, S]; NULL means 0 .. S - 1

  // f64 or f32, [features / 2]: each pair's angle per position, in radians. With it `base` must be
  // 0, and a `features` of 0 means two for each frequency.
  const gk_tensor *frequencies;
  double scale;  // multiplies the rotated features, as YaRN's attention factor does; 0 means 1
} gk_rotary_options;

// Rotates pair i of the last axis by position * base^(-2 i / features), or by position *
// frequencies[i]. The S positions run along `axis`, which is any but the last. A destination is
// written directly whatever its strides, and may be x itself. Gradients: x.
GK_WITH_OPTIONS(gk_rotary, (cx, x, axis, options, y, saved), gk_context *cx, const gk_tensor *x,
                int axis, const gk_rotary_options *options, gk_tensor **y, gk_saved **saved);

#endif
