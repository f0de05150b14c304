// Split-KV decoding: the items as the device numbers them, partial results, and their merge.
#pragma once

#include "cuda/ptx.cuh"
#include "cuda/scan.cuh"
#include "cuda/vector.cuh"
#include "ops/paged_attention/cuda.cuh"
#include "ops/paged_attention/schedule.h"

struct split_params {
  paged_attention_args args;
  unit_shape units;
  int rows;              // the most of a unit
  fast_divisor quads;    // fours of features in a row of the result
  fast_divisor sharing;  // the heads of q on one of k
  bool is_early;         // all but q, k and v may be read before the wait

  float wanted_splits;  // of all sequences; 0 if nothing is split, and there is no merge
  int most_slots;
  int round_shift;      // a block's warps take 2^this slots at once
  softmax_row *states;  // [items, rows]
  float4 *outputs;      // [items, rows, quads]
};

// ---- Items, which are numbered by sequence, split and unit ----

struct sequence_items {
  int sequence, first, splits;  // with no splits, there is no such sequence
  int all;                      // the items of all sequences
};

// Finds the first sequence for which is_it(sequence, the end of its items). A whole warp calls it,
// and a lane takes a sequence, so that no block or kernel has to wait for another's plan.
template <typename Test>
__device__ sequence_items find_sequence(const split_params &p, Test is_it) {
  const int batch = p.args.batch, units = int(p.units.per_sequence.value);
  const auto rounds_of = [&](int sequence) {
    const int length = sequence < batch ? p.args.lengths[sequence] : 0;
    const int slots = min(max(length, 0), p.most_slots);
    return min((slots + (1 << p.round_shift) - 1) >> p.round_shift, 1 << 20);
  };
  int rounds = rounds_of(lane()), total = rounds;
#pragma unroll 1
  for (int base = WARP; base < batch; base += WARP) total += rounds_of(base + lane());
  const float rate =
      __fdividef(p.wanted_splits, float(max(__reduce_add_sync(ALL_LANES, total), 1)));
  sequence_items items = {};
#pragma unroll 1
  for (int base = 0; base < batch; base += WARP, rounds = rounds_of(base + lane())) {
    const int sequence = base + lane(), splits = sequence < batch ? count_splits(rounds, rate) : 0;
    const int end = items.all + warp_inclusive_scan(splits, sum_op()) * units;
    const int found = __ffs(__ballot_sync(ALL_LANES, is_it(sequence, end))) - 1;
    items.all = __shfl_sync(ALL_LANES, end, WARP - 1);
    if (found < 0 || items.splits > 0) continue;
    items.sequence = base + found;
    items.splits = __shfl_sync(ALL_LANES, splits, found);
    items.first = __shfl_sync(ALL_LANES, end, found) - items.splits * units;
  }
  return items;
}

// ---- Partial results ----

// Four features of a row's output over some of its keys, not yet divided by the state's sum.
struct partial_result {
  softmax_row state = empty_softmax_row();
  float4 output = {};

  // The base must be at least the other's.
  __device__ void add(const partial_result &other) {
    const float weight = base_ratio(other.state.base - state.base, false);
    state.sum += weight * other.state.sum;
    output.x += weight * other.output.x, output.y += weight * other.output.y;
    output.z += weight * other.output.z, output.w += weight * other.output.w;
  }

  template <int COUNT>
  static __device__ partial_result sum_of(const partial_result (&parts)[COUNT]) {
    partial_result sum;
#pragma unroll
    for (const partial_result &part : parts)
      sum.state.base = fmaxf(sum.state.base, part.state.base);
#pragma unroll
    for (const partial_result &part : parts) sum.add(part);
    return sum;
  }

  // Over aligned runs of lanes.
  __device__ partial_result sum_over(int lanes) const {
    partial_result sum;
    sum.state.base = warp_reduce(
        state.base, [](float a, float b) { return fmaxf(a, b); }, lanes);
    sum.add(*this);
    for (int step = 1; step < lanes; step *= 2) {
      const auto join = [&](float &value) { value += __shfl_xor_sync(ALL_LANES, value, step); };
      join(sum.state.sum), join(sum.output.x), join(sum.output.y), join(sum.output.z);
      join(sum.output.w);
    }
    return sum;
  }

