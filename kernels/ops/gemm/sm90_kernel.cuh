// The sm90 GEMM kernel: persistent and warp-specialised, with TMA and wgmma.
//
//   tile scheduler --work tiles--> loaders --4 stages--> 2 consumer warpgroups --> epilogue
//
// Each SM runs one thread block. Its producer warpgroup schedules and loads, and its two consumer
// warpgroups cooperate on one output tile, 64 elements of K at a time. Tiles differ in cost, so
// clusters claim them from an atomic counter; a tile's bits do not depend on who computes it.
//
// Grouped GEMM (sm90_dense.cuh) and block-sparse GEMM (../sparse_matmul/sm90.cu) each supply an Op,
// which derives from gemm_op:
//
//   params              the kernel's parameters, derived from gemm_params
//   prefetch_schedule   called by every thread, before the first tile is sought
//   find                the tile in a slot
//   load                run by warps 1 to 3; one thread of warp 1 announces all that TMA loads
//   COPYING_THREADS     how many threads load by cp.async
//   RELAYS              whether those threads report to the loader thread, which spares the
//                       consumers a proxy fence
//   tile_mma            issues the wgmmas of one K step
//   ONE_GROUP_A_STEP    whether it commits them as one; only then can two steps be in flight
//   MEMORY_BOUND        if so, a step frees its stage without waiting for the next one's loads,
//                       which idles the tensor cores but keeps more loads in flight
//   DEQUANTIZES         if so, a fourth warpgroup runs `dequantize` between loaders and consumers
//   HEIGHT              of the tallest tile
//   epilogue            called around each step and each tile; see sm90_overlapped_epilogue.cuh
//
// The FP8 GEMM (sm90_fp8.cu) keeps the scheduler and the roles, and replaces all of gemm_op.
#pragma once

#include "ops/gemm/sm90_params.cuh"

constexpr int STAGES = 4, WORK_TILES = 4;

// One tile of a cluster, as the scheduler hands it to the other roles.
struct alignas(16) work_tile {
  gemm_output out;  // of a dense GEMM
  const operand_maps *maps;
  tile at;
  int steps;  // along K; 0 ends the kernel
};

// One K step of both operands. `wide` is wgmma's N side, and `narrow` its M side of 64 rows.
struct stage {
  unsigned char wide[TILE_M / PANEL][PANEL_BYTES], narrow[CONSUMERS][PANEL_BYTES];
};

using tile_accumulator = accumulator<TILE_M>;

// Half of a consumer's part of the output.
constexpr int STAGED_ROWS = TILE_M / 2;

struct gemm_smem {
  stage stages[STAGES];
  unsigned char staging[CONSUMERS][STAGED_ROWS * LINE_BYTES];
  work_tile work_tiles[WORK_TILES];
  ring<STAGES> stage_ring;
  mbarrier dequantized[STAGES];  // takes the place of `full` for the consumers, if in use
  mbarrier gathered[STAGES];     // this block's copies have landed, if the Op RELAYS
  ring<WORK_TILES> work_ring;    // the whole cluster arrives at the `empty` barriers of block 0
  mbarrier work_wanted;
};

// Waits for the next work tile and returns its index. The warp must release it, unless it is the
// end.
template <typename Smem>
__device__ int next_work_tile(Smem &smem, ring_position<WORK_TILES> &place) {
  smem.work_ring.full[place.index()].wait_acquire(place.parity());
  place.advance();
  return place.previous().index();
}

// The whole warp calls it, once it has read all that it needs. Each lane arrives for itself, since
// racecheck follows no other way of handing a buffer back.
template <typename Smem>
__device__ void release_work_tile(Smem &smem, int index) {
  __syncwarp();  // so that one instruction serves the warp
  smem.work_ring.empty[index].arrive_remote(0);
}

// Waits until the consumers have left a stage.
__device__ inline stage &empty_stage(gemm_smem &smem, ring_position<STAGES> place) {
  smem.stage_ring.wait_empty(place);
  return smem.stages[place.index()];
}

// A tile is handed out this many steps before the loader needs it. In the last waves it is only
// claimed then, so that a cluster about to finish takes it. Before them it is claimed a tile ahead,
// which hides the search for it; except in EPILOGUE_ADD, where that is slower.
constexpr int CLAIM_AHEAD = 8, LATE_WAVES = 3;

// One loader thread of the cluster calls it before each step.
template <typename Smem>
__device__ void ask_for_work_if_due(Smem &smem, int steps, int step) {
  if (step == max(steps - CLAIM_AHEAD, 0)) smem.work_wanted.arrive();
}

