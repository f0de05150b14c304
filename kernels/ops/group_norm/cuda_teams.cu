// GroupNorm for many tiny groups, forward and backward. A team of up to 32 lanes holds one group of
// one sample in registers, so its sums take only shuffles, and there is no barrier.
//
// The grid has as many teams as fill the card, and each keeps its group and strides over the
// samples. A thread thus keeps its channels' parameters and, in backward, their sums for dweight
// and dbias.
#include "ops/group_norm/cuda.cuh"

namespace {

constexpr int THREADS = 128, PREFETCH_STRIDES = 2;

__host__ __device__ constexpr int blocks_per_sm(int inputs, int vector) {
  return (vector == 1 ? 16 : vector == 4 ? 8 : 6) / inputs;
}

struct team_plan {
  group_tiling tiling;
  uint32_t lanes;  // the samples that are taken at one time
  float inverse_count;
  float2 *pairs;  // [lanes, row_threads, channels]; NULL if neither gradient is wanted
};

template <typename Io, typename Pass>
struct team_member {
  static constexpr int INPUTS = Pass::INPUTS;
  const group_norm_args &args;
  const team_plan &plan;
  float8 weight, bias;
  float2 channel_sums[Io::SIZE] = {};
  typename Io::raw in[SMALL_STEPS][INPUTS];
  int steps;  // of this sample

  template <typename Visit>
  __device__ __forceinline__ void each_step(Visit visit) const {
#pragma unroll
    for (int step = 0; step < SMALL_STEPS; step++) {
      if (step >= steps) break;
      visit(step);
    }
  }

  __device__ float team_sum(float own) const {
    return warp_reduce(own, sum_op(), plan.tiling.threads);
  }

  __device__ void load_params(const thread_tile &s) {
    EACH_OF(Io, i) {
      const int64_t channel = s.first_channel + channel_of(plan.tiling, s, i);
      weight.at[i] = column_or(&args.weight, channel, 1);
      bias.at[i] = finite_bias<Io>(column_or(&args.bias, channel, 0));
    }
  }

  // The deviations from the first element, and then from the mean.
  __device__ group_moments moments() const {
    const float own = steps > 0 ? Io::unpack(in[0][0]).at[0] : 0;
    const float pivot = __shfl_sync(ALL_LANES, own, 0, plan.tiling.threads);
    float sum = 0, squares = 0;
    each_step([&](int step) {
      const float8 x = Io::unpack(in[step][0]);
      EACH_OF(Io, i) sum += x.at[i] - pivot;
    });
    const float shift = team_sum(sum) * plan.inverse_count;
    each_step([&](int step) {
      const float8 x = Io::unpack(in[step][0]);
      EACH_OF(Io, i) squares = fmaf(x.at[i] - pivot - shift, x.at[i] - pivot - shift, squares);
    });
    return moments_from(pivot + shift, team_sum(squares) * plan.inverse_count, args.eps,
                        plan.inverse_count == 1);
  }

  __device__ float2 coefficients(Pass &pass, float scale) {
    each_step([&](int step) { pass.add(in[step]); });
    float2 sums = {};
    EACH_OF(Io, i) {
      const float2 pair = {pass.pair(i, 0).x, pass.pair(i, 0).y * scale};
      channel_sums[i] = {channel_sums[i].x + pair.x, channel_sums[i].y + pair.y};
      sums = {fmaf(pair.x, weight.at[i], sums.x), fmaf(pair.y, weight.at[i], sums.y)};
    }
    const dx_coefficients found = dx_coefficients_from(scale, team_sum(sums.x) * plan.inverse_count,
                                                       team_sum(sums.y) * plan.inverse_count);
    return {found.offset, found.slope};
  }

  // The whole warp calls it. `group` indexes [samples, groups].
  __device__ __forceinline__ void run(int64_t first, int64_t stride, int64_t group, bool leads) {
    group_moments m = {0, 1};
    if (INPUTS == 2 && steps > 0) m = args.moments[group];
    each_step([&](int step) {
      in[step][0] = Io::load(args.x, args.image.dtype, first + step * stride);
      if (INPUTS == 2)
        in[step][INPUTS - 1] = Io::load(args.dy, args.image.dtype, first + step * stride);
    });
    Pass pass(args.silu);
    EACH_OF(Io, i) pass.set_params(i, {m.mean, m.scale, weight.at[i], bias.at[i]});
    float2 stats;
    if constexpr (INPUTS == 1) {
      m = moments();
      if (leads && steps > 0) args.moments[group] = m;
      stats = {m.mean, m.scale};
    } else {
      stats = coefficients(pass, m.scale);
    }
    if (!args.out) return;
    EACH_OF(Io, i) pass.set_group(i, stats);
    each_step([&](int step) {
      Io::store(args.out, args.image.dtype, first + step * stride, pass.result(in[step]));
    });
  }

