// SwiGLU of h [rows, 2 * width], and the MoE combine, which unpermutes [assignments, width] and
// takes each token's weighted sum, giving [tokens, width].
//
// In both, a thread owns VECTOR columns of one row of the result, so the combine is a gather and
// needs no atomics. In the combine's backward pass a warp owns an assignment. It writes the token's
// gradient times the weight to that assignment's row, and in the same loop takes the dot product of
// the gradient and the row, which is the weight's gradient.
#include "cuda/pdl.cuh"
#include "cuda/vector.cuh"
#include "cuda/warp_reduce.cuh"
#include "ops/routing/experts.h"

namespace {

constexpr int THREADS = 256, WARPS = THREADS / WARP;

template <bool PLAIN>
__global__ void swiglu(const __grid_constant__ swiglu_args args, int64_t vectors) {
  GRID_LOOP(i, args.rows * vectors) {
    int64_t row = i / vectors, column = (i - row * vectors) * VECTOR, count = args.width - column;
    int64_t in_y = row * args.width + column, in_h = in_y + row * args.width;
    float8 gate = load_some(args.h, args.dtype, in_h, count);
    float8 value = load_some(args.h, args.dtype, in_h + args.width, count);
    if (args.dy) {
      float8 dy = load_some(args.dy, args.dtype, in_y, count);
#pragma unroll
      for (int j = 0; j < VECTOR; j++) {
        swiglu_gradients(PLAIN, args.form, &gate.at[j], &value.at[j], dy.at[j]);
      }
      store_some(args.out, args.dtype, in_h, count, gate);
    } else {
#pragma unroll
      for (int j = 0; j < VECTOR; j++) {
        value.at[j] = swiglu_of(PLAIN, args.form, gate.at[j], value.at[j]);
      }
    }
    store_some(args.out, args.dtype, args.dy ? in_h + args.width : in_y, count, value);
  }
}

// L2 gives these lines up first, and so keeps those of the GEMM's results that it still has.
template <gk_dtype DTYPE>
__device__ float8 load_for_last_time(const void *data, int64_t index) {
  if (DTYPE == GK_F32) return load_vector(data, DTYPE, index);
  const auto *vector = reinterpret_cast<const uint4 *>(static_cast<const uint16_t *>(data) + index);
  return unpack_vector(DTYPE, __ldcs(vector));
}

// Adds the rows of COUNT assignments, whose loads are in flight together. For that, one with no
// expert loads row 0, and drops it.
template <gk_dtype DTYPE, int COUNT>
__device__ void add_assignments(float8 &sum, const expert_rows &rows, int64_t first,
                                int64_t column) {
  float weight[COUNT];
  int64_t start[COUNT];
  float8 row[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; i++) weight[i] = assignment_weight(&rows, first + i);
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    start[i] = assignment_start(&rows, first + i);
    row[i] = load_for_last_time<DTYPE>(rows.data, max64(start[i], 0) + column);
  }
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
#pragma unroll
    for (int j = 0; j < VECTOR; j++) {
      sum.at[j] = start[i] < 0 ? sum.at[j] : sum.at[j] + weight[i] * row[i].at[j];
    }
  }
}

// The launch bounds leave the compiler enough registers to keep those loads in flight together.
template <gk_dtype DTYPE>
__global__ void __launch_bounds__(THREADS, 4)
    moe_combine_vectorised(const __grid_constant__ combine_args args, int64_t vectors) {
  pdl_wait_and_pass();
  const expert_rows &rows = args.rows;
  GRID_LOOP(i, rows.tokens * vectors) {
    int64_t token = i / vectors, column = (i - token * vectors) * VECTOR;
    int64_t next = token * rows.top_k, end = next + rows.top_k;
    float8 sum = args.base ? load_vector(args.base, args.dtype, i * VECTOR) : float8{};
#pragma unroll 1
    for (; next + 4 <= end; next += 4) add_assignments<DTYPE, 4>(sum, rows, next, column);
    if (rows.top_k & 2) add_assignments<DTYPE, 2>(sum, rows, next, column);
    if (rows.top_k & 1) add_assignments<DTYPE, 1>(sum, rows, end - 1, column);
    store_vector(args.out, args.dtype, i * VECTOR, sum);
  }
}

