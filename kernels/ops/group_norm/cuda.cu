// GroupNorm on a GPU: chooses one of five methods, from the smallest groups to the largest.
//
//   cuda_teams.cu      for many groups that each fit into the registers of a few lanes
//   cuda_registers.cu  forward only, for a group that fits into one block's registers
//   cuda_one_pass.cuh  a slab stays in the shared memory of a block or, on sm_90, of a cluster
//   sm90_grid.cu       it stays in that of many blocks, all over the card
//   cuda_two_pass.cu   any shape, by reading the inputs twice
//
// This file also launches the one-pass kernel where it needs no cluster.
#include "ops/group_norm/cuda_one_pass.cuh"

namespace {

// A summing thread takes its samples in turn, and must keep up with the last blocks.
constexpr int64_t MAX_SUMMED_SAMPLES = 64;

// How many more blocks should sum dweight and dbias over the samples, which saves a launch; or 0.
// They wait for all others, so they must be too few to keep any of those from running.
int summing_blocks(const queue *q, const image_layout &image, const image_tiling &t) {
  const int64_t blocks = round_up(ceil_div(image.channels, t.threads), t.parts.value);
  const bool fits =
      image.samples <= MAX_SUMMED_SAMPLES && image.samples * image.channels <= MAILBOX_WORDS;
  return fits && blocks <= q->sm_count / 4 ? int(blocks) : 0;
}

gk_status in_one_pass(queue *q, const group_norm_args &args, const image_tiling &t) {
  const image_layout &image = args.image;
  sample_sums sums = {};
  if (wants_channel_gradients(&args)) sums.summing_blocks = summing_blocks(q, image, t);
  if (sums.summing_blocks > 0) {
    sums.mailbox = cuda_of(q)->mailbox;
  } else if (wants_channel_gradients(&args)) {
    size_t bytes = image.samples * image.channels * sizeof(float2);
    sums.pairs = static_cast<float2 *>(queue_scratch(q, bytes));
    if (!sums.pairs) return GK_ERROR_MEMORY;
  }
  if (t.parts.value > 1) {
    TRY(group_norm_in_clusters(q, args, t, sums));
  } else {
    TRY(with_kind(args, t.vector == 1, [&](auto kind) {
      using Kind = decltype(kind);
      return launch(q, group_norm_one_pass<typename Kind::Io, typename Kind::Pass, single_part>,
                    one_pass_shape(q, t, sums), args, t, sums);
    }));
  }
  return sums.pairs ? sum_channel_pairs(q, args, sums.pairs, image.samples) : GK_OK;
}

}  // namespace

gk_status cuda_group_norm(queue *q, const group_norm_args *args) {
  cuda_queue *cuda = cuda_of(q);
  tiling_limits limits = {
      .inputs = args->dy ? 2 : 1,
      .aligned = is_aligned(args->x, 16) && is_aligned(args->dy, 16) && is_aligned(args->out, 16),
      .sm_count = q->sm_count,
      .shared_bytes = int(cuda->base.shared_bytes),
      .largest_cluster = cuda->hopper ? largest_group_norm_cluster(q) : 1,
      .has_grid = cuda->hopper};
  group_tiling small;
  if (args->algo != GK_NORM_TWO_PASS && plan_tiny_groups(&args->image, &limits, &small)) {
    q->path = "one_pass";
    return group_norm_in_teams(q, *args, small);
  }
  if (args->algo != GK_NORM_TWO_PASS && plan_small_groups(&args->image, &limits, &small)) {
    q->path = "one_pass";
    return group_norm_in_registers(q, *args, small);
  }
  image_tiling t;
  if (args->algo != GK_NORM_TWO_PASS &&
      plan_one_pass(&args->image, &limits, args->algo == GK_NORM_ONE_PASS, &t)) {
    q->path = "one_pass";
    return t.on_grid ? group_norm_on_grid(q, *args, t) : in_one_pass(q, *args, t);
  }
  q->path = "two_pass";
  return group_norm_in_two_passes(q, *args, plan_two_passes(&args->image, &limits));
}

gk_status cuda_group_norm_backward(queue *q, const group_norm_backward_args *args) {
  return cuda_group_norm(q, args);
}
