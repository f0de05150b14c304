// The profiler: see profile.h.
//
// An op on the CPU is timed by the host's clock. On a GPU, one event goes into the stream before
// the op's first kernel and another after its last. They are read much later, so no op waits.
#include "runtime/profile.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// The calls whose events a GPU may have outstanding. Beyond that the host waits for the oldest,
// which has usually long finished: CUDA itself lets the host run only about 1,000 launches ahead.
#define RING_SIZE 2048

#define NO_SPAN SIZE_MAX

typedef struct {
  void *start, *stop;  // the back end's events, made on first use and then reused
  size_t row, span;    // where their times go
} timed_call;

// CUDA gives intervals as 32-bit floats, which lose the microseconds after a few seconds. So each
// event is read against the one before it, and the intervals are added up in `read_until`.
typedef struct {
  timed_call ring[RING_SIZE];
  size_t queued, read;  // counts of calls
  double read_until;    // the time of the latest event that was read
} gpu_timeline;

struct profiler {
  gk_context *cx;
  gk_profile *result;
  double started;
  int depth;
  gpu_timeline *timelines[DEVICE_SLOTS];

  // Of the outermost call under way.
  device *gpu;  // the first on which it queued work, or NULL
  size_t live_before[DEVICE_SLOTS], taken_before[DEVICE_SLOTS];

  // The first failure of the profiler's own. It fails no op, and gk_profile_end reports it.
  gk_status status;
  char message[sizeof((queue *)NULL)->message];
};

