// The fused gather_lse loss on tensor cores, for x [rows, bits, 2] against `columns` codes. As in
// FlashAttention, the [rows, columns] scores never leave the registers. cuda_gather_lse_mma.cuh has
// a warp's MMAs; this file has the block's main loop and the launch.
//
// A block takes some rows and one part of the codes. Its warps form teams. Each team covers all the
// block's rows and takes a subset of the codes, so that a few rows still fill an SM. The codes are
// double-buffered in shared memory: each thread expands one code into signs in one stage, while
// other warps may still be multiplying the other. With one part, the block writes the results
// itself. With several, as in split-KV attention, gather_lse_merge combines the partial sums.
//
// Usually the exponentials cannot overflow, and no maximum is subtracted. A block with a row whose
// weights could leave the range of f32 goes over its codes twice, first for the largest exponents.
#include "cuda/pdl.cuh"
#include "ops/hashing/cuda_gather_lse_mma.cuh"

namespace {

constexpr int STEPS_PER_FLUSH = 4;  // steps between flushes of the MMA accumulators
constexpr int SHORT_THREADS = 256;

struct lse_plan {
  gather_lse_args args;
  int row_warps, teams;  // a team has a warp for each 16 of the block's rows
  int64_t part_length;
  lse_parts parts;
};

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

template <int BITS, int THREADS>
struct block_memory {
  static constexpr int WARPS = THREADS / WARP, ROWS = WARPS * WARP_ROWS;
  static constexpr int COLUMNS = 8 * code_width<BITS>::TILES;

  // The arrays of the union have a row for each row of each team.
  union {
    shared_step<BITS> stages[2][WARPS];
    float maxima[ROWS][SIDES];
    float sums[ROWS][SIDES * COLUMNS + 8];  // padded against bank conflicts
  };
  label_table<ROWS> table;
  int owner[ROWS];      // the row that stands for this one's label
  int positives[ROWS];  // by owner
  float shift[ROWS][SIDES];
};

template <int BITS, int THREADS>
struct block_task {
  using memory = block_memory<BITS, THREADS>;
  using step_sums = typename warp_rows<BITS>::step_sums;
  static constexpr int TILES = code_width<BITS>::TILES;

  const lse_plan &p;
  memory &shared;
  const int rows = p.row_warps * WARP_ROWS, team = threadIdx.x / WARP / p.row_warps;
  const int part = blockIdx.x % p.parts.count;
  const int64_t first_row = int64_t(blockIdx.x / p.parts.count) * rows;
  const int first_code = int(part * p.part_length);
  const int length = int(min64(p.part_length, p.args.columns - first_code));
  warp_rows<BITS> mine;
  pending_integer code, label;

  __device__ int present_rows() const { return int(min64(rows, p.args.rows - first_row)); }

  // This lane's row among those of all teams, and among the block's.
  __device__ int team_row(int half) const {
    return threadIdx.x / WARP * WARP_ROWS + threadIdx.x % WARP / 4 + 8 * half;
  }
  __device__ int block_row(int half) const { return team_row(half) - team * rows; }

  // Issues the loads of this thread's code and label, for the stage that starts `left` codes before
  // the end.
  __device__ void fetch(int left) {
    const unsigned index = first_code + (length - max(left - int(threadIdx.x), 1));
    code.load(p.args.codes, index);
    label.load(p.args.code_labels, index);
  }

  // Prefetches into L2, since a short stage takes less time than a load from DRAM.
  __device__ void prefetch() const {
    const unsigned index = first_code + min(int(threadIdx.x) * 8, length - 1);
    prefetch_l2(element_at(p.args.codes.data, p.args.codes.dtype, index));
    prefetch_l2(element_at(p.args.code_labels.data, p.args.code_labels.dtype, index));
  }

  // Loads the rows and builds the label table. Returns whether the block needs shifts.
  __device__ bool begin() {
    const int row = threadIdx.x;
    const integer_list labels = p.args.row_labels;
    pending_integer own;
    own.load({element_at(labels.data, labels.dtype, first_row), labels.dtype},
             min(row, present_rows() - 1));
    fetch(length);
    prefetch();
    for (int slot = row; slot < shared.table.SLOTS; slot += THREADS) {
      shared.table.slots[slot] = shared.table.VACANT;
    }
    const bool large = mine.load(p.args, first_row + (block_row(0) & -WARP_ROWS));
    if (row < rows) {
      shared.table.labels[row] = own.value(labels);
      shared.positives[row] = 0;
      shared.shift[row][NEGATIVES] = shared.shift[row][POSITIVES] = 0;
    }
    const bool shifts = __syncthreads_or(large);
    if (row < rows) shared.owner[row] = shared.table.insert(row);
    __syncthreads();
    for (int half = 0; half < 2; half++) {
      mine.id[half] = (FIRST_ROW_ID + shared.owner[block_row(half)]) * 0x10001;
    }
    return shifts;
  }

