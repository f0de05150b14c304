// One-pass GroupNorm, forward and backward. A block copies its tile of x (and of dy) into shared
// memory with cp.async and sweeps it there twice, so each input is read from global memory once.
//
// A slab has whole groups, so a block needs partial sums only from the blocks with the other parts
// of its slab. Those form a thread block cluster, which the hardware schedules together: no block
// with a tile waits for one that may not be running. Only the few of `sum_samples` do. A thread
// reads back only what it copied itself, so the first sweep follows the copies as they arrive,
// without waiting for other threads.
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
    if constexpr (Io::SIZE == 1) {
      copy_elements(args, s);
    } else {
      start_vectors(args, s);
    }
  }

  // Single elements pass through registers, so several are loaded before the first is stored.
  __device__ void copy_elements(const group_norm_args &args, const thread_tile &s) const {
    constexpr int AT_ONCE = 8 / INPUTS;
    const gk_dtype dtype = args.image.dtype;
#pragma unroll 1
    for (int first = 0; first < steps; first += AT_ONCE) {
      pending_float loaded[AT_ONCE * INPUTS];
#pragma unroll
      for (int i = 0; i < AT_ONCE * INPUTS; i++) {
        const int step = min(first + i / INPUTS, steps - 1);
        loaded[i].request(i % INPUTS ? args.dy : args.x, dtype, s.first + step * s.stride);
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE * INPUTS; i++) {
        if (first + i / INPUTS < steps) mine[(first * INPUTS + i) * pitch] = loaded[i].value(dtype);
      }
    }
  }

  __device__ void start_vectors(const group_norm_args &args, const thread_tile &s) const {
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

  // Calls `visit` with the inputs of each step from `step` up to `end`. SiLU is tested for only
  // once.
  template <typename Pass, typename Visit>
  __device__ __forceinline__ void sweep(Pass &pass, int step, int end, Visit visit) const {
    const auto run = [&](bool silu) {
      pass.silu = silu;
      const raw *from = mine + step * INPUTS * pitch;
#pragma unroll(2 / INPUTS)
      for (; step < end; step++, from += INPUTS * pitch) {
        raw in[INPUTS];
        for (int i = 0; i < INPUTS; i++) in[i] = from[i * pitch];
        visit(in);
      }
    };
    pass.silu ? run(true) : run(false);
  }

  // The first sweep, which calls `wait(batch)` before each batch.
  template <typename Pass, typename Wait>
  __device__ __forceinline__ void accumulate(Pass &pass, Wait wait) const {
#pragma unroll 1
    for (int batch = 0; batch < COPY_BATCHES; batch++) {
      wait(batch);
      if (batch == 0 && steps > 0) pass.set_pivot(mine[0]);
      sweep(pass, batch * batch_steps, end_of(batch), [&](auto &in) { pass.add(in); });
    }
  }

  // The second sweep, from `step` up to `end`. `first` is the index of the thread's step 0.
  template <typename Pass>
  __device__ __forceinline__ void write(Pass &pass, const group_norm_args &args, int64_t first,
                                        int64_t stride, int step, int end) const {
    if (!args.out) return;
    int64_t index = first + step * stride;
    sweep(pass, step, end, [&](auto &in) {
      Io::store(args.out, args.image.dtype, index, pass.result(in));
      index += stride;
    });
  }
};

// Blocks that start together would load together, and then all compute while memory idles. So in
// the first wave each block of an SM lets the one before it load first.
__device__ inline void wait_for_turn(const image_tiling &t) {
  if (blockIdx.x >= t.first_wave) return;
  const uint32_t start = clock(), cycles = quotient(blockIdx.x, t.sms) * t.turn_cycles;
  while (uint32_t(clock()) - start < cycles) __nanosleep(64);
}

// Leaves the pair of the team's channel in shared memory. Backward first calls `keep` with its
// share of dbias and dweight.
template <typename Pass, typename Keep>
__device__ void store_channel_sums(const image_tiling &t, const subwarp_team &team, float2 pair,
                                   Keep keep) {
  if (!team.leads()) return;
  if (Pass::INPUTS == 2) {
    const channel_params mine = shared_at<channel_params>(0)[table_slot(team.item)];
    pair.y *= mine.scale;
    keep(pair);
    pair = {pair.x * mine.weight, pair.y * mine.weight};
  }
  shared_at<float2>(t.channel_sums_at)[team.item] = pair;
}

