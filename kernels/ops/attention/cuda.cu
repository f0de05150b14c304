// Attention on a GPU: the choice between the sm90 and the portable kernels, and three small kernels
// that run before them.
//
// One copies an input whose rows are not aligned to 16 bytes. A row is read once for each tile that
// it meets, so one copy costs far less than narrow loads would. Another is FlashAttention's
// backward preprocess, which packs each query's total beside its delta. The third sums dsinks from
// those.
#include "cuda/pdl.cuh"
#include "cuda/vector.cuh"
#include "cuda/warp_reduce.cuh"
#include "ops/attention/cuda.cuh"

namespace {

// ---- Aligned copies of the inputs ----

struct stack_size {
  int32_t batch, heads, rows, dim, pitch;
};

template <typename Element>
__global__ void pad_rows(Element *to, head_stack from, stack_size size) {
  GRID_LOOP(i, int64_t(size.batch) * size.heads * size.rows * size.pitch) {
    const int64_t row = i / size.pitch;
    const int32_t d = int32_t(i - row * size.pitch), head = int32_t(row / size.rows);
    const int64_t at =
        head_offset(&from, head / size.heads, head % size.heads, row - int64_t(head) * size.rows);
    to[i] = d < size.dim ? static_cast<const Element *>(from.data)[at + d] : 0;
  }
}

gk_status align(queue *q, const attention_args &a, head_stack &x, int32_t heads, int32_t rows,
                int32_t dim) {
  if (rows == 0 || has_aligned_rows(a, x, dim)) return GK_OK;
  const int bytes = dtype_size(a.dtype);
  const stack_size size = {a.batch, heads, rows, dim, int32_t(round_up(dim, 16 / bytes))};
  const int64_t head = int64_t(rows) * size.pitch, count = head * heads * a.batch;
  void *copy = queue_scratch(q, count * bytes);
  if (!copy) return GK_ERROR_MEMORY;
  const head_stack from = x;
  x = {copy, head * heads, head, size.pitch};
  const launch_shape grid = grid_for(q, count);
  return bytes == 4
             ? launch(q, pad_rows<uint32_t>, grid, static_cast<uint32_t *>(copy), from, size)
             : launch(q, pad_rows<uint16_t>, grid, static_cast<uint16_t *>(copy), from, size);
}

// ---- The backward preprocess ----

// A block takes this many queries of one head, and ROW_LANES lanes a pair of them.
constexpr int PREPROCESS_ROWS = TURN_ROWS, ROW_LANES = 8;
constexpr int PREPROCESS_THREADS = PREPROCESS_ROWS / 2 * ROW_LANES;

template <gk_dtype DTYPE>
__device__ float add_products(float sum, uint4 x, uint4 y) {
  const uint32_t left[] = {x.x, x.y, x.z, x.w}, right[] = {y.x, y.y, y.z, y.w};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if constexpr (DTYPE == GK_F32) {
      sum = fmaf(__uint_as_float(left[i]), __uint_as_float(right[i]), sum);
    } else {
      const float2 u = unpack_pair(DTYPE, left[i]), v = unpack_pair(DTYPE, right[i]);
      sum = fmaf(u.y, v.y, fmaf(u.x, v.x, sum));
    }
  }
  return sum;
}

template <gk_dtype DTYPE>
__global__ void __launch_bounds__(PREPROCESS_THREADS)
    preprocess_kernel(const __grid_constant__ attention_args a) {
  const uint32_t blocks = uint32_t(attention_lse_rows(&a) / PREPROCESS_ROWS);
  const int32_t nth = blockIdx.x / blocks, batch = nth / a.heads, head = nth % a.heads;
  const int32_t first = blockIdx.x % blocks * PREPROCESS_ROWS + threadIdx.x / ROW_LANES * 2;
  pdl_wait();
  pdl_launch_dependents();

  // A row in the padding reads the last one, so that no load waits behind a branch.
  const uint4 *out[2], *dout[2];
  row_total totals[2];
  float dlse[2], deltas[2] = {};
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const int32_t row = min(first + i, a.rows - 1);
    out[i] = static_cast<const uint4 *>(
        element_at(a.out.data, DTYPE, head_offset(&a.out, batch, head, row)));
    dout[i] = static_cast<const uint4 *>(
        element_at(a.dout.data, DTYPE, head_offset(&a.dout, batch, head, row)));
    totals[i] = a.totals[query_index(&a, batch, head, row)];
    dlse[i] = a.dlse ? a.dlse[query_index(&a, batch, head, row)] : 0;
  }
  const int vectors = (a.value_dim * dtype_size(DTYPE) + 15) / 16;
#pragma unroll 1
  for (int at = threadIdx.x % ROW_LANES; at < vectors; at += ROW_LANES) {
    const uint4 x[2] = {out[0][at], out[1][at]}, y[2] = {dout[0][at], dout[1][at]};
#pragma unroll
    for (int i = 0; i < 2; i++) deltas[i] = add_products<DTYPE>(deltas[i], x[i], y[i]);
  }
