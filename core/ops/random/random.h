// Checks that the random and the counting ops share.
#ifndef GK_OPS_RANDOM_RANDOM_H
#define GK_OPS_RANDOM_RANDOM_H

#include "runtime/op.h"

static inline bool op_count(op_frame *op, const char *name, int64_t count) {
  return OP_REQUIRE(op, count >= 0, "%s must be at least 0, got %" PRId64, name, count);
}

// Whether `dtype` holds each of 0 .. end - 1 exactly.
bool op_holds_range(op_frame *op, const char *name, int64_t end, gk_dtype dtype);

// Runs the kernel that draws, and counts the call for gk_draw_count.
#define OP_DRAW(op, ...) ((op)->cx->draws++, OP_RUN(op, draw, __VA_ARGS__))

#endif
