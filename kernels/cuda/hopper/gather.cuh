// The tile pipeline's row gather, by cp.async. TMA has none.
#pragma once

#include "cuda/hopper/dense_loader.cuh"

constexpr int GATHER_THREADS = 2 * WARP;

// Eight threads copy a line, so the two warps copy eight lines at a time, and a thread has one
// chunk of every eighth line. Each lane looks up one of its warp's 32 lines of a panel for all the
// others.
constexpr int GATHER_PASS = GATHER_THREADS / 8;

// The stored row of this lane's line in the panel from line `first` on. Outside the window
// any valid row will do.
__device__ inline int look_up_row(const matrix &x, window w, int first) {
  int line = first + lane() / 4 * GATHER_PASS + threadIdx.x / WARP % 2 * 4 + lane() % 4;
  return unsigned(line) < unsigned(w.rows) ? __ldg(x.gather + w.row + line) : 0;
}

// A thread's chunks of one panel.
struct gathered_chunks {
  static constexpr int COUNT = PANEL / GATHER_PASS;
  const char *from[COUNT];
  int col;

  // What its own line `i` has in `lane_value`, which holds a value for each of the warp's lines.
  static __device__ int of_line(int i, int lane_value) {
    return __shfl_sync(ALL_LANES, lane_value, i * 4 + lane() / 8);
  }

  __device__ void aim(const matrix &x, int lane_row, int first_col) {
    col = first_col + lane() % 8 * 8;
    const char *first = static_cast<const char *>(x.data) + col * int64_t(2);
    asm("" : "+l"(first));  // or the compiler takes it apart, and adds the parts to every address
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      from[i] = first + uint64_t(uint32_t(of_line(i, lane_row))) * (uint32_t(x.pitch) * 2);
    }
  }

  // Copies chunk `i` of the panel that lies `right` panels further on, or writes zeros.
  __device__ void copy(const void *first_panel, int i, int right, bool present) const {
    uint32_t to =
        shared_address(first_panel) + swizzled(threadIdx.x % GATHER_THREADS / 8, lane() % 8);
    copy_async_or_zero(to + right * PANEL_BYTES + i * GATHER_PASS * LINE_BYTES,
                       from[i] + right * LINE_BYTES, present);
  }

  // A copy is slow to let go of its address register, and the compiler would use one for them all.
  // This use after the last copy never happens, but gives each address its own.
  __device__ void keep_addresses(const matrix &x) const {
    if (x.cols >= 0) return;
#pragma unroll
    for (const char *address : from) prefetch_to_l2(address);
  }
};

// The gathered rows are the output's: the same ones in every step.
__device__ inline void gather_output_rows(pipeline &shared, ring<STAGES> &place, const matrix &x,
                                          window w, int steps) {
  const int4 rows = {look_up_row(x, w, 0), look_up_row(x, w, PANEL), look_up_row(x, w, 2 * PANEL),
                     look_up_row(x, w, 3 * PANEL)};
#pragma unroll 1
  for (int step = 0; step < steps; step++, place.advance()) {
    stage &to = empty_stage(shared, place);
#pragma unroll 1
    for (int panel = 0; panel * PANEL < w.rows; panel++) {
      gathered_chunks chunks;
      chunks.aim(x,
                 panel == 0   ? rows.x
                 : panel == 1 ? rows.y
                 : panel == 2 ? rows.z
                              : rows.w,
                 step * PANEL);
#pragma unroll
      for (int i = 0; i < chunks.COUNT; i++) chunks.copy(to.wide[panel], i, 0, chunks.col < x.cols);
      chunks.keep_addresses(x);
    }
    shared.loaded[place.index()].arrive_after_copies();
  }
}

// The gathered rows are the reduction: new ones in every step, looked up a step ahead. Rows outside
// the window, and columns from `end` on, become zeros.
template <gathered_operand GATHER>
__device__ void gather_reduction(pipeline &shared, ring<STAGES> &place, const matrix &x, window w,
                                 int end, int steps) {
  constexpr int PANELS = GATHER == GATHER_A ? TILE_HEIGHT / PANEL : CONSUMERS;
  const int own_line = threadIdx.x % GATHER_THREADS / 8;
  int row = look_up_row(x, w, first_line(w, steps, 0));
#pragma unroll 1
  for (int step = 0; step < steps; step++, place.advance()) {
    gathered_chunks chunks;
    chunks.aim(x, row, w.col);
    const int first = first_line(w, steps, step);
    stage &to = empty_stage(shared, place);
    row = look_up_row(x, w, first + PANEL);
#pragma unroll
    for (int i = 0; i < chunks.COUNT; i++) {
#pragma unroll
      for (int panel = 0; panel < PANELS; panel++) {
        chunks.copy(GATHER == GATHER_A ? to.wide[0] : to.narrow[0], i, panel,
                    first + own_line + i * GATHER_PASS >= 0 && chunks.col + panel * PANEL < end);
      }
    }
    chunks.keep_addresses(x);
    shared.loaded[place.index()].arrive_after_copies();
  }
}

template <typename Op>
__device__ void run_gather(pipeline &shared, const dense_plan &p) {
  ring<JOBS> jobs;
  ring<STAGES> place;
  for (;;) {
    const int index = next_job(shared, jobs);
    const job &j = shared.jobs[index];
    window w = Op::GATHER == GATHER_A ? j.at.a : j.at.b;
    if (j.steps == 0) return;
    if (Op::GATHER == GATHER_B) {
      w.col += cluster_rank() * BLOCK_WIDTH;
      gather_reduction<GATHER_B>(shared, place, p.single.b, w, p.single.b.cols, j.steps);
    } else if (Op::A_TRANSPOSED) {
      gather_reduction<GATHER_A>(shared, place, p.single.a, w, w.col + j.at.rows, j.steps);
    } else {
      gather_output_rows(shared, place, p.single.a, w, j.steps);
    }
    release_job(shared, index);
  }
}
