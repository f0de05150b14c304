#include "layout/sort.h"

// Up to here, counting the ids of each group costs less than comparing ids.
#define GROUPS_PER_ID 64

static bool check_table_size(op_frame *op, int64_t rows, int64_t count) {
  return OP_REQUIRE(op, rows <= INT32_MAX, "at most %d rows can be grouped, got %" PRId64,
                    INT32_MAX, rows) &&
         OP_REQUIRE(op, count <= INT32_MAX, "there can be at most %d groups, got %" PRId64,
                    INT32_MAX, count);
}

static gk_tensor *new_vector(op_frame *op, int64_t length) {
  return op_temporary(op, GK_I32, SHAPE(length));
}

// Both of a partition's tensors lie in the one that is returned, so that one upload fills them.
static gk_tensor *new_partition(op_frame *op, int64_t count, partition *out) {
  gk_tensor *both = new_vector(op, 2 * count + 1);
  out->offsets = op_view(op, both, 0, SHAPE(count + 1), NULL);
  out->by_size = op_view(op, both, count + 1, SHAPE(count), NULL);
  return both;
}

static group_table table_at(int32_t *both, int64_t rows, int64_t count) {
  return (group_table){rows, count, both, both + count + 1};
}

// The CPU's kernel runs outside the frame, which may belong to a GPU that is recording.
static bool partition_on_host(op_frame *op, partition_args sizes, gk_tensor *both) {
  device *host;
  int32_t *staged = op_host_memory(op, tensor_bytes(both), 1);
  if (!staged || !op_check(op, context_device(op->cx, (gk_device){GK_CPU, 0}, &host))) return false;
  sizes.table = table_at(staged, sizes.table.rows, sizes.table.count);
  host->queue->op = op->name;
  return op_check(op, host->backend->partition(host->queue, &sizes)) &&
         op_check(op, device_take_fault(host)) &&
         OP_RUN(op, upload, both->data, staged, tensor_bytes(both));
}

// `sizes` lacks the table's arrays.
static bool make_partition(op_frame *op, partition_args sizes, bool on_host, partition *out) {
  int64_t rows = sizes.table.rows, count = sizes.table.count;
  if (!check_table_size(op, rows, count) ||
      !OP_REQUIRE(op, count > 0 || rows == 0, "sizes add up to 0, but there are %" PRId64 " rows",
                  rows)) {
    return false;
  }
  gk_tensor *both = new_partition(op, count, out);
  if (!op_ok(op)) return false;
  if (on_host) return partition_on_host(op, sizes, both);
  sizes.table = table_at(both->data, rows, count);
  return OP_RUN_ARGS(op, partition, &sizes);
}

static bool needs_upload(const op_frame *op, const gk_tensor *t) {
  if (!t || !op->device || op->device->backend->is_host) return false;
  return tensor_device(t)->backend->is_host && tensor_device(t)->cx == op->cx;
}

bool op_partition(op_frame *op, const gk_tensor *sizes, int64_t rows, partition *out) {
  *out = (partition){0};
  bool on_host = needs_upload(op, sizes);
  if (on_host && op->cx->recording) {
    return op_fail(op, GK_ERROR_CAPTURE, "sizes in a tensor on the cpu cannot be captured");
  }
  bool declared = on_host ? op_dtype(op, "sizes", sizes->dtype, INDEX_TYPES)
                          : op_input(op, "sizes", sizes, INDEX_TYPES);
  if (!declared || !op_rank(op, "sizes", sizes, 1)) return false;
  partition_args args = {{rows, sizes->shape.size[0]}, sizes->data, sizes->dtype, sizes->stride[0]};
  return make_partition(op, args, on_host, out);
}

bool op_partition_array(op_frame *op, const int64_t *sizes, int64_t count, int64_t rows,
                        partition *out) {
  *out = (partition){0};
  return make_partition(op, (partition_args){{rows, count}, sizes, GK_I64, 1}, true, out);
}

typedef enum { SORT_WHOLE, SORT_PARTIAL, SORT_FEW } sort_kind;

static bool sort(op_frame *op, const char *name, const gk_tensor *ids, int64_t count,
                 int64_t per_source, sort_kind kind, sorted_ids *out) {
  *out = (sorted_ids){0};
  if (!op_ok(op)) return false;
  int64_t rows = gk_tensor_numel(ids);
  if (!check_table_size(op, rows, count) ||
      !OP_REQUIRE(op, count > 0 || rows == 0,
                  "%s has shape %s, but there is nothing to choose from", name,
                  SHAPE_TEXT(ids->shape))) {
    return false;
  }
  const gk_tensor *in = op_contiguous(op, ids);
  gk_tensor *both = NULL;
  if (kind != SORT_FEW || count <= max64(MAX_RANKED_GROUPS, GROUPS_PER_ID * rows)) {
    both = new_partition(op, count, &out->partition);
    out->offsets = out->partition.offsets;
    out->sizes = new_vector(op, count);
  }
  out->ids = new_vector(op, rows);
  out->order = new_vector(op, rows);
  out->inverse = new_vector(op, rows);
  out->source = new_vector(op, rows);
  group_table table = both ? table_at(both->data, rows, count) : (group_table){rows, count};
  table.ends_with_none = kind == SORT_PARTIAL;
  return OP_RUN(op, sort_ids, .table = table, .name = name, .ids = in->data, .dtype = in->dtype,
                .per_source = (int32_t)max64(min64(per_source, rows), 1),
                .sizes = data_or_null(out->sizes), .sorted = out->ids->data,
                .order = out->order->data, .inverse = out->inverse->data,
                .source = out->source->data);
}

bool op_sort(op_frame *op, const char *name, const gk_tensor *ids, int64_t count,
             int64_t per_source, sorted_ids *out) {
  return sort(op, name, ids, count, per_source, SORT_WHOLE, out);
}

bool op_sort_partial(op_frame *op, const char *name, const gk_tensor *ids, int64_t count,
                     int64_t per_source, sorted_ids *out) {
  if (!sort(op, name, ids, count + 1, per_source, SORT_PARTIAL, out)) return false;
  out->offsets = out->partition.offsets = op_view(op, out->offsets, 0, SHAPE(count + 1), NULL);
  out->partition.by_size = op_view(op, out->partition.by_size, 0, SHAPE(count), NULL);
  out->sizes = op_view(op, out->sizes, 0, SHAPE(count), NULL);
  return op_ok(op);
}

bool op_sort_few(op_frame *op, const char *name, const gk_tensor *ids, int64_t count,
                 sorted_ids *out) {
  return sort(op, name, ids, count, 1, SORT_FEW, out);
}
