// Placing by index: single elements (scatter, scatter_add, one_hot), and whole slices (index_add,
// index_copy_). Sums of floats are those of the gradients of gather and index_select.
#include "ops/elementwise/elementwise.h"
#include "ops/indexing/scatter.h"
#include "ops/reduce/reduce.h"

// A bool for each pick: whether no later one goes to the same element. NULL if none can.
static gk_tensor *last_picks(op_frame *op, int axis, int64_t size, const gk_tensor *index) {
  if (!op_ok(op) || index->shape.size[axis] <= 1) return NULL;
  gk_shape shape = index->shape;
  shape.size[axis] = size;
  gk_tensor *claims = op_temporary(op, GK_I64, shape);
  gk_tensor *wins = op_temporary(op, GK_BOOL, index->shape);
  for (put_step step = PUT_RESET; step <= PUT_CHECK; step++) {
    op_put(op, step, claims, axis, "index", index, NULL, wins);
  }
  return wins;
}

static gk_tensor *constant(op_frame *op, gk_dtype dtype, gk_scalar value) {
  gk_tensor *t = op_temporary(op, dtype, SCALAR_SHAPE);
  op_fill(op, t, value);
  return t;
}

// The part of `t` that starts at its first element.
static gk_tensor *corner(op_frame *op, const gk_tensor *t, gk_shape shape) {
  return op_view(op, t, 0, shape, t->stride);
}

// y = x plus the sources. They add up in i64, and a narrower type then keeps the low bits.
static void add_integers(op_frame *op, gk_tensor *y, const gk_tensor *x, int axis,
                         const gk_tensor *index, const gk_tensor *source) {
  gk_tensor *sums = x->dtype == GK_I64 ? y : op_temporary(op, GK_I64, x->shape);
  op_copy(op, sums, x);
  op_put(op, PUT_ADD, sums, axis, "index", index, source, NULL);
  if (sums != y) op_copy(op, y, sums);
}

// ---- The backward pass ----

typedef struct {
  const gk_tensor *dy;
  grad_slot dx, dsource;
  const gk_tensor *index, *wins;
  int axis;
  bool overwrites, of_slices;
} place_slots;

static void place_backward(op_frame *op, void *state) {
  const place_slots *slots = state;
  const gk_tensor *dy = slots->dy, *index = slots->index;
  gk_tensor *dx = slots->dx.tensor, *dsource = slots->dsource.tensor;
  if (slots->of_slices) index = op_slice_index(op, dy, slots->axis, index);
  if (!index || !op_dtype(op, "a gradient", dy->dtype, FLOAT_TYPES)) return;
  if (dx) op_copy(op, dx, dy);
  if (dx && slots->overwrites) {
    const gk_tensor *zero = constant(op, dx->dtype, gk_integer(0));
    op_put(op, PUT_STORE, dx, slots->axis, "index", index, zero, slots->wins);
  }
  if (!dsource) return;
  bool is_whole = shape_equal(dsource->shape, index->shape);
  gk_tensor *fetched = is_whole ? dsource : op_temporary(op, dy->dtype, index->shape);
  picks picked = op_picks(op, dy, slots->axis, "index", index);
  OP_RUN(op, gather, picked, fetched->data);
  if (slots->wins) OP_MAP(op, REAL_WHERE, fetched, {slots->wins}, {fetched});
  if (is_whole) return;
  op_fill(op, dsource, gk_integer(0));
  op_copy(op, corner(op, dsource, index->shape), fetched);
}

static gk_status finish(op_frame *op, place_slots made, const gk_tensor *x, const gk_tensor *source,
                        gk_saved **saved) {
  place_slots *slots = op_save(op, saved, place_backward, sizeof *slots);
  if (slots) {
    *slots = (place_slots){
        .axis = made.axis, .overwrites = made.overwrites, .of_slices = made.of_slices};
    save_result(op, &slots->dy, made.dy);
    save_gradient(op, &slots->dx, "x", x);
    save_gradient(op, &slots->dsource, "source", source);
    save_tensor(op, &slots->index, "index", made.index);
    save_tensor(op, &slots->wins, "the winners", made.wins);
  }
  return op_end(op);
}

