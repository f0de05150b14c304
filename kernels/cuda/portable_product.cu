// The portable tile pipeline, for every GPU from sm_80 on, every size and every alignment.
//
// A block of 2 by 4 warps walks the schedule in tiles of 128 by 128. Operands pass through three
// stages of shared memory in the orientation that they are stored in. 16-bit types multiply on
// tensor cores (mma.sync); f32 uses plain multiply-adds into the same registers. The sums then go
// through shared memory, so that the epilogue sees runs of a row.
#include "cuda/epilogue.cuh"
#include "cuda/products.cuh"
#include "cuda/ptx.cuh"

namespace {

constexpr int SIDE = 128, THREADS = 256, STAGES = 3;
constexpr tiling SHAPE = {SIDE, SIDE, 16};
constexpr int WARP_ROWS = 64, WARP_COLS = 32;
constexpr int SUM_PITCH = SIDE + 8;
constexpr size_t SHARED_BYTES = SIDE * SUM_PITCH * sizeof(float);

// [i][j] is the 16x8 fragment at row 16 i and column 8 j of the warp's part. Lane l has, in
// [2 h + e], its row 8 h + l / 4 and column 2 (l % 4) + e.
using warp_sums = float[WARP_ROWS / 16][WARP_COLS / 8][4];

__device__ int lane() {
  return threadIdx.x % WARP;
}

__device__ int warp_row() {
  return threadIdx.x / WARP / (SIDE / WARP_COLS) * WARP_ROWS;
}

__device__ int warp_col() {
  return threadIdx.x / WARP % (SIDE / WARP_COLS) * WARP_COLS;
}

// One step of one operand in shared memory. A line has a chunk to spare, against bank conflicts.
template <typename Element, bool TRANSPOSED>
struct operand_stage {
  static constexpr int CHUNK = 16 / sizeof(Element), DEPTH = 4 * CHUNK;
  static constexpr int LINES = TRANSPOSED ? DEPTH : SIDE, LENGTH = TRANSPOSED ? SIDE : DEPTH;

  alignas(16) Element line[LINES][LENGTH + CHUNK];

  // Position `i` across the reduction and `k` along it.
  __device__ const Element &at(int i, int k) const { return TRANSPOSED ? line[k][i] : line[i][k]; }

  // `paired_n` is the output's width in EPILOGUE_SWIGLU, else 0. What is not the window's is zero.
  __device__ void load(const matrix &x, window w, int paired_n, int step) {
#pragma unroll
    for (int chunk = 0; chunk < LINES * LENGTH / CHUNK; chunk += THREADS) {
      int i = (chunk + threadIdx.x) / (LENGTH / CHUNK), j = threadIdx.x % (LENGTH / CHUNK) * CHUNK;
      int64_t row = paired_n ? paired_row(w, paired_n, i)
                             : window_row(&x, w, TRANSPOSED ? step * DEPTH + i : i);
      int col = w.col + j + (TRANSPOSED ? 0 : step * DEPTH);
      int count = row < 0 ? 0 : min(x.cols - col, CHUNK);
      load_chunk(&line[i][j], static_cast<const Element *>(x.data) + row * x.pitch + col, count);
    }
  }

  static __device__ void load_chunk(Element *to, const Element *from, int count) {
    if (count == CHUNK && is_aligned(from, 16)) {
      copy_async(shared_address(to), from);
      return;
    }
    alignas(16) Element some[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i++) some[i] = i < count ? from[i] : Element(0);
    *reinterpret_cast<uint4 *>(to) = *reinterpret_cast<const uint4 *>(some);
  }

