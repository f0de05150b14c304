// Reduction of [outer, length, inner] over its middle axis, one pass at a time (see common.h).
//
// A thread loads eight consecutive elements at a step, so loads coalesce for either shape. In a row
// reduction (inner is 1) all eight go into one accumulator; in a column reduction each has its own.
// The threads that reduce one part form a team, and finish with a tree reduction in shared memory.
// A block has several teams when the parts are short.
#include <type_traits>

#include "cuda/pdl.cuh"
#include "cuda/vector.cuh"
#include "ops/reduce/common.h"

namespace {

constexpr int THREADS = 256, MAX_ACROSS = 16, MAX_STEPS = 16, FEW_STEPS = 4;

struct integer8 {
  int64_t at[VECTOR];
};

__device__ void load(float8 &v, const reduce_pass &pass, int64_t index, int count) {
  v = load_some(pass.args.x, pass.args.x_dtype, index, count);
}

template <gk_dtype DTYPE>
__device__ integer8 load_integers(const void *data, int64_t index, int count) {
  integer8 v;
#pragma unroll
  for (int i = 0; i < VECTOR; i++) v.at[i] = load_integer(data, DTYPE, index + min(i, count - 1));
  return v;
}

__device__ void load(integer8 &v, const reduce_pass &pass, int64_t index, int count) {
  const reduce_args &args = pass.args;
  v = with_integer(args.x_dtype,
                   [&](auto type) { return load_integers<type.value>(args.x, index, count); });
  if (!pass.of_high_words) return;
#pragma unroll
  for (int64_t &value : v.at) value = high_word(value);
}

// Where a result goes, and where its part starts: in x, and along the reduced axis.
struct destination {
  int64_t at, first, position;
};

// An accumulator is made `of` one element, at `offset` in its part, and is merged with others.

template <typename Vector, typename Sum>
struct sum_accumulator {
  using vector = Vector;
  Sum sum;

  __device__ static sum_accumulator identity() { return {0}; }
  __device__ static sum_accumulator of(Sum value, int offset, int32_t flip) { return {value}; }
  __device__ void merge(sum_accumulator other) { sum += other.sum; }
  __device__ void emit(const reduce_pass &pass, destination d) const {
    if constexpr (std::is_same_v<Sum, float>) {
      store_float(pass.args.y, pass.args.y_dtype, d.at, sum);
    } else if constexpr (std::is_same_v<Sum, double>) {
      emit_real_sum(&pass, d.at, sum);
    } else {
      emit_integer_sum(&pass, d.at, int64_t(sum));
    }
  }
};

template <typename Vector, typename Key>
struct arg_accumulator {
  using vector = Vector;
  Key key;
  int offset;

  __device__ static arg_accumulator identity() {
    return {Key(sizeof(Key) == 4 ? INT32_MIN : INT64_MIN), INT32_MAX};
  }
  __device__ static arg_accumulator of(float value, int offset, int32_t flip) {
    return {real_key(value, flip), offset};
  }
  __device__ static arg_accumulator of(int64_t value, int offset, int32_t flip) {
    return {Key(value ^ flip), offset};
  }
  __device__ void merge(arg_accumulator other) {
    if (other.key > key || (other.key == key && other.offset < offset)) *this = other;
  }
  __device__ void emit(const reduce_pass &pass, destination d) const {
    emit_extreme(&pass, d.at, d.first + offset * pass.args.size.inner, d.position + offset);
  }
};

// A team is `across` threads over the columns by `along` threads over the reduced axis. Both are
// powers of two. There is a team for each outer position, part and tile of columns.
struct team_shape {
  int across, along;
  int64_t column_tiles, count;
};

// Tree reduction along the part, which leaves the result in the threads whose `place` is 0. The
// whole block must call it.
template <typename Accumulator, int COLUMNS>
__device__ void tree_reduce(Accumulator (&total)[COLUMNS], team_shape team, int place) {
  __shared__ Accumulator shared[COLUMNS][THREADS];
  for (int half = team.along / 2; half > 0; half /= 2) {
    // A thread writes its slot once, as it drops out, so one barrier a round is enough.
    if (place >= half && place < 2 * half) {
#pragma unroll
      for (int i = 0; i < COLUMNS; i++) shared[i][threadIdx.x] = total[i];
    }
    __syncthreads();
    if (place < half) {
#pragma unroll
      for (int i = 0; i < COLUMNS; i++) total[i].merge(shared[i][threadIdx.x + half * team.across]);
    }
  }
}

// The part that a team reduces. A team past the last has no length and no results.
struct part {
  destination start;
  int length, columns;
};

__device__ part find_part(const reduce_pass &pass, team_shape team, int64_t number, int beside) {
  if (number >= team.count) return {};
  reduce_sizes size = pass.args.size;
  int64_t row = number / team.column_tiles, outer = row / pass.parts;
  int64_t column = ((number - row * team.column_tiles) * team.across + beside) * VECTOR;
  if (column >= size.inner) return {};
  int64_t position = (row - outer * pass.parts) * pass.part_length;
  return {
      {row * size.inner + column, (outer * size.length + position) * size.inner + column, position},
      int(min64(pass.part_length, size.length - position)),
      int(min64(VECTOR, size.inner - column))};
}

// COLUMNS is 1 if the reduced axis is the last, else VECTOR.
template <typename Accumulator, int COLUMNS>
__global__ void reduce_axis(const __grid_constant__ reduce_pass pass, const team_shape team) {
  constexpr int ROWS = VECTOR / COLUMNS;
  unsigned members = team.across * team.along, member = threadIdx.x & (members - 1);
  int place = member / team.across, flip = key_flip(pass.args.which);
  int64_t number = int64_t(blockIdx.x) * (THREADS / members) + threadIdx.x / members;
  part p = find_part(pass, team, number, member & (team.across - 1));
  pdl_launch_dependents();
  pdl_wait();

  Accumulator total[COLUMNS];
#pragma unroll
  for (Accumulator &t : total) t = Accumulator::identity();
  for (int offset = place * ROWS; offset < p.length; offset += team.along * ROWS) {
    int count = COLUMNS == 1 ? min(VECTOR, p.length - offset) : p.columns;
    typename Accumulator::vector v;
    load(v, pass, p.start.first + offset * pass.args.size.inner, count);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      if (i < count) total[i % COLUMNS].merge(Accumulator::of(v.at[i], offset + i / COLUMNS, flip));
    }
  }
  tree_reduce(total, team, place);
  if (place > 0) return;
#pragma unroll
  for (int i = 0; i < COLUMNS; i++) {
    if (i < p.columns) total[i].emit(pass, {p.start.at + i, p.start.first + i, p.start.position});
  }
}

