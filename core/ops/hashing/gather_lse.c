// The hashing loss. Its derivatives do not depend on dy, so the forward pass keeps them, and
// neither x nor the codes.
#include <float.h>

#include "ops/saved.h"

typedef struct {
  const gk_tensor *dy;
  grad_slot dx;
  const gk_tensor *bit_grads;
} gather_lse_slots;

static void gather_lse_backward(op_frame *op, void *state) {
  const gather_lse_slots *slots = state;
  const gk_tensor *bit_grads = slots->bit_grads, *dy = slots->dy;
  if (!slots->dx.tensor) return;
  OP_RUN(op, gather_lse_backward, .rows = bit_grads->shape.size[0],
         .bits = (int)bit_grads->shape.size[1], .bit_grads = bit_grads->data, .dy = dy->data,
         .dy_stride = dy->stride[0], .dtype = slots->dx.tensor->dtype,
         .dx = slots->dx.tensor->data);
}

#define WORD_BITS 32

// The elements in each of a list's label sets.
static int64_t set_elements(const gk_tensor *sets) {
  return sets->shape.rank == 2 ? sets->shape.size[1] : 1;
}

static int element_words(const gk_tensor *sets) {
  return sets->dtype == GK_I64 ? 2 : 1;
}

static int set_words(const gk_tensor *sets) {
  return (int)set_elements(sets) * element_words(sets);
}

static bool check_labels(op_frame *op, const char *name, const gk_tensor *labels, int64_t count,
                         bool are_sets) {
  if (!op_input(op, name, labels, INDEX_TYPES)) return false;
  if (!are_sets) return op_shape(op, name, labels, (gk_shape){1, {count}});
  gk_shape shape = labels->shape;
  int most = MAX_SET_WORDS / element_words(labels);
  return OP_REQUIRE(op, (shape.rank == 1 || shape.rank == 2) && shape.size[0] == count,
                    "%s must have shape [%" PRId64 "] or [%" PRId64 ", W], got %s", name, count,
                    count, SHAPE_TEXT(shape)) &&
         OP_REQUIRE(op, set_elements(labels) >= 1 && set_elements(labels) <= most,
                    "%s must be masks of at most %d bits, in 1 to %d elements of %s, got shape %s",
                    name, MAX_SET_WORDS * WORD_BITS, most, gk_dtype_name(labels->dtype),
                    SHAPE_TEXT(shape));
}

// The words that both lists of sets have for the kernel. An odd number of i32 has no equal in i64,
// so that case alone may differ. An empty list, which Lua writes as {}, fits any other.
static int common_words(op_frame *op, const gk_tensor *a, const gk_tensor *b) {
  int words = set_words(a), other = set_words(b);
  bool fits = words == other || (a->dtype != b->dtype && (words + 1) / 2 == (other + 1) / 2);
  OP_REQUIRE(op, fits || a->shape.size[0] == 0 || b->shape.size[0] == 0,
             "x_labels and code_labels must be masks of the same width, got %d bits (%s %s) and %d "
             "bits (%s %s)",
             words * WORD_BITS, gk_dtype_name(a->dtype), SHAPE_TEXT(a->shape), other * WORD_BITS,
             gk_dtype_name(b->dtype), SHAPE_TEXT(b->shape));
  return words > other ? words : other;
}

static bool check_arguments(op_frame *op, const gk_tensor *x, const gk_tensor *codes,
                            const gk_tensor *x_labels, const gk_tensor *code_labels, double scale,
                            bool are_sets) {
  return op_input(op, "x", x, FLOAT_TYPES) &&
         OP_REQUIRE(op,
                    x->shape.rank == 3 && x->shape.size[1] >= 1 &&
                        x->shape.size[1] <= MAX_CODE_BITS && x->shape.size[2] == 2,
                    "x must be [rows, bits, 2] with 1 to %d bits, got shape %s", MAX_CODE_BITS,
                    SHAPE_TEXT(x->shape)) &&
         op_input(op, "codes", codes, INDEX_TYPES) && op_rank(op, "codes", codes, 1) &&
         OP_REQUIRE(op, codes->shape.size[0] <= INT32_MAX,
                    "codes must be fewer than 2^31, got %" PRId64, codes->shape.size[0]) &&
         check_labels(op, "x_labels", x_labels, x->shape.size[0], are_sets) &&
         check_labels(op, "code_labels", code_labels, codes->shape.size[0], are_sets) &&
         OP_REQUIRE(op, fabs(scale) <= FLT_MAX, "scale must be finite in f32, got %g", scale);
}

