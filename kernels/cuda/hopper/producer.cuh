// The producer warpgroup of the tile pipeline: the scheduler, and the loaders of the operands.
#pragma once

#include "cuda/hopper/gather.cuh"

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

// Where a box of an operand lies in its map. `across` is its distance from the window's corner
// across the reduction. Boxes may run past the tile there: those sums are never stored.
template <product_form FORM, bool IS_B>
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
template <typename V>
__device__ void load_a(stage &to, mbarrier &landed, const CUtensorMap *map, const tile &t,
                       int panels, int steps, int step) {
#pragma unroll 1
  for (int panel = cluster_rank(); panel < panels; panel += cluster_size()) {
    int3 at = operand_box<V::FORM, false>(t, panel * PANEL, steps, step);
    if (cluster_size() > 1) {
      load_box_for_pair(shared_address(to.a[panel]), landed, map, at);
    } else {
      load_box(shared_address(to.a[panel]), landed, map, at);
    }
  }
}

template <typename V>
__device__ void load_b(stage &to, mbarrier &landed, const CUtensorMap *map, const tile &t, int n,
                       int steps, int step) {
  constexpr bool PAIRED = V::EPILOGUE == EPILOGUE_SWIGLU;
#pragma unroll
  for (int consumer = 0; consumer < CONSUMERS; consumer++) {
    int across = (cluster_rank() * CONSUMERS + consumer) * (PAIRED ? PAIR_RUN : PANEL);
    int3 at = operand_box<V::FORM, true>(t, across, steps, step);
    uint32_t address = shared_address(to.b[consumer]);
    load_box(address, landed, map, at);
    if (PAIRED) load_box(address + PAIR_RUN * LINE_BYTES, landed, map, {at.x, at.y + n / 2, at.z});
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
    const tile t = j.at;
    const int steps = j.steps, n = j.out.n;
    const int a_panels = V::GATHER == GATHER_A ? 0 : parts_of(t.rows, PANEL);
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
      if (b_panels > 0) load_b<V>(to, landed, &maps->b, t, n, steps, step);
      load_a<V>(to, landed, &maps->a, t, a_panels, steps, step);
    }
    shared.job_done[index].arrive_in(0);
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
