// One-pass GroupNorm for large images, on a persistent grid. As in cuda_one_pass.cuh, a block
// sweeps its tile twice in shared memory. But a slab may be spread over the whole card: its blocks
// exchange their sums by group through global memory, and a cooperative launch makes sure that they
// all run.
//
// TMA loads the tiles, and serves an SM's blocks in turn, so one sums or writes while another
// loads.
#include <cooperative_groups.h>

#include "cuda/sm90/tma.cuh"
#include "ops/group_norm/cuda_one_pass.cuh"

namespace {

// Backward waits longest for its loads. A prefetch pays once the blocks have fallen out of step.
constexpr int PREFETCH_ROUNDS = 5;

struct grid_plan {
  CUtensorMap maps[2];  // of x and dy, in halves of vectors
  message *mailbox;     // [samples, groups, parts]
  float2 *pairs;        // [samples, parts, channels]; NULL if neither gradient is wanted
  bool prefetches;      // the next tile into L2
};

// A step of all threads is one box of each input.
template <int INPUTS>
struct tile_loader {
  const image_tiling &t;
  const grid_plan &plan;
  mbarrier *full;  // for each batch

  __device__ int batch_steps() const { return unsigned(t.steps + COPY_BATCHES - 1) / COPY_BATCHES; }

  __device__ int3 box(const thread_tile &s, int step) const {
    const int row =
        s.part * t.part_rows.each + min(s.part, t.part_rows.longer) + step * t.row_threads;
    const int column = s.slab * t.columns;
    return t.planar ? int3{2 * row, column, int(s.sample)} : int3{2 * column, row, int(s.sample)};
  }

  __device__ void load(const thread_tile &s, int batch) const {
    const int first = min(t.steps, batch * batch_steps()),
              end = min(t.steps, first + batch_steps());
    uint32_t to = shared_address(shared_at<uint4>(t.vectors_at) + first * INPUTS * t.threads);
    full[batch].arrive_expect_tx((end - first) * INPUTS * t.columns * t.row_threads *
                                 sizeof(uint4));
#pragma unroll 1
    for (int step = first; step < end; step++) {
      for (int i = 0; i < INPUTS; i++, to += t.threads * sizeof(uint4))
        tma_load(to, full[batch], &plan.maps[i], box(s, step));
    }
  }

