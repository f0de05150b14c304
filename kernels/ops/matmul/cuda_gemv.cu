// GEMV: one row of activations times a weight [n, k] whose rows are contiguous, as a linear layer
// meets it in decoding. Reading the weight is all the cost, so the kernel's one aim is to have many
// loads in flight from its first instruction on.
//
// A team of whole warps takes two rows of the weight, which share each load of x. Its threads load
// 16-byte vectors and sum their products in f32; a warp reduction and a sum over the warps follow.
#include "cuda/vector.cuh"
#include "cuda/warp_reduce.cuh"
#include "ops/matmul/cuda.cuh"

namespace {

constexpr int THREADS = 256, ROWS = 2;

template <gk_dtype DTYPE>
__global__ __launch_bounds__(THREADS) void gemv(const __grid_constant__ matmul_args args,
                                                int team_size) {
  __shared__ float partial[ROWS][THREADS / WARP];
  const strided &c = args.batch.operand[0];
  const int rank = threadIdx.x & (team_size - 1), vectors = int(args.k / VECTOR);
  const int64_t top =
      ((int64_t(blockIdx.x) * THREADS + threadIdx.x) >> (__ffs(team_size) - 1)) * ROWS;
  const auto *x = static_cast<const uint4 *>(args.batch.operand[1].data);
  const auto *weight = static_cast<const uint4 *>(args.batch.operand[2].data);
  float sums[ROWS] = {};
  for (int column = rank; column < vectors; column += team_size) {
    uint4 words[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      words[r] = __ldcs(weight + min64(top + r, args.n - 1) * (args.b.pitch / VECTOR) + column);
    }
    const float8 v = unpack_vector(DTYPE, __ldg(x + column));
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      const float8 w = unpack_vector(DTYPE, words[r]);
#pragma unroll
      for (int i = 0; i < VECTOR; i++) sums[r] += w.at[i] * v.at[i];
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    float of_warp = warp_reduce(sums[r], sum_op());
    if (threadIdx.x % WARP == 0) partial[r][threadIdx.x / WARP] = of_warp;
  }
  __syncthreads();
  const int64_t row = top + rank;
  if (rank >= ROWS || row >= args.n) return;
  float sum = 0;
  for (int warp = 0; warp < team_size / WARP; warp++)
    sum += partial[rank][threadIdx.x / WARP + warp];
  if (args.bias) sum += load_float(args.bias, DTYPE, row);
  if (args.add) sum += load_float(c.data, GK_F32, row);
  store_float(c.data, c.dtype, row, sum);
}

}  // namespace

bool suits_gemv(const matmul_args &args) {
  const strided &a = args.batch.operand[1], &b = args.batch.operand[2];
  bool is_row = args.batch.count == 1 && args.m == 1 && (!args.a.transposed || args.a.pitch == 1);
  return is_row && args.b.transposed && dtype_is_half(a.dtype) && args.k >= WARP * VECTOR &&
         args.k <= 1 << 16 && (args.k | args.b.pitch) % VECTOR == 0 && is_aligned(a.data, 16) &&
         is_aligned(b.data, 16);
}

gk_status launch_gemv(queue *q, const matmul_args &args) {
  int team_size = WARP;
  while (team_size < THREADS && team_size * VECTOR < args.k) team_size *= 2;
  launch_shape shape = {ceil_div(args.n, THREADS / team_size * ROWS), THREADS};
  return with_half(args.batch.operand[1].dtype,
                   [&](auto type) { return launch(q, gemv<type.value>, shape, args, team_size); });
}
