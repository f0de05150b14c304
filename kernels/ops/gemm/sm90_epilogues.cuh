// The epilogues of grouped GEMM on Hopper: store with activation, SwiGLU, SwiGLU's gradient, and
// adding to f32. The first three run as an overlapped epilogue, on 16-bit subtiles in shared
// memory.
#pragma once

#include "ops/gemm/sm90_overlapped_epilogue.cuh"

// The first column of a consumer's part of a tile.
__device__ inline int first_col(const work_tile &work, consumer_warpgroup wg) {
  return work.at.col + (cluster_rank() * CONSUMERS + wg.consumer) * PANEL;
}

template <bool ACTIVATES>
struct store_epilogue : epilogue_defaults {
  const dense_params &p;

  static __device__ int subtile_rows() { return PANEL; }

  __device__ void finish(const subtile &at, inputs) const {
    const gk_activation act = ACTIVATES ? p.order.kind.act : GK_ACT_NONE;
    const gemm_output &out = at.work.out;
    const int64_t row = at.work.at.row + at.first + at.own_row(), pitch = out.pitch;
    const int col = first_col(at.work, at.wg) + at.own_chunk() * VECTOR, n = out.n;
    const int rows = min(int(at.end - at.first), PANEL);
    uint16_t *to = static_cast<uint16_t *>(out.data) + row * pitch + col;
    // No short circuits: each would wait for its own read of the work tile.
    if ((act == GK_ACT_NONE) & (col + VECTOR <= n) & (pitch % VECTOR == 0) & is_aligned(to, 16)) {
      at.store(to, pitch, rows);
    } else if (col < n) {
      const gk_dtype dtype = known_half(p.order.kind.dtype);
#pragma unroll 1
      for (int later = 0; int(at.own_row()) + later < rows; later += at.PASS) {
        uint4 words = at.staged(at.own_row(), at.own_chunk(), later);
        epilogue_store(out, dtype, act, row + later, col, unpack_vector(dtype, words));
      }
    }
  }
};

// A staged row is PAIR_RUN gates and then their values. A thread takes a vector of each.
struct swiglu_epilogue : epilogue_defaults {
  static constexpr int ROW_THREADS = PAIR_RUN / VECTOR;
  const dense_params &p;

  static __device__ int subtile_rows() { return WARPGROUP / ROW_THREADS; }

  template <gk_dtype DTYPE>
  __device__ void finish_as(const subtile &at) const {
    const unsigned row = at.wg.thread() / ROW_THREADS, chunk = at.wg.thread() % ROW_THREADS;
    const int col = first_col(at.work, at.wg) / 2 + chunk * VECTOR;
    const float8 gate = unpack_vector(DTYPE, at.staged(row, chunk));
    const float8 value = unpack_vector(DTYPE, at.staged(row, chunk + ROW_THREADS));
    if (at.first + row >= at.end || col >= at.work.out.n / 2) return;
    epilogue_swiglu<true>(at.work.out, DTYPE, p.order.kind.swiglu, at.work.at.row + at.first + row,
                          col, gate, value);
  }

  __device__ void finish(const subtile &at, inputs) const {
    with_half(p.order.kind.dtype, [&](auto type) { finish_as<type.value>(at); });
  }
};

// The saved gates and values come from memory, so they are brought into L2 some subtiles ahead.
struct swiglu_backward_epilogue : epilogue_defaults {
  static constexpr int PREFETCH_SUBTILES = 3;
  const dense_params &p;

  struct inputs {
    uint4 gate, value;
    float scale;
  };

  // A thread's vector in a subtile.
  struct place {
    int64_t row;
    int col;
    bool inside;

    __device__ explicit place(const subtile &at, int subtiles_later = 0) {
      const unsigned in_tile = at.first + at.own_row() + subtiles_later * subtile::PASS;
      row = at.work.at.row + in_tile;
      col = first_col(at.work, at.wg) + at.own_chunk() * VECTOR;
      inside = in_tile < at.end && col < at.work.out.n;
    }

    __device__ const uint4 *saved(const gemm_output &out, int right) const {
      return reinterpret_cast<const uint4 *>(static_cast<const uint16_t *>(out.raw) +
                                             (row * out.pitch + col + right));
    }
  };

  static __device__ int subtile_rows() { return subtile::PASS; }

  static __device__ void prefetch(const subtile &at, int subtiles_later) {
    const place own(at, subtiles_later);
    if (!own.inside) return;
    prefetch_l2(own.saved(at.work.out, 0));
    prefetch_l2(own.saved(at.work.out, at.work.out.n));
    prefetch_l2(at.work.out.scale + own.row);
  }

  __device__ void start(const subtile &at) const {
#pragma unroll 1
    for (int later = 0; later < PREFETCH_SUBTILES; later++) prefetch(at, later);
    __syncwarp();
  }

  __device__ inputs fetch(const subtile &at) const {
    const gemm_output &out = at.work.out;
    const place own(at);
    inputs in = {};
    if (own.inside)
      in = {__ldg(own.saved(out, 0)), __ldg(own.saved(out, out.n)), __ldg(out.scale + own.row)};
    __syncwarp();
    return in;
  }

  template <gk_dtype DTYPE>
  __device__ void finish_as(const subtile &at, const inputs &in) const {
    const place own(at);
    const float8 z = unpack_vector(DTYPE, at.staged(at.own_row(), at.own_chunk()));
    float dot = 0;
    if (own.inside) {
      dot = epilogue_swiglu_backward<true>(at.work.out, DTYPE, p.order.kind.swiglu, own.row,
                                           own.col, z, unpack_vector(DTYPE, in.gate),
                                           unpack_vector(DTYPE, in.value), in.scale);
    }
    epilogue_dot(at.work.out, own.row, own.col, own.inside, dot);
  }

  __device__ void finish(const subtile &at, const inputs &in) const {
    with_half(p.order.kind.dtype, [&](auto type) { finish_as<type.value>(at, in); });
    prefetch(at, PREFETCH_SUBTILES);
  }
};

// EPILOGUE_ADD keeps f32, which is too large to stash, so it runs at once. The sums go through
// the staging buffer PANEL rows at a time, and the output's old values are loaded a round ahead.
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

  // The rows from `part` times PANEL on.
  __device__ void prefetch(int part) const {
    int row = part * PANEL + lane() % PASSES * PASS;  // PASSES lanes share a line
    if (row < rows) prefetch_l2(target(row));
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

// Takes the place of an overlapped epilogue. It brings the output into L2 during a tile's last
// steps.
struct adding_epilogue {
  static constexpr int PREFETCH_STEPS = 6;
  gemm_smem &smem;
  const dense_params &p;
  consumer_warpgroup wg;

  __device__ void begin_tile(const work_tile &) const {}
  __device__ int before_step() const { return 0; }

  __device__ void after_step(const work_tile &work, int step, int) const {
    int part = step - max(work.steps - PREFETCH_STEPS, 0);
    if (part >= 0) tile_adder(smem, work, wg).prefetch(part);
    __syncwarp();
  }

  __device__ __forceinline__ void end_tile(int index, const tile_accumulator &acc) const {
    tile_adder(smem, smem.work_tiles[index], wg).add(acc);
    release_work_tile(smem, index);
  }

  __device__ void end_kernel() const {}
};
