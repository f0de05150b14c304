// SpMM by slabs, as an Op of the sm90 GEMM kernel, for blocks under 128 that are not very sparse.
//
// A tile of one block row loads a panel of b for a single block's work, and L2 limits it. Here a
// cluster of two thread blocks takes 512 rows by 128 columns. A step's two panels of b are loaded
// once for both, by multicast, and are the stage's narrow operand. Each present block of a goes to
// its slot in the wide one. A consumer has 128 of the rows, and each of its blocks adds to its own
// slice of the accumulator.
#include "ops/sparse_matmul/sm90_bsr.cuh"

namespace {

constexpr int HALVES = SLAB_PARTS / CONSUMERS;
static_assert(SLAB_ROWS == SLAB_PARTS * STAGED_ROWS && SLAB_COLS == TILE_N && SLAB_STEP == PANEL);

struct slab_part {
  static __device__ int number(consumer_warpgroup wg) {
    return cluster_rank() * CONSUMERS + wg.consumer;
  }
  static __device__ int top(consumer_warpgroup wg) { return number(wg) * STAGED_ROWS; }
  static __device__ int left(consumer_warpgroup, int half) { return half * PANEL; }
  static __device__ int height(const sparse_gemm_args &) { return STAGED_ROWS; }
};

// No step need touch every slice, so each tile starts from zeros.
struct slab_epilogue : overlapped<bsr_epilogue<slab_part>> {
  using overlapped::overlapped;

  __device__ __forceinline__ void end_tile(int index, tile_accumulator &acc) {
    overlapped::end_tile(index, acc);
    acc = {};
    acc.fence();
  }
};

// A step has many small boxes, more than one warp can issue in its time. So three take turns.
constexpr int LOADERS = WARPGROUP_WARPS - 1, LOADERS_BARRIER = 1 + CONSUMERS;

// One lane loads the thread block's panel of b, and then each a term. `first` is
// the place in the ring of the tile's first step.
template <int BLOCK, bool B_TRANSPOSED>
__device__ void load_slab_steps(gemm_smem &smem, const sparse_params &params, const tile &t,
                                int steps, unsigned first, int loader) {
  constexpr int BLOCK_BYTES = BLOCK * BLOCK * 2;
  const slab_schedule &slabs = params.problem.slabs;
  const int rank = cluster_rank();
  const int32_t col = t.col + rank * PANEL, matrix = params.problem.b.count == 1 ? 0 : t.group;
  const auto record = [&](int step) {
    return __ldg(reinterpret_cast<const int4 *>(slabs.steps + t.first_term + min(step, steps)));
  };
  const auto term_at = [&](int32_t n, int32_t end) {
    return n < end ? __ldg(reinterpret_cast<const int2 *>(slabs.terms + n)) : int2{};
  };
  int4 next = record(loader);
#pragma unroll 1
  for (int step = loader; step < steps; step += LOADERS) {
    const int32_t k = next.x * PANEL, begin = rank ? next.z : next.y, end = rank ? next.w : next.z;
    int2 term = term_at(begin + lane(), end);
    next = record(step + LOADERS);
    if (rank == 0 && lane() == 0) ask_for_work_if_due(smem, steps, step);
    const ring_position<STAGES> place = {first + step};
    stage &to = empty_stage(smem, place);
    mbarrier &full = smem.stage_ring.full[place.index()];
    if (elect_one()) {
      full.arrive_expect_tx(sizeof to.narrow + (end - begin) * BLOCK_BYTES);
      tma_load_multicast(shared_address(to.narrow[rank]), full, &params.maps.b,
                         {B_TRANSPOSED ? col : k, B_TRANSPOSED ? k : col, matrix});
    }
    __syncwarp();
#pragma unroll 1
    for (int32_t n = begin + lane(); n < end; term = term_at(n += WARP, end)) {
      tma_load(shared_address(to.wide) + term.y * BLOCK_BYTES, full, &params.maps.a,
               {0, 0, term.x});
    }
    __syncwarp();
  }
}

template <int BLOCK, bool A_TRANSPOSED, bool B_TRANSPOSED>
struct slab_op : gemm_op {
  static constexpr int COPYING_THREADS = 0;
  static constexpr bool ONE_GROUP_A_STEP = false, MEMORY_BOUND = false;
  using params = sparse_params;
  using epilogue = slab_epilogue;

