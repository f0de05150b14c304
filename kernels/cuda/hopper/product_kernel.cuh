// The Hopper tile pipeline: a persistent kernel for bf16 and f16 that works through a schedule.
//
// A block computes up to 256 rows by 128 columns of the output, transposed: b is wgmma's 64-row
// side, one panel for each of two consumer warpgroups, and a is the side whose width can be any
// multiple of 16. So a ragged group wastes under 16 rows, and a group of a few rows needs no other
// kernel. Two blocks side by side form a cluster and load a once for both.
//
//   scheduler --jobs--> loaders --stages--> consumers --drain--> memory
//
// Tiles differ in cost, so clusters claim them from a counter. A tile's bits do not depend on who
// computes it.
#pragma once

#include "cuda/hopper/drain.cuh"
#include "cuda/hopper/producer.cuh"

// The three warpgroups start with 168 each.
constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;

// EPILOGUE_ADD prefetches the output during a tile's last steps.
constexpr int PREFETCH_STEPS = 6;

// Picks the narrowest instruction that covers `units` of height, among LOW .. HIGH.
template <typename V, gk_dtype DTYPE, int LOW = 1, int HIGH = TILE_HEIGHT / height_unit(V::FORM)>
__device__ __forceinline__ void multiply(accumulator &sum, int units, uint32_t a, uint32_t b,
                                         bool adds) {
  if constexpr (LOW == HIGH) {
    multiply_panels<LOW * height_unit(V::FORM), DTYPE, V::B_TRANSPOSED, V::A_TRANSPOSED>(sum, b, a,
                                                                                         adds);
  } else if (units <= (LOW + HIGH) / 2) {
    multiply<V, DTYPE, LOW, (LOW + HIGH) / 2>(sum, units, a, b, adds);
  } else {
    multiply<V, DTYPE, (LOW + HIGH) / 2 + 1, HIGH>(sum, units, a, b, adds);
  }
}

// Both blocks of a cluster write to a stage, so both must learn that it is free.
__device__ inline void release_stage(pipeline &shared, int index) {
  if (lane() < cluster_size()) shared.consumed[index].arrive_in(lane());
}

__device__ inline float2 load_bias(const job &j, consumer_seat seat) {
  int col = seat.first_col(j) + seat.sum_col();
  int64_t at = int64_t(j.at.group) * j.out.n + col;
  return {col < j.out.n ? load_float(j.out.bias, j.out.bias_dtype, at) : 0,
          col + 8 < j.out.n ? load_float(j.out.bias, j.out.bias_dtype, at + 8) : 0};
}

template <typename V>
__device__ __forceinline__ void run_consumer(pipeline &shared, const plan &p, consumer_seat seat) {
  constexpr bool TAKES_BIAS = V::EPILOGUE == EPILOGUE_STORE && V::FORM != FORM_TN;
  constexpr bool ADDS = V::EPILOGUE == EPILOGUE_ADD;
  const product_kind &kind = p.order.kind;
  ring<JOBS> jobs;
  ring<STAGES> place;
  drain<V> previous(shared, kind, seat);
  accumulator sum = {};
  for (int index = next_job(shared, jobs), next;; index = next) {
    const job &j = shared.jobs[index];
    const int steps = j.steps, units = parts_of(j.at.rows, height_unit(V::FORM));
    if (steps == 0) break;
    const int pace = previous.pace(steps);
    const bool has_bias = TAKES_BIAS && j.out.bias;
    const float2 bias = has_bias ? load_bias(j, seat) : float2{};

#pragma unroll 1
    for (int step = 0; step < steps; step++, place.advance()) {
      const stage &from = shared.stages[place.index()];
      const uint32_t a = shared_address(from.a), b = shared_address(from.b[seat.consumer]);
      shared.loaded[place.index()].wait(place.parity());
      if (V::GATHER != GATHER_NONE) fence_async_reads();
      [[maybe_unused]] const piece_inputs inputs = previous.fetch();
      if (kind.dtype == GK_F16) {
        multiply<V, GK_F16>(sum, units, a, b, step > 0);
      } else {
        multiply<V, GK_BF16>(sum, units, a, b, step > 0);
      }
      wait_products<1>();
      if (step > 0) release_stage(shared, place.previous_index());
      if constexpr (ADDS) {
        if (steps - step <= PREFETCH_STEPS)
          adder(shared, j, seat).prefetch(min(steps, PREFETCH_STEPS) - (steps - step));
      } else {
        previous.advance(pace, inputs);
      }
    }
    next = next_job(shared, jobs);
    finish_products(sum);
    release_stage(shared, place.previous_index());

    if (has_bias) {
#pragma unroll
      for (int i = 0; i < sum.SIZE; i++) sum.at[i] += i % 4 < 2 ? bias.x : bias.y;
    }
    if (ADDS) {
      adder(shared, j, seat).add(sum);
      release_job(shared, index);
    } else {
      previous.take(index, sum);
    }
  }
  if constexpr (!ADDS) previous.advance(TILE_HEIGHT, previous.fetch());
}

