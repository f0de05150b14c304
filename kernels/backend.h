// The one table of functions that a device fills in.
//
// Each ops/FAMILY/args.h describes a family's kernels and lists their names. Kernel `name` takes a
// `name_args`, and every back end defines it: cpu_name, cuda_name. The core has checked shapes and
// dtypes. A kernel queues its work, writes every element of its outputs, and never waits.
#ifndef GK_KERNELS_BACKEND_H
#define GK_KERNELS_BACKEND_H

#include "common/memory.h"
#include "common/queue.h"
#include "families.h"  // the build lists every ops/FAMILY/args.h there

#define ALL_KERNELS(X) MEMORY_KERNELS(X) FAMILY_KERNELS(X)

// What `count` returns if a driver is installed but does not work, as when it is too old.
#define UNUSABLE_DRIVER (-1)

typedef struct {
  // Kernels finish before they return, and the host can address the memory.
  bool is_host;

  // The number of devices. With none, or when `open` returns NULL, `why` gets the reason.
  int (*count)(char *why, size_t size);
  queue *(*open)(int index, char *why, size_t size);
  void (*close)(queue *q);

  // NULL on a device without streams. `set_stream` is as gk_set_stream describes it.
  void *(*stream)(queue *q);
  gk_status (*set_stream)(queue *q, void *stream);

  // Bracket every call below but `allocate`, `release` and `graph_release`: they make the device
  // the thread's current one, and put back the one that was. They may nest.
  void (*enter)(queue *q);
  void (*leave)(queue *q);

  // Memory aligned to 256 bytes, or NULL. `release` may be called on any thread.
  void *(*allocate)(queue *q, size_t bytes);
  void (*release)(queue *q, void *memory);

  // Host memory, or NULL, into which a download never waits for the stream. NULL on the host.
  void *(*allocate_pinned)(queue *q, size_t bytes);
  void (*release_pinned)(queue *q, void *memory);

  // Whether kernels can use an address of the host's. NULL on a device that cannot tell.
  bool (*reaches)(queue *q, const void *address);

  // Whether `sync` would return at once, be it with an error. NULL on the host.
  bool (*is_idle)(queue *q);
  gk_status (*sync)(queue *q);
  gk_status (*timer_start)(queue *q, double lead);
  gk_status (*timer_stop)(queue *q, double *seconds);

  // Timestamps in the stream, for the profiler and for reads; NULL on the host. `event_record`
  // first makes the event if `*event` is NULL. Only `event_elapsed` waits, until `to` is reached.
  gk_status (*event_record)(queue *q, void **event);
  gk_status (*event_query)(queue *q, void *event, bool *is_reached);
  gk_status (*event_elapsed)(queue *q, void *from, void *to, double *seconds);
  void (*event_release)(queue *q, void *event);

  // NULL on a device without graphs. `capture_end` abandons the recording if `graph` is NULL.
  gk_status (*capture_begin)(queue *q);
  gk_status (*capture_end)(queue *q, void **graph);
  gk_status (*graph_launch)(queue *q, void *graph);
  void (*graph_release)(queue *q, void *graph);

  // For a device with streams. The first identifies the capture that the host is making of the
  // stream, or gives 0. The second has `done` called once the graph of that capture, and all that
  // were made from it, are gone; never after a failure. It runs on a thread that cannot use CUDA.
  uint64_t (*host_capture)(queue *q);
  gk_status (*tie_to_host_graph)(queue *q, void (*done)(void *data), void *data);

#define KERNEL_FIELD(name) gk_status (*name)(queue * q, const name##_args *args);
  ALL_KERNELS(KERNEL_FIELD)
#undef KERNEL_FIELD
} backend;

C_LINKAGE const backend *cpu_backend(void);
C_LINKAGE const backend *cuda_backend(void);  // counts no devices in a build without CUDA

#endif
