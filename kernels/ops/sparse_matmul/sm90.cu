// SpMM, SDDMM and SpGEMM as an Op of the sm90 GEMM kernel; args.h has the shapes.
//
// A tile is one block high and up to 256 columns wide, since loads from L2 are the limit and a
// block of a should meet as much of b as it can. b is the stage's wide operand, and each consumer
// multiplies two of its panels. A step of 64 along K spans several terms if blocks are small, and
// in SDDMM b's columns come from several output blocks. That makes up to 20 TMA boxes a step, each
// issued by its own lane of the loader warp.
#include "ops/sparse_matmul/sm90_bsr.cuh"

namespace {

// A lane of the loader, and the box that it loads in every step.
struct box_loader {
  bool is_b;
  int i, k;    // where the box starts in the tile and in the step
  int offset;  // in the stage

  __device__ explicit box_loader(const sparse_params &p) {
    const int segments = PANEL / p.a_layout.along, a_boxes = p.problem.block / p.a_layout.across;
    const int box = lane() / segments;
    is_b = box >= a_boxes;
    k = lane() % segments * p.a_layout.along;
    i = is_b ? (box - a_boxes) * p.b_layout.across : box * p.a_layout.across;
    offset = is_b
                 ? offsetof(stage, wide) + i / PANEL * PANEL_BYTES + p.b_layout.offset(i % PANEL, k)
                 : offsetof(stage, narrow) + p.a_layout.offset(i, k);
  }

  __device__ void load_tile(gemm_smem &smem, ring_position<STAGES> &place,
                            const sparse_params &params, const work_tile &work) const {
    const sparse_gemm_args *p = &params.problem;
    const tile t = work.at;
    const int steps = work.steps;
    const bool loads = !is_b || i < t.cols;
    const int bytes = (p->block + int(round_up(t.cols, params.b_layout.across))) * LINE_BYTES;
    const matrix_stack x = is_b ? p->b : p->a;
    const int across = loads ? stack_across(p, &t, is_b, i) : 0;
    int term = stack_term(p, &t, is_b, k);
#pragma unroll 1
    for (int step = 0; step < steps; step++, place.advance()) {
      const stack_place at = place_in_stack(p, &x, &t, across, term, step * PANEL + k);
      if (lane() == 0) ask_for_work_if_due(smem, steps, step);
      const uint32_t to = shared_address(&empty_stage(smem, place)) + offset;
      term = stack_term(p, &t, is_b, (step + 1) * PANEL + k);
      mbarrier &full = smem.stage_ring.full[place.index()];
      if (lane() == 0) full.arrive_expect_tx(bytes);
      if (loads)
        tma_load(to, full, is_b ? &params.maps.b : &params.maps.a, {at.col, at.row, at.matrix});
      __syncwarp();
    }
  }
};

// The consumers take turns at the tile's panels.
struct row_part {
  static __device__ int top(consumer_warpgroup) { return 0; }
  static __device__ int left(consumer_warpgroup wg, int half) {
    return (half * CONSUMERS + wg.consumer) * PANEL;
  }
  static __device__ int height(const sparse_gemm_args &p) { return p.block; }
};

// An f32 output is too large to stash, so it is stored at once, from the registers. The
// accumulator holds the tile transposed: a thread has two columns of each of its panels.
struct bsr_f32_epilogue {
  gemm_smem &smem;
  const sparse_params &params;
  consumer_warpgroup wg;

  __device__ void begin_tile(const work_tile &) const {}
  __device__ void before_end(int) const {}
  __device__ void after_step(const work_tile &, int) const {}
  __device__ void end_kernel() const {}

  __device__ __forceinline__ void end_tile(int index, const tile_accumulator &acc) const {
    const sparse_gemm_args &p = params.problem;
    const tile t = smem.work_tiles[index].at;
    const int top = lane() % 4 * 2;
    const int64_t pitch = p.transposed_out ? 1 : bsr_out_pitch(&p);
#pragma unroll
    for (int column = 0; column < 4; column++) {
      const int panel = column / 2, half = column % 2;
      const int col = row_part::left(wg, panel) + accumulator_row() + half * 8;
      if (col >= t.cols) continue;
      float *to = known_global(static_cast<float *>(p.out)) + bsr_out_offset(&p, &t, top, col);
#pragma unroll
      for (int row = 0; row < STAGED_ROWS; row += 8, to += 8 * pitch) {
        const float *pair = acc.at + (panel * STAGED_ROWS + row) / 2 + 2 * half;
        if (top + row < t.rows) to[0] = pair[0];
        if (top + row + 1 < t.rows) to[pitch] = pair[1];
      }
    }
    release_work_tile(smem, index);
  }
};

template <bool A_TRANSPOSED, bool B_TRANSPOSED, typename Epilogue>
struct sparse_op : gemm_op {
  static constexpr int COPYING_THREADS = 0;
  static constexpr bool ONE_GROUP_A_STEP = true, MEMORY_BOUND = false;
  using params = sparse_params;
  using epilogue = Epilogue;

  static __device__ void prefetch_schedule(const params &) {}

