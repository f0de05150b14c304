// Softmax, reductions, broadcasts, gather and scatter on block-sparse (BSR) tensors, whose values
// are [count, block, block].
//
// The softmax and the row reductions use the register cache and the online softmax of the dense
// kernels, with a different team. One row of a sparse block is too short to fill a cache line, so a
// team takes a row tile: a few consecutive rows of one block row (a "line"), which are contiguous
// within each sparse block. The team is divided into slots. A slot covers the tile's part of one
// sparse block, and the slots take the line's blocks in turn. So a thread stays in one row, and at
// one offset within the blocks.
//
// The other kernels are grid-stride loops: over vectors for the broadcast, and else over elements.
#include "ops/rowwise/cuda_softmax.cuh"
#include "ops/sparse_rows/common.h"

namespace {

struct row_tile_plan {
  int across, rows, slots;  // log2 of: vectors in a block's row, rows in a tile, slots in a team
  int stride;               // between a thread's vectors
  int64_t count;

  __host__ __device__ int lanes() const { return across + rows; }
  __host__ __device__ int size() const { return 1 << (lanes() + slots); }
};

struct row_tile_team {
  const layout_view &layout;
  const row_tile_plan &plan;
  int32_t line, number;  // `number` is that of this thread's first sparse block
  int rank, place;       // its index in the team, and its vectors' offset in their blocks
  bool has_tile;         // false for spare teams, which must still take part in reductions
  int64_t first;
  int stride, steps;

  __device__ row_tile_team(const layout_view &v, const row_tile_plan &p) : layout(v), plan(p) {
    int64_t tile = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) >> (p.lanes() + p.slots);
    rank = threadIdx.x & (p.size() - 1);
    has_tile = tile < p.count;
    line = has_tile ? int32_t(tile >> (v.shift - p.rows)) : 0;
    int top = int(tile << p.rows) & (v.block - 1), lane = rank & ((1 << p.lanes()) - 1);
    place = (top << v.shift) + (lane << (v.shift - p.across));
    int slot = rank >> p.lanes(), begin = v.row_start[line], length = v.row_start[line + 1] - begin;
    steps = has_tile && slot < length ? ((length - 1 - slot) >> p.slots) + 1 : 0;
    number = steps > 0 ? begin + slot : 0;
    first = (int64_t(number) << 2 * v.shift) + place;
    stride = p.stride;
  }

  __device__ int width(int) const { return min(layout.block, VECTOR); }
  __device__ int32_t mask(int step) const { return layout.mask[number + (step << plan.slots)]; }

  template <int MOST>
  __device__ bool are_full(int step, int count) const {
    if (layout.masks == 0) return true;
    int32_t highest = FULL_BLOCK;
#pragma unroll
    for (int k = 0; k < MOST; k++) highest = max(highest, mask(step + min(k, count - 1)));
    return highest == FULL_BLOCK;
  }

  __device__ unsigned present(int step) const {
    unsigned bits = layout_eight_bits(&layout, mask(step), place & ~7) >> (place & 7);
    return bits & ((1U << width(step)) - 1);
  }

  // The bits of a thread's rank that say which row of the tile it is in.
  __device__ int row_bits() const {
    return (1 << plan.lanes()) - (1 << plan.across);
  }

  // Whether this thread is the one that writes its row's own results.
  __device__ bool leads() const {
    return has_tile && (rank & ~row_bits()) == 0;
  }

  // Reduces over the threads in this one's row: by shuffles within a warp, and through shared
  // memory between warps. Every thread of the thread block must call it.
  template <typename T, typename Op>
  __device__ T reduce(T value, Op op) const {
    int steps_to_take = (plan.size() - 1) & ~row_bits();
#pragma unroll
    for (int step = 1; step < WARP; step *= 2) {
      if (steps_to_take & step) value = op(value, __shfl_xor_sync(ALL_LANES, value, step));
    }
    if (plan.size() <= WARP) return value;
    __shared__ T partial[LARGEST_TEAM];
    __syncthreads();  // the previous call has read `partial`
    partial[rank] = value;
    __syncthreads();
    value = partial[rank % WARP];
#pragma unroll 2
    for (int at = rank % WARP + WARP; at < plan.size(); at += WARP) value = op(value, partial[at]);
    return value;
  }
};

