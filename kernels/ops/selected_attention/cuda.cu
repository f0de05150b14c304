// Selected attention on a GPU: how its passes are cut into launches, and the kernels that merge
// their partial results. args.h has the method, and cuda_passes.cuh the passes.
#include "cuda/vector.cuh"
#include "ops/selected_attention/cuda.cuh"
#include "ops/selected_attention/pairs.h"

namespace {

__global__ void find_pairs_kernel(const __grid_constant__ find_pairs_args args, fault_sink faults) {
  GRID_LOOP(pair, args.tokens * args.sizes.slots) find_pair(&args, faults, int32_t(pair));
}

gk_status run_pass(queue *q, bool hopper, selected_pass pass, selected_params params) {
  params.group = divisor_of(gqa_group(&params.args));
  params.slots = divisor_of(params.pairs.slots);
  return (hopper ? sm90_selected_pass : portable_selected_pass)(q, pass, params);
}

// ---- out and dq ----

constexpr int MERGE_THREADS = 256;

// A thread takes one vector of one query, and adds up its pairs in the order of their slots.
template <gk_dtype DTYPE, selected_pass PASS>
__global__ void __launch_bounds__(MERGE_THREADS)
    merge_pairs_kernel(const __grid_constant__ selected_params params) {
  const attention_args &a = params.args;
  const int32_t slots = params.pairs.slots, group = gqa_group(&a), vectors = params.width / VECTOR;
  const int64_t i = int64_t(blockIdx.x) * MERGE_THREADS + threadIdx.x, query = i / vectors;
  const int32_t vector = int32_t(i - query * vectors), nth = int32_t(query / group);
  if (nth >= (params.end - params.first) / slots) return;
  const int32_t own = int32_t(query - int64_t(nth) * group);
  const uint64_t *keys = params.pairs.keys + params.first + nth * slots;
  const int64_t first_row = int64_t(nth) * slots * group + own;

  // The loads of a batch of pairs are all in flight together.
  constexpr int WORDS = DTYPE == GK_F32 ? 2 : 1, BATCH = 8 / WORDS;
  softmax_row total = empty_softmax_row();
  float8 sum = {};
  for (int32_t first = 0; first < slots; first += BATCH) {
    bool is_live[BATCH];
    uint4 parts[BATCH][WORDS];
    float2 rows[BATCH];
#pragma unroll
    for (int n = 0; n < BATCH; n++) {
      is_live[n] = (__ldg(keys + min(first + n, slots - 1)) != 0) & (first + n < slots);
    }
#pragma unroll
    for (int n = 0; n < BATCH; n++) {
      const int64_t row = first_row + int64_t(first + n) * group;
      const uint4 *from = static_cast<uint4 *>(params.partials) + (row * vectors + vector) * WORDS;
      for (int w = 0; w < WORDS; w++) parts[n][w] = is_live[n] ? __ldcs(from + w) : uint4{};
      rows[n] = PASS == FOR_OUT && is_live[n]
                    ? __ldg(reinterpret_cast<float2 *>(params.partial_rows) + row)
                    : float2{-FLT_MAX, 0};
    }
    if (PASS == FOR_OUT) {
      float largest = rows[0].x;
      for (int n = 1; n < BATCH; n++) largest = fmaxf(largest, rows[n].x);
      const float factor = raise_base(&total, largest, true);
      for (int e = 0; e < VECTOR; e++) sum.at[e] *= factor;
    }
#pragma unroll
    for (int n = 0; n < BATCH; n++) {
      const float ratio = PASS == FOR_OUT ? base_ratio(rows[n].x - total.base, true) : 1;
      const float weight = PASS == FOR_OUT && is_scaled(DTYPE) ? ratio * rows[n].y : ratio;
      const float8 part = load_vector(parts[n], DTYPE, 0);
      total.sum = fmaf(ratio, rows[n].y, total.sum);
      for (int e = 0; e < VECTOR; e++) sum.at[e] = fmaf(weight, part.at[e], sum.at[e]);
    }
  }

  const int32_t token = params.first / slots + nth, row = token % a.rows;
  const int32_t batch = token / a.rows / a.kv_heads,
                head = token / a.rows % a.kv_heads * group + own;
  const softmax_end end = end_softmax_row(total, -INFINITY, true, false);
  if (PASS == FOR_OUT && vector == 0) {
    a.lse[query_index(&a, batch, head, row)] = end.lse;
    a.totals[query_index(&a, batch, head, row)] = end.total;
  }
  const head_stack &to = PASS == FOR_OUT ? a.out : a.dq;
  const int32_t dim = PASS == FOR_OUT ? a.value_dim : a.dim;
  const int64_t at = head_offset(&to, batch, head, row);
  const bool in_pairs = DTYPE != GK_F32 && has_aligned_rows(a, to, dim);
#pragma unroll
  for (int e = 0; e < VECTOR; e += 2) {
    const int col = partial_column(DTYPE == GK_F32, vector, e);
    const float factor = PASS == FOR_OUT ? end.inverse : is_scaled(DTYPE) ? 1 : a.score.scale;
    const float low = sum.at[e] * factor, high = sum.at[e + 1] * factor;
    if (col >= dim) continue;
    if constexpr (DTYPE != GK_F32) {
      if (in_pairs) {
        static_cast<uint32_t *>(to.data)[(at + col) / 2] = pack_pair(DTYPE, low, high);
        continue;
      }
    }
    store_float(to.data, DTYPE, at + col, low);
    if (col + 1 < dim) store_float(to.data, DTYPE, at + col + 1, high);
  }
}

// A launch takes as many sections as have partial results of q's size, or of this one.
constexpr int64_t LEAST_LAUNCH_BYTES = 256 << 20;

// The most queries in a thread block's share. There are fewer where SMs would idle.
constexpr int SHARE_QUERIES = 1024, SHARES_PER_SM = 8;

template <selected_pass PASS>
gk_status run_by_queries(queue *q, bool hopper, selected_params params) {
  const attention_args &a = params.args;
  const pair_lists &p = params.pairs;
  const int32_t group = gqa_group(&a);
  params.width = int32_t(round_up(PASS == FOR_OUT ? a.value_dim : a.dim, 32));
  const int64_t row_bytes = params.width * dtype_size(a.dtype);
  const int64_t sections = int64_t(a.batch) * a.kv_heads * p.sections;
  const int64_t section_rows = int64_t(p.section_rows) * p.slots * group;
  const int64_t budget = max64(LEAST_LAUNCH_BYTES / row_bytes, query_index(&a, a.batch, 0, 0));
  const int64_t at_once = ceil_div(sections, ceil_div(sections, max64(budget / section_rows, 1)));
  params.partials = queue_scratch(q, at_once * section_rows * row_bytes);
  if (!params.partials) return GK_ERROR_MEMORY;
  if (PASS == FOR_OUT) {
    void *rows = queue_scratch(q, at_once * section_rows * sizeof(softmax_row));
    if (!rows) return GK_ERROR_MEMORY;
    params.partial_rows = static_cast<softmax_row *>(rows);
  }
  for (int64_t first = 0; first < sections; first += at_once) {
    params.first = int32_t(section_token(&a, &p, first) * p.slots);
    params.end = int32_t(section_token(&a, &p, min64(first + at_once, sections)) * p.slots);
    const int64_t pairs = params.end - params.first;
    params.share = int32_t(
        min64(ceil_div(pairs, SHARES_PER_SM * q->sm_count), ceil_div(SHARE_QUERIES, group)));
    TRY(run_pass(q, hopper, PASS, params));
    const int64_t threads = pairs / p.slots * group * (params.width / VECTOR);
    TRY(with_float(a.dtype, [&](auto type) {
      return launch(q, merge_pairs_kernel<type.value, PASS>,
                    {ceil_div(threads, MERGE_THREADS), MERGE_THREADS}, params);
    }));
  }
  return GK_OK;
}

// ---- dk and dv ----

// A thread takes four columns of one key's dk or dv, and adds up the thread blocks that had a part
// of its tile's list.
__global__ void sum_key_shares_kernel(const __grid_constant__ selected_params params) {
  const attention_args &a = params.args;
  const pair_lists &p = params.pairs;
  const int32_t quads = params.width / 4;
  GRID_LOOP(i, int64_t(a.batch) * a.kv_heads * a.cols * 2 * quads) {
    const int64_t line = i / (2 * quads);
    const int32_t own = int32_t(i - line * 2 * quads), which = own >= quads;
    const int32_t nth = int32_t(line / a.cols), key = int32_t(line - int64_t(nth) * a.cols);
    const int32_t list = nth * (p.tiles + 1) + key / p.tile, col = (own - which * quads) * 4;
    const head_stack &to = which ? a.dv : a.dk;
    const int32_t dim = which ? a.value_dim : a.dim, first = p.start[list], end = p.start[list + 1];
    if (!to.data || col >= dim) continue;
    float sum[4] = {};
    const int32_t last = first < end ? (end - 1) / params.share : -1;
#pragma unroll 4
    for (int32_t n = first / params.share; n <= last; n++) {
      const int64_t row = (int64_t(n) + list) * p.tile + key % p.tile;
      const float4 part = static_cast<const float4 *>(params.partials)[row * 2 * quads + own];
      sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
    }
    const int64_t at = head_offset(&to, nth / a.kv_heads, nth % a.kv_heads, key) + col;
#pragma unroll
    for (int e = 0; e < 4; e++) {
      if (col + e < dim)
        store_float(to.data, a.dtype, at + e, sum[e] * (which ? 1 : a.score.scale));
    }
  }
}

// The shares are equal, so a block of keys that every token selects is spread over many SMs.
gk_status run_by_keys(queue *q, bool hopper, selected_params params) {
  constexpr int SHARES_PER_SM = 12, LEAST_QUERIES = 256, MOST_QUERIES = 1 << 24;
  const attention_args &a = params.args;
  const pair_lists &p = params.pairs;
  const int64_t heads = int64_t(a.batch) * a.kv_heads, group = gqa_group(&a);
  params.end = int32_t(heads * a.rows * p.slots);
  params.share = int32_t(min64(
      max64(ceil_div(params.end, SHARES_PER_SM * q->sm_count), ceil_div(LEAST_QUERIES, group)),
      ceil_div(MOST_QUERIES, group)));
  params.width = int32_t(round_up(max(a.dim, a.value_dim), 32));
  const int64_t slots = ceil_div(params.end, params.share) + heads * (p.tiles + 1);
  params.partials = queue_scratch(q, slots * p.tile * 2 * params.width * sizeof(float));
  if (!params.partials) return GK_ERROR_MEMORY;
  TRY(run_pass(q, hopper, FOR_DK_DV, params));
  return launch(q, sum_key_shares_kernel, grid_for(q, heads * a.cols * params.width / 2), params);
}

}  // namespace

