// Merging the results of attention over disjoint sets of keys.
#include "ops/attention/pass.h"

// ---- Describing tensors. Up to four axes are used in place, and more are made contiguous. ----

static bool has_own_strides(const gk_tensor *t) {
  return t->shape.rank <= 4;
}

static merge_attention_args sizes_of(const gk_tensor *y, int count) {
  gk_shape shape = y->shape;
  int32_t queries = (int32_t)shape_product(shape, 0, shape.rank - 1);
  bool is_stack = has_own_strides(y) && shape.rank >= 3;
  return (merge_attention_args){.dtype = y->dtype,
                                .queries = queries,
                                .heads = is_stack ? (int32_t)shape.size[shape.rank - 3] : 1,
                                .rows = is_stack ? (int32_t)shape.size[shape.rank - 2] : queries,
                                .dim = shape.size[shape.rank - 1],
                                .count = count};
}

static head_stack rows_of(const gk_tensor *t) {
  if (!t) return (head_stack){0};
  int last = t->shape.rank - 1;
  if (!has_own_strides(t)) return (head_stack){t->data, .row_stride = t->shape.size[last]};
  return (head_stack){t->data, last >= 3 ? t->stride[last - 3] : 0,
                      last >= 2 ? t->stride[last - 2] : 0, last >= 1 ? t->stride[last - 1] : 0};
}

static head_stack read_rows(op_frame *op, const gk_tensor *t) {
  bool in_place = has_own_strides(t) && t->stride[t->shape.rank - 1] == 1;
  return rows_of(in_place ? t : op_contiguous(op, t));
}

static head_stack write_rows(op_frame *op, gk_tensor *t, const gk_tensor *model) {
  if (t && has_own_strides(t)) op_order_like(op, t, model);
  return rows_of(t);
}

static merge_part read_part(op_frame *op, const gk_tensor *y, const gk_tensor *lse) {
  head_stack rows = read_rows(op, y);
  return (merge_part){rows, data_or_null(op_as(op, lse, GK_F32))};
}

static void set_parts(op_frame *op, merge_attention_args *a, const merge_part *parts) {
  int64_t first = min64(a->count, INLINE_MERGE_PARTS);
  memcpy(a->first_parts, parts, (size_t)first * sizeof *parts);
  if (a->count == first) return;
  size_t bytes = (size_t)(a->count - first) * sizeof *parts;
  gk_tensor *later = op_temporary(op, GK_U8, SHAPE((int64_t)bytes));
  OP_RUN(op, upload, later->data, parts + first, bytes);
  a->later_parts = data_or_null(later);
}

// ---- Backward ----

typedef struct {
  const gk_tensor *dy, *dlse, *lse;
  int count;
  struct merge_input {
    grad_slot grad;
    const gk_tensor *tensor;
  } inputs[];  // the ys, then the lses
} merge_slots;

static void merge_backward(op_frame *op, void *state) {
  const merge_slots *slots = state;
  merge_attention_args a = sizes_of(slots->inputs[0].tensor, slots->count);
  merge_part *parts = op_host_memory(op, (size_t)a.count, sizeof *parts);
  gk_tensor **dlses = op_host_memory(op, (size_t)a.count, sizeof(gk_tensor *));
  if (!dlses || a.queries == 0) return;
  for (int n = 0; n < a.count; n++) {
    const struct merge_input *y = &slots->inputs[n], *lse = y + a.count;
    parts[n] = read_part(op, y->tensor, lse->tensor);
    parts[n].dy = write_rows(op, y->grad.tensor, y->tensor);
    dlses[n] = f32_gradient(op, &lse->grad);
    parts[n].dlse = data_or_null(dlses[n]);
    a.wants_dlse |= lse->grad.tensor != NULL;
  }
  a.dy = read_rows(op, slots->dy);
  a.dlse = data_or_null(op_contiguous(op, slots->dlse));
  set_parts(op, &a, parts);
  OP_RUN_ARGS(op, merge_attention_backward, &a);
  for (int n = 0; n < a.count; n++)
    deliver_gradient(op, &slots->inputs[a.count + n].grad, dlses[n]);
}

// ---- Forward ----

static bool check_parts(op_frame *op, const gk_tensor *const *ys, const gk_tensor *const *lses,
                        int count) {
  const char *first = "the first of ys", *other = "each of ys", *lse = "each of lses";
  if (!OP_REQUIRE(op, count > 0 && count <= INT32_MAX / 2, "there must be 1 to %d parts, got %d",
                  INT32_MAX / 2, count) ||
      !OP_REQUIRE(op, ys, "ys is missing") || !OP_REQUIRE(op, lses, "lses is missing") ||
      !op_input(op, first, ys[0], FLOAT_TYPES) ||
      !OP_REQUIRE(op, ys[0]->shape.rank > 0, "ys must have at least 1 axis, got 0")) {
    return false;
  }
  gk_shape shape = ys[0]->shape, rows = shape_without(shape, shape.rank - 1);
  for (int n = 0; n < count; n++) {
    if (!op_input(op, other, ys[n], FLOAT_TYPES) ||
        !op_same_dtype(op, first, ys[0], "another", ys[n]) || !op_shape(op, other, ys[n], shape) ||
        !op_input(op, lse, lses[n], FLOAT_TYPES) || !op_shape(op, lse, lses[n], rows)) {
      return false;
    }
  }
  return OP_REQUIRE(op, shape_numel(rows) <= INT32_MAX,
                    "lses are %s, but there may be at most %d queries", SHAPE_TEXT(rows),
                    INT32_MAX);
}

gk_status gk_merge_attention(gk_context *cx, const gk_tensor *const *ys,
                             const gk_tensor *const *lses, int count, gk_tensor **y,
                             gk_saved **saved) {
  op_frame op = op_begin(cx, "merge_attention");
  if (!check_parts(&op, ys, lses, count)) return op_end(&op);
  merge_attention_args a = sizes_of(ys[0], count);
  gk_tensor *out = op_result(&op, "y", y, a.dtype, ys[0]->shape);
  gk_tensor *lse = op_temporary(&op, GK_F32, lses[0]->shape);
  merge_part *parts = op_host_memory(&op, (size_t)count, sizeof *parts);
  if (!parts) return op_end(&op);
  if (a.queries > 0) {
    for (int n = 0; n < count; n++) parts[n] = read_part(&op, ys[n], lses[n]);
    a.y = write_rows(&op, out, ys[0]);
    a.lse = lse->data;
    set_parts(&op, &a, parts);
    OP_RUN_ARGS(&op, merge_attention, &a);
  }

  size_t size = sizeof(merge_slots) + 2 * (size_t)count * sizeof(struct merge_input);
  merge_slots *slots = op_save(&op, saved, merge_backward, size);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_optional_result(&op, &slots->dlse, "dlse", lse);
    save_report(&op, &slots->lse, "lse", lse);
    slots->count = count;
    for (int n = 0; n < 2 * count; n++) {
      const char *name = n < count ? "one of ys" : "one of lses";
      const gk_tensor *t = n < count ? ys[n] : lses[n - count];
      save_gradient(&op, &slots->inputs[n].grad, name, t);
      save_tensor(&op, &slots->inputs[n].tensor, name, t);
    }
  }
  return op_end(&op);
}