// ---- Elements ----

static bool check_source(op_frame *op, const gk_tensor *x, const gk_tensor *source) {
  return op_input(op, "source", source, ALL_TYPES) && op_same_dtype(op, "x", x, "source", source);
}

static bool covers(op_frame *op, const gk_tensor *source, const gk_tensor *index) {
  if (!op_rank(op, "source", source, index->shape.rank)) return false;
  for (int axis = 0; axis < index->shape.rank; axis++) {
    OP_REQUIRE(op, index->shape.size[axis] <= source->shape.size[axis],
               "index of shape %s is larger than source of shape %s", SHAPE_TEXT(index->shape),
               SHAPE_TEXT(source->shape));
  }
  return op_ok(op);
}

static gk_status scatter(gk_context *cx, bool adds, const gk_tensor *x, int axis,
                         const gk_tensor *index, gk_operand source, gk_tensor **y,
                         gk_saved **saved) {
  op_frame op = op_begin(cx, adds ? "scatter_add" : "scatter");
  if (!(adds ? op_arithmetic_input : op_input)(&op, "x", x, ALL_TYPES) ||
      !op_input(&op, "index", index, INDEX_TYPES) || !op_axis(&op, x, &axis) ||
      !op_index_fits(&op, x, axis, index) || !op_number_fits(&op, "source", source, x->dtype) ||
      (source.tensor &&
       !(check_source(&op, x, source.tensor) && covers(&op, source.tensor, index)))) {
    return op_end(&op);
  }
  gk_tensor *out = op_result(&op, "y", y, x->dtype, x->shape), *wins = NULL;
  const gk_tensor *values = source.tensor ? corner(&op, source.tensor, index->shape)
                                          : op_view(&op, constant(&op, x->dtype, source.number), 0,
                                                    index->shape, (int64_t[GK_MAX_AXES]){0});
  if (!adds) {
    op_copy(&op, out, x);
    bool in_order = op.device->backend->is_host && !saved;
    if (!in_order) wins = last_picks(&op, axis, x->shape.size[axis], index);
    op_put(&op, in_order ? PUT_IN_ORDER : PUT_STORE, out, axis, "index", index, values, wins);
  } else if (!dtype_is_real(x->dtype)) {
    add_integers(&op, out, x, axis, index, values);
  } else if (op_copy(&op, out, x)) {
    op_scatter(&op, (grad_slot){out, .add = true}, axis, index, values, false);
  }
  place_slots made = {out, .index = index, .wins = wins, .axis = axis, .overwrites = !adds};
  return finish(&op, made, x, source.tensor, saved);
}

gk_status gk_scatter(gk_context *cx, const gk_tensor *x, int axis, const gk_tensor *index,
                     gk_operand source, gk_tensor **y, gk_saved **saved) {
  return scatter(cx, false, x, axis, index, source, y, saved);
}

gk_status gk_scatter_add(gk_context *cx, const gk_tensor *x, int axis, const gk_tensor *index,
                         gk_operand source, gk_tensor **y, gk_saved **saved) {
  return scatter(cx, true, x, axis, index, source, y, saved);
}

// The largest id plus one, and at least 1 so that a negative id is reported as such.
static int64_t count_classes(op_frame *op, const gk_tensor *ids) {
  int64_t largest = 0;
  if (OP_REQUIRE(op, gk_tensor_numel(ids) > 0, "ids is empty, so classes must be given") &&
      op_check(op, refuse_capture(op->cx, "one_hot without classes"))) {
    gk_tensor *found = op_temporary(op, ids->dtype, SCALAR_SHAPE);
    op_reduce(op, GK_MAX, ids, ALL_AXES, found, NULL);
    const gk_tensor *wide = op_as(op, found, GK_I64);
    if (wide) op_download(op, &largest, wide->data, sizeof largest);
  }
  return min64(max64(largest, 0), INT64_MAX - 1) + 1;
}

