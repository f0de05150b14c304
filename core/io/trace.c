// A profile as a trace, in Chrome's trace-event JSON: {"traceEvents": [event, ...]}.
//
// The host has one track, on which an op's inner ops nest inside it. Each GPU has a track of the
// times at which it ran the outermost ops, and each device a counter of its live bytes. Events are
// encoded one at a time, so a long trace is never whole in memory.
#include <math.h>

#include "io/formats.h"
#include "io/json.h"
#include "io/output.h"
#include "runtime/profile.h"

enum { PROCESS = 1, HOST_TRACK = 1 };  // a GPU's track is HOST_TRACK plus its slot
enum { BUFFER_BYTES = 1 << 16, LONGEST_EVENT = 1024 };

typedef struct {
  op_frame *op;
  output_file file;
  char *buffer;
  size_t used;
  bool has_events;
} trace_writer;

static void flush(trace_writer *w) {
  output_write(w->op, &w->file, w->buffer, w->used);
  w->used = 0;
}

static void put_text(trace_writer *w, const char *text) {
  memcpy(w->buffer + w->used, text, strlen(text));
  w->used += strlen(text);
}

// Takes over `event`, which is NULL if making it failed.
static void put_event(trace_writer *w, json_t *event) {
  if (w->used + 2 * (size_t)LONGEST_EVENT > BUFFER_BYTES) flush(w);
  put_text(w, w->has_events ? ",\n" : "\n");
  w->has_events = true;
  size_t flags = JSON_COMPACT | JSON_REAL_PRECISION(15);
  size_t bytes = event ? json_dumpb(event, w->buffer + w->used, LONGEST_EVENT, flags) : 0;
  if (have_memory(w->op, bytes > 0 && bytes <= LONGEST_EVENT)) w->used += bytes;
  json_decref(event);
}

static void put_name(trace_writer *w, const char *kind, int track, const char *name) {
  put_event(w, json_pack("{ss ss si si s{ss}}", "ph", "M", "name", kind, "pid", PROCESS, "tid",
                         track, "args", "name", name));
}

// A slice must not stick out of its parent, even by rounding. Eighths of a microsecond are exact
// both in binary and in nanoseconds, so a start plus a duration is exactly the end.
static double microseconds(double seconds) {
  return round(seconds * 8e6) / 8;
}

static void put_slice(trace_writer *w, const profile_span *s, int track, double start, double end) {
  json_t *args = json_pack("{ss}", "device", gk_device_name(device_in_slot(s->slot)));
  if (args && s->outermost) {
    set_member(w->op, args, "allocated", json_integer((json_int_t)s->allocated));
  }
  put_event(w,
            json_pack("{ss ss+ ss si si sf sf so}", "ph", "X", "name", s->name,
                      s->backward ? ".backward" : "", "cat", s->backward ? "backward" : "forward",
                      "pid", PROCESS, "tid", track, "ts", microseconds(start), "dur",
                      microseconds(end) - microseconds(start), "args", args));
}

static void put_live_bytes(trace_writer *w, const profile_span *s) {
  put_event(w, json_pack("{ss ss+ si sf s{sI}}", "ph", "C", "name", "memory on ",
                         gk_device_name(device_in_slot(s->slot)), "pid", PROCESS, "ts",
                         microseconds(s->host_end), "args", "bytes", (json_int_t)s->live));
}

static void put_spans(trace_writer *w, const gk_profile *profile) {
  bool is_named[DEVICE_SLOTS] = {0};
  size_t live[DEVICE_SLOTS] = {0};
  for (size_t i = 0, written = 0; i < profile->span_count && op_ok(w->op); i++) {
    const profile_span *s = &profile->spans[i];
    if (!s->outermost) continue;
    // Backwards, so that each op comes before its inner ones, which may start at the same time.
    for (size_t k = i + 1; k-- > written;) {
      const profile_span *call = &profile->spans[k];
      put_slice(w, call, HOST_TRACK, call->host_start, call->host_end);
    }
    written = i + 1;
    if (s->gpu_end > 0) {
      int track = HOST_TRACK + s->slot;
      if (!is_named[s->slot]) {
        put_name(w, "thread_name", track, gk_device_name(device_in_slot(s->slot)));
      }
      is_named[s->slot] = true;
      put_slice(w, s, track, s->gpu_start, s->gpu_end);
    }
    if (s->live != live[s->slot]) {
      live[s->slot] = s->live;
      put_live_bytes(w, s);
    }
  }
}

// A mark where the spans stop, so that the empty rest is not taken for idle time.
static void put_cut(trace_writer *w, const gk_profile *profile) {
  double time = microseconds(profile->spans[profile->span_count - 1].host_end);
  put_event(w, json_pack("{ss ss ss si si sf s{sI}}", "ph", "i", "s", "g", "name",
                         "the trace is full", "pid", PROCESS, "tid", HOST_TRACK, "ts", time, "args",
                         "calls left out", (json_int_t)profile->spans_left_out));
}

gk_status gk_profile_save_trace(gk_context *cx, const gk_profile *profile, const char *path) {
  op_frame op = op_begin(cx, "profile.save_trace");
  trace_writer w = {.op = &op, .buffer = op_host_memory(&op, BUFFER_BYTES, 1)};
  if (!OP_REQUIRE(&op, profile, "the profile is missing") ||
      !OP_REQUIRE(&op, path, "the path is missing") || !check_ending(&op, path, GK_FORMAT_TRACE)) {
    return op_end(&op);
  }
  w.file = output_begin(&op, path);
  put_text(&w, "{\"displayTimeUnit\":\"ms\",\"traceEvents\":[");
  put_name(&w, "process_name", HOST_TRACK, "gk");
  put_name(&w, "thread_name", HOST_TRACK, "host");
  put_spans(&w, profile);
  if (profile->spans_left_out > 0) put_cut(&w, profile);
  put_text(&w, "\n]}\n");
  flush(&w);
  output_end(&op, &w.file);
  return op_end(&op);
}
