// The op frame's ownership of tensors and memory, and its calls into the back end.
#include "runtime/op.h"

#include <stdalign.h>
#include <stdlib.h>

#include "runtime/quantized.h"

struct host_memory {
  struct host_memory *next;
  alignas(max_align_t) char bytes[];
};

static bool is_owned(frame_role role) {
  return role == ROLE_TEMPORARY || role == ROLE_RESULT;
}

void *op_host_memory(op_frame *op, size_t count, size_t item_size) {
  if (!op_ok(op)) return NULL;
  size_t bytes;
  bool fits = !__builtin_mul_overflow(count, item_size, &bytes) && bytes <= MAX_ALLOCATION;
  struct host_memory *memory = fits ? calloc(1, sizeof *memory + bytes) : NULL;
  if (!memory) {
    op_fail(op, GK_ERROR_MEMORY, "out of host memory");
    return NULL;
  }
  memory->next = op->host;
  op->host = memory;
  return memory->bytes;
}

static bool make_room(op_frame *op) {
  if (op->count < op->capacity) return true;
  tracked_tensor *larger = op_host_memory(op, 2 * (size_t)op->capacity, sizeof *larger);
  if (!larger) return false;
  memcpy(larger, op_tracked(op), (size_t)op->count * sizeof *larger);
  op->spilled = larger;
  op->capacity *= 2;
  return true;
}

// Adds `t` to the frame and returns it. After a failure it returns NULL, and releases `t` if the
// frame was to own it.
static gk_tensor *track(op_frame *op, frame_role role, gk_tensor *t, gk_tensor **slot) {
  if (op_ok(op) && t && make_room(op)) {
    op_tracked(op)[op->count++] = (tracked_tensor){role, t, slot};
    return t;
  }
  if (is_owned(role)) gk_tensor_release(t);
  return NULL;
}

// While a graph is recorded, only its device may be used: a replay would leave out other work.
static bool use_device(op_frame *op, device *dev, const char *source) {
  const gk_graph *graph = op->cx->recording;
  op->device = dev;
  op->device_source = source;
  if (dev->is_lent_stream && !op_check(op, follow_host_capture(dev))) return false;
  return !graph || graph_device(graph) == dev ||
         op_fail(op, GK_ERROR_CAPTURE, "work on %s cannot be captured in a graph of %s",
                 gk_device_name(dev->id), gk_device_name(graph_device(graph)->id));
}

bool op_device(op_frame *op, gk_device id) {
  device *dev;
  return op_ok(op) && op_check(op, context_device(op->cx, id, &dev)) &&
         use_device(op, dev, "the result");
}

static bool admit(op_frame *op, const char *name, const gk_tensor *t, unsigned types,
                  bool written) {
  if (!OP_REQUIRE(op, t, "%s is missing", name)) return false;
  device *dev = tensor_device(t);
  return OP_REQUIRE(op, dev->cx == op->cx, "%s belongs to another context", name) &&
         (op->device || use_device(op, dev, name)) &&
         OP_REQUIRE(op, dev == op->device, "%s is on %s, but %s is on %s", op->device_source,
                    gk_device_name(op->device->id), name, gk_device_name(dev->id)) &&
         (types & QUANTIZED_TYPES || op_plain(op, name, t)) &&
         op_dtype(op, name, t->dtype, types) &&
         OP_REQUIRE(op, !written || !t->storage->read_only, "%s is read-only", name) &&
         OP_REQUIRE(op, !written || !tensor_is_shared(t),
                    "%s is read-only while another context shares it", name) &&
         OP_REQUIRE(op, !written || !tensor_repeats(t),
                    "%s is an expanded view, which cannot be written to", name) &&
         (retain_for_graph(t->storage, written) ||
          op_fail(op, GK_ERROR_MEMORY, "out of host memory"));
}

bool op_declare(op_frame *op, const char *name, const gk_tensor *t, unsigned types) {
  return admit(op, name, t, types, false) && track(op, ROLE_INPUT, (gk_tensor *)t, NULL);
}

bool op_target(op_frame *op, const char *name, gk_tensor *t, unsigned types) {
  return admit(op, name, t, types, true) && track(op, ROLE_TARGET, t, NULL);
}

static gk_tensor *allocate(op_frame *op, gk_dtype dtype, gk_shape shape, memory_use use) {
  if (!op_valid_shape(op, shape)) return NULL;
  if (dtype_is_quantized(dtype) && !op_quantized_shape(op, "the result", dtype, shape)) return NULL;
  gk_tensor *t = tensor_new(op->device, op->name, dtype, shape, use);
  if (!t) op->status = GK_ERROR_MEMORY;
  return t;
}

