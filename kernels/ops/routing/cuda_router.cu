// MoE top-k routing of logits [tokens, experts], the load-balancing loss, and their gradient.
//
// A warp takes one token, with its lanes spread over the experts, so routing needs only warp
// reductions; router.h has the arithmetic. The loss is reduced within each block, and then by the
// last block to finish, so its order is fixed.
#include "cuda/pdl.cuh"
#include "ops/routing/router.h"

namespace {

constexpr int THREADS = 256, WARPS = THREADS / WARP;

// The last block of the load-balancing loss has a thread for each block's sums.
constexpr int LOSS_THREADS = 512;

__device__ int64_t warp_number() {
  return int64_t(blockIdx.x) * (blockDim.x / WARP) + threadIdx.x / WARP;
}

launch_shape warp_per_token(const router_logits &logits) {
  return {ceil_div(logits.tokens, WARPS), THREADS};
}

__global__ void moe_topk_route(const __grid_constant__ route_args args) {
  pdl_wait_and_pass();
  if (warp_number() < args.logits.tokens) route_token(&args, warp_number());
}

__global__ void moe_topk_route_backward(const __grid_constant__ route_backward_args args) {
  pdl_wait_and_pass();
  if (warp_number() < args.route.logits.tokens) route_token_backward(&args, warp_number());
}

__device__ void add_to(balance_sums &sums, balance_sums more) {
  sums = {sums.loss + more.loss, sums.tokens + more.tokens, sums.assignments + more.assignments};
}

__device__ balance_sums block_sums(const balance_loss_args &args, balance_sums own) {
  own.loss = block_reduce(own.loss, sum_op());
  if (!args.inverse) return own;
  return {own.loss, block_reduce(own.tokens, sum_op()), block_reduce(own.assignments, sum_op())};
}

__global__ void __launch_bounds__(LOSS_THREADS)
    moe_balance_loss(const __grid_constant__ balance_loss_args args, balance_sums *partial,
                     unsigned *arrivals) {
  pdl_wait_and_pass();
  balance_sums sums = {};
  for (int64_t token = warp_number(); token < args.logits.tokens;
       token += gridDim.x * (LOSS_THREADS / WARP)) {
    add_to(sums, balance_of_token(&args, token));
  }
  sums = block_sums(args, TEAM_LANE == 0 ? sums : balance_sums{});
  if (gridDim.x > 1) {
    bool is_last = false;
    if (threadIdx.x == 0) {
      partial[blockIdx.x] = sums;
      __threadfence();
      is_last = atomicInc(arrivals, gridDim.x - 1) == gridDim.x - 1;
      if (is_last) __threadfence();
    }
    if (!__syncthreads_or(is_last)) return;
    sums = block_sums(args, threadIdx.x < gridDim.x ? partial[threadIdx.x] : balance_sums{});
  }
  if (threadIdx.x == 0) finish_balance_loss(&args, sums);
}

}  // namespace

gk_status cuda_route(queue *q, const route_args *args) {
  return launch(q, moe_topk_route, with_pdl(q, warp_per_token(args->logits)), *args);
}

gk_status cuda_route_backward(queue *q, const route_backward_args *args) {
  return launch(q, moe_topk_route_backward, with_pdl(q, warp_per_token(args->route.logits)), *args);
}

gk_status cuda_balance_loss(queue *q, const balance_loss_args *args) {
  const int64_t wanted = ceil_div(args->logits.tokens, LOSS_THREADS / WARP);
  const int64_t blocks = min64(max64(wanted, 1), LOSS_THREADS);
  auto *partial = static_cast<balance_sums *>(queue_scratch(q, blocks * sizeof(balance_sums)));
  if (!partial) return GK_ERROR_MEMORY;
  return launch(q, moe_balance_loss, with_pdl(q, {blocks, LOSS_THREADS}), *args, partial,
                cuda_of(q)->arrivals);
}
