// The producer of grouped GEMM on Hopper. For each K step, one thread loads 64 by 64 panels of a
// and b by TMA. Hopper's TMA cannot gather, so where an operand's rows are chosen by index, as an
// expert layer's tokens are, two warps load that operand by cp.async into the same swizzled layout.
//
// Nor can cp.async multicast. So each block of a pair gathers half of a, and TMA relays that half
// from its shared memory to the other's.
#pragma once

#include "ops/gemm/sm90_kernel.cuh"

enum gathered_operand { GATHER_NONE, GATHER_A, GATHER_B };

constexpr int GATHER_THREADS = 2 * WARP;

// The lines of a stage's `wide` operand that block `rank` gathers.
struct gathered_lines {
  int first, count;

  __device__ gathered_lines(const tile &t, int rank) {
    const int share = cluster_size() == 1 ? t.rows : ceil_div32(t.rows, 16) * 8;
    first = rank * share;
    count = max(min(t.rows - first, share), 0);
  }
};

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

// Hands this block's gathered lines of a stage to its own consumers and to the other block's. The
// loader calls it one step late, when they have mostly landed.
struct pending_relay {
  ring_position<STAGES> place;
  int offset = 0, bytes = -1;

  __device__ void finish(gemm_smem &smem) const {
    if (bytes < 0) return;
    mbarrier &full = smem.stage_ring.full[place.index()];
    smem.gathered[place.index()].wait(place.parity());
    fence_proxy_async();
    if (bytes > 0)
      tma_copy_to_block(cluster_rank() ^ 1, smem.stages[place.index()].wide[0] + offset, full,
                        bytes);
    full.arrive_remote(cluster_rank(), GATHER_THREADS);
  }
};

template <typename Op>
__device__ void run_loader(gemm_smem &smem, const dense_params &p, int b_length) {
  ring_position<WORK_TILES> work_tiles;
  ring_position<STAGES> place;
  const operand_maps *acquired = nullptr;
  pending_relay relay;
  for (;;) {
    const int index = next_work_tile(smem, work_tiles);
    const work_tile &work = smem.work_tiles[index];
    const operand_maps *maps = work.maps;
    const tile t = work.at;
    const int steps = work.steps, n = work.out.n;
    const int a_panels = Op::GATHER == GATHER_A ? 0 : ceil_div32(t.rows, PANEL);
    const int b_panels = Op::GATHER == GATHER_B ? 0 : CONSUMERS;
    if (steps == 0) return relay.finish(smem);
    const gathered_lines own(t, cluster_rank()), other(t, cluster_rank() ^ 1);
    const bool is_shared = Op::GATHER == GATHER_A && cluster_size() > 1;
    const int bytes = a_panels * PANEL_BYTES + b_panels * PANEL * 2 * b_length +
                      (is_shared ? other.count * LINE_BYTES : 0);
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
      full.arrive_expect_tx(bytes);
      if (b_panels > 0) load_b<Op>(to, full, &maps->b, t, n, b_length, steps, step);
      load_a<Op>(to, full, &maps->a, t, a_panels, steps, step);
      if (!Op::RELAYS) continue;
      relay.finish(smem);
      relay = {place, own.first * LINE_BYTES, is_shared ? own.count * LINE_BYTES : 0};
    }
    smem.work_ring.empty[index].arrive_remote(0, WARP);  // for its whole warp
  }
}

// ---- Gathered rows, by cp.async: two warps ----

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

// Where a thread's first chunk goes in a stage.
__device__ inline uint32_t chunk_target(const stage &to) {
  return shared_address(&to) + swizzled(own_line(), lane() % 8);
}

// A copy is slow to let go of its address register, and the compiler would use one for them all.
// This use after the last copy never happens, but gives each address its own.
template <int COUNT>
__device__ void keep_addresses(const matrix &x, const char *const (&from)[COUNT]) {
  if (x.cols >= 0) return;
#pragma unroll
  for (const char *address : from) prefetch_l2(address);
}

