// What GroupNorm's GPU kernels share: loads and stores, a thread's arithmetic for the forward and
// the backward pass, and the reductions within a block. tiling.h describes the tiles.
//
// Both passes go over a tile twice. The first sweep gives a pair of sums for each channel, and
// these are reduced to a pair for each group. The second sweep writes the result. Because a thread
// sums by channel, neither sweep depends on the width of a group, which need not be a multiple of a
// vector.
#pragma once

#include "cuda/pdl.cuh"
#include "cuda/ptx.cuh"
#include "cuda/vector.cuh"
#include "cuda/warp_reduce.cuh"
#include "ops/group_norm/common.h"
#include "ops/group_norm/cuda_mailbox.cuh"
#include "ops/group_norm/tiling.h"

#define EACH_OF(Io, i) _Pragma("unroll") for (int i = 0; i < Io::SIZE; i++)

// ---- Loads and stores ----

// A kernel is instantiated for an Io, which moves SIZE elements at a time. `index` counts such
// vectors. This one moves 16 aligned bytes.
template <gk_dtype DTYPE>
struct vectorised_io {
  static constexpr int SIZE = DTYPE == GK_F32 ? 4 : 8;
  static constexpr bool APPROX_TANH = DTYPE == GK_BF16;
  using raw = uint4;

  __device__ static raw load(const void *data, gk_dtype, int64_t index) {
    return static_cast<const uint4 *>(data)[index];
  }
  __device__ static void copy_async(raw *to, const void *data, gk_dtype, int64_t index) {
    cp_async(shared_address(to), static_cast<const uint4 *>(data) + index);
  }
  __device__ static float8 unpack(raw r) {
    if (dtype_is_half(DTYPE)) return unpack_vector(DTYPE, r);
    return {{bits_float(r.x), bits_float(r.y), bits_float(r.z), bits_float(r.w)}};
  }
  __device__ static void store(void *data, gk_dtype, int64_t index, const float8 &v) {
    const float *f = v.at;
    static_cast<uint4 *>(data)[index] = DTYPE == GK_F32 ? uint4{float_bits(f[0]), float_bits(f[1]),
                                                                float_bits(f[2]), float_bits(f[3])}
                                                        : pack_vector(DTYPE, v);
  }
};

// One element of any dtype, at any address.
struct scalar_io {
  static constexpr int SIZE = 1;
  static constexpr bool APPROX_TANH = false;
  using raw = float;

  __device__ static raw load(const void *data, gk_dtype dtype, int64_t index) {
    return load_float(data, dtype, index);
  }
  __device__ static float8 unpack(raw r) { return {{r}}; }
  __device__ static void store(void *data, gk_dtype dtype, int64_t index, const float8 &v) {
    store_float(data, dtype, index, v.at[0]);
  }
};

// ---- The table of a slab's channel parameters, in shared memory ----

struct alignas(16) channel_params {
  float mean, scale, weight, bias;
};

// SiLU by tanh has no value at an infinity. The largest f32 still rounds to an infinite bf16.
template <typename Io>
__device__ float finite_bias(float bias) {
  return Io::APPROX_TANH ? nearest_finite(bias) : bias;
}

// Thread c loads the parameters of the slab's channel c. The constructor issues the loads, and
// `store` waits for them, so that other work can hide their latency.
struct pending_params {
  pending_float weight, bias;
  float2 moments = {};

  // `group` indexes [samples, groups], and is negative if the moments are not known yet.
  template <typename Args>
  __device__ pending_params(const Args &args, const thread_tile &s, int64_t group) {
    if (int(threadIdx.x) >= s.channels) return;
    const int64_t channel = s.first_channel + threadIdx.x;
    if (args.weight.data) weight.request(args.weight.data, args.weight.dtype, channel);
    if (args.bias.data) bias.request(args.bias.data, args.bias.dtype, channel);
    if (group >= 0) moments = reinterpret_cast<const float2 *>(args.moments)[group];
  }
  template <typename Io, typename Args>
  __device__ void store(const Args &args, const thread_tile &s, channel_params *table) const {
    if (int(threadIdx.x) >= s.channels) return;
    float shift = bias.value(args.bias.dtype);
    table[table_slot(threadIdx.x)] = {moments.x, moments.y,
                                      args.weight.data ? weight.value(args.weight.dtype) : 1,
                                      finite_bias<Io>(shift)};
  }
};

