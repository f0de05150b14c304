// The fused gather_lse loss on tensor cores, for x [rows, bits, 2] against `columns` codes. As in
// FlashAttention, the [rows, columns] scores never leave the registers. cuda_gather_lse_step.cuh
// has a warp's work; this file has the block's main loop, for both GPU paths.
//
// A block takes some rows and one part of the codes. Its warps form teams. Each team covers all the
// block's rows and takes a subset of the codes, so that a few rows still fill an SM. The codes are
// double-buffered in shared memory: each thread expands one code into signs in one stage, while
// other warps may still be multiplying the other. With one part, the block writes the results
// itself. With several, as in split-KV attention, gather_lse_merge combines the partial sums.
//
// A stage starts with the codes whose label some row of the block has. Among many labels those are
// few, and the other steps hold only negatives, which cost half as much.
//
// Usually the exponentials cannot overflow, and no maximum is subtracted. A block with a row whose
// weights could leave the range of f32 goes over its codes twice, first for the largest exponents.
#pragma once

#include "ops/hashing/cuda_gather_lse.cuh"
#include "ops/hashing/cuda_gather_lse_step.cuh"

namespace {

constexpr int CODES_PER_FLUSH = 128;  // of the tensor cores' accumulators

// An i32 or i64 whose load has been issued. Nothing waits for it until `value` is called.
struct pending_integer {
  int low, high;

  __device__ void load(integer_list list, unsigned index) {
    const unsigned wide = list.dtype == GK_I64;
    const int *words = static_cast<const int *>(list.data);
    low = __ldg(words + (index << wide)), high = __ldg(words + (index << wide | wide));
  }

  __device__ uint64_t value(integer_list list) const {
    return uint64_t(uint32_t(list.dtype == GK_I64 ? high : high >> 31)) << 32 | uint32_t(low);
  }
};

// A hash table with linear probing, from each label of the block's rows to one row that has it.
// That row's index stands for the label, so that 64-bit labels can be compared as 16-bit ids.
template <int ROWS>
struct label_table {
  static constexpr int SLOT_BITS = 10, SLOTS = 1 << SLOT_BITS, VACANT = -1;
  static_assert(SLOTS >= 4 * ROWS);

  uint64_t labels[ROWS];
  int slots[SLOTS];

  __device__ static unsigned home(uint64_t label) {
    return (uint32_t(label) + uint32_t(label >> 32) * 0x85EBCA6B) * 0x9E3779B1 >> (32 - SLOT_BITS);
  }

  __device__ int insert(int row) {
    for (unsigned slot = home(labels[row]);; slot = (slot + 1) % SLOTS) {
      const int owner = atomicCAS(&slots[slot], VACANT, row);
      if (owner == VACANT) return row;
      if (labels[owner] == labels[row]) return owner;
    }
  }

  __device__ int find(uint64_t label) const {
    for (unsigned slot = home(label);; slot = (slot + 1) % SLOTS) {
      const int owner = slots[slot];
      if (owner == VACANT || labels[owner] == label) return owner;
    }
  }
};

template <int BITS, int THREADS, typename Gemm>
struct block_memory {
  static constexpr int WARPS = THREADS / WARP, ROWS = WARPS * WARP_ROWS;
  static constexpr int COLUMNS = code_width<BITS>::COLUMNS;

  // The arrays of the union have a row for each row of each team.
  union {
    shared_step<BITS, Gemm::STEP> stages[2][THREADS / Gemm::STEP];
    float maxima[ROWS][SIDES];
    float sums[ROWS][SIDES * COLUMNS + 8];  // padded against bank conflicts
  };
  label_table<ROWS> table;
  int matched[2][WARPS];  // the codes of each warp in a stage that may be positives
  int owner[ROWS];        // the row that stands for this one's label
  int positives[ROWS];
  float shift[ROWS][SIDES];
};

template <int BITS, int THREADS, typename Gemm>
struct block_task {
  using memory = block_memory<BITS, THREADS, Gemm>;
  using step_codes = shared_step<BITS, Gemm::STEP>;
  using side_sums = typename warp_rows<BITS, Gemm>::side_sums;
  static constexpr int STEP = Gemm::STEP, TILES = code_width<BITS>::TILES;
  static constexpr int RUN = Gemm::run_steps(BITS);

