// gather_lse on a GPU: the portable kernel's GEMMs, the choice of a plan, and the launches.
// cuda_gather_lse_block.cuh describes the kernel.
#include "ops/hashing/cuda_gather_lse_block.cuh"

namespace {

constexpr int SHORT_THREADS = 256;

// The GEMMs of cuda_gather_lse_step.cuh on mma.m16n8k16.
struct warp_gemm {
  static constexpr int WARPS = 1, STEP = 32;

  static __host__ __device__ constexpr int codes_at_once(int) { return 16; }
  static __host__ __device__ constexpr int run_steps(int) { return 1; }
  static __device__ void publish() {}

  template <int LATER, typename... Results>
  static __device__ void wait(Results &...) {}

  template <int COLUMNS>
  static __device__ auto &fragment(accumulator<COLUMNS> &x, int tile) {
    return reinterpret_cast<float(&)[4]>(x.at[4 * tile]);
  }

  template <int K_STEPS, int TILES>
  static __device__ __forceinline__ void score(accumulator<16> &z,
                                               const uint32_t (&low)[K_STEPS][4],
                                               const uint32_t (&high)[K_STEPS][4],
                                               const sign_tiles<TILES> *signs) {
    uint32_t b[K_STEPS][4];
#pragma unroll
    for (int k = 0; k < K_STEPS; k++)
      ldmatrix_x4<false>(b[k], shared_address(&signs[lane() / 16].at[2 * k][0] + lane() % 16));
    z = {};
#pragma unroll
    for (int i = 0; i < 2 * K_STEPS; i++) {
      const int k = i % K_STEPS;
      const auto &h = i < K_STEPS ? low[k] : high[k];
      mma_m16n8k16<GK_F16>(fragment(z, 0), h, b[k][0], b[k][1]);
      mma_m16n8k16<GK_F16>(fragment(z, 1), h, b[k][2], b[k][3]);
    }
  }

  template <int USED_SIDES, int TILES>
  static __device__ __forceinline__ void add(accumulator<8 * TILES> (&sums)[USED_SIDES],
                                             const uint32_t (&terms)[2][USED_SIDES][4],
                                             const sign_tiles<TILES> *signs) {
    uint32_t b[4];
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      const int loaded = tile + 1 < TILES ? tile + lane() / 16 : tile;
      if (tile % 2 == 0)
        ldmatrix_x4<true>(b, shared_address(&signs[lane() / 8 % 2].at[loaded][lane() % 8]));
#pragma unroll
      for (int i = 0; i < 2 * USED_SIDES; i++) {
        const int side = i % USED_SIDES;
        mma_m16n8k16<GK_BF16>(fragment(sums[side], tile), terms[i / USED_SIDES][side],
                              b[tile % 2 * 2], b[tile % 2 * 2 + 1]);
      }
    }
  }
};

// The two short kernels cost little but their launch latency, which programmatic dependent launch
// (PDL) hides on sm_90. They give a row a power of two of threads, which spares them a division.
struct row_grid {
  int log_threads;

  row_grid(int bits, int fewest) : log_threads(31 - __builtin_clz(2 * max(bits, fewest) - 1)) {}

  launch_shape shape(queue *q, int64_t rows) const {
    return with_pdl(q, {ceil_div(rows << log_threads, SHORT_THREADS), SHORT_THREADS});
  }
  __device__ int64_t row() const {
    return (int64_t(blockIdx.x) * SHORT_THREADS + threadIdx.x) >> log_threads;
  }
  __device__ int bit() const { return threadIdx.x & ((1 << log_threads) - 1); }
};