template <typename T>
__device__ T *shared_at(int offset) {
  extern __shared__ __align__(128) char tile_memory[];
  return reinterpret_cast<T *>(tile_memory + offset);
}

// The slab's channel for element i of a thread's vectors.
template <typename Tiling>
__device__ int channel_of(const Tiling &t, const thread_tile &s, int i) {
  return s.column * t.spread + (t.planar ? 0 : i);
}

// ---- Reducing pairs of sums ----

// Merges partial moments (mean, M2), each of `count` elements, where M2 is the sum of squared
// deviations from that mean. This is the parallel variance formula. It is computed relative to one
// of the means, so that a large mean causes no cancellation.
template <typename Real>
struct moments_accumulator {
  Real origin, first = 0, second = 0;

  __device__ explicit moments_accumulator(float2 any) : origin(any.x) {}
  __device__ void add(float2 pair, Real count) {
    Real distance = pair.x - origin, weighted = count * distance;
    first += weighted;
    second += weighted * distance + pair.y;
  }
  __device__ float2 result(Real inverse_count) const {
    Real shift = first * inverse_count;
    return {float(origin + shift), float(second - first * shift)};
  }
};

template <typename Real>
struct sum_accumulator {
  Real first = 0, second = 0;

  __device__ explicit sum_accumulator(float2) {}
  __device__ void add(float2 pair, Real) { first += pair.x, second += pair.y; }
  __device__ float2 result(Real) const { return {float(first), float(second)}; }
};

__device__ inline float inverse_or_one(int count) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(float(max(count, 1))));
  return inverse;
}

// A sub-warp of 2^log_size consecutive lanes, which reduces one of `items`: a channel or a group.
struct subwarp_team {
  int size, item, member;
  bool has_item;

  __device__ subwarp_team(int log_size, int items)
      : size(1 << log_size),
        item(threadIdx.x >> log_size),
        member(threadIdx.x & (size - 1)),
        has_item(item < items) {}
  __device__ bool leads() const { return has_item && member == 0; }

  // Reduces pair(e) over the entries, with shuffles at the end. Entry e stands for
  // split_size(counts, e) * unit elements. The whole warp must call it.
  template <typename Accumulator, typename Pair>
  __device__ float2 reduce(int entries, even_split counts, int unit, Pair pair) const {
    float fewer = float(counts.each * unit), more = fewer + float(unit);
    float inverse = inverse_or_one((counts.each * entries + counts.longer) * unit);
    Accumulator sum(has_item ? pair(0) : float2{});
    int e = has_item ? member : entries;
    constexpr int BATCH = 4;
#pragma unroll 1
    for (; e + (BATCH - 1) * size < entries; e += BATCH * size) {
      float2 pairs[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) pairs[i] = pair(e + i * size);
#pragma unroll
      for (int i = 0; i < BATCH; i++)
        sum.add(pairs[i], e + i * size < counts.longer ? more : fewer);
    }
#pragma unroll 1
    for (; e < entries; e += size) sum.add(pair(e), e < counts.longer ? more : fewer);
    return total(sum, inverse);
  }

  // The result of all members' accumulators.
  template <typename Accumulator>
  __device__ float2 total(Accumulator sum, float inverse) const {
#pragma unroll 1
    for (int step = size / 2; step > 0; step /= 2) {
      sum.first += __shfl_xor_sync(ALL_LANES, sum.first, step);
      sum.second += __shfl_xor_sync(ALL_LANES, sum.second, step);
    }
    return sum.result(inverse);
  }
};

// The elements that one channel has in a row.
template <typename Io>
__device__ int row_elements(const image_tiling &t) {
  return t.planar ? Io::SIZE : 1;
}

