// What the portable FlashAttention-2 kernels are made of, for every GPU from sm_80 on.
//
// A thread block owns one line of tiles, and each warp 16 of its resident rows (of queries, or of
// keys). The rows of the other side stream through two cp.async stages of shared memory, a step at
// a time. 16-bit types use mma.sync; f32 uses FMAs into the same registers. Wider heads get shorter
// steps, so that every kernel fits the 99 KiB of shared memory that all these cards have.
#pragma once

#include "cuda/ptx.cuh"
#include "cuda/vector.cuh"
#include "ops/attention/cuda.cuh"

namespace {

constexpr int WARP_ROWS = 16;

// One compiled configuration of the kernels. It serves head sizes, of k and of v, up to DIM.
template <gk_dtype DTYPE_, int DIM_>
struct config {
  static constexpr gk_dtype DTYPE = DTYPE_;
  static constexpr bool IS_F32 = DTYPE == GK_F32;
  static constexpr int DIM = DIM_, SIZE = IS_F32 ? 4 : 2, ROW_BYTES = DIM * SIZE;
  static constexpr int PITCH = ROW_BYTES + 16;  // the spare bytes prevent bank conflicts
  static constexpr int TILE = ROW_BYTES > 512 ? 32 : 64, THREADS = TILE / WARP_ROWS * WARP;
};

template <gk_dtype DTYPE, typename Use>
auto with_width(int dim, Use use) {
  return dim <= 64    ? use(config<DTYPE, 64>())
         : dim <= 128 ? use(config<DTYPE, 128>())
                      : use(config<DTYPE, MAX_HEAD_SIZE>());
}

// Calls `use` with the configuration that fits.
template <typename Use>
auto with_config(const attention_args &a, Use use) {
  return with_float(
      a.dtype, [&](auto type) { return with_width<type.value>(max(a.dim, a.value_dim), use); });
}

inline int32_t tile_for(const attention_args &a) {
  return with_config(a, [](auto f) { return decltype(f)::TILE; });
}

// A warp's 16 rows of scores or results. Lane l has, in at[j][2 h + e], row 8 h + l / 4 and column
// 8 j + 2 (l % 4) + e. Only results in f32 differ: see acc_column.
template <int COLS>
struct warp_accumulator {
  float at[COLS / 8][4];
};

#define EACH_FRAGMENT(j, cols) _Pragma("unroll") for (int j = 0; j < (cols) / 8; j++)
#define EACH_OF(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

__device__ inline int warp_row() {
  return threadIdx.x / WARP * WARP_ROWS;
}

// The row of the tile that this thread has in at[j][2 h] and at[j][2 h + 1].
__device__ inline int own_row(int h) {
  return warp_row() + 8 * h + lane() / 4;
}

// The first of the two columns in at[j]. In f32 a thread has runs of four, to load them at once.
template <typename F>
__device__ int acc_column(int j) {
  return F::IS_F32 ? j / 2 * 16 + lane() % 4 * 4 + j % 2 * 2 : 8 * j + lane() % 4 * 2;
}

// ---- Between global and shared memory ----

// One head of a stack.
struct head_rows {
  char *data;
  int64_t pitch;  // in bytes
  int32_t count, dim;
};

template <typename F>
__device__ head_rows rows_of(const head_stack &x, int32_t batch, int32_t head, int32_t count,
                             int32_t dim) {
  return {static_cast<char *>(x.data) + head_offset(&x, batch, head, 0) * F::SIZE,
          x.row_stride * F::SIZE, count, dim};
}

// Starts to copy ROWS rows from `first` on, with zeros past the last row and column.
template <typename F, int ROWS>
__device__ void fetch_rows(char *to, const head_rows &x, int32_t first) {
  constexpr int CHUNKS = F::ROW_BYTES / 16, PASS = F::THREADS / CHUNKS;
  const int row = threadIdx.x / CHUNKS, byte = threadIdx.x % CHUNKS * 16;
  const int rows_left = byte < x.dim * F::SIZE ? x.count - first - row : 0;
  const char *from = x.data + (first + row) * x.pitch + byte;
  const uint32_t place = shared_address(to) + row * F::PITCH + byte;
#pragma unroll
  for (int i = 0; i < ROWS; i += PASS, from += PASS * x.pitch) {
    cp_async_zfill(place + i * F::PITCH, from, i < rows_left);
  }
}

// Runs `work(step, stage)` for each step, while `fetch(step, stage)` loads the next one. `begin()`
// runs once the copies queued so far have landed, and before the second stage is written.
template <int STAGE_BYTES, typename Fetch, typename Begin, typename Work>
__device__ void mainloop(char *stages, uint32_t count, Fetch fetch, Begin begin, Work work) {
  if (count > 0) fetch(0, stages);
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
  begin();
#pragma unroll 1
  for (uint32_t step = 0; step < count; step++) {
    cp_async_wait<0>();
    __syncthreads();  // this step has landed, and every warp has left the one before
    if (step + 1 < count) fetch(step + 1, stages + (step + 1) % 2 * STAGE_BYTES);
    cp_async_commit();
    work(step, stages + step % 2 * STAGE_BYTES);
  }
  __syncthreads();
}

// Stores the warp's accumulator as columns `first_col` on of the tile's rows from `first_row` on.
// They pass through its rows of `memory`, which no other warp may be using, to leave 16 bytes at a
// time.
template <typename F, int COLS>
__device__ void store_accumulator(char *memory, const warp_accumulator<COLS> &acc,
                                  const head_rows &x, int32_t first_row, int first_col) {
  EACH_FRAGMENT(j, COLS) EACH_OF(h, 2) {
    char *to = memory + own_row(h) * F::PITCH + acc_column<F>(j) * F::SIZE;
    const float low = acc.at[j][2 * h], high = acc.at[j][2 * h + 1];
    if (F::IS_F32) {
      *reinterpret_cast<float2 *>(to) = {low, high};
    } else {
      *reinterpret_cast<uint32_t *>(to) = pack_pair(F::DTYPE, low, high);
    }
  }
  __syncwarp();
  constexpr int CHUNKS = COLS * F::SIZE / 16;
  const int bytes = (x.dim - first_col) * F::SIZE;
  const bool aligned = is_aligned(x.data, 16) && (x.pitch | bytes) % 16 == 0;
#pragma unroll 2
  for (int i = lane(); i < WARP_ROWS * CHUNKS; i += WARP) {
    const int row = warp_row() + i / CHUNKS, byte = i % CHUNKS * 16;
    if (row >= x.count - first_row || byte >= bytes) continue;
    const char *from = memory + row * F::PITCH + byte;
    char *to = x.data + (first_row + row) * x.pitch + first_col * F::SIZE + byte;
    if (aligned) {
      *reinterpret_cast<uint4 *>(to) = *reinterpret_cast<const uint4 *>(from);
      continue;
    }
#pragma unroll 1
    for (int at = 0; at < min(16, bytes - byte); at += 2) {
      *reinterpret_cast<uint16_t *>(to + at) = *reinterpret_cast<const uint16_t *>(from + at);
    }
  }
  __syncwarp();
}

// ---- GEMMs ----

// Whether an unrolled loop over WIDTH columns can stop at `col`. It asks only where a head too wide
// for the next smaller configuration may end.
template <int WIDTH>
__device__ bool is_past(int col, int dim) {
  return col % 32 == 0 && (WIDTH == 64 ? col > 0 : 2 * col > WIDTH) && col >= dim;
}

// The warp's own rows, as the A operand of a GEMM: in registers if IN_REGISTERS, else in shared
// memory.
template <typename F, bool IN_REGISTERS>
struct resident_rows {
  const char *rows;
  uint32_t registers[IN_REGISTERS ? F::DIM / 16 : 1][4];

