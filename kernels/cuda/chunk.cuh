// Cuts a walk into chunks: short runs along its last axis, each the work of one thread.
#pragma once

#include "cuda/cuda.cuh"

struct chunk_plan {
  int64_t count, per_row;
  int element_size[WALK_OPERANDS];  // 0 for an operand with no data
};

static inline chunk_plan plan_chunks(const walk &w, int width) {
  if (w.count == 0) return {0, 1};
  int64_t length = w.size[w.rank - 1], per_row = ceil_div(length, width);
  chunk_plan plan = {w.count / length * per_row, per_row};
  for (int i = 0; i < w.operands; i++) {
    if (w.operand[i].data) plan.element_size[i] = dtype_size(w.operand[i].dtype);
  }
  return plan;
}

// One operand's part of a chunk.
struct run {
  char *data;  // NULL for an operand with no data
  gk_dtype dtype;
  int64_t stride;
};

template <int OPERANDS>
struct chunk {
  int count;  // less than the width at the end of a row
  run operand[OPERANDS];
};

template <int OPERANDS>
__device__ __forceinline__ chunk<OPERANDS> chunk_at(const walk &w, const chunk_plan &plan,
                                                    int width, int64_t number) {
  int last = w.rank - 1;
  int64_t row = last > 0 ? number / plan.per_row : 0, first = (number - row * plan.per_row) * width;
  int64_t offset[OPERANDS];
#pragma unroll
  for (int i = 0; i < OPERANDS; i++) offset[i] = first * w.operand[i].stride[last];
#pragma unroll 1
  for (int axis = last - 1; axis >= 0; axis--) {
    int64_t rest = axis > 0 ? row / w.size[axis] : 0, at = row - rest * w.size[axis];
#pragma unroll
    for (int i = 0; i < OPERANDS; i++) offset[i] += at * w.operand[i].stride[axis];
    row = rest;
  }
  chunk<OPERANDS> c;
  c.count = int(min64(width, w.size[last] - first));
#pragma unroll
  for (int i = 0; i < OPERANDS; i++) {
    const strided &s = w.operand[i];
    c.operand[i] = {static_cast<char *>(s.data) + offset[i] * plan.element_size[i], s.dtype,
                    s.stride[last]};
  }
  return c;
}

// Whether the elements of a run can be moved 16 bytes at a time.
__device__ inline bool is_packed(const run &r) {
  return r.stride == 1 && is_aligned(r.data, 16);
}
