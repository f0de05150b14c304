// Top-k of each row of x [rows, length], sorted, by one of two methods.
//
// For a small k, topk_select gives each row a team of threads, which takes k arg-max reductions,
// each over the elements that rank below the last result. This needs no scratch memory.
//
// Otherwise it is a merge sort, which also spreads a long row over many blocks. topk_sort_tile
// sorts tiles of a row in shared memory, and keeps the first k of each as a sorted run. If k is
// small beside a tile, a threshold first removes most of the tile's elements, and the same kernel
// then joins many runs at a time. Longer runs are merged in pairs by topk_merge.
#include "cuda/pdl.cuh"
#include "ops/indexing/common.h"
#include "ops/reduce/common.h"
#include "ops/rowwise/cuda_rows.cuh"

namespace {

constexpr int64_t MAX_SELECT_K = 8;
constexpr int PER_THREAD = 8, LARGEST_TILE = PER_THREAD * LARGEST_TEAM;
constexpr int LARGEST_FILTERED_K = LARGEST_TEAM / 2;
constexpr int LONGEST_STRETCH = 8;

// Padding, which every element outranks.
__device__ candidate sentinel() {
  return {INT64_MIN, INT64_MAX};
}

TEAM_KERNEL void topk_select(const __grid_constant__ topk_args args, int team_size) {
  team t(args.rows, team_size);
  candidate last = {INT64_MAX, -1};
  for (int64_t place = 0; place < args.k; place++) {
    candidate best = sentinel();
    for (int64_t index = t.rank; index < t.length; index += t.size) {
      candidate c = candidate_at(&args, t.row, index);
      if (outranks(last, c) && outranks(c, best)) best = c;
    }
    last.key = t.reduce(best.key, max_op());
    last.index = -t.reduce(best.key == last.key ? -best.index : -INT64_MAX, max_op());
    if (t.leads()) store_topk(&args, t.row, place, last.index);
  }
}

// Each row is cut into runs of `width` positions. The indices of the best `kept` of each run are
// stored in order; the last run may have fewer. When one run covers the row, it is the result.
struct sorted_runs {
  int64_t width, count, kept;
  int64_t *indices;  // [rows, count, kept], or NULL for the row itself, as runs of one position

  __device__ int64_t *of(int64_t row, int64_t run) const {
    return indices + (row * count + run) * kept;
  }

  __host__ __device__ int64_t length(const topk_args &args, int64_t run) const {
    return min64(kept, args.rows.length - run * width);  // not positive past the last run
  }

  // In all the runs of one row.
  __host__ __device__ int64_t entries(const topk_args &args) const {
    return (count - 1) * kept + length(args, count - 1);
  }

