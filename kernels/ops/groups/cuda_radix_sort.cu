// A stable LSD radix sort of ids [rows] into groups, and the scan that turns sizes into offsets.
//
// A digit has up to 10 bits, so up to 1024 groups take one pass. In a pass, each warp owns a
// contiguous run of the ids. radix_sort_histogram counts the digits of each block. In
// radix_sort_scatter every block sums and scans those histograms for itself, which costs less than
// a separate launch for the scan, and then its warps scatter their ids in order, ranking equal
// digits by a ballot on each bit. A sort that fits one block skips the histogram kernel.
#include "cuda/pdl.cuh"
#include "cuda/scan.cuh"
#include "ops/groups/common.h"

namespace {

constexpr int MAX_THREADS = 1024;
constexpr int DIGIT_BITS = 10, MAX_BINS = 1 << DIGIT_BITS;
constexpr int COUNTERS = 8192;  // of a block: one for each warp and digit
constexpr int FEW_IDS = 16384, MAX_BLOCKS = 128;

static_assert(MAX_BINS == MAX_RANKED_GROUPS, "one pass ranks its groups, and several do not");

// One block scans the sizes into offsets, and ranks the groups.
__global__ void __launch_bounds__(MAX_THREADS, 1)
    scan_group_sizes(const __grid_constant__ partition_args args, fault_sink faults) {
  __shared__ int32_t offsets[MAX_RANKED_GROUPS + 1];
  const group_table &table = args.table;
  int64_t sum = 0;
  for (int64_t first = 0; first < table.count; first += blockDim.x) {
    int64_t group = first + threadIdx.x;
    int64_t size = group < table.count ? checked_size(&args, faults, group) : 0;
    const auto plus = [](int64_t a, int64_t b) { return add_sizes(a, b); };
    int32_t offset = int32_t(min64(block_exclusive_scan(size, sum, plus), table.rows));
    if (group < table.count) table.offsets[group] = offset;
    if (group < min64(table.count, MAX_RANKED_GROUPS)) offsets[group] = offset;
  }
  if (threadIdx.x == 0) {
    end_partition(&table, faults, sum);
    if (table.count <= MAX_RANKED_GROUPS) offsets[table.count] = int32_t(table.rows);
  }
  __syncthreads();
  GRID_LOOP(group, table.count) rank_group(&table, offsets, group);
}

struct sort_pass {
  sort_ids_args args;        // with this pass's input and outputs
  const int32_t *positions;  // each id's original position; NULL in the first pass
  int32_t *counts;           // [blocks, bins]; NULL for a single block
  int64_t run;               // the number of ids that a warp owns
  int shift, bits;
  bool single_pass;  // there is no other pass, so a bin is a group
  fault_sink faults;

  __host__ __device__ int bins() const { return 1 << bits; }
  __device__ int digit(int32_t id) const { return (id >> shift) & (bins() - 1); }
  __device__ int64_t run_start() const {
    return (blockIdx.x * blockDim.x + threadIdx.x) / WARP * run;
  }
  __device__ int64_t run_end() const { return min64(run_start() + run, args.table.rows); }
};

__device__ void clear(int32_t *counters, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) counters[i] = 0;
}

__device__ void count_run(const sort_pass &pass, int32_t *counters) {
  for (int64_t i = pass.run_start() + threadIdx.x % WARP; i < pass.run_end(); i += WARP) {
    atomicAdd(&counters[pass.digit(checked_id(&pass.args, pass.faults, i))], 1);
  }
}

__global__ void __launch_bounds__(MAX_THREADS, 1)
    radix_sort_histogram(const __grid_constant__ sort_pass pass) {
  __shared__ int32_t counters[MAX_BINS];
  clear(counters, pass.bins());
  pdl_wait_and_pass();
  __syncthreads();
  count_run(pass, counters);
  __syncthreads();
  for (int bin = threadIdx.x; bin < pass.bins(); bin += blockDim.x) {
    pass.counts[blockIdx.x * pass.bins() + bin] = counters[bin];
  }
}

// Sums the histograms of the blocks before this one, and of the blocks after it.
__device__ void count_other_blocks(const sort_pass &pass, int32_t *before, int32_t *after) {
  int own = blockIdx.x, count = gridDim.x * pass.bins();
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    int block = i >> pass.bits, ids = __ldg(&pass.counts[i]);
    atomicAdd(&(block < own ? before : after)[i & (pass.bins() - 1)], block == own ? 0 : ids);
  }
}

// Turns `counters` from each warp's histogram into the offset of that warp within each bin. Turns
// `starts` from the histogram of the later blocks into each bin's first row.
__device__ void scan_bins(const sort_pass &pass, const int32_t *before, int32_t *counters,
                          int32_t *starts) {
  int32_t rows = 0;
  for (int first = 0; first < pass.bins(); first += blockDim.x) {
    int bin = first + threadIdx.x;
    int32_t size = 0;
    if (bin < pass.bins()) {
      size = before[bin];
      for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) {
        int32_t &counter = counters[warp * pass.bins() + bin], ids = counter;
        counter = size;
        size += ids;
      }
      size += starts[bin];
    }
    int32_t start = block_exclusive_scan(size, rows, sum_op());
    if (bin < pass.bins()) starts[bin] = start;
  }
  if (threadIdx.x == 0) starts[pass.bins()] = rows;
}

