// The instances of sm90_dense.cuh for the fused expert layer, which gather one operand's rows: the
// up projection with SwiGLU, the down projection's backward with SwiGLU's gradient, and the two
// weight gradients.
#include "ops/gemm/sm90_dense.cuh"

gk_status launch_moe(queue *q, const dense_params &p) {
  using swiglu = overlapped<swiglu_epilogue>;
  switch (p.order.kind.form) {
    case FORM_NT:
      return p.has_short_groups ? launch_gemm<dense_op<FORM_NT, GATHER_A, swiglu, true>>(q, p)
                                : launch_gemm<dense_op<FORM_NT, GATHER_A, swiglu>>(q, p);
    case FORM_NN:
      return launch_gemm<dense_op<FORM_NN, GATHER_A, overlapped<swiglu_backward_epilogue>>>(q, p);
    default:
      return p.single.a.gather ? launch_weight_gradient<GATHER_A>(q, p)
                               : launch_weight_gradient<GATHER_B>(q, p);
  }
}
