// What the host needs to plan and launch gather_lse on either GPU path.
#pragma once

#include "cuda/cuda.cuh"
#include "ops/hashing/common.h"

struct lse_plan {
  gather_lse_args args;
  int row_warps, teams;  // a team has a warp for each 16 of the block's rows
  int64_t part_length;
  lse_parts parts;
};

struct lse_kernel {
  void (*function)(lse_plan);
  int warps, team_unit;  // of a block; a team has a multiple of the second
  int step;              // the codes that a team takes at a time
  size_t shared_bytes;
};

lse_kernel sm90_gather_lse_kernel(int bits);
