// Two GPUs and an NCCL that can be made to fail, for the specs of what happens then. With the rest
// of gk it makes a libgk, to be preloaded and named in GK_NCCL_LIBRARY.
//
// Kernels are the CPU's, and collectives move nothing. The stream can be stuck: then every call
// that would wait for it in CUDA blocks, until the communicator is aborted. There is pinned memory
// for only a few allocations, ever. MOCK_NCCL chooses:
//   broken   a collective, or a replay of one, sticks, and NCCL reports an error a little later
//   stubborn the same, and an abort neither helps nor returns
//   silent   a collective sticks with no error, as on the far side of a broken link
//   refuses  a collective returns an error
//   no-start ncclCommInitRank returns an error
//   no-peer  ncclCommInitRank never returns, as when another rank's has failed
//
// Kernels run as they are recorded, and a replay does nothing. With MOCK_GRAPHS set, they run at
// each replay instead. That is only for kernels whose arguments point to no memory of the caller's.
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "backend.h"
#include "dist/nccl_library.h"

enum { SYSTEM_ERROR = 2, REMOTE_ERROR = 6, QUEUE_LENGTH = 100, MOST_PINNED = 8 };

static atomic_bool is_stuck, is_aborted;
static _Atomic double error_time;  // or 0
static bool is_recording, has_recorded_collective;
static int queued;
static void *pinned[MOST_PINNED];
static int pinned_count;

static bool mode_is(const char *name) {
  const char *mode = getenv("MOCK_NCCL");
  return mode && strcmp(mode, name) == 0;
}

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return (double)t.tv_sec + (double)t.tv_nsec * 1e-9;
}

static void wait_for_stream(void) {
  while (is_stuck) usleep(1000);
}

static void take_place_in_queue(void) {
  if (is_stuck && ++queued > QUEUE_LENGTH) wait_for_stream();
}

static void run_collective(void) {
  take_place_in_queue();
  if (is_aborted) return;
  bool is_reported = mode_is("broken") || mode_is("stubborn");
  if (is_reported && !is_stuck) error_time = now() + 0.3;
  if (is_reported || mode_is("silent")) is_stuck = true;
}

// ---- The back end ----

static int count_devices(char *why, size_t size) {
  return 2;
}

static queue *open_device(int index, char *why, size_t size) {
  queue *q = cpu_backend()->open(0, why, size);
  if (q) q->identity[0] = (char)index;
  return q;
}

static void *stream_of(queue *q) {
  return NULL;
}

static void release(queue *q, void *memory) {
  wait_for_stream();
  cpu_backend()->release(q, memory);
}

static void *allocate_pinned(queue *q, size_t bytes) {
  return pinned_count < MOST_PINNED ? pinned[pinned_count++] = malloc(bytes) : NULL;
}

static bool is_pinned(const void *memory) {
  for (int i = 0; i < pinned_count; i++) {
    if (pinned[i] == memory) return true;
  }
  return false;
}

static bool is_idle(queue *q) {
  return !is_stuck;
}

static gk_status sync_stream(queue *q) {
  wait_for_stream();
  return GK_OK;
}

static gk_status timer_stop(queue *q, double *seconds) {
  wait_for_stream();
  return cpu_backend()->timer_stop(q, seconds);
}

// Kernels run at once, so an event has the time at which it was recorded.
typedef struct {
  double time;
  bool follows_stuck;
} mock_event;

static gk_status event_record(queue *q, void **event) {
  if (is_recording) return queue_fail(q, GK_ERROR_DEVICE, "mock: an event went into a graph");
  if (!*event) *event = malloc(sizeof(mock_event));
  if (!*event) return queue_fail(q, GK_ERROR_MEMORY, "mock: no memory for an event");
  *(mock_event *)*event = (mock_event){now(), is_stuck};
  return GK_OK;
}

static gk_status event_query(queue *q, void *event, bool *is_reached) {
  *is_reached = !is_stuck || !((mock_event *)event)->follows_stuck;
  return GK_OK;
}

static gk_status event_elapsed(queue *q, void *from, void *to, double *seconds) {
  wait_for_stream();
  *seconds = ((mock_event *)to)->time - ((mock_event *)from)->time;
  return GK_OK;
}

static void event_release(queue *q, void *event) {
  free(event);
}

static gk_status download(queue *q, const download_args *args) {
  if (!is_pinned(args->target)) wait_for_stream();
  return cpu_backend()->download(q, args);
}

// A graph is a list of launches. Each is followed by its arguments, and by an upload's bytes.
typedef struct launch {
  gk_status (*run)(queue *q, const void *args);
  struct launch *next;
  max_align_t args[];
} launch;

static launch *recorded, **next_launch;  // the second is NULL unless launches are being kept

static void *keep_launch(gk_status (*run)(queue *, const void *), const void *args, size_t size,
                         size_t more) {
  launch *l = calloc(1, sizeof *l + size + more);
  if (!l) abort();
  l->run = run;
  *next_launch = l;
  next_launch = &l->next;
  return memcpy(l->args, args, size);
}

#define RECORDABLE(name)                                                  \
  static gk_status run_##name(queue *q, const void *args) {               \
    return cpu_backend()->name(q, args);                                  \
  }                                                                       \
  static gk_status recordable_##name(queue *q, const name##_args *args) { \
    if (!next_launch) return run_##name(q, args);                         \
    keep_launch(run_##name, args, sizeof *args, 0);                       \
    return GK_OK;                                                         \
  }
