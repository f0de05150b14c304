// How an op declares its backward pass. It names what that pass works with, once, as the fields of
// a struct of its own:
//
//   typedef struct {
//     const gk_tensor *dy;
//     grad_slot dx;
//     const gk_tensor *y;
//     int axis;
//   } softmax_slots;
//
// At the end of the forward it fills them in, in any order. A slot that it leaves out is NULL.
//
//   softmax_slots *slots = op_save(&op, saved, softmax_backward, sizeof *slots);
//   if (slots) {
//     save_result(&op, &slots->dy, out);
//     save_gradient(&op, &slots->dx, "x", x);
//     save_tensor(&op, &slots->y, "y", out);
//     slots->axis = axis;
//   }
//
// gk_backward checks dy and the saved tensors, allocates the gradients, and calls the function with
// a copy of the struct in which the slots for dy and the gradients are set too. Callers pass each
// dy, and receive each gradient, in the order of the struct's fields.
//
// Plain values are simply assigned. A tensor or a layout must go through a save_ function, which
// keeps it alive. The names given to those functions are for messages.
//
// A gradient that goes to an f32 buffer is never rounded to 16 bits. Unless the op can write or add
// it in f32 (save_f32_support, save_weight_gradient), the whole pass then runs in f32: dy, every
// saved tensor and every gradient that would have 16 bits is an f32 copy. So a backward function
// takes its dtypes from its tensors, and not from values that it has saved.
#ifndef GK_OPS_SAVED_H
#define GK_OPS_SAVED_H

#include "runtime/op.h"

// The gradient of one argument.
typedef struct {
  gk_tensor *tensor;  // contiguous, and like the argument or f32; NULL if it is not wanted

  // NULL if the argument is dense. Otherwise `tensor` is packed blocks, whose absent elements the
  // backward function must set to 0.
  const gk_layout *layout;

  bool add;    // `tensor` is a buffer to add to: see save_weight_gradient and allow_any_buffer
  bool added;  // see note_added

  gk_tensor *narrow;  // for gk_backward: the 16-bit result that it rounds `tensor` to, or NULL
} grad_slot;

// The dy of a sparse result.
typedef struct {
  const gk_tensor *blocks;  // contiguous, and 0 where absent
  const gk_layout *layout;
} sparse_dy;

// Call it once the work for a gradient is queued, if an allocation may follow. Should that fail,
// repeating the pass will not add this gradient to its buffer again.
static inline void note_added(const op_frame *op, grad_slot *grad) {
  if (op_ok(op) && grad->add) grad->added = true;
}

// `state` is this call's own copy of the op's struct.
typedef void backward_function(op_frame *op, void *state);

// Returns the op's struct, zeroed; NULL if `destination` is NULL or the op has failed.
void *op_save(op_frame *op, gk_saved **destination, backward_function *backward, size_t size);

// ---- Slots that gk_backward fills in ----

// Declares a result. Its dy will have the result's shape, and its dtype or f32, but any strides.
void save_result(op_frame *op, const gk_tensor **dy, const gk_tensor *result);

// A result whose gradient callers may leave out, which makes the slot NULL. Such slots follow those
// of the other results.
void save_optional_result(op_frame *op, const gk_tensor **dy, const char *name,
                          const gk_tensor *result);

// Declares a gradient. It is never wanted if `argument` is NULL or not of a real type, and a buffer
// for that of a quantised one is an error. An op declares the gradients of absent arguments too, so
// that the later ones keep their positions.
void save_gradient(op_frame *op, grad_slot *grad, const char *name, const gk_tensor *argument);

// The same, where the backward function can itself add the gradient to an f32 buffer.
void save_weight_gradient(op_frame *op, grad_slot *grad, const char *name,
                          const gk_tensor *argument);

// The same for sparse tensors. An op with a sparse result has no other. If `layout` is NULL, the
// result is dense after all, and so is `dy->blocks`.
void save_sparse_result(op_frame *op, sparse_dy *dy, const gk_layout *layout,
                        const gk_tensor *blocks);
void save_sparse_gradient(op_frame *op, grad_slot *grad, const char *name,
                          const gk_sparse *argument);

// After one of these: the backward function can add this gradient to any buffer, whatever its
// strides, in f32 or the argument's dtype. It is for gradients that touch few of the elements.
void allow_any_buffer(op_frame *op, const grad_slot *grad);

// What a backward function can have in f32 while its saved tensors keep their 16 bits.
typedef enum { F32_NOTHING, F32_GRADIENTS, F32_GRADIENTS_AND_DY } f32_support;
void save_f32_support(op_frame *op, f32_support support);

// ---- Slots that keep something of the forward pass. Each takes NULL too. ----

// The backward pass fails if the tensor has been written to in the meantime.
void save_tensor(op_frame *op, const gk_tensor **slot, const char *name, const gk_tensor *t);

// The same, and callers can read it by name: gk_saved_tensor in C, ctx.name in Lua.
void save_by_product(op_frame *op, const gk_tensor **slot, const char *name, const gk_tensor *t);

// A by-product that the backward function does not read, and that callers may therefore change.
void save_report(op_frame *op, const gk_tensor **slot, const char *name, const gk_tensor *t);

void save_layout(op_frame *op, const gk_layout **slot, const gk_layout *layout);

// Takes over the saved state of the one op that this one is built on, and sets `*inner` to NULL.
void save_inner(op_frame *op, const gk_saved **slot, gk_saved **inner);

// ---- Several ranks ----

// For a backward pass that several ranks make together. It then ends in `agree`, also where it
// fails before the backward function, so that all ranks get one outcome.
typedef bool agreement(op_frame *op);
void save_agreement(op_frame *op, agreement *agree);

#endif