  __device__ void prefetch(const thread_tile &s) const {
#pragma unroll 1
    for (int step = 0; step < t.steps; step++) {
      for (int i = 0; i < INPUTS; i++) tma_prefetch(&plan.maps[i], box(s, step));
    }
  }
};

// Merges a group's sums of all parts. The whole warp calls it.
template <typename Io, typename Pass>
__device__ float2 exchange(const image_tiling &t, const thread_tile &s, const subwarp_team &team,
                           message *box, float2 own) {
  if (team.leads()) post(box + s.part, own);
  const int count =
      team.has_item ? (t.parts.value + team.size - 1 - team.member) >> t.group_team : 0;
  float2 pairs[MESSAGES_PER_LANE];
  receive(pairs, box + team.member, team.size, count);
  const int unit = row_elements<Io>(t) * t.width;
  typename Pass::template accumulator<float> sum(
      {__shfl_sync(ALL_LANES, pairs[0].x, 0, team.size)});
#pragma unroll
  for (int i = 0; i < MESSAGES_PER_LANE; i++) {
    if (i < count)
      sum.add(pairs[i], float(split_size(t.part_rows, team.member + i * team.size) * unit));
  }
  return team.total(sum, inverse_or_one(int(t.rows) * unit));
}

template <typename Io, typename Pass>
__global__ __maxnreg__(ONE_PASS_REGISTERS(Pass::INPUTS, true)) void group_norm_grid(
    const __grid_constant__ grid_plan plan, const __grid_constant__ group_norm_args args,
    const __grid_constant__ image_tiling t) {
  constexpr int INPUTS = Pass::INPUTS;
  constexpr bool BACKWARD = INPUTS == 2;
  __shared__ mbarrier full[COPY_BATCHES];
  const tile_loader<INPUTS> loader = {t, plan, full};
  const bool loads = threadIdx.x == blockDim.x - WARP;
  thread_tile s = thread_tile_of(&t, blockIdx.x, threadIdx.x);
  const auto first_group = [&] {
    return s.sample * args.image.groups + int64_t(s.slab) * t.groups;
  };
  const auto request_params = [&] {
    return pending_params(args, s, BACKWARD ? first_group() + group_in_slab(&t, threadIdx.x) : -1);
  };
  pending_params params = request_params();
#pragma unroll 1
  GRID_LOOP(i, t.blocks * t.groups) plan.mailbox[i] = 0;
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  auto emptied = grid.barrier_arrive();
  if (loads) {
    for (mbarrier &barrier : full) barrier.init(1);
    fence_barrier_init();
    wait_for_turn(t);
#pragma unroll 1
    for (int batch = 0; batch < COPY_BATCHES; batch++) loader.load(s, batch);
  }
  channel_params *table = shared_at<channel_params>(0);
  const resident_vectors<Io, INPUTS> tile(t, s);
  for (unsigned block = blockIdx.x, parity = 0;; parity ^= 1) {
    const unsigned next = block + gridDim.x;
    if (next >= t.blocks) pdl_launch_dependents();
    Pass pass(args.silu);
    params.store<Io>(args, s, table);
    __syncthreads();
    if (BACKWARD) load_channel_params<Io>(pass, t, s);
    tile.accumulate(pass, [&](int batch) { full[batch].wait(parity); });
    const subwarp_team team(t.channel_team, s.channels);
    const int64_t row = int64_t(s.sample) * t.parts.value + s.part;
    store_channel_sums<Pass>(t, team, reduce_channels<Io>(t, s, pass, team), [&](float2 pair) {
      if (plan.pairs) plan.pairs[row * args.image.channels + s.first_channel + team.item] = pair;
    });
    block == blockIdx.x ? grid.barrier_wait(std::move(emptied)) : __syncthreads();
    if (!BACKWARD) load_channel_params<Io>(pass, t, s);
    reduce_groups<Pass>(args, t, s, first_group(), s.rows * row_elements<Io>(t),
                        [&](const subwarp_team &team, float2 own) {
                          message *box = plan.mailbox + (first_group() + team.item) * t.parts.value;
                          return exchange<Io, Pass>(t, s, team, box, own);
                        });
    __syncthreads();
    if (BACKWARD && plan.prefetches && loads && next < t.blocks)
      loader.prefetch(thread_tile_of(&t, next, 0));
    load_group_stats<Io>(pass, t, s);
    const int64_t first = s.first;
    if (next < t.blocks) {
      s = thread_tile_of(&t, next, threadIdx.x);
      params = request_params();
    }
#pragma unroll 1
    for (int batch = 0; batch < COPY_BATCHES; batch++) {
      tile.write(pass, args, first, s.stride, batch * tile.batch_steps, tile.end_of(batch));
      if (next >= t.blocks) continue;
      __syncthreads();
      if (loads) loader.load(s, batch);
    }
    if (next >= t.blocks) return;
    block = next;
  }
}

gk_status encode_image(queue *q, const group_norm_args &args, const image_tiling &t,
                       const void *data, CUtensorMap *map) {
  const int64_t length = 2 * (t.planar ? t.rows : t.all_columns);
  const int64_t lines = t.planar ? t.all_columns : t.rows;
  return encode_styled_map(q, map, data, {length, lines, args.image.samples},
                           {length, length * lines}, t.planar ? t.columns : t.row_threads,
                           2 * t.neighbours.value,
                           {CU_TENSOR_MAP_DATA_TYPE_UINT64, 8, CU_TENSOR_MAP_SWIZZLE_NONE,
                            CU_TENSOR_MAP_L2_PROMOTION_L2_128B});
}

}  // namespace

gk_status group_norm_on_grid(queue *q, const group_norm_args &args, const image_tiling &t) {
  const image_layout &image = args.image;
  const int64_t rows = image.samples * t.parts.value;
  grid_plan plan = {};
  plan.prefetches = t.blocks > PREFETCH_ROUNDS * int64_t(t.first_wave);
  TRY(encode_image(q, args, t, args.x, &plan.maps[0]));
  if (args.dy) TRY(encode_image(q, args, t, args.dy, &plan.maps[1]));
  plan.mailbox = static_cast<message *>(queue_scratch(q, rows * image.groups * sizeof(message)));
  if (!plan.mailbox) return GK_ERROR_MEMORY;
  if (wants_channel_gradients(&args)) {
    plan.pairs = static_cast<float2 *>(queue_scratch(q, rows * image.channels * sizeof(float2)));
    if (!plan.pairs) return GK_ERROR_MEMORY;
  }
  const auto kernel = with_float(image.dtype, [&](auto type) {
    using Io = vectorised_io<type.value>;
    return args.dy ? group_norm_grid<Io, backward_pass<Io>> : group_norm_grid<Io, forward_pass<Io>>;
  });
  launch_shape shape = {t.first_wave, t.threads, size_t(t.shared_bytes)};
  shape.most_shared_bytes = q->shared_bytes - STATIC_BYTES;
  shape.prefers_shared = true;
  shape.cooperative = true;
  TRY(launch(q, kernel, shape, plan, args, t));
  return plan.pairs ? sum_channel_pairs(q, args, plan.pairs, rows) : GK_OK;
}
