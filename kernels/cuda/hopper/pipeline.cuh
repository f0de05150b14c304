// What the roles of the Hopper tile pipeline share: its plan, its jobs and its shared memory.
// product_kernel.cuh describes the whole.
#pragma once

#include "cuda/hopper/wgmma.cuh"
#include "schedule.h"

constexpr int TILE_HEIGHT = 256, CONSUMERS = 2, BLOCK_WIDTH = CONSUMERS * PANEL;
constexpr int STAGES = 4, JOBS = 4;
constexpr int GATHER_THREADS = 2 * WARP;
constexpr int PIPELINE_THREADS = (1 + CONSUMERS) * WARPGROUP;

// Tile heights are multiples of this. A transposed a comes in whole panels.
__host__ __device__ constexpr int height_unit(product_form form) {
  return form == FORM_TN ? PANEL : 16;
}

enum gathered_operand { GATHER_NONE, GATHER_A, GATHER_B };

// What a kernel is compiled for.
template <product_form FORM_, gathered_operand GATHER_, epilogue_kind EPILOGUE_>
struct variant {
  static constexpr product_form FORM = FORM_;
  static constexpr gathered_operand GATHER = GATHER_;
  static constexpr epilogue_kind EPILOGUE = EPILOGUE_;
  static constexpr bool A_TRANSPOSED = FORM == FORM_TN, B_TRANSPOSED = FORM != FORM_NT;
};

struct operand_maps {
  CUtensorMap a, b;
};

// A kernel's parameters.
struct plan {
  operand_maps maps;  // these two describe a grouped product
  product single;
  const operand_maps *listed_maps;  // and these a list, in global memory
  const product *listed;
  schedule order;
  unsigned *counter;
  int experiment;
};

// One tile of a cluster, as the scheduler hands it to the other roles.
struct alignas(16) job {
  product_output out;
  const operand_maps *maps;
  tile at;
  int steps;  // of PANEL along the reduction; 0 ends the kernel
};

struct stage {
  unsigned char a[TILE_HEIGHT / PANEL][PANEL_BYTES], b[CONSUMERS][PANEL_BYTES];
};

// Half of a consumer's part of the output.
constexpr int STAGED_ROWS = TILE_HEIGHT / 2;

struct pipeline {
  stage stages[STAGES];
  unsigned char staging[CONSUMERS][STAGED_ROWS * LINE_BYTES];
  job jobs[JOBS];
  mbarrier loaded[STAGES], consumed[STAGES];
  mbarrier job_posted[JOBS], job_done[JOBS];  // the second counts for the whole cluster, in block 0
  mbarrier job_wanted;
};

__device__ inline unsigned lane() {
  return threadIdx.x % WARP;
}

// Waits for the next job and returns its index. The warp must release it, unless it is the end.
__device__ inline int next_job(pipeline &shared, ring<JOBS> &place) {
  shared.job_posted[place.index()].wait_published(place.parity());
  place.advance();
  return place.previous_index();
}

// The whole warp calls it, once it has read all that it needs.
__device__ inline void release_job(pipeline &shared, int index) {
  __syncwarp();
  if (lane() == 0) shared.job_done[index].arrive_in(0);
}

// In FORM_TN the reduction runs down a group's rows, and must not meet a neighbour's, which may
// hold NaN. So the short step comes first, and its lines before the window (those below 0) are
// zeros.
__device__ inline int first_line(window w, int steps, int step) {
  return w.rows - (steps - step) * PANEL;
}

// Waits until the consumers have left a stage.
__device__ inline stage &empty_stage(pipeline &shared, ring<STAGES> place) {
  shared.consumed[place.index()].wait(place.parity() ^ 1);
  return shared.stages[place.index()];
}
