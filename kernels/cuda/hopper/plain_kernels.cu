// The pipeline's kernels that load both operands by TMA.
#include "cuda/hopper/kernels.cuh"
#include "cuda/hopper/product_kernel.cuh"

gk_status launch_plain(queue *q, const plan &p) {
  switch (p.order.kind.form) {
    case FORM_NT: return launch_pipeline<variant<FORM_NT, GATHER_NONE, EPILOGUE_STORE>>(q, p);
    case FORM_NN: return launch_pipeline<variant<FORM_NN, GATHER_NONE, EPILOGUE_STORE>>(q, p);
    default: return launch_weight_gradient<GATHER_NONE>(q, p);
  }
}
