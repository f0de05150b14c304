// What the two block-sparse Ops of the sm90 GEMM kernel share. In both, b is wgmma's M side, so a
// consumer's accumulator holds its part of the tile transposed: each half has one panel of columns
// by up to STAGED_ROWS rows. A `Part` says where that lies in the tile:
//
//   top(wg), left(wg, half)   its first row, and a half's first column
//   height(problem)           how many rows it may have
#pragma once

#include "ops/gemm/sm90_overlapped_epilogue.cuh"
#include "ops/sparse_matmul/cuda.cuh"

struct sparse_params : gemm_params {
  sparse_gemm_args problem;
  operand_layout a_layout, b_layout;
  slice_descriptors a_slices, b_slices;
};

inline gk_status encode_boxes(queue *q, const matrix_stack &x, operand_layout format,
                              CUtensorMap *map) {
  return encode_stack(q, x, format.transposed ? format.along : format.across, format.line_length(),
                      map);
}

template <typename Part>
struct bsr_epilogue : epilogue_defaults {
  const sparse_params &params;

  __device__ bool stages_columns() const { return params.problem.transposed_out; }

  __device__ int subtile_rows() const {
    return Part::height(params.problem) > PANEL ? PANEL : STAGED_ROWS;
  }

  __device__ int rows(const work_tile &work, consumer_warpgroup wg) const {
    return Part::left(wg, 1) < work.at.cols ? 2 * STAGED_ROWS : STAGED_ROWS;
  }

  __device__ void finish(const subtile &at) const {
    const sparse_gemm_args &p = params.problem;
    const tile &t = at.work.at;
    const int top = Part::top(at.wg) + at.first % STAGED_ROWS;
    const int left = Part::left(at.wg, at.first / STAGED_ROWS);
    const int line = at.own_row(), along = at.own_chunk() * VECTOR;
    const int row = top + (p.transposed_out ? along : line),
              col = left + (p.transposed_out ? line : along);
    if (row >= t.rows || col >= t.cols) return;
    at.store(static_cast<uint16_t *>(p.out) + bsr_out_offset(&p, &t, row, col), bsr_out_pitch(&p),
             p.transposed_out ? t.cols - left : t.rows - top);
  }
};

// A thread has two of every eight rows from `top` on. Rows past the tile's end are never stored,
// and take the last one's bias.
__device__ __forceinline__ void add_row_bias(tile_accumulator &acc, const sparse_gemm_args &p,
                                             const tile &t, int top) {
  if (!p.bias) return;
  const float *bias = p.bias + t.row;
  const int first = top + lane() % 4 * 2, last = t.rows - 1;
#pragma unroll
  for (int row = 0; row < STAGED_ROWS; row += 8) {
    const float pair[2] = {__ldg(bias + min(first + row, last)),
                           __ldg(bias + min(first + row + 1, last))};
#pragma unroll
    for (int i = 0; i < 8; i++) acc.at[(i / 4 * STAGED_ROWS + row) / 2 + i % 4] += pair[i % 2];
  }
}
