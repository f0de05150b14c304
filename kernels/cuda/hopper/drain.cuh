// How a consumer's sums reach memory.
//
// The sums are rounded to 16 bits and set aside at once: the first half in shared memory, which
// also transposes them, and the second in 32 registers. The next tile's products then start, and
// the epilogue runs a few rows at a time between their steps, while the tensor cores are busy.
#pragma once

#include "cuda/epilogue.cuh"
#include "cuda/hopper/pipeline.cuh"

// A consumer thread's place.
struct consumer_seat {
  int consumer;

  static __device__ unsigned thread() { return threadIdx.x % WARPGROUP; }

  __device__ int first_col(const job &j) const {
    return j.at.col + (cluster_rank() * CONSUMERS + consumer) * PANEL;
  }

  // Its sums belong to this column of the consumer's, and to the one 8 further.
  static __device__ int sum_col() { return thread() / WARP * 16 + lane() / 4; }

  __device__ void sync() const { warpgroup_sync(1 + consumer); }
};

template <typename V>
class drain {
  static constexpr int PAIRED = V::EPILOGUE == EPILOGUE_SWIGLU;
  static constexpr int ROW_THREADS = PAIRED ? PAIR_RUN / VECTOR : PANEL / VECTOR;
  static constexpr int PIECE = WARPGROUP / ROW_THREADS;  // rows finished together
  static constexpr int UNITS = STAGED_ROWS / 16;

  pipeline &shared;
  const product_kind &kind;
  const consumer_seat seat;
  int index = 0;                // of the job
  unsigned done = 0, rows = 0;  // of its rows
  uint4 held[UNITS];
  struct {  // EPILOGUE_SWIGLU_BACKWARD's inputs, fetched a piece ahead
    uint4 gate, value;
    float scale;
  } ahead;

  __device__ unsigned my_row() const { return done + seat.thread() / ROW_THREADS; }
  __device__ int my_chunk() const { return seat.thread() % ROW_THREADS; }

  __device__ uint4 staged(int chunk) const {
    const unsigned char *staging = shared.staging[seat.consumer];
    return *reinterpret_cast<const uint4 *>(staging + swizzled(my_row() % STAGED_ROWS, chunk));
  }

  __device__ void stage_unit(int unit, uint4 words) const {
    int line = lane() / 16 * 8 + lane() % 8, chunk = seat.thread() / WARP * 2 + lane() / 8 % 2;
    uint32_t first = shared_address(shared.staging[seat.consumer]) + swizzled(line, chunk);
    store_matrices_transposed(first + unit * 16 * LINE_BYTES, words);
  }

  template <gk_dtype DTYPE>
  __device__ __forceinline__ void set_aside(const accumulator &sum) {
#pragma unroll
    for (int unit = 0; unit < 2 * UNITS; unit++) {
      float8 values;
#pragma unroll
      for (int i = 0; i < VECTOR; i++) values.at[i] = sum.at[unit * VECTOR + i];
      if (unit < UNITS) {
        stage_unit(unit, pack_vector(DTYPE, values));
      } else {
        held[unit - UNITS] = pack_vector(DTYPE, values);
      }
    }
  }

  __device__ void fetch_ahead(const job &j) {
    int col = seat.first_col(j) + my_chunk() * VECTOR;
    if (my_row() >= rows || col >= j.out.n) return;
    int64_t row = j.at.row + my_row();
    const uint16_t *gate = static_cast<const uint16_t *>(j.out.raw) + row * j.out.pitch + col;
    ahead.gate = __ldg(reinterpret_cast<const uint4 *>(gate));
    ahead.value = __ldg(reinterpret_cast<const uint4 *>(gate + j.out.n));
    ahead.scale = __ldg(j.out.scale + row);
  }

  template <gk_dtype DTYPE>
  __device__ void finish_piece(const job &j) {
    const product_output &out = j.out;
    const int64_t row = j.at.row + my_row();
    const int col = (seat.first_col(j) >> PAIRED) + my_chunk() * VECTOR;
    const bool inside = my_row() < rows && col < out.n >> PAIRED;
    const uint4 words = staged(my_chunk());
    const float8 z = unpack_vector(DTYPE, words);
    if constexpr (V::EPILOGUE == EPILOGUE_SWIGLU) {
      const float8 value = unpack_vector(DTYPE, staged(my_chunk() + ROW_THREADS));
      if (inside) finish_swiglu<true>(out, DTYPE, row, col, z, value);
    } else if constexpr (V::EPILOGUE == EPILOGUE_SWIGLU_BACKWARD) {
      float dot = 0;
      if (inside) {
        dot =
            finish_swiglu_backward<true>(out, DTYPE, row, col, z, unpack_vector(DTYPE, ahead.gate),
                                         unpack_vector(DTYPE, ahead.value), ahead.scale);
      }
      finish_dot(out, row, col, inside, dot);
    } else {
      const gk_activation act = V::FORM == FORM_TN ? GK_ACT_NONE : kind.act;
      void *to = element_at(known_global(out.data), DTYPE, row * out.pitch + col);
      const bool as_staged = act == GK_ACT_NONE && col + VECTOR <= out.n && is_aligned(to, 16);
      if (inside && as_staged) {
        *static_cast<uint4 *>(to) = words;
      } else if (inside) {
        finish_store(out, DTYPE, act, row, col, z);
      }
    }
  }

