// One-pass GroupNorm over a thread block cluster, for a slab that needs the shared memory of
// several blocks. Each block takes one part of the slab's rows, and the blocks exchange their sums
// by channel through distributed shared memory. Every block reads the sums of all parts in the same
// order, so all compute the same bits.
#include "cuda/sm90/ptx.cuh"
#include "ops/group_norm/cuda_one_pass.cuh"

namespace {

constexpr int LARGEST_CLUSTER = 16;

__device__ float2 load_distributed_shared(const float2 *pointer, int rank) {
  float2 pair;
  asm volatile("ld.shared::cluster.v2.f32 {%0, %1}, [%2];"
               : "=f"(pair.x), "=f"(pair.y)
               : "r"(cluster_address(pointer, rank))
               : "memory");
  return pair;
}

// A cluster_sync that orders only shared memory, and so does not wait for a round trip to L2.
__device__ void cluster_sync_shared() {
#if CUDART_VERSION >= 12080
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\n"
      "barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::
          : "memory");
#else
  cluster_sync();
#endif
}

struct cluster_parts {
  template <typename Io, typename Pass>
  __device__ static float2 reduce(const image_tiling &t, const subwarp_team &team, float2 pair) {
    float2 *mine = shared_at<float2>(t.part_sums_at) + team.item;
    if (team.leads()) *mine = pair;
    cluster_sync_shared();
    pair = team.reduce<typename Pass::template accumulator<float>>(
        t.parts.value, t.part_rows, row_elements<Io>(t),
        [&](int part) { return load_distributed_shared(mine, part); });
    asm volatile("barrier.cluster.arrive.relaxed;" ::"f"(pair.x), "f"(pair.y) : "memory");
    return pair;
  }

  // A block's shared memory must outlast the others' reads of it.
  __device__ static void finish() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
};

template <typename Kernel>
cudaError_t allow_large_clusters(Kernel kernel) {
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
}

// The largest cluster that can be scheduled when its blocks need the most resources. A partition of
// a GPU, such as a MIG instance, may allow less than the whole card.
int query_largest_cluster(queue *q) {
  using Io = vectorised_io<GK_BF16>;
  auto kernel = group_norm_one_pass<Io, backward_pass<Io>, cluster_parts>;
  size_t bytes = q->shared_bytes;
  if (allow_shared_memory(q, reinterpret_cast<const void *>(kernel), bytes) != GK_OK) return 1;
  unsigned size = LARGEST_CLUSTER;
  if (cuda_check(q, allow_large_clusters(kernel)) != GK_OK) size = PORTABLE_CLUSTER;
  for (; size > 1; size /= 2) {
    cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {size, 1, 1};
    cudaLaunchConfig_t config = {dim3(size),         dim3(TILE_THREADS), bytes,
                                 cuda_of(q)->stream, &cluster,           1};
    int fitting = 0;
    cudaError_t error = cudaOccupancyMaxActiveClusters(&fitting, kernel, &config);
    if (cuda_check(q, error) == GK_OK && fitting > 0) break;
  }
  return int(size);
}

}  // namespace

int largest_group_norm_cluster(queue *q) {
  int &known = cuda_of(q)->largest_cluster;
  if (known == 0) known = query_largest_cluster(q);
  return known;
}

gk_status group_norm_in_clusters(queue *q, const group_norm_args &args, const image_tiling &t,
                                 sample_sums sums) {
  launch_shape shape = one_pass_shape(q, t, sums);
  shape.cluster = t.parts.value;
  return with_kind(args, t.vector == 1, [&](auto kind) {
    using Kind = decltype(kind);
    auto kernel = group_norm_one_pass<typename Kind::Io, typename Kind::Pass, cluster_parts>;
    if (shape.cluster > PORTABLE_CLUSTER) TRY(cuda_check(q, allow_large_clusters(kernel)));
    return launch(q, kernel, shape, args, t, sums);
  });
}
