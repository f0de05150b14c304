// Grouped GEMM on a GPU: the choice between the sm90 and the portable kernel, and the latter.
//
// args.h has the shapes. The portable kernel is cuda_mainloop.cuh's multistage mainloop, with a
// thread block for each 128 by 128 output tile. It takes what TMA and wgmma cannot: f32, unaligned
// rows that sm90_align.cu does not copy, and cards other than Hopper. It dequantises an operand on
// the way into shared memory.
#include "cuda/codes.cuh"
#include "ops/gemm/cuda.cuh"
#include "ops/gemm/cuda_epilogue.cuh"
#include "ops/gemm/cuda_mainloop.cuh"

namespace {

constexpr tiling SHAPE = {TILE, TILE, WARP_ROWS};

// Finds the elements of a window. `paired_n` is the output's width in EPILOGUE_SWIGLU, else 0.
template <typename Element, bool TRANSPOSED>
__device__ auto in_window(const matrix &x, const window &w, int paired_n) {
  return [&x, &w, paired_n](int i, int k, int &count) {
    int64_t row = paired_n ? paired_row(w, paired_n, i) : window_row(&x, w, TRANSPOSED ? k : i);
    int col = w.col + (TRANSPOSED ? i : k);
    count = row < 0 ? 0 : x.cols - col;
    return static_cast<const Element *>(x.data) + row * x.pitch + col;
  };
}

template <typename Element, bool TRANSPOSED>
__device__ auto in_dense_window(const matrix &x, const window &w, int paired_n) {
  const auto locate = in_window<Element, TRANSPOSED>(x, w, paired_n);
  return strided_source<decltype(locate)>{locate, !TRANSPOSED ? 1 : x.gather ? 0 : x.pitch};
}

// The same for an operand that is `matrix` of `q`, if there is a q.
template <typename Element, bool TRANSPOSED>
__device__ auto in_quantized_window(const matrix &x, const window &w, int paired_n,
                                    const quantized &q, int matrix, gk_dtype dtype) {
  const auto convert = [&x, &w, paired_n, &q, matrix, dtype](int i, int k) {
    const int row = paired_n ? paired_row(w, paired_n, i) : window_row(&x, w, TRANSPOSED ? k : i);
    const int col = w.col + (TRANSPOSED ? i : k);
    if (row < 0 || col >= x.cols) return uint4{};
    const float8 v = load_dequantized(q, matrix, row - matrix * q.rows, col & -VECTOR);
    if (sizeof(Element) == 2) return pack_vector(dtype, v);
    const auto bits = [&](int e) { return float_bits(col % VECTOR ? v.at[4 + e] : v.at[e]); };
    return uint4{bits(0), bits(1), bits(2), bits(3)};
  };
  const auto locate = in_window<Element, TRANSPOSED>(x, w, paired_n);
  return converted_source<decltype(locate), decltype(convert)>{q.codes != nullptr, locate, convert};
}

// `z` plus the bias, if there is one, of the `count` columns from `col` on.
__device__ float8 with_bias(float8 z, const gemm_output &out, const tile &t, int col, int count) {
  if (!out.bias) return z;
  const float8 bias = load_some(out.bias, out.bias_dtype, int64_t(t.group) * out.n + col, count);
#pragma unroll
  for (int e = 0; e < VECTOR; e++) z.at[e] += bias.at[e];
  return z;
}

// Finishes the eight columns from `j` on in row `i` of the tile. The whole warp calls it.
template <gemm_form FORM>
__device__ void run_epilogue(const float *sums, const gemm_kind &kind, const gemm_output &out,
                             const tile &t, int i, int j) {
  const gk_dtype dtype = kind.dtype;
  const int64_t row = t.row + i;
  const int col = t.col + j, count = out.n - col;
  const bool inside = i < t.rows && count > 0;
  float8 z = load_vector(sums, GK_F32, i * ACC_PITCH + j);
  if (FORM == FORM_NT && kind.epilogue == EPILOGUE_SWIGLU) {
    int gate = t.col / 2 + j / (2 * PAIR_RUN) * PAIR_RUN + j % PAIR_RUN;
    if (i >= t.rows || j / PAIR_RUN % 2 == 1 || gate >= out.n / 2) return;
    const float8 value = load_vector(sums, GK_F32, i * ACC_PITCH + j + PAIR_RUN);
    const int half = out.n / 2;
    epilogue_swiglu(out, dtype, kind.swiglu, row, gate, with_bias(z, out, t, gate, half - gate),
                    with_bias(value, out, t, half + gate, half - gate));
  } else if (FORM == FORM_NN && kind.epilogue == EPILOGUE_SWIGLU_BACKWARD) {
    const float dot = inside ? epilogue_swiglu_backward(out, dtype, kind.swiglu, row, col, z) : 0;
    epilogue_dot(out, row, col, inside, dot);
  } else if (FORM == FORM_TN && kind.epilogue == EPILOGUE_ADD) {
    if (inside) epilogue_add(out, row, col, z);
  } else if (inside) {
    if (FORM != FORM_TN) z = with_bias(z, out, t, col, count);
    epilogue_store(out, dtype, FORM == FORM_TN ? GK_ACT_NONE : kind.act, row, col, z);
  }
}

struct params {
  gemm_problem single;         // a grouped GEMM
  const gemm_problem *listed;  // or a list
  schedule order;
  gemm_formats formats;
};

template <typename Element, gemm_form FORM, bool QUANTIZED>
__global__ void __launch_bounds__(THREADS, 2) gemm_kernel(const __grid_constant__ params p) {
  extern __shared__ __align__(16) float memory[];
  __shared__ tile t;
  __shared__ gemm_problem current;
  auto find = [&](int32_t slot) {
    const gemm_problem *problems = p.listed ? p.listed : &p.single;
    if (!schedule_tile(&p.order, problems, slot, &t)) return false;
    current = problems[t.problem];
    return true;
  };
  for_each_tile(p.order.slots, find, [&] {
    constexpr bool A_TRANSPOSED = FORM == FORM_TN, B_TRANSPOSED = FORM != FORM_NT;
    constexpr int ROW_THREADS = TILE / VECTOR;
    const gemm_kind &kind = p.order.kind;
    const int paired_n = FORM == FORM_NT && kind.epilogue == EPILOGUE_SWIGLU ? current.out.n : 0;
    using staged = stage<Element, A_TRANSPOSED, B_TRANSPOSED>;
    if constexpr (QUANTIZED) {
      __builtin_assume(p.formats.b.codes && (FORM == FORM_NT || !p.formats.a.codes));
      compute_tile<staged>(
          memory, kind.dtype, t,
          in_quantized_window<Element, false>(current.a, t.a, 0, p.formats.a, 0, kind.dtype),
          in_quantized_window<Element, B_TRANSPOSED>(current.b, t.b, paired_n, p.formats.b, t.group,
                                                     kind.dtype));
    } else {
      compute_tile<staged>(memory, kind.dtype, t,
                           in_dense_window<Element, A_TRANSPOSED>(current.a, t.a, 0),
                           in_dense_window<Element, B_TRANSPOSED>(current.b, t.b, paired_n));
    }
#pragma unroll 1
    for (int top = 0; top < t.rows; top += THREADS / ROW_THREADS) {
      run_epilogue<FORM>(memory, kind, current.out, t, top + threadIdx.x / ROW_THREADS,
                         threadIdx.x % ROW_THREADS * VECTOR);
    }
  });
}

template <gemm_form FORM, bool QUANTIZED = false>
gk_status run_form(queue *q, const params &p) {
  if constexpr (FORM != FORM_TN && !QUANTIZED) {
    if (p.formats.b.codes) return run_form<FORM, true>(q, p);
  }
  auto kernel = p.order.kind.dtype == GK_F32 ? gemm_kernel<float, FORM, QUANTIZED>
                                             : gemm_kernel<uint16_t, FORM, QUANTIZED>;
  if constexpr (!QUANTIZED) {
    if (p.order.kind.dtype == GK_F32 && p.order.kind.tf32) kernel = gemm_kernel<tf32, FORM, false>;
  }
  return launch_tiles(q, kernel, p.order, p);
}

gk_status run(queue *q, const params &p) {
  switch (p.order.kind.form) {
    case FORM_NT: return run_form<FORM_NT>(q, p);
    case FORM_NN: return run_form<FORM_NN>(q, p);
    default: return run_form<FORM_TN>(q, p);
  }
}

gk_status portable_grouped_gemm(queue *q, const grouped_gemm_args &args) {
  const params p = {args.problem, nullptr, grouped_schedule(&args, SHAPE), args.formats};
  const quantized &to = args.formats.out;
  if (!to.codes) return run(q, p);
  // Rows past the last group are quantised too, so they must hold something.
  const gemm_output &out = args.problem.out;
  const size_t bytes = to.rows * out.pitch * dtype_size(args.kind.dtype);
  TRY(cuda_check(q, cudaMemsetAsync(out.data, 0, bytes, cuda_of(q)->stream)));
  TRY(run(q, p));
  const quantize_args result = {to, 1, out.data, args.kind.dtype, out.pitch};
  return cuda_quantize(q, &result);
}

gk_status portable_gemm_list(queue *q, const gemm_list_args &args) {
  uploaded_list list;
  TRY(upload_list(
      q, args, SHAPE, 0, [](void *) { return GK_OK; }, &list));
  return run(q, {{}, list.problems, list.order});
}

}  // namespace

