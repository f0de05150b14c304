// What attention's forward and backward pass share. Each describes its tensors, asks the back end
// for a plan, and hands it the layout in the plan's tiles. A NULL layout stands for every key.
#ifndef GK_OPS_ATTENTION_PASS_H
#define GK_OPS_ATTENTION_PASS_H

#include "layout/selection.h"
#include "ops/sparse/sparse.h"

enum { BATCH, HEADS, ROWS, DIM };

// The tensors of the forward pass. The three after v may be NULL.
typedef struct {
  const gk_tensor *q, *k, *v, *bias, *sinks, *relative, *out, *totals;
} attention_tensors;

typedef struct {
  const gk_tensor *dy, *dlse;
  grad_slot dq, dk, dv, dbias, dsinks, drelative;
  attention_tensors saved;
  const gk_tensor *lse;
  const gk_layout *layout;
  const gk_tensor *grid, *spans;  // of a layout on the device, which a replay overwrites
  attention_args args;            // before any pass has completed them
} attention_slots;

void attention_backward(op_frame *op, void *state);

// These four also serve selected attention. The kernels take no head size of 0: see read_stack.
bool check_attention_inputs(op_frame *op, const gk_tensor *q, const gk_tensor *k,
                            const gk_tensor *v);
attention_args attention_sizes(const gk_tensor *q, const gk_tensor *v);
bool set_scores(op_frame *op, attention_args *a, const gk_attention_options *given);
void save_attention_tensors(op_frame *op, attention_tensors *slots, const attention_tensors *t);

// And these serve paged attention. A `block` of 0 becomes the default.
bool check_heads(op_frame *op, const gk_tensor *q, const char *k_name, const gk_tensor *k,
                 const char *v_name, const gk_tensor *v);
bool check_sinks(op_frame *op, const attention_args *a, const gk_tensor *sinks);
bool check_selection(op_frame *op, const attention_args *a, const char *name,
                     const gk_tensor *indices, int64_t *block);

// For a small gradient that kernels write in f32: where they write it, or NULL; and then its way
// from there to the slot.
gk_tensor *f32_gradient(op_frame *op, const grad_slot *grad);
void deliver_gradient(op_frame *op, const grad_slot *grad, const gk_tensor *computed);

static inline gk_shape with_dim(gk_shape shape, int64_t dim) {
  shape.size[DIM] = dim;
  return shape;
}

static inline bool has_no_scores(const attention_args *a, const gk_layout *layout) {
  return query_index(a, a->batch, 0, 0) == 0 || a->cols == 0 || (layout && layout->host.count == 0);
}

// NULL gives no data.
head_stack stack_of(const gk_tensor *t);

// The same for an input of any strides. A head size of 0 is read as one column of zeros.
head_stack read_stack(op_frame *op, const gk_tensor *t);

// Sets the dtypes, the totals and the inputs of both passes, but for the sparse bias.
void describe_inputs(op_frame *op, attention_args *a, const attention_tensors *t);

// The same, and the results of the forward pass.
void describe_forward(op_frame *op, attention_args *a, const attention_tensors *t, gk_tensor *lse);

// Lays a gradient out like its argument. One that is not wanted, or is empty, gives no data.
head_stack gradient_stack(op_frame *op, gk_tensor *grad, const gk_tensor *argument);

// Completes the arguments, once they have all their dense tensors. `bias` is blocks of `layout`, or
// NULL. Returns the layout in the plan's bias tiles if the kernels read that and it lies on the
// host, and otherwise NULL.
gk_layout *plan_pass(op_frame *op, attention_args *a, const gk_layout *layout,
                     const gk_tensor *bias, bool backward);

// Whether the kernels can use a caller's blocks of `layout` as the tiles of `tiled`.
static inline bool serves_as_tiles(const gk_tensor *blocks, const gk_layout *layout,
                                   const gk_layout *tiled) {
  return tiled == layout && (uintptr_t)blocks->data % 16 == 0;
}

#endif