// Lanes with the same digit take consecutive rows in lane order, which keeps the sort stable.
__device__ void scatter_run(const sort_pass &pass, const int32_t *starts, int32_t *next) {
  unsigned lane = threadIdx.x % WARP;
  for (int64_t first = pass.run_start(); first < pass.run_end(); first += WARP) {
    int64_t i = first + lane;
    bool live = i < pass.run_end();
    int32_t id = live ? checked_id(&pass.args, pass.faults, i) : 0;
    int bin = live ? pass.digit(id) : -1;
    unsigned peers = __ballot_sync(ALL_LANES, live);
    for (int bit = 0; bit < pass.bits; bit++) {
      unsigned set = __ballot_sync(ALL_LANES, bin >> bit & 1);
      peers &= bin >> bit & 1 ? set : ~set;
    }
    int ahead = __popc(peers & ((1U << lane) - 1));
    if (live) {
      int32_t position = pass.positions ? pass.positions[i] : int32_t(i);
      place_id(&pass.args, id, position, starts[bin] + next[bin] + ahead);
    }
    __syncwarp();
    if (live && ahead == 0) next[bin] += __popc(peers);
    __syncwarp();
  }
}

__device__ void store_group(const sort_ids_args &args, int64_t group, int32_t start, int32_t end,
                            const int32_t *offsets) {
  args.table.offsets[group] = start;
  if (group == args.table.count) return;
  args.sizes[group] = end - start;
  rank_group(&args.table, offsets, group);
}

__global__ void __launch_bounds__(MAX_THREADS, 1)
    radix_sort_scatter(const __grid_constant__ sort_pass pass) {
  __shared__ int32_t counters[COUNTERS], before[MAX_BINS], starts[MAX_BINS + 1];
  int32_t *own_counters = &counters[threadIdx.x / WARP * pass.bins()];
  clear(counters, blockDim.x / WARP * pass.bins());
  clear(before, pass.bins());
  clear(starts, pass.bins());
  pdl_wait_and_pass();
  __syncthreads();
  count_run(pass, own_counters);
  if (pass.counts) count_other_blocks(pass, before, starts);
  __syncthreads();
  scan_bins(pass, before, counters, starts);
  __syncthreads();
  scatter_run(pass, starts, own_counters);
  if (!pass.single_pass) return;
  int64_t count = pass.args.table.count;
  GRID_LOOP(group, count + 1) {
    store_group(pass.args, group, starts[group], starts[min64(group + 1, count)], starts);
  }
}

// The number of sorted ids below `id`.
__device__ int32_t lower_bound(const sort_ids_args &args, int64_t id) {
  int64_t low = 0, high = args.table.rows;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    int32_t there = args.sorted[middle];
    if ((there < 0 ? args.table.count - 1 : there) < id) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return int32_t(low);
}

// Finds the offsets after a sort of several passes, by binary search. There are then too many
// groups to rank, so rank_group reads no offsets, which other threads are still writing.
__global__ void radix_sort_find_offsets(const __grid_constant__ sort_ids_args args) {
  GRID_LOOP(group, args.table.count + 1) {
    store_group(args, group, lower_bound(args, group), lower_bound(args, group + 1),
                args.table.offsets);
  }
}

gk_status run_pass(queue *q, const sort_pass &pass, launch_shape shape) {
  if (pass.counts) TRY(launch(q, radix_sort_histogram, with_pdl(q, shape), pass));
  return launch(q, radix_sort_scatter, with_pdl(q, shape), pass);
}

// The passes ping-pong between the outputs and scratch memory, and the last writes the outputs.
gk_status run_passes(queue *q, sort_pass pass, launch_shape shape, int passes) {
  const sort_ids_args last = pass.args;
  auto *spare = static_cast<int32_t *>(queue_scratch(q, 2 * last.table.rows * sizeof(int32_t)));
  if (!spare) return GK_ERROR_MEMORY;
  for (int left = passes - 1; left >= 0; left--) {
    pass.args.sorted = left % 2 ? spare : last.sorted;
    pass.args.order = left % 2 ? spare + last.table.rows : last.order;
    pass.args.inverse = left == 0 ? last.inverse : nullptr;
    TRY(run_pass(q, pass, shape));
    pass.args.ids = pass.args.sorted;
    pass.args.dtype = GK_I32;
    pass.positions = pass.args.order;
    pass.shift += pass.bits;
  }
  if (!last.sizes) return GK_OK;
  return launch(q, radix_sort_find_offsets, grid_for(q, last.table.count + 1), last);
}

}  // namespace

gk_status cuda_partition(queue *q, const partition_args *args) {
  int threads = int(min64(round_up(max64(args->table.count, 1), WARP), MAX_THREADS));
  return launch(q, scan_group_sizes, {1, threads}, *args, queue_faults(q, "sizes"));
}

gk_status cuda_sort_ids(queue *q, const sort_ids_args *args) {
  int id_bits = 1;
  while (int64_t(1) << id_bits < args->table.count) id_bits++;
  int passes = int(ceil_div(id_bits, DIGIT_BITS));
  sort_pass pass = {*args};
  pass.bits = int(ceil_div(id_bits, passes));
  pass.single_pass = passes == 1;
  pass.faults = queue_faults(q, args->name);

  // A block's scattered stores are slow, but every block reads all the others' histograms.
  int64_t rows = args->table.rows;
  int64_t per_block = max64(rows <= FEW_IDS ? MAX_THREADS / 2 : MAX_THREADS, 2 * pass.bins());
  int64_t warps = min64(COUNTERS / pass.bins(), min64(per_block, MAX_THREADS) / WARP);
  int64_t blocks = min64(max64(ceil_div(rows, per_block), 1), MAX_BLOCKS);
  pass.run = round_up(ceil_div(rows, blocks * warps), WARP);
  if (blocks > 1) {
    pass.counts = static_cast<int32_t *>(queue_scratch(q, blocks * pass.bins() * sizeof(int32_t)));
    if (!pass.counts) return GK_ERROR_MEMORY;
  }
  launch_shape shape = {blocks, int(warps * WARP)};
  return passes == 1 ? run_pass(q, pass, shape) : run_passes(q, pass, shape, passes);
}