  __device__ void prefetch(int64_t first, int64_t stride, int64_t group) const {
    if (INPUTS == 2) prefetch_l2(args.moments + group);
    each_step([&](int step) {
      const int64_t element = (first + step * stride) * Io::SIZE;
      prefetch_l2(element_at(args.x, args.image.dtype, element));
      if (INPUTS == 2) prefetch_l2(element_at(args.dy, args.image.dtype, element));
    });
  }

  __device__ void store_channel_sums(const thread_tile &s, int member) {
    const group_tiling &t = plan.tiling;
    const int row_thread = t.planar ? member % t.row_threads : member / t.columns;
    float2 *to = plan.pairs +
                 (int64_t(s.sample) * t.row_threads + row_thread) * args.image.channels +
                 s.first_channel + channel_of(t, s, 0);
    float2 all = {};
    EACH_OF(Io, i) {
      all = {all.x + channel_sums[i].x, all.y + channel_sums[i].y};
      if (!t.planar) to[i] = channel_sums[i];
    }
    if (t.planar) *to = all;
  }
};

template <typename Io, typename Pass>
__global__ __launch_bounds__(THREADS, blocks_per_sm(Pass::INPUTS, Io::SIZE)) void group_norm_teams(
    const __grid_constant__ group_norm_args args, const __grid_constant__ team_plan plan) {
  pdl_launch_dependents();
  const group_tiling &t = plan.tiling;
  const uint32_t team = blockIdx.x * (THREADS / t.threads) + threadIdx.x / t.threads;
  const int member = threadIdx.x % t.threads;
  thread_tile s = thread_tile_of_group(&t, team, member);
  if (s.sample >= plan.lanes) s.steps = 0;
  team_member<Io, Pass> self{args, plan};
  self.load_params(s);
  const int64_t vectors = int64_t(plan.lanes) * t.sample_stride;
  const int64_t groups = int64_t(plan.lanes) * t.groups.value;
  int64_t first = s.first, group = team;
#pragma unroll 1
  for (int64_t left = args.image.samples; left > 0; left -= plan.lanes) {
    self.steps = s.sample < left ? s.steps : 0;
    // A thread with a single step has too few loads in flight.
    if (t.rows <= t.row_threads && s.sample + PREFETCH_STRIDES * int64_t(plan.lanes) < left)
      self.prefetch(first + PREFETCH_STRIDES * vectors, s.stride,
                    group + PREFETCH_STRIDES * groups);
    self.run(first, s.stride, group, member == 0);
    first += vectors, group += groups;
  }
  if (Pass::INPUTS == 2 && plan.pairs && s.steps > 0) self.store_channel_sums(s, member);
}

}  // namespace

gk_status group_norm_in_teams(queue *q, const group_norm_args &args, const group_tiling &t) {
  const image_layout &image = args.image;
  const int vector = t.is_scalar ? 1 : 16 / dtype_size(image.dtype);
  const int64_t room = int64_t(q->sm_count) * blocks_per_sm(args.dy ? 2 : 1, vector) * THREADS;
  const int64_t of_sample = image.groups * t.threads;
  const int64_t lanes =
      ceil_div(image.samples, ceil_div(image.samples, max64(room / of_sample, 1)));
  team_plan plan = {t, uint32_t(lanes), 1.0F / float(image.width * image.pixels)};
  const int64_t rows = lanes * t.row_threads;
  if (wants_channel_gradients(&args)) {
    plan.pairs = static_cast<float2 *>(queue_scratch(q, rows * image.channels * sizeof(float2)));
    if (!plan.pairs) return GK_ERROR_MEMORY;
  }
  TRY(with_kind(args, t.is_scalar, [&](auto kind) {
    using Kind = decltype(kind);
    return launch(q, group_norm_teams<typename Kind::Io, typename Kind::Pass>,
                  {ceil_div(lanes * of_sample, THREADS), THREADS}, args, plan);
  }));
  return plan.pairs ? sum_channel_pairs(q, args, plan.pairs, rows) : GK_OK;
}
