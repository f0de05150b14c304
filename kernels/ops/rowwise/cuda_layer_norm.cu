// LayerNorm and RMSNorm of x [rows, length]. The same kernels serve both; RMSNorm skips the mean.
//
// y and dx are computed by a team of threads for each row, which caches the row in registers (see
// cuda_rows.cuh). That makes LayerNorm's two-pass variance cheap: the mean first, then the squared
// deviations.
//
// dweight and dbias are column reductions, in two kernels so that the order is fixed. In the first,
// a thread sums one vector of columns over one split of the rows. In the second, a block sums the
// splits for 32 columns.
//
// Usually dx is wanted too, and a fused kernel then takes the place of the first, so that x and dy
// are read once. It is persistent: a block is a split, and keeps its column sums in registers.
#include "cuda/pdl.cuh"
#include "ops/rowwise/common.h"
#include "ops/rowwise/cuda_rows.cuh"

namespace {

constexpr int64_t SPLIT_THREADS = 1 << 17;  // enough to fill a large GPU
constexpr int64_t MAX_SPLITS = 4096, MIN_SPLIT_ROWS = 8;

// Like TEAM_KERNEL, with registers for a weight and a bias beside the cached row.
#define NORM_KERNEL __global__ __maxnreg__(96)

template <typename Io>
__device__ float8 load_columns(const team &t, const column_vector &v, int step, float fallback) {
  if (!v.data) {
    float8 same;
    EACH_ELEMENT(i) same.at[i] = fallback;
    return same;
  }
  if (Io::WHOLE) return load_vector(v.data, v.dtype, t.column(step));
  return load_some(v.data, v.dtype, t.column(step), t.width(step));
}

// The mean over the row of term(x).
template <typename Cache, typename Term>
__device__ __forceinline__ float row_mean(Cache &cache, Term term) {
  float sum = 0;
  cache.read([&](row_step<1> &p) {
    EACH_ELEMENT(i) sum += p.present >> i & 1 ? term(p.of[0].at[i]) : 0;
  });
  return cache.team.mean(sum);
}

template <typename Cache>
__device__ __forceinline__ row_moments moments_of(Cache &cache, const row_norm_args &args) {
  const team &t = cache.team;
  row_moments m = {};
  if (args.centred) {
    if (t.has_row) m.pivot = load_float(args.x, t.rows.dtype, t.row * t.length);
    m.offset = row_mean(cache, [=](float x) { return x - m.pivot; });
  }
  float variance = row_mean(cache, [=](float x) { return centre(m, x) * centre(m, x); });
  m.scale = inverse_deviation(variance + args.eps);
  return m;
}

template <typename Io>
NORM_KERNEL void layer_rms_norm_forward(const __grid_constant__ row_norm_args args, int team_size) {
  pdl_wait_and_pass();
  team t(args.rows, team_size);
  row_cache<Io, team> cache(t, args.rows.dtype, args.x);
  row_moments m = moments_of(cache, args);
  if (args.moments && t.leads()) args.moments[t.row] = m;
  cache.write(args.y, [&](row_step<1> &p) {
    float8 &x = p.of[0], weight = load_columns<Io>(t, args.weight, p.step, 1);
    EACH_ELEMENT(i) x.at[i] = normalise(m, x.at[i]) * weight.at[i];
    if (!args.bias.data) return x;
    float8 bias = load_columns<Io>(t, args.bias, p.step, 0);
    EACH_ELEMENT(i) x.at[i] += bias.at[i];
    return x;
  });
}

template <typename Io>
NORM_KERNEL void layer_rms_norm_backward_dx(const __grid_constant__ row_norm_backward_args args,
                                            int team_size) {
  team t(args.rows, team_size);
  row_cache<Io, team, 2> cache(t, args.rows.dtype, args.x, args.dy);
  row_moments m = t.has_row ? args.moments[t.row] : row_moments{};
  auto weighted_dy = [&](const row_step<2> &p) {
    float8 g = load_columns<Io>(t, args.weight, p.step, 1);
    EACH_ELEMENT(i) g.at[i] *= p.of[1].at[i];
    return g;
  };
  float sum_g = 0, sum_gx = 0;
  cache.read([&](row_step<2> &p) {
    float8 g = weighted_dy(p);
    EACH_ELEMENT(i) {
      sum_g += g.at[i];
      sum_gx += g.at[i] * centre(m, p.of[0].at[i]);
    }
  });
  float mean_g = args.centred ? t.mean(sum_g) : 0, mean_gx = t.mean(sum_gx) * m.scale;
  cache.write(args.dx, [&](row_step<2> &p) {
    float8 g = weighted_dy(p);
    EACH_ELEMENT(i) g.at[i] = norm_gradient(m, p.of[0].at[i], g.at[i], mean_g, mean_gx);
    return g;
  });
}

gk_status row_gradients(queue *q, const row_norm_backward_args &args) {
  bool whole = has_whole_vectors(args.rows, args.x, args.dy, args.dx, args.weight.data);
  return with_io(args.rows.dtype, whole, [&](auto io) {
    using Io = decltype(io);
    return launch_teams<CACHED_ELEMENTS<Io, 2>>(q, layer_rms_norm_backward_dx<Io>, args);
  });
}

// Each split is a set of rows. Both arrays are [splits, pitch]; `dbias` is NULL if it is not
// wanted.
struct split_sums {
  int64_t splits, pitch;
  float *dweight, *dbias;
};

// Split s is rows s, s + splits, and so on.
__global__ void layer_rms_norm_dweight_partial(const __grid_constant__ row_norm_backward_args args,
                                               split_sums sums) {
  row_layout rows = args.rows;
  GRID_LOOP(item, sums.splits * sums.pitch / VECTOR) {
    int64_t split = item * VECTOR / sums.pitch, column = item * VECTOR - split * sums.pitch;
    float8 dweight = {}, dbias = {};
    for (int64_t row = split; row < rows.count; row += sums.splits) {
      row_moments m = args.moments[row];
      float8 x = load_some(args.x, rows.dtype, row * rows.length + column, rows.length - column);
      float8 dy = load_some(args.dy, rows.dtype, row * rows.length + column, rows.length - column);
      EACH_ELEMENT(i) {
        dweight.at[i] += dy.at[i] * normalise(m, x.at[i]);
        dbias.at[i] += dy.at[i];
      }
    }
    store_vector(sums.dweight, GK_F32, item * VECTOR, dweight);
    if (sums.dbias) store_vector(sums.dbias, GK_F32, item * VECTOR, dbias);
  }
}

// ---- The fused backward pass ----

constexpr int FUSED_THREADS = LARGEST_TEAM, FUSED_STEPS = 2;

// What a thread has of one row. It loads the next row's while it works on this one.
template <typename Io>
struct row_share {
  typename Io::raw x[FUSED_STEPS], dy[FUSED_STEPS];
  row_moments moments;
};

// Sums over a team: a power of two of lanes, or any number of warps. The whole block must call it,
// with `turn` alternating between 0 and 1, which saves a barrier.
__device__ float2 team_sums(float2 sums, int team_size, int team, int turn) {
  __shared__ float2 partial[2][FUSED_THREADS / WARP];
  int lanes = min(team_size, WARP), warps = team_size / WARP;
  sums = {warp_reduce(sums.x, sum_op(), lanes), warp_reduce(sums.y, sum_op(), lanes)};
  if (team_size <= WARP) return sums;
  if (threadIdx.x % WARP == 0) partial[turn][threadIdx.x / WARP] = sums;
  __syncthreads();
  sums = {};
  for (int warp = team * warps; warp < (team + 1) * warps; warp++) {
    sums.x += partial[turn][warp].x;
    sums.y += partial[turn][warp].y;
  }
  return sums;
}

// Dynamic shared memory has a vector for each step of each thread, free of bank conflicts.
__device__ float4 *shared_half(int step, int half, int thread) {
  extern __shared__ float4 halves[];
  return halves + (2 * step + half) * blockDim.x + thread;
}

__device__ float8 load_shared(int step, int thread) {
  float4 a = *shared_half(step, 0, thread), b = *shared_half(step, 1, thread);
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

__device__ void store_shared(int step, const float8 &v) {
  *shared_half(step, 0, threadIdx.x) = {v.at[0], v.at[1], v.at[2], v.at[3]};
  *shared_half(step, 1, threadIdx.x) = {v.at[4], v.at[5], v.at[6], v.at[7]};
}

// Adds up the same vector of the block's teams, a power of two. The first team gets the result.
__device__ void sum_teams(float8 &v, int team_size) {
  __syncthreads();
  for (int half = blockDim.x / 2; half >= team_size; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) store_shared(0, v);
    __syncthreads();
    if (threadIdx.x >= half) continue;
    float8 other = load_shared(0, threadIdx.x + half);
    EACH_ELEMENT(i) v.at[i] += other.at[i];
  }
}

// Rows are dealt round-robin to all the teams of the grid, and a team covers one in FUSED_STEPS.
template <typename Io, bool CENTRED>
__global__ __maxnreg__(CENTRED ? 128 : 96) void layer_rms_norm_backward_fused(
    const __grid_constant__ row_norm_backward_args args, int team_size, split_sums sums) {
  const row_layout rows = args.rows;
  const int teams = blockDim.x / team_size, team = threadIdx.x / team_size;
  const int first = threadIdx.x % team_size * VECTOR, stride = team_size * VECTOR;
  const int64_t row_step = int64_t(gridDim.x) * teams;
  const auto has = [&](int64_t row, int k) {
    return row < rows.count && first + k * stride < rows.length;
  };
  const auto load = [&](int64_t row) {
    row_share<Io> s = {};
#pragma unroll
    for (int k = 0; k < FUSED_STEPS; k++) {
      if (!has(row, k)) continue;
      s.x[k] = Io::load(args.x, rows.dtype, row * rows.length + first + k * stride, VECTOR);
      s.dy[k] = Io::load(args.dy, rows.dtype, row * rows.length + first + k * stride, VECTOR);
    }
    if (row < rows.count) s.moments.scale = args.moments[row].scale;
    if (row < rows.count && CENTRED) s.moments = args.moments[row];
    return s;
  };
  const auto weighted = [&](const float8 &dy, int k) {
    float8 g = load_shared(k, threadIdx.x);
    EACH_ELEMENT(i) g.at[i] *= dy.at[i];
    return g;
  };

  float8 dweight[FUSED_STEPS] = {}, dbias[FUSED_STEPS] = {};
  int64_t row = int64_t(blockIdx.x) * teams + team;
  row_share<Io> next = load(row);
  // Loads from global memory return in order, so one of the weight would wait for the next row.
#pragma unroll
  for (int k = 0; k < FUSED_STEPS; k++) {
    const column_vector &w = args.weight;
    bool is_given = w.data && has(0, k);
    store_shared(k, is_given ? load_vector(w.data, w.dtype, first + k * stride)
                             : float8{{1, 1, 1, 1, 1, 1, 1, 1}});
  }
  pdl_launch_dependents();
  for (int turn = 0; row - team < rows.count; row += row_step, turn ^= 1) {
    const row_share<Io> s = next;
    const row_moments m = CENTRED ? s.moments : row_moments{0, 0, s.moments.scale};
    next = load(row + row_step);
    float2 totals = {};  // of g, and of g times the normalised x
#pragma unroll
    for (int k = 0; k < FUSED_STEPS; k++) {
      if (!has(row, k)) continue;
      float8 x = Io::unpack(s.x[k]), dy = Io::unpack(s.dy[k]), g = weighted(dy, k);
      EACH_ELEMENT(i) {
        float normal = normalise(m, x.at[i]);
        totals.y += g.at[i] * normal;
        dweight[k].at[i] += dy.at[i] * normal;
        if (CENTRED) totals.x += g.at[i], dbias[k].at[i] += dy.at[i];
      }
    }
    totals = team_sums(totals, team_size, team, turn);
    float mean_g = CENTRED ? totals.x / float(rows.length) : 0;
    float mean_gx = totals.y / float(rows.length);
#pragma unroll
    for (int k = 0; k < FUSED_STEPS; k++) {
      if (!has(row, k)) continue;
      float8 x = Io::unpack(s.x[k]), g = weighted(Io::unpack(s.dy[k]), k);
      EACH_ELEMENT(i) g.at[i] = norm_gradient(m, x.at[i], g.at[i], mean_g, mean_gx);
      Io::store(args.dx, rows.dtype, row * rows.length + first + k * stride, VECTOR, g);
    }
  }

#pragma unroll
  for (int k = 0; k < FUSED_STEPS; k++) {
    int64_t at = blockIdx.x * sums.pitch + first + k * stride;
    bool stores = team == 0 && has(0, k);
    sum_teams(dweight[k], team_size);
    if (stores) store_vector(sums.dweight, GK_F32, at, dweight[k]);
    if (!CENTRED || !sums.dbias) continue;
    sum_teams(dbias[k], team_size);
    if (stores) store_vector(sums.dbias, GK_F32, at, dbias[k]);
  }
}

struct fused_plan {
  decltype(&layer_rms_norm_backward_fused<aligned_io<GK_F16>, true>) kernel;  // or NULL
  launch_shape shape;
  int team_size;
};

// The grid is as many blocks as can run at once.
gk_status plan_fused(queue *q, const row_norm_backward_args &args, fused_plan *plan) {
  int64_t needed = ceil_div(args.rows.length, FUSED_STEPS * VECTOR);
  if (!args.dx || args.rows.count == 0 || !dtype_is_half(args.rows.dtype) ||
      needed > FUSED_THREADS ||
      !has_whole_vectors(args.rows, args.x, args.dy, args.dx, args.weight.data)) {
    return GK_OK;
  }
  int size = 1, teams = 1, resident;
  while (size < needed) size += min(size, WARP);
  while (2 * size * teams <= FUSED_THREADS / 2) teams *= 2;
  auto kernel = with_half(args.rows.dtype, [&](auto type) {
    using Io = aligned_io<type.value>;
    return args.centred ? layer_rms_norm_backward_fused<Io, true>
                        : layer_rms_norm_backward_fused<Io, false>;
  });
  int threads = size * teams;
  size_t shared_bytes = threads * FUSED_STEPS * sizeof(float8);
  TRY(cuda_check(
      q, cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads, shared_bytes)));
  int64_t blocks = min64(ceil_div(args.rows.count, teams), q->sm_count * max(1, resident));
  *plan = {kernel, {blocks, threads, shared_bytes}, size};
  return GK_OK;
}

