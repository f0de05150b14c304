// Reads that wait only for their own point in the stream: a copy into pinned memory, and an event.
//
// A device keeps the slots that no read is using. One may be handed out again while an abandoned
// copy into it is still queued, since the stream runs the next copy after that one.
#include <stdlib.h>

#include "gk/layer_bindings.h"
#include "runtime/op.h"

#define LEAST_SLOT_BYTES 4096

struct read_slot {
  void *pinned, *event;
  size_t bytes;
  read_slot *next;
};

struct gk_pending_read {
  device *device;
  read_slot *slot;  // NULL once the values are here
  int64_t count;
  int64_t values[];
};

static read_slot *take_slot(device *dev, size_t bytes) {
  for (read_slot **link = &dev->read_slots; *link; link = &(*link)->next) {
    read_slot *slot = *link;
    if (slot->bytes < bytes) continue;
    *link = slot->next;
    return slot;
  }
  read_slot *slot = malloc(sizeof *slot);
  if (!slot) return NULL;
  *slot = (read_slot){.bytes = LEAST_SLOT_BYTES};
  while (slot->bytes < bytes) slot->bytes *= 2;
  dev->backend->enter(dev->queue);
  slot->pinned = dev->backend->allocate_pinned(dev->queue, slot->bytes);
  dev->backend->leave(dev->queue);
  if (slot->pinned) return slot;
  free(slot);
  return NULL;
}

static void give_slot(gk_pending_read *read) {
  if (!read->slot) return;
  read->slot->next = read->device->read_slots;
  read->device->read_slots = read->slot;
  read->slot = NULL;
}

void device_free_read_slots(device *dev) {
  if (!dev->read_slots) return;
  dev->backend->enter(dev->queue);
  dev->backend->sync(dev->queue);
  while (dev->read_slots) {
    read_slot *slot = dev->read_slots;
    dev->read_slots = slot->next;
    if (slot->event) dev->backend->event_release(dev->queue, slot->event);
    dev->backend->release_pinned(dev->queue, slot->pinned);
    free(slot);
  }
  dev->backend->leave(dev->queue);
}

static gk_pending_read *start(op_frame *op, const gk_tensor *t) {
  device *dev = op->device;
  size_t bytes = (size_t)gk_tensor_numel(t) * sizeof(int64_t);
  gk_pending_read *read = malloc(sizeof *read + bytes);
  if (read) {
    *read = (gk_pending_read){dev, .count = gk_tensor_numel(t)};
    context_retain(dev->cx);
    if (!dev->backend->is_host) read->slot = take_slot(dev, bytes);
  }
  if (!read || (!dev->backend->is_host && !read->slot)) {
    op_fail(op, GK_ERROR_MEMORY, "out of memory on the host for %zu bytes", bytes);
    return read;
  }
  if (OP_RUN(op, download, read->slot ? read->slot->pinned : read->values, t->data, bytes) &&
      read->slot) {
    op_leave(op, dev->backend->event_record(op_enter(op), &read->slot->event));
  }
  return read;
}

gk_status gk_start_read(gk_context *cx, const gk_tensor *t, gk_pending_read **out) {
  op_frame op = op_begin(cx, "start_read");
  bool is_sound = op_check(&op, refuse_capture(cx, op.name)) &&
                  op_input(&op, "t", t, INTEGER_TYPES) &&
                  op_check(&op, refuse_capture_on(op.device, op.name));
  const gk_tensor *integers = is_sound ? op_as(&op, t, GK_I64) : NULL;
  gk_pending_read *read = integers ? start(&op, integers) : NULL;
  gk_status status = op_end(&op);
  *out = status == GK_OK ? read : NULL;
  if (!*out) gk_pending_read_release(read);
  return status;
}

gk_status gk_pending_read_wait(gk_pending_read *read, const int64_t **values, int64_t *count) {
  if (read->slot) {
    gk_status status = device_wait_for(read->device, read->slot->event, "wait");
    if (status != GK_OK) return status;
    memcpy(read->values, read->slot->pinned, (size_t)read->count * sizeof(int64_t));
    give_slot(read);
  }
  *values = read->values;
  *count = read->count;
  return GK_OK;
}

void gk_pending_read_release(gk_pending_read *read) {
  if (!read) return;
  give_slot(read);
  context_release(read->device->cx);
  free(read);
}