template <typename V>
__device__ void init_barriers(pipeline &shared) {
  constexpr int GATHERERS = V::GATHER == GATHER_NONE ? 0 : GATHER_THREADS;
  constexpr int CONSUMER_WARPS = CONSUMERS * WARPGROUP / WARP;
  for (int i = 0; i < STAGES; i++) {
    shared.loaded[i].init(1 + GATHERERS);
    shared.consumed[i].init(CONSUMER_WARPS * cluster_size());
  }
  for (int i = 0; i < JOBS; i++) {
    shared.job_posted[i].init(1);
    shared.job_done[i].init((1 + GATHERERS / WARP + CONSUMER_WARPS) * cluster_size());
  }
  shared.job_wanted.init(1);
  fence_barrier_init();
}

// The scheduler's search would otherwise wait for memory at each of its first steps.
__device__ inline void prefetch_tables(const plan &p) {
  constexpr int LINE = 128;
  const schedule &s = p.order;
  const void *table = p.listed ? static_cast<const void *>(s.first_slot) : s.offsets;
  if (threadIdx.x * LINE < s.count * (p.listed ? sizeof *s.first_slot : sizeof *s.offsets)) {
    asm volatile(
        "prefetch.global.L1 [%0];" ::"l"(static_cast<const char *>(table) + threadIdx.x * LINE));
  }
}

template <typename V>
__global__ void __launch_bounds__(PIPELINE_THREADS, 1)
    hopper_product(const __grid_constant__ plan p) {
  extern __shared__ __align__(1024) unsigned char memory[];
  pipeline &shared = *reinterpret_cast<pipeline *>(memory);
  if (threadIdx.x == 0) init_barriers<V>(shared);
  wait_for_earlier_kernels();
  admit_next_kernel();
  prefetch_tables(p);
  cluster_sync();
  // The shuffle tells the compiler that a warp has one role.
  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  if (warpgroup == 0) {
    give_up_registers<PRODUCER_REGISTERS>();
    run_producer<V>(shared, p);
    __syncwarp();
    cluster_sync();  // no block may leave while the other can still write to it
  } else {
    claim_registers<CONSUMER_REGISTERS>();
    run_consumer<V>(shared, p, {warpgroup - 1});
    cluster_sync();
  }
}

// Queues the kernel on as many clusters as the card has room for, or the schedule has slots.
template <typename V>
gk_status launch_pipeline(queue *q, const plan &p) {
  int cluster = p.order.tiling.width / BLOCK_WIDTH;
  int64_t clusters = min64(q->processors / cluster, p.order.slots);
  return launch(
      q, hopper_product<V>,
      {clusters * cluster, PIPELINE_THREADS, sizeof(pipeline), cluster, !(p.experiment & 1)}, p);
}

template <gathered_operand GATHER>
gk_status launch_weight_gradient(queue *q, const plan &p) {
  return p.order.kind.epilogue == EPILOGUE_ADD
             ? launch_pipeline<variant<FORM_TN, GATHER, EPILOGUE_ADD>>(q, p)
             : launch_pipeline<variant<FORM_TN, GATHER, EPILOGUE_STORE>>(q, p);
}
