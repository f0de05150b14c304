// Dense batched GEMM on cuBLAS, which is loaded on first use: c [m, n] = a [m, k] b [k, n]. cuBLAS
// is column-major, so it is asked for the transpose, c^T = b^T a^T.
//
// With beta = 1 and a 16-bit c, cuBLAS's Hopper kernels round the product before they add it, so
// beta serves only f32. A bias is added after a GEMM into f32 or, where that pass over c would
// cost time, in cuBLASLt's epilogue.
#include <cublasLt.h>
#include <cublas_v2.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#include "cuda/cuda.cuh"

#define TEXT(value) #value
#define LIBRARY_NAME(major) "libcublas.so." TEXT(major)
#define LIBRARY LIBRARY_NAME(CUBLAS_VER_MAJOR)

#define FUNCTIONS(X)                       \
  X(cublasCreate_v2)                       \
  X(cublasGetStatusString)                 \
  X(cublasSetMathMode)                     \
  X(cublasSetStream_v2)                    \
  X(cublasSetWorkspace_v2)                 \
  X(cublasGemmEx_64)                       \
  X(cublasGemmStridedBatchedEx_64)         \
  X(cublasLtMatrixLayoutInit_internal)     \
  X(cublasLtMatmulDescInit_internal)       \
  X(cublasLtMatmulDescSetAttribute)        \
  X(cublasLtMatmulPreferenceInit_internal) \
  X(cublasLtMatmulPreferenceSetAttribute)  \
  X(cublasLtMatmulAlgoGetHeuristic)        \
  X(cublasLtMatmul)

