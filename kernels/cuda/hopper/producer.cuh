// The producer warpgroup of the tile pipeline: the scheduler, and the loaders of the operands.
#pragma once

#include "cuda/hopper/pipeline.cuh"

// ---- The scheduler: one thread of the cluster ----

// A tile is claimed this many steps before the loader needs it: soon enough to hide the search for
// it, and late enough that a cluster about to finish takes the next one.
constexpr int CLAIM_AHEAD = 8;

// Each cluster starts with the slot of its own number. Every slot leads to one claim, so the last
// claim of the launch wraps the counter back to 0.
__device__ inline int claim_slot(const plan &p) {
  return int(gridDim.x / cluster_size() + atomicInc(p.counter, unsigned(p.order.slots) - 1));
}

// Fills in the job of the first slot, from `slot` on, that holds a tile.
__device__ inline void find_job(const plan &p, int slot, job &j) {
  const product *products = p.listed ? p.listed : &p.single;
  j.steps = 0;
  for (; slot < p.order.slots; slot = claim_slot(p)) {
    if (!schedule_tile(&p.order, products, slot, &j.at)) continue;
    j.out = products[j.at.product].out;
    j.maps = p.listed ? &p.listed_maps[j.at.product] : &p.maps;
    j.steps = max(parts_of(j.at.depth, PANEL), 1);  // an empty group multiplies one step of zeros
    return;
  }
}

__device__ inline void post_job(pipeline &shared, int index) {
  shared.job_posted[index].arrive();
  if (cluster_size() == 1) return;
  char *bytes = reinterpret_cast<char *>(&shared.jobs[index]);
#pragma unroll
  for (size_t at = 0; at < sizeof(job); at += sizeof(uint4)) {
    uint4 word;
    memcpy(&word, __builtin_assume_aligned(bytes + at, sizeof word), sizeof word);
    store_in_block(bytes + at, 1, word);
  }
  shared.job_posted[index].publish_in(1);
}

__device__ inline void run_scheduler(pipeline &shared, const plan &p) {
  ring<JOBS> place;
  int slot = blockIdx.x / cluster_size();
  for (int parity = 0;; parity ^= 1) {
    job &j = shared.jobs[place.index()];
    shared.job_done[place.index()].wait(place.parity() ^ 1);
    find_job(p, slot, j);
    post_job(shared, place.index());
    if (j.steps == 0) return;
    place.advance();
    shared.job_wanted.wait(parity);
    slot = claim_slot(p);
  }
}

// ---- The TMA loader: one thread of each block ----

// The coordinates of `LINES` lines from `line` on in a window, for a map made by encode_matrix. The
// lines past the window's own fall outside the map's second axis, and so arrive as zeros.
template <int LINES>
__device__ int3 box_at(window w, int line, int col) {
  int own = min(max(w.rows - line, 0), LINES);
  return {w.col + col, LINES - own, w.row + line + own};
}

template <bool TRANSPOSED>
__device__ int3 panel_at(window w, int panel, int step) {
  return box_at<PANEL>(w, (TRANSPOSED ? step : panel) * PANEL, (TRANSPOSED ? panel : step) * PANEL);
}

// The blocks of a pair take turns to load a panel for both.
template <typename V>
__device__ void load_a(stage &to, mbarrier &landed, const CUtensorMap *map, window w, int panels,
                       int step) {
#pragma unroll 1
  for (int panel = cluster_rank(); panel < panels; panel += cluster_size()) {
    int3 at = panel_at<V::A_TRANSPOSED>(w, panel, step);
    if (cluster_size() > 1) {
      load_box_for_pair(shared_address(to.a[panel]), landed, map, at);
    } else {
      load_box(shared_address(to.a[panel]), landed, map, at);
    }
  }
}

template <typename V>
__device__ void load_b(stage &to, mbarrier &landed, const CUtensorMap *map, window w, int n,
                       int step) {
#pragma unroll
  for (int consumer = 0; consumer < CONSUMERS; consumer++) {
    int panel = cluster_rank() * CONSUMERS + consumer;
    uint32_t address = shared_address(to.b[consumer]);
    if (V::EPILOGUE == EPILOGUE_SWIGLU) {
      int3 gates = box_at<PAIR_RUN>(w, panel * PAIR_RUN, step * PANEL);
      load_box(address, landed, map, gates);
      load_box(address + PAIR_RUN * LINE_BYTES, landed, map, {gates.x, gates.y, gates.z + n / 2});
    } else {
      load_box(address, landed, map, panel_at<V::B_TRANSPOSED>(w, panel, step));
    }
  }
}

template <typename V>
__device__ void run_loader(pipeline &shared, const plan &p) {
  ring<JOBS> jobs;
  ring<STAGES> place;
  const operand_maps *acquired = nullptr;
  for (;;) {
    const int index = next_job(shared, jobs);
    const job &j = shared.jobs[index];
    const operand_maps *maps = j.maps;
    const window a = j.at.a, b = j.at.b;
    const int steps = j.steps, n = j.out.n;
    const int a_panels = V::GATHER == GATHER_A ? 0 : parts_of(j.at.rows, PANEL);
    const int b_panels = V::GATHER == GATHER_B ? 0 : CONSUMERS;
    if (steps == 0) return;
    if (p.listed && maps != acquired) {
      acquire_map(&maps->a);
      acquire_map(&maps->b);
      acquired = maps;
    }
#pragma unroll 1
    for (int step = 0; step < steps; step++, place.advance()) {
      if (step == max(steps - CLAIM_AHEAD, 0) && cluster_rank() == 0) shared.job_wanted.arrive();
      stage &to = empty_stage(shared, place);
      mbarrier &landed = shared.loaded[place.index()];
      landed.arrive_expecting((a_panels + b_panels) * PANEL_BYTES);
      if (b_panels > 0) load_b<V>(to, landed, &maps->b, b, n, step);
      load_a<V>(to, landed, &maps->a, a, a_panels, step);
    }
    shared.job_done[index].arrive_in(0);
  }
}