  // Of a head's row, once all its keys are in.
  __device__ uint2 rounded(const paged_attention_args &args, gk_dtype dtype, int head) const {
    const softmax_end end = end_of_head(args, state, head, true);
    const uint2 words = {pack_pair(dtype, output.x * end.inverse, output.y * end.inverse),
                         pack_pair(dtype, output.z * end.inverse, output.w * end.inverse)};
    return end.is_empty ? uint2{} : words;
  }
};

__device__ inline uint2 *result_at(const paged_attention_args &args, int sequence, int head,
                                   int query, int quad) {
  return static_cast<uint2 *>(args.y.data) + (row_offset(&args.y, sequence, head, query) >> 2) +
         quad;
}

// ---- The merge ----

constexpr int MERGE_THREADS = 64, MERGE_LOADS = 9;

// A unit has whole warps. 2^shift neighbouring lanes share four features of one row, and take its
// splits in turn. This kernel starts once attention has waited, so the lengths are settled. The
// next is let in before the wait, so that it can fetch its weights during the attention.
static __global__ __launch_bounds__(MERGE_THREADS) void paged_attention_merge(
    const __grid_constant__ split_params p, int shift, int warps) {
  const int warp = blockIdx.x * (MERGE_THREADS / WARP) + threadIdx.x / WARP, ways = 1 << shift;
  int sequence = warp / warps, row = (warp % warps * WARP + lane()) >> shift, head, query;
  const int number = divide_by(&sequence, p.units.per_sequence), quad = divide_by(&row, p.quads);
  begin_early_reads();
  const sequence_items items = find_sequence(p, [&](int own, int) { return own == sequence; });
  if (items.splits <= 1 && warp > 0) return;  // one must wait, or this could end before attention
  const work_unit unit = unit_at(&p.args, &p.units, sequence, number);
  const bool exists = items.splits > 1 && unit_row(&p.units, &unit, row, &head, &query);
  const int splits = exists ? items.splits : 0, way = lane() & (ways - 1);
  const int first = (items.first + number) * p.rows + row,
            pitch = p.units.per_sequence.value * p.rows;
  pdl_launch_dependents();
  pdl_wait();
  partial_result parts[MERGE_LOADS + 1];
#pragma unroll 1
  for (int split = way; split < splits;) {
#pragma unroll
    for (int i = 1; i <= MERGE_LOADS; i++, split += ways) {
      const unsigned at = first + split * pitch;
      parts[i] = {};
      if (split < splits) parts[i] = {p.states[at], p.outputs[at * p.quads.value + quad]};
    }
    parts[0] = partial_result::sum_of(parts);
  }
  const partial_result result = parts[0].sum_over(ways);
  if (exists && way == 0) {
    *result_at(p.args, sequence, head, query, quad) = result.rounded(p.args, p.args.dtype, head);
  }
}

// As many lanes share a row as need one round of loads each, if a unit has so many splits.
static inline gk_status launch_merge(queue *q, const split_params &p, int64_t splits) {
  int shift = 0;
  while (1 << shift < WARP && MERGE_LOADS << shift < splits) shift++;
  const int warps = int(ceil_div(p.rows * p.quads.value << shift, WARP));
  launch_shape shape = {ceil_div(p.units.count * warps, MERGE_THREADS / WARP), MERGE_THREADS};
  // If attention leaves a few SMs idle, all the blocks would be placed there, and wait for each
  // other's loads. Unused shared memory spreads them, unless a graph's next kernel needs the room.
  constexpr size_t SPREADING_BYTES = 64 << 10;
  if (cuda_of(q)->hopper && !p.is_early && shape.blocks <= q->sm_count)
    shape.shared_bytes = SPREADING_BYTES;
  return launch(q, paged_attention_merge, beside_others(q, shape, SPREADING_BYTES), p, shift,
                warps);
}
