// The backward kernels for dq alone.
#include "ops/attention/sm90_backward.cuh"

template <>
gk_status launch_pass<DQ>(queue *q, const attention_params &params) {
  return launch_kind<DQ, backward_consumer>(q, params);
}
