// The parameters of the sm90 GEMM kernels, and how the host fills them in.
#pragma once

#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "ops/gemm/schedule.h"

constexpr int TILE_M = 256, CONSUMERS = 2, TILE_N = CONSUMERS * PANEL;

// TILE_M where b is dequantised. That takes a fourth warpgroup, and ptxas then has too few
// registers for a wider wgmma.
constexpr int QUANTIZED_TILE_M = 192;

// Tile heights are multiples of this. An MN-major `a` comes in whole panels.
__host__ __device__ constexpr int height_unit(gemm_form form) {
  return form == FORM_TN ? PANEL : 16;
}

// PANEL elements of a quantised operand are this many of TMA's, which have 16 bits.
__host__ __device__ inline int code_line_length(gk_dtype format) {
  return PANEL / 16 * code_bits(format);
}

struct operand_maps {
  CUtensorMap a, b;
};

struct gemm_params {
  operand_maps maps;  // unless each problem has its own
  schedule order;
  unsigned *counter;
  int cluster;  // thread blocks in a cluster: 1 or 2
  bool is_list;
};

struct dense_params : gemm_params {
  gemm_problem single;         // a grouped GEMM
  const gemm_problem *listed;  // or a list, in global memory
  const operand_maps *listed_maps;
  bool stores_by_tma;
  bool has_short_groups;  // so reading b sets the pace
  quantized b_codes;
  CUtensorMap out_map;  // with stores_by_tma
};

// In EPILOGUE_ADD, TMA takes square boxes of floats. With up to SHORT_REDUCTION rows in a group,
// memory sets the pace.
constexpr int SUMS_BOX = LINE_BYTES / sizeof(float), SHORT_REDUCTION = 768;

// A short list in FORM_NT is passed in the kernel's parameters, since uploading it would take as
// long as its GEMMs. A launch takes a microsecond longer for each 10 KB of parameters, so there are
// several capacities.
constexpr int MIN_INLINE_LIST = 16, MAX_INLINE_LIST = 64;

template <int CAPACITY>
struct inline_list_params : dense_params {
  operand_maps inline_maps[CAPACITY];
  gemm_problem inline_problems[CAPACITY];
  int64_t first_slot[CAPACITY];
};

// TMA moves whole 16-byte chunks.
inline bool is_loadable(const matrix_stack &x) {
  return x.count > 0 && x.rows > 0 && x.cols > 0 && is_aligned(x.data, 16) && x.pitch % 8 == 0 &&
         x.pitch > 0 && x.pitch <= INT32_MAX &&
         (x.count == 1 || (x.spacing % 8 == 0 && x.spacing > 0));
}

inline gk_status encode_stack(queue *q, const matrix_stack &x, int lines, int length,
                              CUtensorMap *map, bool dense = false) {
  return encode_tensor_map(q, map, x.data, {x.cols, x.rows, x.count},
                           {x.pitch, x.count > 1 ? x.spacing : x.pitch}, lines, length, dense);
}

// The tile of a cluster of two blocks, which load a once for both.
inline tiling paired(tiling shape) {
  return {shape.height, 2 * shape.width, shape.unit};
}

// Whether there are tiles for every SM, and few pairs would have a block with nothing to do.
// `count(tiling)` estimates how many tiles the launch would have.
template <typename Count>
bool suits_pairs(const queue *q, tiling shape, Count count) {
  const int64_t blocks = count(shape), paired_blocks = 2 * count(paired(shape));
  return blocks >= q->sm_count && 8 * paired_blocks <= 9 * blocks;
}

inline void set_schedule(queue *q, const schedule &order, int cluster, gemm_params *p) {
  p->order = order;
  p->counter = cuda_of(q)->tile_counter;
  p->cluster = cluster;
  p->is_list = order.first_slot != nullptr;
}

gk_status launch_dense(queue *q, const dense_params &p);
template <int CAPACITY>
gk_status launch_inline_list(queue *q, const inline_list_params<CAPACITY> &p);
gk_status launch_moe(queue *q, const dense_params &p);
gk_status launch_quantized(queue *q, const dense_params &p);
