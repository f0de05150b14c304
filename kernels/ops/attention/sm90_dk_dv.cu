// The backward kernels for dk and dv, together and alone.
#include "ops/attention/sm90_backward.cuh"

template <>
gk_status launch_pass<DK>(queue *q, const attention_params &params) {
  return launch_kind<DK, backward_consumer>(q, params);
}

template <>
gk_status launch_pass<DV>(queue *q, const attention_params &params) {
  return launch_kind<DV, backward_consumer>(q, params);
}

template <>
gk_status launch_pass<DK_DV>(queue *q, const attention_params &params) {
  return launch_kind<DK_DV, backward_consumer>(q, params);
}