// The consumer warpgroup that a thread belongs to.
struct consumer_warpgroup {
  int consumer;

  static __device__ unsigned thread() { return threadIdx.x % WARPGROUP; }

  __device__ void sync() const { named_barrier_sync<WARPGROUP>(1 + consumer); }
};

// ---- The tile scheduler: one thread of a cluster ----

// Each cluster starts with the slot of its own number. Every slot leads to one claim, so the last
// claim of the launch wraps the counter back to 0.
//
// A list with at most two tiles a cluster is too short for claims to tell who is early. Its tiles
// are sorted by cost, so the cheapest of the first round are followed by the dearest of the second.
__device__ inline int claim_slot(const gemm_params &p, int previous) {
  const int clusters = gridDim.x / cluster_size();
  if (p.is_list && p.order.slots <= 2 * clusters) {
    return previous < clusters ? 2 * clusters - 1 - previous : 2 * clusters;
  }
  return int(clusters + atomicInc(p.counter, unsigned(p.order.slots) - 1));
}

// Moves `slot` on to the first one that holds a tile, and fills in its work tile.
template <typename Op>
__device__ void find_work_tile(const typename Op::params &p, int &slot, work_tile &work) {
  work.steps = 0;
  for (; slot < p.order.slots; slot = claim_slot(p, slot)) {
    if (!Op::find(p, slot, work)) continue;
    work.steps = max(ceil_div32(work.at.k, Op::TILE_K), 1);  // no K at all is one step of zeros
    return;
  }
}

template <typename Smem>
__device__ void post_work_tile(Smem &smem, int index) {
  smem.work_ring.full[index].arrive();
  if (cluster_size() == 1) return;
  char *bytes = reinterpret_cast<char *>(&smem.work_tiles[index]);
#pragma unroll
  for (size_t at = 0; at < sizeof(work_tile); at += sizeof(uint4)) {
    uint4 word;
    memcpy(&word, __builtin_assume_aligned(bytes + at, sizeof word), sizeof word);
    st_shared_cluster(bytes + at, 1, word);
  }
  smem.work_ring.full[index].arrive_remote_release(1);
}

template <typename Op>
__device__ void run_scheduler(typename Op::shared &smem, const typename Op::params &p) {
  ring_position<WORK_TILES> place;
  int slot = blockIdx.x / cluster_size();
  bool is_early = false;
  for (int parity = 1;; parity ^= 1) {
    work_tile &work = smem.work_tiles[place.index()];
    smem.work_ring.wait_empty(place);
    find_work_tile<Op>(p, slot, work);
    if (is_early) smem.work_wanted.wait(parity);
    post_work_tile(smem, place.index());
    if (work.steps == 0) return;
    place.advance();
    is_early = p.order.kind.epilogue != EPILOGUE_ADD &&
               slot < p.order.slots - LATE_WAVES * int(gridDim.x / cluster_size());
    if (!is_early) smem.work_wanted.wait(parity ^ 1);
    slot = claim_slot(p, slot);
  }
}

// ---- The consumers' mainloop, and the kernel ----

template <typename Op>
constexpr int GEMM_THREADS = (1 + CONSUMERS + Op::DEQUANTIZES) * WARPGROUP;

// Both blocks of a cluster write to a stage, so both must learn that it is free.
template <typename Smem>
__device__ void release_stage(Smem &smem, int index) {
  if (lane() < cluster_size()) smem.stage_ring.empty[index].arrive_remote(lane());
}

template <typename Op>
__device__ __forceinline__ void run_consumer(gemm_smem &smem, const typename Op::params &p,
                                             consumer_warpgroup wg) {
  ring_position<WORK_TILES> work_tiles;
  ring_position<STAGES> place;
  typename Op::epilogue epilogue{smem, p, wg};
  accumulator<Op::HEIGHT> acc = {};
  for (int index = next_work_tile(smem, work_tiles), next;; index = next) {
    const work_tile &work = smem.work_tiles[index];
    const int steps = work.steps;
    if (steps == 0) break;
    const typename Op::tile_mma mma(p, work, wg);
    epilogue.begin_tile(work);
#pragma unroll 1
    for (int step = 0; step < steps; step++, place.advance()) {
      (Op::DEQUANTIZES ? smem.dequantized : smem.stage_ring.full)[place.index()].wait(
          place.parity());
      if ((Op::COPYING_THREADS > 0 && !Op::RELAYS) || Op::DEQUANTIZES) fence_proxy_async();
      const auto end_previous_step = [&] {
        wgmma_wait<Op::ONE_GROUP_A_STEP>();
        if (step > 0) release_stage(smem, place.previous().index());
      };
      if (!Op::ONE_GROUP_A_STEP) end_previous_step();
      with_half(p.order.kind.dtype, [&](auto type) {
        mma.template start<type.value>(acc, smem.stages[place.index()], step > 0);
      });
      if (Op::ONE_GROUP_A_STEP && !Op::MEMORY_BOUND) end_previous_step();
      epilogue.after_step(work, step);
      if (Op::MEMORY_BOUND) {
        wgmma_wait<0>();
        release_stage(smem, place.index());
      }
    }
    next = next_work_tile(smem, work_tiles);
    epilogue.before_end(index);
    wgmma_wait<0>(acc);
    if (!Op::MEMORY_BOUND) release_stage(smem, place.previous().index());
    mma.finish(acc);
    epilogue.end_tile(index, acc);
  }
  epilogue.end_kernel();
}

