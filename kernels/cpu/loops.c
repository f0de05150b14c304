// The loops that CPU kernels are built from: vectorised conversions to and from f32 and i64, and
// parallel loops over tasks, over the spans of a strided walk or over the rows of a matrix.
#include "cpu/cpu.h"
#include "cpu/f16.h"

// Each dtype has its own loop, and a second one for unit stride, so that they vectorise.
#define FOR_STRIDED(statement)                                               \
  do {                                                                       \
    if (stride == 1) {                                                       \
      for (int64_t i = 0, at = 0; i < count; i++, at++) (statement);         \
    } else {                                                                 \
      for (int64_t i = 0, at = 0; i < count; i++, at += stride) (statement); \
    }                                                                        \
  } while (0)

VECTORISED static void load_span_loops(float *to, const void *from, gk_dtype dtype, int64_t stride,
                                       int64_t count) {
#define ROW(listed, ...)                               \
  case listed:                                         \
    FOR_STRIDED(to[i] = load_float(from, listed, at)); \
    break;
#define INTEGER_ROW(listed, ...) \
  case listed: FOR_STRIDED(to[i] = (float)load_integer(from, listed, at)); break;
  switch (dtype) {
    FLOAT_DTYPES(ROW)
    INTEGER_DTYPES(INTEGER_ROW)
    default: __builtin_unreachable();
  }
#undef INTEGER_ROW
#undef ROW
}

void load_span(float *to, const void *from, gk_dtype dtype, int64_t stride, int64_t count) {
  int64_t done = dtype == GK_F16 && stride == 1 ? load_f16_vectors(to, from, count) : 0;
  load_span_loops(to + done, element_at(from, GK_F16, done), dtype, stride, count - done);
}

VECTORISED static void store_span_loops(void *to, gk_dtype dtype, int64_t stride, const float *from,
                                        int64_t count) {
#define ROW(listed, ...) \
  case listed: FOR_STRIDED(store_float(to, listed, at, from[i])); break;
  switch (dtype) {
    FLOAT_DTYPES(ROW)
    default: __builtin_unreachable();
  }
#undef ROW
}

void store_span(void *to, gk_dtype dtype, int64_t stride, const float *from, int64_t count) {
  int64_t done = dtype == GK_F16 && stride == 1 ? store_f16_vectors(to, from, count) : 0;
  store_span_loops(element_at(to, GK_F16, done), dtype, stride, from + done, count - done);
}

VECTORISED static void load_integer_span_loops(int64_t *to, const void *from, gk_dtype dtype,
                                               int64_t stride, int64_t count) {
#define ROW(listed, ...) \
  case listed: FOR_STRIDED(to[i] = load_integer(from, listed, at)); break;
  switch (dtype) {
    INTEGER_DTYPES(ROW)
    default: __builtin_unreachable();
  }
#undef ROW
}

void load_integer_span(int64_t *to, const void *from, gk_dtype dtype, int64_t stride,
                       int64_t count) {
  load_integer_span_loops(to, from, dtype, stride, count);
}

VECTORISED static void store_integer_span_loops(void *to, gk_dtype dtype, int64_t stride,
                                                const int64_t *from, int64_t count) {
  switch (dtype) {
    case GK_I64: FOR_STRIDED(store_integer(to, GK_I64, at, from[i])); break;
    case GK_I32: FOR_STRIDED(store_integer(to, GK_I32, at, from[i])); break;
    case GK_U8: FOR_STRIDED(store_integer(to, GK_U8, at, from[i])); break;
    case GK_BOOL: FOR_STRIDED(store_integer(to, GK_BOOL, at, from[i])); break;
    default: FOR_STRIDED(store_integer(to, dtype, at, from[i]));
  }
}

void store_integer_span(void *to, gk_dtype dtype, int64_t stride, const int64_t *from,
                        int64_t count) {
  store_integer_span_loops(to, dtype, stride, from, count);
}

// A thread takes about a sixteenth of its share at a time, but within these amounts of work. One
// more thread is asked for each least chunk.
#define CHUNKS_PER_THREAD 16
#define LEAST_CHUNK (PARALLEL_ELEMENTS / 4)
#define LARGEST_CHUNK (PARALLEL_ELEMENTS * 2)

int loop_threads(const queue *q, int64_t count, int64_t work) {
  if (count <= 1 || work < PARALLEL_ELEMENTS) return 1;
  return (int)min64(q->sm_count, min64(count, work / LEAST_CHUNK));
}

