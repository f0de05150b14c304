// Contexts, their devices and memory, timing, profiles, and graph capture.
#ifndef GK_CONTEXT_H
#define GK_CONTEXT_H

#include "gk/types.h"

typedef struct gk_context gk_context;
typedef struct gk_graph gk_graph;
typedef struct gk_profile gk_profile;

typedef enum { GK_CPU, GK_CUDA } gk_device_kind;

typedef struct {
  gk_device_kind kind;
  int index;
} gk_device;

GK_API const char *gk_version(void);

// Makes a context. It touches no GPU until one is asked for. Fails only for lack of memory.
GK_API gk_status gk_context_create(gk_context **out);

// Makes a context for another thread. It starts with the parent's default device and ceiling on
// memory, and with a seed of its own, which follows from the parent's seed and from how many the
// parent has spawned since it was seeded. The two are independent from then on.
GK_API gk_status gk_context_spawn(gk_context *parent, gk_context **out);

GK_API gk_context *gk_context_retain(gk_context *cx);

// Drops the caller's reference. The context lives on until its last tensor is released.
GK_API void gk_context_release(gk_context *cx);

// The message of the latest failure, valid until the next one.
GK_API const char *gk_last_error(const gk_context *cx);

// Which kernels ran the latest grouped GEMM: "hopper", "portable", "cpu", or "" before any.
// gk_group_norm sets it too, on a GPU to "one_pass" or "two_pass".
GK_API const char *gk_last_path(const gk_context *cx);

// ---- Devices ----

// Reads "cpu", "cuda" or "cuda:N". It does not check that the device exists.
GK_API gk_status gk_device_parse(gk_context *cx, const char *name, gk_device *out);

// "cpu", "cuda" for the first GPU, "cuda:1" and so on. The string is static.
GK_API const char *gk_device_name(gk_device device);

// The one that was set, else the one that GK_DEVICE names, else the first GPU, else the CPU. Under
// mpirun or srun, the GPU is that of the process's local rank.
GK_API gk_status gk_default_device(gk_context *cx, gk_device *out);
GK_API gk_status gk_set_default_device(gk_context *cx, gk_device device);

// The number of GPUs. If it is 0, gk_last_error says why. It opens one GPU to check that it works,
// unless the CPU was chosen as the default device: then it counts all that the driver reports.
GK_API int gk_gpu_count(gk_context *cx);

// The strings live as long as the context.
typedef struct {
  const char *model;
  const char *path;  // the best kernels that it runs: "hopper", "portable" or "cpu"
  int processors;    // SMs of a GPU, threads of the CPU
  int capability;    // 90 for sm_90; 0 for the CPU
} gk_device_info;

GK_API gk_status gk_describe_device(gk_context *cx, gk_device device, gk_device_info *out);

// Waits for every device in use, and reports the first wrong value that a kernel has met.
GK_API gk_status gk_sync(gk_context *cx);

// ---- Memory ----

typedef struct {
  size_t live;      // held by tensors
  size_t peak;      // the highest `live` since gk_reset_peak
  size_t reserved;  // taken from the device: live, cached, or set aside for graphs
  size_t limit;     // the most that may be live
} gk_memory_info;

GK_API gk_status gk_memory(gk_context *cx, gk_device device, gk_memory_info *out);
GK_API gk_status gk_reset_peak(gk_context *cx, gk_device device);

// Caps the live bytes. 0 restores the default, which is the device's whole memory.
GK_API gk_status gk_set_memory_limit(gk_context *cx, gk_device device, size_t bytes);

// A ceiling over the limit of each device, those that open later too; 0 removes it. Unlike the
// limit, it is out of a script's reach.
GK_API void gk_set_memory_ceiling(gk_context *cx, size_t bytes);

// Gives cached memory back to the device, with the tables and derived layouts that only the caches
// of layouts hold there. An allocation that would fail does the same first.
GK_API gk_status gk_trim_memory(gk_context *cx, gk_device device);

// ---- Timing ----

// Starts the device's stopwatch. A GPU first idles for `lead` seconds (at most 1), so that the
// host can queue the work ahead of it and launch overhead stays out of the measurement.
GK_API gk_status gk_timer_start(gk_context *cx, gk_device device, double lead);

// Waits for the work queued since gk_timer_start, and gives its duration.
GK_API gk_status gk_timer_stop(gk_context *cx, gk_device device, double *seconds);

// ---- Profiles ----

// All calls of one op, in one pass and on one device. The ops that it calls are part of it, so rows
// add up. Two more names occur: "graph" is a launch of a graph, and "capture" a whole recording.
// Later versions may add fields at the end.
typedef struct {
  const char *name;  // static
  bool backward;
  gk_device device;  // the CPU for an op that needs none, such as a view
  int64_t calls;
  double seconds;       // by the device's clock: on a GPU, from its first kernel to its last's end
  double host_seconds;  // that the caller spent in it
  size_t allocated;     // the bytes that all calls took on the device, temporaries included
  size_t peak;          // the most by which one call raised the device's live bytes
} gk_profile_row;

// Waits for all devices, and then measures every op of the context until gk_profile_end. No op
// waits for a GPU on that account. Profiles cannot nest, or begin while a graph is recorded.
GK_API gk_status gk_profile_begin(gk_context *cx);

// Waits for all devices, as gk_sync does, and gives the profile. If `out` is NULL it abandons the
// profile, and does not wait. Measuring stops even if it fails.
GK_API gk_status gk_profile_end(gk_context *cx, gk_profile **out);
GK_API void gk_profile_release(gk_profile *profile);  // NULL is ignored

// The rows count from 0, the slowest first, and live as long as the profile. NULL past the last.
GK_API const gk_profile_row *gk_profile_get_row(const gk_profile *profile, size_t position);

// The host's time from the beginning to the end, and the most bytes that were live in between.
GK_API double gk_profile_seconds(const gk_profile *profile);
GK_API size_t gk_profile_peak(const gk_profile *profile, gk_device device);

// Writes the first million calls as Chrome trace-event JSON, which Perfetto opens. An old file is
// replaced only once the new one is whole.
GK_API gk_status gk_profile_save_trace(gk_context *cx, const gk_profile *profile, const char *path);

// ---- Graphs ----

// From here to gk_capture_end, ops on this GPU are recorded and not run. Whatever needs their
// results on the host, and any op on another device, fails with GK_ERROR_CAPTURE.
GK_API gk_status gk_capture_begin(gk_context *cx, gk_device device);

// Ends the recording, or abandons it if `out` is NULL. The graph keeps the memory of every tensor
// that its ops touched, whether or not the caller does.
GK_API gk_status gk_capture_end(gk_context *cx, gk_graph **out);

// Queues one run of the recorded ops.
GK_API gk_status gk_graph_launch(gk_context *cx, gk_graph *graph);
GK_API void gk_graph_release(gk_graph *graph);

#endif