// Merges the parts with the rescaling of an online softmax, BATCH at a time, so that their loads
// are in flight together. For the totals, each lane of a warp has one side of one part.
__global__ void __launch_bounds__(SHORT_THREADS, 1)
    gather_lse_merge(const __grid_constant__ gather_lse_args args, lse_parts parts, row_grid grid) {
  constexpr int BATCH = WARP / SIDES;
  pdl_launch_dependents();
  const int64_t row = grid.row(), pitch = args.rows * args.bits;
  const int bit = min(grid.bit(), args.bits - 1), own_side = lane() / BATCH;
  const float2 *from = reinterpret_cast<const float2 *>(parts.moments) + row * args.bits + bit;
  float shift = -FLT_MAX, total = 0;
  int positives = 0;
  lse_moments m = {};
  pdl_wait();
  if (row >= args.rows) return;
#pragma unroll 1
  for (int first = 0; first < parts.count; first += BATCH) {
    const int part = first + lane() % BATCH;
    const lse_totals &own = parts.totals[min(part, parts.count - 1) * args.rows + row];
    const float own_shift = own.shift[own_side], own_total = own.total[own_side];
    if (part < parts.count) positives += own.positives;
    float2 moments[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; i++, from += pitch) {
      if (first + i < parts.count) moments[i] = *from;
    }
    const float most = warp_reduce(
        fmaxf(shift, own_shift), [](float a, float b) { return fmaxf(a, b); }, BATCH);
    const float kept = ex2_approx(shift - most);
    const float added = part < parts.count ? ex2_approx(own_shift - most) : 0;
    shift = most, total = total * kept + own_total * added;
    for (int side = 0; side < SIDES; side++) {
      m.of[side] *= __shfl_sync(ALL_LANES, kept, side * BATCH);
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        m.of[side] +=
            (side ? moments[i].y : moments[i].x) * __shfl_sync(ALL_LANES, added, side * BATCH + i);
      }
    }
  }
  total = warp_reduce(total, sum_op(), BATCH);
  lse_totals t = {{}, {}, __reduce_add_sync(ALL_LANES, own_side ? 0 : positives)};
  for (int side = 0; side < SIDES; side++) {
    t.shift[side] = __shfl_sync(ALL_LANES, shift, side * BATCH);
    t.total[side] = __shfl_sync(ALL_LANES, total, side * BATCH);
  }
  if (grid.bit() < args.bits) finish_loss(&args, row, bit, t, m);
}

__global__ void __launch_bounds__(SHORT_THREADS)
    gather_lse_backward(const __grid_constant__ gather_lse_backward_args args, row_grid grid) {
  pdl_launch_dependents();
  const bool is_inside = grid.row() < args.rows && grid.bit() < args.bits;
  if (is_inside) prefetch_l2(args.dy + grid.row() * args.dy_stride);
  pdl_wait();
  if (is_inside) store_bit_gradient(&args, grid.row(), grid.bit());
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
lse_plan choose_plan(const gather_lse_args &args, const lse_kernel &kernel, int sm_count) {
  constexpr int MAX_WAVES = 3;
  lse_plan best = {};
  double least = INFINITY;
  for (int row_warps = kernel.team_unit; row_warps <= kernel.warps; row_warps += kernel.team_unit) {
    if (kernel.warps % row_warps != 0) continue;
    const int teams = kernel.warps / row_warps;
    const int64_t row_blocks = ceil_div(args.rows, row_warps * WARP_ROWS);
    const auto consider = [&](int64_t parts) {
      const int64_t length = round_up(ceil_div(args.columns, parts), teams * kernel.step);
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

}  // namespace

gk_status cuda_gather_lse(queue *q, const gather_lse_args *args) {
  // wgmma takes 64 rows at a time, which leaves a small call too few blocks.
  const bool on_wgmma =
      cuda_of(q)->hopper && args->rows > 32 && args->rows > (1 << 20) / args->columns;
  const lse_kernel kernel =
      on_wgmma ? sm90_gather_lse_kernel(args->bits) : kernel_for<warp_gemm>(args->bits);
  lse_plan p = choose_plan(*args, kernel, q->sm_count);
  if (p.parts.count > 1 && !allocate_parts(q, args, &p.parts)) return GK_ERROR_MEMORY;
  const int64_t blocks = ceil_div(args->rows, p.row_warps * WARP_ROWS) * p.parts.count;
  TRY(launch(q, kernel.function, with_pdl(q, {blocks, kernel.warps * WARP, kernel.shared_bytes}),
             p));
  if (p.parts.count == 1) return GK_OK;
  const row_grid grid(args->bits, WARP);
  return launch(q, gather_lse_merge, grid.shape(q, args->rows), *args, p.parts, grid);
}

gk_status cuda_gather_lse_backward(queue *q, const gather_lse_backward_args *args) {
  const row_grid grid(args->bits, 1);
  return launch(q, gather_lse_backward, grid.shape(q, args->rows), *args, grid);
}
