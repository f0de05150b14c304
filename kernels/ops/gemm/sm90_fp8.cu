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
#include "ops/gemm/sm90_fp8_epilogue.cuh"

namespace {

using stage_position = ring_position<STAGES>;

// ---- The loaders ----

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
    smem.stage_ring.wait_empty(place);
#pragma unroll
    for (int panel = 0; panel < A_PANELS; panel++)
      cp_async_small<4>(shared_address(&to.a[panel * PANEL + own]), of_a[panel] + step, true);
    if (own < B_BLOCKS) cp_async_small<4>(shared_address(&to.b[own]), of_b + step, true);
    smem.stage_ring.full[place.index()].cp_async_arrive();
  }
}

// ---- The consumers ----

// Which panel and block a consumer's parts are. Sharing a block lets a short tile skip a panel,
// but SwiGLU needs gates and values in one thread.
template <bool GATED>
struct part_place {
  int panel, block;

  __device__ part_place(int consumer, int part)
      : panel(GATED ? consumer : part), block(GATED ? part : consumer) {}
};

template <bool GATED>
class fp8_consumer {
  fp8_smem &smem;
  const fp8_params &p;
  const int consumer;
  const bool overlaps;  // the stores of a whole tile with the steps
  const fp8_epilogue epilogue;
  ring_position<WORK_TILES> work_tiles;
  stage_position place;
  bool is_full = false;  // the stage at `place` is known to be
  part_accumulator acc[PARTS] = {};

  // What is needed of a work tile, which is released at once.
  struct own_tile {
    int steps, group, row, rows, col;
  } next;

  // Where the second part of the tile before has yet to go. With no rows, there is none.
  warp_part pending = {};

  __device__ own_tile next_tile() {
    const int index = next_work_tile(smem, work_tiles);
    const work_tile &work = smem.work_tiles[index];
    const own_tile t = {uniform(work.steps), uniform(work.at.group), uniform(work.at.row),
                        uniform(work.at.rows), uniform(work.at.col)};
    release_work_tile(smem, index);
    return t;
  }

  __device__ warp_part output_of(const own_tile &t, int part) const {
    const part_place<GATED> at(consumer, part);
    const int top = at.panel * PANEL + uniform(consumer_warpgroup::thread() / WARP) * WARP_ROWS;
    return {t.row + top, t.rows - top, block_start<GATED>(t.col, p.problem.out.n, at.block)};
  }

  __device__ __forceinline__ void store_pending() {
    epilogue.store<true>(acc[1], pending);
    pending.rows = 0;
  }