gk_status cuda_find_pairs(queue *q, const find_pairs_args *args) {
  return launch(q, find_pairs_kernel, grid_for(q, args->tokens * args->sizes.slots), *args,
                queue_faults(q, "indices"));
}

// A section's queries, and their dout, should stay in L2. But in a long sequence such a section has
// few queries for each tile, so it grows until its lists fill several steps.
gk_status cuda_plan_selected_attention(queue *q, const plan_selected_attention_args *args) {
  constexpr int64_t CACHED_BYTES = 8 << 20;
  constexpr int32_t LIST_QUERIES = 512;
  const attention_args &a = *args->problem;
  const bool hopper = cuda_of(q)->hopper && dtype_is_half(a.dtype);
  const int64_t token_bytes =
      int64_t(gqa_group(&a)) * max(a.dim, a.value_dim) * dtype_size(a.dtype);
  *args->plan = {hopper ? 64 : portable_selected_tile(a),
                 int32_t(ceil_div(CACHED_BYTES, max64(token_bytes, 256))), hopper, LIST_QUERIES};
  return GK_OK;
}

gk_status cuda_selected_attention(queue *q, const selected_attention_args *args) {
  selected_params params = {args->problem, args->by_section};
  q->path = args->hopper ? "hopper" : "portable";
  TRY(align_inputs(q, params.args));
  return run_by_queries<FOR_OUT>(q, args->hopper, params);
}

gk_status cuda_selected_attention_backward(queue *q, const selected_attention_args *args) {
  selected_params params = {args->problem, args->by_section};
  attention_args &a = params.args;
  q->path = args->hopper ? "hopper" : "portable";
  a.scratch = queue_scratch(q, statistics_bytes(a));
  if (!a.scratch) return GK_ERROR_MEMORY;
  TRY(prepare_backward(q, a));
  params.statistics = statistics_of(a);
  if (a.dq.data) TRY(run_by_queries<FOR_DQ>(q, args->hopper, params));
  params.pairs = args->by_head;
  return a.dk.data || a.dv.data ? run_by_keys(q, args->hopper, params) : GK_OK;
}
