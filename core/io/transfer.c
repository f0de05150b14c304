// Moving elements between a file and a tensor. What needs decoding, a cast or a trip to a GPU goes
// in chunks, so that the extra memory stays small however large the tensor is.
#include "io/stored.h"
#include "runtime/quantized.h"

#define CHUNK_ELEMENTS ((int64_t)1 << 20)

static void swap_bytes(unsigned char *data, int size, int64_t count) {
  for (unsigned char *element = data; element < data + count * size; element += size) {
    for (int low = 0, high = size - 1; low < high; low++, high--) {
      unsigned char byte = element[low];
      element[low] = element[high];
      element[high] = byte;
    }
  }
}

typedef struct {
  input_file *in;
  const stored_tensor *stored;
  void *raw, *decoded;  // host buffers of one chunk
} chunk_reader;

// Leaves `count` elements, from `first` on, in r->decoded.
static bool read_chunk(op_frame *op, const chunk_reader *r, int64_t first, int64_t count) {
  const stored_type *type = r->stored->type;
  int64_t offset = r->stored->begin + first * type->size;
  if (!input_read(op, r->in, offset, r->raw, (size_t)(count * type->size))) return false;
  if (r->stored->big_endian) swap_bytes(r->raw, type->size, count);
  return FILE_REQUIRE(op, r->in->path, !type->decode || type->decode(r->decoded, r->raw, count),
                      "%s%.200s holds an unsigned value of 2^63 or more, which does not fit i64",
                      *r->stored->name ? "tensor " : "the array", r->stored->name);
}

static bool read_in_chunks(op_frame *op, input_file *in, const stored_tensor *stored,
                           gk_tensor *target) {
  const stored_type *type = stored->type;
  int64_t total = gk_tensor_numel(target), most = min64(total, CHUNK_ELEMENTS);
  size_t size = gk_dtype_size(type->dtype);
  chunk_reader r = {in, stored, op_host_memory(op, (size_t)most, (size_t)type->size)};
  r.decoded = type->decode ? op_host_memory(op, (size_t)most, size) : r.raw;
  bool casts = target->dtype != type->dtype;
  gk_tensor *staged = casts ? op_temporary(op, type->dtype, SHAPE(most)) : NULL;
  for (int64_t first = 0; first < total; first += most) {
    int64_t count = min64(most, total - first);
    gk_tensor *part = op_view(op, target, first, SHAPE(count), NULL);
    if (!read_chunk(op, &r, first, count)) return false;
    OP_RUN(op, upload, (casts ? staged : part)->data, r.decoded, (size_t)count * size);
    if (casts) op_copy(op, part, op_view(op, staged, 0, SHAPE(count), NULL));
  }
  return op_ok(op);
}

static bool read_in_order(op_frame *op, input_file *in, const stored_tensor *stored,
                          gk_tensor *target) {
  if (!op_ok(op)) return false;
  bool is_direct = op->device->backend->is_host && target->dtype == stored->type->dtype &&
                   !stored->type->decode && !stored->big_endian;
  return is_direct ? input_read(op, in, stored->begin, target->data, tensor_bytes(target))
                   : read_in_chunks(op, in, stored, target);
}

bool read_elements(op_frame *op, input_file *in, const stored_tensor *stored, gk_tensor *target) {
  if (!op_ok(op) || !stored->column_major) return read_in_order(op, in, stored, target);
  gk_shape shape = stored->shape;
  gk_tensor *columns = op_temporary(op, target->dtype, SHAPE(shape_numel(shape)));
  int64_t stride[GK_MAX_AXES];
  for (int axis = 0; axis < shape.rank; axis++) stride[axis] = shape_product(shape, 0, axis);
  return read_in_order(op, in, stored, columns) &&
         op_copy(op, target, op_view(op, columns, 0, shape, stride));
}

static void write_packed(op_frame *op, output_file *out, const gk_tensor *t) {
  size_t total = tensor_bytes(t);
  if (op->device->backend->is_host) {
    output_write(op, out, t->data, total);
    return;
  }
  size_t most = (size_t)min64(gk_tensor_numel(t), CHUNK_ELEMENTS) * gk_dtype_size(t->dtype);
  void *buffer = op_host_memory(op, most, 1);
  for (size_t done = 0; done < total; done += most) {
    size_t bytes = total - done < most ? total - done : most;
    if (!op_download(op, buffer, (const char *)t->data + done, bytes)) return;
    output_write(op, out, buffer, bytes);
  }
}

// Each tensor has its own frame, since devices may differ and copies should not pile up.
bool write_elements(op_frame *op, output_file *out, const gk_tensor *t, gk_dtype dtype,
                    bool is_e2m1) {
  if (!op_ok(op)) return false;
  op_frame inner = op_begin(op->cx, op->name);
  op_input(&inner, "a tensor", t, ALL_TYPES);
  const gk_tensor *packed = op_as(&inner, t, dtype);
  if (packed && is_e2m1) {
    gk_tensor *codes = op_temporary(&inner, dtype, t->shape);
    packed = op_copy(&inner, codes, t) && op_reorder_codes(&inner, codes) ? codes : NULL;
  }
  if (packed) write_packed(&inner, out, packed);
  return op_check(op, op_end(&inner));
}
