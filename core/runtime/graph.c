// Recording ops as a graph, and replaying it. Where the host records them, a gk_graph with nothing
// to run keeps the memory of gk's own that the host's graph needs.
#include <stdlib.h>

#include "runtime/profile.h"
#include "runtime/tensor.h"

typedef struct {
  storage *storage;
  bool written;
} retained_storage;

struct gk_graph {
  device *device;  // the graph holds a reference to its context
  uint64_t number;
  pool *pool;
  void *runnable;
  bool has_run;
  profile_call profiled;        // to a profile, the whole recording is one op
  launch_check *before_launch;  // or NULL
  retained_storage *retained;   // what its ops touched outside the pool
  size_t count, capacity;

  // For the host's graph: its capture, and its users, which are the device and that graph.
  uint64_t host_capture;
  atomic_int users;
};

device *graph_device(const gk_graph *graph) {
  return graph->device;
}

void graph_set_launch_check(gk_graph *graph, launch_check *check) {
  graph->before_launch = check;
}

static gk_graph *recorder_of(const device *dev) {
  return dev->cx->recording ? dev->cx->recording : dev->host_graph;
}

uint64_t recording_number(const device *dev) {
  const gk_graph *graph = dev ? recorder_of(dev) : NULL;
  return graph ? graph->number : 0;
}

// The host's graph leaves the host's memory to the host, which may want to reuse it in that graph.
bool retain_for_graph(storage *s, bool written) {
  gk_graph *graph = recorder_of(s->device);
  const pool *own = s->block ? s->block->pool : NULL;
  if (!graph || own == graph->pool || (graph->host_capture && !own && !s->lender)) return true;
  if (s->recording == graph->number) {
    graph->retained[s->recording_place].written |= written;
    return true;
  }
  if (graph->count == graph->capacity) {
    size_t capacity = graph->capacity > 0 ? 2 * graph->capacity : 64;
    retained_storage *retained = realloc(graph->retained, capacity * sizeof *retained);
    if (!retained) return false;
    graph->retained = retained;
    graph->capacity = capacity;
  }
  storage_retain(s);
  s->recording = graph->number;
  s->recording_place = graph->count;
  graph->retained[graph->count++] = (retained_storage){s, written};
  return true;
}

static void free_graph(gk_graph *graph) {
  device *dev = graph->device;
  if (graph->runnable) dev->backend->graph_release(dev->queue, graph->runnable);
  for (size_t i = 0; i < graph->count; i++) storage_release(graph->retained[i].storage);
  allocator_close_pool(&dev->allocator, graph->pool);
  free(graph->retained);
  free(graph);
}

void gk_graph_release(gk_graph *graph) {
  if (!graph) return;
  gk_context *cx = graph->device->cx;
  free_graph(graph);
  gk_context_release(cx);
}

// From here on the device's blocks come from the graph's pool. On NULL, the context has a message.
static gk_graph *new_graph(device *dev) {
  gk_graph *graph = malloc(sizeof *graph);
  pool *private_pool = graph ? allocator_start_recording(&dev->allocator) : NULL;
  if (!private_pool) {
    free(graph);
    context_fail(dev->cx, GK_ERROR_MEMORY, "capture: out of host memory");
    return NULL;
  }
  *graph = (gk_graph){.device = dev, .number = ++dev->cx->recordings, .pool = private_pool};
  return graph;
}

// ---- The host's graphs ----

static void *drop_user(void *data) {
  gk_graph *graph = data;
  if (atomic_fetch_sub(&graph->users, 1) > 1) return NULL;
  gk_context *cx = graph->device->cx;
  free_graph(graph);
  context_release(cx);
  return NULL;
}

// The driver's thread cannot free memory, so another does. If there can be none, the memory stays.
static void host_graph_is_gone(void *graph) {
  pthread_t thread;
  if (pthread_create(&thread, NULL, drop_user, graph) == 0) pthread_detach(thread);
}

void leave_host_capture(device *dev) {
  gk_graph *graph = dev->host_graph;
  if (!graph) return;
  dev->host_graph = NULL;
  allocator_stop_recording(&dev->allocator);
  drop_user(graph);
}

static gk_status join_host_capture(device *dev, uint64_t capture) {
  gk_graph *graph = new_graph(dev);
  if (!graph) return GK_ERROR_MEMORY;
  context_retain(dev->cx);
  graph->host_capture = capture;
  graph->users = 2;
  dev->host_graph = graph;
  gk_status status = dev->backend->tie_to_host_graph(dev->queue, host_graph_is_gone, graph);
  if (status != GK_OK) {
    graph->users = 1;
    leave_host_capture(dev);
  }
  return device_status(dev, "capture", status);
}