// The sparse blocks of a line that a team should cache at once. A few lines may be much longer than
// the rest, as for global tokens. Those are read twice, so that the teams of the other lines are
// not mostly idle.
int64_t blocks_to_cache(const layout_view &v) {
  constexpr int MAX_REFILLS = 16;
  int64_t twice_mean = ceil_div(2 * int64_t(v.count), max64(int64_t(v.batch) * v.block_rows, 1));
  return max64(min64(v.longest_row, twice_mean), v.longest_row / MAX_REFILLS);
}

// A slot has 16 lanes, for 256 contiguous bytes or more, unless a long line then would not fit.
row_tile_plan plan_row_tiles(const layout_view &v, int capacity) {
  constexpr int WIDEST = 4, NARROWEST = 2;
  row_tile_plan p = {v.shift > 3 ? v.shift - 3 : 0};
  p.rows = int(min64(v.shift, WIDEST - p.across));
  for (int64_t blocks = blocks_to_cache(v); capacity << p.slots < blocks; p.slots++) {
    if (p.size() < LARGEST_TEAM) continue;
    if (p.rows == 0 || p.lanes() <= NARROWEST) break;
    p.rows--;
  }
  p.stride = 1 << (2 * v.shift + p.slots);
  p.count = int64_t(v.batch) * v.block_rows << (v.shift - p.rows);
  return p;
}

template <typename Kernel, typename Args>
gk_status launch_row_tiles(queue *q, Kernel kernel, const Args &args, int capacity) {
  row_tile_plan plan = plan_row_tiles(args.layout, capacity);
  return launch(q, kernel, grid_of_teams(plan.count, plan.size()), args, plan);
}

// The vectorised instances take only a positive scale, which saves a multiplication an element.
template <typename Io>
TEAM_KERNEL void bsr_softmax_forward(const __grid_constant__ sparse_softmax_args args,
                                     const __grid_constant__ row_tile_plan plan) {
  row_tile_team t(args.layout, plan);
  row_cache<Io, row_tile_team> cache(t, args.dtype, args.x);
  float sign = Io::WHOLE || args.scale > 0 ? 1.0F : args.scale < 0 ? -1.0F : 0.0F;
  float rate = args.scale == 0 ? LOG2_EF : fminf(fabsf(args.scale) * LOG2_EF, FLT_MAX);
  softmax_row(cache, {sign, rate}, false, args.y);
}

template <typename Io>
TEAM_KERNEL void bsr_softmax_backward(const __grid_constant__ sparse_softmax_backward_args args,
                                      const __grid_constant__ row_tile_plan plan) {
  row_tile_team t(args.layout, plan);
  row_cache<Io, row_tile_team, 2> cache(t, args.dtype, args.y, args.dy);
  softmax_gradient_row(cache, args.scale, false, args.dx);
}

template <typename Cache>
__device__ __forceinline__ row_argmax sum_of_row(Cache &cache) {
  float sum = 0;
  cache.read([&](row_step<1> &p) { EACH_ELEMENT(i) sum += p.of[0].at[i]; });
  return {cache.team.reduce(sum, sum_op()), NOWHERE};
}

template <typename Cache>
__device__ __forceinline__ row_argmax row_maximum(Cache &cache) {
  row_argmax best = {-INFINITY, NOWHERE};  // at first, `offset` counts this thread's elements
  cache.read([&](row_step<1> &p) {
    EACH_ELEMENT(i) {
      if (p.present >> i & 1) update_argmax(&best, p.of[0].at[i], p.step * VECTOR + i);
    }
  });
  int found = int(best.offset);
  if (found != NOWHERE) best.offset = cache.offset(found / VECTOR) + found % VECTOR;
  // Offsets rise along a row, and as unsigned numbers NOWHERE is the last of all.
  float largest = cache.team.reduce(best.value, max_op());
  uint64_t own = best.value == largest || best.value != best.value ? best.offset : NOWHERE;
  return {largest, int64_t(~cache.team.reduce(~own, max_op()))};
}

