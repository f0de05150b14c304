// What the row-wise GPU kernels are built from: a team of threads for each row, and a cache of the
// row in registers.
//
// A team is part of a warp for a short row, and a whole block for a long one. Each of its threads
// takes `steps` vectors of the row, evenly spaced, so that the team's loads coalesce. A row_cache
// keeps a thread's vectors in registers between the kernel's passes over the row. It loads as many
// as fit, all in flight at once, and leaves 16-bit values packed so that twice as many fit. A row
// that fits is read from memory once. A longer one is read again in each pass, mostly from L1 or
// L2.
//
// row_cache works with the dense `team` below, and with the team of a block-sparse row. A Team has:
//   first, stride, steps         where the thread's vectors are
//   width(step)                  how many elements of a vector may be accessed
//   present(step)                a bit for each of those that is part of the row
//   are_full<MOST>(step, count)  a quick test that `count` whole vectors have no absent element
#pragma once

#include "cuda/pdl.cuh"
#include "cuda/vector.cuh"
#include "cuda/warp_reduce.cuh"

#define EACH_ELEMENT(i) _Pragma("unroll") for (int i = 0; i < VECTOR; i++)

constexpr int LARGEST_TEAM = 512;
constexpr int MULTI_TEAM_THREADS = 4 * WARP;  // in a block whose teams are at most a warp
constexpr unsigned ALL_PRESENT = (1 << VECTOR) - 1;

// Declares a kernel of teams. The bounds allow 64 registers a thread, half of them for the cache.
#define TEAM_KERNEL __global__ __launch_bounds__(LARGEST_TEAM, 2)

static inline launch_shape grid_of_teams(int64_t count, int size) {
  int threads = size <= WARP ? MULTI_TEAM_THREADS : size;
  return {ceil_div(count, threads / size), threads};
}

// A kernel is instantiated for an Io, which loads and stores its vectors. This one is for whole
// vectors that are aligned to 16 bytes. `capacity` is the number of vectors of each matrix that a
// thread caches.
template <gk_dtype DTYPE>
struct aligned_io {
  static constexpr bool WHOLE = true;
  static constexpr int WORDS = DTYPE == GK_F32 ? 2 : 1;
  static constexpr int capacity(int matrices) { return 8 / WORDS / matrices; }
  struct raw {
    uint4 words[WORDS];
  };

  __device__ static raw load(const void *data, gk_dtype, int64_t index, int) {
    return *static_cast<const raw *>(element_at(data, DTYPE, index));
  }
  __device__ static float8 unpack(const raw &r) {
    if (dtype_is_half(DTYPE)) return unpack_vector(DTYPE, r.words[0]);
    float8 v;
    memcpy(&v, &r, sizeof r);
    return v;
  }
  __device__ static void store(void *data, gk_dtype, int64_t index, int, const float8 &v) {
    store_vector(data, DTYPE, index, v);
  }
};

// The Io for any dtype, alignment and length, which falls back on scalar accesses.
struct unaligned_io {
  static constexpr bool WHOLE = false;
  static constexpr int capacity(int) { return 1; }
  using raw = float8;

  __device__ static raw load(const void *data, gk_dtype dtype, int64_t index, int width) {
    return load_some(data, dtype, index, width);
  }
  __device__ static float8 unpack(const raw &r) { return r; }
  __device__ static void store(void *data, gk_dtype dtype, int64_t index, int width,
                               const float8 &v) {
    store_some(data, dtype, index, width, v);
  }
};

template <typename... Arrays>
bool are_aligned(const Arrays *...arrays) {
  return (is_aligned(arrays, 16) && ...);
}

// Calls `use` with the Io for `dtype`.
template <typename Use>
gk_status with_io(gk_dtype dtype, bool aligned, Use use) {
  if (!aligned) return use(unaligned_io{});
  return with_float(dtype, [&](auto type) { return use(aligned_io<type.value>{}); });
}

template <typename Io, int MATRICES>
constexpr int CACHED_VECTORS = Io::capacity(MATRICES);

// One step of a thread, as f32: the same vector of each matrix.
template <int MATRICES>
struct row_step {
  int step;
  unsigned present;
  float8 of[MATRICES];
};

__device__ __forceinline__ void fill_absent(float8 &v, unsigned present, float filler) {
  if (present == ALL_PRESENT) return;
  asm volatile("");  // keeps this rare case a branch, not eight selects in the common one
  EACH_ELEMENT(i) v.at[i] = present >> i & 1 ? v.at[i] : filler;
}

template <typename Io, typename Team, int MATRICES = 1>
struct row_cache {
  static constexpr int STEPS = CACHED_VECTORS<Io, MATRICES>;
  const Team &team;
  gk_dtype dtype;
  const void *matrix[MATRICES];
  int start = -1;       // the first step that is in the registers
  uint64_t absent = 0;  // a byte of mask for each cached step
  typename Io::raw vectors[STEPS][MATRICES];

