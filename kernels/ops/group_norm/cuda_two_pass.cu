// Two-pass GroupNorm, forward and backward, for groups of any size. There are three kernels:
//
//   group_norm_partial_sums  a block for each tile writes a pair of sums for each channel
//   group_norm_finalise      a block for each group reduces those pairs in f64
//   group_norm_apply         a block for each tile reads it again and writes the result
//
// The second pass goes over the image in reverse order, so it starts on what the first left in L2.
// On sm_90 the last two kernels use programmatic dependent launch (PDL).
#include "cuda/pdl.cuh"
#include "ops/group_norm/cuda.cuh"

namespace {

constexpr int FINALISE_THREADS = 1024, FINALISE_ENTRIES = 4;

#define STREAM_KERNEL __global__ __launch_bounds__(STREAM_THREADS, Pass::INPUTS == 1 ? 4 : 2)

// Calls visit(inputs, index, is_first) for `steps` vectors, `stride` apart.
template <typename Io, int INPUTS, typename Visit>
__device__ __forceinline__ void sweep(const group_norm_args &args, int64_t first, int64_t stride,
                                      int steps, Visit visit) {
#pragma unroll 1
  for (int step = 0; step < steps; step += IN_FLIGHT, first += IN_FLIGHT * stride) {
    typename Io::raw in[IN_FLIGHT][INPUTS];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      // Past the end a load is repeated, since a branch would stop the loads being issued together.
      int64_t index = step + i < steps ? first + i * stride : first;
      in[i][0] = Io::load(args.x, args.image.dtype, index);
      if (INPUTS == 2) in[i][INPUTS - 1] = Io::load(args.dy, args.image.dtype, index);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      if (step + i < steps) visit(in[i], first + i * stride, i == 0 && step == 0);
    }
  }
}

// The group of the channel whose parameters this thread loads.
__device__ int64_t group_of_thread(const image_layout &image, const thread_tile &s) {
  return s.sample * image.groups + (s.first_channel + threadIdx.x) / image.width;
}

// `pairs` is [samples, parts, channels].
template <typename Io, typename Pass>
STREAM_KERNEL void group_norm_partial_sums(const __grid_constant__ group_norm_args args,
                                           const __grid_constant__ image_tiling t, float2 *pairs) {
  const thread_tile s = thread_tile_of(&t, blockIdx.x, threadIdx.x);
  channel_params *table = shared_at<channel_params>(0);
  Pass pass(args.silu);
  pdl_launch_dependents();
  if (Pass::INPUTS == 2) {
    pending_params(args, s, group_of_thread(args.image, s)).store<Io>(args, s, table);
    __syncthreads();
    load_channel_params<Io>(pass, t, s);
  }
  sweep<Io, Pass::INPUTS>(args, s.first, s.stride, s.steps, [&](auto &in, int64_t, bool first) {
    if (first) pass.set_pivot(in[0]);
    pass.add(in);
  });
  subwarp_team team(t.channel_team, s.channels);
  float2 pair = reduce_channels<Io>(t, s, pass, team);
  if (!team.leads()) return;
  if (Pass::INPUTS == 2) pair.y *= table[table_slot(team.item)].scale;
  int64_t row = int64_t(s.sample) * t.parts.value + s.part;
  pairs[row * args.image.channels + s.first_channel + team.item] = pair;
}

// `stats` has each group's moments or, in backward, its coefficients of dx.
template <typename Io, typename Pass>
STREAM_KERNEL void group_norm_apply(const __grid_constant__ group_norm_args args,
                                    const __grid_constant__ image_tiling t, const float2 *stats) {
  const thread_tile s = thread_tile_of(&t, gridDim.x - 1 - blockIdx.x, threadIdx.x);
  channel_params *table = shared_at<channel_params>(0);
  float2 *by_channel = shared_at<float2>(t.groups_at);
  int64_t group = group_of_thread(args.image, s);
  int64_t last = s.first + (s.steps - 1) * s.stride;
  pdl_launch_dependents();
  for (int step = 0; step < min(s.steps, IN_FLIGHT); step++) {  // while the parameters arrive
    const int64_t element = (last - step * s.stride) * Io::SIZE;
    prefetch_l2(element_at(args.x, args.image.dtype, element));
    if (Pass::INPUTS == 2) prefetch_l2(element_at(args.dy, args.image.dtype, element));
  }
  pdl_wait();
  pending_params params(args, s, Pass::INPUTS == 2 ? group : -1);
  if (int(threadIdx.x) < s.channels) by_channel[table_slot(threadIdx.x)] = stats[group];
  params.store<Io>(args, s, table);
  __syncthreads();
  Pass pass(args.silu);
  load_channel_params<Io>(pass, t, s);
  EACH_OF(Io, i) pass.set_group(i, by_channel[table_slot(channel_of(t, s, i))]);
  sweep<Io, Pass::INPUTS>(args, last, -s.stride, s.steps, [&](auto &in, int64_t index, bool) {
    Io::store(args.out, args.image.dtype, index, pass.result(in));
  });
}

// In group_norm_finalise, the first `groups` blocks reduce a group each. Any further blocks reduce
// a channel each, to its dweight and dbias.
struct finalise_plan {
  const float2 *pairs;
  float2 *stats;
  int64_t groups, rows;  // in all samples
  int parts;
  even_split part_rows;
  int row_elements;
  int across;  // a power of two: the threads that are spread over a group's channels
};