  __device__ void fill_stage(shared_step<BITS> *steps, int left, bool counts) {
    uint32_t id = PADDING_ID;
    if (int(threadIdx.x) < left) {
      const int owner = shared.table.find(label.value(p.args.code_labels));
      id = owner < 0 ? UNMATCHED_ID : FIRST_ROW_ID + owner;
      if (counts && owner >= 0) atomicAdd(&shared.positives[owner], 1);
    }
    steps[threadIdx.x / STEP].store(threadIdx.x % STEP, code.value(p.args.codes), id);
  }

  // The main loop, which calls `visit` on this team's steps. The first stage has been fetched. One
  // barrier an iteration is enough: a buffer is written again only after the barrier of the
  // iteration in between, which no warp reaches while it still reads that buffer.
  template <typename Visit>
  __device__ void main_loop(bool counts, Visit visit) {
    for (int left = length, buffer = 0; left > 0; left -= THREADS, buffer ^= 1) {
      fill_stage(shared.stages[buffer], left, counts);
      fetch(left - THREADS);
      __syncthreads();
      const int steps = (min(left, THREADS) + STEP - 1) / STEP;
#pragma unroll 1
      for (int step = team; step < steps; step += p.teams) visit(shared.stages[buffer][step]);
    }
    __syncthreads();
  }

