// Chooses, for each pass of attention, the kernels that run it.
#include "cuda/cuda.cuh"

gk_status cuda_plan_attention(queue *q, const plan_attention_args *args) {
  return queue_fail(q, GK_ERROR_DEVICE, "there is no GPU kernel");
}

gk_status cuda_attention(queue *q, const attention_args *args) {
  return queue_fail(q, GK_ERROR_DEVICE, "there is no GPU kernel");
}

gk_status cuda_attention_backward(queue *q, const attention_args *args) {
  return queue_fail(q, GK_ERROR_DEVICE, "there is no GPU kernel");
}