// ---- The row gather: two warps of each block. TMA has none. ----

// Eight threads copy a line, so a thread has one chunk of every GATHER_PASS-th line.
constexpr int GATHER_PASS = GATHER_THREADS / 8;

// A thread's share of LINES lines: which stored rows they are.
template <int LINES>
struct gathered_lines {
  static constexpr int COUNT = LINES / GATHER_PASS;
  int row[COUNT];  // -1 past the window

  static __device__ int first_line() { return threadIdx.x % GATHER_THREADS / 8; }
  static __device__ int chunk() { return threadIdx.x % 8; }

  __device__ void look_up(const matrix &x, window w, int line) {
    const int32_t *gather = x.gather + w.row + line + first_line();
    int own = w.rows - line - first_line();
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      row[i] = i * GATHER_PASS < own ? __ldg(gather + i * GATHER_PASS) : -1;
    }
  }

  // Lines past the window are zeroed if they are part of the reduction, and else left alone.
  template <bool ZERO_REST>
  __device__ void copy(const void *panels, const matrix &x, int col) const {
    col += chunk() * 8;
    const int bytes = col < x.cols ? 16 : 0;
    const char *from = static_cast<const char *>(x.data) + (bytes ? col : 0) * int64_t(2);
    const uint32_t pitch = uint32_t(x.pitch) * 2;
    const uint32_t to = shared_address(panels) + swizzled(first_line(), chunk());
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      uint32_t line = to + i * GATHER_PASS * LINE_BYTES;
      if (ZERO_REST) {
        copy_async(line, row_address(from, max(row[i], 0), pitch), row[i] < 0 ? 0 : bytes);
      } else if (row[i] >= 0) {
        copy_async(line, row_address(from, row[i], pitch), bytes);
      }
    }
  }

  // In PTX, or the compiler would keep every row's 64-bit offset in registers.
  static __device__ const void *row_address(const void *first, uint32_t row, uint32_t pitch) {
    const void *address;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(pitch), "l"(first));
    return address;
  }
};

// The gathered rows are the output's: the same ones in every step.
__device__ inline void gather_output_rows(pipeline &shared, ring<STAGES> &place, const matrix &x,
                                          window w, int steps) {
  gathered_lines<TILE_HEIGHT> lines;
  lines.look_up(x, w, 0);
#pragma unroll 1
  for (int step = 0; step < steps; step++, place.advance()) {
    lines.copy<false>(empty_stage(shared, place).a, x, step * PANEL);
    shared.loaded[place.index()].arrive_after_copies();
  }
}

// The gathered rows are the reduction: new ones in every step, looked up a step ahead.
template <gathered_operand GATHER>
__device__ void gather_reduction(pipeline &shared, ring<STAGES> &place, const matrix &x, window w,
                                 int panels, int steps) {
  gathered_lines<PANEL> lines, next;
  next.look_up(x, w, 0);
#pragma unroll 1
  for (int step = 0; step < steps; step++, place.advance()) {
    lines = next;
    next.look_up(x, w, (step + 1) * PANEL);
    stage &to = empty_stage(shared, place);
#pragma unroll 1
    for (int panel = 0; panel < panels; panel++) {
      lines.copy<true>(GATHER == GATHER_A ? to.a[panel] : to.b[panel], x, w.col + panel * PANEL);
    }
    shared.loaded[place.index()].arrive_after_copies();
  }
}

template <typename V>
__device__ void run_gather(pipeline &shared, const plan &p) {
  ring<JOBS> jobs;
  ring<STAGES> place;
  for (;;) {
    const int index = next_job(shared, jobs);
    const job &j = shared.jobs[index];
    window w = V::GATHER == GATHER_A ? j.at.a : j.at.b;
    if (j.steps == 0) return;
    if (V::GATHER == GATHER_B) {
      w.col += cluster_rank() * BLOCK_WIDTH;
      gather_reduction<GATHER_B>(shared, place, p.single.b, w, CONSUMERS, j.steps);
    } else if (V::A_TRANSPOSED) {
      gather_reduction<GATHER_A>(shared, place, p.single.a, w, parts_of(j.at.rows, PANEL), j.steps);
    } else {
      gather_output_rows(shared, place, p.single.a, w, j.steps);
    }
    release_job(shared, index);
  }
}

template <typename V>
__device__ void run_producer(pipeline &shared, const plan &p) {
  int warp = threadIdx.x / WARP;
  if (warp == 0) {
    if (lane() == 0 && cluster_rank() == 0) run_scheduler(shared, p);
  } else if (warp == 1) {
    if (lane() == 0) run_loader<V>(shared, p);
  } else if constexpr (V::GATHER != GATHER_NONE) {
    run_gather<V>(shared, p);
  }
}
