// Making, sharing and inspecting tensors.
#include "runtime/tensor.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/quantized.h"

const char *gk_dtype_name(gk_dtype dtype) {
#define ROW(listed, name, ...) [listed] = #name,
  static const char *const names[] = {ALL_DTYPES(ROW) QUANTIZED_DTYPES(ROW)};
#undef ROW
  return (unsigned)dtype < sizeof names / sizeof *names ? names[dtype] : NULL;
}

bool gk_dtype_is_quantized(gk_dtype dtype) {
  return dtype_is_quantized(dtype);
}

size_t gk_dtype_size(gk_dtype dtype) {
  return gk_dtype_name(dtype) ? (size_t)dtype_size(dtype) : 1;
}

// A block for `what`, poisoned if memory is checked. On NULL, the context has a message.
static block *device_allocate(device *dev, const char *what, gk_allocation request,
                              memory_use use) {
  char why[WHY_SIZE];
  block *b = device_take(dev, request, use, why);
  if (!b) {
    context_fail(dev->cx, GK_ERROR_MEMORY, "%s: %s", what, why);
  } else if (dev->allocator.check == CHECK_GUARDS) {
    dev->backend->enter(dev->queue);
    dev->backend->poison(dev->queue, &(poison_args){b->data, b->bytes});
    dev->backend->leave(dev->queue);
  }
  return b;
}

void storage_retain(storage *s) {
  atomic_fetch_add_explicit(&s->references, 1, memory_order_relaxed);
}

void storage_release(storage *s) {
  if (atomic_fetch_sub(&s->references, 1) > 1) return;
  device *dev = s->device;
  if (s->block) allocator_give(&dev->allocator, s->block);
  if (s->lent_bytes > 0) dev->cx->lent_bytes -= s->lent_bytes;
  if (s->release) s->release(s->owner);
  free(s);
  context_release(dev->cx);
}

void tensor_set_contiguous_strides(gk_tensor *t) {
  int64_t stride = 1;
  for (int axis = t->shape.rank - 1; axis >= 0; axis--) {
    t->stride[axis] = stride;
    stride *= max64(t->shape.size[axis], 1);
  }
}

gk_tensor *tensor_over(device *dev, const char *what, gk_dtype dtype, gk_shape shape, void *data) {
  storage *s = malloc(sizeof *s);
  gk_tensor *t = malloc(sizeof *t);
  if (!s || !t) {
    free(s);
    free(t);
    context_fail(dev->cx, GK_ERROR_MEMORY, "%s: out of host memory", what);
    return NULL;
  }
  context_retain(dev->cx);
  *s = (storage){.references = 1, .device = dev};
  *t = (gk_tensor){.references = 1, .storage = s, .data = data, .dtype = dtype, .shape = shape};
  tensor_set_contiguous_strides(t);
  return t;
}

static size_t bytes_of(gk_dtype dtype, gk_shape shape) {
  if (dtype_is_quantized(dtype)) return quantized_bytes(dtype, shape);
  return (size_t)shape_numel(shape) * gk_dtype_size(dtype);
}

gk_tensor *tensor_new(device *dev, const char *what, gk_dtype dtype, gk_shape shape,
                      memory_use use) {
  gk_allocation request = {bytes_of(dtype, shape), .dtype = dtype};
  if (!dtype_is_quantized(dtype)) request.shape = &shape;
  block *b = device_allocate(dev, what, request, use);
  if (!b) return NULL;
  gk_tensor *t = tensor_over(dev, what, dtype, shape, b->data);
  if (t) {
    t->storage->block = b;
    b->version = &t->storage->version;
  } else {
    allocator_give(&dev->allocator, b);
  }
  return t;
}

gk_tensor *tensor_view(const gk_tensor *layout) {
  gk_tensor *t = malloc(sizeof *t);
  if (!t) return NULL;
  *t = (gk_tensor){.references = 1,
                   .storage = layout->storage,
                   .data = layout->data,
                   .dtype = layout->dtype,
                   .shape = layout->shape};
  memcpy(t->stride, layout->stride, sizeof t->stride);
  storage_retain(t->storage);
  return t;
}

gk_tensor *gk_tensor_retain(const gk_tensor *t) {
  gk_tensor *shared = (gk_tensor *)t;
  if (shared) atomic_fetch_add_explicit(&shared->references, 1, memory_order_relaxed);
  return shared;
}

void gk_tensor_release(gk_tensor *t) {
  if (!t || atomic_fetch_sub(&t->references, 1) > 1) return;
  storage_release(t->storage);
  free(t);
}

gk_context *gk_tensor_context(const gk_tensor *t) {
  return tensor_device(t)->cx;
}

gk_dtype gk_tensor_dtype(const gk_tensor *t) {
  return t->dtype;
}

gk_device gk_tensor_device(const gk_tensor *t) {
  return tensor_device(t)->id;
}

const gk_shape *gk_tensor_shape(const gk_tensor *t) {
  return &t->shape;
}

const int64_t *gk_tensor_strides(const gk_tensor *t) {
  return t->stride;
}

int64_t gk_tensor_numel(const gk_tensor *t) {
  return shape_numel(t->shape);
}

void *gk_tensor_data(const gk_tensor *t) {
  return t->data;
}

size_t tensor_bytes(const gk_tensor *t) {
  return bytes_of(t->dtype, t->shape);
}

size_t gk_tensor_nbytes(const gk_tensor *t) {
  return tensor_bytes(t);
}

bool gk_tensor_is_contiguous(const gk_tensor *t) {
  int64_t expected = 1;
  bool in_order = true;
  for (int axis = t->shape.rank - 1; axis >= 0; axis--) {
    if (t->shape.size[axis] != 1 && t->stride[axis] != expected) in_order = false;
    expected *= t->shape.size[axis];
  }
  return in_order || expected == 0;
}

bool tensor_repeats(const gk_tensor *t) {
  for (int axis = 0; axis < t->shape.rank; axis++) {
    if (t->stride[axis] == 0 && t->shape.size[axis] > 1) return gk_tensor_numel(t) > 0;
  }
  return false;
}

size_t tensor_span(const gk_tensor *t) {
  if (gk_tensor_numel(t) == 0) return 0;
  if (dtype_is_quantized(t->dtype)) return tensor_bytes(t);
  int64_t last = 0;
  for (int axis = 0; axis < t->shape.rank; axis++) {
    last += (t->shape.size[axis] - 1) * t->stride[axis];
  }
  return (size_t)(last + 1) * gk_dtype_size(t->dtype);
}

// The host may lend the same memory twice, or lend back what gk has allocated.
static bool may_share_memory(const storage *a, const storage *b) {
  return a == b || ((!a->block || !b->block) && a->device == b->device);
}

bool tensors_overlap(const gk_tensor *a, const gk_tensor *b) {
  if (!may_share_memory(a->storage, b->storage)) return false;
  if (gk_tensor_numel(a) == 0 || gk_tensor_numel(b) == 0) return false;
  uintptr_t first_a = (uintptr_t)a->data, first_b = (uintptr_t)b->data;
  return first_a < first_b + tensor_span(b) && first_b < first_a + tensor_span(a);
}

bool tensors_coincide(const gk_tensor *a, const gk_tensor *b) {
  return a->data == b->data && a->dtype == b->dtype && shape_equal(a->shape, b->shape) &&
         memcmp(a->stride, b->stride, (size_t)a->shape.rank * sizeof *a->stride) == 0;
}