  static __device__ void prefetch_schedule(const params &) {}

  static __device__ bool find(const params &p, int slot, work_tile &work) {
    slab_tile(&p.problem, slot, &work.at);
    prefetch_l2(&p.problem.slabs.steps[work.at.first_term]);
    return true;
  }

  static __device__ void load(gemm_smem &smem, const params &p, int warp) {
    ring_position<WORK_TILES> work_tiles;
    for (unsigned first = 0;;) {
      const int index = next_work_tile(smem, work_tiles), steps = smem.work_tiles[index].steps;
      if (steps == 0) return;
      load_slab_steps<BLOCK, B_TRANSPOSED>(smem, p, smem.work_tiles[index].at, steps, first,
                                           warp - 1);
      first += steps;
      named_barrier_sync<LOADERS * WARP>(LOADERS_BARRIER);
      if (warp == 1) release_work_tile(smem, index);
    }
  }

  class tile_mma {
    static constexpr int ACROSS = PANEL / BLOCK;  // the slots of a block row

    const params &p;
    const tile &t;
    const consumer_warpgroup wg;
    mutable int step = 0;
    mutable uint32_t masks;  // each lane has that of one of WARP steps

    __device__ void load_masks() const {
      const int32_t own = t.first_term + min(step + int(lane()), t.k / PANEL);
      masks = __ldg(&p.problem.slabs.steps[own].present[slab_part::number(wg)]);
    }

    // Multiplies a block of block row ROW by both panels of b.
    template <gk_dtype DTYPE, int ROW>
    static __device__ __forceinline__ void multiply(tile_accumulator &acc, uint32_t a, uint32_t b,
                                                    int slot) {
      constexpr operand_layout OF_A = {A_TRANSPOSED, BLOCK, BLOCK, BLOCK};
      constexpr operand_layout OF_B = {B_TRANSPOSED, PANEL, PANEL, PANEL};
      constexpr uint64_t A_FIELDS = OF_A.fields(), B_FIELDS = OF_B.fields();
      a += (ROW * ACROSS + slot) * (BLOCK * BLOCK * 2 / 16);
      b += slot * (OF_B.offset(0, BLOCK % PANEL) / 16);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < BLOCK; k += 16) {
        const uint64_t block =
            A_FIELDS >> 32 << 32 | (uint32_t(A_FIELDS) + a + OF_A.offset(0, k) / 16);
        const auto panel = [&](int i) {
          return B_FIELDS >> 32 << 32 |
                 (uint32_t(B_FIELDS) + b + (i * PANEL_BYTES + OF_B.offset(0, k)) / 16);
        };
        wgmma_ss<DTYPE, BLOCK, B_TRANSPOSED, A_TRANSPOSED, ROW * BLOCK>(acc, panel(0), block, true);
        wgmma_ss<DTYPE, BLOCK, B_TRANSPOSED, A_TRANSPOSED, STAGED_ROWS + ROW * BLOCK>(acc, panel(1),
                                                                                      block, true);
      }
      wgmma_commit();
    }

    // A branch costs as much as a wgmma of 16 columns, so the smallest blocks are tested by rows.
    template <gk_dtype DTYPE, int ROW = 0>
    static __device__ __forceinline__ void multiply_rows(tile_accumulator &acc, uint32_t a,
                                                         uint32_t b, uint32_t present) {
      uint32_t own = present >> ROW * ACROSS & ((1 << ACROSS) - 1);
      if constexpr (BLOCK == MIN_BSR_BLOCK) {
#pragma unroll 1
        for (; own; own &= own - 1) multiply<DTYPE, ROW>(acc, a, b, __ffs(own) - 1);
      } else {
#pragma unroll
        for (int slot = 0; slot < ACROSS; slot++) {
          if (own >> slot & 1) multiply<DTYPE, ROW>(acc, a, b, slot);
        }
      }
      if constexpr ((ROW + 1) * BLOCK < STAGED_ROWS)
        multiply_rows<DTYPE, ROW + 1>(acc, a, b, present);
    }

