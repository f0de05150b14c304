// What the products share: describing tensors to the GEMM kernels, and launching a grouped GEMM.
// Like the frame's own functions, these do nothing after a failure.
#ifndef GK_OPS_GEMM_GEMM_H
#define GK_OPS_GEMM_GEMM_H

#include "layout/sort.h"
#include "runtime/quantized.h"

bool op_activation(op_frame *op, gk_activation act);

// Declares a weight, which has the dtype of the declared x or is quantised.
bool op_weight(op_frame *op, const char *name, const gk_tensor *weight, const char *x_name,
               const gk_tensor *x);

// Declares both operands, where x may be rounded already: see op_rounded.
bool op_operands(op_frame *op, const char *x_name, const gk_tensor *x, const char *name,
                 const gk_tensor *weight, bool trans_b);

// The dtype of a product of x.
static inline gk_dtype product_dtype(const gk_tensor *x) {
  return dtype_is_quantized(x->dtype) ? GK_BF16 : x->dtype;
}

// `t` itself if its last axis is dense and its rows are evenly spaced, else a copy.
const gk_tensor *op_dense_rows(op_frame *op, const gk_tensor *t);

// The same as a matrix, with all axes but the last stacked as rows. That of a quantised tensor has
// no data.
matrix op_matrix(op_frame *op, const char *name, const gk_tensor *t);

// The same with row i taken from row index[i], an i32 vector.
matrix op_gathered(op_frame *op, const char *name, const gk_tensor *t, const gk_tensor *index);

// A contiguous tensor as the output of a GEMM.
gemm_output output_of(const gk_tensor *t);

// `bias` may be NULL.
void op_set_bias(op_frame *op, gemm_output *out, const gk_tensor *bias);

// Whether a GEMM in FORM_NT with this weight takes rounded rows.
static inline bool takes_rounded(const gk_tensor *weight) {
  return weight->dtype == GK_FP8 && gk_tensor_numel(weight) > 0;
}

// The rows of a matrix of floats, rounded to a GK_FP8_ROWS temporary.
const gk_tensor *op_rounded(op_frame *op, matrix x, gk_dtype dtype);

// The formats of a GEMM's tensors, of which each may be plain or NULL.
gemm_formats formats_of(const gk_tensor *a, const gk_tensor *b, const gk_tensor *out);

// An empty partition stands for one group of all the rows, outside FORM_TN.
bool op_grouped_gemm(op_frame *op, gemm_kind kind, partition groups, gemm_problem p,
                     gemm_formats formats);

// The same where the problem's a is all of x, and its b all of `weight`. With `may_round`, x is
// rounded first if the GEMM takes that.
bool op_times_weight(op_frame *op, gemm_kind kind, partition groups, gemm_problem p,
                     const gk_tensor *x, const gk_tensor *weight, bool may_round);

// Writes, or adds, each group's a^T b to `dw` [G, columns of a, columns of b].
bool op_weight_gradient(op_frame *op, gk_dtype dtype, partition groups, matrix a, matrix b,
                        gk_tensor *dw, bool add, bool tf32);

// The gradient of the pre-activation `raw`, from that of the activation's result.
const gk_tensor *op_before_activation(op_frame *op, gk_activation act, const gk_tensor *dy,
                                      const gk_tensor *raw);

#endif
