// The epilogues of the FP8 GEMM. Each warp stages and stores its own 16 rows, so they need no
// barrier, and TMA lets it go on with the next tile while they leave.
#pragma once

#include "cuda/codes.cuh"
#include "ops/gemm/cuda_epilogue.cuh"
#include "ops/gemm/sm90_fp8.cuh"

// Where a warp's rows of a part go: the corner, and how many rows the tile has from there on.
struct warp_part {
  int row, rows, col;
};

__device__ __forceinline__ void add_bias(part_accumulator &acc, const gemm_output &out, int group,
                                         int col) {
  if (!out.bias) return;
#pragma unroll
  for (int i = 0; i < acc.SIZE; i++) {
    if (acc.half_of(i)) continue;
    const int own = min(col + int(lane()) % 4 * 2 + acc.column_of(i), out.n - 1);
    const float bias = load_float(out.bias, out.bias_dtype, int64_t(group) * out.n + own);
    acc.at[i] += bias, acc.at[i + 2] += bias;
  }
}

class fp8_epilogue {
  static constexpr int PASS = WARP / 8;  // rows that a warp reads from a box at once

  const fp8_params &p;
  unsigned char *const buffer;

  __device__ void wait_for_buffer() const {
    tma_wait_read<0>();
    __syncwarp();
  }

  __device__ uint4 staged(int box, int row) const {
    return *reinterpret_cast<const uint4 *>(buffer + box * BOX_BYTES + swizzled(row, lane() % 8));
  }

  // A lane takes eight columns at a time.
  template <bool VECTORS>
  __device__ void store_by_lanes(warp_part to) const {
    const gemm_output &out = p.stored;
    const int box = lane() / 8 % 2, col = to.col + box * PANEL + lane() % 8 * VECTOR;
#pragma unroll 1
    for (int top = 0; top < min(to.rows, WARP_ROWS); top += 2) {
      const int row = top + lane() / 16;
      const bool inside = row < to.rows && col < out.n;
      if (VECTORS || p.stores_vectors) {
        store_if(inside, static_cast<uint16_t *>(out.data) + (to.row + row) * out.pitch + col,
                 staged(box, row));
      } else if (inside) {
        const gk_dtype dtype = known_half(p.order.kind.dtype);
        epilogue_store(out, dtype, p.order.kind.act, to.row + row, col,
                       unpack_vector(dtype, staged(box, row)));
      }
      __syncwarp();
    }
  }

 public:
  __device__ fp8_epilogue(fp8_smem &smem, const fp8_params &p)
      : p(p), buffer(smem.staging[uniform(threadIdx.x / WARP) - WARPGROUP_WARPS]) {}

  // With VECTORS, the caller knows that `stores_vectors` is set. TMA cannot end at a group's last
  // row, so the lanes store that warp's rows.
  template <bool VECTORS>
  __device__ __forceinline__ void store(const part_accumulator &acc, warp_part to) const {
    if (to.rows <= 0) return;
    wait_for_buffer();
    const uint32_t start = shared_address(buffer), own = start + swizzled(lane() % 16, lane() / 16);
    with_half(p.order.kind.dtype, [&](auto type) {
#pragma unroll
      for (int unit = 0; unit < FP8_BLOCK / 16; unit++) {
        float8 values;
#pragma unroll
        for (int i = 0; i < VECTOR; i++) values.at[i] = acc.at[unit * VECTOR + i];
        stmatrix_x4<false>((own ^ unit % 4 * 32) + unit / 4 * BOX_BYTES,
                           pack_vector(type.value, values));
      }
    });
    fence_proxy_async();
    __syncwarp();
    if (to.rows < WARP_ROWS || !(VECTORS || p.stores_vectors)) {
      store_by_lanes<VECTORS>(to);
    } else if (elect_one()) {
      tma_store(&p.stored_map, {to.col, to.row, 0}, start);
      tma_store(&p.stored_map, {to.col + PANEL, to.row, 0}, start + BOX_BYTES);
      tma_commit();
    }
    __syncwarp();
  }

  // Four lanes have all 128 channels of a row, so they find its scale among themselves.
  __device__ __forceinline__ void store_swiglu(part_accumulator &gates,
                                               const part_accumulator &values, warp_part to) const {
    if (to.rows <= 0) return;
    const swiglu_form &form = p.order.kind.swiglu;
    WITH_SWIGLU_FORM(form, {
      _Pragma("unroll") for (int i = 0; i < gates.SIZE; i++) gates.at[i] =
          swiglu_of(is_plain, form, gates.at[i], values.at[i]);
    });
    quantized out = p.formats.out;
    out.format = GK_FP8_ROWS;
    uint32_t largest[2] = {};
#pragma unroll
    for (int i = 0; i < gates.SIZE; i++)
      largest[gates.half_of(i)] = max(largest[gates.half_of(i)], magnitude_bits(gates.at[i]));
    wait_for_buffer();
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int row = half * 8 + lane() / 4;
      const float scale = fp8_scale(warp_reduce(largest[half], max_op(), 4));
      const float reciprocal = __fdividef(1, scale);
#pragma unroll
      for (int j = 0; j < FP8_BLOCK / 8; j++) {
        const float *pair = gates.at + 4 * j + 2 * half;
        *reinterpret_cast<uint16_t *>(buffer + swizzled(row, j / 2) + j % 2 * 8 + lane() % 4 * 2) =
            floats_to_e4m3(pair[0] * reciprocal, pair[1] * reciprocal);
      }
      if (row < to.rows && lane() % 4 == 0)
        scales_of_row(&out, 0, to.row + row)[to.col / FP8_BLOCK] = float_bits(scale);
    }
    __syncwarp();
#pragma unroll
    for (int top = 0; top < WARP_ROWS; top += PASS) {
      const int row = top + lane() / 8;
      store_if(row < to.rows, codes_of_row(&out, 0, to.row + row) + to.col + lane() % 8 * 16,
               staged(0, row));
    }
  }

  __device__ void end_kernel() const {
    tma_wait();
  }
};