void parallel_for(queue *q, int64_t count, int64_t work, range_function *visit, const void *args) {
  int threads = loop_threads(q, count, work);
  int64_t chunk_work = min64(max64(work / threads / CHUNKS_PER_THREAD, LEAST_CHUNK), LARGEST_CHUNK);
  int64_t chunk = threads == 1 ? count : max64(1, count / max64(1, work / chunk_work));
  pool_run(cpu_of(q)->pool, threads, chunk, visit, (task_range){q, args, 0, count});
}

// A span has a fixed cost, so in rows shorter than this it is cheaper to stride down a column.
#define SHORT_ROW 24

// Spans run along `axis`, which is cut into `chunks` of SPAN. The axes after it have `inner`
// positions in all. Those are visited in turn for each chunk, while that chunk is in the cache.
typedef struct {
  int axis;
  int64_t inner, chunks;
} span_plan;

static span_plan plan_spans(const walk *w) {
  span_plan plan = {w->rank - 1, 1};
  int64_t inner = w->size[plan.axis];
  for (int axis = plan.axis - 1; axis >= 0 && inner < SHORT_ROW; inner *= w->size[axis--]) {
    if (w->size[axis] > w->size[plan.axis]) plan = (span_plan){axis, inner};
  }
  plan.chunks = ceil_div(w->size[plan.axis], SPAN);
  return plan;
}

static void find_span(span *s, const walk *w, span_plan plan, int64_t number) {
  int64_t length = w->size[plan.axis], first = number * SPAN, offset[WALK_OPERANDS];
  bool is_flat = w->rank == 1;  // the general way would add a fifth to the time of a simple op
  s->position = first;
  if (!is_flat) {
    int64_t chunk = number / plan.inner;
    first = chunk % plan.chunks * SPAN;
    s->position = (chunk / plan.chunks * length + first) * plan.inner + number % plan.inner;
    walk_offsets(w, s->position, w->operands, offset);
  }
  s->count = min64(SPAN, length - first);
  s->step = plan.inner;
  for (int i = 0; i < w->operands; i++) {
    const strided *x = &w->operand[i];
    s->stride[i] = x->stride[plan.axis];
    s->data[i] =
        x->data ? element_at(x->data, x->dtype, is_flat ? first * s->stride[i] : offset[i]) : NULL;
  }
}

typedef struct {
  const walk *walk;
  span_plan plan;
  span_function *visit;
  const void *args;
} span_loop;

static void visit_spans(task_range r) {
  const span_loop *loop = r.args;
  span s = {0};
  FOR_RANGE (number, r) {
    find_span(&s, loop->walk, loop->plan, number);
    loop->visit(&s, loop->args);
  }
}

static void loop_over_spans(queue *q, const walk *w, int64_t work, span_function *visit,
                            const void *args) {
  if (w->count == 0) return;
  span_loop loop = {w, plan_spans(w), visit, args};
  parallel_for(q, w->count / w->size[loop.plan.axis] * loop.plan.chunks, work, visit_spans, &loop);
}

void for_each_span(queue *q, const walk *w, span_function *visit, const void *args) {
  loop_over_spans(q, w, w->count, visit, args);
}

void for_each_span_in_order(queue *q, const walk *w, span_function *visit, const void *args) {
  loop_over_spans(q, w, 0, visit, args);
}

typedef struct {
  row_function *visit;
  const void *args;
  char *workspaces;
  size_t pitch;
} row_loop;

static void visit_rows(task_range r) {
  const row_loop *loop = r.args;
  row_worker worker = {r.queue, loop->args, loop->workspaces + (size_t)r.thread * loop->pitch};
  FOR_RANGE (row, r) loop->visit(&worker, row);
}

gk_status for_each_row(queue *q, int64_t count, int64_t length, size_t workspace_bytes,
                       row_function *visit, const void *args) {
  if (count == 0) return GK_OK;
  size_t pitch = (size_t)round_up((int64_t)workspace_bytes, CACHE_LINE);
  size_t bytes = (size_t)loop_threads(q, count, count * length) * pitch;
  char none, *workspaces = bytes > 0 ? queue_scratch(q, bytes) : &none;
  if (!workspaces) return GK_ERROR_MEMORY;
  parallel_for(q, count, count * length, visit_rows, &(row_loop){visit, args, workspaces, pitch});
  return GK_OK;
}
