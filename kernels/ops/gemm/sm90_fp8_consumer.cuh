// A consumer warpgroup of the FP8 GEMM: its mainloop, with promotion; see sm90_fp8.cu.
#pragma once

#include "ops/gemm/sm90_fp8_epilogue.cuh"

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
        smem.scales_read[index].arrive();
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
      smem.scales_read[place.index()].arrive();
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
