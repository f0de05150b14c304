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
// subtile_rows() and finish(subtile). Other instructions are slow while the tensor cores run, and a
// subtile must take less than a step. So `start` works out all that it can for the whole tile.
struct epilogue_defaults {
  // Whether a staged row is a column of the output, not a row.
  __device__ bool stages_columns() const { return false; }
  __device__ int rows(const work_tile &work, consumer_warpgroup) const { return work.at.rows; }
  __device__ void start(const subtile &) const {}

  // Whether TMA reads the staged rows.
  __device__ bool uses_tma() const { return false; }
};

template <typename Epilogue>
class overlapped {
  static constexpr int UNITS = STAGED_ROWS / 16;

  gemm_smem &smem;
  const gk_dtype &dtype;
  Epilogue op;
  const consumer_warpgroup wg;
  int index = 0;                // of the work tile
  unsigned done = 0, rows = 0;  // of its rows
  int subtiles_per_step = 0;
  int skipped_steps = 0;  // a mask of the bits in which a step must match the consumer's turn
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

  // Waits until the staged rows have been read.
  __device__ void wait_for_staging() const {
    if (op.uses_tma()) tma_wait_read<0>();
    wg.sync();
  }

  __device__ __forceinline__ void run_subtiles(int subtiles) {
    if (done >= rows) return;
#pragma unroll 1
    do {
      if (done % STAGED_ROWS == 0) {
        if (done > 0) {
          wait_for_staging();
#pragma unroll
          for (int unit = 0; unit < UNITS; unit++) stage_unit(unit, stashed[unit]);
        }
        if (op.uses_tma()) fence_proxy_async();
        wg.sync();
      }
      op.finish(current());
      done += op.subtile_rows();
    } while (done < rows && --subtiles > 0);
    if (done >= rows) release_work_tile(smem, index);
    __syncwarp();
  }

 public:
  template <typename Params>
  __device__ overlapped(gemm_smem &smem, const Params &p, consumer_warpgroup wg)
      : smem(smem), dtype(p.order.kind.dtype), op{{}, p}, wg(wg) {}

  // Spreads the previous tile over this one's steps, so that nothing of it is left after them. If
  // there are steps enough, the consumers take turns: one feeds the tensor cores while the other is
  // late.
  __device__ void begin_tile(const work_tile &work) {
    int subtiles = ceil_div32(rows, op.subtile_rows());
    subtiles_per_step = subtiles <= work.steps ? 1 : ceil_div32(subtiles, work.steps);
    skipped_steps = 4 * subtiles <= work.steps ? 3 : 2 * subtiles <= work.steps;
  }

  __device__ __forceinline__ void after_step(const work_tile &work, int step) {
    if (((step ^ -wg.consumer) & skipped_steps) == 0) run_subtiles(subtiles_per_step);
  }

  // Comes while the tile's last step still runs.
  __device__ __forceinline__ void before_end(int work_index) {
    wait_for_staging();
    index = work_index;
    done = 0;
    rows = uniform(op.rows(smem.work_tiles[index], wg));
    op.start(current());
  }

  template <int ROWS>
  __device__ __forceinline__ void end_tile(int, const accumulator<ROWS> &acc) {
    with_half(dtype, [&](auto type) { stash<type.value>(acc); });
  }

  __device__ __forceinline__ void end_kernel() {
    run_subtiles(TILE_M);
    if (op.uses_tma()) tma_wait();
  }
};