namespace {

// The size that cuBLAS's Hopper kernels need. Given a workspace, cuBLAS allocates nothing during
// graph capture.
constexpr size_t WORKSPACE_BYTES = 32 << 20;

struct cublas {
#define FIELD(name) decltype(&::name) name;
  FUNCTIONS(FIELD)
#undef FIELD
  cublasHandle_t handle;
  void *workspace;
  cudaStream_t stream;         // the handle's
  unsigned long long context;  // the id of its CUDA context, which no later one has
  cublas *next_idle;
};

// Destroying a handle waits for the whole GPU, which ruins every capture in the process. So one
// that a closed device leaves behind waits here for the next.
cublas *idle_handles;
pthread_mutex_t idle_lock = PTHREAD_MUTEX_INITIALIZER;

gk_status check(queue *q, const cublas *blas, cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return GK_OK;
  return queue_fail(q, status == CUBLAS_STATUS_ALLOC_FAILED ? GK_ERROR_MEMORY : GK_ERROR_DEVICE,
                    "cuBLAS reports: %s", blas->cublasGetStatusString(status));
}

// The library is never unloaded: recorded graphs refer to its kernels.
bool load(cublas *blas) {
  void *library = dlopen(LIBRARY, RTLD_LAZY);
  if (!library) library = dlopen(GK_TOOLKIT_LIBRARIES "/" LIBRARY, RTLD_LAZY);
#define FIND(name) &&(blas->name = reinterpret_cast<decltype(blas->name)>(dlsym(library, #name)))
  return library FUNCTIONS(FIND);
#undef FIND
}

// Setting the stream resets the workspace, so it comes first.
gk_status follow_stream(queue *q, cublas *blas) {
  TRY(check(q, blas, blas->cublasSetStream_v2(blas->handle, cuda_of(q)->stream)));
  TRY(check(q, blas, blas->cublasSetWorkspace_v2(blas->handle, blas->workspace, WORKSPACE_BYTES)));
  blas->stream = cuda_of(q)->stream;
  return GK_OK;
}

gk_status start(queue *q, cublas *blas) {
  if (!blas->handle && !load(blas)) {
    return queue_fail(q, GK_ERROR_DEVICE, "cuBLAS is needed; add its folder to LD_LIBRARY_PATH: %s",
                      dlerror());
  }
  TRY(cuda_check(q, cudaMalloc(&blas->workspace, WORKSPACE_BYTES)));
  cublasHandle_t handle = blas->handle;
  if (!handle) TRY(check(q, blas, blas->cublasCreate_v2(&handle)));
  blas->handle = handle;
  TRY(follow_stream(q, blas));
  return check(q, blas,
               blas->cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
}

void close_blas(void *state) {
  cublas *blas = static_cast<cublas *>(state);
  cudaFree(blas->workspace);
  blas->workspace = nullptr;
  pthread_mutex_lock(&idle_lock);
  blas->next_idle = idle_handles;
  idle_handles = blas;
  pthread_mutex_unlock(&idle_lock);
}

// An idle one of this CUDA context, or else a zeroed one.
cublas *take_blas(unsigned long long context) {
  pthread_mutex_lock(&idle_lock);
  cublas **link = &idle_handles;
  while (*link && (*link)->context != context) link = &(*link)->next_idle;
  cublas *blas = *link;
  if (blas) *link = blas->next_idle;
  pthread_mutex_unlock(&idle_lock);
  return blas ? blas : static_cast<cublas *>(calloc(1, sizeof *blas));
}

gk_status open_blas(queue *q) {
  relaxed_capture relaxed;
  void *get_id;
  TRY(cuda_check(q, cudaGetDriverEntryPointByVersion("cuCtxGetId", &get_id, 12000, 0, nullptr)));
  unsigned long long context = 0;
  reinterpret_cast<int (*)(void *, unsigned long long *)>(get_id)(cuda_of(q)->context, &context);
  cublas *blas = take_blas(context);
  if (!blas) return queue_fail(q, GK_ERROR_MEMORY, "out of host memory");
  blas->context = context;
  gk_status status = start(q, blas);
  if (status == GK_OK) {
    cuda_of(q)->blas = blas;
    cuda_of(q)->close_blas = close_blas;
  } else {
    close_blas(blas);
  }
  return status;
}

constexpr cudaDataType data_type(dtype_constant<GK_F32>) {
  return CUDA_R_32F;
}

constexpr cudaDataType data_type(dtype_constant<GK_F16>) {
  return CUDA_R_16F;
}

constexpr cudaDataType data_type(dtype_constant<GK_BF16>) {
  return CUDA_R_16BF;
}

cudaDataType data_type(gk_dtype dtype) {
  return with_float(dtype, [](auto type) { return data_type(type); });
}

cublasOperation_t operation(matrix_layout layout) {
  return layout.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

cublasComputeType_t compute_type(const matmul_args &args) {
  const bool rounds = args.tf32 && args.batch.operand[1].dtype == GK_F32;
  return rounds ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

// One strided batched GEMM along an axis of the batch, from the matrices at the offsets `at`.
cublasStatus_t gemm_along(const cublas *blas, const matmul_args &args, int axis,
                          const int64_t *at) {
  const strided &c = args.batch.operand[0], &a = args.batch.operand[1], &b = args.batch.operand[2];
  void *c_data = element_at(c.data, c.dtype, at[0]);
  const void *a_data = element_at(a.data, a.dtype, at[1]);
  const void *b_data = element_at(b.data, b.dtype, at[2]);
  const float alpha = 1, beta = args.add ? 1 : 0;
  cudaDataType in = data_type(a.dtype), out = data_type(c.dtype);
  cublasComputeType_t compute = compute_type(args);
  if (args.batch.count == 1) {
    return blas->cublasGemmEx_64(blas->handle, operation(args.b), operation(args.a), args.n, args.m,
                                 args.k, &alpha, b_data, in, args.b.pitch, a_data, in, args.a.pitch,
                                 &beta, c_data, out, args.n, compute, CUBLAS_GEMM_DEFAULT);
  }
  return blas->cublasGemmStridedBatchedEx_64(
      blas->handle, operation(args.b), operation(args.a), args.n, args.m, args.k, &alpha, b_data,
      in, args.b.pitch, b.stride[axis], a_data, in, args.a.pitch, a.stride[axis], &beta, c_data,
      out, args.n, c.stride[axis], args.batch.size[axis], compute, CUBLAS_GEMM_DEFAULT);
}

// A strided batched GEMM covers one axis. If the batch has several, it takes the longest, and the
// host loops over the others.
gk_status gemm(queue *q, const cublas *blas, const matmul_args &args) {
  walk others = args.batch;
  int longest = 0;
  for (int axis = 1; axis < others.rank; axis++) {
    if (others.size[axis] >= others.size[longest]) longest = axis;
  }
  others.count /= others.size[longest];
  others.size[longest] = 1;
  for (int64_t i = 0; i < others.count; i++) {
    int64_t at[3];
    walk_offsets(&others, i, 3, at);
    TRY(check(q, blas, gemm_along(blas, args, longest, at)));
  }
  return GK_OK;
}

// ---- A bias in cuBLASLt's epilogue ----

constexpr uint32_t ALIGNMENT = 16;

// cuBLASLt's tiled tensor-core kernels add a bias in f32, but some of its others round first. It
// picks the former for a large GEMM whose rows are all aligned, if split-K is ruled out.
bool suits_epilogue(const matmul_args &args) {
  const strided *operand = args.batch.operand;
  const int64_t a_row = args.a.transposed ? args.m : args.k;
  const int64_t lengths = a_row | args.n | args.k | args.a.pitch | args.b.pitch;
  bool aligned = lengths % (ALIGNMENT / 2) == 0 && is_aligned(args.bias, ALIGNMENT);
  for (int i = 0; i < 3; i++) aligned = aligned && is_aligned(operand[i].data, ALIGNMENT);
  return aligned && args.batch.count == 1 && min64(args.m, min64(args.n, args.k)) >= 64 &&
         args.m * args.n >= 1 << 20;
}

// Returns false, with nothing queued, if cuBLASLt has no kernel for it.
bool gemm_with_bias(queue *q, const cublas *blas, const matmul_args &args) {
  const strided &c = args.batch.operand[0], &a = args.batch.operand[1], &b = args.batch.operand[2];
  bool ok = true;
  const auto call = [&](auto function, auto... arguments) {
    ok = ok && function(arguments...) == CUBLAS_STATUS_SUCCESS;
  };

  cublasLtMatrixLayoutOpaque_t a_shape, b_shape, c_shape;
  const auto describe = [&](auto *shape, matrix_layout layout, int64_t rows, int64_t columns) {
    call(blas->cublasLtMatrixLayoutInit_internal, shape, sizeof *shape, data_type(c.dtype),
         layout.transposed ? rows : columns, layout.transposed ? columns : rows, layout.pitch);
  };
  describe(&a_shape, args.a, args.m, args.k);
  describe(&b_shape, args.b, args.k, args.n);
  describe(&c_shape, {false, args.n}, args.m, args.n);

  cublasLtMatmulDescOpaque_t problem;
  const auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
    call(blas->cublasLtMatmulDescSetAttribute, &problem, name, &value, sizeof value);
  };
  call(blas->cublasLtMatmulDescInit_internal, &problem, sizeof problem, compute_type(args),
       CUDA_R_32F);
  set(CUBLASLT_MATMUL_DESC_TRANSA, operation(args.b));
  set(CUBLASLT_MATMUL_DESC_TRANSB, operation(args.a));
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, args.bias);

  cublasLtMatmulPreferenceOpaque_t limits;
  const auto limit = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
    call(blas->cublasLtMatmulPreferenceSetAttribute, &limits, name, &value, sizeof value);
  };
  call(blas->cublasLtMatmulPreferenceInit_internal, &limits, sizeof limits);
  limit(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(WORKSPACE_BYTES));
  limit(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t(CUBLASLT_REDUCTION_SCHEME_NONE));
  limit(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, ALIGNMENT);
  limit(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, ALIGNMENT);
  limit(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, ALIGNMENT);
  limit(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, ALIGNMENT);

  const auto handle = reinterpret_cast<cublasLtHandle_t>(blas->handle);  // as its manual allows
  cublasLtMatmulHeuristicResult_t best;
  int found = 0;
  call(blas->cublasLtMatmulAlgoGetHeuristic, handle, &problem, &b_shape, &a_shape, &c_shape,
       &c_shape, &limits, 1, &best, &found);
  ok = ok && found == 1;
  const float alpha = 1, beta = 0;
  call(blas->cublasLtMatmul, handle, &problem, &alpha, b.data, &b_shape, a.data, &a_shape, &beta,
       c.data, &c_shape, c.data, &c_shape, &best.algo, blas->workspace, WORKSPACE_BYTES,
       cuda_of(q)->stream);
  return ok;
}

// ---- A bias after a GEMM into f32 ----

gk_status gemm_then_bias(queue *q, const cublas *blas, matmul_args args) {
  const strided c = args.batch.operand[0];
  const int64_t rows = args.batch.count * args.m, count = rows * args.n;
  void *sums = c.dtype == GK_F32 ? c.data : queue_scratch(q, count * sizeof(float));
  if (!sums) return GK_ERROR_MEMORY;
  args.batch.operand[0].data = sums;
  args.batch.operand[0].dtype = GK_F32;
  TRY(gemm(q, blas, args));
  map_reals_args add = {{2, 3, count, {rows, args.n}}, REAL_ADD};
  add.walk.operand[0] = {c.data, c.dtype, {args.n, 1}};
  add.walk.operand[1] = {sums, GK_F32, {args.n, 1}};
  add.walk.operand[2] = {const_cast<void *>(args.bias), c.dtype, {0, 1}};
  return cuda_map_reals(q, &add);
}

}  // namespace

gk_status cuda_matmul(queue *q, const matmul_args *args) {
  if (!cuda_of(q)->blas) TRY(open_blas(q));
  cublas *blas = static_cast<cublas *>(cuda_of(q)->blas);
  if (blas->stream != cuda_of(q)->stream) TRY(follow_stream(q, blas));
  if (!args->bias) return gemm(q, blas, *args);
  if (suits_epilogue(*args) && gemm_with_bias(q, blas, *args)) return GK_OK;
  return gemm_then_bias(q, blas, *args);
}