  const lse_plan &p;
  memory &shared;
  const int rows = p.row_warps * WARP_ROWS, team = uniform(threadIdx.x / WARP / p.row_warps);
  const int part = blockIdx.x % p.parts.count;
  const int64_t first_row = int64_t(blockIdx.x / p.parts.count) * rows;
  const int first_code = int(part * p.part_length);
  const int length = int(min64(p.part_length, p.args.columns - first_code));
  warp_rows<BITS, Gemm> mine;
  pending_integer code, label;

  __device__ int present_rows() const { return int(min64(rows, p.args.rows - first_row)); }

  // This lane's row among those of all teams, and among the block's.
  __device__ int team_row(int half) const {
    return threadIdx.x / WARP * WARP_ROWS + lane() / 4 + 8 * half;
  }
  __device__ int block_row(int half) const { return team_row(half) - team * rows; }

  // This thread's code in the stage that starts `left` codes before the end, or else the last one.
  __device__ unsigned own_code(int left) const {
    return first_code + (length - max(left - int(threadIdx.x), 1));
  }

  __device__ void fetch_first_stage() {
    code.load(p.args.codes, own_code(length));
    label.load(p.args.code_labels, own_code(length));
  }

  // Prefetches into L2, since a short stage takes less time than a load from DRAM.
  __device__ void prefetch() const {
    const unsigned index = first_code + min(int(threadIdx.x) * 8, length - 1);
    prefetch_l2(element_at(p.args.codes.data, p.args.codes.dtype, index));
    prefetch_l2(element_at(p.args.code_labels.data, p.args.code_labels.dtype, index));
  }

  // Loads the rows and builds the label table, which sets do not use. Returns whether the block
  // needs shifts.
  __device__ bool begin() {
    const int row = threadIdx.x;
    for (int slot = row; slot < shared.table.SLOTS; slot += THREADS) {
      shared.table.slots[slot] = shared.table.VACANT;
    }
    pdl_wait_and_pass();
    const integer_list labels = p.args.row_labels;
    pending_integer own;
    own.load({element_at(labels.data, labels.dtype, first_row), labels.dtype},
             min(row, present_rows() - 1));
    fetch_first_stage();
    prefetch();
    const int64_t warp_row = first_row + (block_row(0) & -WARP_ROWS);
    mine.load_sets(p.args, warp_row);
    const bool large = mine.load(p.args, warp_row);
    if (row < rows) {
      shared.table.labels[row] = own.value(labels);
      shared.positives[row] = 0;
      shared.shift[row][NEGATIVES] = shared.shift[row][POSITIVES] = 0;
    }
    const bool shifts = __syncthreads_or(large);
    if (mine.has_sets) return shifts;
    if (row < rows) shared.owner[row] = shared.table.insert(row);
    __syncthreads();
    for (int half = 0; half < 2; half++) {
      mine.labels[half] = (FIRST_ROW_ID + shared.owner[block_row(half)]) * 0x10001;
    }
    return shifts;
  }

  // A code's id, and how many codes of lower lanes may be positives.
  struct sorted_code {
    uint16_t id, rank;

    __device__ bool is_matched() const { return id != PADDING_ID && id != UNMATCHED_ID; }
  };

  // Looks up the label that has been fetched, and fetches the next stage's.
  __device__ sorted_code classify(int left, int buffer) {
    const int owner = mine.has_sets ? 0 : shared.table.find(label.value(p.args.code_labels));
    label.load(p.args.code_labels, own_code(left - THREADS));
    const uint32_t id = owner < 0 ? UNMATCHED_ID : FIRST_ROW_ID + owner;
    sorted_code own = {uint16_t(int(threadIdx.x) < left ? id : PADDING_ID)};
    const unsigned matched = __ballot_sync(ALL_LANES, own.is_matched());
    own.rank = __popc(matched & ((1U << lane()) - 1));
    if (lane() == 0) shared.matched[buffer][threadIdx.x / WARP] = __popc(matched);
    return own;
  }

