// GroupNorm on a GPU: chooses one of three methods, from the fastest to the most general.
//
//   cuda_registers.cu  forward only, for a group that fits into one block's registers
//   cuda_one_pass.cuh  a slab stays in the shared memory of a block or, on sm_90, of a cluster
//   cuda_two_pass.cu   any shape, by reading the inputs twice
//
// This file also launches the one-pass kernel where it needs no cluster.
#include "ops/group_norm/cuda_one_pass.cuh"

namespace {

constexpr int64_t MAX_SAMPLES_PER_THREAD = 16;

// Whether the last block of each slab should sum dweight and dbias over the samples. That saves a
// launch, but the blocks must wait for a fence and an atomic, so it pays only on a small grid.
bool last_block_sums_samples(const queue *q, const image_layout &image, const image_tiling &t) {
  return t.blocks <= min64(2 * q->sm_count, ARRIVAL_COUNTERS) &&
         image.samples <= MAX_SAMPLES_PER_THREAD << t.channel_team;
}

gk_status in_one_pass(queue *q, const group_norm_args &args, const image_tiling &t) {
  const image_layout &image = args.image;
  sample_sums sums = {};
  if (wants_channel_gradients(&args)) {
    size_t bytes = image.samples * image.channels * sizeof(float2);
    sums.pairs = static_cast<float2 *>(queue_scratch(q, bytes));
    if (!sums.pairs) return GK_ERROR_MEMORY;
    if (last_block_sums_samples(q, image, t)) sums.arrivals = cuda_of(q)->arrivals;
  }
  if (t.parts.value > 1) {
    TRY(group_norm_in_clusters(q, args, t, sums));
  } else {
    TRY(with_kind(args, t, [&](auto kind) {
      using Kind = decltype(kind);
      return launch(q, group_norm_one_pass<typename Kind::Io, typename Kind::Pass, single_part>,
                    one_pass_shape(q, t), args, t, sums);
    }));
  }
  if (!sums.pairs || sums.arrivals) return GK_OK;
  return sum_channel_pairs(q, args, sums.pairs, image.samples);
}

}  // namespace

gk_status cuda_group_norm(queue *q, const group_norm_args *args) {
  cuda_queue *cuda = cuda_of(q);
  tiling_limits limits = {
      .inputs = args->dy ? 2 : 1,
      .aligned = is_aligned(args->x, 16) && is_aligned(args->dy, 16) && is_aligned(args->out, 16),
      .sm_count = q->sm_count,
      .shared_bytes = int(cuda->base.shared_bytes),
      .largest_cluster = cuda->hopper ? largest_group_norm_cluster(q) : 1};
  group_tiling small;
  if (args->algo != GK_NORM_TWO_PASS && plan_small_groups(&args->image, &limits, &small)) {
    q->path = "one_pass";
    return group_norm_in_registers(q, *args, small);
  }
  image_tiling t;
  if (args->algo != GK_NORM_TWO_PASS &&
      plan_one_pass(&args->image, &limits, args->algo == GK_NORM_ONE_PASS, &t)) {
    q->path = "one_pass";
    return in_one_pass(q, *args, t);
  }
  q->path = "two_pass";
  return group_norm_in_two_passes(q, *args, plan_two_passes(&args->image, &limits));
}

gk_status cuda_group_norm_backward(queue *q, const group_norm_backward_args *args) {
  return cuda_group_norm(q, args);
}