gk_tensor *op_temporary(op_frame *op, gk_dtype dtype, gk_shape shape) {
  return track(op, ROLE_TEMPORARY, allocate(op, dtype, shape, FOR_TEMPORARY), NULL);
}

gk_tensor *op_lasting(op_frame *op, gk_dtype dtype, gk_shape shape) {
  return track(op, ROLE_TEMPORARY, allocate(op, dtype, shape, FOR_CACHE), NULL);
}

gk_tensor *op_adopt(op_frame *op, gk_tensor *t) {
  return track(op, ROLE_TEMPORARY, t, NULL);
}

gk_tensor *op_result(op_frame *op, const char *name, gk_tensor **slot, gk_dtype dtype,
                     gk_shape shape) {
  if (!OP_REQUIRE(op, slot, "%s has nowhere to go", name)) return NULL;
  gk_tensor *destination = *slot;
  if (destination) {
    bool direct = gk_tensor_is_contiguous(destination) && !op_overlaps(op, destination);
    if (!op_target(op, name, destination, TYPE(dtype)) || !op_shape(op, name, destination, shape)) {
      return NULL;
    }
    if (direct) return destination;
    op->copies_results = true;
  }
  return track(op, ROLE_RESULT, allocate(op, dtype, shape, FOR_RESULT), slot);
}

static bool owns(op_frame *op, const gk_tensor *t) {
  for (int i = 0; i < op->count; i++) {
    if (op_tracked(op)[i].tensor == t) return is_owned(op_tracked(op)[i].role);
  }
  return false;
}

void op_order_like(op_frame *op, gk_tensor *t, const gk_tensor *model) {
  if (!op_ok(op) || !owns(op, t) || gk_tensor_numel(t) == 0 || tensor_repeats(model)) return;
  int last = t->shape.rank - 1;
  for (int axis = 0; axis < last; axis++) {
    t->stride[axis] = t->shape.size[last];
    for (int other = 0; other < last; other++) {
      int64_t gap = model->stride[axis] - model->stride[other];
      if (gap > 0 || (gap == 0 && other > axis)) t->stride[axis] *= t->shape.size[other];
    }
  }
}

gk_tensor *op_view(op_frame *op, const gk_tensor *t, int64_t offset, gk_shape shape,
                   const int64_t *stride) {
  if (!op_ok(op) || !op_plain(op, "the tensor", t)) return NULL;
  gk_tensor *view = tensor_view(t);
  if (!view) {
    op_fail(op, GK_ERROR_MEMORY, "out of host memory");
    return NULL;
  }
  view->shape = shape;
  if (shape_numel(shape) > 0) view->data = element_at(t->data, t->dtype, offset);
  if (stride) {
    memcpy(view->stride, stride, (size_t)shape.rank * sizeof *stride);
  } else {
    tensor_set_contiguous_strides(view);
  }
  return op_adopt(op, view);
}

static const gk_tensor *copy_of(op_frame *op, const gk_tensor *t, gk_dtype dtype) {
  gk_tensor *copy = op_temporary(op, dtype, t->shape);
  return op_copy(op, copy, t) ? copy : NULL;
}

const gk_tensor *op_as(op_frame *op, const gk_tensor *t, gk_dtype dtype) {
  if (!op_ok(op) || !t) return NULL;
  return t->dtype == dtype && gk_tensor_is_contiguous(t) ? t : copy_of(op, t, dtype);
}

const gk_tensor *op_contiguous(op_frame *op, const gk_tensor *t) {
  return t ? op_as(op, t, t->dtype) : NULL;
}

const gk_tensor *op_unaliased(op_frame *op, const gk_tensor *t, const gk_tensor *target) {
  if (!op_ok(op) || !t) return NULL;
  return tensors_overlap(t, target) && !tensors_coincide(t, target) ? copy_of(op, t, t->dtype) : t;
}

static void *kernel_scratch(void *owner, size_t bytes) {
  op_frame *op = owner;
  allocator *a = &op->device->allocator;
  char why[WHY_SIZE];
  block *b = device_take(op->device, (gk_allocation){bytes}, FOR_TEMPORARY, why);
  if (!b) {
    queue_fail(a->queue, GK_ERROR_MEMORY, "%s", why);
    return NULL;
  }
  if (a->check == CHECK_GUARDS) a->backend->poison(a->queue, &(poison_args){b->data, bytes});
  b->next = op->blocks;
  op->blocks = b;
  return b->data;
}

