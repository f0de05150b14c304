// What the CPU kernels share: their declarations, the device's state, and the loops in loops.c.
//
// Most kernels convert a span of elements to f32 on the stack, compute on it in a loop that the
// compiler vectorises, and convert it back. So their arithmetic is written once for all dtypes.
#ifndef GK_KERNELS_CPU_CPU_H
#define GK_KERNELS_CPU_CPU_H

#include "backend.h"
#include "common/numeric.h"
#include "cpu/pool.h"
#include "cpu/vectorised.h"

#define DECLARE_KERNEL(name) gk_status cpu_##name(queue *q, const name##_args *args);
ALL_KERNELS(DECLARE_KERNEL)
#undef DECLARE_KERNEL

typedef struct {
  queue base;
  fault_record fault;
  rng_state rng;
  double started;
  thread_pool *pool;
  struct cpu_blas *blas;  // from its first use on
} cpu_queue;

static inline cpu_queue *cpu_of(queue *q) {
  return (cpu_queue *)q;
}

// Below this many elements, waking the other threads costs more than it saves.
#define PARALLEL_ELEMENTS 16384

// The most elements that a kernel converts to f32 at a time, on its stack.
#define SPAN 1024

// Convert `count` elements, `stride` apart, between a float dtype and f32. The first also takes
// integers and bools.
void load_span(float *to, const void *from, gk_dtype dtype, int64_t stride, int64_t count);
void store_span(void *to, gk_dtype dtype, int64_t stride, const float *from, int64_t count);

// As load_span, but elements that are adjacent and f32 already are read where they lie.
static inline const float *view_span(float *buffer, const void *from, gk_dtype dtype,
                                     int64_t stride, int64_t count) {
  if (dtype == GK_F32 && stride == 1) return from;
  load_span(buffer, from, dtype, stride, count);
  return buffer;
}

// As load_span and store_span, for adjacent elements, from `index` on.
static inline void load_at(float *to, const void *data, gk_dtype dtype, int64_t index,
                           int64_t count) {
  load_span(to, element_at(data, dtype, index), dtype, 1, count);
}

static inline void store_at(void *data, gk_dtype dtype, int64_t index, const float *from,
                            int64_t count) {
  store_span(element_at(data, dtype, index), dtype, 1, from, count);
}

// As load_span and store_span, for i64: from an integer dtype or bool, and to any dtype.
void load_integer_span(int64_t *to, const void *from, gk_dtype dtype, int64_t stride,
                       int64_t count);
void store_integer_span(void *to, gk_dtype dtype, int64_t stride, const int64_t *from,
                        int64_t count);

static inline const int64_t *view_integer_span(int64_t *buffer, const void *from, gk_dtype dtype,
                                               int64_t stride, int64_t count) {
  if (dtype == GK_I64 && stride == 1) return from;
  load_integer_span(buffer, from, dtype, stride, count);
  return buffer;
}

// ---- Parallel loops ----

// The `work` of a loop whose tasks are each worth a thread, such as the tiles of a GEMM.
#define HEAVY_WORK INT64_MAX

// How many threads a loop gets, at least 1. Its `count` tasks cost about as much as `work`
// elements.
int loop_threads(const queue *q, int64_t count, int64_t work);

// Calls `visit` on ranges that cover tasks 0 .. count - 1 once. Loops do not nest.
void parallel_for(queue *q, int64_t count, int64_t work, range_function *visit, const void *args);

// ---- Loops over strided operands ----

// Up to SPAN positions along one axis of a walk.
typedef struct {
  int64_t count;
  int64_t position, step;  // in the walk's row-major order: the first, and from one to the next
  void *data[WALK_OPERANDS];
  int64_t stride[WALK_OPERANDS];
} span;

typedef void span_function(const span *s, const void *args);

// Calls `visit` on spans that cover the walk once, from several threads if it is long.
void for_each_span(queue *q, const walk *w, span_function *visit, const void *args);

// The same on one thread. Positions that differ along one axis alone come in rising order.
void for_each_span_in_order(queue *q, const walk *w, span_function *visit, const void *args);

// ---- Loops over rows ----

// What a row_function gets besides the index of its row.
typedef struct {
  const queue *queue;
  const void *args;
  void *workspace;  // scratch memory that belongs to this thread
} row_worker;

typedef void row_function(const row_worker *worker, int64_t row);

// Calls `visit` on rows 0 .. count - 1, from several threads if there is enough work. A row costs
// about as much as `length` elements.
gk_status for_each_row(queue *q, int64_t count, int64_t length, size_t workspace_bytes,
                       row_function *visit, const void *args);

// The same for tasks that are each worth a thread.
static inline gk_status for_each_tile(queue *q, int64_t count, size_t workspace_bytes,
                                      row_function *visit, const void *args) {
  return for_each_row(q, count, INT32_MAX, workspace_bytes, visit, args);
}

// The size of `count` rows as f32.
static inline size_t float_rows(row_layout rows, int count) {
  return (size_t)(count * rows.length) * sizeof(float);
}

static inline float *load_row(float *to, const void *matrix, row_layout rows, int64_t row) {
  load_span(to, element_at(matrix, rows.dtype, row * rows.length), rows.dtype, 1, rows.length);
  return to;
}

static inline const float *view_row(float *buffer, const void *matrix, row_layout rows,
                                    int64_t row) {
  return view_span(buffer, element_at(matrix, rows.dtype, row * rows.length), rows.dtype, 1,
                   rows.length);
}

static inline void store_row(void *matrix, row_layout rows, int64_t row, const float *from) {
  store_span(element_at(matrix, rows.dtype, row * rows.length), rows.dtype, 1, from, rows.length);
}

#endif