template <typename Io>
__global__ __launch_bounds__(LARGEST_TEAM) void bsr_row_reduce(
    const __grid_constant__ sparse_row_reduce_args args,
    const __grid_constant__ row_tile_plan plan) {
  row_tile_team t(args.layout, plan);
  row_cache<Io, row_tile_team> cache(t, args.x_dtype, args.x);
  row_argmax result = args.maximum ? row_maximum(cache) : sum_of_row(cache);
  if (t.leads()) finish_row(&args, t.line, t.place >> args.layout.shift, result);
}

template <typename... Arrays>
bool has_whole_vectors(const layout_view &v, const Arrays *...arrays) {
  return v.block >= VECTOR && are_aligned(arrays...);
}

// ---- Kernels in which each thread works alone ----

__global__ void bsr_column_sum(const __grid_constant__ sparse_column_sum_args args, int64_t count) {
  GRID_LOOP(i, count) sum_column(&args, i);
}

__global__ void bsr_broadcast(const __grid_constant__ sparse_broadcast_args args, int width,
                              int64_t count) {
  GRID_LOOP(i, count) {
    float8 v = args.x ? load_some(args.x, args.x_dtype, i * width, width) : float8{};
    broadcast_run(&args, i * width, width, v.at);
    store_some(args.y, args.y_dtype, i * width, width, v);
  }
}

__global__ void bsr_gather(const __grid_constant__ sparse_follow_args args, fault_sink faults) {
  GRID_LOOP(i, packed_size(&args.pointers.own)) follow_element(&args, i, faults);
}

__global__ void bsr_scatter_last(const __grid_constant__ sparse_store_args args) {
  GRID_LOOP(i, packed_size(&args.own)) store_element(&args, i);
}

__global__ void bsr_gather_by_offset(const __grid_constant__ sparse_fetch_args args) {
  GRID_LOOP(i, args.count) fetch_element(&args, i);
}

}  // namespace

gk_status cuda_sparse_softmax(queue *q, const sparse_softmax_args *args) {
  bool vectorised = args->scale > 0 && has_whole_vectors(args->layout, args->x, args->y);
  return with_io(args->dtype, vectorised, [&](auto io) {
    return launch_row_tiles(q, bsr_softmax_forward<decltype(io)>, *args, io.capacity(1));
  });
}

gk_status cuda_sparse_softmax_backward(queue *q, const sparse_softmax_backward_args *args) {
  bool whole = has_whole_vectors(args->layout, args->y, args->dy, args->dx);
  return with_io(args->dtype, whole, [&](auto io) {
    return launch_row_tiles(q, bsr_softmax_backward<decltype(io)>, *args, io.capacity(2));
  });
}

gk_status cuda_sparse_row_reduce(queue *q, const sparse_row_reduce_args *args) {
  return with_io(args->x_dtype, has_whole_vectors(args->layout, args->x), [&](auto io) {
    return launch_row_tiles(q, bsr_row_reduce<decltype(io)>, *args, io.capacity(1));
  });
}

gk_status cuda_sparse_column_sum(queue *q, const sparse_column_sum_args *args) {
  int64_t count = int64_t(args->layout.batch) * args->layout.cols;
  return launch(q, bsr_column_sum, grid_for(q, count), *args, count);
}

gk_status cuda_sparse_broadcast(queue *q, const sparse_broadcast_args *args) {
  int width = int(min64(args->layout.block, VECTOR));
  int64_t count = packed_size(&args->layout) / width;
  return launch(q, bsr_broadcast, grid_for(q, count), *args, width, count);
}

gk_status cuda_sparse_follow(queue *q, const sparse_follow_args *args) {
  launch_shape shape = grid_for(q, packed_size(&args->pointers.own));
  return launch(q, bsr_gather, shape, *args, queue_faults(q, nullptr));
}

gk_status cuda_sparse_store(queue *q, const sparse_store_args *args) {
  return launch(q, bsr_scatter_last, grid_for(q, packed_size(&args->own)), *args);
}

gk_status cuda_sparse_fetch(queue *q, const sparse_fetch_args *args) {
  return launch(q, bsr_gather_by_offset, grid_for(q, args->count), *args);
}
