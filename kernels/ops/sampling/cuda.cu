// Sampling on a GPU. Many blocks share a row, a thread takes eight neighbouring logits at a time,
// and the last block of a row to finish joins the blocks' results.
//
// A greedy choice, or a draw from all tokens, is one launch of choose_token. Top-k and top-p are
// three, by the method of cutoff.h: choose_token finds the largest logit, and fill_histogram the
// row's histogram. In draw_above_cutoff, all blocks draw among the tokens before the window and
// list those in it. The last one then finds the cutoff in that list, and ends the draw.
#include "cuda/pdl.cuh"
#include "cuda/scan.cuh"
#include "cuda/vector.cuh"
#include "ops/sampling/cutoff.h"

namespace {

constexpr int CHOICE_THREADS = 256, CUTOFF_THREADS = 512;
constexpr int OWN_BINS = BINS / CUTOFF_THREADS;
constexpr int THREADS_PER_SM = 1024;  // fewer blocks share a row once the rows fill the GPU

// Rows go in batches, so that each has an arrival counter and their lists take at most 128 MiB.
constexpr int64_t BATCH_LOGITS = int64_t(1) << TOKEN_BITS;

// What the launches of top-k and top-p pass on for a row. The first one clears it.
struct cutoff_state {
  histogram row;
  unsigned listed;
};

// The arrays have entries for the rows of this batch alone.
struct batch {
  int64_t first_row;
  int parts;  // blocks for each row
  const rng_state *generator;
  unsigned *arrivals;
  contender *winners;    // one for each block
  cutoff_state *states;  // NULL without top-k and top-p
  uint64_t *lists;       // room for a rank for each logit

  __device__ int row() const { return int(blockIdx.x) / parts; }
  __device__ int part() const { return int(blockIdx.x) % parts; }
};

// Calls visit(first id, logits) on this thread's share of a row. All threads of the block make the
// same number of calls, and logits past the row's end are -inf.
template <typename Visit>
__device__ void for_own_logits(const sample_args &args, const batch &b, const sample_row &row,
                               Visit visit) {
  const int length = int(args.length), tile = int(blockDim.x) * VECTOR;
  for (int start = b.part() * tile; start < length; start += b.parts * tile) {
    const int first = start + int(threadIdx.x) * VECTOR;
    float8 x = load_some(row.logits, row.dtype, first, length - first);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) x.at[i] = first + i < length ? x.at[i] : -INFINITY;
    visit(first, x);
  }
}

// ---- The contest ----

// Lets those of eight tokens whose bit is set in `entrants` contend with `best`.
__device__ void enter(const sample_args &args, rng_state key, int first, const float8 &x,
                      unsigned entrants, contender &best) {
  if (entrants == 0) return;
#pragma unroll
  for (int i = 0; i < VECTOR; i += PHILOX_WORDS) {
    const philox_block block = philox(key, (first + i) / PHILOX_WORDS);
#pragma unroll
    for (int j = 0; j < PHILOX_WORDS; j++) {
      const contender c = contend(&args, x.at[i + j], first + i + j, block.word[j]);
      if (entrants >> (i + j) & 1) best = better(best, c);
    }
  }
}

__device__ contender warp_winner(contender c) {
  for (int step = WARP / 2; step > 0; step /= 2) {
    c = better(
        c, {__shfl_xor_sync(ALL_LANES, c.score, step), __shfl_xor_sync(ALL_LANES, c.noise, step),
            __shfl_xor_sync(ALL_LANES, c.id, step)});
  }
  return c;
}

// The whole block must call it, and thread 0 gets the result. Two calls need a barrier between.
__device__ contender block_winner(contender c) {
  __shared__ contender of_warp[WARP];
  c = warp_winner(c);
  if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = c;
  __syncthreads();
  if (threadIdx.x >= WARP) return c;
  return warp_winner(threadIdx.x < blockDim.x / WARP ? of_warp[threadIdx.x] : nobody());
}

