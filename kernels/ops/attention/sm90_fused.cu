// The backward kernels for all three gradients at once.
#include "ops/attention/sm90_backward.cuh"

template <>
gk_status launch_pass<FUSED>(queue *q, const attention_params &params) {
  return launch_kind<FUSED, backward_consumer>(q, params);
}
