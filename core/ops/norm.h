// How the norms hand a weight or a bias, and its gradient, to their kernels.
#ifndef GK_OPS_NORM_H
#define GK_OPS_NORM_H

#include "runtime/saved.h"

static inline column_vector columns_of(const gk_tensor *t) {
  return t ? (column_vector){t->data, t->dtype} : (column_vector){0};
}

static inline column_vector column_gradient(const backward_call *call, int which) {
  if (which >= call->grads) return columns_of(NULL);
  column_vector gradient = columns_of(call->grad[which]);
  gradient.add = call->add[which];
  return gradient;
}

#endif