// Hands in the block's best, and returns whether the block is its row's last. That one sees all
// that the others have written, and its threads' `best` then cover the whole row.
__device__ bool finishes_row(const batch &b, contender &best) {
  __shared__ bool is_last;
  const contender winner = block_winner(best);
  if (threadIdx.x == 0) {
    b.winners[blockIdx.x] = winner;
    __threadfence();
    is_last = atomicInc(b.arrivals + b.row(), b.parts - 1) == unsigned(b.parts - 1);
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return false;
  for (int part = int(threadIdx.x); part < b.parts; part += int(blockDim.x)) {
    best = better(best, b.winners[b.row() * b.parts + part]);
  }
  return true;
}

__device__ void store_winner(const sample_args &args, const batch &b, contender best) {
  best = block_winner(best);
  if (threadIdx.x == 0) args.ids[b.first_row + b.row()] = chosen_id(best);
}

template <bool DRAWS>
__global__ void __launch_bounds__(CHOICE_THREADS)
    choose_token(const __grid_constant__ sample_args args, const batch b) {
  pdl_wait_and_pass();
  const sample_row row = find_row(&args, b.first_row + b.row(), DRAWS ? b.generator : nullptr);
  contender best = nobody();
  if constexpr (DRAWS) {
    for_own_logits(args, b, row, [&](int first, const float8 &x) {
      enter(args, row.key, first, x, (1 << VECTOR) - 1, best);
    });
  } else {
    if (b.states && b.part() == 0) {
      cutoff_state &state = b.states[b.row()];
      for (int bin = int(threadIdx.x); bin < BINS; bin += CHOICE_THREADS) {
        state.row.mass[bin] = 0, state.row.count[bin] = 0;
      }
      if (threadIdx.x == 0) state.listed = 0;
    }
    float top = -INFINITY;
    for_own_logits(args, b, row, [&](int first, const float8 &x) {
#pragma unroll
      for (int i = 0; i < VECTOR; i++) {
        if (nan_as_infinity(x.at[i]) > top) top = nan_as_infinity(x.at[i]), best.id = first + i;
      }
    });
    best.score = top;
  }
  if (finishes_row(b, best)) store_winner(args, b, best);
}

// ---- Histograms in shared memory, for blocks of CUTOFF_THREADS ----

__device__ void clear(histogram &h) {
  for (int bin = int(threadIdx.x); bin < BINS; bin += CUTOFF_THREADS) {
    h.mass[bin] = 0, h.count[bin] = 0;
  }
  __syncthreads();
}

// Shared memory has no 64-bit atomic addition but a loop, so the carry goes by hand.
__device__ void add_token(histogram &h, int bin, uint64_t mass) {
  unsigned *halves = reinterpret_cast<unsigned *>(&h.mass[bin]);
  const unsigned low = unsigned(mass), sum = atomicAdd(halves, low) + low;
  const unsigned high = unsigned(mass >> 32) + (sum < low);
  if (high > 0) atomicAdd(halves + 1, high);
  atomicAdd(&h.count[bin], 1);
}

// Writes the running sums of `h`, which may be `sums` itself.
__device__ void accumulate(histogram &sums, const histogram &h) {
  const int first = int(threadIdx.x) * OWN_BINS;
  uint64_t mass[OWN_BINS], own_mass = 0, all_mass = 0;
  uint32_t count[OWN_BINS], own_count = 0, all_count = 0;
#pragma unroll
  for (int i = 0; i < OWN_BINS; i++) {
    mass[i] = own_mass += h.mass[first + i];
    count[i] = own_count += h.count[first + i];
  }
  const uint64_t mass_before = block_exclusive_scan(own_mass, all_mass, sum_op());
  const uint32_t count_before = block_exclusive_scan(own_count, all_count, sum_op());
#pragma unroll
  for (int i = 0; i < OWN_BINS; i++) {
    sums.mass[first + i] = mass_before + mass[i];
    sums.count[first + i] = count_before + count[i];
  }
  __syncthreads();
}

// ---- Top-k and top-p. They start with the largest logit's position, or -1, in args.ids. ----

__global__ void __launch_bounds__(CUTOFF_THREADS)
    fill_histogram(const __grid_constant__ sample_args args, const batch b) {
  __shared__ histogram h;
  clear(h);
  pdl_wait_and_pass();
  const int64_t top_id = args.ids[b.first_row + b.row()];
  if (top_id < 0) return;
  const sample_row row = find_row(&args, b.first_row + b.row(), nullptr);
  const float top = load_float(row.logits, row.dtype, top_id);
  for_own_logits(args, b, row, [&](int first, const float8 &x) {
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      const float z = log_weight(&args, x.at[i], top);
      if (z >= LEAST_LOG_WEIGHT) add_token(h, row_bin(x.at[i], top), mass_of(z));
    }
  });
  __syncthreads();
  histogram &whole = b.states[b.row()].row;
  for (int bin = int(threadIdx.x); bin < BINS; bin += CUTOFF_THREADS) {
    if (h.count[bin] == 0) continue;
    atomicAdd(reinterpret_cast<unsigned long long *>(&whole.mass[bin]), h.mass[bin]);
    atomicAdd(&whole.count[bin], h.count[bin]);
  }
}

// Lists those of eight tokens whose bit is set in `chosen`. The whole warp must call it.
__device__ void append(uint64_t *list, unsigned *listed, int first, const float8 &x,
                       unsigned chosen) {
  const unsigned count = __popc(chosen), through = warp_inclusive_scan(count, sum_op());
  unsigned start = 0;
  if (threadIdx.x % WARP == WARP - 1 && through > 0) start = atomicAdd(listed, through);
  unsigned at = __shfl_sync(ALL_LANES, start, WARP - 1) + through - count;
#pragma unroll
  for (int i = 0; i < VECTOR; i++) {
    if (chosen >> i & 1) list[at++] = rank_of(x.at[i], first + i);
  }
}

