// The instances of sm90_dense.cuh that load both operands by TMA: gmm, its gradients, and uploaded
// lists. The instances are spread over several files so that they compile in parallel.
#include "ops/gemm/sm90_dense.cuh"

gk_status launch_dense(queue *q, const dense_params &p) {
  using stores = overlapped<store_epilogue<true>>;
  switch (p.order.kind.form) {
    case FORM_NT:
      return p.has_short_groups ? launch_gemm<dense_op<FORM_NT, GATHER_NONE, stores, true>>(q, p)
                                : launch_gemm<dense_op<FORM_NT, GATHER_NONE, stores>>(q, p);
    case FORM_NN: return launch_gemm<dense_op<FORM_NN, GATHER_NONE, stores>>(q, p);
    default: return launch_weight_gradient<GATHER_NONE>(q, p);
  }
}
