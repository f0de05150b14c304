// The selection kernels on a GPU; steps.h has their work. The steps are short, so each is launched
// while the one before it runs.
#include "cuda/pdl.cuh"
#include "cuda/scan.cuh"
#include "ops/selection/steps.h"

namespace {

constexpr int STEP_THREADS = 128, SCAN_THREADS = 1024;

template <typename Args, void STEP(const Args *, fault_sink, int64_t)>
__global__ void __launch_bounds__(STEP_THREADS, 4)
    selection_step(const __grid_constant__ Args args, fault_sink faults, int64_t count) {
  pdl_launch_dependents();
  pdl_wait();
  GRID_LOOP(i, count) STEP(&args, faults, i);
}

template <typename Args, void STEP(const Args *, fault_sink, int64_t)>
gk_status run_step(queue *q, const Args *args, const char *argument, int64_t count) {
  launch_shape grid = with_pdl(q, grid_for(q, count, STEP_THREADS));
  return launch(q, selection_step<Args, STEP>, grid, *args, queue_faults(q, argument), count);
}

// A block takes one kind of list, and a thread a run of its lines.
__global__ void __launch_bounds__(SCAN_THREADS)
    scan_lengths(const __grid_constant__ selection_tables_args args, fault_sink faults) {
  pdl_launch_dependents();
  pdl_wait();
  const bit_lists &x = args.lists[blockIdx.x];
  const int64_t run = ceil_div(x.lines, SCAN_THREADS);
  const int64_t first = threadIdx.x * run, end = min64(first + run, x.lines);
  int64_t own = 0, total = 0;
  for (int64_t line = first; line < end; line++) own += x.start[line];
  int64_t sum = block_exclusive_scan(own, total, sum_op());
  for (int64_t line = first; line < end; line++) {
    const int32_t length = x.start[line];
    x.start[line] = int32_t(min64(sum, x.capacity));
    sum += length;
  }
  if (threadIdx.x == 0) end_lists(&x, faults, total);
}

}  // namespace

#define RUN_STEP(name, count) TRY((run_step<step_args, name>(q, args, argument, count)));

gk_status cuda_rank_blocks(queue *q, const rank_blocks_args *args) {
  using step_args = rank_blocks_args;
  const char *argument = "scores";
  RANK_BLOCKS_STEPS(RUN_STEP, args)
  return GK_OK;
}

gk_status cuda_mark_blocks(queue *q, const mark_blocks_args *args) {
  using step_args = mark_blocks_args;
  const char *argument = "indices";
  MARK_BLOCKS_STEPS(RUN_STEP, args)
  return GK_OK;
}

gk_status cuda_document_spans(queue *q, const document_spans_args *args) {
  using step_args = document_spans_args;
  const char *argument = "lengths";
  DOCUMENT_SPANS_STEPS(RUN_STEP, args)
  return GK_OK;
}

gk_status cuda_selection_tables(queue *q, const selection_tables_args *args) {
  using step_args = selection_tables_args;
  const char *argument = "the layout's tiles";
  STEPS_BEFORE_SCAN(RUN_STEP, args)
  TRY(launch(q, scan_lengths, {BIT_LISTS, SCAN_THREADS, 0, 0, cuda_of(q)->hopper}, *args,
             queue_faults(q, argument)));
  STEPS_AFTER_SCAN(RUN_STEP, args)
  return GK_OK;
}