gk_status follow_host_capture(device *dev) {
  if (!dev->is_lent_stream || dev->cx->recording) return GK_OK;
  dev->backend->enter(dev->queue);
  uint64_t capture = dev->backend->host_capture(dev->queue);
  if (dev->host_graph && dev->host_graph->host_capture != capture) leave_host_capture(dev);
  gk_status status = capture && !dev->host_graph ? join_host_capture(dev, capture) : GK_OK;
  dev->backend->leave(dev->queue);
  return status;
}

static gk_status refuse_host_capture(device *dev) {
  gk_status status = follow_host_capture(dev);
  if (status != GK_OK || !dev->host_graph) return status;
  return context_fail(dev->cx, GK_ERROR_CAPTURE,
                      "capture: gk's own graphs cannot be used while the host captures the stream");
}

// ---- gk's own graphs ----

gk_status gk_capture_begin(gk_context *cx, gk_device id) {
  if (cx->recording) {
    return context_fail(cx, GK_ERROR_CAPTURE, "capture: a graph is already being recorded");
  }
  device *dev;
  gk_status status = context_device(cx, id, &dev);
  if (status != GK_OK) return status;
  if (!dev->backend->capture_begin) {
    return context_fail(cx, GK_ERROR_CAPTURE, "capture: %s has no graphs", gk_device_name(id));
  }
  status = refuse_host_capture(dev);
  if (status != GK_OK) return status;
  gk_graph *graph = new_graph(dev);
  if (!graph) return GK_ERROR_MEMORY;
  gk_context_retain(cx);

  dev->backend->enter(dev->queue);
  status = dev->backend->capture_begin(dev->queue);
  dev->backend->leave(dev->queue);
  if (status == GK_OK) {
    cx->recording = graph;
    graph->profiled = profile_enter(cx);
  } else {
    allocator_stop_recording(&dev->allocator);
    gk_graph_release(graph);
  }
  return device_status(dev, "capture", status);
}

gk_status gk_capture_end(gk_context *cx, gk_graph **out) {
  gk_graph *graph = cx->recording;
  if (!graph) return context_fail(cx, GK_ERROR_CAPTURE, "capture: no graph is being recorded");
  device *dev = graph->device;
  cx->recording = NULL;
  dev->backend->enter(dev->queue);
  gk_status status = dev->backend->capture_end(dev->queue, out ? &graph->runnable : NULL);
  dev->backend->leave(dev->queue);
  allocator_stop_recording(&dev->allocator);
  profile_leave(cx, graph->profiled, "capture", false, dev);
  status = device_status(dev, "capture", status);
  if (status == GK_OK && out) {
    *out = graph;
  } else {
    gk_graph_release(graph);
  }
  return status;
}

// Bumps the version of everything that a run writes, so that a backward pass notices. The graph's
// own tensors are exempt on the first run: that gives them the values which saved state recorded
// with them expects. Each later run overwrites those values.
static void count_writes(gk_graph *graph) {
  for (size_t i = 0; i < graph->count; i++) {
    graph->retained[i].storage->version += graph->retained[i].written;
  }
  if (graph->has_run) allocator_count_replay(&graph->device->allocator, graph->pool);
  graph->has_run = true;
}

static gk_status launch(gk_graph *graph) {
  count_writes(graph);
  device *dev = graph->device;
  dev->backend->enter(dev->queue);
  if (dev->cx->profiler) profiler_note_work(dev->cx->profiler, dev);
  gk_status status = dev->backend->graph_launch(dev->queue, graph->runnable);
  dev->backend->leave(dev->queue);
  return device_status(dev, "capture", status);
}

gk_status gk_graph_launch(gk_context *cx, gk_graph *graph) {
  if (!graph || graph->device->cx != cx) {
    return context_fail(cx, GK_ERROR_ARGUMENT, "capture: graph is not one of this context's");
  }
  if (cx->recording) {
    return context_fail(cx, GK_ERROR_CAPTURE, "capture: a graph cannot run inside a recording");
  }
  for (size_t i = 0; i < graph->count; i++) {
    if (graph->retained[i].written && graph->retained[i].storage->shares > 0) {
      return context_fail(cx, GK_ERROR_ARGUMENT,
                          "capture: the graph writes to a tensor that another context shares");
    }
  }
  profile_call profiled = profile_enter(cx);
  gk_status status = refuse_host_capture(graph->device);
  if (status == GK_OK && graph->before_launch) status = graph->before_launch(cx);
  if (status == GK_OK) status = launch(graph);
  profile_leave(cx, profiled, "graph", false, graph->device);
  return status;
}
