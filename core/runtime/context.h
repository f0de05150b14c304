// The inside of a context: its open devices, its message, and the graph being recorded.
#ifndef GK_RUNTIME_CONTEXT_H
#define GK_RUNTIME_CONTEXT_H

#include "gk.h"
#include "gk/bindings.h"
#include "runtime/allocator.h"

#define MAX_GPUS 16
#define DEVICE_SLOTS (1 + MAX_GPUS)
#define FULL_LAYOUTS 16

typedef struct read_slot read_slot;

typedef struct {
  gk_context *cx;
  gk_device id;
  const backend *backend;
  queue *queue;
  allocator allocator;
  size_t chosen_limit;  // by gk_set_memory_limit, or 0
  bool is_timing;
  bool is_lent_stream;    // the host knows the stream, and may capture it
  gk_graph *host_graph;   // what gk keeps for the host's capture in progress, or NULL
  read_slot *read_slots;  // those that are free; see read.c
  // NULL unless the device's work can wait for other ranks. It gives the cause once they are lost.
  const char *(*link_failure)(gk_context *cx);
} device;

typedef struct profiler profiler;

struct gk_context {
  atomic_int references;
  atomic_int owners;              // those references that are not a storage's
  device *devices[DEVICE_SLOTS];  // the CPU, then the GPUs; each is opened on first use
  gk_device default_device;
  bool has_default;
  bool fell_back;  // see gk_take_fallback
  char why_no_gpu[256];
  uint64_t seed;          // where the generator of a device that opens later starts
  uint64_t spawned;       // contexts, since it was seeded
  size_t memory_ceiling;  // or 0
  atomic_size_t lent_bytes;
  gk_allocator_options host_allocators[DEVICE_SLOTS];  // zeroed where gk's own serves
  uint64_t draws;                                      // see gk_draw_count
  gk_graph *recording;
  uint64_t recordings;       // numbers the graphs
  const char *uncapturable;  // see gk_take_uncapturable
  profiler *profiler;        // NULL unless a profile runs
  const char *path;
  char message[1024];

  // The layouts that have cached something, and core/layout's function that frees what only their
  // caches hold on a device. The list has a lock, since a layout may be released on any thread.
  gk_layout *caching;
  pthread_mutex_t caching_lock;
  void (*drop_cached)(const device *dev);

  // The full layouts that ops have asked for lately, under the same lock, and core/layout's
  // function that releases them. Their tensors keep the context alive, so they go with its last
  // owner.
  gk_layout *full_layouts[FULL_LAYOUTS];
  void (*drop_full_layouts)(gk_context *cx);

  // The state of core/dist, from its first use. It is closed just before the devices are.
  void *dist;
  void (*close_dist)(void *dist);
};

// A storage's reference.
void context_retain(gk_context *cx);
void context_release(gk_context *cx);

// Keeps a message and returns `status`. The values may include the previous message.
gk_status context_fail(gk_context *cx, gk_status status, const char *format, ...) PRINTF_LIKE(3);

// A device's position in the context's `devices`, or -1 for a value that names none; and back.
int device_slot(gk_device id);
gk_device device_in_slot(int slot);

// Fails with the message for a value that names no device.
gk_status refuse_device(gk_context *cx, gk_device id);

// Opens the device if need be. `*out` is NULL after a failure.
gk_status context_device(gk_context *cx, gk_device id, device **out);

void device_close(device *dev);
void device_free_read_slots(device *dev);

// What a block is for, which decides whether it comes from the host's allocator.
typedef enum { FOR_RESULT, FOR_TEMPORARY, FOR_CACHE } memory_use;

// Takes a block, and frees what is cached on the device before it gives up. On NULL, `why` has the
// reason. The request needs no stream.
#define WHY_SIZE 160
block *device_take(device *dev, gk_allocation request, memory_use use, char why[WHY_SIZE]);

// Sets the allocator's limit from the chosen one and the context's ceiling.
void device_apply_limit(device *dev);

// Passes on a back end's status, with its message under the name of `what`.
gk_status device_status(device *dev, const char *what, gk_status status);

// Reports, and forgets, the wrong value that a kernel met. The device must be idle.
gk_status device_take_fault(device *dev);

// Waits for the device and reports its fault, or the failure of its link.
gk_status device_sync(device *dev, const char *what);

// The same, but only until a recorded event is reached.
gk_status device_wait_for(device *dev, void *event, const char *what);

// Fails, saying that `what` needs to wait for the device, if a graph is being recorded. `what` is a
// static string.
gk_status refuse_capture(gk_context *cx, const char *what);

// The same for what waits for one device, whose stream the host may be capturing too.
gk_status refuse_capture_on(device *dev, const char *what);

// Brings `host_graph` up to date. Whatever queues work or takes memory calls it first.
gk_status follow_host_capture(device *dev);
void leave_host_capture(device *dev);

// The number of the graph, be it gk's or the host's, that records the device's work; else 0.
uint64_t recording_number(const device *dev);

#endif
