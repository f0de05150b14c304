// Quantising and dequantising on the CPU.
#include "cpu/cpu.h"

gk_status cpu_quantize(queue *q, const quantize_args *args) {
  (void)args;
  return queue_fail(q, GK_ERROR_DEVICE, "not written yet");
}

gk_status cpu_dequantize(queue *q, const dequantize_args *args) {
  (void)args;
  return queue_fail(q, GK_ERROR_DEVICE, "not written yet");
}

gk_status cpu_reorder_codes(queue *q, const reorder_codes_args *args) {
  (void)args;
  return queue_fail(q, GK_ERROR_DEVICE, "not written yet");
}