#pragma unroll
  for (int i = 0; i < 2; i++) {
    deltas[i] = warp_reduce(deltas[i], sum_op(), ROW_LANES) - dlse[i];
    if (first + i >= a.rows) totals[i] = {0, INFINITY}, deltas[i] = 0;
  }
  if (threadIdx.x % ROW_LANES != 0) return;
  const query_statistics to = statistics_of(a);
  if (threadIdx.x == 0) to.turns[blockIdx.x] = 0;
  const int64_t pair = (attention_lse_offset(&a, batch, head) + first) / 2;
  to.pairs[pair] = {totals[0].log_sum, totals[1].log_sum, deltas[0], deltas[1]};
  if (!score_is_linear(a.score)) {
    reinterpret_cast<float2 *>(to.shifts)[pair] = {totals[0].shift, totals[1].shift};
  }
}

gk_status preprocess(queue *q, const attention_args &a) {
  launch_shape shape =
      with_pdl(q, {attention_lse_offset(&a, a.batch, 0) / PREPROCESS_ROWS, PREPROCESS_THREADS});
  return with_float(a.dtype,
                    [&](auto type) { return launch(q, preprocess_kernel<type.value>, shape, a); });
}

// ---- dsinks: a block takes one sink ----

constexpr int SINK_THREADS = 1024;

// The terms of two queries.
__device__ float2 sink_terms(const attention_args &a, float sink, int64_t pair) {
  const query_statistics from = statistics_of(a);
  const bool linear = score_is_linear(a.score);
  const float4 of = from.pairs[pair];
  const float2 shifts = linear ? float2{} : reinterpret_cast<const float2 *>(from.shifts)[pair];
  return {sink_gradient(sink, {shifts.x, of.x}, of.z, linear),
          sink_gradient(sink, {shifts.y, of.y}, of.w, linear)};
}

__global__ void __launch_bounds__(SINK_THREADS)
    dsinks_kernel(const __grid_constant__ attention_args a) {
  pdl_wait();
  pdl_launch_dependents();
  const float sink = load_float(a.sinks, a.sinks_dtype, blockIdx.x);
  float sum = 0;
  if (a.rows_are_heads) {
    const int32_t head = blockIdx.x / a.rows, row = blockIdx.x % a.rows;
    for (uint32_t batch = threadIdx.x; batch < a.batch; batch += SINK_THREADS) {
      const float2 terms = sink_terms(a, sink, (attention_lse_offset(&a, batch, head) + row) / 2);
      sum += row % 2 ? terms.y : terms.x;
    }
  } else {
    // A warp takes runs of WARP pairs. Those in the padding add 0.
    const uint32_t runs = uint32_t(attention_lse_rows(&a) / (2 * WARP));
#pragma unroll 4
    for (uint32_t run = threadIdx.x / WARP; run < runs * a.batch; run += SINK_THREADS / WARP) {
      const int64_t first = attention_lse_offset(&a, run / runs, blockIdx.x) / 2;
      const float2 terms = sink_terms(a, sink, first + run % runs * WARP + threadIdx.x % WARP);
      sum += terms.x + terms.y;
    }
  }
  sum = block_reduce(sum, sum_op());
  if (threadIdx.x == 0) a.dsinks[blockIdx.x] = sum;
}

gk_status sinks_gradient(queue *q, const attention_args &a) {
  return launch(q, dsinks_kernel, with_pdl(q, {attention_sink_count(&a), SINK_THREADS}), a);
}

}  // namespace

gk_status align_inputs(queue *q, attention_args &a) {
  TRY(align(q, a, a.q, a.heads, a.rows, a.dim));
  TRY(align(q, a, a.k, a.kv_heads, a.cols, a.dim));
  return align(q, a, a.v, a.kv_heads, a.cols, a.value_dim);
}

gk_status prepare_backward(queue *q, attention_args &a) {
  TRY(align_inputs(q, a));
  TRY(align(q, a, a.out, a.heads, a.rows, a.value_dim));
  TRY(align(q, a, a.dout, a.heads, a.rows, a.value_dim));
  return preprocess(q, a);
}

gk_status cuda_plan_attention(queue *q, const plan_attention_args *args) {
  const attention_args &a = *args->problem;
  attention_plan &plan = *args->plan;
  plan = args->backward ? portable_backward_plan(a) : portable_forward_plan(q, a);
  if (plan.splits == 1 && a.layout.count > 0 && sm90_supports(q, a, args->backward)) {
    plan = sm90_plan(a, args->backward);
  }
  return GK_OK;
}

gk_status cuda_attention(queue *q, const attention_args *args) {
  attention_args a = *args;
  q->path = a.plan.hopper ? "hopper" : "portable";
  TRY(align_inputs(q, a));
  return (a.plan.hopper ? sm90_attention : portable_attention)(q, a);
}

gk_status cuda_attention_backward(queue *q, const attention_args *args) {
  attention_args a = *args;
  q->path = a.plan.hopper ? "hopper" : "portable";
  TRY(prepare_backward(q, a));
  if (a.dsinks) TRY(sinks_gradient(q, a));
  if (a.dq.data || a.dk.data || a.dv.data) {
    TRY((a.plan.hopper ? sm90_attention_backward : portable_attention_backward)(q, a));
  }
  if (a.dbias) TRY(sparse_bias_gradient(q, a));
  return a.relative.gradient ? relative_bias_gradient(q, a) : GK_OK;
}