  // The 16x16 piece at (i, k), as four 8x8 matrices; ALONG_K says which way the second one lies.
  template <bool ALONG_K>
  __device__ void load_fragments(uint32_t (&to)[4], int i, int k) const {
    int matrix = lane() / 8, row = lane() % 8;
    i += (ALONG_K ? matrix / 2 : matrix % 2) * 8;
    k += (ALONG_K ? matrix % 2 : matrix / 2) * 8;
    load_matrices<TRANSPOSED>(to, shared_address(TRANSPOSED ? &at(i, k + row) : &at(i + row, k)));
  }
};

template <typename Element, product_form FORM>
struct stage {
  operand_stage<Element, FORM == FORM_TN> a;
  operand_stage<Element, FORM != FORM_NT> b;
  static constexpr int DEPTH = decltype(a)::DEPTH;
};

template <gk_dtype DTYPE, product_form FORM>
__device__ void multiply_on_tensor_cores(warp_sums &sum, const stage<uint16_t, FORM> &s) {
#pragma unroll
  for (int k = 0; k < s.DEPTH; k += 16) {
    uint32_t a[4], b[WARP_COLS / 16][4];
#pragma unroll
    for (int j = 0; j < WARP_COLS / 16; j++) {
      s.b.template load_fragments<true>(b[j], warp_col() + 16 * j, k);
    }
#pragma unroll
    for (int i = 0; i < WARP_ROWS / 16; i++) {
      s.a.template load_fragments<false>(a, warp_row() + 16 * i, k);
#pragma unroll
      for (int j = 0; j < WARP_COLS / 8; j++) {
        multiply_fragments<DTYPE>(sum[i][j], a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
      }
    }
  }
}

template <product_form FORM>
__device__ void multiply(warp_sums &sum, const stage<uint16_t, FORM> &s, gk_dtype dtype) {
  if (dtype == GK_F16) {
    multiply_on_tensor_cores<GK_F16>(sum, s);
  } else {
    multiply_on_tensor_cores<GK_BF16>(sum, s);
  }
}

template <product_form FORM>
__device__ void multiply(warp_sums &sum, const stage<float, FORM> &s, gk_dtype) {
#pragma unroll 2
  for (int k = 0; k < s.DEPTH; k++) {
    float b[WARP_COLS / 4];
#pragma unroll
    for (int j = 0; j < WARP_COLS / 4; j++) {
      b[j] = s.b.at(warp_col() + j / 2 * 8 + lane() % 4 * 2 + j % 2, k);
    }
#pragma unroll
    for (int i = 0; i < WARP_ROWS / 8; i++) {
      float a = s.a.at(warp_row() + 8 * i + lane() / 4, k);
#pragma unroll
      for (int j = 0; j < WARP_COLS / 4; j++) sum[i / 2][j / 2][i % 2 * 2 + j % 2] += a * b[j];
    }
  }
}

// Leaves the tile's sums in shared memory.
template <typename Element, product_form FORM>
__device__ void compute_tile(void *memory, product_kind kind, const product &p, const tile &t) {
  using stage_type = stage<Element, FORM>;
  static_assert(STAGES * sizeof(stage_type) <= SHARED_BYTES);
  stage_type *stages = static_cast<stage_type *>(memory);
  const int steps = parts_of(t.depth, stage_type::DEPTH);
  const int paired_n = FORM == FORM_NT && kind.epilogue == EPILOGUE_SWIGLU ? p.out.n : 0;
  warp_sums sum = {};
#pragma unroll 1
  for (int step = 1 - STAGES; step < steps; step++) {
    wait_copies<STAGES - 2>();
    __syncthreads();  // this step has landed, and every warp has left the one before
    const int ahead = step + STAGES - 1;
    if (ahead < steps) {
      stages[ahead % STAGES].a.load(p.a, t.a, 0, ahead);
      stages[ahead % STAGES].b.load(p.b, t.b, paired_n, ahead);
    }
    commit_copies();
    if (step >= 0) multiply(sum, stages[step % STAGES], kind.dtype);
  }
  __syncthreads();
  float *corner = static_cast<float *>(memory) + (warp_row() + lane() / 4) * SUM_PITCH +
                  warp_col() + lane() % 4 * 2;
#pragma unroll
  for (int i = 0; i < WARP_ROWS / 8; i++) {
#pragma unroll
    for (int j = 0; j < WARP_COLS / 8; j++) {
      const float *pair = &sum[i / 2][j][i % 2 * 2];
      *reinterpret_cast<float2 *>(corner + 8 * i * SUM_PITCH + 8 * j) = {pair[0], pair[1]};
    }
  }
  __syncthreads();
}

// Finishes the eight columns from `j` on in row `i` of the tile. The whole warp calls it.
template <product_form FORM>
__device__ void finish_vector(const float *sums, product_kind kind, const product_output &out,
                              const tile &t, int i, int j) {
  const gk_dtype dtype = kind.dtype;
  const int64_t row = t.row + i;
  const int col = t.col + j, count = out.n - col;
  const bool inside = i < t.rows && count > 0;
  float8 z = load_vector(sums, GK_F32, i * SUM_PITCH + j);
  if (FORM == FORM_NT && kind.epilogue == EPILOGUE_SWIGLU) {
    int gate = t.col / 2 + j / (2 * PAIR_RUN) * PAIR_RUN + j % PAIR_RUN;
    if (i >= t.rows || j / PAIR_RUN % 2 == 1 || gate >= out.n / 2) return;
    finish_swiglu<false>(out, dtype, row, gate, z,
                         load_vector(sums, GK_F32, i * SUM_PITCH + j + PAIR_RUN));
  } else if (FORM == FORM_NN && kind.epilogue == EPILOGUE_SWIGLU_BACKWARD) {
    float dot = 0;
    if (inside) {
      int64_t at = row * out.pitch + col;
      dot = finish_swiglu_backward<false>(
          out, dtype, row, col, z, load_some(out.raw, dtype, at, count),
          load_some(out.raw, dtype, at + out.n, count), out.scale[row]);
    }
    finish_dot(out, row, col, inside, dot);
  } else if (FORM == FORM_TN && kind.epilogue == EPILOGUE_ADD) {
    if (inside) finish_add(out, row, col, z);
  } else if (inside) {
    if (FORM != FORM_TN && out.bias) {
      float8 bias = load_some(out.bias, out.bias_dtype, int64_t(t.group) * out.n + col, count);
#pragma unroll
      for (int e = 0; e < VECTOR; e++) z.at[e] += bias.at[e];
    }
    finish_store(out, dtype, FORM == FORM_TN ? GK_ACT_NONE : kind.act, row, col, z);
  }
}

struct plan {
  product single;         // a grouped product
  const product *listed;  // or a list
  schedule order;
};

template <typename Element, product_form FORM>
__global__ void __launch_bounds__(THREADS, 2) portable_product(const __grid_constant__ plan p) {
  extern __shared__ __align__(16) float memory[];
  __shared__ tile t;
  __shared__ product current;
  const product *products = p.listed ? p.listed : &p.single;
  for (int64_t slot = blockIdx.x; slot < p.order.slots; slot += gridDim.x) {
    __syncthreads();
    bool found = threadIdx.x == 0 && schedule_tile(&p.order, products, int32_t(slot), &t);
    if (found) current = products[t.product];
    if (!__syncthreads_or(found)) continue;
    compute_tile<Element, FORM>(memory, p.order.kind, current, t);
    constexpr int ROW_THREADS = SIDE / VECTOR;
#pragma unroll 1
    for (int top = 0; top < t.rows; top += THREADS / ROW_THREADS) {
      finish_vector<FORM>(memory, p.order.kind, current.out, t, top + threadIdx.x / ROW_THREADS,
                          threadIdx.x % ROW_THREADS * VECTOR);
    }
  }
}

template <product_form FORM>
gk_status run_form(queue *q, const plan &p) {
  auto kernel = p.order.kind.dtype == GK_F32 ? portable_product<float, FORM>
                                             : portable_product<uint16_t, FORM>;
  return launch(q, kernel, {min64(p.order.slots, 64 * q->processors), THREADS, SHARED_BYTES}, p);
}

gk_status run(queue *q, const plan &p) {
  q->path = "portable";
  TRY(check_slots(q, &p.order));
  switch (p.order.kind.form) {
    case FORM_NT: return run_form<FORM_NT>(q, p);
    case FORM_NN: return run_form<FORM_NN>(q, p);
    default: return run_form<FORM_TN>(q, p);
  }
}

}  // namespace

gk_status portable_grouped(queue *q, const grouped_product_args &args) {
  return run(q, {args.product, nullptr, grouped_schedule(&args, SHAPE)});
}

gk_status portable_list(queue *q, const product_list_args &args) {
  uploaded_list list;
  TRY(upload_list(
      q, args, SHAPE, 0, [](void *) { return GK_OK; }, &list));
  return run(q, {{}, list.products, list.order});
}
