// Grouped GEMM: many matrix multiplications in one launch. They are either the groups of one
// stacked problem, as in an expert layer, or a list of unrelated problems. Each computes
// out[m][n] = sum over k of a(m, k) b(n, k) in f32, and passes that through an epilogue.
#ifndef GK_KERNELS_OPS_GEMM_ARGS_H
#define GK_KERNELS_OPS_GEMM_ARGS_H

#include "common/quantized.h"
#include "common/swiglu.h"

// No matrix, stacked or not, has more rows or columns, so coordinates fit 32 bits with a margin.
#define MAX_GEMM_SIZE (INT32_MAX - 1024)

// How a and b are stored. An operand is K-major if k runs along its stored rows, else MN-major.
typedef enum {
  FORM_NT,  // [m, k] and [n, k]
  FORM_NN,  // [m, k] and [k, n]
  FORM_TN,  // [k, m] and [k, n]
} gemm_form;

// With z as the result of the multiplication:
typedef enum {
  // data = act(z + bias); raw, which only an activation may ask for, = z + bias
  EPILOGUE_STORE,
  // data, which is f32, grows by z. FORM_TN only.
  EPILOGUE_ADD,
  // z + bias is n / 2 gates, then n / 2 values. data [m, n / 2] = their SwiGLU; raw [m, n], unless
  // NULL, = z + bias. FORM_NT only, with a gathered.
  EPILOGUE_SWIGLU,
  // z times the row's scale is the gradient of s = SwiGLU(raw [m, 2 n]). data [m, 2 n] = the
  // gradient of raw; scaled [m, n] = scale s; dots = the sums of z s over each DOT_COLUMNS columns.
  // FORM_NN only, with a gathered.
  EPILOGUE_SWIGLU_BACKWARD,
} epilogue_kind;

#define DOT_COLUMNS 64

// What all the problems of a launch have in common.
typedef struct {
  gk_dtype dtype;
  gemm_form form;
  epilogue_kind epilogue;
  gk_activation act;
  swiglu_form swiglu;
  bool tf32;  // a GPU may round f32 operands to TF32
} gemm_kind;

typedef struct {
  const void *data;
  int64_t pitch;  // from row to row, in elements
  int32_t rows, cols;
  const int32_t *gather;  // if not NULL, row i is the stored row gather[i]
} matrix;

// A stack of matrices: a sparse operand's blocks, or a dense one's batch. A dense stack of one
// serves every batch entry.
typedef struct {
  const void *data;
  int64_t pitch, spacing;  // from row to row and from matrix to matrix, in elements
  int32_t count, rows, cols;
  bool sparse;
  bool transposed;  // k runs down the stored rows
} matrix_stack;

typedef struct {
  void *data, *raw;
  int64_t pitch;     // of data, and of raw in EPILOGUE_STORE
  const void *bias;  // [groups, n], or NULL
  gk_dtype bias_dtype;
  int32_t n;
  const float *scale;
  void *scaled;
  float *dots;
} gemm_output;

typedef struct {
  matrix a, b;
  gemm_output out;
} gemm_problem;

// Operands that are quantised. Their `matrix` then has only its rows and columns set.
typedef struct {
  // A matrix for each group, in FORM_NT or FORM_NN.
  quantized b;

  // One matrix in GK_FP8_ROWS, which is not gathered, even for EPILOGUE_SWIGLU. It comes only in
  // FORM_NT, with b in GK_FP8, and with gates that fill whole blocks. A GPU may then multiply the
  // codes themselves, and keep about 14 bits of each block's sum.
  quantized a;

  // Only with a quantised a and EPILOGUE_SWIGLU, and then always: it receives the result, in
  // GK_FP8_ROWS, and the output's `data` is scratch. Rows past the last group, and the padding of
  // the scales, hold anything.
  quantized out;
} gemm_formats;

// Group g owns rows offsets[g] .. offsets[g + 1] - 1 of a. In FORM_NT and FORM_NN, those are also
// its rows of the output, and b is a stack of one matrix per group. In FORM_TN they are also its
// rows of b, the output is the stack, and one of a and b may be gathered. Rows past the last group
// are neither used nor written. Outside FORM_TN, NULL `offsets` give one group all the rows.
typedef struct {
  gemm_kind kind;
  gemm_problem problem;
  int32_t groups;
  const int32_t *offsets;
  const int32_t *by_size;  // the groups, longest first
  gemm_formats formats;
} grouped_gemm_args;

// Nothing is gathered. The array is on the host, and the kernel may change it.
typedef struct {
  gemm_kind kind;
  gemm_problem *problems;
  int32_t count;
} gemm_list_args;

#define GEMM_KERNELS(X) X(grouped_gemm) X(gemm_list)

#endif