// ---- The sum of the splits ----

// A block has 32 warps. Each sums every 32nd split for all the block's columns. After a transpose
// in shared memory, each warp reduces one column.
__global__ __launch_bounds__(WARP *WARP) void layer_rms_norm_dweight_final(
    const __grid_constant__ row_norm_backward_args args, split_sums sums) {
  __shared__ float2 partials[WARP][WARP + 1];
  int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  int64_t first = int64_t(blockIdx.x) * WARP;
  float2 partial = {};
  pdl_wait();
#pragma unroll 8
  for (int64_t split = warp; split < sums.splits && first + lane < args.rows.length;
       split += WARP) {
    partial.x += sums.dweight[split * sums.pitch + first + lane];
    if (sums.dbias) partial.y += sums.dbias[split * sums.pitch + first + lane];
  }
  partials[warp][lane] = partial;
  __syncthreads();
  float dweight = warp_reduce(partials[lane][warp].x, sum_op());
  float dbias = warp_reduce(partials[lane][warp].y, sum_op());
  if (lane == 0 && first + warp < args.rows.length) {
    store_column(&args.dweight, first + warp, dweight);
    store_column(&args.dbias, first + warp, dbias);
  }
}

// Computes dx too.
gk_status with_column_gradients(queue *q, const row_norm_backward_args &args) {
  fused_plan fused = {};
  TRY(plan_fused(q, args, &fused));
  int64_t vectors = ceil_div(args.rows.length, VECTOR), pitch = vectors * VECTOR;
  int64_t wanted = min64(SPLIT_THREADS / vectors, ceil_div(args.rows.count, MIN_SPLIT_ROWS));
  int64_t splits = fused.kernel ? fused.shape.blocks : max64(1, min64(wanted, MAX_SPLITS));
  float *memory = static_cast<float *>(queue_scratch(q, 2 * splits * pitch * sizeof(float)));
  if (!memory) return GK_ERROR_MEMORY;
  split_sums sums = {splits, pitch, memory, args.dbias.data ? memory + splits * pitch : nullptr};
  if (fused.kernel) {
    TRY(launch(q, fused.kernel, fused.shape, args, fused.team_size, sums));
  } else {
    if (args.dx) TRY(row_gradients(q, args));
    TRY(launch(q, layer_rms_norm_dweight_partial, grid_for(q, splits * vectors), args, sums));
  }
  launch_shape shape = {ceil_div(args.rows.length, WARP), WARP * WARP};
  return launch(q, layer_rms_norm_dweight_final, with_pdl(q, shape), args, sums);
}

}  // namespace

gk_status cuda_row_norm(queue *q, const row_norm_args *args) {
  if (args->rows.length == 0) return GK_OK;
  bool whole = has_whole_vectors(args->rows, args->x, args->y, args->weight.data, args->bias.data);
  return with_io(args->rows.dtype, whole, [&](auto io) {
    using Io = decltype(io);
    return launch_teams<CACHED_ELEMENTS<Io>, true>(q, layer_rms_norm_forward<Io>, *args);
  });
}

gk_status cuda_row_norm_backward(queue *q, const row_norm_backward_args *args) {
  if (args->rows.length == 0) return GK_OK;
  if (args->dweight.data || args->dbias.data) return with_column_gradients(q, *args);
  return args->dx ? row_gradients(q, *args) : GK_OK;
}