// One element a thread, for rows that are unaligned or not whole vectors.
__global__ void moe_combine_scalar(const __grid_constant__ combine_args args) {
  const expert_rows &rows = args.rows;
  GRID_LOOP(i, rows.tokens * rows.width) {
    int64_t token = i / rows.width, column = i - token * rows.width;
    float sum = args.base ? load_float(args.base, args.dtype, i) : 0;
    for (int64_t next = token * rows.top_k; next < (token + 1) * rows.top_k; next++) {
      if (assignment_start(&rows, next) < 0) continue;
      sum += assignment_weight(&rows, next) *
             load_float(rows.data, rows.dtype, assignment_start(&rows, next) + column);
    }
    store_float(args.out, args.dtype, i, sum);
  }
}

__global__ void moe_combine_backward(const __grid_constant__ combine_backward_args args) {
  const expert_rows &rows = args.rows;
  int64_t assignment = int64_t(blockIdx.x) * WARPS + threadIdx.x / WARP;
  if (assignment >= rows.tokens * rows.top_k) return;
  int64_t in_dout = assignment / rows.top_k * rows.width;
  int64_t in_rows = assignment_start(&rows, assignment);
  float weight = assignment_weight(&rows, assignment), dot = 0;
  for (int64_t column = threadIdx.x % WARP * VECTOR; column < rows.width; column += WARP * VECTOR) {
    int64_t count = rows.width - column;
    float8 dout = load_some(args.dout, rows.dtype, in_dout + column, count), row = {};
    if (args.dweights) row = load_some(rows.data, rows.dtype, in_rows + column, count);
#pragma unroll
    for (int j = 0; j < VECTOR; j++) {
      dot += dout.at[j] * row.at[j];
      dout.at[j] *= weight;
    }
    if (args.drows) store_some(args.drows, rows.dtype, in_rows + column, count, dout);
  }
  dot = warp_reduce(dot, sum_op());
  if (args.dweights && threadIdx.x % WARP == 0) {
    store_float(args.dweights, args.dweights_dtype, assignment, dot);
  }
}

// A warp takes a row.
__global__ void moe_bias_dots(const __grid_constant__ bias_dots_args args) {
  int64_t row = int64_t(blockIdx.x) * WARPS + threadIdx.x / WARP;
  if (row >= args.rows || args.ids[row] < 0) return;
  int64_t in_dy = args.source[row] * args.width, in_bias = args.ids[row] * args.width;
  float dot = 0;
  for (int64_t column = threadIdx.x % WARP * VECTOR; column < args.width; column += WARP * VECTOR) {
    float8 dy = load_some(args.dy, args.dtype, in_dy + column, args.width - column);
    float8 bias = load_some(args.bias, args.bias_dtype, in_bias + column, args.width - column);
#pragma unroll
    for (int j = 0; j < VECTOR; j++) dot += dy.at[j] * bias.at[j];
  }
  dot = warp_reduce(dot, sum_op());
  if (threadIdx.x % WARP == 0) args.dots[row * args.pitch] += dot;
}

}  // namespace

gk_status cuda_swiglu(queue *q, const swiglu_args *args) {
  int64_t vectors = ceil_div(args->width, VECTOR);
  auto kernel = is_plain_swiglu(args->form) ? swiglu<true> : swiglu<false>;
  return launch(q, kernel, grid_for(q, args->rows * vectors), *args, vectors);
}

gk_status cuda_combine(queue *q, const combine_args *args) {
  const expert_rows &rows = args->rows;
  if (rows.width % VECTOR != 0 || !is_aligned(rows.data, 16) || !is_aligned(args->out, 16) ||
      !is_aligned(args->base, 16)) {
    return launch(q, moe_combine_scalar, grid_for(q, rows.tokens * rows.width), *args);
  }
  auto kernel =
      with_float(rows.dtype, [](auto type) { return &moe_combine_vectorised<type.value>; });
  int64_t vectors = rows.width / VECTOR;
  return launch(q, kernel, with_pdl(q, grid_for(q, rows.tokens * vectors)), *args, vectors);
}

gk_status cuda_combine_backward(queue *q, const combine_backward_args *args) {
  int64_t assignments = args->rows.tokens * args->rows.top_k;
  return launch(q, moe_combine_backward, {ceil_div(assignments, WARPS), THREADS}, *args);
}

gk_status cuda_bias_dots(queue *q, const bias_dots_args *args) {
  return launch(q, moe_bias_dots, {ceil_div(args->rows, WARPS), THREADS}, *args);
}