  static __device__ bool find(const params &p, int slot, work_tile &work) {
    if (!bsr_tile(&p.problem, BSR_TASK_COLS, slot, &work.at)) return false;
    if (p.problem.terms && work.at.k > 0) prefetch_l2(&p.problem.terms[work.at.first_term]);
    return true;
  }

  static __device__ void load(gemm_smem &smem, const params &p, int warp) {
    if (warp != 1) return;
    const box_loader loader(p);
    ring_position<WORK_TILES> work_tiles;
    ring_position<STAGES> place;
    for (int index; smem.work_tiles[index = next_work_tile(smem, work_tiles)].steps > 0;) {
      loader.load_tile(smem, place, p, smem.work_tiles[index]);
      release_work_tile(smem, index);
    }
  }

  class tile_mma {
    const params &p;
    const tile &t;
    const int consumer;
    const bool both_panels;

    template <gk_dtype DTYPE, int BLOCK, bool BOTH>
    __device__ __forceinline__ void start_panels(tile_accumulator &acc, const stage &from,
                                                 bool adds) const {
      const uint32_t a = shared_address(from.narrow), b = shared_address(from.wide[consumer]);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < operand_layout::SLICES; i++) {
        wgmma_ss<DTYPE, BLOCK, B_TRANSPOSED, A_TRANSPOSED>(acc, p.b_slices.at(b, i),
                                                           p.a_slices.at(a, i), adds || i > 0);
        if (!BOTH) continue;
        wgmma_ss<DTYPE, BLOCK, B_TRANSPOSED, A_TRANSPOSED, TILE_M / 2>(
            acc, p.b_slices.at(b + CONSUMERS * PANEL_BYTES, i), p.a_slices.at(a, i), adds || i > 0);
      }
      wgmma_commit();
    }

   public:
    __device__ tile_mma(const params &p, const work_tile &work, consumer_warpgroup wg)
        : p(p),
          t(work.at),
          consumer(wg.consumer),
          both_panels(row_part::left(wg, 1) < work.at.cols) {}

    template <gk_dtype DTYPE, int BLOCK = MIN_BSR_BLOCK>
    __device__ __forceinline__ void start(tile_accumulator &acc, const stage &from,
                                          bool adds) const {
      if constexpr (BLOCK < STAGED_ROWS) {
        if (p.problem.block > BLOCK) return start<DTYPE, 2 * BLOCK>(acc, from, adds);
      }
      if (both_panels) {
        start_panels<DTYPE, BLOCK, true>(acc, from, adds);
      } else {
        start_panels<DTYPE, BLOCK, false>(acc, from, adds);
      }
    }

    __device__ __forceinline__ void finish(tile_accumulator &acc) const {
      add_row_bias(acc, p.problem, t, 0);
    }
  };
};

// ---- The host ----

template <typename Epilogue>
gk_status launch_sparse(queue *q, const sparse_params &p) {
  if (p.problem.a.transposed) {
    return p.problem.b.transposed ? launch_gemm<sparse_op<true, true, Epilogue>>(q, p)
                                  : launch_gemm<sparse_op<true, false, Epilogue>>(q, p);
  }
  return p.problem.b.transposed ? launch_gemm<sparse_op<false, true, Epilogue>>(q, p)
                                : launch_gemm<sparse_op<false, false, Epilogue>>(q, p);
}

// SDDMM's tasks share their loads in L2 only while they keep step, and the
// SMs drift apart. A new launch lines them up again.
int32_t tasks_per_launch(const queue *q, const sparse_gemm_args &args) {
  constexpr int32_t DRIFT_K = 512 * PANEL;
  const int32_t rounds = DRIFT_K / int32_t(min64(max64(args.k, 1), DRIFT_K));
  return args.terms ? args.task_count : rounds * q->sm_count;
}

}  // namespace

bool sm90_supports(queue *q, const sparse_gemm_args &args) {
  return cuda_of(q)->hopper && dtype_is_half(args.dtype) && is_loadable(args.a) &&
         is_loadable(args.b) && bsr_out_pitch(&args) % 8 == 0 && is_aligned(args.out, 16);
}

gk_status sm90_sparse_gemm(queue *q, const sparse_gemm_args &args) {
  const int in_block = min32(args.block, PANEL), along = args.terms ? in_block : PANEL;
  sparse_params p = {};
  p.problem = args;
  p.a_layout = {args.a.transposed, in_block, along, args.block};
  p.b_layout = {args.b.transposed, args.out_blocks ? in_block : PANEL, along, PANEL};
  p.a_slices = slice_descriptors(p.a_layout);
  p.b_slices = slice_descriptors(p.b_layout);
  TRY(encode_boxes(q, args.a, p.a_layout, &p.maps.a));
  TRY(encode_boxes(q, args.b, p.b_layout, &p.maps.b));
  int32_t left = args.task_count;
  do {
    p.problem.task_count = min32(tasks_per_launch(q, args), left);
    set_schedule(q, bsr_schedule(&p.problem, BSR_TASK_COLS), 1, &p);
    TRY(args.out_dtype == GK_F32 ? launch_sparse<bsr_f32_epilogue>(q, p)
                                 : launch_sparse<overlapped<bsr_epilogue<row_part>>>(q, p));
    p.problem.tasks += p.problem.task_count;
    left -= p.problem.task_count;
  } while (left > 0);
  return GK_OK;
}
