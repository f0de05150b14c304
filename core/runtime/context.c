// Contexts: their lifetime, their message, and what they report about memory and time.
#include "runtime/context.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dist/job.h"

const char *gk_version(void) {
  return GK_VERSION;
}

gk_status gk_context_create(gk_context **out) {
  gk_context *cx = calloc(1, sizeof *cx);
  *out = cx;
  if (!cx) return GK_ERROR_MEMORY;
  cx->references = 1;
  cx->path = "";
  return GK_OK;
}

gk_context *gk_context_retain(gk_context *cx) {
  if (cx) atomic_fetch_add_explicit(&cx->references, 1, memory_order_relaxed);
  return cx;
}

void gk_context_release(gk_context *cx) {
  if (!cx || atomic_fetch_sub(&cx->references, 1) > 1) return;
  job_close(cx->job);
  for (int slot = 0; slot < DEVICE_SLOTS; slot++) {
    if (cx->devices[slot]) device_close(cx->devices[slot]);
  }
  free(cx);
}

gk_status context_fail(gk_context *cx, gk_status status, const char *format, ...) {
  char message[sizeof cx->message];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  memcpy(cx->message, message, strlen(message) + 1);
  return status;
}

const char *gk_last_error(const gk_context *cx) {
  return cx->message;
}

const char *gk_last_path(const gk_context *cx) {
  return cx->path;
}

gk_status refuse_capture(gk_context *cx, const char *what) {
  if (!cx->recording) return GK_OK;
  return context_fail(cx, GK_ERROR_CAPTURE,
                      "%s cannot be captured: it waits for the GPU, and nothing runs while a graph "
                      "is recorded",
                      what);
}

gk_status gk_sync(gk_context *cx) {
  gk_status status = GK_OK;
  for (int slot = 0; slot < DEVICE_SLOTS && status == GK_OK; slot++) {
    if (cx->devices[slot]) status = device_sync(cx->devices[slot], "sync");
  }
  return status;
}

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

gk_status gk_trim_memory(gk_context *cx, gk_device id) {
  device *dev;
  gk_status status = context_device(cx, id, &dev);
  if (status == GK_OK) allocator_trim(&dev->allocator);
  return status;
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

gk_status gk_timer_start(gk_context *cx, gk_device id, double lead) {
  if (!(lead >= 0 && lead <= 1)) {
    return context_fail(cx, GK_ERROR_ARGUMENT, "time: lead must be from 0 to 1, got %g", lead);
  }
  device *dev;
  gk_status status = refuse_capture(cx, "time");
  if (status == GK_OK) status = context_device(cx, id, &dev);
  if (status != GK_OK) return status;
  dev->backend->enter(dev->queue);
  status = dev->backend->timer_start(dev->queue, lead);
  dev->backend->leave(dev->queue);
  dev->is_timing = status == GK_OK;
  return device_status(dev, "time", status);
}

gk_status gk_timer_stop(gk_context *cx, gk_device id, double *seconds) {
  device *dev;
  gk_status status = refuse_capture(cx, "time");
  if (status == GK_OK) status = context_device(cx, id, &dev);
  if (status != GK_OK) return status;
  if (!dev->is_timing) {
    return context_fail(cx, GK_ERROR_ARGUMENT,
                        "time: the stopwatch of %s is not running (timings cannot nest)",
                        gk_device_name(id));
  }
  dev->is_timing = false;
  dev->backend->enter(dev->queue);
  status = dev->backend->timer_stop(dev->queue, seconds);
  dev->backend->leave(dev->queue);
  return status == GK_OK ? device_sync(dev, "time") : device_status(dev, "time", status);
}
