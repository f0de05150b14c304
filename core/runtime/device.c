// Devices: their names, opening them, turning what they report into messages, and their timers.
#include <inttypes.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/launcher.h"
#include "runtime/tensor.h"

static const char *const DEVICE_NAMES[DEVICE_SLOTS] = {
    "cpu",    "cuda",   "cuda:1",  "cuda:2",  "cuda:3",  "cuda:4",  "cuda:5",  "cuda:6", "cuda:7",
    "cuda:8", "cuda:9", "cuda:10", "cuda:11", "cuda:12", "cuda:13", "cuda:14", "cuda:15"};

int device_slot(gk_device id) {
  if (id.kind == GK_CPU) return id.index == 0 ? 0 : -1;
  return id.kind == GK_CUDA && id.index >= 0 && id.index < MAX_GPUS ? 1 + id.index : -1;
}

gk_device device_in_slot(int slot) {
  return slot == 0 ? (gk_device){GK_CPU, 0} : (gk_device){GK_CUDA, slot - 1};
}

const char *gk_device_name(gk_device id) {
  int slot = device_slot(id);
  return slot < 0 ? "no device" : DEVICE_NAMES[slot];
}

gk_status gk_device_parse(gk_context *cx, const char *name, gk_device *out) {
  const char *canonical = strcmp(name, "cuda:0") == 0 ? "cuda" : name;
  for (int slot = 0; slot < DEVICE_SLOTS; slot++) {
    if (strcmp(canonical, DEVICE_NAMES[slot]) != 0) continue;
    *out = device_in_slot(slot);
    return GK_OK;
  }
  return context_fail(cx, GK_ERROR_ARGUMENT,
                      "device must be \"cpu\", \"cuda\" or \"cuda:N\" (N below %d), got \"%.64s\"",
                      MAX_GPUS, name);
}

static gk_status read_memory_check(gk_context *cx, memory_check *check) {
  const char *value = getenv("GK_MEMORY_CHECK");
  if (!value || !*value) {
    *check = CHECK_NOTHING;
  } else if (strcmp(value, "guards") == 0) {
    *check = CHECK_GUARDS;
  } else if (strcmp(value, "exact") == 0) {
    *check = CHECK_EXACT;
  } else {
    return context_fail(cx, GK_ERROR_ARGUMENT, "GK_MEMORY_CHECK is \"%.64s\", not guards or exact",
                        value);
  }
  return GK_OK;
}

static gk_status seed_new_device(device *dev) {
  rng_state start = {.seed = dev->cx->seed};
  dev->backend->enter(dev->queue);
  gk_status status =
      dev->backend->upload(dev->queue, &(upload_args){dev->queue->rng, &start, sizeof start});
  dev->backend->leave(dev->queue);
  return device_status(dev, gk_device_name(dev->id), status);
}

static gk_status device_open(gk_context *cx, gk_device id, device **out) {
  memory_check check = CHECK_NOTHING;
  gk_status status = read_memory_check(cx, &check);
  if (status != GK_OK) return status;

  const backend *table = id.kind == GK_CPU ? cpu_backend() : cuda_backend();
  const char *name = gk_device_name(id);
  char why[512];
  int count = table->count(why, sizeof why);
  if (count > 0 && id.index >= count) {
    return context_fail(cx, GK_ERROR_DEVICE, "%s is not available: this machine has %d GPU%s", name,
                        count, count == 1 ? "" : "s");
  }
  queue *q = count > 0 ? table->open(id.index, why, sizeof why) : NULL;
  if (!q) return context_fail(cx, GK_ERROR_DEVICE, "%s is not available: %s", name, why);

  device *dev = malloc(sizeof *dev);
  if (!dev) {
    table->close(q);
    return context_fail(cx, GK_ERROR_MEMORY, "out of memory while opening %s", name);
  }
  *dev = (device){.cx = cx, .id = id, .backend = table, .queue = q};
  allocator_init(&dev->allocator, table, q, check);
  device_apply_limit(dev);
  status = seed_new_device(dev);
  if (status == GK_OK) {
    *out = dev;
  } else {
    device_close(dev);
  }
  return status;
}

void device_close(device *dev) {
  device_free_read_slots(dev);
  allocator_destroy(&dev->allocator);
  dev->backend->close(dev->queue);
  free(dev);
}

gk_status refuse_device(gk_context *cx, gk_device id) {
  return context_fail(cx, GK_ERROR_ARGUMENT, "there is no device of kind %d and index %d",
                      (int)id.kind, id.index);
}

