// The pipeline's kernels that gather the rows of one operand: those of the expert layer.
#include "cuda/hopper/kernels.cuh"
#include "cuda/hopper/product_kernel.cuh"

gk_status launch_gathering(queue *q, const plan &p) {
  if (p.order.kind.epilogue == EPILOGUE_SWIGLU) {
    return launch_pipeline<variant<FORM_NT, GATHER_A, EPILOGUE_SWIGLU>>(q, p);
  }
  if (p.order.kind.epilogue == EPILOGUE_SWIGLU_BACKWARD) {
    return launch_pipeline<variant<FORM_NN, GATHER_A, EPILOGUE_SWIGLU_BACKWARD>>(q, p);
  }
  if (p.single.a.gather) return launch_weight_gradient<GATHER_A>(q, p);
  return launch_weight_gradient<GATHER_B>(q, p);
}
