// The epilogues of grouped GEMM on Hopper: store with activation, SwiGLU, and SwiGLU's gradient.
// They run as an overlapped epilogue, on 16-bit subtiles in shared memory.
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

  __device__ bool uses_tma() const { return p.stores_by_tma; }

  // In the output's map z is the row, and y is out of bounds after PANEL. So a box that starts at a
  // later y, and as much earlier a z, loses its last rows. Only the output's first rows have no
  // such z, and are left to the threads.
  __device__ bool store_by_tma(const subtile &at) const {
    const int lost = max(int(at.first + PANEL - at.end), 0);
    const int3 box = {first_col(at.work, at.wg), lost, int(at.work.at.row + at.first) - lost};
    if (lost > 0 && box.z < 0) return false;
    if (at.wg.thread() == 0) {
      const uint32_t staging = shared_address(at.smem.staging[at.wg.consumer]);
      tma_store(&p.out_map, box, staging + at.first % STAGED_ROWS * LINE_BYTES);
      tma_commit();
    }
    return true;
  }

  __device__ void finish(const subtile &at) const {
    if (uses_tma() && store_by_tma(at)) return;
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

// A thread's vector in each subtile of an expert layer's GEMM, whose output is in the parameters.
template <int ROW_THREADS>
struct own_vector {
  static constexpr int SUBTILE_ROWS = WARPGROUP / ROW_THREADS;
  int first_row, col;
  int rows;  // of the tile from `first_row` on; none if the column is past the output

  // Where eight lanes read two rows, those are four apart, and so lie in different banks.
  static __device__ unsigned row_in_subtile() {
    const unsigned row = consumer_warpgroup::thread() / ROW_THREADS;
    return ROW_THREADS == 4 ? row / 8 * 8 + row % 2 * 4 + row % 8 / 2 : row;
  }
  static __device__ unsigned chunk() { return consumer_warpgroup::thread() % ROW_THREADS; }

  __device__ void start(const subtile &at, int tile_col, int cols) {
    first_row = at.work.at.row + row_in_subtile();
    col = tile_col + chunk() * VECTOR;
    rows = col < cols ? at.end - row_in_subtile() : 0;
  }

  // Its place `later` rows on, in a matrix whose pitch fits 32 bits.
  __device__ uint4 *in(void *matrix, uint32_t pitch, int later) const {
    const uint64_t at = uint64_t(uint32_t(first_row + later)) * pitch + uint32_t(col);
    return reinterpret_cast<uint4 *>(static_cast<uint16_t *>(matrix) + at);
  }
};

__device__ inline uint4 *further_right(uint4 *vector, int cols) {
  return reinterpret_cast<uint4 *>(reinterpret_cast<uint16_t *>(vector) + cols);
}

// A staged row is PAIR_RUN gates and then their values. A thread takes a vector of each.
struct swiglu_epilogue : epilogue_defaults {
  const dense_params &p;
  own_vector<PAIR_RUN / VECTOR> own;

  __device__ int subtile_rows() const { return own.SUBTILE_ROWS; }

  __device__ void start(const subtile &at) {
    own.start(at, first_col(at.work, at.wg) / 2, p.single.out.n / 2);
  }

  __device__ void finish(const subtile &at) const {
    const gemm_output &out = p.single.out;
    const uint4 gate = at.staged(own.row_in_subtile(), own.chunk());
    const uint4 value = at.staged(own.row_in_subtile(), own.chunk() + PAIR_RUN / VECTOR);
    const bool inside = int(at.first) < own.rows;
    uint4 *raw = own.in(out.raw, out.n, at.first);
    store_if(inside && out.raw, raw, gate);
    store_if(inside && out.raw, further_right(raw, out.n / 2), value);
    with_half(p.order.kind.dtype, [&](auto type) {
      const float8 result = swiglu_vector(p.order.kind.swiglu, unpack_vector(type.value, gate),
                                          unpack_vector(type.value, value));
      store_if(inside, own.in(out.data, out.pitch, at.first), pack_vector(type.value, result));
    });
  }
};

// The saved gates and values come from memory. They are loaded a subtile ahead, and brought into L2
// some more ahead.
struct swiglu_backward_epilogue : epilogue_defaults {
  static constexpr int PREFETCH_SUBTILES = 4;
  const dense_params &p;
  own_vector<PANEL / VECTOR> own;
  uint4 gate, value;
  float scale;

  __device__ int subtile_rows() const { return own.SUBTILE_ROWS; }

  __device__ void load(int later) {
    const gemm_output &out = p.single.out;
    uint4 *saved = own.in(out.raw, out.pitch, later);
    if (later >= own.rows) return;
    gate = __ldg(saved), value = __ldg(further_right(saved, out.n));
    scale = __ldg(out.scale + (own.first_row + later));
  }

  // A row's gates and values are a line each, which its first two threads ask for.
  __device__ void prefetch(int later) const {
    const gemm_output &out = p.single.out;
    if (later >= own.rows || own.chunk() > 1) return;
    prefetch_l2(further_right(own.in(out.raw, out.pitch, later), own.chunk() * out.n));
  }

  __device__ void start(const subtile &at) {
    own.start(at, first_col(at.work, at.wg), p.single.out.n);
    load(0);
    if (2 * at.wg.thread() < at.end)
      prefetch_l2(p.single.out.scale + at.work.at.row + 2 * at.wg.thread());
#pragma unroll
    for (int i = 1; i < PREFETCH_SUBTILES; i++) prefetch(i * subtile_rows());
    __syncwarp();
  }

  __device__ void finish(const subtile &at) {
    const gemm_output &out = p.single.out;
    const uint4 staged = at.staged(own.row_in_subtile(), own.chunk());
    const bool inside = int(at.first) < own.rows;
    float dot;
    with_half(p.order.kind.dtype, [&](auto type) {
      float8 gates = unpack_vector(type.value, gate), values = unpack_vector(type.value, value);
      const float own_scale = scale;
      load(at.first + subtile_rows());
      prefetch(at.first + PREFETCH_SUBTILES * subtile_rows());
      float8 z = unpack_vector(type.value, staged);
      dot = swiglu_vector_backward(p.order.kind.swiglu, gates, values, z, own_scale);
      uint4 *to = own.in(out.data, out.pitch, at.first);
      store_if(inside, to, pack_vector(type.value, gates));
      store_if(inside, further_right(to, out.n), pack_vector(type.value, values));
      store_if(inside, own.in(out.scaled, out.n, at.first), pack_vector(type.value, z));
    });
    epilogue_dot(out, own.first_row + at.first, own.col, inside, inside ? dot : 0);
  }
};