gk_status context_device(gk_context *cx, gk_device id, device **out) {
  int slot = device_slot(id);
  *out = NULL;
  if (slot < 0) return refuse_device(cx, id);
  gk_status status = cx->devices[slot] ? GK_OK : device_open(cx, id, &cx->devices[slot]);
  *out = cx->devices[slot];
  return status;
}

gk_status gk_get_stream(gk_context *cx, gk_device id, void **stream) {
  device *dev;
  gk_status status = context_device(cx, id, &dev);
  if (!dev) return status;
  if (!dev->backend->stream) {
    return context_fail(cx, GK_ERROR_ARGUMENT, "%s has no streams", gk_device_name(id));
  }
  *stream = dev->backend->stream(dev->queue);
  dev->is_lent_stream = dev->backend->host_capture != NULL;
  return GK_OK;
}

gk_status gk_set_stream(gk_context *cx, gk_device id, void *stream) {
  void *in_use = NULL;
  gk_status status = gk_get_stream(cx, id, &in_use);
  if (status != GK_OK || in_use == stream) return status;
  device *dev = cx->devices[device_slot(id)];
  if (cx->recording && graph_device(cx->recording) == dev) {
    return context_fail(cx, GK_ERROR_CAPTURE, "the stream of %s cannot change while gk records it",
                        gk_device_name(id));
  }
  dev->backend->enter(dev->queue);
  status = dev->backend->set_stream(dev->queue, stream);
  dev->backend->leave(dev->queue);
  return device_status(dev, "set_stream", status);
}

static int count_gpus(gk_context *cx) {
  int count = cuda_backend()->count(cx->why_no_gpu, sizeof cx->why_no_gpu);
  return count < MAX_GPUS ? count : MAX_GPUS;
}

// The ranks of one machine take its GPUs in turn.
static gk_device own_gpu(int count) {
  return (gk_device){GK_CUDA, count > 0 ? find_launcher().local_rank % count : 0};
}

static bool has_open_gpu(const gk_context *cx) {
  for (int index = 0; index < MAX_GPUS; index++) {
    if (cx->devices[device_slot((gk_device){GK_CUDA, index})]) return true;
  }
  return false;
}

// Only opening a GPU shows that it works. That takes memory on it, so no other is opened than the
// one that the process uses anyway, and none by a process that has chosen the CPU.
int gk_gpu_count(gk_context *cx) {
  int count = count_gpus(cx);
  gk_device id;
  if (count > 0 && !has_open_gpu(cx)) gk_default_device(cx, &id);
  if (count > 0 && cx->has_default && cx->default_device.kind == GK_CPU) return count;
  device *own;
  return has_open_gpu(cx) || context_device(cx, own_gpu(count), &own) == GK_OK ? count : 0;
}

gk_status gk_set_default_device(gk_context *cx, gk_device id) {
  device *dev;
  gk_status status = context_device(cx, id, &dev);
  if (status != GK_OK) return status;
  cx->default_device = id;
  cx->has_default = true;
  return GK_OK;
}

// A GPU that is there but will not open is an error: falling back in silence would hide it.
static gk_status choose_default(gk_context *cx) {
  const char *name = getenv("GK_DEVICE");
  gk_device id = {GK_CPU, 0};
  if (!name || !*name) {
    int count = count_gpus(cx);
    cx->fell_back = count == UNUSABLE_DRIVER;
    return gk_set_default_device(cx, count > 0 ? own_gpu(count) : id);
  }
  gk_status status = gk_device_parse(cx, name, &id);
  if (status == GK_OK) status = gk_set_default_device(cx, id);
  return status == GK_OK ? GK_OK : context_fail(cx, status, "GK_DEVICE: %s", cx->message);
}

gk_status gk_default_device(gk_context *cx, gk_device *out) {
  gk_status status = cx->has_default ? GK_OK : choose_default(cx);
  *out = cx->default_device;
  return status;
}

const char *gk_take_fallback(gk_context *cx) {
  bool fell_back = cx->fell_back;
  cx->fell_back = false;
  return fell_back ? cx->why_no_gpu : NULL;
}

gk_status gk_describe_device(gk_context *cx, gk_device id, gk_device_info *out) {
  device *dev;
  gk_status status = context_device(cx, id, &dev);
  if (!dev) return status;
  const queue *q = dev->queue;
  *out = (gk_device_info){q->model, q->best_path, q->sm_count, q->capability};
  return GK_OK;
}