  __device__ explicit resident_rows(const char *tile) : rows(tile + warp_row() * F::PITCH) {}

  __device__ void load(uint32_t (&to)[4], int k) const {
    ldmatrix_x4<false>(to,
                       shared_address(rows) + lane() % 16 * F::PITCH + lane() / 16 * 16 + 2 * k);
  }

  // After this, an operand in registers no longer needs its shared memory.
  __device__ void take() {
    if constexpr (IN_REGISTERS) EACH_OF(k, F::DIM / 16) load(registers[k], 16 * k);
  }

  // The dot products with STEP rows in shared memory.
  template <int STEP>
  __device__ warp_accumulator<STEP> mma_abt(const char *other, int dim) const {
    warp_accumulator<STEP> s = {};
    if constexpr (F::IS_F32) {
      mma_abt_f32(s, other, dim);
    } else {
      mma_abt_half(s, other, dim);
    }
    return s;
  }

  template <int STEP>
  __device__ void mma_abt_half(warp_accumulator<STEP> &s, const char *other, int dim) const {
    const uint32_t corner =
        shared_address(other) + (lane() / 16 * 8 + lane() % 8) * F::PITCH + lane() / 8 % 2 * 16;
#pragma unroll
    for (int k = 0; k < F::DIM; k += 16) {
      if (is_past<F::DIM>(k, dim)) break;
      uint32_t left[4], b[4];
      if constexpr (IN_REGISTERS) {
        EACH_OF(i, 4) left[i] = registers[k / 16][i];
      } else {
        load(left, k);
      }
      EACH_OF(j, STEP / 16) {
        ldmatrix_x4<false>(b, corner + 16 * j * F::PITCH + 2 * k);
        mma_m16n8k16<F::DTYPE>(s.at[2 * j], left, b[0], b[1]);
        mma_m16n8k16<F::DTYPE>(s.at[2 * j + 1], left, b[2], b[3]);
      }
    }
  }

