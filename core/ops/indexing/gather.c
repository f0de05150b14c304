// Picking by index: single elements (gather), and whole slices (index_select, embedding).
#include "ops/indexing/scatter.h"
#include "ops/saved.h"

typedef struct {
  const gk_tensor *dy;
  grad_slot dx;
  const gk_tensor *index;
  int axis;
} gather_slots;

static void gather_backward(op_frame *op, void *state) {
  const gather_slots *slots = state;
  if (slots->dx.tensor) op_scatter(op, slots->dx, slots->axis, slots->index, slots->dy, false);
}

gk_status gk_gather(gk_context *cx, const gk_tensor *x, int axis, const gk_tensor *index,
                    gk_tensor **y, gk_saved **saved) {
  op_frame op = op_begin(cx, "gather");
  if (!op_input(&op, "x", x, ALL_TYPES) || !op_input(&op, "index", index, INDEX_TYPES) ||
      !op_axis(&op, x, &axis) || !op_index_fits(&op, x, axis, index)) {
    return op_end(&op);
  }
  gk_tensor *out = op_result(&op, "y", y, x->dtype, index->shape);
  picks picked = op_picks(&op, x, axis, "index", index);
  OP_RUN(&op, gather, picked, out->data);
  gather_slots *slots = op_save(&op, saved, gather_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_gradient(&op, &slots->dx, "x", x);
    allow_any_buffer(&op, &slots->dx);
    save_tensor(&op, &slots->index, "index", index);
    slots->axis = axis;
  }
  return op_end(&op);
}

typedef struct {
  int axis;
  const char *x_name, *ids_name;
} take_params;

typedef struct {
  const gk_tensor *dy;
  grad_slot dx;
  const gk_tensor *ids;
  take_params params;
} take_slots;

static void take_backward(op_frame *op, void *state) {
  const take_slots *slots = state;
  const take_params *p = &slots->params;
  if (!slots->dx.tensor) return;
  op_scatter_slices(op, slots->dx, p->axis, p->ids_name, slots->ids, slots->dy);
}

// The shape of x with the axes of `ids` in the place of `axis`. The rank must fit.
static gk_shape taken_shape(gk_shape x, int axis, gk_shape ids) {
  gk_shape shape = x;
  shape.rank = axis;
  for (int i = 0; i < ids.rank; i++) shape.size[shape.rank++] = ids.size[i];
  for (int i = axis + 1; i < x.rank; i++) shape.size[shape.rank++] = x.size[i];
  return shape;
}

// The kernel for whole slices needs a contiguous x. A view is copied for it only where the result
// is as large; otherwise its elements are gathered one by one.
static void copy_slices(op_frame *op, gk_tensor *out, const gk_tensor *x, take_params p,
                        const gk_tensor *ids) {
  gk_shape shape = x->shape;
  int64_t count = shape_numel(ids->shape);
  if (!gk_tensor_is_contiguous(x) && count < shape.size[p.axis]) {
    picks picked = op_picks(op, x, p.axis, p.ids_name, op_slice_index(op, x, p.axis, ids));
    OP_RUN(op, gather, picked, out->data);
    return;
  }
  const gk_tensor *in = op_contiguous(op, x), *positions = op_contiguous(op, ids);
  OP_RUN(op, take, .x = in->data, .outer = shape_product(shape, 0, p.axis),
         .size = shape.size[p.axis], .count = count,
         .slice_bytes = shape_product(shape, p.axis + 1, shape.rank) * dtype_size(x->dtype),
         .ids = positions->data, .ids_dtype = ids->dtype, .ids_name = p.ids_name, .y = out->data);
}

// The caller has checked x and the axis.
static void take(op_frame *op, const gk_tensor *x, take_params p, const gk_tensor *ids,
                 gk_tensor **y, gk_saved **saved) {
  if (!op_input(op, p.ids_name, ids, INDEX_TYPES) ||
      !op_valid_shape(op, (gk_shape){.rank = x->shape.rank - 1 + ids->shape.rank})) {
    return;
  }
  gk_tensor *out = op_result(op, "y", y, x->dtype, taken_shape(x->shape, p.axis, ids->shape));
  copy_slices(op, out, x, p, ids);
  take_slots *slots = op_save(op, saved, take_backward, sizeof *slots);
  if (slots) {
    save_result(op, &slots->dy, out);
    save_gradient(op, &slots->dx, p.x_name, x);
    allow_any_buffer(op, &slots->dx);
    save_f32_support(op, F32_GRADIENTS_AND_DY);
    save_tensor(op, &slots->ids, p.ids_name, ids);
    slots->params = p;
  }
}

gk_status gk_index_select(gk_context *cx, const gk_tensor *x, int axis, const gk_tensor *index,
                          gk_tensor **y, gk_saved **saved) {
  op_frame op = op_begin(cx, "index_select");
  if (op_input(&op, "x", x, ALL_TYPES) && op_axis(&op, x, &axis)) {
    take(&op, x, (take_params){axis, "x", "index"}, index, y, saved);
  }
  return op_end(&op);
}

gk_status gk_embedding(gk_context *cx, const gk_tensor *weight, const gk_tensor *ids, gk_tensor **y,
                       gk_saved **saved) {
  op_frame op = op_begin(cx, "embedding");
  if (op_input(&op, "weight", weight, ALL_TYPES) && op_rank(&op, "weight", weight, 2)) {
    take(&op, weight, (take_params){0, "weight", "ids"}, ids, y, saved);
  }
  return op_end(&op);
}