gk_status gk_one_hot(gk_context *cx, const gk_tensor *ids, int64_t classes, gk_dtype dtype,
                     gk_tensor **y) {
  op_frame op = op_begin(cx, "one_hot");
  if (!op_input(&op, "ids", ids, INDEX_TYPES) || !op_dtype(&op, "dtype", dtype, ALL_TYPES) ||
      !op_valid_shape(&op, (gk_shape){.rank = ids->shape.rank + 1}) ||
      !OP_REQUIRE(&op, classes > 0 || classes == -1, "classes must be at least 1, got %" PRId64,
                  classes)) {
    return op_end(&op);
  }
  int axis = ids->shape.rank;
  gk_shape shape = ids->shape;
  shape.size[shape.rank++] = 1;
  const gk_tensor *index = op_view(&op, op_contiguous(&op, ids), 0, shape, NULL);
  shape.size[axis] = classes > 0 ? classes : count_classes(&op, ids);
  gk_tensor *out = op_result(&op, "y", y, dtype, shape);
  op_fill(&op, out, gk_integer(0));
  op_put(&op, PUT_STORE, out, axis, "ids", index, constant(&op, dtype, gk_integer(1)), NULL);
  return op_end(&op);
}

// ---- Slices ----

// x has been declared.
static bool check_slices(op_frame *op, const gk_tensor *x, int *axis, const gk_tensor *index,
                         const gk_tensor *source) {
  if (!op_axis(op, x, axis) || !op_input(op, "index", index, INDEX_TYPES) ||
      !op_rank(op, "index", index, 1) || !check_source(op, x, source)) {
    return false;
  }
  gk_shape shape = x->shape;
  shape.size[*axis] = index->shape.size[0];
  return op_shape(op, "source", source, shape);
}

gk_status gk_index_add(gk_context *cx, const gk_tensor *x, int axis, const gk_tensor *index,
                       const gk_tensor *source, gk_tensor **y, gk_saved **saved) {
  op_frame op = op_begin(cx, "index_add");
  if (!op_arithmetic_input(&op, "x", x, ARITHMETIC_TYPES) ||
      !check_slices(&op, x, &axis, index, source)) {
    return op_end(&op);
  }
  gk_tensor *out = op_result(&op, "y", y, x->dtype, x->shape);
  if (!dtype_is_real(x->dtype) || gk_tensor_numel(x) == 0) {
    add_integers(&op, out, x, axis, op_slice_index(&op, x, axis, index), source);
  } else if (op_copy(&op, out, x)) {
    op_scatter_slices(&op, (grad_slot){out, .add = true}, axis, "index", index, source);
  }
  place_slots made = {out, .index = index, .axis = axis, .of_slices = true};
  return finish(&op, made, x, source, saved);
}

// `t`, or a copy if writing to `target` could change it.
static const gk_tensor *apart_from(op_frame *op, const gk_tensor *t, const gk_tensor *target) {
  if (!tensors_overlap(t, target)) return t;
  gk_tensor *copy = op_temporary(op, t->dtype, t->shape);
  return op_copy(op, copy, t) ? copy : NULL;
}

gk_status gk_index_copy(gk_context *cx, gk_tensor *target, int axis, const gk_tensor *index,
                        const gk_tensor *source) {
  op_frame op = op_begin(cx, "index_copy_");
  if (!op_target(&op, "the target", target, ALL_TYPES) ||
      !check_slices(&op, target, &axis, index, source) || gk_tensor_numel(source) == 0) {
    return op_end(&op);
  }
  const gk_tensor *wins = last_picks(&op, 0, target->shape.size[axis], index);
  if (wins) wins = op_slice_index(&op, target, axis, wins);
  const gk_tensor *ids = apart_from(&op, index, target);
  if (ids) ids = op_slice_index(&op, target, axis, ids);
  op_put(&op, PUT_STORE, target, axis, "index", ids, apart_from(&op, source, target), wins);
  return op_end(&op);
}
