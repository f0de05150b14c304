// Softmax, logsumexp and fused cross-entropy of x [rows, length], with a team of threads for each
// row (see cuda_rows.cuh) and the online softmax of cuda_softmax.cuh.
//
// Cross-entropy is logsumexp with labels, and stores no probabilities. Its backward pass recomputes
// them from each row's saved maximum and sum, so it reads x once and needs no reduction.
#include "ops/rowwise/cuda_softmax.cuh"

namespace {

template <typename Io>
TEAM_KERNEL void softmax_forward(const __grid_constant__ softmax_args args, int team_size) {
  team t(args.rows, team_size);
  row_cache<Io, team> cache(t, args.rows.dtype, args.x);
  softmax_row(cache, {}, args.logarithm, args.y);
}

template <typename Io>
TEAM_KERNEL void softmax_backward(const __grid_constant__ softmax_backward_args args,
                                  int team_size) {
  team t(args.rows, team_size);
  row_cache<Io, team, 2> cache(t, args.rows.dtype, args.y, args.dy);
  softmax_gradient_row(cache, 1, args.logarithm, args.dx);
}

// A team that only reads. Where its row starts between two vectors, as with most vocabularies of an
// odd size, it starts at the earlier one and masks the previous row's elements, so that its loads
// stay aligned.
struct skewed_team : team {
  int skew;

  __device__ skewed_team(row_layout layout, int threads, bool skews) : team(layout, threads) {
    skew = skews ? int(first % VECTOR) : 0;
    first -= skew;
    length += skew;
    count_steps();
  }

  __device__ unsigned present(int step) const {
    return team::present(step) & ALL_PRESENT << (column(step) == 0 ? skew : 0);
  }
};

template <typename Io>
TEAM_KERNEL void logsumexp_forward(const __grid_constant__ logsumexp_args args, int team_size,
                                   fault_sink faults) {
  skewed_team t(args.rows, team_size, !Io::WHOLE);
  row_cache<Io, skewed_team> cache(t, args.rows.dtype, args.x);
  exp_sum s = online_softmax(cache, {});
  if (t.leads()) finish_logsumexp(&args, t.row, s, faults);
}

// No element needs another, so a long row is cut into `pieces`, with a team for each.
constexpr int BACKWARD_STEPS = 2;

template <typename Io>
__global__ void logsumexp_backward(const __grid_constant__ logsumexp_backward_args args,
                                   int team_size, unsigned pieces) {
  const row_layout rows = args.rows;
  const int stride = team_size * VECTOR;
  int64_t row = int64_t(blockIdx.x / pieces) * (blockDim.x / team_size) + threadIdx.x / team_size;
  int64_t first =
      int64_t(blockIdx.x % pieces) * BACKWARD_STEPS * stride + threadIdx.x % team_size * VECTOR;
  if (row >= rows.count) return;
  // Where rows start between vectors, a shorter first vector aligns the others.
  if (!Io::WHOLE) first -= row * rows.length % VECTOR;
  const auto column = [&](int k) { return max64(0, first + k * stride); };
  const auto width = [&](int k) {
    return int(min64(first + k * stride + VECTOR, rows.length) - column(k));
  };
  const int64_t at = row * rows.length;
  typename Io::raw raw[BACKWARD_STEPS] = {};
#pragma unroll
  for (int k = 0; k < BACKWARD_STEPS; k++) {
    if (width(k) > 0) raw[k] = Io::load(args.x, rows.dtype, at + column(k), width(k));
  }
  const row_gradient g = gradient_of_row(&args, row);
  const bool ignored = is_ignored(&args.labels, row);
  const int64_t label = label_of(&args.labels, row);
#pragma unroll
  for (int k = 0; k < BACKWARD_STEPS; k++) {
    if (width(k) <= 0) break;
    float8 x = Io::unpack(raw[k]);
    EACH_ELEMENT(i) x.at[i] = exponential()(x.at[i] - g.shift) * g.factor - g.at_each;
    uint64_t place = uint64_t(label) - uint64_t(column(k));
    if (place < VECTOR) {
      EACH_ELEMENT(i) x.at[i] -= i == int(place) ? g.at_label : 0;
    }
    Io::store(args.dx, rows.dtype, at + column(k), width(k), ignored ? float8{} : x);
  }
}

// One block sums the losses, in a fixed order.
__global__ __launch_bounds__(LARGEST_TEAM) void cross_entropy_total(
    const __grid_constant__ total_loss_args args) {
  double total = 0;
  int64_t counted = 0;
  GRID_LOOP(row, args.count) {
    total += args.losses[row];
    counted += !is_ignored(&args.labels, row);
  }
  total = block_reduce(total, sum_op());
  counted = block_reduce(counted, sum_op());
  if (threadIdx.x == 0) finish_total_loss(&args, total, counted);
}

}  // namespace

gk_status cuda_softmax(queue *q, const softmax_args *args) {
  return with_io(args->rows.dtype, has_whole_vectors(args->rows, args->x, args->y), [&](auto io) {
    using Io = decltype(io);
    return launch_teams<CACHED_ELEMENTS<Io>>(q, softmax_forward<Io>, *args);
  });
}

gk_status cuda_softmax_backward(queue *q, const softmax_backward_args *args) {
  bool whole = has_whole_vectors(args->rows, args->y, args->dy, args->dx);
  return with_io(args->rows.dtype, whole, [&](auto io) {
    using Io = decltype(io);
    return launch_teams<CACHED_ELEMENTS<Io, 2>>(q, softmax_backward<Io>, *args);
  });
}

gk_status cuda_logsumexp(queue *q, const logsumexp_args *args) {
  return with_io(args->rows.dtype, has_whole_vectors(args->rows, args->x), [&](auto io) {
    using Io = decltype(io);
    return launch_teams<CACHED_ELEMENTS<Io>>(q, logsumexp_forward<Io>, *args,
                                             queue_faults(q, "labels"));
  });
}

gk_status cuda_logsumexp_backward(queue *q, const logsumexp_backward_args *args) {
  constexpr int THREADS = 256, PER_THREAD = BACKWARD_STEPS * VECTOR;
  int64_t span = args->rows.length + (args->rows.length % VECTOR == 0 ? 0 : VECTOR - 1);
  int size = 1;
  while (size < THREADS && size * PER_THREAD < span) size *= 2;
  int64_t pieces = ceil_div(span, size * PER_THREAD);
  launch_shape shape = {ceil_div(args->rows.count, THREADS / size) * pieces, THREADS};
  return with_io(args->rows.dtype, has_whole_vectors(args->rows, args->x, args->dx), [&](auto io) {
    return launch(q, logsumexp_backward<decltype(io)>, shape, *args, size, unsigned(pieces));
  });
}

gk_status cuda_total_loss(queue *q, const total_loss_args *args) {
  return launch(q, cross_entropy_total, {1, LARGEST_TEAM}, *args);
}
