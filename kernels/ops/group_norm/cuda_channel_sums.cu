// GroupNorm's dbias and dweight: the sums over all rows of [rows, channels] pairs, in a fixed
// order.
#include "ops/group_norm/cuda.cuh"

namespace {

// A block takes ACROSS channels, and a thread every few of their rows.
constexpr int ACROSS = 4, BATCH = 8, MAX_THREADS = 1024;

struct channel_sums_args {
  const float2 *pairs;
  int64_t rows, channels;
  column_vector dweight, dbias;
};

__global__ __launch_bounds__(MAX_THREADS) void group_norm_sum_channels(
    const __grid_constant__ channel_sums_args args) {
  __shared__ double2 of_warps[MAX_THREADS / WARP][ACROSS];
  const int64_t channel = int64_t(blockIdx.x) * ACROSS + threadIdx.x % ACROSS;
  const int row_threads = blockDim.x / ACROSS;
  const int64_t first = threadIdx.x / ACROSS, rows = channel < args.channels ? args.rows : 0;
  pdl_launch_dependents();
  // The earliest pairs may have left L2.
#pragma unroll 1
  for (int64_t row = first + threadIdx.x % ACROSS * row_threads; row < rows; row += blockDim.x)
    prefetch_l2(args.pairs + row * args.channels + channel);
  pdl_wait();
  double2 sum = {};
#pragma unroll 1
  for (int64_t row = first; row < rows;) {
    float2 pairs[BATCH] = {}, few = {};
#pragma unroll
    for (int i = 0; i < BATCH; i++, row += row_threads) {
      if (row < rows) pairs[i] = args.pairs[row * args.channels + channel];
    }
    for (float2 pair : pairs) few = {few.x + pair.x, few.y + pair.y};
    sum = {sum.x + few.x, sum.y + few.y};
  }
  for (int step = ACROSS; step < WARP; step *= 2) {
    sum.x += __shfl_xor_sync(ALL_LANES, sum.x, step);
    sum.y += __shfl_xor_sync(ALL_LANES, sum.y, step);
  }
  if (lane() < ACROSS) of_warps[threadIdx.x / WARP][lane()] = sum;
  __syncthreads();
  if (threadIdx.x >= ACROSS || channel >= args.channels) return;
#pragma unroll 1
  for (unsigned warp = 1; warp < blockDim.x / WARP; warp++)
    sum = {sum.x + of_warps[warp][lane()].x, sum.y + of_warps[warp][lane()].y};
  store_column(&args.dbias, channel, float(sum.x));
  store_column(&args.dweight, channel, float(sum.y));
}

}  // namespace

gk_status sum_channel_pairs(queue *q, const group_norm_args &args, float2 *pairs, int64_t rows) {
  const int64_t channels = args.image.channels;
  const int threads = int(min64(round_up(ceil_div(rows, BATCH) * ACROSS, WARP), MAX_THREADS));
  return launch(q, group_norm_sum_channels, with_pdl(q, {ceil_div(channels, ACROSS), threads}),
                channel_sums_args{pairs, rows, channels, args.dweight, args.dbias});
}
