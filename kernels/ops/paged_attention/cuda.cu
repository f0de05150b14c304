// Paged attention: the choice of kernels, the kernel that prepares queries and appends to the cache
// where the split-KV kernel does not, and attention for what that one cannot take, such as f32.
#include "ops/paged_attention/cuda.cuh"

namespace {

constexpr int THREADS = 256, WARPS = THREADS / WARP;

__device__ void *row_at(const head_rows &rows, gk_dtype dtype, int outer, int head, int position) {
  return element_at(rows.data, dtype, row_offset(&rows, outer, head, position));
}

// By a whole warp.
__device__ void take_steps(const head_steps &steps, const head_row &row,
                           const rotation *rotations) {
  write_head(&steps, &row, row.norm ? warp_reduce(head_squares(&row), sum_op()) : 0, rotations);
}

// A block takes one position of one sequence, and a warp a head of q, k or v at a time. `prepared`
// receives q, unless it has no data.
__global__ __launch_bounds__(THREADS) void paged_append(
    const __grid_constant__ paged_attention_args args, head_rows prepared) {
  __shared__ rotation rotations[LARGEST_HEAD / 2];
  pdl_wait_and_pass();
  const int sequence = blockIdx.x / args.queries, query = blockIdx.x % args.queries;
  const int position = first_position(&args, sequence) + query;
  find_rotations(rotations, args.steps, position);
  __syncthreads();
  const auto move = [&](const head_rows &from, int head, void *to, int size, const void *norm) {
    return head_row{row_at(from, args.dtype, sequence, head, query),
                    norm,
                    to,
                    args.dtype,
                    size,
                    int(lane()),
                    WARP};
  };
  for (int head = threadIdx.x / WARP; prepared.data && head < args.heads; head += WARPS) {
    void *to = row_at(prepared, args.dtype, sequence, head, query);
    take_steps(args.steps, move(args.q, head, to, args.size, args.steps.q_norm), rotations);
  }
  const page_place place = place_of_key(&args, sequence, args.k.data ? position : NO_KEY);
  for (int head = threadIdx.x / WARP; place.page >= 0 && head < args.kv_heads; head += WARPS) {
    void *key = row_at(args.keys, args.dtype, place.page, head, place.position);
    void *value = row_at(args.values, args.dtype, place.page, head, place.position);
    take_steps(args.steps, move(args.k, head, key, args.size, args.steps.k_norm), rotations);
    take_steps({}, move(args.v, head, value, args.value_size, nullptr), nullptr);
  }
}

// A block takes one query of one head, and a warp 32 keys at a time: first a lane has a key, for
// its score, and then a lane has features, for the weighted sum of the values.
template <gk_dtype DTYPE>
__global__ __launch_bounds__(THREADS, 2) void paged_attention_scalar(
    const __grid_constant__ paged_attention_args args) {
  __shared__ float q[LARGEST_HEAD], outputs[WARPS][LARGEST_HEAD];
  __shared__ softmax_row rows[WARPS];
  pdl_wait_and_pass();
  const int head = blockIdx.x % args.heads, token = blockIdx.x / args.heads;
  const int sequence = token / args.queries, query = token % args.queries;
  const int kv_head = head / (args.heads / args.kv_heads), warp = threadIdx.x / WARP;
  const key_list list = list_keys(&args, sequence, head, first_position(&args, sequence), query, 1);
  const int feature = threadIdx.x;
  if (feature < args.size) {
    q[feature] = load_float(row_at(args.q, DTYPE, sequence, head, query), DTYPE, feature);
  }
  __syncthreads();

  softmax_row row = empty_softmax_row();
  float output[LARGEST_HEAD / WARP] = {};
  for (int first = warp * WARP; first < list.count; first += THREADS) {
    const page_place own = place_of_key(&args, sequence, key_in_slot(&args, &list, first + lane()));
    float score = -INFINITY;
    if (own.page >= 0) {
      const void *key = row_at(args.keys, DTYPE, own.page, kv_head, own.position);
      float dot = 0;
#pragma unroll 8
      for (int i = 0; i < args.size; i++) dot += q[i] * load_float(key, DTYPE, i);
      score = score_of(args.scores, dot, false);
    }
    const float largest = warp_reduce(score, [](float a, float b) { return fmaxf(a, b); });
    const float factor = raise_base(&row, largest, false), p = probability(score, {row.base, 0});
    row.sum += warp_reduce(p, sum_op());
    for (float &sum : output) sum *= factor;
    const int64_t own_value =
        own.page < 0 ? -1 : row_offset(&args.values, own.page, kv_head, own.position);
    const unsigned present = __ballot_sync(ALL_LANES, own.page >= 0);
#pragma unroll 4
    for (int key = 0; key < WARP; key++) {
      const int64_t value = __shfl_sync(ALL_LANES, own_value, key);
      const float weight = __shfl_sync(ALL_LANES, p, key);
#pragma unroll
      for (int i = 0; i < LARGEST_HEAD / WARP; i++) {
        const int at = i * WARP + lane();
        const bool is_read = present >> key & 1 && at < args.value_size;
        output[i] += weight * (is_read ? load_float(args.values.data, DTYPE, value + at) : 0);
      }
    }
  }
  for (int i = 0; i < LARGEST_HEAD / WARP; i++) outputs[warp][i * WARP + lane()] = output[i];
  if (lane() == 0) rows[warp] = row;
  __syncthreads();

  if (feature >= args.value_size) return;
  float sum = 0;
  row = empty_softmax_row();
  for (int other = 0; other < WARPS; other++) {
    sum *= raise_base(&row, rows[other].base, false);
    const float weight = base_ratio(rows[other].base - row.base, false);
    row.sum += weight * rows[other].sum;
    sum += weight * outputs[other][feature];
  }
  const softmax_end end = end_of_head(args, row, head, false);
  store_float(row_at(args.y, DTYPE, sequence, head, query), DTYPE, feature,
              end.is_empty ? 0 : sum * end.inverse);
}

// Runs paged_append, and leaves in `args` only the attention.
gk_status append_first(queue *q, paged_attention_args &args) {
  const int64_t tokens = int64_t(args.batch) * args.queries,
                width = int64_t(args.heads) * args.size;
  head_rows prepared = {nullptr, args.queries * width, args.size, width};
  if (has_steps(args.steps, args.steps.q_norm)) {
    prepared.data = queue_scratch(q, tokens * width * dtype_size(args.dtype));
    if (!prepared.data) return GK_ERROR_MEMORY;
  }
  if (prepared.data || args.k.data) {
    TRY(launch(q, paged_append, with_pdl(q, {tokens, THREADS}), args, prepared));
  }
  if (prepared.data) args.q = prepared;
  args.k = args.v = {};
  args.steps = {};
  return GK_OK;
}

}  // namespace

gk_status cuda_paged_attention(queue *q, const paged_attention_args *given) {
  paged_attention_args args = *given;
  if (args.queries > 1 || lists_blocks(&args) || !suits_split_kv(q, args)) {
    TRY(append_first(q, args));
  }
  if (suits_split_kv(q, args)) return launch_split_kv(q, args);
  const launch_shape shape = {int64_t(args.batch) * args.queries * args.heads, THREADS};
  return with_float(args.dtype, [&](auto type) {
    return launch(q, paged_attention_scalar<type.value>, with_pdl(q, shape), args);
  });
}