int power_of_two_for(int64_t count, int most) {
  int power = 1;
  while (power < count && power < most) power *= 2;
  return power;
}

int threads_across(reduce_sizes size) {
  return power_of_two_for(ceil_div(size.inner, VECTOR), MAX_ACROSS);
}

int rows_per_step(reduce_sizes size) {
  return size.inner == 1 ? VECTOR : 1;
}

bool is_large(reduce_sizes size) {
  return size.outer * size.length * size.inner > 1 << 22;
}

// A thread waits for memory at each step. A small array has too few blocks to hide that, so its
// parts take one step, unless a few more save a whole pass.
int64_t part_length(reduce_sizes size) {
  int64_t step = THREADS / threads_across(size) * rows_per_step(size);
  if (is_large(size)) return step * MAX_STEPS;
  return size.length <= step * FEW_STEPS ? step * FEW_STEPS : step;
}

// A small array is fastest with one step a thread. In a large one, more steps amortise the tree
// reduction.
team_shape shape_teams(const reduce_pass &pass) {
  reduce_sizes size = pass.args.size;
  int steps = is_large(size) ? MAX_STEPS / 2 : 1;
  int across = threads_across(size);
  int along =
      power_of_two_for(ceil_div(size.length, rows_per_step(size) * steps), THREADS / across);
  int64_t column_tiles = ceil_div(size.inner, across * VECTOR);
  return {across, along, column_tiles, size.outer * pass.parts * column_tiles};
}

template <typename Accumulator>
gk_status launch_pass(queue *q, const reduce_pass &pass) {
  team_shape team = shape_teams(pass);
  auto kernel =
      pass.args.size.inner == 1 ? reduce_axis<Accumulator, 1> : reduce_axis<Accumulator, VECTOR>;
  int64_t blocks = ceil_div(team.count, THREADS / (team.across * team.along));
  launch_shape shape = {blocks, THREADS};
  shape.pdl = pass.follows && cuda_of(q)->hopper;
  return launch(q, kernel, shape, pass, team);
}

gk_status run_pass(queue *q, const reduce_pass *pass) {
  bool real = dtype_is_real(pass->args.x_dtype);
  if (real && pass->args.which == GK_MEAN) {  // in f64, where the sum cannot overflow
    return launch_pass<sum_accumulator<float8, double>>(q, *pass);
  }
  if (is_sum(pass->args.which)) {
    return real ? launch_pass<sum_accumulator<float8, float>>(q, *pass)
                : launch_pass<sum_accumulator<integer8, uint64_t>>(q, *pass);
  }
  return real ? launch_pass<arg_accumulator<float8, int32_t>>(q, *pass)
              : launch_pass<arg_accumulator<integer8, int64_t>>(q, *pass);
}

__global__ void max_min_backward(const __grid_constant__ place_extremes_args args) {
  GRID_LOOP(at, args.size.outer * args.size.inner) place_extreme(&args, at);
}

}  // namespace

gk_status cuda_reduce(queue *q, const reduce_args *args) {
  return reduce_in_passes(q, args, {part_length, run_pass});
}

gk_status cuda_place_extremes(queue *q, const place_extremes_args *args) {
  return launch(q, max_min_backward, grid_for(q, args->size.outer * args->size.inner), *args);
}