  // A stable partition, which leaves the padding last. Returns how many codes may be positives.
  __device__ int fill_stage(sorted_code own, int left, int buffer) {
    const int of_warp = lane() < memory::WARPS ? shared.matched[buffer][lane()] : 0;
    const int matched = __reduce_add_sync(ALL_LANES, of_warp);
    const int before =
        own.rank + __reduce_add_sync(ALL_LANES, lane() < threadIdx.x / WARP ? of_warp : 0);
    const unsigned at = own.is_matched() ? before : matched + threadIdx.x - before;
    step_codes &step = shared.stages[buffer][at / STEP];
    step.store(at % STEP, code.value(p.args.codes), own.id);
    code.load(p.args.codes, own_code(left - THREADS));
    if (!mine.has_sets) return matched;
    const int words = own.is_matched() ? p.args.set_words : 0;
    const auto word = [&](int i) { return set_word(p.args.code_labels, words, own_code(left), i); };
#pragma unroll
    for (int i = 0; i < MAX_SET_WORDS; i += 4)
      step.sets[at % STEP][i / 4] = {word(i), word(i + 1), word(i + 2), word(i + 3)};
    return matched;
  }

  // The main loop, whose first stage has been fetched. It calls visit(stage, mixed, steps), where
  // the steps from `mixed` on hold only negatives. Labels are looked up a stage ahead, so one
  // barrier an iteration is enough: a buffer is written again only after the barrier of the
  // iteration in between, which no warp reaches while it still reads that buffer.
  template <typename Visit>
  __device__ __forceinline__ void main_loop(Visit visit) {
    sorted_code own = classify(length, 0);
    __syncthreads();
    for (int left = length, buffer = 0; left > 0; left -= THREADS, buffer ^= 1) {
      const int matched = fill_stage(own, left, buffer);
      Gemm::publish();
      if (left > THREADS) own = classify(left - THREADS, buffer ^ 1);
      __syncthreads();
      const auto steps = [](unsigned codes) { return int((codes + STEP - 1) / STEP); };
      visit(shared.stages[buffer], steps(matched), steps(min(left, THREADS)));
    }
    __syncthreads();
  }

  __device__ void find_shifts(float (&shift)[2][SIDES]) {
    float maximum[2][SIDES] = {{-INFINITY, -INFINITY}, {-INFINITY, -INFINITY}};
    main_loop([&](const step_codes *stage, int, int steps) {
#pragma unroll 1
      for (int step = team; step < steps; step += p.teams) mine.update_maxima(stage[step], maximum);
    });
    fetch_first_stage();
#pragma unroll
    for (int i = 0; i < 2 * SIDES; i++) {
      const float most = warp_reduce(maximum[i / SIDES][i % SIDES], max_op(), 4);
      if (threadIdx.x % 4 == 0) shared.maxima[team_row(i / SIDES)][i % SIDES] = most;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * SIDES; i++) {
      const int half = i / SIDES, side = i % SIDES;
      float most = -INFINITY;
#pragma unroll 1
      for (int row = block_row(half); row < memory::ROWS; row += rows) {
        most = fmaxf(most, shared.maxima[row][side]);
      }
      const float unit = mine.unit[half];
      shift[half][side] = unit == unit ? fmaxf(most * unit, -FLT_MAX) : NAN;
      if (threadIdx.x % 4 == 0 && team_row(half) < rows) {
        shared.shift[team_row(half)][side] = shift[half][side];
      }
    }
    __syncthreads();
  }

  // Tensor cores truncate as they accumulate, so their sums are soon added to a second set by
  // ordinary, rounded additions.
  template <int USED_SIDES>
  static __device__ __forceinline__ void flush(side_sums (&all)[SIDES],
                                               side_sums (&recent)[USED_SIDES]) {
    Gemm::template wait<0>(recent[0], recent[USED_SIDES - 1]);
#pragma unroll
    for (int i = 0; i < USED_SIDES * side_sums::SIZE; i++)
      all[i / side_sums::SIZE].at[i % side_sums::SIZE] +=
          recent[i / side_sums::SIZE].at[i % side_sums::SIZE];
  }

  // Adds this team's steps from `step` up to `end`.
  template <int USED_SIDES, typename Exponent>
  __device__ __forceinline__ void add_steps(side_sums (&all)[SIDES], const step_codes *stage,
                                            int &step, int end, Exponent exponent) {
    if constexpr (USED_SIDES == 1 && RUN > 1) {
#pragma unroll 1
      for (; step + (RUN - 1) * p.teams < end; step += RUN * p.teams) {
        side_sums recent[1] = {};
        mine.accumulate_run(stage + step, p.teams, recent, exponent);
        flush(all, recent);
      }
    }
#pragma unroll 1
    while (step < end) {
      side_sums recent[USED_SIDES] = {};
      const int stop = min(end, step + CODES_PER_FLUSH / STEP * p.teams);
#pragma unroll 1
      do {
        mine.accumulate_step(stage[step], recent, exponent);
        step += p.teams;
      } while (step < stop);
      flush(all, recent);
    }
  }

