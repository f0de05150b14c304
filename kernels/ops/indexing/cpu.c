// Concatenation, index_select, gather, scatter, binary search and the segmented sum; args.h has the
// shapes. Threads take whole slices or spans of the result. Each sum is added by one thread in a
// fixed order, so floats need no atomics, and the number of threads does not change the result.
#include "ops/indexing/common.h"

#include "cpu/cpu.h"

static int64_t as_floats(int64_t bytes) {
  return bytes / (int64_t)sizeof(float);
}

static void copy_parts(task_range r) {
  const concat_args *args = r.args;
  FOR_RANGE (i, r) {
    int64_t row = i / args->count;
    const concat_part *b = &args->parts[i % args->count];
    char *whole = args->whole + row * args->width + b->start, *part = b->data + row * b->width;
    memcpy(args->split ? part : whole, args->split ? whole : part, (size_t)b->width);
  }
}

gk_status cpu_concat(queue *q, const concat_args *args) {
  parallel_for(q, args->rows * args->count, as_floats(args->rows * args->width), copy_parts, args);
  return GK_OK;
}

// Elements or slices that lie along one axis of x, and where in y they go. Strides count those.
typedef struct {
  char *y;
  const char *x;
  int64_t y_stride, x_stride;  // from one pick to the next
  int64_t size, stride;        // of the axis
} pick_run;

static inline bool pick_sized(pick_run p, const int64_t *ids, int64_t count, int64_t bytes) {
  for (int64_t i = 0; i < count; i++) {
    if ((uint64_t)ids[i] >= (uint64_t)p.size) return false;
    memcpy(p.y + i * p.y_stride * bytes, p.x + (i * p.x_stride + ids[i] * p.stride) * bytes,
           (size_t)bytes);
  }
  return true;
}

// Copies `bytes` for each id, and a size that is known here is one instruction. At a wrong id it
// stops, and returns false.
static bool pick(const pick_run *p, const int64_t *ids, int64_t count, int64_t bytes) {
  switch (bytes) {
    case 1: return pick_sized(*p, ids, count, 1);
    case 2: return pick_sized(*p, ids, count, 2);
    case 4: return pick_sized(*p, ids, count, 4);
    case 8: return pick_sized(*p, ids, count, 8);
    default: return pick_sized(*p, ids, count, bytes);
  }
}

static void take_slice(const take_args *args, int64_t slice, fault_sink faults) {
  int64_t bytes = args->slice_bytes;
  const char *from = taken_slice(args, slice, faults);
  if (from) {
    memcpy(args->y + slice * bytes, from, (size_t)bytes);
  } else {
    memset(args->y + slice * bytes, 0, (size_t)bytes);
  }
}

static void take_slices(task_range r) {
  const take_args *args = r.args;
  int64_t bytes = args->slice_bytes, buffer[SPAN];
  for (int64_t first = r.first, count; first < r.end; first += count) {
    int64_t outer = first / args->count, at = first % args->count;
    count = min64(SPAN, min64(r.end - first, args->count - at));
    const void *ids = element_at(args->ids, args->ids_dtype, at);
    pick_run run = {
        args->y + first * bytes, args->x + outer * args->size * bytes, 1, 0, args->size, 1};
    if (pick(&run, view_integer_span(buffer, ids, args->ids_dtype, 1, count), count, bytes))
      continue;
    for (int64_t i = 0; i < count; i++)
      take_slice(args, first + i, queue_faults(r.queue, args->ids_name));
  }
}

gk_status cpu_take(queue *q, const take_args *args) {
  int64_t slices = args->outer * args->count, bytes = args->slice_bytes;
  if (bytes == 0) return GK_OK;
  parallel_for(q, slices, as_floats(slices * bytes), take_slices, args);
  return GK_OK;
}

typedef struct {
  const gather_args *args;
  fault_sink faults;
} gather_call;

static void gather_span(const span *s, const void *arguments) {
  const gather_call *call = arguments;
  const picks *p = &call->args->picks;
  gk_dtype dtype = p->walk.operand[PICK_TENSOR].dtype;
  int64_t buffer[SPAN];
  const int64_t *ids =
      view_integer_span(buffer, s->data[PICK_INDEX], p->walk.operand[PICK_INDEX].dtype,
                        s->stride[PICK_INDEX], s->count);
  pick_run run = {element_at(call->args->y, dtype, s->position),
                  s->data[PICK_TENSOR],
                  s->step,
                  s->stride[PICK_TENSOR],
                  p->size,
                  p->stride};
  if (pick(&run, ids, s->count, dtype_size(dtype))) return;
  for (int64_t i = 0; i < s->count; i++)
    gather_element(call->args, s->position + i * s->step, call->faults);
}

