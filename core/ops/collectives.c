// The collectives of gk/dist.h. None returns early after a failed check: the other ranks are
// waiting to hear of it.
#include "dist/transfer.h"
#include "runtime/quantized.h"

#define BUFFER_BYTES ((int64_t)64 << 20)

// "f32 [2, 3] on cuda"
#define KIND_FORMAT "%s %s on %s"
#define KIND(t, shape) \
  gk_dtype_name((t)->dtype), SHAPE_TEXT(shape), device_kind_name(tensor_device(t))

gk_status gk_dist_barrier(gk_context *cx) {
  op_frame op = op_begin(cx, "dist.barrier");
  if (op_check(&op, refuse_capture(cx, op.name))) op_check(&op, gk_sync(cx));
  op_agree(&op);
  return op_end(&op);
}

gk_status gk_dist_broadcast(gk_context *cx, gk_tensor *x, int root) {
  op_frame op = op_begin(cx, "dist.broadcast");
  const job *j = op_job(&op);
  if (j && op_target(&op, "x", x, MOVABLE_TYPES)) {
    OP_REQUIRE(&op, root >= 0 && root < j->place.size, "root must be from 0 to %d, got %d",
               j->place.size - 1, root);
  }
  if (OP_AGREE(&op, 0, KIND_FORMAT ", root %d", KIND(x, x->shape), root)) {
    x = op_words(&op, x);
    gk_tensor *packed = (gk_tensor *)op_contiguous(&op, x);
    if (op_broadcast(&op, packed, root) && packed != x) op_copy(&op, x, packed);
  }
  return op_end(&op);
}

// ---- all_reduce ----

// Neighbours in the list that travel together: in the buffer, or alone and as they lie.
typedef struct {
  int end;
  int64_t numel;
  bool is_packed;
} bucket;

static gk_dtype travelling_dtype(const gk_tensor *t) {
  return TYPE(t->dtype) & FLOAT_TYPES ? GK_F32 : t->dtype;
}

static bucket next_bucket(gk_tensor *const *tensors, int first, int count) {
  const gk_tensor *t = tensors[first];
  int64_t most = BUFFER_BYTES / (int64_t)gk_dtype_size(travelling_dtype(t));
  bucket b = {first + 1, gk_tensor_numel(t)};
  while (b.end < count && b.numel + gk_tensor_numel(tensors[b.end]) <= most) {
    b.numel += gk_tensor_numel(tensors[b.end++]);
  }
  b.is_packed = b.end > first + 1 || t->dtype != travelling_dtype(t) || !gk_tensor_is_contiguous(t);
  return b;
}

static void reduce_packed(op_frame *op, gk_tensor *const *tensors, int count, gk_tensor *buffer,
                          gk_reduction reduction) {
  gk_tensor **slots = op_host_memory(op, (size_t)count, sizeof(gk_tensor *));
  int64_t at = 0;
  for (int i = 0; i < count && slots; at += gk_tensor_numel(tensors[i++])) {
    slots[i] = op_view(op, buffer, at, tensors[i]->shape, NULL);
    op_copy(op, slots[i], tensors[i]);
  }
  if (!op_all_reduce(op, op_view(op, buffer, 0, SHAPE(at), NULL), reduction) || !slots) return;
  for (int i = 0; i < count; i++) op_copy(op, tensors[i], slots[i]);
}

static void reduce_all(op_frame *op, gk_tensor *const *tensors, int count, gk_reduction reduction) {
  gk_dtype dtype = travelling_dtype(tensors[0]);
  int64_t largest = 0, largest_packed = 0;
  bucket b;
  for (int first = 0; first < count; first = b.end) {
    b = next_bucket(tensors, first, count);
    largest = max64(largest, b.numel);
    if (b.is_packed) largest_packed = max64(largest_packed, b.numel);
  }
  gk_tensor *buffer = op_temporary(op, dtype, SHAPE(largest_packed));
  op_reserve_transfer(op, (size_t)largest * gk_dtype_size(dtype));
  for (int first = 0; first < count; first = b.end) {
    b = next_bucket(tensors, first, count);
    if (b.is_packed) {
      reduce_packed(op, tensors + first, b.end - first, buffer, reduction);
    } else {
      op_all_reduce(op, tensors[first], reduction);
    }
  }
}

// Returns a digest of the tensors' sizes, by which the ranks compare long lists.
static uint64_t check_reduction(op_frame *op, gk_tensor *const *tensors, int count,
                                gk_reduction reduction) {
  unsigned types = FLOAT_TYPES | TYPE(GK_F64) | (reduction == GK_MEAN ? 0 : INDEX_TYPES);
  uint64_t digest = 0;
  OP_REQUIRE(op, (unsigned)reduction <= GK_MIN, "reduction is %d, not sum, mean, max or min",
             (int)reduction);
  OP_REQUIRE(op, count >= 0, "the count of tensors is %d", count);
  OP_REQUIRE(op, tensors || count == 0, "the tensors are missing");
  for (int i = 0; i < count && op_ok(op) && op_target(op, "x", tensors[i], types); i++) {
    if (travelling_dtype(tensors[i]) != travelling_dtype(tensors[0])) {
      op_same_dtype(op, "the first tensor", tensors[0], "another", tensors[i]);
    }
    digest = digest * 1000003 + (uint64_t)gk_tensor_numel(tensors[i]);
  }
  return digest;
}