// Reduces those pairs, each of `pixels` elements, to each group's moments or, in backward, its
// coefficients of dx. `complete(team, pair)` adds what a group's pair lacks of other blocks.
template <typename Pass, typename Complete>
__device__ void reduce_groups(const group_norm_args &args, const image_tiling &t,
                              const thread_tile &s, int64_t first_group, int pixels,
                              Complete complete) {
  if (threadIdx.x / WARP * WARP >= t.groups << t.group_team) return;
  subwarp_team team(t.group_team, t.groups);
  int first = team.item * t.width, count = int(args.image.pixels) * t.width;
  const float2 *sums = shared_at<float2>(t.channel_sums_at) + first;
  float2 total = complete(team, team.reduce<typename Pass::template accumulator<float>>(
                                    t.width, {pixels, 0}, 1, [&](int i) { return sums[i]; }));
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

template <typename Io, typename Pass>
__device__ void load_group_stats(Pass &pass, const image_tiling &t, const thread_tile &s) {
  const float2 *stats = shared_at<float2>(t.groups_at);
  EACH_OF(Io, i) pass.set_group(i, stats[group_in_slab(&t, channel_of(t, s, i))]);
}

// The grid's last few blocks may have no tile. They sum dbias and dweight over the samples, in a
// fixed order, while the others still write dx, and leave the mailbox empty again.
__device__ inline void sum_samples(const group_norm_args &args, const image_tiling &t,
                                   message *mailbox) {
  constexpr int BATCH = 16;
  const int channels = int(args.image.channels), samples = int(args.image.samples);
  const int channel = (blockIdx.x - unsigned(t.blocks)) * blockDim.x + threadIdx.x;
  if (channel >= channels) return;
  float2 total = {};
#pragma unroll 1
  for (int first = 0; first < samples; first += BATCH) {
    message *box = mailbox + first * channels + channel;
    float2 pairs[BATCH];
    receive(pairs, box, channels, samples - first);
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      total = {total.x + pairs[i].x, total.y + pairs[i].y};
      if (first + i < samples) box[i * channels] = 0;
    }
  }
  store_column(&args.dbias, channel, total.x);
  store_column(&args.dweight, channel, total.y);
}

template <typename Io, typename Pass, typename Parts>
__global__ __maxnreg__(ONE_PASS_REGISTERS(Pass::INPUTS, false)) void group_norm_one_pass(
    const __grid_constant__ group_norm_args args, const __grid_constant__ image_tiling t,
    sample_sums sums) {
  constexpr bool BACKWARD = Pass::INPUTS == 2;
  if (BACKWARD && blockIdx.x >= t.blocks) return sum_samples(args, t, sums.mailbox);
  const thread_tile s = thread_tile_of(&t, blockIdx.x, threadIdx.x);
  int64_t first_group = s.sample * args.image.groups + int64_t(s.slab) * t.groups;
  resident_vectors<Io, Pass::INPUTS> tile(t, s);
  channel_params *table = shared_at<channel_params>(0);
  Pass pass(args.silu);
  const auto wait = [](int) {
    cp_async_wait<COPY_BATCHES - 1>();
    cp_async_commit();  // an empty group, so that the same wait covers the next batch
  };
  if (BACKWARD) {  // the first sweep needs the table, whose loads must not queue behind the tile's
    pending_params params(args, s, first_group + group_in_slab(&t, threadIdx.x));
    wait_for_turn(t);
    tile.start_copies(args, s);
    params.store<Io>(args, s, table);
    __syncthreads();
    load_channel_params<Io>(pass, t, s);
    tile.accumulate(pass, wait);
  } else {
    wait_for_turn(t);
    tile.start_copies(args, s);
    pending_params params(args, s, -1);
    tile.accumulate(pass, wait);
    params.store<Io>(args, s, table);
  }

  pdl_launch_dependents();
  subwarp_team team(t.channel_team, s.channels);
  float2 pair = Parts::template reduce<Io, Pass>(t, team, reduce_channels<Io>(t, s, pass, team));
  store_channel_sums<Pass>(t, team, pair, [&](float2 share) {
    const int64_t at = s.sample * args.image.channels + s.first_channel + team.item;
    if (s.part == 0 && sums.mailbox) post(sums.mailbox + at, share);
    if (s.part == 0 && sums.pairs) sums.pairs[at] = share;
  });
  __syncthreads();
  if (!BACKWARD) load_channel_params<Io>(pass, t, s);
  reduce_groups<Pass>(args, t, s, first_group, int(args.image.pixels),
                      [](const subwarp_team &, float2 whole) { return whole; });
  __syncthreads();
  load_group_stats<Io>(pass, t, s);
  tile.write(pass, args, s.first, s.stride, 0, s.steps);
  Parts::finish();
}

static inline launch_shape one_pass_shape(queue *q, const image_tiling &t, sample_sums sums) {
  launch_shape shape = {t.blocks + sums.summing_blocks, t.threads, size_t(t.shared_bytes)};
  shape.most_shared_bytes = q->shared_bytes;
  return shape;
}
