// A context's memory: where it comes from, what is reported about it, and the limits on it.
#include <stdio.h>

#include "runtime/context.h"

gk_status gk_memory(gk_context *cx, gk_device id, gk_memory_info *out) {
  device *dev;
  gk_status status = context_device(cx, id, &dev);
  if (status != GK_OK) return status;
  allocator *a = &dev->allocator;
  pthread_mutex_lock(&a->lock);
  *out = (gk_memory_info){a->live, a->peak, a->reserved, a->limit};
  pthread_mutex_unlock(&a->lock);
  return GK_OK;
}

gk_status gk_reset_peak(gk_context *cx, gk_device id) {
  device *dev;
  gk_status status = context_device(cx, id, &dev);
  if (status == GK_OK) dev->allocator.peak = dev->allocator.live;
  return status;
}

void device_apply_limit(device *dev) {
  size_t limit = dev->chosen_limit > 0 ? dev->chosen_limit : dev->queue->capacity;
  size_t ceiling = dev->cx->memory_ceiling;
  dev->allocator.limit = ceiling > 0 && ceiling < limit ? ceiling : limit;
}

gk_status gk_set_memory_limit(gk_context *cx, gk_device id, size_t bytes) {
  device *dev;
  gk_status status = context_device(cx, id, &dev);
  if (status != GK_OK) return status;
  dev->chosen_limit = bytes;
  device_apply_limit(dev);
  return GK_OK;
}

void gk_set_memory_ceiling(gk_context *cx, size_t bytes) {
  cx->memory_ceiling = bytes;
  for (int slot = 0; slot < DEVICE_SLOTS; slot++) {
    if (cx->devices[slot]) device_apply_limit(cx->devices[slot]);
  }
}

static void drop_cached(const device *dev) {
  gk_context *cx = dev->cx;
  if (cx->drop_full_layouts && dev->backend->is_host) cx->drop_full_layouts(cx);
  if (cx->drop_cached) cx->drop_cached(dev);
}

gk_status gk_set_allocator_sized(gk_context *cx, gk_device id, const gk_allocator_options *options,
                                 size_t options_size) {
  gk_allocator_options host = {0};
  gk_status status =
      gk_options_copy(cx, "set_allocator", &host, sizeof host, options, options_size);
  if (status != GK_OK) return status;
  int slot = device_slot(id);
  if (slot < 0) return refuse_device(cx, id);
  if (options && !(host.allocate && host.release)) {
    return context_fail(cx, GK_ERROR_ARGUMENT, "set_allocator: %s is missing",
                        host.allocate ? "release" : "allocate");
  }
  cx->host_allocators[slot] = host;
  return GK_OK;
}

// The host's allocator knows nothing of a graph that gk records.
static block *take(device *dev, gk_allocation request, memory_use use, bool *is_misaligned) {
  const gk_allocator_options *host = &dev->cx->host_allocators[device_slot(dev->id)];
  bool is_small = use == FOR_TEMPORARY && request.bytes < host->min_temporary_bytes;
  if (!host->allocate || use == FOR_CACHE || is_small || dev->cx->recording) {
    return allocator_take(&dev->allocator, request.bytes);
  }
  return allocator_take_from_host(&dev->allocator, host, request, is_misaligned);
}

block *device_take(device *dev, gk_allocation request, memory_use use, char why[WHY_SIZE]) {
  allocator *a = &dev->allocator;
  bool is_misaligned = false;
  block *b = take(dev, request, use, &is_misaligned);
  if (b) return b;
  drop_cached(dev);
  if (dev->cx->host_allocators[device_slot(dev->id)].allocate) allocator_trim(a);
  b = take(dev, request, use, &is_misaligned);
  const double mebibyte = 1 << 20;
  if (is_misaligned) {
    snprintf(why, WHY_SIZE, "the host's allocator for %s must align memory to %zu bytes",
             gk_device_name(dev->id), host_alignment(a));
  } else if (!b) {
    snprintf(why, WHY_SIZE,
             "out of memory on %s: %.1f MiB more are needed, with %.1f of %.1f MiB in use",
             gk_device_name(dev->id), (double)request.bytes / mebibyte, (double)a->live / mebibyte,
             (double)a->limit / mebibyte);
  }
  return b;
}

// A graph that is being recorded would upload dropped tables again in every replay.
gk_status gk_trim_memory(gk_context *cx, gk_device id) {
  device *dev;
  gk_status status = context_device(cx, id, &dev);
  if (status == GK_OK) status = follow_host_capture(dev);
  if (status != GK_OK) return status;
  if (!cx->recording && !dev->host_graph) drop_cached(dev);
  allocator_trim(&dev->allocator);
  return GK_OK;
}

size_t gk_live_bytes(const gk_context *cx) {
  size_t live = cx->lent_bytes;
  for (int slot = 0; slot < DEVICE_SLOTS; slot++) {
    if (cx->devices[slot]) live += cx->devices[slot]->allocator.live;
  }
  return live;
}

size_t gk_spare_bytes(const gk_context *cx) {
  size_t least = SIZE_MAX;
  for (int slot = 0; slot < DEVICE_SLOTS; slot++) {
    if (!cx->devices[slot]) continue;
    size_t live = cx->devices[slot]->allocator.live, limit = cx->devices[slot]->allocator.limit;
    size_t spare = limit > live ? limit - live : 0;
    if (spare < least) least = spare;
  }
  return least;
}
