// Deterministic scatter-add. In general it sorts the indices, then sums each run of equal ones.
#include "ops/indexing/scatter.h"

#include "layout/sort.h"
#include "ops/indexing/common.h"

// Up to this many picks in a line, comparing them all costs less than sorting.
#define SHORT_LINE 64

// Slices go into a strided buffer element by element, if it has this many for each id.
#define SLICES_PER_ID 16

// On the CPU, slices of fewer elements than this are faster one element at a time.
#define THIN_SLICE 4

static picks picks_with(op_frame *op, const gk_tensor *t, int axis, const char *name,
                        const gk_tensor *index, const gk_tensor *source, const gk_tensor *wins) {
  if (!op_ok(op)) return (picks){0};
  int64_t stride[GK_MAX_AXES];
  memcpy(stride, t->stride, sizeof stride);
  stride[axis] = 0;
  const gk_tensor *lines = op_view(op, t, 0, index->shape, stride);
  return (picks){WALK(index->shape, lines, index, source, wins), t->shape.size[axis],
                 t->stride[axis], name};
}

picks op_picks(op_frame *op, const gk_tensor *t, int axis, const char *name,
               const gk_tensor *index) {
  picks picked = picks_with(op, t, axis, name, index, NULL, NULL);
  picked.walk.operands = PICK_INDEX + 1;
  return picked;
}

void op_put(op_frame *op, put_step step, gk_tensor *t, int axis, const char *name,
            const gk_tensor *index, const gk_tensor *source, const gk_tensor *wins) {
  picks picked = picks_with(op, t, axis, name, index, source, wins);
  OP_RUN(op, put, picked, step);
}

bool op_index_fits(op_frame *op, const gk_tensor *x, int axis, const gk_tensor *index) {
  if (!op_rank(op, "index", index, x->shape.rank)) return false;
  for (int i = 0; i < x->shape.rank; i++) {
    OP_REQUIRE(op, i == axis || index->shape.size[i] <= x->shape.size[i],
               "index of shape %s is larger than x of shape %s outside the indexed axis",
               SHAPE_TEXT(index->shape), SHAPE_TEXT(x->shape));
  }
  return op_ok(op);
}

const gk_tensor *op_slice_index(op_frame *op, const gk_tensor *t, int axis, const gk_tensor *ids) {
  gk_shape shape = t->shape;
  int64_t stride[GK_MAX_AXES] = {0};
  shape.size[axis] = shape_numel(ids->shape);
  stride[axis] = 1;
  return op_view(op, op_contiguous(op, ids), 0, shape, stride);
}

// For a buffer that the kernels cannot add to, the gradient is written here and added afterwards.
static grad_slot stand_in(op_frame *op, grad_slot dx) {
  return (grad_slot){op_temporary(op, dx.tensor->dtype, dx.tensor->shape)};
}

// dx is contiguous. The ids are below `limit`, and those past the axis are dropped.
static void sum_slices(op_frame *op, grad_slot dx, int axis, const char *name, const gk_tensor *ids,
                       int64_t limit, const gk_tensor *dy) {
  if (!op_ok(op) || !op_dtype(op, "a gradient", dy->dtype, FLOAT_TYPES)) return;
  gk_shape shape = dx.tensor->shape;
  if (shape_numel(shape) == 0) return;
  sorted_ids sorted;
  dy = op_contiguous(op, dy);
  if (!op_sort_few(op, name, op_contiguous(op, ids), limit, &sorted)) return;
  segment_sum_args args = {.outer = shape_product(shape, 0, axis),
                           .count = shape_numel(ids->shape),
                           .size = shape.size[axis],
                           .inner = shape_product(shape, axis + 1, shape.rank),
                           .sorted = sorted.ids->data,
                           .order = sorted.order->data,
                           .offsets = data_or_null(sorted.offsets),
                           .dy = dy->data,
                           .dy_dtype = dy->dtype};
  for (; args.levels < MAX_LEVELS; args.levels++) {
    int64_t chunks = chunk_count(args.count, args.levels + 1);
    if (chunks < 4) break;  // too few to be worth another pass
    args.chunks[args.levels + 1] =
        data_or_null(op_temporary(op, GK_F32, SHAPE(args.outer, chunks, args.inner)));
    OP_RUN_ARGS(op, segment_sum, &args);
  }
  if (!dx.add && !args.offsets) op_fill(op, dx.tensor, gk_integer(0));
  args.dx = dx.tensor->data;
  args.dx_dtype = dx.tensor->dtype;
  args.add = dx.add || !args.offsets;
  OP_RUN_ARGS(op, segment_sum, &args);
}

