// The arithmetic of softmax, cross-entropy and the row norms that the CPU and the GPU share.
#ifndef GK_KERNELS_OPS_ROWWISE_COMMON_H
#define GK_KERNELS_OPS_ROWWISE_COMMON_H

#include <float.h>

#include "common/activation.h"
#include "common/fault.h"
#include "ops/rowwise/args.h"

// The inverse and the logarithm of a sum. Both are 0 for a row of only -inf, whose softmax is then
// 0 and whose log_softmax is -inf.
HOST_DEVICE float inverse_sum(exp_sum s) {
  return s.sum == 0 ? 0 : 1 / s.sum;
}

HOST_DEVICE float log_sum(exp_sum s) {
  return s.sum == 0 ? 0 : logf(s.sum);
}

// The backward pass of a softmax needs one number from the whole row: the total of these terms.
HOST_DEVICE float softmax_term(bool logarithm, float y, float dy) {
  return logarithm ? dy : y * dy;
}

HOST_DEVICE float softmax_gradient(bool logarithm, float y, float dy, float total) {
  return logarithm ? dy - exp_float(y) * total : y * (dy - total);
}

// -1 if there are no labels.
HOST_DEVICE int64_t label_of(const row_labels *labels, int64_t row) {
  return labels->data ? load_integer(labels->data, labels->dtype, row) : -1;
}

HOST_DEVICE bool is_ignored(const row_labels *labels, int64_t row) {
  return labels->has_ignored && label_of(labels, row) == labels->ignored;
}

HOST_DEVICE float row_loss(const logsumexp_args *args, int64_t row, exp_sum s, fault_sink faults) {
  int64_t label = label_of(&args->labels, row), length = args->rows.length;
  if (is_ignored(&args->labels, row) || !check_index(faults, label, length)) return 0;
  float loss = log_sum(s) - (load_float(args->x, args->rows.dtype, row * length + label) - s.shift);
  if (!args->means) return loss;
  float smoothing = args->labels.smoothing, spread = log_sum(s) - (args->means[row] - s.shift);
  return (1 - smoothing) * loss + smoothing * spread;
}

HOST_DEVICE void finish_logsumexp(const logsumexp_args *args, int64_t row, exp_sum s,
                                  fault_sink faults) {
  float y = args->labels.data ? row_loss(args, row, s, faults) : s.shift + logf(s.sum);
  store_float(args->y, args->y_dtype, row, y);
  if (args->sums) args->sums[row] = s;
}

// A row's gradient is exp(x - shift) factor - at_each, and at its label also - at_label.
typedef struct {
  float shift, factor, at_each, at_label;
} row_gradient;

HOST_DEVICE row_gradient gradient_of_row(const logsumexp_backward_args *args, int64_t row) {
  float dy = load_float(args->dy, args->dy_dtype, row * args->dy_stride);
  if (args->divisor) dy /= *args->divisor;
  float smoothing = args->labels.smoothing;
  row_gradient g = {args->sums[row].shift, dy * inverse_sum(args->sums[row]),
                    smoothing > 0 ? dy * smoothing / (float)args->rows.length : 0,
                    dy * (1 - smoothing)};
  return g;
}

HOST_DEVICE void finish_total_loss(const total_loss_args *args, double total, int64_t counted) {
  double divisor = args->divisor && counted > 0 ? (double)counted : 1;
  *args->total = (float)(total / divisor);
  if (args->divisor) *args->divisor = (float)divisor;
}

// What a norm multiplies by: 1 / sqrt(variance). If the variance has overflowed it is NaN, since a
// scale of 0 would hide that.
HOST_DEVICE float inverse_deviation(float variance) {
  if (variance == INFINITY) return NAN;
#ifdef __CUDA_ARCH__
  return rsqrtf(variance);
#else
  return 1 / sqrtf(variance);
#endif
}

HOST_DEVICE float centre(row_moments m, float x) {
  return x - m.pivot - m.offset;
}

HOST_DEVICE float normalise(row_moments m, float x) {
  return centre(m, x) * m.scale;
}

// `g` is dy times the weight. The means are those of g, and of g times the normalised x.
HOST_DEVICE float norm_gradient(row_moments m, float x, float g, float mean_g, float mean_gx) {
  return (g - mean_g - normalise(m, x) * mean_gx) * m.scale;
}

HOST_DEVICE void store_column(const column_vector *v, int64_t column, float value) {
  if (!v->data) return;
  if (v->add) value += load_float(v->data, v->dtype, column);
  store_float(v->data, v->dtype, column, value);
}

// The CPU's softmax of one row of f32, in cpu_softmax.c. The block-sparse softmax uses it too.
#ifndef __CUDACC__

// Writes each term exp((x - shift) rate) of the sum to `terms`, which may be `x`. The rate is
// positive, and comes after the shift so that only terms that vanish can overflow.
exp_sum sum_exponentials(float *terms, const float *x, int64_t length, float rate);

// Turns dy into the gradient of the row whose softmax, or log_softmax, is y.
void differentiate_softmax(float *dy, const float *y, int64_t length, bool logarithm);

#endif

#endif