static integer_list list_of(op_frame *op, const gk_tensor *t) {
  const gk_tensor *packed = op_contiguous(op, t);
  return (integer_list){packed ? packed->data : NULL, t->dtype};
}

// Plain labels if `words` is 0. Otherwise sets, of which i32 ones may need a last word of zeros.
static integer_list labels_of(op_frame *op, const gk_tensor *labels, int words) {
  if (words == 0 || set_words(labels) == words) return list_of(op, labels);
  gk_tensor *padded = op_temporary(op, GK_I32, (gk_shape){2, {labels->shape.size[0], words}});
  op_fill(op, padded, (gk_scalar){0});
  op_copy(op, op_view(op, padded, 0, labels->shape, (int64_t[]){words, 1}), labels);
  return (integer_list){padded ? padded->data : NULL, GK_I32};
}

gk_status gk_gather_lse_with_sized(gk_context *cx, const gk_tensor *x, const gk_tensor *codes,
                                   const gk_tensor *x_labels, const gk_tensor *code_labels,
                                   double scale, bool use_count,
                                   const gk_gather_lse_options *options, gk_tensor **loss,
                                   gk_saved **saved, size_t options_size) {
  op_frame op = op_begin(cx, "gather_lse");
  bool are_sets = OP_OPTIONS(&op, gk_gather_lse_options, options, options_size).label_sets;
  if (!check_arguments(&op, x, codes, x_labels, code_labels, scale, are_sets)) return op_end(&op);
  int words = are_sets ? common_words(&op, x_labels, code_labels) : 0;
  int64_t rows = x->shape.size[0], bits = x->shape.size[1], columns = codes->shape.size[0];
  gk_tensor *out = op_result(&op, "loss", loss, GK_F32, (gk_shape){1, {rows}});
  gk_tensor *bit_grads = saved ? op_temporary(&op, GK_F32, shape_without(x->shape, 2)) : NULL;
  if (rows == 0 || columns == 0) {
    op_fill(&op, out, (gk_scalar){0});
    if (bit_grads) op_fill(&op, bit_grads, (gk_scalar){0});
  } else {
    const gk_tensor *values = op_contiguous(&op, x);
    integer_list code_list = list_of(&op, codes), of_rows = labels_of(&op, x_labels, words);
    integer_list of_codes = labels_of(&op, code_labels, words);
    OP_RUN(&op, gather_lse, .rows = rows, .columns = columns, .bits = (int)bits, .dtype = x->dtype,
           .x = values->data, .codes = code_list, .row_labels = of_rows, .code_labels = of_codes,
           .scale = scale, .use_count = use_count, .loss = out->data,
           .bit_grads = bit_grads ? bit_grads->data : NULL, .set_words = words);
  }
  gather_lse_slots *slots = op_save(&op, saved, gather_lse_backward, sizeof *slots);
  if (slots) {
    save_result(&op, &slots->dy, out);
    save_gradient(&op, &slots->dx, "x", x);
    save_f32_support(&op, F32_GRADIENTS_AND_DY);
    save_tensor(&op, &slots->bit_grads, "the gradients of the bits", bit_grads);
  }
  return op_end(&op);
}

gk_status gk_gather_lse(gk_context *cx, const gk_tensor *x, const gk_tensor *codes,
                        const gk_tensor *x_labels, const gk_tensor *code_labels, double scale,
                        bool use_count, gk_tensor **loss, gk_saved **saved) {
  return gk_gather_lse_with(cx, x, codes, x_labels, code_labels, scale, use_count, NULL, loss,
                            saved);
}
