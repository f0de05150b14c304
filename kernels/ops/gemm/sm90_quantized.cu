// The instances of sm90_dense.cuh whose b is quantised, forward and backward to the input.
//
// TMA brings the codes of b to the place of its panels. A fourth warpgroup dequantises them there,
// a step ahead of the consumers, which see 16-bit weights, whichever way they are transposed.
#include "cuda/codes.cuh"
#include "ops/gemm/sm90_dense.cuh"

namespace {

// A thread has one line of b's two panels, and a warp the 32 lines of one of TMA's boxes. It reads
// all their codes before it overwrites any.
template <gk_dtype DTYPE, gk_dtype FORMAT>
__device__ __forceinline__ void dequantize_line(unsigned char *box, uint32_t scales, bool small) {
  constexpr int CHUNKS = FORMAT == GK_MXFP4 ? 2 : 4;
  uint4 codes[CHUNKS];
#pragma unroll
  for (int i = 0; i < CHUNKS; i++) {  // TMA swizzles lines of 32 or 64 bytes by their address
    codes[i] = reinterpret_cast<uint4 *>(box)[lane() * CHUNKS + (i ^ lane() * CHUNKS / 8 % CHUNKS)];
  }
  __syncwarp();
  const uint32_t line = shared_address(box) + swizzled(lane(), 0);
#pragma unroll
  for (int i = 0; i < CHUNKS; i++) {
    const uint32_t words[] = {codes[i].x, codes[i].y, codes[i].z, codes[i].w};
    if constexpr (FORMAT == GK_MXFP4) {
      const mx_block<DTYPE> block(scales >> 8 * i & 0xFF, small);
#pragma unroll
      for (int j = 0; j < 4; j++)
        at_shared<uint4>(line ^ (4 * i + j) * 16) = block.dequantize(words[j]);
    } else {
#pragma unroll
      for (int j = 0; j < 2; j++) {
        const float8 values = dequantize_e4m3({words[2 * j], words[2 * j + 1]}, bits_float(scales));
        at_shared<uint4>(line ^ (2 * i + j) * 16) = pack_vector(DTYPE, values);
      }
    }
  }
}

// Finds the scales of a thread's line. Past an edge of b the codes are zeros, or their sums are not
// stored, so the nearest scales will do.
template <gemm_form FORM, bool PAIRED>
class line_scales {
  const quantized &b;
  const uint32_t *first;
  int row = 0, col = 0;  // of the line in the first step

 public:
  __device__ line_scales(const quantized &b, const work_tile &work) : b(b) {
    const int line = threadIdx.x % PANEL, start = first_col(work, {int(threadIdx.x / PANEL % 2)});
    if (FORM == FORM_NT) {
      const int own = PAIRED ? (start + line / PAIR_RUN * b.rows) / 2 + lane() : start + line;
      first = scales_of_row(&b, work.at.group, min(own, b.rows - 1));
    } else {
      row = line, col = min(start, b.cols - 1);
      first = scales_of_row(&b, work.at.group, 0) + col / SCALE_COLUMNS;
    }
  }

  __device__ uint32_t load(int step) const {
    if (FORM == FORM_NT) return __ldg(first + unsigned(step) / 2);
    const uint32_t own = min(row + step * PANEL, b.rows - 1) >> block_shift(b.format);
    return __ldg(first + uint64_t(own) * uint32_t(scale_pitch(b.cols)));
  }

  // A line of MXFP4 has half a word.
  __device__ uint32_t own_half(uint32_t word, int step) const {
    return word >> (FORM == FORM_NT ? step : col / PANEL) % 2 * 16;
  }
};

template <gemm_form FORM, gathered_operand GATHER, typename Epilogue>
struct quantized_op : dense_op<FORM, GATHER, overlapped<Epilogue>, false, false> {
  using plain = dense_op<FORM, GATHER, overlapped<Epilogue>, false, false>;
  static constexpr bool DEQUANTIZES = true;
  static constexpr bool MEMORY_BOUND = true;  // with one more role, stages are always scarce
  static constexpr int HEIGHT = QUANTIZED_TILE_M;
  static constexpr int CONSUMER_REGISTERS = 184, DEQUANTIZER_REGISTERS = 72;

  static __device__ void init_own_barriers(gemm_smem &smem) {
    for (mbarrier &done : smem.dequantized) done.init(WARPGROUP);
  }

  static __device__ void load(gemm_smem &smem, const dense_params &p, int warp) {
    plain::template load<true>(smem, p, warp);
  }

  template <gk_dtype DTYPE, gk_dtype FORMAT>
  static __device__ __forceinline__ void dequantize_as(gemm_smem &smem, const quantized &b) {
    ring_position<WORK_TILES> work_tiles;
    ring_position<STAGES> place;
    const int box = consumer_warpgroup::thread() / WARP * WARP * LINE_BYTES;
    for (;;) {
      const int index = next_work_tile(smem, work_tiles), steps = smem.work_tiles[index].steps;
      if (steps == 0) return;
      const line_scales<FORM, plain::PAIRED> scales(b, smem.work_tiles[index]);
      uint32_t next = scales.load(0);
      release_work_tile(smem, index);
#pragma unroll 1
      for (int step = 0; step < steps; step++, place.advance()) {
        smem.stage_ring.wait_full(place);
        const uint32_t word = FORMAT == GK_MXFP4 ? scales.own_half(next, step) : next;
        next = scales.load(min(step + 1, steps - 1));
        unsigned char *own = smem.stages[place.index()].narrow[0] + box;
        const bool is_small =
            (DTYPE == GK_BF16) && (FORMAT == GK_MXFP4) &&
            __all_sync(ALL_LANES, max(word & 0xFF, word >> 8 & 0xFF) <= MX_SMALL_SCALE);
        is_small ? dequantize_line<DTYPE, FORMAT>(own, word, true)
                 : dequantize_line<DTYPE, FORMAT>(own, word, false);
        smem.dequantized[place.index()].arrive();
      }
    }
  }

  static __device__ __forceinline__ void dequantize(gemm_smem &smem, const dense_params &p) {
    const quantized &b = p.b_codes;
    with_half(p.order.kind.dtype, [&](auto type) {
      b.format == GK_MXFP4 ? dequantize_as<type.value, GK_MXFP4>(smem, b)
                           : dequantize_as<type.value, GK_FP8>(smem, b);
    });
  }
};

}  // namespace

gk_status launch_quantized(queue *q, const dense_params &p) {
  using stores = store_epilogue<true>;
  if (p.order.kind.form == FORM_NT) {
    return p.single.a.gather ? launch_gemm<quantized_op<FORM_NT, GATHER_A, swiglu_epilogue>>(q, p)
                             : launch_gemm<quantized_op<FORM_NT, GATHER_NONE, stores>>(q, p);
  }
  return p.single.a.gather
             ? launch_gemm<quantized_op<FORM_NN, GATHER_A, swiglu_backward_epilogue>>(q, p)
             : launch_gemm<quantized_op<FORM_NN, GATHER_NONE, stores>>(q, p);
}