 public:
  __device__ drain(pipeline &shared, const product_kind &kind, consumer_seat seat)
      : shared(shared), kind(kind), seat(seat) {}

  // The pieces to finish in each of `steps` steps, so that none is left.
  __device__ int pace(int steps) const {
    int pieces = parts_of(rows, PIECE);
    return pieces <= steps ? 1 : parts_of(pieces, steps);
  }

  // The previous tile must be finished.
  __device__ __forceinline__ void take(int job_index, const accumulator &sum) {
    index = job_index;
    done = 0;
    rows = shared.jobs[index].at.rows;
    if (kind.dtype == GK_F16) {
      set_aside<GK_F16>(sum);
    } else {
      set_aside<GK_BF16>(sum);
    }
    if (V::EPILOGUE == EPILOGUE_SWIGLU_BACKWARD) fetch_ahead(shared.jobs[index]);
  }

  // Finishes up to `pieces` pieces, and releases the job after its last.
  __device__ __forceinline__ void advance(int pieces) {
#pragma unroll 1
    for (; pieces > 0 && done < rows; pieces--) {
      if (done == STAGED_ROWS) {
        seat.sync();
#pragma unroll
        for (int unit = 0; unit < UNITS; unit++) stage_unit(unit, held[unit]);
      }
      if (done % STAGED_ROWS == 0) seat.sync();
      if (kind.dtype == GK_F16) {
        finish_piece<GK_F16>(shared.jobs[index]);
      } else {
        finish_piece<GK_BF16>(shared.jobs[index]);
      }
      done += PIECE;
      if (V::EPILOGUE == EPILOGUE_SWIGLU_BACKWARD) fetch_ahead(shared.jobs[index]);
      if (done >= rows) {
        seat.sync();
        release_job(shared, index);
      }
    }
    __syncwarp();
  }
};

// ---- EPILOGUE_ADD keeps f32, which is too large to set aside. It runs at once. ----

__device__ inline void prefetch_sums(const job &j, consumer_seat seat) {
  int col = seat.first_col(j) + seat.thread() % 2 * (PANEL / 2);
#pragma unroll 1
  for (int row = seat.thread() / 2; row < j.at.rows && col < j.out.n; row += WARPGROUP / 2) {
    prefetch_to_l2(element_at(j.out.data, GK_F32, (j.at.row + row) * j.out.pitch + col));
  }
  __syncwarp();
}

// Transposes PANEL rows at a time through the staging buffer.
__device__ __forceinline__ void add_sums(pipeline &shared, const job &j, consumer_seat seat,
                                         const accumulator &sum) {
  constexpr int PASS = WARPGROUP / (PANEL / VECTOR), BATCH = 2;
  float *staging = reinterpret_cast<float *>(shared.staging[seat.consumer]);
  auto place = [](unsigned row, unsigned col) {
    return row * PANEL + (col ^ (row / 2 % 4 * VECTOR));
  };
  const int chunk_col = seat.thread() % 8 * VECTOR, col = seat.first_col(j) + chunk_col;
#pragma unroll
  for (int top = 0; top < TILE_HEIGHT; top += PANEL) {
    const int rows = min(j.at.rows - top, PANEL);
    if (rows <= 0) break;
#pragma unroll
    for (int i = 0; i < PANEL / 2; i++) {
      int at = place(lane() % 4 * 2, seat.sum_col() + i / 2 % 2 * 8) + (i / 4 * 8 + i % 2) * PANEL;
      staging[at] = sum.at[top / 2 + i];
    }
    seat.sync();
#pragma unroll 1
    for (int first = seat.thread() / 8; first < rows && col < j.out.n; first += BATCH * PASS) {
      const product_output &out = j.out;
      const int64_t origin = j.at.row + top;
      float8 old[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (first + i * PASS < rows) old[i] = load_sum(out, origin + first + i * PASS, col);
      }
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        int row = first + i * PASS;
        if (row >= rows) break;
        finish_add(out, origin + row, col, old[i],
                   load_vector(staging, GK_F32, place(row, chunk_col)));
      }
    }
    seat.sync();
  }
}