static double host_clock(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static bool check(profiler *p, gk_status status, const char *message) {
  if (p->status == GK_OK && status != GK_OK) {
    p->status = status;
    snprintf(p->message, sizeof p->message, "%s", message);
  }
  return p->status == GK_OK;
}

static void *allocated(profiler *p, void *memory) {
  check(p, memory ? GK_OK : GK_ERROR_MEMORY, "out of host memory");
  return memory;
}

static size_t larger(size_t a, size_t b) {
  return a > b ? a : b;
}

// ---- Rows and spans ----

// The array with room for one more item, or NULL if there is no memory for that.
static void *with_room(profiler *p, void *items, size_t count, size_t *capacity, size_t item_size) {
  if (count < *capacity) return items;
  size_t more = larger(2 * count, 64);
  void *moved = allocated(p, realloc(items, more * item_size));
  if (moved) *capacity = more;
  return moved;
}

static gk_profile_row *find_row(profiler *p, const char *name, bool backward, gk_device id) {
  gk_profile *r = p->result;
  for (size_t i = 0; i < r->row_count; i++) {
    gk_profile_row *row = &r->rows[i];
    bool same_device = row->device.kind == id.kind && row->device.index == id.index;
    if (same_device && row->backward == backward && strcmp(row->name, name) == 0) return row;
  }
  gk_profile_row *rows = with_room(p, r->rows, r->row_count, &r->row_capacity, sizeof *rows);
  if (!rows) return NULL;
  r->rows = rows;
  rows[r->row_count] = (gk_profile_row){.name = name, .backward = backward, .device = id};
  return &rows[r->row_count++];
}

// Returns the span's position, or NO_SPAN.
static size_t add_span(profiler *p, const profile_span *span) {
  gk_profile *r = p->result;
  if (r->span_count == MOST_SPANS) {
    r->spans_left_out++;
    return NO_SPAN;
  }
  profile_span *spans = with_room(p, r->spans, r->span_count, &r->span_capacity, sizeof *spans);
  if (!spans) return NO_SPAN;
  r->spans = spans;
  spans[r->span_count] = *span;
  return r->span_count++;
}

// ---- A GPU's time ----

// These three are called between the back end's `enter` and `leave`.

static bool record(profiler *p, device *dev, void **event) {
  return check(p, dev->backend->event_record(dev->queue, event), dev->queue->message);
}

static double elapsed(profiler *p, device *dev, void *from, void *to) {
  double seconds = 0;
  check(p, dev->backend->event_elapsed(dev->queue, from, to, &seconds), dev->queue->message);
  return seconds;
}

static void read_oldest(profiler *p, device *dev, gpu_timeline *t) {
  const timed_call *call = &t->ring[t->read % RING_SIZE];
  double start = t->read_until;
  if (t->read > 0) start += elapsed(p, dev, t->ring[(t->read - 1) % RING_SIZE].stop, call->start);
  double seconds = elapsed(p, dev, call->start, call->stop);
  t->read++;
  t->read_until = start + seconds;
  p->result->rows[call->row].seconds += seconds;
  if (call->span == NO_SPAN) return;
  p->result->spans[call->span].gpu_start = start;
  p->result->spans[call->span].gpu_end = t->read_until;
}

// Work that is recorded into a graph does not run now, and gets no events.
void profiler_note_work(profiler *p, device *dev) {
  if (dev->backend->is_host || p->gpu || recording_number(dev) || p->status != GK_OK) return;
  gpu_timeline **t = &p->timelines[device_slot(dev->id)];
  if (!*t) *t = allocated(p, calloc(1, sizeof **t));
  if (!*t || !record(p, dev, &(*t)->ring[(*t)->queued % RING_SIZE].start)) return;
  // The GPU has been idle since the profile began, so it reaches its first event at once. That ties
  // its clock to the host's.
  if ((*t)->queued == 0) (*t)->read_until = host_clock() - p->started;
  p->gpu = dev;
}

// One place in the ring stays unused: it holds the event that the oldest call is read against.
static void stop_timing(profiler *p, device *dev, size_t row, size_t span) {
  gpu_timeline *t = p->timelines[device_slot(dev->id)];
  timed_call *call = &t->ring[t->queued++ % RING_SIZE];
  call->row = row;
  call->span = span;
  dev->backend->enter(dev->queue);
  if (record(p, dev, &call->stop) && t->queued - t->read == RING_SIZE - 1) read_oldest(p, dev, t);
  dev->backend->leave(dev->queue);
}

static void close_timeline(profiler *p, device *dev, gpu_timeline *t, bool reads) {
  dev->backend->enter(dev->queue);
  while (reads && p->status == GK_OK && t->read < t->queued) read_oldest(p, dev, t);
  for (int i = 0; i < RING_SIZE; i++) {
    if (t->ring[i].start) dev->backend->event_release(dev->queue, t->ring[i].start);
    if (t->ring[i].stop) dev->backend->event_release(dev->queue, t->ring[i].stop);
  }
  dev->backend->leave(dev->queue);
  free(t);
}

// ---- Calls ----

// Takes each allocator's recent peak into the profile's, and starts it again from the live bytes.
static void restart_peaks(profiler *p) {
  for (int slot = 0; slot < DEVICE_SLOTS; slot++) {
    if (!p->cx->devices[slot]) continue;
    allocator *a = &p->cx->devices[slot]->allocator;
    p->result->peak[slot] = larger(p->result->peak[slot], a->recent_peak);
    p->live_before[slot] = a->recent_peak = a->live;
    p->taken_before[slot] = a->taken;
  }
}

profile_call profiler_enter(profiler *p) {
  if (p->depth == 0) {
    p->gpu = NULL;
    restart_peaks(p);
  }
  return (profile_call){++p->depth, host_clock() - p->started};
}

static void charge(profiler *p, profile_span *span, gk_device id) {
  gk_profile_row *row = find_row(p, span->name, span->backward, id);
  if (!row) return;
  const device *dev = p->cx->devices[span->slot];
  if (dev) {
    span->allocated = dev->allocator.taken - p->taken_before[span->slot];
    span->live = dev->allocator.live;
    row->allocated += span->allocated;
    row->peak = larger(row->peak, dev->allocator.recent_peak - p->live_before[span->slot]);
  }
  row->calls++;
  row->host_seconds += span->host_end - span->host_start;
  if (id.kind == GK_CPU) row->seconds = row->host_seconds;
  size_t place = add_span(p, span);
  if (p->gpu) stop_timing(p, p->gpu, (size_t)(row - p->result->rows), place);
}

void profiler_leave(profiler *p, profile_call call, const char *name, bool backward, device *dev) {
  p->depth = call.depth - 1;
  if (p->status != GK_OK) return;
  if (p->depth == 0 && p->gpu) dev = p->gpu;  // a copy to the CPU is the GPU's work
  gk_device id = dev ? dev->id : (gk_device){GK_CPU, 0};
  profile_span span = {.name = name,
                       .backward = backward,
                       .outermost = p->depth == 0,
                       .slot = device_slot(id),
                       .host_start = call.started,
                       .host_end = host_clock() - p->started};
  if (span.outermost) {
    charge(p, &span, id);
  } else {
    add_span(p, &span);
  }
}

// ---- The interface ----

// Waiting is refused while a graph is recorded, even if no device is open.
static gk_status wait_for_devices(gk_context *cx) {
  gk_status status = refuse_capture(cx, "profile");
  return status == GK_OK ? gk_sync(cx) : status;
}

gk_status gk_profile_begin(gk_context *cx) {
  if (cx->profiler) {
    return context_fail(cx, GK_ERROR_ARGUMENT,
                        "profile: one is already running (profiles cannot nest)");
  }
  gk_status status = wait_for_devices(cx);
  if (status != GK_OK) return status;
  profiler *p = malloc(sizeof *p);
  gk_profile *result = p ? calloc(1, sizeof *result) : NULL;
  if (!result) {
    free(p);
    return context_fail(cx, GK_ERROR_MEMORY, "profile: out of host memory");
  }
  *p = (profiler){.cx = cx, .result = result, .started = host_clock()};
  restart_peaks(p);
  memset(result->peak, 0, sizeof result->peak);  // those were from before the profile
  cx->profiler = p;
  return GK_OK;
}

static int slowest_first(const void *first, const void *second) {
  const gk_profile_row *a = first, *b = second;
  if (a->seconds != b->seconds) return a->seconds > b->seconds ? -1 : 1;
  return strcmp(a->name, b->name);
}

gk_status gk_profile_end(gk_context *cx, gk_profile **out) {
  profiler *p = cx->profiler;
  if (out) *out = NULL;
  if (!p) return context_fail(cx, GK_ERROR_ARGUMENT, "profile: none is running");
  cx->profiler = NULL;
  gk_status status = out ? wait_for_devices(cx) : GK_OK;
  gk_profile *result = p->result;
  result->seconds = host_clock() - p->started;
  restart_peaks(p);
  bool is_wanted = out && status == GK_OK;
  for (int slot = 0; slot < DEVICE_SLOTS; slot++) {
    if (p->timelines[slot]) close_timeline(p, cx->devices[slot], p->timelines[slot], is_wanted);
  }
  if (is_wanted && p->status != GK_OK) {
    status = context_fail(cx, p->status, "profile: %s", p->message);
  }
  free(p);
  if (out && status == GK_OK) {
    if (result->rows) qsort(result->rows, result->row_count, sizeof *result->rows, slowest_first);
    *out = result;
  } else {
    gk_profile_release(result);
  }
  return status;
}

void gk_profile_release(gk_profile *profile) {
  if (!profile) return;
  free(profile->rows);
  free(profile->spans);
  free(profile);
}

double gk_profile_seconds(const gk_profile *profile) {
  return profile->seconds;
}

size_t gk_profile_peak(const gk_profile *profile, gk_device device) {
  int slot = device_slot(device);
  return slot < 0 ? 0 : profile->peak[slot];
}

const gk_profile_row *gk_profile_get_row(const gk_profile *profile, size_t position) {
  return position < profile->row_count ? &profile->rows[position] : NULL;
}
