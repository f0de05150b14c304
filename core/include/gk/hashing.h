// Binary codes: a loss that learns them, packing, and search by Hamming distance.
//
// A code is an i32 or i64 whose lowest K bits count, for K from 1 to 64. Values for codes are
// [..., K, 2]: one for each state of each bit.
#ifndef GK_HASHING_H
#define GK_HASHING_H

#include "gk/options.h"
#include "gk/tensor.h"

// x is [X, K, 2], `codes` is [Y] with Y under 2^31, and the labels are [X] and [Y].
//
//   z[i][j] = scale * sum over k of x[i][k][bit k of codes[j]]
//   n[i]    = logsumexp of  z[i][j] over the codes with another label than row i's
//   p[i]    = logsumexp of -z[i][j] over the c[i] codes with row i's label
//   loss[i] = softplus(n[i] + p[i] - log c[i]), where the last term needs `use_count`
//
// The loss is f32, and 0 for a row that lacks either kind of code. z is never stored. Gradients: x.
GK_API gk_status gk_gather_lse(gk_context *cx, const gk_tensor *x, const gk_tensor *codes,
                               const gk_tensor *x_labels, const gk_tensor *code_labels,
                               double scale, bool use_count, gk_tensor **loss, gk_saved **saved);

typedef struct {
  // Each row and each code has a set of labels, and a row's positives are the codes that share one
  // with it. A set is a mask of at most 256 bits, so the labels are [X] or [X, W], and [Y] or
  // [Y, W]. Label n is bit n % B of element n / B, where B is 32 for i32 and 64 for i64. The two
  // masks have the same number of bits, except that an i32 one may be 32 short of an i64 one.
  int64_t label_sets;
} gk_gather_lse_options;

// gk_gather_lse with options, which may be NULL.
GK_WITH_OPTIONS(gk_gather_lse_with,
                (cx, x, codes, x_labels, code_labels, scale, use_count, options, loss, saved),
                gk_context *cx, const gk_tensor *x, const gk_tensor *codes,
                const gk_tensor *x_labels, const gk_tensor *code_labels, double scale,
                bool use_count, const gk_gather_lse_options *options, gk_tensor **loss,
                gk_saved **saved);

// i64 [...] from x [..., K, 2]. Bit k is set where x[k][1] is greater than x[k][0].
GK_API gk_status gk_pack_codes(gk_context *cx, const gk_tensor *x, gk_tensor **codes);

// [..., bits, 2] of a float dtype: 1 for the state that each bit has, and 0 for the other.
GK_API gk_status gk_unpack_codes(gk_context *cx, const gk_tensor *codes, int64_t bits,
                                 gk_dtype dtype, gk_tensor **x);

// For each of `queries` [...], the k of `codes` [Y] that differ from it in the fewest of the lowest
// `bits` bits: nearest first, and a tie to the lower index. Y is under 2^31. The results are
// [..., k], i32 and i64.
GK_API gk_status gk_hamming_topk(gk_context *cx, const gk_tensor *queries, const gk_tensor *codes,
                                 int64_t k, int64_t bits, gk_tensor **distances,
                                 gk_tensor **indices);

#endif
