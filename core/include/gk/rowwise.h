// Ops that normalise or summarise each row of a float tensor. They compute in f32 or better.
#ifndef GK_ROWWISE_H
#define GK_ROWWISE_H

#include "gk/options.h"
#include "gk/tensor.h"

// Along `axis`. A row of only -inf gives 0, or -inf as a logarithm. Gradients: x.
GK_API gk_status gk_softmax(gk_context *cx, const gk_tensor *x, int axis, gk_tensor **y,
                            gk_saved **saved);
GK_API gk_status gk_log_softmax(gk_context *cx, const gk_tensor *x, int axis, gk_tensor **y,
                                gk_saved **saved);

// The result lacks `axis`. An empty row, or one of only -inf, gives -inf. Gradients: x.
GK_API gk_status gk_logsumexp(gk_context *cx, const gk_tensor *x, int axis, gk_tensor **y,
                              gk_saved **saved);

// Along the last axis. `weight` and `bias` are as long as that axis, in any float type, or NULL.
// Gradients: x, weight and, for gk_layer_norm, bias.
GK_API gk_status gk_rms_norm(gk_context *cx, const gk_tensor *x, const gk_tensor *weight,
                             double eps, gk_tensor **y, gk_saved **saved);
GK_API gk_status gk_layer_norm(gk_context *cx, const gk_tensor *x, const gk_tensor *weight,
                               const gk_tensor *bias, double eps, gk_tensor **y, gk_saved **saved);

typedef enum {
  GK_LOSS_MEAN,  // over the rows that are not ignored; 0 if there are none
  GK_LOSS_SUM,
  GK_LOSS_NONE,  // one loss per row
} gk_loss_reduction;

typedef struct {
  gk_loss_reduction reduction;
  bool has_ignore_index;
  int64_t ignore_index;    // a row with this label has no loss and no gradient
  double label_smoothing;  // the share of each target, 0 to 1, that is spread over all classes
} gk_cross_entropy_options;

// `logits` is [..., C], and `labels` is [...] with values in 0 .. C - 1. The loss is f32.
// Gradients: logits.
GK_WITH_OPTIONS(gk_cross_entropy, (cx, logits, labels, options, loss, saved), gk_context *cx,
                const gk_tensor *logits, const gk_tensor *labels,
                const gk_cross_entropy_options *options, gk_tensor **loss, gk_saved **saved);

#endif
