// The gradients of attention's two biases, after the portable and the sm90 backward pass alike.
//
// A thread block recomputes dS for several tiles of bias_layout, and sums it in registers. For the
// sparse bias, those are one tile of all heads that share it. For the relative bias, they are the
// tiles of one diagonal of one head: see diagonals.h. Where that would give too few blocks, the
// tiles are dealt to several, whose sums a second kernel adds in a fixed order.
#include "cuda/warp_reduce.cuh"
#include "ops/attention/cuda_recompute.cuh"
#include "ops/attention/diagonals.h"

namespace {

struct bias_params {
  attention_args args;
  int32_t splits;
  float *partial;  // the splits' tiles if there are several, or the diagonal_sums
};

// A block takes STEP of a tile's columns.
template <typename F>
struct bias_shape {
  static constexpr int STEP = F::ROW_BYTES == 128 ? 64 : F::TILE / 2, STEPS = F::TILE / STEP;
  static constexpr int BYTES = 2 * (F::TILE + STEP) * F::PITCH;
  static constexpr int BLOCKS = F::ROW_BYTES <= 256 ? 3 : 2;  // on an SM
};

template <typename F, int STEP>
__device__ void add_ds(warp_accumulator<STEP> &sum, char *memory, const attention_args &a,
                       head_place at, int32_t number, int first_col) {
  const layout_view &layout = a.bias_layout;
  const block_place tile = layout_place(&layout, number);
  char *stage = memory + 2 * F::TILE * F::PITCH;
  fetch_side<F, F::TILE>(memory, query_side<F>(a, at), tile.row * F::TILE);
  fetch_side<F, STEP>(stage, key_side<F>(a, at), tile.col * F::TILE + first_col);
  cp_async_commit();
  const step_place where = {number, layout.mask[number], first_col, at.head};
  const own_statistics statistics(a, at, tile.row * F::TILE);
  cp_async_wait<0>();
  __syncthreads();
  const resident_side<F, false> queries(memory);
  auto p = queries.template dots<STEP>(a, stage), ds = queries.template dp<STEP>(a, stage);
  softmax_backward<F, false, true>(p, ds, a, layout, where, statistics);
  EACH_FRAGMENT(j, STEP) EACH_OF(i, 4) sum.at[j][i] += ds.at[j][i];
  __syncthreads();
}

// ---- The sparse bias ----

__host__ __device__ int64_t bias_elements(const attention_args &a) {
  return int64_t(a.bias_layout.count) * a.plan.bias_tile * a.plan.bias_tile;
}

template <typename F>
__global__ void __launch_bounds__(F::THREADS, bias_shape<F>::BLOCKS + (F::ROW_BYTES == 128))
    attention_dbias_kernel(const __grid_constant__ bias_params params) {
  constexpr int STEP = bias_shape<F>::STEP, STEPS = bias_shape<F>::STEPS;
  extern __shared__ __align__(16) char memory[];
  const attention_args &a = params.args;
  const int32_t split = blockIdx.x / STEPS / a.bias_layout.count;
  const int32_t number = blockIdx.x / STEPS % a.bias_layout.count;
  const int first_col = blockIdx.x % STEPS * STEP;
  const int64_t corner = int64_t(number) * F::TILE * F::TILE;

  // The bias is first read after the GEMMs. Two threads fetch a row's share to L2 meanwhile.
  const int ahead = threadIdx.x / 2 * F::TILE + first_col + threadIdx.x % 2 * (STEP / 2);
  prefetch_l2(element_at(a.bias, a.bias_dtype, corner + ahead));

  const int32_t entry = layout_place(&a.bias_layout, number).batch;
  warp_accumulator<STEP> sum = {};
#pragma unroll 1
  for (uint32_t n = split; n < attention_sharers(&a); n += params.splits) {
    add_ds<F>(sum, memory, a, attention_sharer(&a, entry, n), number, first_col);
  }
  if (!F::IS_F32 && params.splits == 1 && a.bias_dtype != GK_F32) {
    char *to = static_cast<char *>(a.dbias) + corner * F::SIZE;
    store_accumulator<F>(memory, sum, {to, F::TILE * F::SIZE, F::TILE, F::TILE}, 0, first_col);
    return;
  }
  float *to =
      params.splits > 1 ? params.partial + split * bias_elements(a) : static_cast<float *>(a.dbias);
  to += corner + first_col + lane() % 4 * 2;
  EACH_FRAGMENT(j, STEP) EACH_OF(h, 2) {
    *reinterpret_cast<float2 *>(to + own_row(h) * F::TILE + 8 * j) = {sum.at[j][2 * h],
                                                                      sum.at[j][2 * h + 1]};
  }
}

__global__ void sum_dbias_splits_kernel(const __grid_constant__ bias_params params) {
  const int64_t count = bias_elements(params.args);
  GRID_LOOP(i, count) {
    float sum = 0;
#pragma unroll 8
    for (int32_t split = 0; split < params.splits; split++)
      sum += params.partial[split * count + i];
    store_float(params.args.dbias, params.args.bias_dtype, i, sum);
  }
}

template <typename F>
gk_status launch_dbias(queue *q, const attention_args &a) {
  const int64_t blocks = int64_t(a.bias_layout.count) * bias_shape<F>::STEPS;
  bias_params params = {a,
                        int32_t(min64(ceil_div(4 * q->sm_count, blocks), attention_sharers(&a)))};
  if (params.splits > 1) {
    const size_t bytes = params.splits * bias_elements(a) * sizeof(float);
    params.partial = static_cast<float *>(queue_scratch(q, bytes));
    if (!params.partial) return GK_ERROR_MEMORY;
  }
  TRY(launch(q, attention_dbias_kernel<F>,
             {blocks * params.splits, F::THREADS, bias_shape<F>::BYTES}, params));
  return params.splits > 1
             ? launch(q, sum_dbias_splits_kernel, grid_for(q, bias_elements(a)), params)
             : GK_OK;
}

// ---- The relative bias ----

// The blocks are in the order of the diagonal_sums, whose parts are the splits' steps.
template <typename F>
__global__ void __launch_bounds__(F::THREADS, bias_shape<F>::BLOCKS)
    attention_diagonals_kernel(const __grid_constant__ bias_params params) {
  constexpr int STEP = bias_shape<F>::STEP, STEPS = bias_shape<F>::STEPS;
  static_assert(F::THREADS == 2 * F::TILE);
  static_assert(F::TILE * (STEP + 1) * sizeof(float) <= bias_shape<F>::BYTES);
  extern __shared__ __align__(16) char memory[];
  const attention_args &a = params.args;
  const int first_col = blockIdx.x % STEPS * STEP;
  const int32_t split = blockIdx.x / STEPS % params.splits,
                nth = blockIdx.x / STEPS / params.splits;
  const int32_t head = nth / a.diagonals.count, diagonal = nth % a.diagonals.count;

  // The splits take the tiles of the whole batch in turn.
  warp_accumulator<STEP> sum = {};
  int32_t skip = split;
#pragma unroll 1
  for (head_place at = {0, head}; at.batch < a.batch; at.batch++) {
    const int32_t *start = diagonal_start(&a, at, diagonal), length = start[1] - start[0];
#pragma unroll 1
    for (; skip < length; skip += params.splits) {
      add_ds<F>(sum, memory, a, at, a.diagonals.tiles[start[0] + skip], first_col);
    }
    skip -= length;
  }

  const auto tile = reinterpret_cast<float(*)[STEP + 1]>(memory);
  EACH_FRAGMENT(j, STEP) EACH_OF(i, 4) {
    tile[own_row(i / 2)][8 * j + lane() % 4 * 2 + i % 2] = sum.at[j][i];
  }
  __syncthreads();
  float total = 0;
#pragma unroll 4
  for (int col = 0; col < STEP; col++) {
    const int row = first_col + col + F::TILE - int(threadIdx.x);
    if (row >= 0 && row < F::TILE) total += tile[row][col];
  }
  params.partial[int64_t(blockIdx.x) * F::THREADS + threadIdx.x] = total;
}

constexpr int TABLE_THREADS = 256;

// The first two blocks of a row of the table take its ends, which many distances may share. In the
// other blocks, each thread takes one column between them.
__global__ void __launch_bounds__(TABLE_THREADS)
    sum_distances_kernel(const __grid_constant__ attention_args a, diagonal_sums sums) {
  const int32_t blocks = gridDim.x / relative_rows(&a), last = a.relative.length - 1;
  const int32_t row = blockIdx.x / blocks, block = blockIdx.x % blocks;
  const bool is_end = block < 2;
  const int32_t column = is_end ? block * last : (block - 2) * TABLE_THREADS + threadIdx.x + 1;
  if (is_end ? block > last : column >= last) return;
  const distance_range range = distances_of(&a, column);
  float sum = 0;
  for (int32_t i = range.first + (is_end ? threadIdx.x : 0); i < range.end; i += TABLE_THREADS) {
    sum += sum_at_distance(&a, sums, row, i);
  }
  if (is_end) sum = block_reduce(sum, sum_op());
  if (!is_end || threadIdx.x == 0) a.relative.gradient[int64_t(row) * (last + 1) + column] = sum;
}

// Enough that the longest diagonal's blocks do not outlast the rest, within a bound on the sums.
int32_t diagonal_splits(const queue *q, const attention_args &a) {
  constexpr int64_t LEAST_TILES = 2, MOST_SPLITS = 64, MOST_SUMS = 1 << 16;
  const layout_view &v = a.bias_layout;
  const int64_t share = int64_t(v.count) * attention_sharers(&a) / (8 * q->sm_count);
  const int64_t longest = a.batch * min64(v.block_rows, v.block_cols);
  const int64_t room = MOST_SUMS / (int64_t(a.heads) * a.diagonals.count);
  return int32_t(max64(min64(longest / max64(share, LEAST_TILES), min64(room, MOST_SPLITS)), 1));
}

template <typename F>
gk_status launch_relative(queue *q, const attention_args &a) {
  bias_params params = {a, diagonal_splits(q, a)};
  const int32_t parts = params.splits * bias_shape<F>::STEPS;
  const int64_t floats = diagonal_sums_offset(&a, parts, a.heads, 0);
  params.partial = static_cast<float *>(queue_scratch(q, floats * sizeof(float)));
  if (!params.partial) return GK_ERROR_MEMORY;
  TRY(launch(q, attention_diagonals_kernel<F>,
             {floats / F::THREADS, F::THREADS, bias_shape<F>::BYTES}, params));
  const int64_t blocks = 2 + ceil_div(max64(a.relative.length - 2, 0), TABLE_THREADS);
  return launch(q, sum_distances_kernel, {blocks * relative_rows(&a), TABLE_THREADS}, a,
                diagonal_sums{params.partial, parts});
}

}  // namespace

gk_status sparse_bias_gradient(queue *q, const attention_args &a) {
  return with_config(a, [&](auto f) { return launch_dbias<decltype(f)>(q, a); });
}

gk_status relative_bias_gradient(queue *q, const attention_args &a) {
  return with_config(a, [&](auto f) { return launch_relative<decltype(f)>(q, a); });
}
