#include "layout/sort.h"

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

static partition_args sizes_into(int32_t *both, const gk_tensor *sizes, int64_t rows) {
  return (partition_args){table_at(both, rows, sizes->shape.size[0]), sizes->data, sizes->dtype,
                          sizes->stride[0]};
}

// The CPU's kernel runs outside the frame, which belongs to a GPU and may be recording.
static bool partition_on_host(op_frame *op, const gk_tensor *sizes, int64_t rows, gk_tensor *both) {
  device *host = tensor_device(sizes);
  int32_t *staged = op_host_memory(op, tensor_bytes(both), 1);
  if (!staged) return false;
  partition_args args = sizes_into(staged, sizes, rows);
  host->queue->op = op->name;
  return op_check(op, host->backend->partition(host->queue, &args)) &&
         op_check(op, device_take_fault(host)) &&
         OP_RUN(op, upload, both->data, staged, tensor_bytes(both));
}

static bool needs_upload(const op_frame *op, const gk_tensor *t) {
  if (!t || !op->device || op->device->backend->is_host) return false;
  return tensor_device(t)->backend->is_host && tensor_device(t)->cx == op->cx;
}

bool op_partition(op_frame *op, const gk_tensor *sizes, int64_t rows, partition *out) {
  *out = (partition){0};
  bool on_host = needs_upload(op, sizes);
  bool declared = on_host ? op_dtype(op, "sizes", sizes->dtype, INDEX_TYPES)
                          : op_input(op, "sizes", sizes, INDEX_TYPES);
  if (!declared || !op_rank(op, "sizes", sizes, 1)) return false;
  int64_t count = sizes->shape.size[0];
  if (!check_table_size(op, rows, count) ||
      !OP_REQUIRE(op, count > 0 || rows == 0, "sizes add up to 0, but there are %" PRId64 " rows",
                  rows)) {
    return false;
  }
  gk_tensor *both = new_partition(op, count, out);
  if (!op_ok(op)) return false;
  if (on_host) return partition_on_host(op, sizes, rows, both);
  partition_args args = sizes_into(both->data, sizes, rows);
  return OP_RUN_ARGS(op, partition, &args);
}

bool op_sort(op_frame *op, const char *name, const gk_tensor *ids, int64_t count,
             int64_t per_source, sorted_ids *out) {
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
  gk_tensor *both = new_partition(op, count, &out->partition);
  out->offsets = out->partition.offsets;
  out->sizes = new_vector(op, count);
  out->ids = new_vector(op, rows);
  out->order = new_vector(op, rows);
  out->inverse = new_vector(op, rows);
  out->source = new_vector(op, rows);
  return OP_RUN(op, sort_ids, .table = table_at(both->data, rows, count), .name = name,
                .ids = in->data, .dtype = in->dtype,
                .per_source = (int32_t)max64(min64(per_source, rows), 1), .sizes = out->sizes->data,
                .sorted = out->ids->data, .order = out->order->data, .inverse = out->inverse->data,
                .source = out->source->data);
}