template <typename Accumulator>
__device__ float2 block_reduce_pair(Accumulator sum, double inverse_count) {
  sum.first = block_reduce(sum.first, sum_op());
  sum.second = block_reduce(sum.second, sum_op());
  return sum.result(inverse_count);
}

template <typename Accumulator>
__device__ float2 reduce_group(const group_norm_args &args, const finalise_plan &plan,
                               double inverse) {
  const image_layout &image = args.image;
  int64_t sample = blockIdx.x / image.groups, first = blockIdx.x % image.groups * image.width;
  const float2 *pairs = plan.pairs + sample * plan.parts * image.channels + first;
  Accumulator sum(pairs[0]);
  for (int64_t i = threadIdx.x % plan.across; i < image.width; i += plan.across) {
    float weight = args.dy ? column_or(&args.weight, first + i, 1) : 1;
#pragma unroll FINALISE_ENTRIES
    for (int part = threadIdx.x / plan.across; part < plan.parts;
         part += blockDim.x / plan.across) {
      float2 pair = pairs[part * image.channels + i];
      int count = split_size(plan.part_rows, part) * plan.row_elements;
      sum.add({pair.x * weight, pair.y * weight}, double(count));
    }
  }
  return block_reduce_pair(sum, inverse);
}

__device__ void reduce_channel(const group_norm_args &args, const finalise_plan &plan,
                               int64_t channel) {
  sum_accumulator<double> sum({});
#pragma unroll FINALISE_ENTRIES
  for (int64_t row = threadIdx.x; row < plan.rows; row += blockDim.x) {
    sum.add(plan.pairs[row * args.image.channels + channel], 1);
  }
  float2 total = block_reduce_pair(sum, 1);
  if (threadIdx.x > 0) return;
  store_column(&args.dbias, channel, total.x);
  store_column(&args.dweight, channel, total.y);
}

__global__ __launch_bounds__(FINALISE_THREADS, 1) void group_norm_finalise(
    const __grid_constant__ group_norm_args args, const __grid_constant__ finalise_plan plan,
    double inverse_count) {
  pdl_launch_dependents();
  pdl_wait();
  if (blockIdx.x >= plan.groups) return reduce_channel(args, plan, blockIdx.x - plan.groups);
  float inverse = float(inverse_count);
  float2 group_stats;
  if (args.dy) {
    float scale = args.moments[blockIdx.x].scale;
    float2 total = reduce_group<sum_accumulator<double>>(args, plan, inverse_count);
    dx_coefficients coefficients =
        dx_coefficients_from(scale, total.x * inverse, total.y * inverse);
    group_stats = {coefficients.offset, coefficients.slope};
  } else {
    float2 total = reduce_group<moments_accumulator<double>>(args, plan, inverse_count);
    group_moments m = moments_from(total.x, total.y * inverse, args.eps, inverse_count == 1);
    group_stats = {m.mean, m.scale};
  }
  if (threadIdx.x == 0) plan.stats[blockIdx.x] = group_stats;
}

int threads_for(int64_t entries) {
  int threads = WARP;
  while (threads < FINALISE_THREADS && threads * FINALISE_ENTRIES < entries) threads *= 2;
  return threads;
}

gk_status launch_finalise(queue *q, const group_norm_args &args, const image_tiling &t,
                          float2 *pairs, float2 *stats) {
  const image_layout &image = args.image;
  int parts = t.parts.value, threads = threads_for(parts * image.width);
  finalise_plan plan = {pairs, stats,       image.samples * image.groups, image.samples * parts,
                        parts, t.part_rows, t.vector / t.spread,          1};
  while (plan.across < threads && plan.across < image.width) plan.across *= 2;
  bool wanted = wants_channel_gradients(&args), together = threads_for(plan.rows) <= 4 * threads;
  int64_t blocks = plan.groups + (wanted && together ? image.channels : 0);
  TRY(launch(q, group_norm_finalise, with_pdl(q, {blocks, threads}), args, plan,
             1.0 / (image.width * image.pixels)));
  return wanted && !together ? sum_channel_pairs(q, args, pairs, plan.rows) : GK_OK;
}

float2 *scratch_pairs(queue *q, int64_t count) {
  return static_cast<float2 *>(queue_scratch(q, count * sizeof(float2)));
}

}  // namespace

gk_status group_norm_in_two_passes(queue *q, const group_norm_args &args, const image_tiling &t) {
  const image_layout &image = args.image;
  const image_tiling second = plan_second_pass(&image, &t);
  float2 *pairs = scratch_pairs(q, image.samples * t.parts.value * image.channels);
  float2 *stats = args.dy ? scratch_pairs(q, image.samples * image.groups)
                          : reinterpret_cast<float2 *>(args.moments);
  if (!pairs || !stats) return GK_ERROR_MEMORY;
  launch_shape shape = {t.blocks, t.threads, size_t(t.shared_bytes)};
  return with_kind(args, t.vector == 1, [&](auto kind) {
    using Io = typename decltype(kind)::Io;
    using Pass = typename decltype(kind)::Pass;
    TRY(launch(q, group_norm_partial_sums<Io, Pass>, shape, args, t, pairs));
    TRY(launch_finalise(q, args, t, pairs, stats));
    if (!args.out) return GK_OK;
    return launch(q, group_norm_apply<Io, Pass>,
                  with_pdl(q, {second.blocks, second.threads, size_t(second.shared_bytes)}), args,
                  second, stats);
  });
}
