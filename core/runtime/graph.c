// Recording ops as a graph, and replaying it.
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
};

device *graph_device(const gk_graph *graph) {
  return graph->device;
}

void graph_set_launch_check(gk_graph *graph, launch_check *check) {
  graph->before_launch = check;
}

bool graph_retain_storage(gk_graph *graph, storage *s, bool written) {
  if (s->block && s->block->pool == graph->pool) return true;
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

void gk_graph_release(gk_graph *graph) {
  if (!graph) return;
  device *dev = graph->device;
  if (graph->runnable) dev->backend->graph_release(dev->queue, graph->runnable);
  for (size_t i = 0; i < graph->count; i++) storage_release(graph->retained[i].storage);
  allocator_close_pool(&dev->allocator, graph->pool);
  free(graph->retained);
  free(graph);
  gk_context_release(dev->cx);
}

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
  gk_graph *graph = malloc(sizeof *graph);
  pool *private_pool = graph ? allocator_start_recording(&dev->allocator) : NULL;
  if (!private_pool) {
    free(graph);
    return context_fail(cx, GK_ERROR_MEMORY, "capture: out of host memory");
  }
  gk_context_retain(cx);
  *graph = (gk_graph){.device = dev, .number = ++cx->recordings, .pool = private_pool};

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
  gk_status status = graph->before_launch ? graph->before_launch(cx) : GK_OK;
  if (status == GK_OK) status = launch(graph);
  profile_leave(cx, profiled, "graph", false, graph->device);
  return status;
}
