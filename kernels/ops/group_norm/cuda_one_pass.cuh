// One-pass GroupNorm, forward and backward. A block copies its tile of x (and of dy) into shared
// memory with cp.async and sweeps it there twice, so each input is read from global memory once.
//
// A slab has whole groups, so a block needs partial sums only from the blocks with the other parts
// of its slab. Those form a thread block cluster, which the hardware schedules together: no block
// waits for one that may not be running. A thread reads back only what it copied itself, so the
// first sweep follows the copies as they arrive, without waiting for other threads.
#pragma once

#include "ops/group_norm/cuda.cuh"

// A thread commits its copies as this many cp.async groups, and waits for them one by one.
constexpr int COPY_BATCHES = 4;

// `Parts` reduces over the blocks of a slab. Here a slab is one block, so there is nothing to do.
// sm90_clusters.cu has the version for a cluster.
struct single_part {
  template <typename Io, typename Pass>
  __device__ static float2 reduce(const image_tiling &, const subwarp_team &, float2 pair) {
    return pair;
  }
  __device__ static void finish() {}
};

// A thread's vectors in shared memory.
template <typename Io, int INPUTS>
struct resident_vectors {
  using raw = typename Io::raw;
  raw *mine;
  int pitch, steps, batch_steps;

  __device__ resident_vectors(const image_tiling &t, const thread_tile &s)
      : mine(shared_at<raw>(t.vectors_at) + threadIdx.x),
        pitch(t.threads),
        steps(s.steps),
        batch_steps(unsigned(t.steps + COPY_BATCHES - 1) / COPY_BATCHES) {}

  __device__ int end_of(int batch) const { return min(steps, (batch + 1) * batch_steps); }

  __device__ void start_copies(const group_norm_args &args, const thread_tile &s) const {
    int64_t index = s.first;
    raw *to = mine;
#pragma unroll 1
    for (int batch = 0, step = 0; batch < COPY_BATCHES; batch++) {
#pragma unroll 1
      for (int end = end_of(batch); step < end; step++, index += s.stride, to += INPUTS * pitch) {
        Io::copy_async(to, args.x, args.image.dtype, index);
        if (INPUTS == 2) Io::copy_async(to + pitch, args.dy, args.image.dtype, index);
      }
      cp_async_commit();
    }
  }

  __device__ void read(raw (&in)[INPUTS], int step) const {
#pragma unroll
    for (int i = 0; i < INPUTS; i++) in[i] = mine[(step * INPUTS + i) * pitch];
  }

  template <typename Pass>
  __device__ void accumulate(Pass &pass) const {
    cp_async_wait<COPY_BATCHES - 1>();
    if (steps > 0) pass.set_pivot(mine[0]);
#pragma unroll 1
    for (int batch = 0, step = 0; batch < COPY_BATCHES; batch++) {
#pragma unroll 1
      for (int end = end_of(batch); step < end; step++) {
        raw in[INPUTS];
        read(in, step);
        pass.add(in);
      }
      cp_async_commit();  // an empty group, so that the same wait covers the next batch
      cp_async_wait<COPY_BATCHES - 1>();
    }
  }

  template <typename Pass>
  __device__ void write(const Pass &pass, const group_norm_args &args, const thread_tile &s) const {
    int64_t index = s.first;
#pragma unroll(2 / INPUTS)
    for (int step = 0; step < steps; step++, index += s.stride) {
      raw in[INPUTS];
      read(in, step);
      Io::store(args.out, args.image.dtype, index, pass.result(in));
    }
  }
};

// Reduces the channels' pairs to each group's moments or, in backward, its coefficients of dx.
template <typename Pass>
__device__ void reduce_groups(const group_norm_args &args, const image_tiling &t,
                              const thread_tile &s, int64_t first_group) {
  if (threadIdx.x / WARP * WARP >= t.groups << t.group_team) return;
  subwarp_team team(t.group_team, t.groups);
  int first = team.item * t.width, pixels = int(args.image.pixels), count = pixels * t.width;
  const float2 *sums = shared_at<float2>(t.channel_sums_at) + first;
  float2 total = team.reduce<typename Pass::template accumulator<float>>(
      t.width, {pixels, 0}, 1, [&](int i) { return sums[i]; });
  if (!team.leads()) return;
  float inverse = inverse_or_one(count);
  float2 &stats = shared_at<float2>(t.groups_at)[team.item];
  if (Pass::INPUTS == 1) {
    group_moments m = moments_from(total.x, total.y * inverse, args.eps, count == 1);
    stats = {m.mean, m.scale};
    if (s.part == 0) args.moments[first_group + team.item] = m;
  } else {
    float scale = shared_at<channel_params>(0)[table_slot(first)].scale;
    dx_coefficients coefficients =
        dx_coefficients_from(scale, total.x * inverse, total.y * inverse);
    stats = {coefficients.offset, coefficients.slope};
  }
}

