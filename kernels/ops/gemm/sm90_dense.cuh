// Grouped GEMM as an Op of the sm90 kernel; args.h has the shapes.
//
// A thread block computes up to 256 rows by 128 columns of the output, with A and B swapped: b is
// wgmma's M side, 64 rows for each consumer, and a is its N side, which can be any multiple of 16.
// So a ragged group wastes under 16 rows, and a group of a few rows needs no other kernel. Two
// blocks side by side may form a cluster, and load a once for both by TMA multicast.
#pragma once

#include "ops/gemm/sm90_adding_epilogues.cuh"
#include "ops/gemm/sm90_loader.cuh"

template <gemm_form FORM_, gathered_operand GATHER_, typename Epilogue, bool MEMORY_BOUND_ = false,
          bool RELAYS_ = GATHER_ != GATHER_NONE && !MEMORY_BOUND_>
struct dense_op : gemm_op {
  static constexpr gemm_form FORM = FORM_;
  static constexpr gathered_operand GATHER = GATHER_;
  static constexpr bool A_TRANSPOSED = FORM == FORM_TN, B_TRANSPOSED = FORM != FORM_NT;
  static constexpr bool PAIRED = GATHER == GATHER_A && FORM == FORM_NT;  // EPILOGUE_SWIGLU
  static constexpr int COPYING_THREADS = GATHER == GATHER_NONE ? 0 : GATHER_THREADS;
  static constexpr bool ONE_GROUP_A_STEP = true, MEMORY_BOUND = MEMORY_BOUND_, RELAYS = RELAYS_;

  using params = dense_params;
  using epilogue = Epilogue;

  static __device__ void init_own_barriers(gemm_smem &smem) {
    if constexpr (RELAYS) {
      for (mbarrier &barrier : smem.gathered) barrier.init(GATHER_THREADS);
    }
  }

  // The search in `find` would otherwise wait for memory at each of its first steps.
  static __device__ void prefetch_schedule(const params &p) {
    if (p.listed) {
      prefetch_array(p.order.first_slot, p.order.count);
    } else if (p.order.offsets) {
      prefetch_array(p.order.offsets, p.order.count);
    }
  }

  static __device__ bool find_among(const schedule &order, const gemm_problem *problems,
                                    const operand_maps *maps, int slot, work_tile &work) {
    if (!schedule_tile(&order, problems, slot, &work.at)) return false;
    work.out = problems[work.at.problem].out;
    work.maps = &maps[work.at.problem];
    return true;
  }

  static __device__ bool find(const params &p, int slot, work_tile &work) {
    return find_among(p.order, p.listed ? p.listed : &p.single, p.listed ? p.listed_maps : &p.maps,
                      slot, work);
  }

  template <bool B_IS_CODES = false>
  static __device__ void load(gemm_smem &smem, const params &p, int warp) {
    if (warp == 1) {
      if (lane() == 0)
        run_loader<dense_op>(smem, p, B_IS_CODES ? code_line_length(p.b_codes.format) : PANEL);
    } else if constexpr (GATHER != GATHER_NONE) {
      run_gather<dense_op>(smem, p);
    }
  }

  class tile_mma {
    static constexpr int UNIT = height_unit(FORM);
    const int consumer, units;
    const int zero_slices;  // at the start of the first step; see first_line
    const gemm_output &out;
    const bool has_bias;
    pending_float bias[2];

    // Issues the slices from FIRST on, or from a later one if `skipped` says so.
    template <gk_dtype DTYPE, int N, int FIRST = 0, int ROWS>
    static __device__ __forceinline__ void start_slices(accumulator<ROWS> &acc, uint32_t a,
                                                        uint32_t b, bool adds, int skipped) {
      if constexpr (FORM == FORM_TN && N == TILE_M && FIRST + 1 < operand_layout::SLICES) {
        if (skipped > FIRST) return start_slices<DTYPE, N, FIRST + 1>(acc, a, b, adds, skipped);
      }
      constexpr slice_descriptors OF_A({A_TRANSPOSED, PANEL, PANEL, TILE_M});
      constexpr slice_descriptors OF_B({B_TRANSPOSED, PANEL, PANEL, PANEL});
      wgmma_fence();
#pragma unroll
      for (int i = FIRST; i < operand_layout::SLICES; i++) {
        wgmma_ss<DTYPE, N, B_TRANSPOSED, A_TRANSPOSED>(acc, OF_B.at(b, i), OF_A.at(a, i),
                                                       adds || i > FIRST);
      }
      wgmma_commit();
    }

    // Picks the narrowest instruction that covers the tile, among LOW .. HIGH units.
    template <gk_dtype DTYPE, int LOW, int HIGH, int ROWS>
    __device__ __forceinline__ void start_within(accumulator<ROWS> &acc, uint32_t a, uint32_t b,
                                                 bool adds) const {
      if constexpr (LOW == HIGH) {
        start_slices<DTYPE, LOW * UNIT>(acc, a, b, adds, !adds * zero_slices);
      } else if (units <= (LOW + HIGH) / 2) {
        start_within<DTYPE, LOW, (LOW + HIGH) / 2>(acc, a, b, adds);
      } else {
        start_within<DTYPE, (LOW + HIGH) / 2 + 1, HIGH>(acc, a, b, adds);
      }
    }

   public:
    __device__ tile_mma(const params &, const work_tile &work, consumer_warpgroup wg)
        : consumer(wg.consumer),
          units(ceil_div32(work.at.rows, UNIT)),
          zero_slices(FORM == FORM_TN ? uniform(-work.at.k & (PANEL - 1)) / 16 : 0),
          out(work.out),
          has_bias(FORM != FORM_TN && (GATHER == GATHER_NONE || PAIRED) && work.out.bias) {
      if (!has_bias) return;
      int col = first_col(work, wg) + accumulator_row(), end = out.n;
      if (PAIRED) {  // a consumer has PAIR_RUN gates, and then their values
        const int start = accumulator_row() / PAIR_RUN * (out.n / 2);
        col = start + first_col(work, wg) / 2 + accumulator_row() % PAIR_RUN;
        end = start + out.n / 2;
      }
      const int64_t at = int64_t(work.at.group) * work.out.n + col;
      if (col < end) bias[0].request(known_global(out.bias), out.bias_dtype, at);
      if (col + 8 < end) bias[1].request(known_global(out.bias), out.bias_dtype, at + 8);
    }

    template <gk_dtype DTYPE, int ROWS>
    __device__ __forceinline__ void start(accumulator<ROWS> &acc, const stage &from,
                                          bool adds) const {
      start_within<DTYPE, 1, ROWS / UNIT>(acc, shared_address(from.wide),
                                          shared_address(from.narrow[consumer]), adds);
    }

    template <int ROWS>
    __device__ __forceinline__ void finish(accumulator<ROWS> &acc) const {
      if (!has_bias) return;
      const float values[2] = {bias[0].value(out.bias_dtype), bias[1].value(out.bias_dtype)};
#pragma unroll
      for (int i = 0; i < acc.SIZE; i++) acc.at[i] += values[acc.half_of(i)];
    }
  };
};

template <gathered_operand GATHER>
gk_status launch_weight_gradient(queue *q, const dense_params &p) {
  if (p.order.kind.epilogue != EPILOGUE_ADD)
    return launch_gemm<dense_op<FORM_TN, GATHER, overlapped<store_epilogue<false>>>>(q, p);
  return p.stores_by_tma ? launch_gemm<dense_op<FORM_TN, GATHER, adding_by_tma>>(q, p)
                         : launch_gemm<dense_op<FORM_TN, GATHER, adding_by_threads>>(q, p);
}
