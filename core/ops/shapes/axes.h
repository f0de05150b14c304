// Checks of axes beyond op_axis.
#ifndef GK_OPS_SHAPES_AXES_H
#define GK_OPS_SHAPES_AXES_H

#include "runtime/op.h"

// Checks a set of axes of `t`.
static inline bool op_axes(op_frame *op, const gk_tensor *t, int64_t axes) {
  return OP_REQUIRE(op, axes >> t->shape.rank == 0,
                    "the set of axes %#" PRIx64 " has one that shape %s lacks", (uint64_t)axes,
                    SHAPE_TEXT(t->shape));
}

// op_axis, for an axis that is to be added to those of `t`.
static inline bool op_new_axis(op_frame *op, const gk_tensor *t, int *axis) {
  int rank = t->shape.rank + 1;
  if (!op_valid_shape(op, (gk_shape){.rank = rank}) ||
      !OP_REQUIRE(op, *axis >= -rank && *axis < rank, "there is no axis %d in a result of %d axes",
                  *axis, rank)) {
    return false;
  }
  if (*axis < 0) *axis += rank;
  return true;
}

#endif
