// The frame of the sm90 attention kernels. As in FlashAttention-3 they are persistent and
// warp-specialised: each SM runs a producer warpgroup and two consumer warpgroups, which own 64
// resident rows each of a 128 by 128 tile. sm90_pass.cuh says which rows those are.
//
// The fused backward pass has a fourth warpgroup, which sm90_dq_sum.cuh describes.
//
// The consumers run ping-pong: they take turns to issue wgmmas, so that one's softmax overlaps the
// other's GEMMs. Within a consumer, a step's S = q k^T is issued together with the previous step's
// P v. The steps of all of a block's work items form one stream, and that overlap continues from
// one item to the next, so the short rows of a sparse pattern cost no ramp.
#pragma once

#include "ops/attention/sm90_dq_sum.cuh"
#include "ops/attention/sm90_producer.cuh"
#include "ops/attention/sm90_scores.cuh"

template <typename Pass>
constexpr int PASS_THREADS = (1 + TILE_CONSUMERS + (Pass::KIND == FUSED)) * WARPGROUP;

// Consumer<Pass>::run is the pass's loop over its steps.
template <typename Pass, template <typename> class Consumer>
__global__ void __launch_bounds__(PASS_THREADS<Pass>, 1)
    sm90_attention_kernel(const __grid_constant__ attention_params params) {
  constexpr bool IS_FUSED = Pass::KIND == FUSED;
  extern __shared__ __align__(1024) unsigned char memory[];
  // The remainder changes nothing, but keeps ptxas from deriving the address anew at every step
  // from a slow special register.
  auto &smem = *static_cast<attention_smem<Pass> *>(
      __cvta_shared_to_generic(shared_address(memory) % (1 << 18)));
  if (threadIdx.x == 0) smem.init_barriers();
  pdl_wait();
  pdl_launch_dependents();
  __syncthreads();
  // The shuffle tells the compiler that a warp has one role.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
  if (warp < WARPGROUP_WARPS) {
    setmaxnreg_dec<IS_FUSED ? 32 : 40>();
    if (warp == 0) {
      attention_scheduler<Pass>(smem, params).run();
    } else if (warp == 1) {
      if (elect_one()) attention_loader<Pass>(smem, params).run();
    } else if constexpr (IS_FUSED) {
      if (elect_one()) write_dq_pieces(smem, params, warp - 2);
    }
  } else if (!IS_FUSED || warp < (1 + TILE_CONSUMERS) * WARPGROUP_WARPS) {
    setmaxnreg_inc<IS_FUSED ? 208 : 232>();
    Consumer<Pass>::run(attention_consumer<Pass>(smem, params, warp / WARPGROUP_WARPS - 1));
  } else if constexpr (IS_FUSED) {
    setmaxnreg_dec<64>();
    dq_warpgroup<Pass>(smem, params).run();
  }
}

template <typename Pass, template <typename> class Consumer>
gk_status launch_kernel(queue *q, const attention_params &params) {
  static_assert(sizeof(attention_smem<Pass>) <= 227 << 10);
  const launch_shape shape = {min64(q->sm_count, params.order.slots()), PASS_THREADS<Pass>,
                              sizeof(attention_smem<Pass>), 1, true};
  return launch(q, sm90_attention_kernel<Pass, Consumer>, shape, params);
}

// Finds the kernel for the call, from head size SIZE on.
template <pass_kind KIND, template <typename> class Consumer, bool LINEAR, int SIZE = 0>
gk_status launch_size(queue *q, const attention_params &params, int size) {
  if constexpr (SIZE == HEAD_SIZE_COUNT) {
    return queue_fail(q, GK_ERROR_DEVICE, "no Hopper kernel has this head size");
  } else {
    if constexpr (has_kernel(KIND, HEAD_SIZES[SIZE], LINEAR)) {
      if (size == SIZE) {
        return with_half(params.args.dtype, [&](auto type) {
          return launch_kernel<attention_pass<KIND, type.value, SIZE, LINEAR>, Consumer>(q, params);
        });
      }
    }
    return launch_size<KIND, Consumer, LINEAR, SIZE + 1>(q, params, size);
  }
}

template <pass_kind KIND, template <typename> class Consumer>
gk_status launch_kind(queue *q, const attention_params &params) {
  const int size = head_size_for(KIND, params.args);
  return score_is_linear(params.args.score) ? launch_size<KIND, Consumer, true>(q, params, size)
                                            : launch_size<KIND, Consumer, false>(q, params, size);
}