  // Leaves each team's sums in shared memory. To keep the code short, SHIFTS treats all steps
  // alike.
  template <bool SHIFTS, typename Exponent>
  __device__ __forceinline__ void accumulate(Exponent exponent) {
    side_sums all[SIDES] = {};
    main_loop([&](const step_codes *stage, int mixed, int steps) {
      int step = team;
      add_steps<SIDES>(all, stage, step, SHIFTS ? steps : mixed, exponent);
      if (!SHIFTS) add_steps<1>(all, stage, step, steps, exponent);
    });
#pragma unroll
    for (int i = 0; i < SIDES * TILES * 2; i++) {
      const int half = i % 2, tile = i / 2;
      const float *pair = &all[tile / TILES].at[tile % TILES * 4 + 2 * half];
      const bool repeats = 8 * (tile % TILES) == BITS;  // totals: skipping half saves registers
      float *to = &shared.sums[team_row(half)][8 * tile + lane() % 4 * 2];
      *reinterpret_cast<float2 *>(to) = {0.5F * pair[0], repeats ? 0 : 0.5F * pair[1]};
    }
    for (int half = 0; half < 2; half++) {
      if (mine.positives[half]) atomicAdd(&shared.positives[block_row(half)], mine.positives[half]);
    }
  }

  __device__ void finish() const {
    constexpr unsigned ROW_THREADS = 16 * code_width<BITS>::K_STEPS;
    const int bits = p.args.bits, present = present_rows();
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < present * ROW_THREADS; i += THREADS) {
      const int row = i / ROW_THREADS, bit = i % ROW_THREADS;
      if (bit >= bits) continue;
      lse_totals t = {
          {shared.shift[row][NEGATIVES], shared.shift[row][POSITIVES]}, {}, shared.positives[row]};
      lse_moments m = {};
#pragma unroll 2
      for (int from = row; from < memory::ROWS; from += rows) {
        for (int side = 0; side < SIDES; side++) {
          const float *sums = &shared.sums[from][side * memory::COLUMNS];
          t.total[side] += sums[code_width<BITS>::TOTAL_COLUMN];
          m.of[side] += sums[bit];
        }
      }
      if (p.parts.count == 1) {
        finish_loss(&p.args, first_row + row, bit, t, m);
      } else {
        const int64_t at = part * p.args.rows + first_row + row;
        if (bit == 0) p.parts.totals[at] = t;
        p.parts.moments[at * bits + bit] = m;
      }
    }
  }
};

template <int BITS, int THREADS, typename Gemm>
__global__ void __launch_bounds__(THREADS, 1)
    gather_lse_forward(const __grid_constant__ lse_plan p) {
  extern __shared__ uint4 shared_bytes[];
  using task_type = block_task<BITS, THREADS, Gemm>;
  task_type task{p, *reinterpret_cast<typename task_type::memory *>(shared_bytes)};
  const bool shifts = task.begin();
  if (shifts) {
    float shift[2][SIDES];
    task.find_shifts(shift);
    task.template accumulate<true>([&](int half, bool is_positive, float z) {
      const float by = is_positive ? shift[half][POSITIVES] : shift[half][NEGATIVES];
      return fminf(z * task.mine.unit[half] - by, 0);  // only the padding can exceed the maximum
    });
  } else {
    task.template accumulate<false>([](int, bool, float z) { return z; });
  }
  __syncthreads();
  task.finish();
}

template <int BITS, int THREADS, typename Gemm>
lse_kernel kernel_for() {
  constexpr size_t BYTES = sizeof(block_memory<BITS, THREADS, Gemm>);
  static_assert(BYTES <= 99 << 10, "the most that a block gets on sm_86");
  return {gather_lse_forward<BITS, THREADS, Gemm>, THREADS / WARP, Gemm::WARPS, Gemm::STEP, BYTES};
}

// Wider codes need more accumulator registers, which leaves room for fewer threads.
template <typename Gemm>
lse_kernel kernel_for(int bits) {
  if (bits <= 16) return kernel_for<16, 512, Gemm>();
  if (bits <= 31) return kernel_for<31, 384, Gemm>();
  if (bits <= 32) return kernel_for<32, 384, Gemm>();
  return bits <= 48 ? kernel_for<48, 256, Gemm>() : kernel_for<64, 256, Gemm>();
}

}  // namespace
