// The backward pass of every differentiable op.
#ifndef GK_BACKWARD_H
#define GK_BACKWARD_H

#include "gk/context.h"

typedef struct gk_tensor gk_tensor;
typedef struct gk_sparse gk_sparse;

// What one forward call keeps for its backward. It can be used any number of times.
typedef struct gk_saved gk_saved;

typedef enum {
  GK_GRAD_WRITE,  // `tensor` is a result: a destination, or NULL to receive a new tensor
  GK_GRAD_ADD,    // the gradient is added to `tensor`, which may be f32 whatever the argument is
  GK_GRAD_SKIP,   // the gradient is not computed
} gk_grad_mode;

// For a sparse argument, `tensor` stands for the packed blocks of the gradient. With GK_GRAD_WRITE
// and no destination it stays NULL, and `sparse` receives the gradient on the argument's layout.
typedef struct {
  gk_tensor *tensor;
  gk_grad_mode mode;
  gk_sparse *sparse;
} gk_grad;

// Computes the gradients that the op's comment lists, in that order. `dy` holds the gradient of
// each result; an optional one may be NULL, or lie past `dy_count`. Entries past `grad_count`, and
// those of absent arguments, are skipped. It fails if a tensor that it needs has been written to
// since the forward call.
//
// A gradient that is added to an f32 tensor is not rounded to its argument's 16 bits on the way.
//
// If memory runs out, the entries that it has already added become GK_GRAD_SKIP. Calling it again
// with the same `grads` therefore adds each gradient once.
GK_API gk_status gk_backward(gk_context *cx, const gk_saved *saved, const gk_tensor *const *dy,
                             int dy_count, gk_grad *grads, int grad_count);

// The same for an op whose result is sparse. `dy` must have that result's layout.
GK_API gk_status gk_sparse_backward(gk_context *cx, const gk_saved *saved, const gk_sparse *dy,
                                    gk_grad *grads, int grad_count);

// The name of the op that made `saved`, its device, and the number of gradients that it has.
GK_API const char *gk_saved_op(const gk_saved *saved);
GK_API gk_device gk_saved_device(const gk_saved *saved);
GK_API int gk_saved_grad_count(const gk_saved *saved);

// How many entries `dy` can have, with those of optional results.
GK_API int gk_saved_result_count(const gk_saved *saved);

// The name of the argument or option that the gradient at this position is for. NULL if that was
// absent, or can have no gradient.
GK_API const char *gk_saved_grad_name(const gk_saved *saved, int position);

// Whether the gradient at this position is a sparse tensor.
GK_API bool gk_saved_grad_is_sparse(const gk_saved *saved, int position);

// A by-product that the op's comment names, or NULL. It lives as long as `saved`.
GK_API const gk_tensor *gk_saved_tensor(const gk_saved *saved, const char *name);

GK_API void gk_saved_release(gk_saved *saved);  // NULL is ignored

#endif