// The elements from the first of dx to its last, with any that lie between them.
static int64_t span_of(grad_slot dx) {
  return (int64_t)(tensor_span(dx.tensor) / gk_dtype_size(dx.tensor->dtype));
}

static void sum_elements(op_frame *op, grad_slot dx, const char *name, const gk_tensor *offsets,
                         int64_t limit, const gk_tensor *dy) {
  if (!op_ok(op)) return;
  dx.tensor = op_view(op, dx.tensor, 0, SHAPE(span_of(dx)), NULL);
  sum_slices(op, dx, 0, name, offsets, limit, dy);
}

static bool needs_no_sort(op_frame *op, int64_t count, int64_t line, int64_t size) {
  return op->device->backend->is_host && scatters_by_table(count, line, size);
}

void op_scatter(op_frame *op, grad_slot dx, int axis, const gk_tensor *index, const gk_tensor *dy,
                bool distinct) {
  if (!op_ok(op) || !op_dtype(op, "a gradient", dy->dtype, FLOAT_TYPES)) return;
  gk_shape shape = index->shape;
  bool sorts =
      !distinct && shape.size[axis] > SHORT_LINE &&
      !needs_no_sort(op, shape_numel(shape), shape.size[axis], dx.tensor->shape.size[axis]);
  grad_slot to = sorts && dx.add && span_of(dx) > INT32_MAX ? stand_in(op, dx) : dx;
  picks picked = op_picks(op, to.tensor, axis, "index", op_contiguous(op, index));
  dy = op_contiguous(op, dy);
  if (sorts) {
    gk_tensor *offsets = op_temporary(op, GK_I64, shape);
    if (OP_RUN(op, locate, picked, offsets->data)) {
      sum_elements(op, to, "index", offsets, span_of(to), dy);
    }
  } else {
    if (!dx.add) op_fill(op, dx.tensor, gk_integer(0));
    OP_RUN(op, scatter, picked, dy->data, dy->dtype, .line = distinct ? 1 : shape.size[axis],
           .inner = shape_product(shape, axis + 1, shape.rank));
  }
  if (to.tensor != dx.tensor) op_add(op, dx.tensor, to.tensor);
}

void op_scatter_slices(op_frame *op, grad_slot dx, int axis, const char *name, const gk_tensor *ids,
                       const gk_tensor *dy) {
  gk_shape shape = dx.tensor->shape;
  int64_t size = shape.size[axis], line = shape_numel(ids->shape);
  bool is_thin = shape_product(shape, axis + 1, shape.rank) < THIN_SLICE &&
                 needs_no_sort(op, shape_numel(dy->shape), line, size);
  bool is_strided = !gk_tensor_is_contiguous(dx.tensor);
  if (is_thin || (is_strided && SLICES_PER_ID * line <= size)) {
    op_scatter(op, dx, axis, op_slice_index(op, dx.tensor, axis, ids), dy, false);
    return;
  }
  grad_slot to = is_strided ? stand_in(op, dx) : dx;
  sum_slices(op, to, axis, name, ids, size, dy);
  if (is_strided) op_add(op, dx.tensor, to.tensor);
}

void op_scatter_offsets(op_frame *op, grad_slot dx, const gk_tensor *offsets, const gk_tensor *dy) {
  bool is_strided = !gk_tensor_is_contiguous(dx.tensor);
  grad_slot to = is_strided ? stand_in(op, dx) : dx;
  sum_elements(op, to, "an offset", offsets, gk_tensor_numel(dx.tensor) + 1, dy);
  if (is_strided) op_add(op, dx.tensor, to.tensor);
}
