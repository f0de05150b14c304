// EPILOGUE_ADD on Hopper. Its f32 sums are too large to stash, so these take the place of an
// overlapped epilogue, and run at once.
//
// There are two. TMA's reductions in L2 keep the tensor cores waiting least, but ordinary loads and
// stores move more bytes a second, which is what counts where groups are short.
#pragma once

#include "ops/gemm/sm90_epilogues.cuh"

struct adding_defaults {
  gemm_smem &smem;
  const dense_params &p;
  consumer_warpgroup wg;

  __device__ void begin_tile(const work_tile &) const {}
  __device__ void before_end(int) const {}

  // In a tile's last steps the old values are brought into L2, PANEL rows a step. Any sooner, they
  // would leave it again, and that is sooner in a short tile, whose epilogue takes most of its
  // time.
  __device__ void after_step(const work_tile &work, int step) const {
    constexpr int LINE = LINE_BYTES / sizeof(float), LINES = PANEL / LINE;
    const int ahead = work.at.k > SHORT_REDUCTION ? TILE_M / PANEL : 2;
    const int row = (step - max(work.steps - ahead, 0)) * PANEL + int(wg.thread()) / LINES;
    const int col = first_col(work, wg) + wg.thread() % LINES * LINE;
    if (row >= 0 && row < work.at.rows && col < work.out.n)
      prefetch_l2(static_cast<float *>(work.out.data) + (work.at.row + row) * work.out.pitch + col);
    __syncwarp();
  }
};

// The sums go through the staging buffer PANEL rows at a time, and the output's old values are
// loaded a round ahead.
class tile_adder {
  static constexpr int ROW_THREADS = PANEL / 4, PASS = WARPGROUP / ROW_THREADS,
                       PASSES = PANEL / PASS;

  const consumer_warpgroup wg;
  float *const staging;
  float *first;  // this thread's first four elements
  int64_t pitch;
  int rows;  // from its first on; none if its columns are past the output

  static __device__ int my_row() { return consumer_warpgroup::thread() / ROW_THREADS; }
  static __device__ int my_col() { return consumer_warpgroup::thread() % ROW_THREADS * 4; }

  // Rows 2 apart are 8 banks apart.
  __device__ float *staged(unsigned row, unsigned col) const {
    return staging + row * PANEL + (col ^ (row / 2 % 4 * 8));
  }

  __device__ float4 *target(int row) const {
    return reinterpret_cast<float4 *>(first + row * pitch);
  }

  __device__ void load(float4 (&old)[PASSES], int top) const {
#pragma unroll
    for (int i = 0; i < PASSES; i++)
      old[i] = top + i * PASS < rows ? __ldcg(target(top + i * PASS)) : float4{};
  }

 public:
  __device__ tile_adder(gemm_smem &smem, const work_tile &work, consumer_warpgroup wg)
      : wg(wg),
        staging(reinterpret_cast<float *>(smem.staging[wg.consumer])),
        pitch(work.out.pitch) {
    const int col = first_col(work, wg) + my_col();
    first =
        known_global(static_cast<float *>(work.out.data)) + (work.at.row + my_row()) * pitch + col;
    rows = col < work.out.n ? work.at.rows - my_row() : 0;
  }

  __device__ __forceinline__ void add(const tile_accumulator &acc) const {
    float4 old[2][PASSES];
    load(old[0], 0);
#pragma unroll
    for (int round = 0; round < TILE_M / PANEL; round++) {
      const int top = round * PANEL;
      wg.sync();
#pragma unroll
      for (int i = 0; i < PANEL / 2; i++) {
        float *corner = staged(lane() % 4 * 2, accumulator_row() + i / 2 % 2 * 8);
        corner[(i / 4 * 8 + i % 2) * PANEL] = acc.at[top / 2 + i];
      }
      if (top + PANEL < TILE_M) load(old[(round + 1) % 2], top + PANEL);
      wg.sync();
#pragma unroll
      for (int i = 0; i < PASSES; i++) {
        float4 a = old[round % 2][i];
        float4 b = *reinterpret_cast<float4 *>(staged(my_row(), my_col()) + i * PASS * PANEL);
        if (top + i * PASS < rows)
          *target(top + i * PASS) = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
      }
    }
  }
};

struct adding_by_threads : adding_defaults {
  __device__ __forceinline__ void end_tile(int index, const tile_accumulator &acc) const {
    tile_adder(smem, smem.work_tiles[index], wg).add(acc);
    release_work_tile(smem, index);
  }

  __device__ void end_kernel() const {}
};

// The sums go through the two halves of the staging buffer in turn.
struct adding_by_tma : adding_defaults {
  static constexpr int BOXES = PANEL / SUMS_BOX, BOX_BYTES = SUMS_BOX * LINE_BYTES;

  // Transposes SUMS_BOX columns of the accumulator into boxes.
  static __device__ __forceinline__ void stage(uint32_t boxes, const float *sums) {
#pragma unroll
    for (int i = 0; i < SUMS_BOX / 2; i++) {
      const unsigned row = lane() % 4 * 2 + i % 2;
      const unsigned col = accumulator_row() + 8 * tile_accumulator::half_of(i);
      const int at = col / SUMS_BOX * BOX_BYTES + swizzled(row, col % SUMS_BOX / 4) + col % 4 * 4;
      at_shared<float>(boxes + at + i / 4 * 8 * LINE_BYTES) = sums[i];
    }
  }

  __device__ __forceinline__ void end_tile(int index, const tile_accumulator &acc) const {
    const work_tile &work = smem.work_tiles[index];
    const int3 corner = {first_col(work, wg), work.at.a.col, work.at.group};
    const int rows = uniform(work.at.rows);
    const bool sends = wg.thread() == 0;
    release_work_tile(smem, index);
#pragma unroll
    for (int top = 0; top < TILE_M; top += SUMS_BOX) {
      if (top % PANEL == 0 && top >= rows) break;  // so the halves keep taking turns
      const uint32_t boxes =
          shared_address(smem.staging[wg.consumer]) + top / SUMS_BOX % 2 * BOXES * BOX_BYTES;
      stage(boxes, acc.at + top / 2);
      fence_proxy_async();
      if (sends) tma_wait_read<0>();  // the other half is free for the next round
      wg.sync();
      if (sends) {
#pragma unroll
        for (int box = 0; box < BOXES; box++) {
          tma_reduce_add(&p.out_map, {corner.x + box * SUMS_BOX, corner.y + top, corner.z},
                         boxes + box * BOX_BYTES);
        }
        tma_commit();
      }
    }
    __syncwarp();
  }

  __device__ void end_kernel() const {
    tma_wait();
  }
};
