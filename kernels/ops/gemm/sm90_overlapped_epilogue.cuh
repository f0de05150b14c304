// An epilogue that overlaps the next tile's mainloop, so that the tensor cores do not wait for it.
//
// When a tile ends, a consumer rounds its 64 by 256 accumulator to 16 bits and stashes it: the
// first half in shared memory, by stmatrix, which also transposes it, and the second in 32
// registers. The next tile's wgmmas then start, and between their K steps the epilogue stores one
// or more subtiles.
#pragma once

#include "ops/gemm/cuda_epilogue.cuh"
#include "ops/gemm/sm90_kernel.cuh"

// Some staged rows of a work tile, which a consumer finishes together.
struct subtile {
  const gemm_smem &smem;
  const work_tile &work;
  consumer_warpgroup wg;
  unsigned first, end;  // the subtile's first row, and the end of the work tile's

  // Chunk `chunk` of the subtile's row `row`, or of the one `later` rows on, a multiple of 8.
  __device__ uint4 staged(unsigned row, unsigned chunk, int later = 0) const {
    const unsigned char *at =
        smem.staging[wg.consumer] + swizzled((first + row) % STAGED_ROWS, chunk);
    return *reinterpret_cast<const uint4 *>(at + later * LINE_BYTES);
  }

  // In a subtile of PANEL rows, a thread has this chunk of this row and of every PASS-th after it.
  static constexpr int PASS = WARPGROUP / 8;
  static __device__ unsigned own_row() { return consumer_warpgroup::thread() / 8; }
  static __device__ unsigned own_chunk() { return consumer_warpgroup::thread() % 8; }

  // Stores those chunks as they are, from `to` on, if the subtile has `rows` rows.
  __device__ void store(uint16_t *to, int64_t pitch, int rows) const {
    uint4 words[PANEL / PASS];
#pragma unroll
    for (int i = 0; i < PANEL / PASS; i++) words[i] = staged(own_row(), own_chunk(), i * PASS);
#pragma unroll
    for (int i = 0; i < PANEL / PASS; i++) {
      uint4 *target = reinterpret_cast<uint4 *>(known_global(to) + i * PASS * pitch);
      if (int(own_row()) + i * PASS < rows) *target = words[i];
    }
  }
};

// An Epilogue says what becomes of the subtiles. It derives from these defaults, and adds
// subtile_rows() and finish(subtile, inputs).
struct epilogue_defaults {
  struct inputs {};  // what a subtile reads from global memory

  // Whether a staged row is a column of the output, not a row.
  __device__ bool stages_columns() const { return false; }
  __device__ int rows(const work_tile &work, consumer_warpgroup) const { return work.at.rows; }
  __device__ void start(const subtile &) const {}
  __device__ inputs fetch(const subtile &) const { return {}; }
};

template <typename Epilogue>
class overlapped {
  static constexpr int UNITS = STAGED_ROWS / 16;

  gemm_smem &smem;
  const gk_dtype &dtype;
  const Epilogue op;
  const consumer_warpgroup wg;
  int index = 0;                // of the work tile
  unsigned done = 0, rows = 0;  // of its rows
  int subtiles_per_step = 0;
  uint4 stashed[UNITS] = {};

  __device__ subtile current() const { return {smem, smem.work_tiles[index], wg, done, rows}; }

  // A unit is 16 columns of the accumulator.
  __device__ void stage_unit(int unit, uint4 words) const {
    const uint32_t staging = shared_address(smem.staging[wg.consumer]);
    const unsigned warp = wg.thread() / WARP, odd = lane() / 8 % 2, late = lane() / 16;
    if (op.stages_columns()) {
      uint32_t at = swizzled(warp * 16 + odd * 8 + lane() % 8, unit % 4 * 2 + late);
      stmatrix_x4<false>(staging + at + unit / 4 * PANEL_BYTES, words);
    } else {
      uint32_t at = swizzled(late * 8 + lane() % 8, warp * 2 + odd);
      stmatrix_x4<true>(staging + at + unit * 16 * LINE_BYTES, words);
    }
  }

  template <gk_dtype DTYPE, int ROWS>
  __device__ __forceinline__ void stash(const accumulator<ROWS> &acc) {
#pragma unroll
    for (int unit = 0; unit < ROWS / 16; unit++) {
      float8 values;
#pragma unroll
      for (int i = 0; i < VECTOR; i++) values.at[i] = acc.at[unit * VECTOR + i];
      if (unit < UNITS) {
        stage_unit(unit, pack_vector(DTYPE, values));
      } else {
        stashed[unit - UNITS] = pack_vector(DTYPE, values);
      }
    }
  }

  __device__ __forceinline__ void run_subtiles(int subtiles, typename Epilogue::inputs in) {
    if (done >= rows) return;
#pragma unroll 1
    for (;;) {
      if (done == STAGED_ROWS) {
        wg.sync();
#pragma unroll
        for (int unit = 0; unit < UNITS; unit++) stage_unit(unit, stashed[unit]);
      }
      if (done % STAGED_ROWS == 0) wg.sync();
      op.finish(current(), in);
      done += op.subtile_rows();
      if (done >= rows || --subtiles == 0) break;
      in = before_step();
    }
    if (done >= rows) {
      wg.sync();
      release_work_tile(smem, index);
    }
    __syncwarp();
  }

 public:
  template <typename Params>
  __device__ overlapped(gemm_smem &smem, const Params &p, consumer_warpgroup wg)
      : smem(smem), dtype(p.order.kind.dtype), op{{}, p}, wg(wg) {}

  // Spreads the previous tile over this one's steps, so that nothing of it is left after them.
  __device__ void begin_tile(const work_tile &work) {
    int subtiles = ceil_div32(rows, op.subtile_rows());
    subtiles_per_step = subtiles <= work.steps ? 1 : ceil_div32(subtiles, work.steps);
  }

  // The loads start here, ahead of the step's GEMMs. Any earlier, and the wait for the step's
  // operands would wait for them too.
  __device__ typename Epilogue::inputs before_step() const {
    return done < rows ? op.fetch(current()) : typename Epilogue::inputs{};
  }

  __device__ __forceinline__ void after_step(const work_tile &, int, typename Epilogue::inputs in) {
    run_subtiles(subtiles_per_step, in);
  }

  template <int ROWS>
  __device__ __forceinline__ void end_tile(int work_index, const accumulator<ROWS> &acc) {
    index = work_index;
    done = 0;
    rows = op.rows(smem.work_tiles[index], wg);
    with_half(dtype, [&](auto type) { stash<type.value>(acc); });
    op.start(current());
  }

  __device__ __forceinline__ void end_kernel() {
    run_subtiles(TILE_M, before_step());
  }
};
