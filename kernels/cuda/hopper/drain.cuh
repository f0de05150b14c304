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

// What a piece of an epilogue reads from global memory.
struct piece_inputs {
  uint4 gate, value;
  float scale;
};

template <typename V>
class drain {
  static constexpr int PAIRED = V::EPILOGUE == EPILOGUE_SWIGLU;
  static constexpr int ROW_THREADS = PAIRED ? PAIR_RUN / VECTOR : PANEL / VECTOR;
  static constexpr int PASS = WARPGROUP / ROW_THREADS;  // the rows of one vector a thread
  static constexpr int PIECE = V::EPILOGUE == EPILOGUE_STORE ? PANEL : PASS;  // rows at a time
  static constexpr int UNITS = STAGED_ROWS / 16;
  static constexpr int PREFETCH_PIECES = 3;

  pipeline &shared;
  const product_kind &kind;
  const consumer_seat seat;
  int index = 0;                // of the job
  unsigned done = 0, rows = 0;  // of its rows
  uint4 held[UNITS];

  __device__ unsigned my_row() const { return done + seat.thread() / ROW_THREADS; }
  __device__ int my_chunk() const { return seat.thread() % ROW_THREADS; }
  __device__ int my_col(const job &j) const {
    return (seat.first_col(j) >> PAIRED) + my_chunk() * VECTOR;
  }