// Block reduction, through shared memory, of the threads' sums to the pair of the team's channel.
// The whole block must call it.
template <typename Io, typename Pass>
__device__ float2 reduce_channels(const image_tiling &t, const thread_tile &s, const Pass &pass,
                                  const subwarp_team &team) {
  using Accumulator = typename Pass::template accumulator<float>;
  float2 *sums = shared_at<float2>(t.thread_sums_at), pairs[Io::SIZE];
  int pitch = t.threads + 1;
  float inverse = inverse_or_one(s.steps);
  EACH_OF(Io, i) pairs[i] = pass.pair(i, inverse);
  if (t.planar) {
    Accumulator sum(pairs[0]);
    EACH_OF(Io, i) sum.add(pairs[i], float(s.steps));
    sums[threadIdx.x] = sum.result(inverse / Io::SIZE);
  } else {
    EACH_OF(Io, i) sums[i * pitch + threadIdx.x] = pairs[i];
  }
  __syncthreads();
  unsigned channel = team.item;
  sums += t.planar ? channel * t.row_threads : channel % Io::SIZE * pitch + channel / Io::SIZE;
  int stride = t.planar ? 1 : t.columns;
  return team.reduce<Accumulator>(t.row_threads, rows_per_thread(&t, s.rows), row_elements<Io>(t),
                                  [&](int thread) { return sums[thread * stride]; });
}

// ---- A thread's arithmetic ----

// SiLU as a function of h = GAIN * u. For bf16 it is h + h tanh(h), which takes one instruction of
// the special function unit instead of two. That tanh is accurate to 11 bits.
template <bool APPROX_TANH>
struct silu_of {
  static constexpr float GAIN = APPROX_TANH ? 0.5F : 1;

  __device__ static float approx_tanh(float h) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(h));
    return h;
  }
  __device__ static float value(float h) {
    return APPROX_TANH ? fmaf(h, approx_tanh(h), h) : activate(GK_ACT_SILU, h);
  }
  __device__ static float backprop(float h, float dy) {
    if (!APPROX_TANH) return dy * activation_slope(GK_ACT_SILU, h);
    float t = approx_tanh(h);
    return fmaf(dy, fmaf(h, fmaf(-t, t, 1), t), dy);
  }
};

// h = (x - centre) * factor + bias, for each element of a thread's vectors.
template <typename Io>
struct affine_map {
  using Silu = silu_of<Io::APPROX_TANH>;
  bool silu;
  float centre[Io::SIZE], factor[Io::SIZE], bias[Io::SIZE];

  __device__ float gain() const { return silu ? Silu::GAIN : 1; }
  __device__ void set(int i, channel_params params) {
    centre[i] = params.mean;
    factor[i] = params.scale * params.weight * gain();
    bias[i] = params.bias * gain();
  }
};

// The kernels drive a Pass through these methods:
//   set_params  takes a channel's parameters: before set_group, and in backward before add
//   set_pivot   takes the thread's first vector, by which the forward pass shifts its sums
//   add         accumulates one vector of each input, in the first sweep
//   pair        returns the two sums of one element of the vectors
//   set_group   takes the group's moments or, in backward, its coefficients of dx
//   result      computes one vector of the output, in the second sweep
template <typename Io>
struct forward_pass : affine_map<Io> {
  static constexpr int INPUTS = 1;
  template <typename Real>
  using accumulator = moments_accumulator<Real>;
  using raw = typename Io::raw;
  float8 pivot = {}, sum = {}, squares = {};

  __device__ explicit forward_pass(bool silu) { this->silu = silu; }
  __device__ void set_params(int i, channel_params params) {
    this->set(i, {0, 1, params.weight, params.bias});
  }
  __device__ void set_pivot(raw x) { pivot = Io::unpack(x); }
  __device__ void add(const raw (&in)[INPUTS]) {
    float8 x = Io::unpack(in[0]);
    EACH_OF(Io, i) {
      float d = x.at[i] - pivot.at[i];
      sum.at[i] += d;
      squares.at[i] = fmaf(d, d, squares.at[i]);
    }
  }
  __device__ float2 pair(int i, float inverse_count) const {
    float shift = sum.at[i] * inverse_count;
    return {pivot.at[i] + shift, fmaf(-sum.at[i], shift, squares.at[i])};
  }
  __device__ void set_group(int i, float2 moments) {
    this->centre[i] = moments.x;
    this->factor[i] *= moments.y;
  }
  __device__ float8 result(const raw (&in)[INPUTS]) const {
    float8 v = Io::unpack(in[0]);
    EACH_OF(Io, i) v.at[i] = fmaf(v.at[i] - this->centre[i], this->factor[i], this->bias[i]);
    if (this->silu) {
      EACH_OF(Io, i) v.at[i] = affine_map<Io>::Silu::value(v.at[i]);
    }
    return v;
  }
};

