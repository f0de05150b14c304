// SpMM with few columns, as when a pruned layer decodes: reading a is all of its cost. A thread
// block takes 16 rows of a task by 16 columns. Its warps share the task's terms, and load both
// operands straight into the registers of mma.sync, so that the whole card's worth of loads is in
// flight.
//
// A sum does not depend on the order of k. So each lane loads 8 neighbouring elements of a row, and
// two mma.syncs take them as if they lay where those expect.
#include "cuda/pdl.cuh"
#include "cuda/ptx.cuh"
#include "cuda/vector.cuh"
#include "ops/sparse_matmul/cuda.cuh"

namespace {

constexpr int SIDE = 16, WARPS = 4, CHUNK = 32,
              BATCH = 4;  // a warp loads BATCH chunks of k at once
constexpr int MOST_COLUMNS = 2 * SIDE;

template <gk_dtype DTYPE>
__global__ void __launch_bounds__(WARPS *WARP, 6)
    sparse_few_columns_kernel(const __grid_constant__ sparse_gemm_args p) {
  __shared__ float sums[WARPS][SIDE][SIDE + 1];
  const int across = ceil_div32(p.n, SIDE), down = p.block / SIDE, warp = threadIdx.x / WARP;
  const int left = blockIdx.x % across * SIDE, top = blockIdx.x / across % down * SIDE;
  const int line = lane() / 4, along = lane() % 4 * VECTOR;
  pdl_launch_dependents();
  pdl_wait();
  const bsr_task task = p.tasks[blockIdx.x / across / down];
  const bsr_term *terms = p.terms + task.first_term;
  const uint16_t *a = static_cast<const uint16_t *>(p.a.data) + (top + line) * p.block;
  const uint16_t *b = static_cast<const uint16_t *>(p.b.data) +
                      (p.b.count == 1 ? 0 : task.batch) * p.b.spacing + (left + line) * p.b.pitch;
  const auto load = [](const uint16_t *at, bool exists) {
    return exists ? __ldg(reinterpret_cast<const uint4 *>(at)) : uint4{};
  };

  float acc[2][4] = {};
  const int32_t length = task.terms * p.block;
  for (int64_t first = warp * BATCH * CHUNK; first < length; first += WARPS * BATCH * CHUNK) {
    bsr_term own[BATCH];
    uint4 x[BATCH][2], y[BATCH][2];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      own[i] = terms[whole_blocks(&p, int32_t(min64(first + i * CHUNK + along, length - 1)))];
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int inside = in_block(&p, i * CHUNK + along);
      const int64_t k = int64_t(own[i].k) * p.block + inside;
      const bool exists = first + i * CHUNK + along < length && k < p.b.cols;
#pragma unroll
      for (int h = 0; h < 2; h++) {
        x[i][h] = load(a + own[i].a * p.a.spacing + 8 * h * p.block + inside, exists);
        y[i][h] = load(b + 8 * h * p.b.pitch + k, exists && left + line + 8 * h < p.n);
      }
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
#pragma unroll
      for (int h = 0; h < 2; h++) {
        mma_m16n8k16<DTYPE>(acc[h], {x[i][0].x, x[i][1].x, x[i][0].y, x[i][1].y}, y[i][h].x,
                            y[i][h].y);
        mma_m16n8k16<DTYPE>(acc[h], {x[i][0].z, x[i][1].z, x[i][0].w, x[i][1].w}, y[i][h].z,
                            y[i][h].w);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 8; i++) {
    sums[warp][line + i / 2 % 2 * 8][i / 4 * 8 + lane() % 4 * 2 + i % 2] = acc[i / 4][i % 4];
  }
  __syncthreads();

  const tile t = {0, task.batch, task.row * p.block + top, left};
  for (int n = threadIdx.x; n < SIDE * SIDE; n += WARPS * WARP) {
    const int i = p.transposed_out ? n % SIDE : n / SIDE,
              j = p.transposed_out ? n / SIDE : n % SIDE;
    if (i >= p.m - t.row || j >= p.n - left) continue;
    float sum = 0;
    for (int w = 0; w < WARPS; w++) sum += sums[w][i][j];
    store_float(p.out, p.out_dtype, bsr_out_offset(&p, &t, i, j),
                p.bias ? sum + p.bias[t.row + i] : sum);
  }
}

}  // namespace

bool has_few_columns(const sparse_gemm_args &p) {
  const bool is_aligned_b =
      is_aligned(p.b.data, 16) && (p.b.pitch | p.b.spacing | p.b.cols) % 8 == 0;
  return !p.out_blocks && p.n <= MOST_COLUMNS && dtype_is_half(p.dtype) && !p.a.transposed &&
         !p.b.transposed && is_aligned(p.a.data, 16) && is_aligned_b;
}

gk_status few_columns_gemm(queue *q, const sparse_gemm_args &p) {
  q->path = "portable";
  launch_shape shape = {int64_t(p.task_count) * (p.block / SIDE) * ceil_div(p.n, SIDE),
                        WARPS * WARP};
  return with_half(p.dtype, [&](auto type) {
    return launch(q, sparse_few_columns_kernel<type.value>, with_pdl(q, shape), p);
  });
}