gk_status cuda_grouped_gemm(queue *q, const grouped_gemm_args *given) {
  grouped_gemm_args args = *given;
  if (!args.formats.b.codes)
    TRY(align_operands(q, args.kind, &args.problem, 1, args.groups, args.offsets));
  if (!sm90_supports(q, args.kind, as_loaded(args))) return portable_grouped_gemm(q, args);
  return args.formats.a.codes ? sm90_fp8_gemm(q, args) : sm90_grouped_gemm(q, args);
}

// GEMMs that the sm90 kernel cannot take go to a second launch, so that they do not slow down the
// others.
gk_status cuda_gemm_list(queue *q, const gemm_list_args *args) {
  gemm_problem *list = args->problems;
  TRY(align_operands(q, args->kind, list, args->count, 1, nullptr));
  int32_t fast = 0;
  for (int32_t i = 0; i < args->count; i++) {
    if (!sm90_supports(q, args->kind, list[i])) continue;
    gemm_problem first_slow = list[fast];
    list[fast++] = list[i];
    list[i] = first_slow;
  }
  if (fast < args->count) TRY(portable_gemm_list(q, {args->kind, list + fast, args->count - fast}));
  return fast > 0 ? sm90_gemm_list(q, {args->kind, list, fast}) : GK_OK;
}
