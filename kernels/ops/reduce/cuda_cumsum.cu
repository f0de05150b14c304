// Running sums of [outer, length, inner] along the middle axis, by reduce-then-scan.
//
// If there are too few lines to fill the GPU, each is cut into parts. A first pass sums each part,
// those totals are scanned in turn, and the last pass scans each part from the total before it. The
// order is fixed, which a single pass with look-back would not give.
//
// Along rows, a warp takes a part, 32 elements at a time, and scans them with shuffles. Down
// columns, a thread does, so that neighbouring threads read neighbouring columns.
#include <type_traits>

#include "cuda/cuda.cuh"

namespace {

constexpr int LOADS = 4;  // in flight for each thread

template <typename Sum>
struct scan_pass {
  cumsum_args args;
  int64_t part_length, parts;
  Sum *totals;       // [outer, parts, inner], in the order of the scan; NULL if there is one part
  bool only_totals;  // this pass writes them, and not y
};

template <typename Sum>
__device__ Sum load_term(const cumsum_args &args, int64_t at) {
  if constexpr (std::is_same_v<Sum, uint64_t>)
    return load_integer(args.x, args.x_dtype, at);
  else
    return load_real(args.x, args.x_dtype, at);
}

template <typename Sum>
__device__ void store_sum(const cumsum_args &args, int64_t at, Sum sum) {
  if (dtype_is_float(args.y_dtype)) {
    store_float(args.y, args.y_dtype, at, float(sum));
  } else {
    static_cast<Sum *>(args.y)[at] = sum;
  }
}

// LANES threads take a part: a warp, or one.
template <typename Sum, int LANES>
__global__ void scan_parts(const __grid_constant__ scan_pass<Sum> pass) {
  const cumsum_args &args = pass.args;
  const reduce_sizes size = args.size;
  const int lane = threadIdx.x % LANES;
  const int64_t step = args.reverse ? -size.inner : size.inner;
  GRID_LOOP(thread, size.outer * pass.parts * size.inner * LANES) {
    int64_t number = thread / LANES, row = number / size.inner, outer = row / pass.parts;
    int64_t start = (row - outer * pass.parts) * pass.part_length;
    int64_t length = min64(pass.part_length, size.length - start);
    int64_t position = args.reverse ? size.length - 1 - start : start;
    int64_t first = (outer * size.length + position) * size.inner + (number - row * size.inner);
    Sum carry = start > 0 && !pass.only_totals ? pass.totals[number - size.inner] : 0;
    for (int64_t done = lane; done - lane < length; done += LOADS * LANES) {
      Sum terms[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; i++) {
        terms[i] = load_term<Sum>(args, first + min64(done + i * LANES, length - 1) * step);
      }
#pragma unroll
      for (int i = 0; i < LOADS; i++) {
        int64_t offset = done + i * LANES;
        Sum sum = offset < length ? terms[i] : 0;
#pragma unroll
        for (int gap = 1; gap < LANES; gap *= 2) {
          Sum before = __shfl_up_sync(ALL_LANES, sum, gap);
          if (lane >= gap) sum += before;
        }
        sum += carry;
        if (offset < length && !pass.only_totals) store_sum(args, first + offset * step, sum);
        carry = LANES > 1 ? __shfl_sync(ALL_LANES, sum, LANES - 1) : sum;
      }
    }
    if (pass.only_totals && lane == 0) pass.totals[number] = carry;
  }
}

template <typename Sum>
gk_status scan(queue *q, const cumsum_args &args) {
  const reduce_sizes size = args.size;
  const int lanes = size.inner == 1 && size.length > WARP / 2 ? WARP : 1;
  const int64_t threads = size.outer * size.inner * lanes, enough = q->sm_count * 1024;
  const int64_t wanted = 2 * threads > enough ? 1 : enough / threads;
  const int64_t part_length = round_up(ceil_div(size.length, wanted), 8 * LOADS * lanes);
  scan_pass<Sum> pass = {args, part_length, ceil_div(size.length, part_length)};
  const auto kernel = lanes == 1 ? scan_parts<Sum, 1> : scan_parts<Sum, WARP>;
  const launch_shape shape = grid_for(q, threads * pass.parts);
  if (pass.parts > 1) {
    const reduce_sizes totals = {size.outer, pass.parts, size.inner};
    const gk_dtype dtype = std::is_same_v<Sum, double> ? GK_F64 : GK_I64;
    pass.totals = static_cast<Sum *>(
        queue_scratch(q, totals.outer * totals.length * totals.inner * sizeof(Sum)));
    if (!pass.totals) return GK_ERROR_MEMORY;
    pass.only_totals = true;
    TRY(launch(q, kernel, shape, pass));
    TRY(scan<Sum>(q, {totals, pass.totals, pass.totals, dtype, dtype}));
    pass.only_totals = false;
  }
  return launch(q, kernel, shape, pass);
}

}  // namespace

gk_status cuda_cumsum(queue *q, const cumsum_args *args) {
  return dtype_is_real(args->x_dtype) ? scan<double>(q, *args) : scan<uint64_t>(q, *args);
}