ALL_KERNELS(RECORDABLE)

static gk_status upload(queue *q, const upload_args *args) {
  if (!next_launch) return run_upload(q, args);
  upload_args *kept = keep_launch(run_upload, args, sizeof *args, args->bytes);
  kept->source = memcpy(kept + 1, args->source, args->bytes);
  return GK_OK;
}

static gk_status fill(queue *q, const fill_args *args) {
  take_place_in_queue();
  return recordable_fill(q, args);
}

static gk_status capture_begin(queue *q) {
  is_recording = true;
  recorded = NULL;
  next_launch = getenv("MOCK_GRAPHS") ? &recorded : NULL;
  return GK_OK;
}

static void graph_release(queue *q, void *graph) {
  for (launch *l = graph, *next; l; l = next) {
    next = l->next;
    free(l);
  }
}

static gk_status capture_end(queue *q, void **graph) {
  is_recording = false;
  next_launch = NULL;
  if (graph) {
    *graph = recorded;
  } else {
    graph_release(q, recorded);
  }
  return GK_OK;
}

// No op is running in a replay, so its kernels' scratch memory is a list of the mock's own.
static void *replay_scratch(void *owner, size_t bytes) {
  enum { ALIGNMENT = 256 };
  launch **list = owner, *l = aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 2) * ALIGNMENT);
  if (!l) return NULL;
  l->next = *list;
  *list = l;
  return (char *)l + ALIGNMENT;
}

static gk_status graph_launch(queue *q, void *graph) {
  if (has_recorded_collective) run_collective();
  gk_status status = GK_OK;
  launch *scratch = NULL;
  q->op = "graph";
  q->scratch = replay_scratch;
  q->owner = (void *)&scratch;
  for (launch *l = graph; l && status == GK_OK; l = l->next) status = l->run(q, l->args);
  q->owner = NULL;
  graph_release(q, scratch);
  return status;
}

const backend *cuda_backend(void) {
  static backend table;
  table = *cpu_backend();
#define USE_RECORDABLE(name) table.name = recordable_##name;
  ALL_KERNELS(USE_RECORDABLE)
  table.upload = upload;
  table.is_host = false;
  table.count = count_devices;
  table.open = open_device;
  table.stream = stream_of;
  table.release = release;
  table.allocate_pinned = allocate_pinned;
  table.release_pinned = release;
  table.is_idle = is_idle;
  table.sync = sync_stream;
  table.timer_stop = timer_stop;
  table.event_record = event_record;
  table.event_query = event_query;
  table.event_elapsed = event_elapsed;
  table.event_release = event_release;
  table.download = download;
  table.fill = fill;
  table.capture_begin = capture_begin;
  table.capture_end = capture_end;
  table.graph_launch = graph_launch;
  table.graph_release = graph_release;
  return &table;
}

// ---- NCCL ----

#define DECLARE(result, name, ...) GK_API result nccl##name(__VA_ARGS__);
NCCL_LIBRARY_FUNCTIONS(DECLARE)
GK_API const char *ncclGetLastError(nccl_comm comm);

// An abort frees the communicator.
static void use(nccl_comm comm) {
  if (comm && !is_aborted) return;
  fputs("mock: the communicator is gone\n", stderr);
  abort();
}

static nccl_result collective(nccl_comm comm) {
  use(comm);
  if (mode_is("refuses")) return SYSTEM_ERROR;
  has_recorded_collective |= is_recording;
  if (!is_recording) run_collective();
  return 0;
}

nccl_result ncclGetVersion(int *version) {
  *version = 22809;
  return 0;
}

nccl_result ncclGetUniqueId(nccl_id *id) {
  return 0;
}

nccl_result ncclCommInitRank(nccl_comm *comm, int size, nccl_id id, int rank) {
  while (mode_is("no-peer")) pause();
  *comm = (nccl_comm)&queued;
  return mode_is("no-start") ? SYSTEM_ERROR : 0;
}

nccl_result ncclCommGetAsyncError(nccl_comm comm, nccl_result *state) {
  use(comm);
  *state = error_time > 0 && now() > error_time ? REMOTE_ERROR : 0;
  return 0;
}

nccl_result ncclCommAbort(nccl_comm comm) {
  use(comm);
  is_aborted = true;
  while (mode_is("stubborn")) pause();
  is_stuck = false;
  return 0;
}

const char *ncclGetErrorString(nccl_result result) {
  return result == REMOTE_ERROR ? "a network error" : "a system error";
}

const char *ncclGetLastError(nccl_comm comm) {
  return "the cable is 100% out";
}

nccl_result ncclGroupStart(void) {
  return 0;
}

nccl_result ncclGroupEnd(void) {
  return 0;
}

#define COLLECTIVE(name, ...)                                               \
  nccl_result nccl##name(__VA_ARGS__, nccl_comm comm, nccl_stream stream) { \
    return collective(comm);                                                \
  }
COLLECTIVE(Broadcast, const void *in, void *out, size_t count, nccl_type type, int root)
COLLECTIVE(AllReduce, const void *in, void *out, size_t count, nccl_type type, nccl_op op)
COLLECTIVE(AllGather, const void *in, void *out, size_t count, nccl_type type)
COLLECTIVE(Send, const void *in, size_t count, nccl_type type, int peer)
COLLECTIVE(Recv, void *out, size_t count, nccl_type type, int peer)
