// The producer of grouped GEMM on Hopper. For each K step, one thread loads 64 by 64 panels of a
// and b by TMA. Hopper's TMA cannot gather, so where an operand's rows are chosen by index, as an
// expert layer's tokens are, two warps load that operand by cp.async into the same swizzled layout.
#pragma once

#include "ops/gemm/sm90_kernel.cuh"

enum gathered_operand { GATHER_NONE, GATHER_A, GATHER_B };

// ---- By TMA: one thread ----

// In FORM_TN the reduction runs down a group's rows, and must not meet a neighbour's, which may
// hold NaN. So the short step comes first, and its lines before the window (those below 0) are
// zeros.
__device__ inline int first_line(window w, int steps, int step) {
  return w.rows - (steps - step) * PANEL;
}

// Where a box of an operand lies in its map. `across` is its distance from the window's corner
// across K. Boxes may run past the tile there: those sums are never stored.
template <gemm_form FORM, bool IS_B>
__device__ int3 operand_box(const tile &t, int across, int steps, int step) {
  const window w = IS_B ? t.b : t.a;
  if (FORM == FORM_TN) {  // z is the row, and y is out of bounds until the window starts
    int line = first_line(w, steps, step);
    return {w.col + across, min(line, 0), w.row + max(line, 0)};
  }
  if (FORM == FORM_NN && IS_B) return {w.col + across, step * PANEL, t.group};  // y ends with it
  return {step * PANEL, w.row + across, 0};
}

// The blocks of a pair take turns to load a panel for both.
template <typename Op>
__device__ void load_a(stage &to, mbarrier &full, const CUtensorMap *map, const tile &t, int panels,
                       int steps, int step) {
#pragma unroll 1
  for (int panel = cluster_rank(); panel < panels; panel += cluster_size()) {
    int3 at = operand_box<Op::FORM, false>(t, panel * PANEL, steps, step);
    if (cluster_size() > 1) {
      tma_load_multicast(shared_address(to.wide[panel]), full, map, at);
    } else {
      tma_load(shared_address(to.wide[panel]), full, map, at);
    }
  }
}

// Weights that are read once should not push the gathered rows, which every tile reads, out of L2.
// Lines are `length` of TMA's elements long, which is under PANEL if they hold codes. Those
// come in two boxes, as gates and their values do, each at the start of its half of the panel.
template <typename Op>
__device__ void load_b(stage &to, mbarrier &full, const CUtensorMap *map, const tile &t, int n,
                       int length, int steps, int step) {
#pragma unroll
  for (int consumer = 0; consumer < CONSUMERS; consumer++) {
    int across = (cluster_rank() * CONSUMERS + consumer) * (Op::PAIRED ? PAIR_RUN : PANEL);
    int3 at = operand_box<Op::FORM, true>(t, across, steps, step);
    if (length != PANEL) at.x = unsigned(at.x) / PANEL * length;
    uint32_t address = shared_address(to.narrow[consumer]);
    constexpr auto load = Op::MEMORY_BOUND ? tma_load_evict_first : tma_load;
    load(address, full, map, at);
    if (!Op::PAIRED && length == PANEL) continue;
    at.y += Op::PAIRED ? n / 2 : PAIR_RUN;
    load(address + PAIR_RUN * LINE_BYTES, full, map, at);
  }
}

