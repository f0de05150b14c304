// The work of one thread in the kernels that draw nothing, which the CPU and the GPU share.
#ifndef GK_KERNELS_OPS_RANDOM_COMMON_H
#define GK_KERNELS_OPS_RANDOM_COMMON_H

#include "common/fault.h"
#include "common/numeric.h"
#include "ops/random/args.h"

HOST_DEVICE void store_arange(const arange_args *args, int64_t i) {
  if (args->first.is_integer && args->step.is_integer) {
    uint64_t value = (uint64_t)args->first.integer + (uint64_t)i * (uint64_t)args->step.integer;
    store_integer(args->y, args->dtype, i, (int64_t)value);
    return;
  }
  bool counts_back = args->from_both_ends && i >= args->count - args->count / 2;
  double steps = (double)(counts_back ? i - (args->count - 1) : i);
  store_real(args->y, args->dtype, i,
             fma(steps, args->step.real, counts_back ? args->last : args->first.real));
}

HOST_DEVICE void check_row(const check_weights_args *args, int64_t row, fault_sink faults) {
  if (!(args->counts[row] >= (float)args->needed)) {
    report_fault(faults, FAULT_WEIGHTS, row, args->needed);
  }
}

#endif
