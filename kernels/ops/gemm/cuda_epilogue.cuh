// The fused epilogues of args.h (bias and activation, adding to f32, SwiGLU and its gradient), for
// the portable and the sm90 kernel. Each takes eight neighbouring columns of one row of the
// output, and drops those past its width.
#pragma once

#include "cuda/vector.cuh"
#include "cuda/warp_reduce.cuh"
#include "ops/gemm/schedule.h"

// The compiler cannot know where a pointer leads that it has read from shared memory. It would use
// slower instructions, and read shared memory again after every store.
template <typename T>
__device__ T *known_global(T *pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// `z` has its bias already.
__device__ inline void epilogue_store(const gemm_output &out, gk_dtype dtype, gk_activation act,
                                      int64_t row, int col, float8 z) {
  int64_t at = row * out.pitch + col;
  if (out.raw) store_some(known_global(out.raw), dtype, at, out.n - col, z);
  if (act != GK_ACT_NONE) {
    // Two at a time, rotating the others along: the activations' code is too long to have 8 times.
#pragma unroll 1
    for (int i = 0; i < VECTOR; i += 2) {
      z = {{z.at[2], z.at[3], z.at[4], z.at[5], z.at[6], z.at[7], activate(act, z.at[0]),
            activate(act, z.at[1])}};
    }
  }
  store_some(known_global(out.data), dtype, at, out.n - col, z);
}

__device__ inline void epilogue_add(const gemm_output &out, int64_t row, int col, const float8 &z) {
  float8 sum = load_some(known_global(out.data), GK_F32, row * out.pitch + col, out.n - col);
#pragma unroll
  for (int i = 0; i < VECTOR; i++) sum.at[i] += z.at[i];
  store_some(known_global(out.data), GK_F32, row * out.pitch + col, out.n - col, sum);
}

__device__ inline float8 swiglu_vector(const swiglu_form &form, const float8 &gate,
                                       const float8 &value) {
  float8 result;
  WITH_SWIGLU_FORM(form, {
    for (int i = 0; i < VECTOR; i++)
      result.at[i] = swiglu_of(is_plain, form, gate.at[i], value.at[i]);
  });
  return result;
}

// Turns gates and values into their gradients, and z into `scale` times their SwiGLU. Returns these
// columns' share of the dot product.
__device__ inline float swiglu_vector_backward(const swiglu_form &form, float8 &gate, float8 &value,
                                               float8 &z, float scale) {
  float dot = 0;
  WITH_SWIGLU_FORM(form, {
    for (int i = 0; i < VECTOR; i++) {
      float result = swiglu_of(is_plain, form, gate.at[i], value.at[i]);
      swiglu_gradients(is_plain, form, &gate.at[i], &value.at[i], scale * z.at[i]);
      dot += z.at[i] * result;
      z.at[i] = scale * result;
    }
  });
  return dot;
}

// `col` counts gates. They and the values have their bias already.
__device__ inline void epilogue_swiglu(const gemm_output &out, gk_dtype dtype,
                                       const swiglu_form &form, int64_t row, int col,
                                       const float8 &gate, const float8 &value) {
  int half = out.n / 2, count = half - col;
  if (out.raw) {
    store_some(out.raw, dtype, row * out.n + col, count, gate);
    store_some(out.raw, dtype, row * out.n + half + col, count, value);
  }
  store_some(out.data, dtype, row * out.pitch + col, count, swiglu_vector(form, gate, value));
}

// Returns these columns' share of the dot product. Columns past the width must hold zeros.
__device__ inline float epilogue_swiglu_backward(const gemm_output &out, gk_dtype dtype,
                                                 const swiglu_form &form, int64_t row, int col,
                                                 float8 z) {
  const int64_t at = row * out.pitch + col;
  const int count = out.n - col;
  float8 gate = load_some(out.raw, dtype, at, count);
  float8 value = load_some(out.raw, dtype, at + out.n, count);
  const float dot = swiglu_vector_backward(form, gate, value, z, out.scale[row]);
  store_some(out.data, dtype, at, count, gate);
  store_some(out.data, dtype, at + out.n, count, value);
  store_some(out.scaled, dtype, row * out.n + col, count, z);
  return dot;
}

// The whole warp calls it, with each run of DOT_COLUMNS columns in neighbouring lanes.
__device__ inline void epilogue_dot(const gemm_output &out, int64_t row, int col, bool inside,
                                    float dot) {
  dot = warp_reduce(dot, sum_op(), DOT_COLUMNS / VECTOR);
  if (inside && unsigned(col) % DOT_COLUMNS == 0) {
    known_global(out.dots)[row * ceil_div32(out.n, DOT_COLUMNS) + unsigned(col) / DOT_COLUMNS] =
        dot;
  }
}