template <typename Op>
__device__ void run_loader(gemm_smem &smem, const dense_params &p, int b_length) {
  ring_position<WORK_TILES> work_tiles;
  ring_position<STAGES> place;
  const operand_maps *acquired = nullptr;
  for (;;) {
    const int index = next_work_tile(smem, work_tiles);
    const work_tile &work = smem.work_tiles[index];
    const operand_maps *maps = work.maps;
    const tile t = work.at;
    const int steps = work.steps, n = work.out.n;
    const int a_panels = Op::GATHER == GATHER_A ? 0 : ceil_div32(t.rows, PANEL);
    const int b_panels = Op::GATHER == GATHER_B ? 0 : CONSUMERS;
    if (steps == 0) return;
    if (p.listed && maps != acquired) {
      fence_tensormap_acquire(&maps->a);
      fence_tensormap_acquire(&maps->b);
      acquired = maps;
    }
#pragma unroll 1
    for (int step = 0; step < steps; step++, place.advance()) {
      if (cluster_rank() == 0) ask_for_work_if_due(smem, steps, step);
      stage &to = empty_stage(smem, place);
      mbarrier &full = smem.stage_ring.full[place.index()];
      full.arrive_expect_tx(a_panels * PANEL_BYTES + b_panels * PANEL * 2 * b_length);
      if (b_panels > 0) load_b<Op>(to, full, &maps->b, t, n, b_length, steps, step);
      load_a<Op>(to, full, &maps->a, t, a_panels, steps, step);
    }
    smem.work_ring.empty[index].arrive_remote(0, WARP);  // for its whole warp
  }
}

// ---- Gathered rows, by cp.async: two warps ----

constexpr int GATHER_THREADS = 2 * WARP;

// Eight threads copy a line, so a thread has one chunk of every eighth line. While the tensor cores
// run, other instructions issue slowly, and these two warps set the pace unless a copy takes only
// about two of them.
constexpr int GATHER_PASS = GATHER_THREADS / 8, PANEL_CHUNKS = PANEL / GATHER_PASS;

__device__ inline int own_line() {
  return threadIdx.x % GATHER_THREADS / 8;
}

// Outside the window, any valid row will do.
__device__ inline uint32_t stored_row(const matrix &x, window w, int line) {
  return unsigned(line) < unsigned(w.rows) ? __ldg(x.gather + w.row + line) : 0;
}

// The address of a thread's chunk in any row, for the panel from a column on. The empty asm
// statements hide where values come from: the compiler would otherwise take them apart or widen
// them, and spend two or three instructions on each address.
struct chunk_source {
  int col;
  const char *in_row_0;
  mutable uint32_t pitch;

  __device__ chunk_source(const matrix &x, int first_col)
      : col(first_col + lane() % 8 * 8),
        in_row_0(static_cast<const char *>(x.data) + col * int64_t(2)),
        pitch(uint32_t(x.pitch) * 2) {
    asm volatile("" : "+l"(in_row_0));
  }

  __device__ const char *in_row(uint32_t row) const {
    asm volatile("" : "+r"(row), "+r"(pitch));
    return in_row_0 + uint64_t(row) * pitch;
  }
};

// Where a thread's `i`th chunk goes in consecutive panels.
__device__ inline uint32_t chunk_target(const void *panels, int i) {
  return shared_address(panels) + swizzled(own_line(), lane() % 8) + i * GATHER_PASS * LINE_BYTES;
}

// A copy is slow to let go of its address register, and the compiler would use one for them all.
// This use after the last copy never happens, but gives each address its own.
template <int COUNT>
__device__ void keep_addresses(const matrix &x, const char *const (&from)[COUNT]) {
  if (x.cols >= 0) return;
#pragma unroll
  for (const char *address : from) prefetch_l2(address);
}

