// Grouped GEMM on the FP8 tensor cores: a in GK_FP8_ROWS times b in GK_FP8, in FORM_NT. It is an Op
// of sm90_kernel.cuh, with steps of 128 along K and consumers of its own.
//
// FP8 wgmma keeps about 14 bits of a sum, so each step starts from zero, and its sums are promoted:
// multiplied by both scales, and added to a second accumulator. While one consumer promotes, the
// other has the tensor cores.
//
// Unlike the 16-bit kernel, this one has a on wgmma's M side. A thread's sums then lie in two rows
// of a and one block of b, so that promotion is one FMA for each.
#include "ops/gemm/cuda.cuh"
#include "ops/gemm/sm90_fp8_consumer.cuh"

namespace {

// One thread loads the codes. The blocks of a pair take turns to load a panel of a for both.
template <bool GATED>
__device__ void load_codes(fp8_smem &smem, const fp8_params &p, const work_tile &work,
                           stage_position &place) {
  const int steps = work.steps, panels = ceil_div32(work.at.rows, PANEL), row = work.at.row;
  const int group = work.at.group, starts[] = {block_start<GATED>(work.at.col, work.out.n, 0),
                                               block_start<GATED>(work.at.col, work.out.n, 1)};
#pragma unroll 1
  for (int step = 0; step < steps; step++, place.advance()) {
    if (cluster_rank() == 0) ask_for_work_if_due(smem, steps, step);
    mbarrier &full = smem.stage_ring.acquire(place, (panels + 2 * B_BLOCKS) * PANEL_BYTES);
    auto &to = smem.stages[place.index()];
#pragma unroll
    for (int block = 0; block < B_BLOCKS; block++) {
      const int3 at = {step * PANEL, starts[block], group};
      if (p.has_short_groups) {
        tma_load_evict_first(shared_address(to.b[block]), full, &p.maps.b, at);
      } else {
        tma_load(shared_address(to.b[block]), full, &p.maps.b, at);
      }
    }
#pragma unroll 1
    for (int panel = cluster_rank(); panel < panels; panel += cluster_size()) {
      const int3 at = {step * PANEL, row + panel * PANEL, 0};
      if (cluster_size() > 1) {
        tma_load_multicast(shared_address(to.a[panel]), full, &p.maps.a, at);
      } else {
        tma_load(shared_address(to.a[panel]), full, &p.maps.a, at);
      }
    }
  }
}

// Two warps copy the scales: a thread has one row of each panel, and the first ones a block of b.
template <bool GATED>
__device__ void load_scales(fp8_smem &smem, const fp8_params &p, const work_tile &work,
                            stage_position &place) {
  const int own = threadIdx.x % PANEL, steps = work.steps;
  const quantized &a = p.formats.a, &b = p.formats.b;
  const uint32_t *of_a[A_PANELS];
#pragma unroll
  for (int panel = 0; panel < A_PANELS; panel++)
    of_a[panel] = scales_of_row(&a, 0, work.at.row + min(panel * PANEL + own, work.at.rows - 1));
  const uint32_t *of_b =
      scales_of_row(&b, work.at.group,
                    min(block_start<GATED>(work.at.col, work.out.n, own % B_BLOCKS), b.rows - 1));
#pragma unroll 1
  for (int step = 0; step < steps; step++, place.advance()) {
    auto &to = smem.scales[place.index()];
    smem.scales_read[place.index()].wait(place.parity() ^ 1);
#pragma unroll
    for (int panel = 0; panel < A_PANELS; panel++)
      cp_async_small<4>(shared_address(&to.a[panel * PANEL + own]), of_a[panel] + step, true);
    if (own < B_BLOCKS) cp_async_small<4>(shared_address(&to.b[own]), of_b + step, true);
    smem.stage_ring.full[place.index()].cp_async_arrive();
  }
}

template <bool GATED>
struct fp8_op {
  using params = fp8_params;
  using shared = fp8_smem;
  static constexpr int TILE_K = FP8_BLOCK, COPYING_THREADS = PANEL;
  static constexpr bool DEQUANTIZES = false;
  static constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;

  static __device__ void init_own_barriers(shared &smem) {
    for (mbarrier &read : smem.scales_read) read.init(CONSUMERS * WARPGROUP);
  }

  static __device__ void prefetch_schedule(const params &p) {
    if (p.order.offsets) prefetch_array(p.order.offsets, p.order.count);
  }

  static __device__ bool find(const params &p, int slot, work_tile &work) {
    work.out = p.problem.out;
    return schedule_tile(&p.order, &p.problem, slot, &work.at);
  }

  static __device__ void load(shared &smem, const params &p, int warp) {
    if (warp == 1 && lane() > 0) return;
    ring_position<WORK_TILES> work_tiles;
    stage_position place;
    for (int index; smem.work_tiles[index = next_work_tile(smem, work_tiles)].steps > 0;) {
      if (warp == 1) {
        load_codes<GATED>(smem, p, smem.work_tiles[index], place);
        smem.work_ring.empty[index].arrive_remote(0, WARP);  // for its whole warp
      } else {
        load_scales<GATED>(smem, p, smem.work_tiles[index], place);
        release_work_tile(smem, index);
      }
    }
  }

  template <typename>
  static __device__ __forceinline__ void consume(shared &smem, const params &p,
                                                 consumer_warpgroup wg) {
    fp8_consumer<GATED>(smem, p, wg.consumer).run();
  }
};

tiling choose_tiling(const queue *q, const grouped_gemm_args &args, int32_t height) {
  const tiling one = {A_PANELS * PANEL, B_BLOCKS * FP8_BLOCK, PANEL};
  const auto count = [&](tiling t) {
    return args.groups * tile_count(t, height, args.problem.out.n);
  };
  return height > PANEL && suits_pairs(q, one, count) ? paired(one) : one;
}

}  // namespace

gk_status sm90_fp8_gemm(queue *q, const grouped_gemm_args &args) {
  const gemm_problem loaded = as_loaded(args);
  const matrix &a = loaded.a, &b = loaded.b;
  const gemm_output &out = loaded.out;
  const bool is_gated = args.kind.epilogue == EPILOGUE_SWIGLU;
  const int32_t height = ceil_div32(a.rows, args.groups);  // taking the groups to be equal
  const tiling shape = choose_tiling(q, args, height);
  fp8_params p = {};
  p.problem = args.problem;
  p.formats = args.formats;
  p.stored = is_gated ? gemm_output{out.raw, nullptr, out.n, nullptr, {}, out.n} : out;
  p.has_short_groups = height <= PANEL;
  set_schedule(q, grouped_schedule(&args, shape), shape.width / (B_BLOCKS * FP8_BLOCK), &p);
  TRY(encode_stack(q, {a.data, a.pitch, 0, 1, a.rows, a.cols}, PANEL, PANEL, &p.maps.a));
  TRY(encode_stack(q, {b.data, b.pitch, b.pitch * out.n, args.groups, out.n, b.cols}, FP8_BLOCK,
                   PANEL, &p.maps.b));
  const matrix_stack stored = {p.stored.data, p.stored.pitch, 0, 1, a.rows, out.n};
  p.stores_vectors = cuda_of(q)->stores_by_tma && stored.data && is_loadable(stored) &&
                     out.n % VECTOR == 0 && args.kind.act == GK_ACT_NONE;
  if (p.stores_vectors) TRY(encode_stack(q, stored, WARP_ROWS, PANEL, &p.stored_map));
  return is_gated ? launch_gemm<fp8_op<true>>(q, p) : launch_gemm<fp8_op<false>>(q, p);
}