  __device__ uint4 staged(int chunk, int pass = 0) const {
    const unsigned char *first =
        shared.staging[seat.consumer] + swizzled(my_row() % STAGED_ROWS, chunk);
    return *reinterpret_cast<const uint4 *>(first + pass * PASS * LINE_BYTES);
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

  __device__ void store_piece(const job &j) const {
    const gk_dtype dtype = kind.dtype == GK_F16 ? GK_F16 : GK_BF16;
    const gk_activation act = V::FORM == FORM_TN ? GK_ACT_NONE : kind.act;
    const int64_t row = j.at.row + my_row(), pitch = j.out.pitch;
    const int col = my_col(j), n = j.out.n;
    uint16_t *to = known_global(static_cast<uint16_t *>(j.out.data)) + row * pitch + col;
    if (act == GK_ACT_NONE & col + VECTOR <= n & pitch % VECTOR == 0 & is_aligned(to, 16)) {
      uint4 words[PIECE / PASS];
#pragma unroll
      for (int i = 0; i < PIECE / PASS; i++) words[i] = staged(my_chunk(), i);
#pragma unroll
      for (int i = 0; i < PIECE / PASS; i++) {
        if (my_row() + i * PASS < rows)
          *reinterpret_cast<uint4 *>(to + i * PASS * pitch) = words[i];
      }
    } else if (col < n) {
#pragma unroll 1
      for (int i = 0; i < PIECE / PASS && my_row() + i * PASS < rows; i++) {
        finish_store(j.out, dtype, act, row + i * PASS, col,
                     unpack_vector(dtype, staged(my_chunk(), i)));
      }
    }
  }

  // EPILOGUE_SWIGLU_BACKWARD's gates for this thread, `later` rows on; NULL past the tile.
  __device__ const uint16_t *saved_gates(const job &j, int later) const {
    if (my_row() + later >= rows || my_col(j) >= j.out.n) return nullptr;
    return static_cast<const uint16_t *>(j.out.raw) + (j.at.row + my_row() + later) * j.out.pitch +
           my_col(j);
  }

  __device__ void prefetch_piece(const job &j, int pieces_later) const {
    if (const uint16_t *gates = saved_gates(j, pieces_later * PIECE)) {
      prefetch_to_l2(gates);
      prefetch_to_l2(gates + j.out.n);
      prefetch_to_l2(j.out.scale + j.at.row + my_row() + pieces_later * PIECE);
    }
  }

  template <gk_dtype DTYPE>
  __device__ void swiglu_piece(const job &j, const piece_inputs &in) const {
    const int64_t row = j.at.row + my_row();
    const int col = my_col(j);
    const bool inside = my_row() < rows && col < j.out.n >> PAIRED;
    const float8 z = unpack_vector(DTYPE, staged(my_chunk()));
    if constexpr (V::EPILOGUE == EPILOGUE_SWIGLU) {
      const float8 value = unpack_vector(DTYPE, staged(my_chunk() + ROW_THREADS));
      if (inside) finish_swiglu<true>(j.out, DTYPE, row, col, z, value);
    } else {
      float dot = 0;
      if (inside) {
        dot = finish_swiglu_backward<true>(j.out, DTYPE, row, col, z, unpack_vector(DTYPE, in.gate),
                                           unpack_vector(DTYPE, in.value), in.scale);
      }
      finish_dot(j.out, row, col, inside, dot);
      prefetch_piece(j, PREFETCH_PIECES);
    }
  }

  __device__ void finish_piece(const job &j, const piece_inputs &in) const {
    if constexpr (V::EPILOGUE == EPILOGUE_STORE) {
      store_piece(j);
    } else if (kind.dtype == GK_F16) {
      swiglu_piece<GK_F16>(j, in);
    } else {
      swiglu_piece<GK_BF16>(j, in);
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
    if constexpr (V::EPILOGUE == EPILOGUE_SWIGLU_BACKWARD) {
#pragma unroll 1
      for (int piece = 0; piece < PREFETCH_PIECES; piece++)
        prefetch_piece(shared.jobs[index], piece);
      __syncwarp();
    }
  }

  // Starts the loads of the next piece.
  __device__ piece_inputs fetch() const {
    piece_inputs in = {};
    if (V::EPILOGUE != EPILOGUE_SWIGLU_BACKWARD || done >= rows) return in;
    const job &j = shared.jobs[index];
    if (const uint16_t *gates = saved_gates(j, 0)) {
      in.gate = __ldg(reinterpret_cast<const uint4 *>(gates));
      in.value = __ldg(reinterpret_cast<const uint4 *>(gates + j.out.n));
      in.scale = __ldg(j.out.scale + j.at.row + my_row());
    }
    __syncwarp();
    return in;
  }

  // Finishes up to `pieces` pieces, the first with the inputs given, and releases the job after its
  // last.
  __device__ __forceinline__ void advance(int pieces, piece_inputs in) {
    if (done >= rows) return;
#pragma unroll 1
    for (;;) {
      if (done == STAGED_ROWS) {
        seat.sync();
#pragma unroll
        for (int unit = 0; unit < UNITS; unit++) stage_unit(unit, held[unit]);
      }
      if (done % STAGED_ROWS == 0) seat.sync();
      finish_piece(shared.jobs[index], in);
      done += PIECE;
      if (done >= rows || --pieces == 0) break;
      in = fetch();
    }
    if (done >= rows) {
      seat.sync();
      release_job(shared, index);
    }
    __syncwarp();
  }
};

// EPILOGUE_ADD keeps f32, which is too large to set aside, so it runs at once. The sums go through
// the staging buffer PANEL rows at a time, and the output's old values are loaded a round ahead.
class adder {
  static constexpr int ROW_THREADS = PANEL / 4, PASS = WARPGROUP / ROW_THREADS,
                       PASSES = PANEL / PASS;

  const consumer_seat seat;
  float *const staging;
  float *first;  // this thread's first four elements
  int64_t pitch;
  int rows;  // from its first on; none if its columns are past the output

  static __device__ int my_row() { return consumer_seat::thread() / ROW_THREADS; }
  static __device__ int my_col() { return consumer_seat::thread() % ROW_THREADS * 4; }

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
  __device__ adder(pipeline &shared, const job &j, consumer_seat seat)
      : seat(seat),
        staging(reinterpret_cast<float *>(shared.staging[seat.consumer])),
        pitch(j.out.pitch) {
    const int col = seat.first_col(j) + my_col();
    first = known_global(static_cast<float *>(j.out.data)) + (j.at.row + my_row()) * pitch + col;
    rows = col < j.out.n ? j.at.rows - my_row() : 0;
  }

  // The rows from `part` times PANEL on.
  __device__ void prefetch(int part) const {
    int row = part * PANEL + lane() % PASSES * PASS;  // PASSES lanes share a line
    if (row < rows) prefetch_to_l2(target(row));
  }

  __device__ __forceinline__ void add(const accumulator &sum) const {
    float4 old[2][PASSES];
    load(old[0], 0);
#pragma unroll
    for (int round = 0; round < TILE_HEIGHT / PANEL; round++) {
      const int top = round * PANEL;
      seat.sync();
#pragma unroll
      for (int i = 0; i < PANEL / 2; i++) {
        float *corner = staged(lane() % 4 * 2, seat.sum_col() + i / 2 % 2 * 8);
        corner[(i / 4 * 8 + i % 2) * PANEL] = sum.at[top / 2 + i];
      }
      if (top + PANEL < TILE_HEIGHT) load(old[(round + 1) % 2], top + PANEL);
      seat.sync();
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