// The gathered rows are the output's: the same ones in every step. With SPARES_L2, the spare lines
// of the last panel are not read, which costs an instruction for each copy.
template <bool SPARES_L2>
__device__ void gather_output_rows(gemm_smem &smem, ring_position<STAGES> &place, const matrix &x,
                                   window w, int steps) {
  constexpr int COUNT = TILE_M / GATHER_PASS;
  uint32_t row[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; i++) row[i] = stored_row(x, w, own_line() + i * GATHER_PASS);
    // The spare lines of the last panel repeat earlier ones, one for each instruction of a warp. If
    // all took the same row, every SM would queue for one slice of L2.
#pragma unroll
  for (int i = SPARES_L2 ? 0 : COUNT - 1; i > 0; i--) {
    const uint32_t earlier = __shfl_sync(ALL_LANES, row[max(i - PANEL_CHUNKS, 0)], 0);
    if (i * GATHER_PASS >= w.rows - own_line()) row[i] = earlier;
  }
#pragma unroll 1
  for (int step = 0; step < steps; step++, place.advance()) {
    const chunk_source source(x, step * PANEL);
    const uint32_t to = chunk_target(empty_stage(smem, place).wide, 0);
#pragma unroll
    for (int first = 0; first < COUNT; first += PANEL_CHUNKS) {
      if (first * GATHER_PASS >= w.rows) break;
      const char *from[PANEL_CHUNKS];
#pragma unroll
      for (int i = 0; i < PANEL_CHUNKS; i++) from[i] = source.in_row(row[first + i]);
#pragma unroll
      for (int i = 0; i < PANEL_CHUNKS; i++) {
        const bool is_spare = SPARES_L2 && (first + i) * GATHER_PASS >= w.rows - own_line();
        cp_async_zfill(to + (first + i) * GATHER_PASS * LINE_BYTES, from[i],
                       source.col < x.cols && !is_spare);
      }
      keep_addresses(x, from);
    }
    smem.stage_ring.full[place.index()].cp_async_arrive();
  }
}

// The gathered rows are the reduction: new ones in every step, looked up a step ahead. Rows outside
// the window, and columns from `end` on, become zeros.
template <gathered_operand GATHER>
__device__ void gather_reduction(gemm_smem &smem, ring_position<STAGES> &place, const matrix &x,
                                 window w, int end, int steps) {
  constexpr int PANELS = GATHER == GATHER_A ? TILE_M / PANEL : CONSUMERS;
  // Each lane looks up one of its warp's 32 lines, for the eight that copy it.
  const int lane_line = lane() / 4 * GATHER_PASS + own_line() / 4 * 4 + lane() % 4;
  const chunk_source source(x, w.col);
  uint32_t lane_row = stored_row(x, w, first_line(w, steps, 0) + lane_line);
#pragma unroll 1
  for (int step = 0; step < steps; step++, place.advance()) {
    const char *from[PANEL_CHUNKS];
#pragma unroll
    for (int i = 0; i < PANEL_CHUNKS; i++)
      from[i] = source.in_row(__shfl_sync(ALL_LANES, lane_row, i * 4 + lane() / 8));
    const int first = first_line(w, steps, step);
    stage &to = empty_stage(smem, place);
    lane_row = stored_row(x, w, first + PANEL + lane_line);
    auto copy_all = [&](bool whole) {
#pragma unroll
      for (int i = 0; i < PANEL_CHUNKS; i++) {
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
          const bool present = (whole || first + own_line() + i * GATHER_PASS >= 0) &&
                               source.col + panel * PANEL < end;
          cp_async_zfill(chunk_target(GATHER == GATHER_A ? to.wide[0] : to.narrow[0],
                                      panel * PANEL_CHUNKS + i),
                         from[i] + panel * LINE_BYTES, present);
        }
      }
    };
    first >= 0 ? copy_all(true) : copy_all(false);  // whole steps need no test for each line
    keep_addresses(x, from);
    smem.stage_ring.full[place.index()].cp_async_arrive();
  }
}

template <typename Op, bool SPARES_L2>
__device__ void run_gather(gemm_smem &smem, const dense_params &p) {
  ring_position<WORK_TILES> work_tiles;
  ring_position<STAGES> place;
  for (;;) {
    const int index = next_work_tile(smem, work_tiles);
    const work_tile &work = smem.work_tiles[index];
    window w = Op::GATHER == GATHER_A ? work.at.a : work.at.b;
    if (work.steps == 0) return;
    if (Op::GATHER == GATHER_B) {
      w.col += cluster_rank() * TILE_N;
      gather_reduction<GATHER_B>(smem, place, p.single.b, w, p.single.b.cols, work.steps);
    } else if (Op::A_TRANSPOSED) {
      gather_reduction<GATHER_A>(smem, place, p.single.a, w, w.col + work.at.rows, work.steps);
    } else {
      gather_output_rows<SPARES_L2>(smem, place, p.single.a, w, work.steps);
    }
    release_work_tile(smem, index);
  }
}