gk_status device_status(device *dev, const char *what, gk_status status) {
  return status == GK_OK ? GK_OK
                         : context_fail(dev->cx, status, "%s: %s", what, dev->queue->message);
}

gk_status device_take_fault(device *dev) {
  fault_record f = *dev->queue->fault;
  if (f.kind == FAULT_NONE) return GK_OK;
  dev->queue->fault->kind = FAULT_NONE;
  gk_context *cx = dev->cx;
  switch (f.kind) {
    case FAULT_RANGE:
      return context_fail(cx, GK_ERROR_DATA, "%s: %s holds %" PRId64 ", outside 0 .. %" PRId64,
                          f.op, f.argument, f.value, f.limit - 1);
    case FAULT_NEGATIVE:
      return context_fail(cx, GK_ERROR_DATA, "%s: %s holds %" PRId64 ", which is negative", f.op,
                          f.argument, f.value);
    case FAULT_SUM:
      return context_fail(cx, GK_ERROR_DATA,
                          "%s: %s add up to %" PRId64 ", but there are %" PRId64 " rows", f.op,
                          f.argument, f.value, f.limit);
    case FAULT_EXCESS:
      return context_fail(cx, GK_ERROR_DATA,
                          "%s: %s add up to more than the layout's %" PRId64 " positions", f.op,
                          f.argument, f.limit);
    case FAULT_WEIGHTS:
      return context_fail(cx, GK_ERROR_DATA,
                          "%s: %s must be finite and not negative, with at least %" PRId64
                          " above 0 in each row, but the row with index %" PRId64 " is not",
                          f.op, f.argument, f.limit, f.value);
    case FAULT_ZERO:
      return context_fail(cx, GK_ERROR_DATA, "%s: %s holds 0, which cannot divide", f.op,
                          f.argument);
    default:
      return context_fail(cx, GK_ERROR_DEVICE,
                          "%s: a kernel wrote byte %" PRId64 " of a buffer of %" PRId64 " bytes",
                          f.op, f.value, f.limit);
  }
}

// Until the event is reached or, with none, the device is idle. The link is asked last, since its
// failure also ends the device's work.
static gk_status poll_until(device *dev, void *event) {
  for (;; sched_yield()) {
    bool is_over = !event && dev->backend->is_idle(dev->queue);
    gk_status status = event ? dev->backend->event_query(dev->queue, event, &is_over) : GK_OK;
    const char *cause = dev->link_failure ? dev->link_failure(dev->cx) : NULL;
    if (cause) return queue_fail(dev->queue, GK_ERROR_DEVICE, "%s", cause);
    if (is_over || status != GK_OK) return status;
  }
}

gk_status device_sync(device *dev, const char *what) {
  gk_status status = refuse_capture_on(dev, what);
  if (status != GK_OK) return status;
  dev->backend->enter(dev->queue);
  if (dev->link_failure) status = poll_until(dev, NULL);
  if (status == GK_OK) status = dev->backend->sync(dev->queue);
  dev->backend->leave(dev->queue);
  return status == GK_OK ? device_take_fault(dev) : device_status(dev, what, status);
}

// A later kernel may be in the middle of writing the fault, so that is read after a whole sync.
gk_status device_wait_for(device *dev, void *event, const char *what) {
  gk_status status = refuse_capture_on(dev, what);
  if (status != GK_OK) return status;
  dev->backend->enter(dev->queue);
  status = poll_until(dev, event);
  dev->backend->leave(dev->queue);
  bool has_fault = status == GK_OK && dev->queue->fault->kind != FAULT_NONE;
  return has_fault ? device_sync(dev, what) : device_status(dev, what, status);
}

// ---- Timing ----

gk_status gk_timer_start(gk_context *cx, gk_device id, double lead) {
  if (!(lead >= 0 && lead <= 1)) {
    return context_fail(cx, GK_ERROR_ARGUMENT, "time: lead must be from 0 to 1, got %g", lead);
  }
  device *dev;
  gk_status status = context_device(cx, id, &dev);
  if (dev) status = refuse_capture_on(dev, "time");
  if (!dev || status != GK_OK) return status;
  dev->backend->enter(dev->queue);
  status = dev->backend->timer_start(dev->queue, lead);
  dev->backend->leave(dev->queue);
  dev->is_timing = status == GK_OK;
  return device_status(dev, "time", status);
}

gk_status gk_timer_stop(gk_context *cx, gk_device id, double *seconds) {
  device *dev;
  gk_status status = context_device(cx, id, &dev);
  if (dev) status = refuse_capture_on(dev, "time");
  if (!dev || status != GK_OK) return status;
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