struct gemm_op {
  using shared = gemm_smem;
  static constexpr int HEIGHT = TILE_M, TILE_K = PANEL;
  static constexpr bool DEQUANTIZES = false, RELAYS = false;

  // Registers a thread, after setmaxnreg. Three warpgroups start with 168.
  static constexpr int PRODUCER_REGISTERS = 72, CONSUMER_REGISTERS = 216;

  static __device__ void init_own_barriers(shared &) {}

  template <typename Op>
  static __device__ __forceinline__ void consume(shared &smem, const typename Op::params &p,
                                                 consumer_warpgroup wg) {
    run_consumer<Op>(smem, p, wg);
  }
};

template <typename Op>
__device__ void init_barriers(typename Op::shared &smem) {
  constexpr int CONSUMER_WARPS = CONSUMERS * WARPGROUP_WARPS;
  constexpr int WORKERS = WARP + Op::COPYING_THREADS + GEMM_THREADS<Op> - WARPGROUP;
  smem.stage_ring.init(1 + Op::COPYING_THREADS, CONSUMER_WARPS * cluster_size());
  smem.work_ring.init(1, WORKERS * cluster_size());
  smem.work_wanted.init(1);
  Op::init_own_barriers(smem);
  fence_barrier_init();
}

// A cluster's barrier also waits for a round trip to memory, which a lone block is spared.
template <typename Op>
__device__ void sync_cluster_or_block() {
  cluster_size() > 1 ? cluster_sync() : named_barrier_sync<GEMM_THREADS<Op>>(0);
}

template <typename Op>
__global__ void __launch_bounds__(GEMM_THREADS<Op>, 1)
    sm90_gemm(const __grid_constant__ typename Op::params p) {
  extern __shared__ __align__(1024) unsigned char memory[];
  auto &smem = *reinterpret_cast<typename Op::shared *>(memory);
  if (threadIdx.x == 0) init_barriers<Op>(smem);
  pdl_wait();
  pdl_launch_dependents();
  Op::prefetch_schedule(p);
  sync_cluster_or_block<Op>();
  const int warp = uniform(threadIdx.x / WARP);
  if (warp < WARPGROUP_WARPS) {
    setmaxnreg_dec<Op::PRODUCER_REGISTERS>();
    if (warp > 0) {
      Op::load(smem, p, warp);
    } else if (lane() == 0 && cluster_rank() == 0) {
      run_scheduler<Op>(smem, p);
    }
    __syncwarp();
    sync_cluster_or_block<Op>();  // no block may leave while the other can still write to it
  } else if (!Op::DEQUANTIZES || warp < (1 + CONSUMERS) * WARPGROUP_WARPS) {
    setmaxnreg_inc<Op::CONSUMER_REGISTERS>();
    Op::template consume<Op>(smem, p, {warp / WARPGROUP_WARPS - 1});
    sync_cluster_or_block<Op>();
  } else if constexpr (Op::DEQUANTIZES) {
    setmaxnreg_dec<Op::DEQUANTIZER_REGISTERS>();
    Op::dequantize(smem, p);
    sync_cluster_or_block<Op>();
  }
}

// Queues the kernel on as many clusters as the card has room for, or the schedule has slots.
template <typename Op>
gk_status launch_gemm(queue *q, const typename Op::params &p) {
  q->path = "hopper";
  TRY(check_slots(q, &p.order));
  const int64_t blocks = min64(q->sm_count / p.cluster, p.order.slots) * p.cluster;
  return launch(q, sm90_gemm<Op>,
                {blocks, GEMM_THREADS<Op>, sizeof(typename Op::shared), p.cluster, true}, p);
}