gk_status cpu_gather(queue *q, const gather_args *args) {
  for_each_span(q, &args->picks.walk, gather_span,
                &(gather_call){args, queue_faults(q, args->picks.name)});
  return GK_OK;
}

static void locate_elements(task_range r) {
  const locate_args *args = r.args;
  FOR_RANGE (i, r)
    args->offsets[i] = picked_offset(&args->picks, i, queue_faults(r.queue, args->picks.name));
}

gk_status cpu_locate(queue *q, const locate_args *args) {
  int64_t count = args->picks.walk.count;
  parallel_for(q, count, count, locate_elements, args);
  return GK_OK;
}

typedef struct {
  const put_args *args;
  fault_sink faults;
} put_call;

static inline bool store_sized(const span *s, const picks *p, const int64_t *ids, int64_t bytes) {
  char *to = s->data[PICK_TENSOR];
  const char *from = s->data[PICK_SOURCE];
  const int64_t to_stride = s->stride[PICK_TENSOR], from_stride = s->stride[PICK_SOURCE];
  const int64_t size = p->size, stride = p->stride, count = s->count;
  for (int64_t i = 0; i < count; i++) {
    if ((uint64_t)ids[i] >= (uint64_t)size) return false;
    memcpy(to + (i * to_stride + ids[i] * stride) * bytes, from + i * from_stride * bytes,
           (size_t)bytes);
  }
  return true;
}

// Stores every element of the span. At a wrong index it stops, and returns false.
static bool store_all(const span *s, const picks *p) {
  int64_t buffer[SPAN];
  const int64_t *ids =
      view_integer_span(buffer, s->data[PICK_INDEX], p->walk.operand[PICK_INDEX].dtype,
                        s->stride[PICK_INDEX], s->count);
  switch (dtype_size(p->walk.operand[PICK_TENSOR].dtype)) {
    case 1: return store_sized(s, p, ids, 1);
    case 2: return store_sized(s, p, ids, 2);
    case 4: return store_sized(s, p, ids, 4);
    default: return store_sized(s, p, ids, 8);
  }
}

FLATTENED static void put_span(const span *s, const void *arguments) {
  const put_call *call = arguments;
  const put_args args = *call->args;
  if (args.step == PUT_STORE || args.step == PUT_IN_ORDER) {
    const uint8_t *wins = s->data[PICK_WINS];
    bool all_win = !wins || (s->stride[PICK_WINS] == 0 && *wins);
    if (all_win && store_all(s, &args.picks)) return;
  }
  int64_t at[PICK_WINS + 1];
  walk_offsets(&args.picks.walk, s->position, PICK_WINS + 1, at);
  for (int64_t i = 0; i < s->count; i++) {
    put_element(&args, s->position + i * s->step, at, call->faults);
    for (int operand = 0; operand <= PICK_WINS; operand++) at[operand] += s->stride[operand];
  }
}

gk_status cpu_put(queue *q, const put_args *args) {
  (args->step == PUT_IN_ORDER ? for_each_span_in_order : for_each_span)(
      q, &args->picks.walk, put_span, &(put_call){args, queue_faults(q, args->picks.name)});
  return GK_OK;
}

static void search_elements(task_range r) {
  FOR_RANGE (i, r) search_element(r.args, i);
}

gk_status cpu_search(queue *q, const search_args *args) {
  const int64_t count = args->rows * args->count, steps = 16;
  parallel_for(q, count, count * steps, search_elements, args);
  return GK_OK;
}

VECTORISED static void add_span(float *sum, float_slice term, int64_t first, int64_t count) {
  float values[SPAN];
  load_span(values, element_at(term.data, term.dtype, first), term.dtype, 1, count);
  for (int64_t i = 0; i < count; i++) sum[i] += values[i];
}

static void sum_slice(const segment_sum_args *args, int64_t slice) {
  segment_cursor start;
  if (!begin_sum(args, slice, &start)) return;
  float_slice target = sum_target(args, slice);
  for (int64_t first = 0; first < args->inner; first += SPAN) {
    int64_t count = min64(SPAN, args->inner - first);
    float sum[SPAN];
    memset(sum, 0, (size_t)count * sizeof *sum);
    for (segment_cursor c = start; c.next < c.end;) {
      add_span(sum, next_term(args, &c), first, count);
    }
    if (args->add) add_span(sum, target, first, count);
    store_span(element_at(target.data, target.dtype, first), target.dtype, 1, sum, count);
  }
}

static void sum_slices(task_range r) {
  FOR_RANGE (slice, r) sum_slice(r.args, slice);
}

gk_status cpu_segment_sum(queue *q, const segment_sum_args *args) {
  int64_t slices = args->outer * sums_in_pass(args);
  int64_t terms = args->outer * chunk_count(args->count, args->levels);
  parallel_for(q, slices, (slices + terms) * args->inner, sum_slices, args);
  return GK_OK;
}
