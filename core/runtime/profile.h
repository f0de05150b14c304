// The profiler. The op frame tells it where each op begins and ends, and when one first queues
// work.
//
// Time and memory are charged to the outermost op, which is the one that the caller asked for. The
// ops that it calls in turn appear only as spans of the trace, so nothing is counted twice.
#ifndef GK_RUNTIME_PROFILE_H
#define GK_RUNTIME_PROFILE_H

#include "runtime/context.h"

// One call, for the trace. Times are seconds from the start of the profile.
typedef struct {
  const char *name;
  bool backward, outermost;
  int slot;  // of its device, in the context
  double host_start, host_end;
  double gpu_start, gpu_end;  // both 0 unless it is outermost and queued work on a GPU
  size_t allocated, live;     // of an outermost call: bytes that it took, and all live at its end
} profile_span;

// Later calls still count in the rows, so a profile of any length takes bounded memory.
#define MOST_SPANS 1000000

// A finished profile holds nothing of its context.
struct gk_profile {
  double seconds;
  size_t peak[DEVICE_SLOTS];
  gk_profile_row *rows;
  size_t row_count, row_capacity;
  profile_span *spans;  // in the order in which they ended
  size_t span_count, span_capacity, spans_left_out;
};

// What a call keeps between its two ends. A zeroed one is that of a call that is not profiled.
typedef struct {
  int depth;  // 1 for the outermost
  double started;
} profile_call;

profile_call profiler_enter(profiler *p);

// Call it before work is queued on `dev`, between the back end's `enter` and `leave`.
void profiler_note_work(profiler *p, device *dev);

// `name` is static. `dev` is NULL for a call that has no device, which counts as the CPU's.
void profiler_leave(profiler *p, profile_call call, const char *name, bool backward, device *dev);

// These two cost one test each while no profile runs.

static inline profile_call profile_enter(gk_context *cx) {
  return cx->profiler ? profiler_enter(cx->profiler) : (profile_call){0};
}

static inline void profile_leave(gk_context *cx, profile_call call, const char *name, bool backward,
                                 device *dev) {
  if (call.depth > 0 && cx->profiler) profiler_leave(cx->profiler, call, name, backward, dev);
}

#endif