// Its pairs are the sums of du and of du * d. The kernel multiplies the second by `scale`.
template <typename Io>
struct backward_pass : affine_map<Io> {
  static constexpr int INPUTS = 2;
  template <typename Real>
  using accumulator = sum_accumulator<Real>;
  using raw = typename Io::raw;
  float8 sum = {}, products = {}, offset, slope;

  __device__ explicit backward_pass(bool silu) { this->silu = silu; }
  __device__ void set_params(int i, channel_params params) { this->set(i, params); }
  __device__ void set_pivot(raw) {}
  __device__ void add(const raw (&in)[INPUTS]) {
    float8 d, dh;
    backprop_activation(in, d, dh);
    EACH_OF(Io, i) {
      sum.at[i] += dh.at[i];
      products.at[i] = fmaf(dh.at[i], d.at[i], products.at[i]);
    }
  }
  __device__ float2 pair(int i, float) const {
    return {sum.at[i] * this->gain(), products.at[i] * this->gain()};
  }
  __device__ void set_group(int i, float2 coefficients) {
    offset.at[i] = coefficients.x;
    slope.at[i] = coefficients.y;
  }
  __device__ float8 result(const raw (&in)[INPUTS]) const {
    float8 d, dh;
    backprop_activation(in, d, dh);
    EACH_OF(Io, i) {
      d.at[i] = fmaf(dh.at[i], this->factor[i], fmaf(d.at[i], slope.at[i], offset.at[i]));
    }
    return d;
  }

 private:
  __device__ void backprop_activation(const raw (&in)[INPUTS], float8 &d, float8 &dh) const {
    d = Io::unpack(in[0]);
    dh = Io::unpack(in[1]);
    EACH_OF(Io, i) d.at[i] -= this->centre[i];
    if (!this->silu) return;
    EACH_OF(Io, i) {
      const float h = fmaf(d.at[i], this->factor[i], this->bias[i]);
      dh.at[i] = affine_map<Io>::Silu::backprop(h, dh.at[i]);
    }
  }
};

template <typename Io, typename Pass, typename Tiling>
__device__ void load_channel_params(Pass &pass, const Tiling &t, const thread_tile &s) {
  // The table has no padding inside a column.
  const channel_params *params = shared_at<channel_params>(0) + table_slot(channel_of(t, s, 0));
  EACH_OF(Io, i) pass.set_params(i, params[t.planar ? 0 : i]);
}

// ---- Launching ----

template <typename I, typename P>
struct kernel_kind {
  using Io = I;
  using Pass = P;
};

template <typename Run>
gk_status with_vectorised_io(gk_dtype dtype, Run run) {
  return with_float(dtype, [&](auto type) { return run(vectorised_io<type.value>()); });
}

// Calls `run` with the kernel_kind of these arguments.
template <typename Run>
gk_status with_kind(const group_norm_args &args, bool is_scalar, Run run) {
  auto with_io = [&](auto io) {
    using Io = decltype(io);
    return args.dy ? run(kernel_kind<Io, backward_pass<Io>>())
                   : run(kernel_kind<Io, forward_pass<Io>>());
  };
  return is_scalar ? with_io(scalar_io()) : with_vectorised_io(args.image.dtype, with_io);
}

// Where the one-pass kernel leaves each sample's share of dbias and dweight, as [samples,
// channels]: at most one of the two.
struct sample_sums {
  message *mailbox;  // for its own summing blocks
  float2 *pairs;     // for a later kernel
  int summing_blocks;
};

gk_status group_norm_in_registers(queue *q, const group_norm_args &args, const group_tiling &t);
gk_status group_norm_in_teams(queue *q, const group_norm_args &args, const group_tiling &t);
gk_status group_norm_in_two_passes(queue *q, const group_norm_args &args, const image_tiling &t);

// Adds up [rows, channels] pairs into dbias and dweight.
gk_status sum_channel_pairs(queue *q, const group_norm_args &args, float2 *pairs, int64_t rows);

// In sm90_clusters.cu.
gk_status group_norm_in_clusters(queue *q, const group_norm_args &args, const image_tiling &t,
                                 sample_sums sums);
int largest_group_norm_cluster(queue *q);

// In sm90_grid.cu.
gk_status group_norm_on_grid(queue *q, const group_norm_args &args, const image_tiling &t);
