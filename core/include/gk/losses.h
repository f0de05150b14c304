// Losses that compare a float tensor with a target of the same shape, element by element. The loss
// is f32, and the mean of no elements is NaN. gk/rowwise.h has the cross-entropy over classes.
#ifndef GK_LOSSES_H
#define GK_LOSSES_H

#include "gk/rowwise.h"

// (x - target)^2. Gradients: x, target.
GK_API gk_status gk_mse_loss(gk_context *cx, const gk_tensor *x, const gk_tensor *target,
                             gk_loss_reduction reduction, gk_tensor **loss, gk_saved **saved);

// -weight (pos_weight target log sigmoid(x) + (1 - target) log sigmoid(-x)). Each of the two
// weights broadcasts to x, or is NULL for 1. Gradients: x, target.
GK_API gk_status gk_binary_cross_entropy_with_logits(
    gk_context *cx, const gk_tensor *x, const gk_tensor *target, const gk_tensor *weight,
    const gk_tensor *pos_weight, gk_loss_reduction reduction, gk_tensor **loss, gk_saved **saved);

#endif
