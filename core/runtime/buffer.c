// Tensors over memory that the host, or another context, lends.
#include "runtime/op.h"

static bool check_address(op_frame *op, const gk_buffer *buffer) {
  const device *dev = op->device;
  if (!OP_REQUIRE(op, buffer->data, "data is missing") ||
      !OP_REQUIRE(op, (uintptr_t)buffer->data % gk_dtype_size(buffer->dtype) == 0,
                  "data at %p is not aligned for %s", buffer->data, gk_dtype_name(buffer->dtype))) {
    return false;
  }
  if (!dev->backend->reaches) return true;
  dev->backend->enter(dev->queue);
  bool reached = dev->backend->reaches(dev->queue, buffer->data);
  dev->backend->leave(dev->queue);
  return OP_REQUIRE(op, reached, "data at %p is not memory of %s", buffer->data,
                    gk_device_name(dev->id));
}

// The stride of an axis of one element means nothing, and producers put anything there.
static bool take_strides(op_frame *op, gk_tensor *t, const int64_t *strides) {
  int64_t room = (int64_t)(MAX_ALLOCATION / gk_dtype_size(t->dtype));
  for (int axis = 0; axis < t->shape.rank; axis++) {
    int64_t steps = t->shape.size[axis] - 1, stride = strides ? strides[axis] : t->stride[axis];
    if (steps == 0) continue;
    if (!OP_REQUIRE(op, stride >= 0 && stride <= room / steps,
                    "the stride of axis %d is %" PRId64 ", which is %s", axis, stride,
                    stride < 0 ? "negative" : "too large")) {
      return false;
    }
    t->stride[axis] = stride;
    room -= stride * steps;
  }
  return true;
}

// The largest offset that the other axes can reach, counting those whose stride is no larger.
static int64_t reach_within(const gk_tensor *t, int axis) {
  int64_t reach = 0;
  for (int other = 0; other < t->shape.rank; other++) {
    if (other == axis || t->stride[other] > t->stride[axis]) continue;
    reach += (t->shape.size[other] - 1) * t->stride[other];
  }
  return reach;
}

// Whether two positions may share an element, as in a sliding window. Strides of 0 are left to
// tensor_repeats, since a view can drop them.
static bool may_overlap_itself(const gk_tensor *t) {
  for (int axis = 0; axis < t->shape.rank; axis++) {
    bool moves = t->shape.size[axis] > 1 && t->stride[axis] > 0;
    if (moves && t->stride[axis] <= reach_within(t, axis)) return true;
  }
  return false;
}

// An empty buffer often has no address, and kernels take NULL for an absent operand.
static gk_tensor *wrap(op_frame *op, const gk_buffer *buffer) {
  if (shape_numel(buffer->shape) == 0) return op_temporary(op, buffer->dtype, buffer->shape);
  if (!check_address(op, buffer)) return NULL;
  gk_tensor *t = tensor_over(op->device, op->name, buffer->dtype, buffer->shape, buffer->data);
  if (!t) op_check(op, GK_ERROR_MEMORY);
  t = op_adopt(op, t);
  return t && take_strides(op, t, buffer->strides) ? t : NULL;
}

static void start_loan(gk_tensor *t, const gk_buffer *buffer) {
  storage *s = t->storage;
  s->read_only = buffer->read_only || may_overlap_itself(t);
  s->release = buffer->release;
  s->owner = buffer->owner;
  s->lent_bytes = tensor_span(t);
  s->device->cx->lent_bytes += s->lent_bytes;
}

gk_status gk_tensor_from_buffer(gk_context *cx, const gk_buffer *buffer, gk_tensor **out) {
  op_frame op = op_begin(cx, "from_buffer");
  bool is_sound = OP_REQUIRE(&op, buffer, "buffer is missing") &&
                  op_dtype(&op, "dtype", buffer->dtype, ALL_TYPES) &&
                  op_valid_shape(&op, buffer->shape) && op_device(&op, buffer->device);
  gk_tensor *t = gk_tensor_retain(is_sound ? wrap(&op, buffer) : NULL);
  gk_status status = op_end(&op);
  *out = status == GK_OK ? t : NULL;
  if (*out) {
    start_loan(t, buffer);
  } else {
    gk_tensor_release(t);
  }
  return status;
}

static void end_share(void *owner) {
  storage *lender = owner;
  lender->shares--;
  storage_release(lender);
}

// Its bytes do not count as lent, since no collection of this context's garbage would free them.
gk_status gk_tensor_share(gk_context *cx, const gk_tensor *t, gk_tensor **out) {
  op_frame op = op_begin(cx, "share");
  *out = NULL;
  if (OP_REQUIRE(&op, t, "the tensor is missing") &&
      OP_REQUIRE(&op, gk_tensor_context(t) != cx, "the tensor is already in this context") &&
      op_device(&op, gk_tensor_device(t))) {
    *out = tensor_over(op.device, op.name, t->dtype, t->shape, t->data);
    if (!*out) op_check(&op, GK_ERROR_MEMORY);
  }
  if (*out) {
    memcpy((*out)->stride, t->stride, sizeof t->stride);
    storage *share = (*out)->storage;
    share->read_only = true;
    share->release = end_share;
    share->owner = share->lender = t->storage;
    storage_retain(t->storage);
    t->storage->shares++;
  }
  return op_end(&op);
}
