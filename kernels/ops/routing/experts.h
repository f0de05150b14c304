// The arithmetic of the MoE combine, for the CPU and the GPU.
#ifndef GK_KERNELS_OPS_ROUTING_EXPERTS_H
#define GK_KERNELS_OPS_ROUTING_EXPERTS_H

#include "ops/routing/args.h"

HOST_DEVICE float assignment_weight(const expert_rows *rows, int64_t assignment) {
  return rows->weights ? rows->weights[assignment] : 1.0F;
}

// The index of the first element of an assignment's row; negative if it has no expert.
HOST_DEVICE int64_t assignment_start(const expert_rows *rows, int64_t assignment) {
  return rows->inverse[assignment] * rows->width;
}

#endif