  // One step of a tile's first COUNT parts. What comes between one part's end and the next one's
  // start may idle the tensor cores, so all but the promotion is done while wgmmas run. So are the
  // stores, a step apart, which gives TMA the time to empty the buffer.
  template <int COUNT, bool IS_FIRST>
  __device__ __forceinline__ void step(part_accumulator &sums, const own_tile &t, bool is_last) {
    if (!is_full) smem.stage_ring.wait_full(place);
    const int index = place.index();
    const smem_tile<PANEL> stage = smem_tile<PANEL>(smem.stages) + index * sizeof *smem.stages;
    float scales[COUNT][2];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const part_place<GATED> at(consumer, i);
      wgmma_abt_e4m3(sums, stage + at.panel * PANEL_BYTES,
                     stage + (A_PANELS + 2 * at.block) * PANEL_BYTES);
      if (i == 0) read_scales(scales, index);
      if (i == COUNT - 1) {
        if (IS_FIRST && !GATED) store_pending();
        if (is_last) next = next_tile();
        if (is_last && i == 1 && overlaps) epilogue.store<true>(acc[0], output_of(t, 0));
        place.advance();
        is_full = smem.stage_ring.is_full(place);
        __syncwarp();
      }
      wgmma_wait<0>(sums);
      if (i == COUNT - 1) release_stage(smem, index);
#pragma unroll
      for (int j = 0; j < sums.SIZE; j++) {
        const float scale = scales[i][sums.half_of(j)];
        acc[i].at[j] = IS_FIRST ? scale * sums.at[j] : fmaf(scale, sums.at[j], acc[i].at[j]);
      }
    }
  }

  template <int COUNT>
  __device__ __forceinline__ void multiply(const own_tile &t) {
    part_accumulator sums = {};
    step<COUNT, true>(sums, t, t.steps == 1);
#pragma unroll 1
    for (int left = t.steps - 1; left > 0; left--) step<COUNT, false>(sums, t, left == 1);
  }

  // For each part, those of the thread's two rows times that of the block.
  template <int COUNT>
  __device__ void read_scales(float (&scales)[COUNT][2], int index) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const part_place<GATED> at(consumer, i);
      const float *of_a = smem.scales[index].a + at.panel * PANEL + accumulator_row();
      const float of_b = smem.scales[index].b[at.block];
      scales[i][0] = of_a[0] * of_b, scales[i][1] = of_a[8] * of_b;
    }
  }

  __device__ void skip(const own_tile &t) {
    for (int i = 0; i < t.steps; i++, place.advance()) {
      smem.stage_ring.wait_full(place);
      __syncwarp();
      release_stage(smem, place.index());
    }
    is_full = false;
    next = next_tile();
  }

  template <int COUNT>
  __device__ __forceinline__ void finish(const own_tile &t) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const warp_part to = output_of(t, i);
      add_bias(acc[i], p.problem.out, t.group, to.col);
      if (p.stored.data) epilogue.store<false>(acc[i], to);
    }
    if (GATED) epilogue.store_swiglu(acc[0], acc[1], output_of(t, 0));
  }

 public:
  __device__ fp8_consumer(fp8_smem &smem, const fp8_params &p, int consumer)
      : smem(smem),
        p(p),
        consumer(consumer),
        overlaps(!GATED && p.stores_vectors && !p.problem.out.bias),
        epilogue(smem, p) {}

  __device__ __forceinline__ void run() {
    for (own_tile t = next_tile(); t.steps > 0; t = next) {
      if (GATED && (consumer * PANEL >= t.rows || 2 * output_of(t, 0).col >= p.problem.out.n)) {
        skip(t);
      } else if (!GATED && t.rows <= PANEL) {
        multiply<1>(t);
        finish<1>(t);
      } else {
        multiply<2>(t);
        if (overlaps) {
          pending = output_of(t, 1);
        } else {
          finish<2>(t);
        }
      }
    }
    if (!GATED) store_pending();
    epilogue.end_kernel();
  }
};

template <bool GATED>
struct fp8_op {
  using params = fp8_params;
  using shared = fp8_smem;
  static constexpr int TILE_K = FP8_BLOCK, COPYING_THREADS = PANEL;
  static constexpr bool DEQUANTIZES = false;
  static constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;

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

// Pairs of thread blocks share a, where groups are tall, and few pairs would have an idle block.
tiling choose_tiling(const queue *q, const grouped_gemm_args &args, int32_t height) {
  const tiling one = {A_PANELS * PANEL, B_BLOCKS * FP8_BLOCK, PANEL};
  const tiling pair = {one.height, 2 * one.width, one.unit};
  const int64_t blocks = tile_count(one, height, args.problem.out.n);
  const int64_t paired_blocks = 2 * tile_count(pair, height, args.problem.out.n);
#ifdef K_ALONE
  return one;
#endif
  return height > PANEL && args.groups * blocks >= q->sm_count && 8 * paired_blocks <= 9 * blocks
             ? pair
             : one;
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
  p.stores_vectors =
      stored.data && is_loadable(stored) && out.n % VECTOR == 0 && args.kind.act == GK_ACT_NONE;
  if (p.stores_vectors) TRY(encode_stack(q, stored, WARP_ROWS, PANEL, &p.stored_map));
  return is_gated ? launch_gemm<fp8_op<true>>(q, p) : launch_gemm<fp8_op<false>>(q, p);
}
