// Contexts: their lifetime, their message, and waiting for their devices.
#include "runtime/context.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *gk_version(void) {
  return GK_VERSION;
}

gk_status gk_context_create(gk_context **out) {
  gk_context *cx = calloc(1, sizeof *cx);
  *out = cx;
  if (!cx) return GK_ERROR_MEMORY;
  cx->references = 1;
  cx->owners = 1;
  cx->path = "";
  pthread_mutex_init(&cx->caching_lock, NULL);
  return GK_OK;
}

// SplitMix64's output function, which gives different seeds for different counts.
static uint64_t spawned_seed(uint64_t seed, uint64_t count) {
  uint64_t z = seed + count * 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

gk_status gk_context_spawn(gk_context *parent, gk_context **out) {
  if (gk_context_create(out) != GK_OK) {
    return context_fail(parent, GK_ERROR_MEMORY, "spawn: out of host memory");
  }
  gk_context *cx = *out;
  cx->default_device = parent->default_device;
  cx->has_default = parent->has_default;
  cx->memory_ceiling = parent->memory_ceiling;
  cx->seed = spawned_seed(parent->seed, ++parent->spawned);
  return GK_OK;
}

void context_retain(gk_context *cx) {
  atomic_fetch_add_explicit(&cx->references, 1, memory_order_relaxed);
}

void context_release(gk_context *cx) {
  if (atomic_fetch_sub(&cx->references, 1) > 1) return;
  if (cx->profiler) gk_profile_end(cx, NULL);
  if (cx->dist) cx->close_dist(cx->dist);
  for (int slot = 0; slot < DEVICE_SLOTS; slot++) {
    if (cx->devices[slot]) device_close(cx->devices[slot]);
  }
  pthread_mutex_destroy(&cx->caching_lock);
  free(cx);
}

gk_context *gk_context_retain(gk_context *cx) {
  if (!cx) return NULL;
  atomic_fetch_add(&cx->owners, 1);
  context_retain(cx);
  return cx;
}

void gk_context_release(gk_context *cx) {
  if (!cx) return;
  if (atomic_fetch_sub(&cx->owners, 1) == 1) {
    if (cx->drop_full_layouts) cx->drop_full_layouts(cx);
    for (int slot = 0; slot < DEVICE_SLOTS; slot++) {
      if (cx->devices[slot]) leave_host_capture(cx->devices[slot]);
    }
  }
  context_release(cx);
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

gk_status gk_set_error(gk_context *cx, gk_status status, const char *message) {
  return context_fail(cx, status, "%s", message);
}

const char *gk_last_error(const gk_context *cx) {
  return cx->message;
}

const char *gk_last_path(const gk_context *cx) {
  return cx->path;
}

static gk_status refuse_wait(gk_context *cx, const char *what) {
  return context_fail(cx, GK_ERROR_CAPTURE,
                      "%s cannot be captured: it waits for the GPU, and nothing runs while a graph "
                      "is recorded",
                      what);
}

gk_status refuse_capture(gk_context *cx, const char *what) {
  if (!cx->uncapturable) cx->uncapturable = what;
  return cx->recording ? refuse_wait(cx, what) : GK_OK;
}

gk_status refuse_capture_on(device *dev, const char *what) {
  gk_status status = refuse_capture(dev->cx, what);
  if (status == GK_OK) status = follow_host_capture(dev);
  return status == GK_OK && dev->host_graph ? refuse_wait(dev->cx, what) : status;
}

const char *gk_take_uncapturable(gk_context *cx) {
  const char *what = cx->uncapturable;
  cx->uncapturable = NULL;
  return what;
}

gk_status gk_sync(gk_context *cx) {
  gk_status status = GK_OK;
  for (int slot = 0; slot < DEVICE_SLOTS && status == GK_OK; slot++) {
    if (cx->devices[slot]) status = device_sync(cx->devices[slot], "sync");
  }
  return status;
}

// A kernel may be writing the record, which is why reporting it takes a sync.
gk_status gk_poll(gk_context *cx, gk_device id) {
  int slot = device_slot(id);
  if (slot < 0) return refuse_device(cx, id);
  device *dev = cx->devices[slot];
  if (!dev || *(volatile int *)&dev->queue->fault->kind == FAULT_NONE) return GK_OK;
  gk_status status = follow_host_capture(dev);
  return status != GK_OK || recording_number(dev) ? status : device_sync(dev, "poll");
}

// ---- Options of another version's size: see gk/options.h ----

gk_status gk_options_copy(gk_context *cx, const char *what, void *own, size_t own_size,
                          const void *options, size_t options_size) {
  if (!options) return GK_OK;
  if (options_size == 0) {
    return context_fail(cx, GK_ERROR_ARGUMENT,
                        "%s: options need their size, as the last argument of the _sized function",
                        what);
  }
  memcpy(own, options, options_size < own_size ? options_size : own_size);
  // Added fields start at multiples of 8, so any bytes before the next one are padding.
  for (size_t at = (own_size + 7) / 8 * 8; at < options_size; at++) {
    if (((const char *)options)[at] == 0) continue;
    return context_fail(cx, GK_ERROR_ARGUMENT,
                        "%s: the option at byte %zu is set, but gk " GK_VERSION
                        " does not have it: the program needs a later version of the library",
                        what, at / 8 * 8);
  }
  return GK_OK;
}