gk_status gk_dist_all_reduce(gk_context *cx, gk_tensor *const *tensors, int count,
                             gk_reduction reduce) {
  static const char *const names[] = {"sum", "mean", "max", "min"};
  op_frame op = op_begin(cx, "dist.all_reduce");
  uint64_t digest = check_reduction(&op, tensors, count, reduce);
  if (count == 0) {
    op_agree(&op);
  } else if (count == 1) {
    OP_AGREE(&op, 0, KIND_FORMAT ", %s", KIND(*tensors, (*tensors)->shape), names[reduce]);
  } else {
    OP_AGREE(&op, 0, KIND_FORMAT " and %d more with sizes #%" PRIx64 ", %s",
             KIND(*tensors, (*tensors)->shape), count - 1, digest, names[reduce]);
  }
  if (count > 0 && op_ok(&op)) {
    bool is_done = op_transport(&op) == TRANSPORT_LOCAL && op_ok(&op);
    if (!is_done) reduce_all(&op, tensors, count, reduce);
  }
  return op_end(&op);
}

// ---- all_gather and all_to_all ----

static bool agree_on_rows(op_frame *op, const gk_tensor *x) {
  if (x)
    return OP_AGREE(op, x->shape.size[0], "rows of " KIND_FORMAT,
                    KIND(x, shape_without(x->shape, 0)));
  op_agree(op);
  return false;
}

// The result for these rows from each rank.
static gk_tensor *result_for(op_frame *op, const gk_tensor *x, const int64_t *counts,
                             gk_tensor **y) {
  if (!op_ok(op)) return NULL;
  gk_shape shape = x->shape;
  shape.size[0] = 0;
  for (int rank = 0; rank < job_of(op->cx)->place.size; rank++) shape.size[0] += counts[rank];
  return op_result(op, "y", y, x->dtype, shape);
}

// The caller's array, or one of the frame's.
static int64_t *room_for_counts(op_frame *op, int64_t *received) {
  const job *j = op_job(op);
  return !j || received ? received : op_host_memory(op, (size_t)j->place.size, sizeof *received);
}

gk_status gk_dist_all_gather(gk_context *cx, const gk_tensor *x, gk_tensor **y, int64_t *received) {
  op_frame op = op_begin(cx, "dist.all_gather");
  received = room_for_counts(&op, received);
  if (op_input(&op, "x", x, ALL_TYPES) && x->shape.rank == 0)
    x = op_view(&op, x, 0, SHAPE(1), NULL);
  if (agree_on_rows(&op, x)) {
    for (int rank = 0; rank < job_of(cx)->place.size; rank++)
      received[rank] = job_of(cx)->heard[rank].rows;
    gk_tensor *out = result_for(&op, x, received, y);
    op_all_gather(&op, out, op_contiguous(&op, x), received);
  }
  return op_end(&op);
}

static void check_counts(op_frame *op, const gk_tensor *x, const int64_t *sent) {
  if (!OP_REQUIRE(op, x->shape.rank > 0, "x must have at least one axis, got shape []") ||
      !OP_REQUIRE(op, sent, "counts is missing")) {
    return;
  }
  int64_t rows = x->shape.size[0], total = 0;
  for (int rank = 0; rank < job_of(op->cx)->place.size; total += sent[rank++]) {
    if (!OP_REQUIRE(op, sent[rank] >= 0 && sent[rank] <= rows,
                    "counts holds %" PRId64 ", outside 0 .. %" PRId64, sent[rank], rows)) {
      return;
    }
  }
  OP_REQUIRE(op, total == rows, "counts add up to %" PRId64 ", but x has %" PRId64 " rows", total,
             rows);
}

gk_status gk_dist_all_to_all(gk_context *cx, const gk_tensor *x, const int64_t *sent, gk_tensor **y,
                             int64_t *received) {
  op_frame op = op_begin(cx, "dist.all_to_all");
  received = room_for_counts(&op, received);
  if (op_input(&op, "x", x, ALL_TYPES)) check_counts(&op, x, sent);
  if (agree_on_rows(&op, x) && op_trade_counts(&op, sent, received, 1)) {
    gk_tensor *out = result_for(&op, x, received, y);
    op_all_to_all(&op, out, op_contiguous(&op, x), sent, received);
  }
  return op_end(&op);
}
