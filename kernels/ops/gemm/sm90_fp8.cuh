// The parameters and the shared memory of the FP8 GEMM; see sm90_fp8.cu.
#pragma once

#include "ops/gemm/sm90_kernel.cuh"

// A tile is so many panels of 64 rows of a, by so many blocks of 128 rows of b.
constexpr int A_PANELS = 2, B_BLOCKS = 2;

// A part is one panel by one block, and each consumer has two of a tile's four.
constexpr int PARTS = 2;
using part_accumulator = accumulator<FP8_BLOCK>;

struct fp8_params : gemm_params {
  CUtensorMap stored_map;
  gemm_problem problem;
  gemm_formats formats;
  gemm_output stored;   // where 16-bit results go: the output, or SwiGLU's `raw`
  bool stores_vectors;  // they go there as they are, 16 bytes at a time
  bool has_short_groups;
};

// A warp's 16 rows of a part leave as two boxes of 64 columns.
constexpr int WARP_ROWS = 16, BOX_BYTES = WARP_ROWS * LINE_BYTES;

using stage_position = ring_position<STAGES>;

struct fp8_smem {
  struct {
    unsigned char a[A_PANELS][PANEL_BYTES], b[B_BLOCKS][2 * PANEL_BYTES];
  } stages[STAGES];
  unsigned char staging[CONSUMERS * WARPGROUP_WARPS][2 * BOX_BYTES];
  struct {
    float a[A_PANELS * PANEL], b[B_BLOCKS];
  } scales[STAGES];
  work_tile work_tiles[WORK_TILES];
  ring<STAGES> stage_ring;
  mbarrier scales_read[STAGES];  // by every consumer thread, which is what racecheck can follow
  ring<WORK_TILES> work_ring;
  mbarrier work_wanted;
};

// The first row of b, within its matrix, of one of the thread block's blocks. With SwiGLU the first
// has gates and the second their values.
template <bool GATED>
__device__ int block_start(int tile_col, int n, int block) {
  const int first = tile_col + cluster_rank() * B_BLOCKS * FP8_BLOCK;
  return GATED ? (first + block * n) / 2 : first + block * FP8_BLOCK;
}