  template <int STEP>
  __device__ void mma_abt_f32(warp_accumulator<STEP> &s, const char *other, int dim) const {
    constexpr int PITCH = F::PITCH / 16;
    const float4 *left = reinterpret_cast<const float4 *>(rows) + lane() / 4 * PITCH;
    const float4 *right = reinterpret_cast<const float4 *>(other) + lane() % 4 * 2 * PITCH;
#pragma unroll 1
    for (int k = 0; 4 * k < dim; k++) {
      const float4 x[2] = {left[k], left[8 * PITCH + k]};
      EACH_FRAGMENT(j, STEP) EACH_OF(e, 2) {
        const float4 y = right[(8 * j + e) * PITCH + k];
        EACH_OF(h, 2) {
          float &sum = s.at[j][2 * h + e];
          sum = fmaf(x[h].w, y.w, fmaf(x[h].z, y.z, fmaf(x[h].y, y.y, fmaf(x[h].x, y.x, sum))));
        }
      }
    }
  }
};

template <typename F, int COLS, int STEP>
__device__ void mma_ab_half(warp_accumulator<COLS> &acc, const warp_accumulator<STEP> &p,
                            const char *rows, int dim) {
  uint32_t left[STEP / 16][4], b[4];
  EACH_FRAGMENT(j, STEP) EACH_OF(h, 2) {
    left[j / 2][j % 2 * 2 + h] = pack_pair(F::DTYPE, p.at[j][2 * h], p.at[j][2 * h + 1]);
  }
  const uint32_t corner = shared_address(rows) + lane() % 16 * F::PITCH + lane() / 16 * 16;
#pragma unroll
  for (int first = 0; first < COLS; first += 32) {
    if (is_past<COLS>(first, dim)) break;
    EACH_OF(k, STEP / 16) EACH_OF(half, 2) {
      const int col = first + 16 * half;
      ldmatrix_x4<true>(b, corner + 16 * k * F::PITCH + 2 * col);
      mma_m16n8k16<F::DTYPE>(acc.at[col / 8], left[k], b[0], b[1]);
      mma_m16n8k16<F::DTYPE>(acc.at[col / 8 + 1], left[k], b[2], b[3]);
    }
  }
}

// The four lanes that share a row take turns to hand out their elements of p.
template <typename F, int COLS, int STEP>
__device__ void mma_ab_f32(warp_accumulator<COLS> &acc, const warp_accumulator<STEP> &p,
                           const char *rows) {
  constexpr int PITCH = F::PITCH / 16;
#pragma unroll 1
  for (int turn = 0; turn < 4; turn++) {
    const float4 *corner = reinterpret_cast<const float4 *>(rows) + 2 * turn * PITCH + lane() % 4;
    EACH_FRAGMENT(j, STEP) EACH_OF(e, 2) {
      float element[2];
      EACH_OF(h, 2) element[h] = __shfl_sync(ALL_LANES, p.at[j][2 * h + e], turn, 4);
      EACH_OF(run, COLS / 16) {
        const float4 y = corner[(8 * j + e) * PITCH + 4 * run];
        EACH_OF(h, 2) {
          acc.at[2 * run][2 * h] += element[h] * y.x;
          acc.at[2 * run][2 * h + 1] += element[h] * y.y;
          acc.at[2 * run + 1][2 * h] += element[h] * y.z;
          acc.at[2 * run + 1][2 * h + 1] += element[h] * y.w;
        }
      }
    }
  }
}

// acc += p rows, for STEP rows in shared memory of which `dim` columns matter.
template <typename F, int COLS, int STEP>
__device__ void mma_ab(warp_accumulator<COLS> &acc, const warp_accumulator<STEP> &p,
                       const char *rows, int dim) {
  if constexpr (F::IS_F32) {
    mma_ab_f32<F>(acc, p, rows);
  } else {
    mma_ab_half<F>(acc, p, rows, dim);
  }
}

// ---- Scale, cap, bias and mask. BY_KEYS, the warp's rows are keys. ----

// Where a step's scores lie: in which tile, from which of its streamed rows on, and of which head.
struct step_place {
  int32_t number, mask;
  int first;
  int32_t head;
};

template <typename F, bool BY_KEYS, gk_dtype BIAS, int STEP>
__device__ void add_sparse_bias(warp_accumulator<STEP> &s, const void *bias, step_place at) {
  constexpr int OWN = BY_KEYS ? 1 : F::TILE, STREAMED = BY_KEYS ? F::TILE : 1;
  const void *corner = element_at(bias, BIAS,
                                  int64_t(at.number) * F::TILE * F::TILE + own_row(0) * OWN +
                                      (at.first + lane() % 4 * 2) * STREAMED);
  EACH_FRAGMENT(j, STEP) EACH_OF(h, 2) {
    const void *first = element_at(corner, BIAS, 8 * h * OWN + 8 * j * STREAMED);
    float2 pair;
    if constexpr (BY_KEYS) {
      pair = {load_float(first, BIAS, 0), load_float(first, BIAS, STREAMED)};
    } else if constexpr (BIAS == GK_F32) {
      pair = *static_cast<const float2 *>(first);
    } else {
      pair = unpack_pair(BIAS, *static_cast<const uint32_t *>(first));
    }
    s.at[j][2 * h] += pair.x;
    s.at[j][2 * h + 1] += pair.y;
  }
}

template <typename F, bool BY_KEYS, int STEP>
__device__ void add_relative_bias(warp_accumulator<STEP> &s, const relative_bias &r,
                                  const layout_view &layout, step_place at) {
  constexpr int SIGN = BY_KEYS ? -1 : 1;  // of a streamed row in the distance
  const float *table = r.table + int64_t(at.head) * r.head_stride;
  const block_place tile = layout_place(&layout, at.number);
  const int32_t corner =
      (tile.col - tile.row) * F::TILE + SIGN * (at.first + int(lane()) % 4 * 2 - own_row(0));
  EACH_FRAGMENT(j, STEP) EACH_OF(i, 4) {
    s.at[j][i] += __ldg(table + relative_column(&r, corner + SIGN * (8 * (j - i / 2) + i % 2)));
  }
}

// Absent scores become -inf.
template <typename F, bool BY_KEYS, int STEP>
__device__ void apply_mask(warp_accumulator<STEP> &s, const uint8_t *masks, step_place at) {
  if (at.mask == FULL_BLOCK) return;
  const uint8_t *bits = masks + int64_t(at.mask) * (F::TILE * F::TILE / 8);
  const int first = at.first + lane() % 4 * 2;
  if constexpr (BY_KEYS) {
    const uint16_t *words = reinterpret_cast<const uint16_t *>(bits + first * (F::TILE / 8));
    EACH_FRAGMENT(j, STEP) EACH_OF(e, 2) {
      const uint32_t word = words[(8 * j + e) * (F::TILE / 16) + warp_row() / 16] >> lane() / 4;
      EACH_OF(h, 2) if (!(word >> 8 * h & 1)) s.at[j][2 * h + e] = -INFINITY;
    }
  } else {
    EACH_OF(h, 2) {
      const uint32_t *words = reinterpret_cast<const uint32_t *>(bits + own_row(h) * (F::TILE / 8));
      EACH_FRAGMENT(j, STEP) {
        const uint32_t word = words[first / 32 + j / 4] >> first % 32;
        EACH_OF(e, 2) if (!(word >> (j % 4 * 8 + e) & 1)) s.at[j][2 * h + e] = -INFINITY;
      }
    }
  }
}

// Turns dot products into the scores of the general mode. With a cap, it calls `capped(j, i,
// ratio)` for each.
template <typename F, bool BY_KEYS, int STEP, typename Capped>
__device__ void general_scores(warp_accumulator<STEP> &s, const attention_args &a,
                               const layout_view &layout, step_place at, Capped capped) {
  if (a.score.softcap > 0) {
    EACH_FRAGMENT(j, STEP) EACH_OF(i, 4) {
      const float ratio = cap_ratio(a.score, s.at[j][i], !F::IS_F32);
      s.at[j][i] = a.score.softcap * ratio;
      capped(j, i, ratio);
    }
  } else {
    EACH_FRAGMENT(j, STEP) EACH_OF(i, 4) s.at[j][i] *= a.score.scale;
  }
  if (a.bias && (F::IS_F32 || a.bias_dtype == GK_F32)) {
    add_sparse_bias<F, BY_KEYS, GK_F32>(s, a.bias, at);
  } else if (a.bias) {
    add_sparse_bias<F, BY_KEYS, F::DTYPE>(s, a.bias, at);
  }
  if (a.relative.table) add_relative_bias<F, BY_KEYS>(s, a.relative, layout, at);
}

}  // namespace