   public:
    __device__ tile_mma(const params &p, const work_tile &work, consumer_warpgroup wg)
        : p(p), t(work.at), wg(wg) {
      load_masks();
    }

    template <gk_dtype DTYPE>
    __device__ __forceinline__ void start(tile_accumulator &acc, const stage &from, bool) const {
      const uint32_t present = __shfl_sync(ALL_LANES, masks, step);
      const uint32_t a = (shared_address(from.wide[2 * wg.consumer]) & 0x3FFFF) / 16;
      const uint32_t b = (shared_address(from.narrow) & 0x3FFFF) / 16;
      multiply_rows<DTYPE>(acc, a, b, present);
      if (++step % WARP == 0) load_masks();
    }

    __device__ __forceinline__ void finish(tile_accumulator &acc) const {
      add_row_bias(acc, p.problem, t, slab_part::top(wg));
    }
  };
};

// ---- The host ----

template <int BLOCK = MIN_BSR_BLOCK>
gk_status launch_slabs(queue *q, const sparse_params &p) {
  if constexpr (BLOCK < PANEL) {
    if (p.problem.block > BLOCK) return launch_slabs<2 * BLOCK>(q, p);
  }
  if (p.problem.a.transposed) {
    return p.problem.b.transposed ? launch_gemm<slab_op<BLOCK, true, true>>(q, p)
                                  : launch_gemm<slab_op<BLOCK, true, false>>(q, p);
  }
  return p.problem.b.transposed ? launch_gemm<slab_op<BLOCK, false, true>>(q, p)
                                : launch_gemm<slab_op<BLOCK, false, false>>(q, p);
}

}  // namespace

bool slabs_may_pay(const sparse_gemm_args &args) {
  return args.block <= PANEL && args.out_dtype == args.dtype && args.m > SLAB_ROWS / 2 &&
         args.n > PANEL;
}

// The times are in microseconds, and are fitted to random layouts. Those of a step are for blocks
// of 16, 32 and 64. A part of a wave costs a whole one.
bool slabs_pay(const queue *q, const sparse_gemm_args &args) {
  constexpr double TILE = 1.5, ROW_STEP[] = {0.92, 0.58, 0.52};
  constexpr double EMPTY_SLAB_STEP = 0.28, FILLING_SLAB_STEP[] = {1.6, 0.48, 0.36};
  const slab_schedule &s = args.slabs;
  const int size = __builtin_ctz(args.block / MIN_BSR_BLOCK);
  const double row_steps = double(s.term_count) * args.block / PANEL;
  const double slab_time =
      s.step_count * EMPTY_SLAB_STEP + row_steps * args.block / SLAB_ROWS * FILLING_SLAB_STEP[size];
  const double of_slab = TILE + slab_time / s.entries / ceil_div(args.m, SLAB_ROWS);
  const double of_row =
      TILE + row_steps * ROW_STEP[size] / s.entries / ceil_div(args.m, args.block);
  return of_slab * ceil_div(slab_order(&args).slots, q->sm_count / HALVES) <
         of_row * ceil_div(bsr_schedule(&args, BSR_TASK_COLS).slots, q->sm_count);
}

gk_status sm90_slab_gemm(queue *q, const sparse_gemm_args &args) {
  sparse_params p = {};
  p.problem = args;
  TRY(encode_boxes(q, args.a, {args.a.transposed, args.block, args.block}, &p.maps.a));
  TRY(encode_boxes(q, args.b, {args.b.transposed, PANEL, PANEL}, &p.maps.b));
  set_schedule(q, slab_order(&args), HALVES, &p);
  return launch_slabs(q, p);
}
