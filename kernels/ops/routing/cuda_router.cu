// MoE top-k routing of logits [tokens, experts], the load-balancing loss, and their gradient.
//
// A warp takes one token, with its lanes spread over the experts, so routing needs only warp
// reductions; router.h has the arithmetic. The loss is reduced within each block, and then by one
// more block, so its order is fixed.
#include "cuda/pdl.cuh"
#include "ops/routing/router.h"

namespace {

constexpr int THREADS = 256, WARPS = THREADS / WARP;

// The most blocks that compute partial sums of the load-balancing loss.
constexpr int MAX_PARTIAL_SUMS = 1024;

__device__ int64_t warp_number() {
  return int64_t(blockIdx.x) * WARPS + threadIdx.x / WARP;
}

launch_shape warp_per_token(const router_logits &logits) {
  return {ceil_div(logits.tokens, WARPS), THREADS};
}

__global__ void moe_topk_route(const __grid_constant__ route_args args) {
  pdl_wait_and_pass();
  if (warp_number() < args.logits.tokens) route_token(&args, warp_number());
}

__global__ void moe_topk_route_backward(const __grid_constant__ route_backward_args args) {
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

// Each block writes the sums of its own tokens. A lone block has no `partial`, and finishes.
__global__ void moe_balance_loss_partial(const __grid_constant__ balance_loss_args args,
                                         balance_sums *partial) {
  balance_sums sums = {};
  for (int64_t token = warp_number(); token < args.logits.tokens; token += gridDim.x * WARPS) {
    add_to(sums, balance_of_token(&args, token));
  }
  sums = block_sums(args, TEAM_LANE == 0 ? sums : balance_sums{});
  if (threadIdx.x > 0) return;
  if (partial) {
    partial[blockIdx.x] = sums;
  } else {
    finish_balance_loss(&args, sums);
  }
}

// One block.
__global__ void moe_balance_loss_final(const __grid_constant__ balance_loss_args args,
                                       const balance_sums *partial, int count) {
  balance_sums sums = {};
  for (int i = threadIdx.x; i < count; i += THREADS) add_to(sums, partial[i]);
  sums = block_sums(args, sums);
  if (threadIdx.x == 0) finish_balance_loss(&args, sums);
}

}  // namespace

gk_status cuda_route(queue *q, const route_args *args) {
  return launch(q, moe_topk_route, with_pdl(q, warp_per_token(args->logits)), *args);
}

gk_status cuda_route_backward(queue *q, const route_backward_args *args) {
  return launch(q, moe_topk_route_backward, warp_per_token(args->route.logits), *args);
}

gk_status cuda_balance_loss(queue *q, const balance_loss_args *args) {
  int blocks = int(min64(warp_per_token(args->logits).blocks, MAX_PARTIAL_SUMS));
  if (blocks <= 1) return launch(q, moe_balance_loss_partial, {1, THREADS}, *args, nullptr);
  auto *partial = static_cast<balance_sums *>(queue_scratch(q, blocks * sizeof(balance_sums)));
  if (!partial) return GK_ERROR_MEMORY;
  TRY(launch(q, moe_balance_loss_partial, {blocks, THREADS}, *args, partial));
  return launch(q, moe_balance_loss_final, {1, THREADS}, *args, partial, blocks);
}