// Every thread follows the same search.
__device__ uint64_t find_cutoff(const sample_args &args, const window &w, float top,
                                const uint64_t *list, int count, histogram &h) {
  uint64_t not_low = 0, high = 0;
  for (int i = int(threadIdx.x); i < count; i += CUTOFF_THREADS) {
    not_low = max_op()(not_low, ~list[i]), high = max_op()(high, list[i]);
  }
  not_low = block_reduce(not_low, max_op());
  cutoff_search search = start_search(&args, &w, ~not_low, block_reduce(high, max_op()));
  do {
    __syncthreads();  // all threads have read the previous sums
    clear(h);
    for (int i = int(threadIdx.x); i < count; i += CUTOFF_THREADS) {
      const int bin = range_bin(&search.range, list[i]);
      if (bin >= 0) add_token(h, bin, mass_of(log_weight(&args, ranked_logit(list[i]), top)));
    }
    __syncthreads();
    accumulate(h, h);
  } while (advance_search(&args, &search, &h));
  return search.range.low;
}

__global__ void __launch_bounds__(CUTOFF_THREADS, 1)
    draw_above_cutoff(const __grid_constant__ sample_args args, const batch b) {
  __shared__ histogram h;
  pdl_wait_and_pass();
  const int64_t top_id = args.ids[b.first_row + b.row()];
  if (top_id < 0) return;
  const sample_row row = find_row(&args, b.first_row + b.row(), b.generator);
  const float top = load_float(row.logits, row.dtype, top_id);
  cutoff_state &state = b.states[b.row()];
  uint64_t *list = b.lists + b.row() * args.length;
  accumulate(h, state.row);
  const window w = find_window(&args, &h);

  contender best = nobody();
  for_own_logits(args, b, row, [&](int first, const float8 &x) {
    unsigned before = 0, within = 0;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      if (log_weight(&args, x.at[i], top) < LEAST_LOG_WEIGHT) continue;
      const int bin = row_bin(x.at[i], top);
      before |= unsigned(bin < w.first) << i;
      within |= unsigned(bin >= w.first && bin <= w.last) << i;
    }
    append(list, &state.listed, first, x, within);
    enter(args, row.key, first, x, before, best);
  });
  if (!finishes_row(b, best)) return;

  const int count = int(state.listed);
  const uint64_t cutoff = find_cutoff(args, w, top, list, count, h);
  for (int i = int(threadIdx.x); i < count; i += CUTOFF_THREADS) {
    if (list[i] < cutoff) continue;
    best = better(best, contend_alone(&args, row.key, ranked_logit(list[i]), ranked_id(list[i])));
  }
  store_winner(args, b, best);
}

int parts_of_row(const queue *q, const sample_args *args, int64_t rows, int threads) {
  const int64_t blocks = int64_t(q->sm_count) * THREADS_PER_SM / threads;
  return int(min64(ceil_div(args->length, int64_t(threads) * VECTOR), max64(1, blocks / rows)));
}

template <typename T>
bool take_scratch(queue *q, T *&array, int64_t count) {
  array = static_cast<T *>(queue_scratch(q, size_t(count) * sizeof(T)));
  return array != nullptr;
}

}  // namespace

gk_status cuda_sample(queue *q, const sample_args *args) {
  const bool cuts = has_cutoff(args);
  const int64_t all = args->rows.count;
  const int64_t most =
      min64(min64(all, ARRIVAL_COUNTERS), cuts ? BATCH_LOGITS / args->length : all);
  batch b = {.generator = q->rng, .arrivals = cuda_of(q)->arrivals};
  // The smaller blocks are the more numerous.
  if (!take_scratch(q, b.winners, most * parts_of_row(q, args, most, CHOICE_THREADS)) ||
      (cuts &&
       !(take_scratch(q, b.states, most) && take_scratch(q, b.lists, most * args->length)))) {
    return GK_ERROR_MEMORY;
  }
  for (; b.first_row < all; b.first_row += most) {
    const auto run = [&](auto kernel, int threads) {
      b.parts = parts_of_row(q, args, most, threads);
      const int64_t blocks = min64(most, all - b.first_row) * b.parts;
      return launch(q, kernel, with_pdl(q, {blocks, threads}), *args, b);
    };
    TRY(run(cuts || is_greedy(args) ? choose_token<false> : choose_token<true>, CHOICE_THREADS));
    if (!cuts) continue;
    TRY(run(fill_histogram, CUTOFF_THREADS));
    TRY(run(draw_above_cutoff, CUTOFF_THREADS));
  }
  return GK_OK;
}
