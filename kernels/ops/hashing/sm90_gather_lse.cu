// The GEMMs of gather_lse on wgmma; cuda_gather_lse_step.cuh describes them. A warpgroup waits for
// its own scores, and the block's other warpgroups keep the SM busy meanwhile.
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "ops/hashing/cuda_gather_lse_block.cuh"

namespace {

struct warpgroup_gemm {
  static constexpr int WARPS = WARPGROUP_WARPS, STEP = 32;

  static __host__ __device__ constexpr int codes_at_once(int sides) { return sides == 1 ? 32 : 16; }

  // Only the few threads of wide codes have the registers for a run.
  static __host__ __device__ constexpr int run_steps(int bits) { return bits > 32 ? 3 : 1; }

  // With no swizzle, a descriptor has the distances between matrices of 8 by 8 along K and across.
  static __device__ uint64_t descriptor(const void *first, int offset, int along, int across) {
    return uint64_t(across / 16) << 32 |
           (shared_address(first) / 16 + (offset / 16 + (along / 16 << 16)));
  }

  static __device__ void publish() { fence_proxy_async(); }

  template <int CODES, int K_STEPS, int TILES>
  static __device__ __forceinline__ void score(accumulator<CODES> &z,
                                               const uint32_t (&low)[K_STEPS][4],
                                               const uint32_t (&high)[K_STEPS][4],
                                               const sign_tiles<TILES> *signs) {
    constexpr int TILE = sizeof signs->at[0];
    const auto bits = [&](int k) { return descriptor(signs, 2 * k * TILE, TILE, sizeof *signs); };
    wgmma_fence();
    wgmma_rs<GK_F16, false, true>(z, low[0], bits(0), false);
#pragma unroll
    for (int i = 1; i < 2 * K_STEPS; i++)
      wgmma_rs<GK_F16, false>(z, (i < K_STEPS ? low : high)[i % K_STEPS], bits(i % K_STEPS), true);
    wgmma_commit();
  }

  template <int USED_SIDES, int WORDS, int TILES>
  static __device__ __forceinline__ void add(accumulator<8 * TILES> (&sums)[USED_SIDES],
                                             const uint32_t (&terms)[2][USED_SIDES][WORDS],
                                             const sign_tiles<TILES> *signs) {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < WORDS / 4; k++) {
      const uint64_t codes =
          descriptor(signs, 2 * k * sizeof *signs, sizeof *signs, sizeof signs->at[0]);
#pragma unroll
      for (int i = 0; i < 2 * USED_SIDES; i++) {
        const int side = i % USED_SIDES;
        wgmma_rs<GK_BF16, true>(sums[side], terms[i / USED_SIDES][side] + 4 * k, codes, true);
      }
    }
    wgmma_commit();
  }

  template <int LATER, typename... Results>
  static __device__ __forceinline__ void wait(Results &...results) {
    wgmma_wait<LATER>(results...);
  }
};

}  // namespace

lse_kernel sm90_gather_lse_kernel(int bits) {
  return kernel_for<warpgroup_gemm>(bits);
}