  __device__ void store(const topk_args &args, int64_t row, int64_t run, int64_t place,
                        int64_t index) const {
    if (count == 1) {
      store_topk(&args, row, place, index);
    } else {
      of(row, run)[place] = index;
    }
  }
};

// Bitonic sort of `size` entries, a power of two.
__device__ void bitonic_sort(candidate *tile, unsigned size) {
  for (unsigned length = 2; length <= size; length *= 2) {
    for (unsigned gap = length / 2; gap > 0; gap /= 2) {
      __syncthreads();
      for (unsigned pair = threadIdx.x; pair < size / 2; pair += blockDim.x) {
        unsigned low = 2 * pair - (pair & (gap - 1));
        candidate a = tile[low], b = tile[low + gap];
        if (outranks(b, a) == ((low & length) == 0)) {
          tile[low] = b;
          tile[low + gap] = a;
        }
      }
    }
  }
  __syncthreads();
}

// A key that at least k of the block's elements reach, given each thread's best. Every warp finds
// one that its share of k reach, and the lowest of those serves. k is at most the block's threads.
__device__ int64_t threshold_key(int64_t best, int k) {
  int share = (k * WARP + blockDim.x - 1) / blockDim.x, reaching = 0;
#pragma unroll 8
  for (int lane = 0; lane < WARP; lane++) reaching += __shfl_sync(ALL_LANES, best, lane) >= best;
  int64_t of_warp = warp_reduce(reaching >= share ? best : INT64_MIN, max_op());
  return ~block_reduce(~of_warp, max_op());
}

// A float's key has room for its entry's number, which breaks ties as the index would, so keys
// alone rank such entries. Here and below, a DTYPE of f64 stands for every dtype but the float
// ones.
template <gk_dtype DTYPE>
__device__ candidate keyed(const topk_args &args, int64_t row, int64_t index, int entry) {
  if (DTYPE == GK_F64) return candidate_at(&args, row, index);
  int32_t key = real_key(load_float(args.x, DTYPE, row * args.rows.length + index), 0);
  return {int64_t(args.smallest ? ~key : key) * (1LL << 32) + (LARGEST_TILE - entry), index};
}

// A block makes one run of `out` from `span` entries of `in`. The order in which they reach the
// tile varies, but no two rank alike, so the sorted order does not.
template <gk_dtype DTYPE>
TEAM_KERNEL void topk_sort_tile(const __grid_constant__ topk_args given, sorted_runs in,
                                sorted_runs out, int span) {
  extern __shared__ candidate tile[];
  __shared__ unsigned size;
  topk_args args = given;
  if (DTYPE != GK_F64) args.rows.dtype = DTYPE;
  int64_t row = blockIdx.x / unsigned(out.count), run = blockIdx.x % unsigned(out.count);
  int count = int(min64(span, in.entries(args) - run * span));
  if (threadIdx.x == 0) size = 0;
  pdl_launch_dependents();
  pdl_wait();

  // The threshold is highest if all warps hold like values, so sorted runs are dealt across them.
  int first =
      in.indices ? threadIdx.x % WARP * (blockDim.x / WARP) + threadIdx.x / WARP : threadIdx.x;
  const auto entry = [&](int i) { return first + i * int(blockDim.x); };

  // Entries past the end repeat the last one, so that no load waits behind a branch.
  candidate own[PER_THREAD];
#pragma unroll
  for (int i = 0; i < PER_THREAD; i++) {
    own[i].index = run * span + min(entry(i), count - 1);
    if (in.indices) own[i].index = in.of(row, 0)[own[i].index];
  }
  int64_t best = INT64_MIN;
#pragma unroll
  for (int i = 0; i < PER_THREAD; i++) {
    own[i] = keyed<DTYPE>(args, row, own[i].index, entry(i));
    if (entry(i) < count) best = max64(best, own[i].key);
  }
  __syncthreads();
  int64_t least = args.k <= blockDim.x / 2 ? threshold_key(best, int(args.k)) : INT64_MIN;
  unsigned stays = 0;
#pragma unroll
  for (int i = 0; i < PER_THREAD; i++) stays |= (entry(i) < count && own[i].key >= least) << i;
  unsigned next = stays ? atomicAdd(&size, __popc(stays)) : 0;
#pragma unroll
  for (int i = 0; i < PER_THREAD; i++) {
    if (stays >> i & 1) tile[next++] = own[i];
  }
  __syncthreads();

  int kept = int(out.length(args, run));
  if (size <= blockDim.x) {  // counting the betters of each entry is then faster than a sort
    if (threadIdx.x >= size) return;
    candidate c = tile[threadIdx.x];
    int place = 0;
#pragma unroll 8
    for (unsigned i = 0; i < size; i++) {
      place += DTYPE == GK_F64 ? outranks(tile[i], c) : tile[i].key > c.key;
    }
    if (place < kept) out.store(args, row, run, place, c.index);
    return;
  }
  unsigned padded = 2U << (31 - __clz(size - 1));
  for (unsigned i = size + threadIdx.x; i < padded; i += blockDim.x) tile[i] = sentinel();
  bitonic_sort(tile, padded);
  for (int i = threadIdx.x; i < kept; i += blockDim.x) out.store(args, row, run, i, tile[i].index);
}

// Merge path: a thread makes `stretch` consecutive entries of a run of `out`. A binary search finds
// how many of the entries before them come from the first of the two runs, and it merges from
// there.
__global__ void topk_merge(const __grid_constant__ topk_args args, sorted_runs in, sorted_runs out,
                           int stretch) {
  const int64_t stretches = ceil_div(out.kept, stretch);
  GRID_LOOP(i, args.rows.count * out.count * stretches) {
    const int64_t run = i / stretches % out.count, row = i / stretches / out.count;
    const int64_t start = i % stretches * stretch;
    const int64_t end = min64(start + stretch, out.length(args, run));
    if (start >= end) continue;
    const int64_t lengths[2] = {in.length(args, 2 * run), max64(in.length(args, 2 * run + 1), 0)};
    const auto entry = [&](int side, int64_t place) {
      if (place >= (side ? lengths[1] : lengths[0])) return sentinel();
      return candidate_at(&args, row, in.of(row, 2 * run + side)[place]);
    };
    int64_t taken = max64(start - lengths[1], 0), most = min64(start, lengths[0]);
    while (taken < most) {
      const int64_t middle = (taken + most) / 2;
      if (outranks(entry(0, middle), entry(1, start - 1 - middle))) {
        taken = middle + 1;
      } else {
        most = middle;
      }
    }
    candidate first = entry(0, taken), second = entry(1, start - taken);
    for (int64_t place = start; place < end; place++) {
      const bool from_first = outranks(first, second);
      out.store(args, row, run, place, from_first ? first.index : second.index);
      if (place + 1 == end) break;
      taken += from_first;
      const candidate next = entry(!from_first, from_first ? taken : place + 1 - taken);
      first = from_first ? next : first;
      second = from_first ? second : next;
    }
  }
}

sorted_runs runs_of(const topk_args &args, int64_t width) {
  return {width, ceil_div(args.rows.length, width), min64(width, args.k), nullptr};
}

// What the next pass makes of these runs: as few as tiles allow, of equal widths, or else pairs.
sorted_runs next_runs(const queue *q, const topk_args &args, const sorted_runs &in) {
  // With no threshold, a large tile keeps its block busy for long, which only many rows can hide.
  bool filters = args.k <= LARGEST_FILTERED_K;
  bool is_large = args.rows.count * args.rows.length > q->sm_count * LARGEST_TILE / 2;
  int tile = filters || is_large ? LARGEST_TILE : 2 * LARGEST_TEAM;
  int64_t most = filters || in.width == 1 ? tile / in.kept : 2;
  return runs_of(args, in.width * ceil_div(in.count, ceil_div(in.count, most)));
}

gk_status run_pass(queue *q, const topk_args &args, const sorted_runs &in, const sorted_runs &out) {
  if (in.indices && args.k > LARGEST_FILTERED_K) {
    // A longer stretch shares one search among more entries, but leaves fewer threads.
    const int64_t runs = args.rows.count * out.count;
    const int stretch = int(min64(ceil_div(runs * out.kept, q->sm_count * 2048), LONGEST_STRETCH));
    const launch_shape shape = grid_for(q, runs * ceil_div(out.kept, stretch));
    return launch(q, topk_merge, shape, args, in, out, stretch);
  }
  int span = int(out.width / in.width * in.kept), tile = 2 * WARP;
  while (tile < span) tile *= 2;
  // Many rows fill the GPU by themselves, and then few threads with more work each are faster.
  int64_t blocks = args.rows.count * out.count;
  int wanted =
      blocks > q->sm_count && 2 * args.k <= tile / PER_THREAD ? tile / PER_THREAD : tile / 2;
  launch_shape shape = {blocks, max(WARP, min(wanted, LARGEST_TEAM)), tile * sizeof(candidate)};
  shape.most_shared_bytes = LARGEST_TILE * sizeof(candidate);
  shape.pdl = in.indices && cuda_of(q)->hopper;
  const auto run = [&](auto type) {
    return launch(q, topk_sort_tile<type.value>, shape, args, in, out, span);
  };
  gk_dtype dtype = args.rows.dtype;
  return dtype_is_float(dtype) ? with_float(dtype, run) : run(dtype_constant<GK_F64>());
}

gk_status sort_rows(queue *q, const topk_args &args) {
  sorted_runs in = runs_of(args, 1);
  int64_t room = 0;  // the most indices that any pass stores
  for (sorted_runs r = next_runs(q, args, in); r.count > 1; r = next_runs(q, args, r)) {
    room = max64(room, args.rows.count * r.count * r.kept);
  }
  auto *buffers = static_cast<int64_t *>(queue_scratch(q, 2 * room * sizeof(int64_t)));
  if (!buffers) return GK_ERROR_MEMORY;
  do {
    sorted_runs out = next_runs(q, args, in);
    out.indices = in.indices == buffers ? buffers + room : buffers;
    TRY(run_pass(q, args, in, out));
    in = out;
  } while (in.count > 1);
  return GK_OK;
}

}  // namespace

gk_status cuda_topk(queue *q, const topk_args *args) {
  constexpr int64_t LONGEST_SCAN = 16 * LARGEST_TEAM;  // a longer row deserves several blocks
  bool by_selection = args->k <= MAX_SELECT_K &&
                      (args->rows.length <= LONGEST_SCAN || args->rows.count >= q->sm_count);
  return by_selection ? launch_teams<4>(q, topk_select, *args) : sort_rows(q, *args);
}