  template <typename... Matrices>
  __device__ row_cache(const Team &t, gk_dtype type, Matrices... matrices)
      : team(t), dtype(type), matrix{matrices...} {}

  __device__ int64_t offset(int step) const { return team.first + int64_t(step) * team.stride; }

  __device__ __forceinline__ void fill(int from) {
    start = from;
    int count = min(team.steps - from, STEPS);
    int64_t at = offset(from);
#pragma unroll
    for (int k = 0; k < STEPS; k++, at += team.stride) {
#pragma unroll
      for (int m = 0; m < MATRICES; m++) {
        if (k < count) vectors[k][m] = Io::load(matrix[m], dtype, at, team.width(from + k));
      }
    }
    absent = 0;
    if (Io::WHOLE && team.template are_full<STEPS>(from, count)) return;
#pragma unroll 1
    for (int k = 0; k < count; k++) {
      absent |= uint64_t(team.present(from + k) ^ ALL_PRESENT) << VECTOR * k;
    }
  }

  // Calls `visit` on each of the thread's steps, in order.
  template <typename Visit>
  __device__ __forceinline__ void read(Visit visit) {
#pragma unroll 1
    for (int from = 0; from < team.steps; from += STEPS) {
      if (from != start) fill(from);
#pragma unroll
      for (int k = 0; k < STEPS; k++) {
        if (from + k >= team.steps) break;
        row_step<MATRICES> p = {from + k, ~unsigned(absent >> VECTOR * k) & ALL_PRESENT};
#pragma unroll
        for (int m = 0; m < MATRICES; m++) p.of[m] = Io::unpack(vectors[k][m]);
        visit(p);
      }
    }
  }

  // Stores what `compute` returns for each step, with 0 for the absent elements.
  template <typename Compute>
  __device__ __forceinline__ void write(void *result, Compute compute) {
    int64_t at = team.first;
    read([&](row_step<MATRICES> &p) {
      float8 v = compute(p);
      fill_absent(v, p.present, 0);
      Io::store(result, dtype, at, team.width(p.step), v);
      at += team.stride;
    });
  }
};

// ---- The team of a dense row ----

struct team {
  row_layout rows;
  int size, rank;
  int64_t row;
  bool has_row;    // false for spare teams of the last block, which still join reductions
  int64_t length;  // 0 for a spare team
  int64_t first;
  int stride, steps;

  __device__ team(row_layout layout, int threads) : rows(layout), size(threads) {
    rank = threadIdx.x % size;
    row = int64_t(blockIdx.x) * (blockDim.x / size) + threadIdx.x / size;
    has_row = row < rows.count;
    length = has_row ? rows.length : 0;
    first = row * length + rank * VECTOR;
    stride = size * VECTOR;
    count_steps();
  }

  __device__ void count_steps() {
    steps = int((length - rank * VECTOR + stride - 1) >> (__ffs(stride) - 1));
  }

  __device__ int64_t column(int step) const { return rank * VECTOR + int64_t(step) * stride; }
  __device__ int width(int step) const { return int(min64(length - column(step), VECTOR)); }
  __device__ unsigned present(int step) const { return (1U << width(step)) - 1; }

  template <int MOST>
  __device__ bool are_full(int, int) const {
    return true;
  }

  // Whether this thread is the one that writes the row's own results.
  __device__ bool leads() const { return has_row && rank == 0; }

  // A warp or block reduction over the team. Every thread of the block must call it.
  template <typename T, typename Op>
  __device__ T reduce(T value, Op op) const {
    return size <= WARP ? warp_reduce(value, op, size) : block_reduce(value, op);
  }

  __device__ float mean(float sum) const { return reduce(sum, sum_op()) / float(rows.length); }
};

// Launches `kernel(args, team size, rest...)` with a team for each of `args.rows`. The team is
// large enough, up to LARGEST_TEAM, that a thread takes at most PER_THREAD elements. Until the team
// is a whole warp, a thread takes at most two vectors, so that loads cover whole cache lines.
template <int PER_THREAD = 2 * VECTOR, bool PDL = false, typename Kernel, typename Args,
          typename... Rest>
gk_status launch_teams(queue *q, Kernel kernel, const Args &args, const Rest &...rest) {
  int size = 1;
  while (size < WARP && size * min64(PER_THREAD, 2 * VECTOR) < args.rows.length) size *= 2;
  while (size < LARGEST_TEAM && size * PER_THREAD < args.rows.length) size *= 2;
  const launch_shape grid = grid_of_teams(args.rows.count, size);
  return launch(q, kernel, PDL ? with_pdl(q, grid) : grid, args, size, rest...);
}

// The elements of each matrix that a thread can cache, as PER_THREAD for launch_teams.
template <typename Io, int MATRICES = 1>
constexpr int CACHED_ELEMENTS = CACHED_VECTORS<Io, MATRICES> *VECTOR;

template <typename... Arrays>
bool has_whole_vectors(row_layout rows, const Arrays *...arrays) {
  return rows.length % VECTOR == 0 && are_aligned(arrays...);
}