// The gathered rows are the output's: the same ones in every step. Only the last panel has a test
// for each line. The lines after it hold anything, and their sums are never stored.
__device__ inline void gather_output_rows(gemm_smem &smem, ring_position<STAGES> &place,
                                          mbarrier *landed, const matrix &x, window w,
                                          gathered_lines lines, int steps) {
  constexpr int COUNT = TILE_M / GATHER_PASS;
  w = {w.row + lines.first, 0, uniform(lines.count)};
  uint32_t row[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; i++) row[i] = stored_row(x, w, own_line() + i * GATHER_PASS);
#pragma unroll 1
  for (int step = 0; step < steps; step++, place.advance()) {
    const chunk_source source(x, step * PANEL);
    const uint32_t to = chunk_target(empty_stage(smem, place)) + lines.first * LINE_BYTES;
#pragma unroll
    for (int first = 0; first < COUNT; first += PANEL_CHUNKS) {
      const int left = w.rows - first * GATHER_PASS;
      if (left <= 0) break;
      const char *from[PANEL_CHUNKS];
#pragma unroll
      for (int i = 0; i < PANEL_CHUNKS; i++) from[i] = source.in_row(row[first + i]);
      const auto copy_all = [&](bool whole) {
#pragma unroll
        for (int i = 0; i < PANEL_CHUNKS; i++) {
          if (!whole && i * GATHER_PASS >= left - own_line()) continue;
          cp_async_zfill(to + (first + i) * GATHER_PASS * LINE_BYTES, from[i], source.col < x.cols);
        }
      };
      left >= PANEL ? copy_all(true) : copy_all(false);
      keep_addresses(x, from);
    }
    landed[place.index()].cp_async_arrive();
  }
}

// The gathered rows are the reduction: new ones in every step, looked up a step ahead. Rows outside
// the window, and columns from `end` on, become zeros. The panels lie at `offset` in a stage.
template <int PANELS>
__device__ void gather_reduction(gemm_smem &smem, ring_position<STAGES> &place, int offset,
                                 const matrix &x, window w, int end, int steps) {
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
    const uint32_t to = chunk_target(empty_stage(smem, place)) + offset;
    lane_row = stored_row(x, w, first + PANEL + lane_line);
    auto copy_all = [&](bool whole) {
#pragma unroll
      for (int i = 0; i < PANEL_CHUNKS; i++) {
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
          const bool present = (whole || first + own_line() + i * GATHER_PASS >= 0) &&
                               source.col + panel * PANEL < end;
          cp_async_zfill(to + panel * PANEL_BYTES + i * GATHER_PASS * LINE_BYTES,
                         from[i] + panel * LINE_BYTES, present);
        }
      }
    };
    first >= 0 ? copy_all(true) : copy_all(false);  // whole steps need no test for each line
    keep_addresses(x, from);
    smem.gathered[place.index()].cp_async_arrive();
  }
}

template <typename Op>
__device__ void run_gather(gemm_smem &smem, const dense_params &p) {
  ring_position<WORK_TILES> work_tiles;
  ring_position<STAGES> place;
  const matrix &x = Op::GATHER == GATHER_A ? p.single.a : p.single.b;
  for (;;) {
    const int index = next_work_tile(smem, work_tiles);
    const work_tile &work = smem.work_tiles[index];
    const int steps = work.steps;
    if (steps == 0) return;
    window w = Op::GATHER == GATHER_A ? work.at.a : work.at.b;
    if (Op::GATHER == GATHER_B) {
      w.col += cluster_rank() * TILE_N;
      gather_reduction<CONSUMERS>(smem, place, offsetof(stage, narrow), x, w, x.cols, steps);
    } else if (Op::A_TRANSPOSED) {
      gather_reduction<TILE_M / PANEL>(smem, place, 0, x, w, w.col + work.at.rows, steps);
    } else {
      gather_output_rows(smem, place, Op::RELAYS ? smem.gathered : smem.stage_ring.full, x, w,
                         gathered_lines(work.at, cluster_rank()), steps);
    }
    release_work_tile(smem, index);
  }
}