  __device__ void find_shifts(float (&shift)[2][SIDES]) {
    float maximum[2][SIDES] = {{-INFINITY, -INFINITY}, {-INFINITY, -INFINITY}};
    main_loop(false, [&](const shared_step<BITS> &step) { mine.update_maxima(step, maximum); });
    fetch(length);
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

  // Leaves each team's sums in shared memory. Tensor cores truncate as they accumulate, so every
  // STEPS_PER_FLUSH steps their sums are added to a second set by ordinary, rounded additions.
  template <typename Exponent>
  __device__ void accumulate(Exponent exponent) {
    step_sums recent = {}, all = {};
    const auto flush = [&] {
#pragma unroll
      for (int i = 0; i < SIDES * TILES * 4; i++) {
        float &sum = recent[i / 4 / TILES][i / 4 % TILES][i % 4];
        all[i / 4 / TILES][i / 4 % TILES][i % 4] += sum;
        sum = 0;
      }
    };
    unsigned steps = 0;
    main_loop(true, [&](const shared_step<BITS> &step) {
      mine.accumulate_step(step, recent, exponent);
      if (++steps % STEPS_PER_FLUSH == 0) flush();
    });
    flush();
#pragma unroll
    for (int i = 0; i < SIDES * TILES * 2; i++) {
      const int half = i % 2, tile = i / 2;
      const float *pair = &all[tile / TILES][tile % TILES][2 * half];
      const bool repeats =
          8 * (tile % TILES) == BITS;  // columns of totals: skipping half saves registers
      float *to = &shared.sums[team_row(half)][8 * tile + threadIdx.x % 4 * 2];
      *reinterpret_cast<float2 *>(to) = {0.5F * pair[0], repeats ? 0 : 0.5F * pair[1]};
    }
  }

  __device__ void finish() const {
    const int bits = p.args.bits, present = present_rows();
#pragma unroll 1
    for (int i = threadIdx.x; i < present * bits; i += THREADS) {
      const int row = i / bits, bit = i % bits;
      lse_totals t = {{shared.shift[row][NEGATIVES], shared.shift[row][POSITIVES]},
                      {},
                      shared.positives[shared.owner[row]]};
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

template <int BITS, int THREADS>
__global__ void __launch_bounds__(THREADS, 1)
    gather_lse_forward(const __grid_constant__ lse_plan p) {
  extern __shared__ uint4 shared_bytes[];
  block_task<BITS, THREADS> task{p, *reinterpret_cast<block_memory<BITS, THREADS> *>(shared_bytes)};
  if (task.begin()) {
    float shift[2][SIDES];
    task.find_shifts(shift);
    task.accumulate([&](int half, bool is_positive, float z) {
      const float by = is_positive ? shift[half][POSITIVES] : shift[half][NEGATIVES];
      return fminf(z * task.mine.unit[half] - by, 0);  // only the padding can exceed the maximum
    });
  } else {
    task.accumulate([](int, bool, float z) { return z; });
  }
  __syncthreads();
  task.finish();
}

// The two short kernels cost little but their launch latency, which programmatic dependent launch
// (PDL) hides on sm_90.
launch_shape pdl_grid(queue *q, int64_t count) {
  return with_pdl(q, grid_for(q, count, SHORT_THREADS));
}

__global__ void __launch_bounds__(SHORT_THREADS)
    gather_lse_merge(const __grid_constant__ gather_lse_args args, lse_parts parts) {
  pdl_launch_dependents();
  pdl_wait();
  GRID_LOOP(i, args.rows * args.bits) finish_parts(&args, parts, i / args.bits, int(i % args.bits));
}

__global__ void __launch_bounds__(SHORT_THREADS)
    gather_lse_backward(const __grid_constant__ gather_lse_backward_args args) {
  pdl_launch_dependents();
  pdl_wait();
  GRID_LOOP(i, args.rows * args.bits) store_bit_gradient(&args, i / args.bits, int(i % args.bits));
}

// The cost model: a plan's time in cycles, from counts of instructions. Blocks with more rows
// expand each code less often, but there are fewer of them, so the codes must be split into more
// parts.
double estimate_cycles(const lse_plan &p, int sm_count) {
  constexpr double BLOCK = 5000, MERGE = 4500, MERGED_PART = 100, FINISHED_BIT = 2;
  const double per_pair = (10 + p.args.bits / 8.0) / 128, per_code = (70 + p.args.bits) / 128.0;
  const int rows = p.row_warps * WARP_ROWS;
  const int64_t waves = ceil_div(ceil_div(p.args.rows, rows) * p.parts.count, sm_count);
  const double overhead = BLOCK + FINISHED_BIT * rows * p.args.bits;
  return double(waves) * (overhead + double(p.part_length) * (rows * per_pair + per_code)) +
         (p.parts.count > 1 ? MERGE + MERGED_PART * p.parts.count : 0);
}

// Splitting makes at most MAX_WAVES waves of blocks, which bounds the memory for partial sums
// whatever the shape.
lse_plan choose_plan(const gather_lse_args &args, int warps, int sm_count) {
  constexpr int MAX_WAVES = 3;
  lse_plan best = {};
  double least = INFINITY;
  for (int row_warps = 1; row_warps <= warps; row_warps++) {
    if (warps % row_warps != 0) continue;
    const int teams = warps / row_warps;
    const int64_t row_blocks = ceil_div(args.rows, row_warps * WARP_ROWS);
    const auto consider = [&](int64_t parts) {
      const int64_t length = round_up(ceil_div(args.columns, parts), teams * STEP);
      const lse_plan p = {args, row_warps, teams, length, {int(ceil_div(args.columns, length))}};
      const double cycles = estimate_cycles(p, sm_count);
      if (cycles < least) best = p, least = cycles;
    };
    for (int waves = 1; waves <= MAX_WAVES; waves++) {
      consider(max64(1, waves * sm_count / row_blocks));
    }
    for (int64_t parts = 1; parts * row_blocks < sm_count; parts *= 2) consider(parts);
    consider(1);
  }
  return best;
}

template <int BITS, int THREADS>
gk_status run(queue *q, const gather_lse_args &args) {
  constexpr size_t BYTES = sizeof(block_memory<BITS, THREADS>);
  static_assert(BYTES <= 99 << 10, "the most that a block gets on sm_86");
  lse_plan p = choose_plan(args, THREADS / WARP, q->sm_count);
  if (p.parts.count > 1 && !allocate_parts(q, &args, &p.parts)) return GK_ERROR_MEMORY;
  const int64_t blocks = ceil_div(args.rows, p.row_warps * WARP_ROWS) * p.parts.count;
  TRY(launch(q, gather_lse_forward<BITS, THREADS>, {blocks, THREADS, BYTES}, p));
  if (p.parts.count == 1) return GK_OK;
  return launch(q, gather_lse_merge, pdl_grid(q, args.rows * args.bits), args, p.parts);
}

}  // namespace

// Wider codes need more accumulator registers, which leaves room for fewer threads.
gk_status cuda_gather_lse(queue *q, const gather_lse_args *args) {
  if (args->bits <= 16) return run<16, 512>(q, *args);
  if (args->bits <= 31) return run<31, 384>(q, *args);
  if (args->bits <= 32) return run<32, 384>(q, *args);
  return args->bits <= 48 ? run<48, 256>(q, *args) : run<64, 256>(q, *args);
}

gk_status cuda_gather_lse_backward(queue *q, const gather_lse_backward_args *args) {
  return launch(q, gather_lse_backward, pdl_grid(q, args->rows * args->bits), *args);
}