// The last block to have written its pairs for a slab sums them over the samples, in a fixed order.
__device__ inline void sum_samples_if_last(const group_norm_args &args, const thread_tile &s,
                                           const subwarp_team &team, const float2 *pairs,
                                           bool last) {
  if (last) __threadfence();
  if (!__syncthreads_or(last)) return;
  int64_t channel = s.first_channel + team.item;
  float2 total = team.reduce<sum_accumulator<float>>(
      int(args.image.samples), {}, 0,
      [&](int sample) { return __ldcg(pairs + sample * args.image.channels + channel); });
  if (!team.leads()) return;
  store_column(&args.dbias, channel, total.x);
  store_column(&args.dweight, channel, total.y);
}

template <typename Io, typename Pass, typename Parts>
__global__ __maxnreg__(Pass::INPUTS == 1 ? 64 : 96) void group_norm_one_pass(
    const __grid_constant__ group_norm_args args, const __grid_constant__ image_tiling t,
    sample_sums sums) {
  constexpr bool BACKWARD = Pass::INPUTS == 2;
  const thread_tile s = thread_tile_of(&t, blockIdx.x, threadIdx.x);
  int64_t first_group = s.sample * args.image.groups + int64_t(s.slab) * t.groups;
  resident_vectors<Io, Pass::INPUTS> tile(t, s);
  channel_params *table = shared_at<channel_params>(0);
  Pass pass(args.silu);
  if (BACKWARD) {  // the first sweep needs the table, whose loads must not queue behind the tile's
    pending_params params(args, s, first_group + group_in_slab(&t, threadIdx.x));
    tile.start_copies(args, s);
    params.store<Io>(args, s, table);
    __syncthreads();
    load_channel_params<Io>(pass, t, s);
    tile.accumulate(pass);
  } else {
    tile.start_copies(args, s);
    pending_params params(args, s, -1);
    tile.accumulate(pass);
    params.store<Io>(args, s, table);
  }

  subwarp_team team(t.channel_team, s.channels);
  float2 pair = Parts::template reduce<Io, Pass>(t, team, reduce_channels<Io>(t, s, pass, team));
  if (team.leads()) {
    if (BACKWARD) {
      channel_params mine = table[table_slot(team.item)];
      pair.y *= mine.scale;
      if (sums.pairs && s.part == 0) {
        sums.pairs[s.sample * args.image.channels + s.first_channel + team.item] = pair;
      }
      pair = {pair.x * mine.weight, pair.y * mine.weight};
    }
    shared_at<float2>(t.channel_sums_at)[team.item] = pair;
  }
  __syncthreads();
  if (!BACKWARD) load_channel_params<Io>(pass, t, s);
  reduce_groups<Pass>(args, t, s, first_group);
  __syncthreads();

  // The counter wraps round to 0, ready for the next launch. The atomic's result is not needed
  // until dx has been written, which hides its latency.
  bool counts = BACKWARD && sums.arrivals && s.part == 0;
  unsigned last_arrival = unsigned(args.image.samples) - 1, arrival = ~0U;
  if (counts && threadIdx.x == blockDim.x - 1) {
    __threadfence();
    arrival = atomicInc(sums.arrivals + s.slab, last_arrival);
  }
  const float2 *all_stats = shared_at<float2>(t.groups_at);
  EACH_OF(Io, i) pass.set_group(i, all_stats[group_in_slab(&t, channel_of(t, s, i))]);
  if (args.out) tile.write(pass, args, s);
  if (counts) sum_samples_if_last(args, s, team, sums.pairs, arrival == last_arrival);
  Parts::finish();
}

static inline launch_shape one_pass_shape(queue *q, const image_tiling &t) {
  launch_shape shape = {t.blocks, t.threads, size_t(t.shared_bytes)};
  shape.most_shared_bytes = q->shared_bytes;
  return shape;
}