queue *op_enter(op_frame *op) {
  queue *q = op->device->queue;
  q->op = op->name;
  q->scratch = kernel_scratch;
  q->owner = op;
  q->path = NULL;
  op->device->backend->enter(q);
  if (op->cx->profiler) profiler_note_work(op->cx->profiler, op->device);
  return q;
}

bool op_leave(op_frame *op, gk_status status) {
  device *dev = op->device;
  dev->backend->leave(dev->queue);
  if (dev->queue->path) op->cx->path = dev->queue->path;
  gk_status fault = dev->backend->is_host ? device_take_fault(dev) : GK_OK;
  return op_check(op, status == GK_OK ? fault : device_status(dev, op->name, status));
}

// The copy itself can wait for the device, where a failed link would go unseen.
bool op_download(op_frame *op, void *target, const void *source, size_t bytes) {
  if (op_ok(op)) op_check(op, refuse_capture_on(op->device, op->name));
  if (op_ok(op) && op->device->link_failure) op_check(op, device_sync(op->device, op->name));
  return OP_RUN(op, download, target, source, bytes) &&
         op_check(op, device_sync(op->device, op->name));
}

bool op_copy(op_frame *op, gk_tensor *to, const gk_tensor *from) {
  if (op_ok(op) && (TYPE(to->dtype) | TYPE(from->dtype)) & QUANTIZED_TYPES) {
    op_same_format(op, to->dtype, from);
    op_shape(op, "a quantised source", from, to->shape);
    to = op_words(op, to);
    from = op_words(op, from);
  }
  return OP_RUN(op, copy, .walk = WALK(to->shape, to, from));
}

bool op_add(op_frame *op, gk_tensor *to, const gk_tensor *from) {
  return OP_RUN(op, copy, .walk = WALK(to->shape, to, from), .add = true);
}

bool op_fill(op_frame *op, gk_tensor *to, gk_scalar value) {
  if (!op_ok(op)) return false;
  union {
    uint64_t u64;
    double f64;
    float f32;
    uint32_t u32;
    uint16_t u16;
  } element = {0};
  store_scalar(&element, to->dtype, 0, value);
  fill_args args = {.walk = WALK(to->shape, to)};
  memcpy(&args.bits, &element, sizeof args.bits);
  return OP_RUN_ARGS(op, fill, &args);
}

static void check_guards(op_frame *op) {
  for (int i = 0; i < op->count; i++) {
    const tracked_tensor *item = &op_tracked(op)[i];
    const block *b = item->tensor->storage->block;
    if (!b || item->role == ROLE_INPUT || tensor_device(item->tensor) != op->device) continue;
    OP_RUN(op, check_guards, b->data, b->bytes);
  }
  for (const block *b = op->blocks; b; b = b->next) OP_RUN(op, check_guards, b->data, b->bytes);
}

static void finish_writes(op_frame *op) {
  for (int i = 0; i < op->count; i++) {
    const tracked_tensor *item = &op_tracked(op)[i];
    if (item->role == ROLE_RESULT && *item->slot) op_copy(op, *item->slot, item->tensor);
    if (item->role == ROLE_TARGET && op->status != GK_ERROR_ARGUMENT)
      item->tensor->storage->version++;
  }
  if (op->device && op->device->allocator.check == CHECK_GUARDS) check_guards(op);
}

static void hand_over(op_frame *op) {
  if (op->attachment) op->end_attachment(op);
  for (int i = 0; i < op->count; i++) {
    const tracked_tensor *item = &op_tracked(op)[i];
    if (item->role == ROLE_RESULT && op_ok(op) && !*item->slot) {
      *item->slot = item->tensor;
    } else if (is_owned(item->role)) {
      gk_tensor_release(item->tensor);
    }
  }
}

gk_status op_end(op_frame *op) {
  finish_writes(op);
  hand_over(op);
  while (op->blocks) {
    block *b = op->blocks;
    op->blocks = b->next;
    allocator_give(&op->device->allocator, b);
  }
  while (op->host) {
    struct host_memory *memory = op->host;
    op->host = memory->next;
    free(memory);
  }
  profile_leave(op->cx, op->profiled, op->name, op->is_backward, op->device);
  return op->status;
}
