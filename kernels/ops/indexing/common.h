// The work of one thread in each indexing kernel, which the CPU and the GPU share.
#ifndef GK_KERNELS_OPS_INDEXING_COMMON_H
#define GK_KERNELS_OPS_INDEXING_COMMON_H

#include "common/fault.h"
#include "common/numeric.h"
#include "ops/indexing/args.h"

// Copies an element of 1, 2, 4 or 8 bytes. With `from` NULL, it writes a zero.
HOST_DEVICE void move_element(void *to, const void *from, int size) {
  switch (size) {
    case 1: *(uint8_t *)to = from ? *(const uint8_t *)from : 0; break;
    case 2: *(uint16_t *)to = from ? *(const uint16_t *)from : 0; break;
    case 4: *(uint32_t *)to = from ? *(const uint32_t *)from : 0; break;
    default: *(uint64_t *)to = from ? *(const uint64_t *)from : 0;
  }
}

// Where slice `slice` of y comes from, or NULL for a wrong id.
HOST_DEVICE const char *taken_slice(const take_args *args, int64_t slice, fault_sink faults) {
  int64_t outer = slice / args->count;
  int64_t id = load_integer(args->ids, args->ids_dtype, slice - outer * args->count);
  if (!check_index(faults, id, args->size)) return NULL;
  return args->x + (outer * args->size + id) * args->slice_bytes;
}

// ---- Gather and scatter ----

HOST_DEVICE int64_t index_at(const picks *p, int64_t offset) {
  const strided *index = &p->walk.operand[PICK_INDEX];
  return load_integer(index->data, index->dtype, offset);
}

// The offset in the tensor of pick `i`, or -1 for a wrong index.
HOST_DEVICE int64_t picked_offset(const picks *p, int64_t i, fault_sink faults) {
  int64_t at[2];
  walk_offsets(&p->walk, i, 2, at);
  int64_t position = index_at(p, at[PICK_INDEX]);
  return check_index(faults, position, p->size) ? at[PICK_TENSOR] + position * p->stride : -1;
}

HOST_DEVICE void gather_element(const gather_args *args, int64_t i, fault_sink faults) {
  const strided *x = &args->picks.walk.operand[PICK_TENSOR];
  int64_t offset = picked_offset(&args->picks, i, faults);
  move_element(element_at(args->y, x->dtype, i),
               offset < 0 ? NULL : element_at(x->data, x->dtype, offset), dtype_size(x->dtype));
}

// Among the elements of a line that have the same index, the first writes the sum of all.
HOST_DEVICE void scatter_element(const scatter_args *args, int64_t i, fault_sink faults) {
  const picks *p = &args->picks;
  const strided *dx = &p->walk.operand[PICK_TENSOR];
  int64_t offset = picked_offset(p, i, faults), position = index_at(p, i);
  if (offset < 0) return;
  int64_t first = i - i / args->inner % args->line * args->inner;
  float sum = 0;
  for (int64_t other = first; other < first + args->line * args->inner; other += args->inner) {
    if (index_at(p, other) != position) continue;
    if (other < i) return;
    sum += load_float(args->dy, args->dy_dtype, other);
  }
  store_float(dx->data, dx->dtype, offset, sum + load_float(dx->data, dx->dtype, offset));
}

// An atomic maximum, so the outcome does not depend on the order of the threads.
HOST_DEVICE void raise_claim(int64_t *claim, int64_t rank) {
#ifdef __CUDA_ARCH__
  atomicMax(reinterpret_cast<long long *>(claim), rank);
#else
  for (int64_t seen = 0; seen < rank;) {
    int64_t before = __sync_val_compare_and_swap(claim, seen, rank);
    seen = before == seen ? rank : before;
  }
#endif
}

// For an element to which several threads may write the same value.
HOST_DEVICE void store_atomically(int64_t *element, int64_t value) {
#ifdef __CUDA_ARCH__
  *element = value;
#else
  __atomic_store_n(element, value, __ATOMIC_RELAXED);
#endif
}

HOST_DEVICE void add_atomically(int64_t *sum, int64_t term) {
#ifdef __CUDA_ARCH__
  atomicAdd(reinterpret_cast<unsigned long long *>(sum), term);
#else
  __sync_fetch_and_add((uint64_t *)sum, (uint64_t)term);
#endif
}

// Pick `number` of the walk, whose operands lie at these offsets.
HOST_DEVICE void put_element(const put_args *args, int64_t number, const int64_t *at,
                             fault_sink faults) {
  const picks *p = &args->picks;
  const strided *t = &p->walk.operand[PICK_TENSOR], *source = &p->walk.operand[PICK_SOURCE];
  uint8_t *wins = (uint8_t *)p->walk.operand[PICK_WINS].data;
  int64_t position = index_at(p, at[PICK_INDEX]);
  if (!check_index(faults, position, p->size)) {
    if (args->step == PUT_CHECK) wins[at[PICK_WINS]] = false;
    return;
  }
  void *element = element_at(t->data, t->dtype, at[PICK_TENSOR] + position * p->stride);
  switch (args->step) {
    case PUT_RESET: store_atomically((int64_t *)element, 0); break;
    case PUT_CLAIM: raise_claim((int64_t *)element, number); break;
    case PUT_CHECK: wins[at[PICK_WINS]] = *(int64_t *)element == number; break;
    case PUT_STORE:
    case PUT_IN_ORDER:
      if (wins && !wins[at[PICK_WINS]]) break;
      move_element(element, element_at(source->data, t->dtype, at[PICK_SOURCE]),
                   dtype_size(t->dtype));
      break;
    case PUT_ADD:
      add_atomically((int64_t *)element,
                     load_integer(source->data, source->dtype, at[PICK_SOURCE]));
  }
}

HOST_DEVICE void search_element(const search_args *args, int64_t i) {
  int64_t row = i / args->count, value = args->values ? args->values[i] : i - row * args->count;
  int64_t low = 0, high = args->length - 1;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (args->sorted[row * args->length + middle] > value) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  args->y[i] = low;
}

// ---- Segmented sum ----

HOST_DEVICE int64_t chunk_length(int level) {
  return (int64_t)1 << (CHUNK_BITS * level);
}

HOST_DEVICE int64_t chunk_count(int64_t positions, int level) {
  return positions >> (CHUNK_BITS * level);
}

// The number of sums, of segments or of chunks, that this pass computes for each outer position.
// Without offsets, each sorted position stands for the segment that starts there, if one does.
HOST_DEVICE int64_t sums_in_pass(const segment_sum_args *args) {
  if (!args->dx) return chunk_count(args->count, args->levels + 1);
  return args->offsets ? args->size : args->count;
}

// The first sorted position with a higher id than that at `first`.
HOST_DEVICE int64_t segment_end(const segment_sum_args *args, int64_t first) {
  int64_t low = first + 1, high = args->count;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (args->sorted[middle] == args->sorted[first]) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// The sorted positions that remain to be added for one slice.
typedef struct {
  int64_t outer, next, end;
} segment_cursor;

// Starts on one slice of the pass's result. False if that need not be written.
HOST_DEVICE bool begin_sum(const segment_sum_args *args, int64_t slice, segment_cursor *c) {
  c->outer = slice / sums_in_pass(args);
  int64_t number = slice - c->outer * sums_in_pass(args);
  if (args->dx && !args->offsets) {
    int32_t id = args->sorted[number];
    if (id >= args->size || (number > 0 && args->sorted[number - 1] == id)) return false;
    c->next = number;
    c->end = segment_end(args, number);
    return true;
  }
  if (args->dx) {
    c->next = args->offsets[number];
    c->end = args->offsets[number + 1];
    return c->next < c->end || !args->add;
  }
  c->next = number * chunk_length(args->levels + 1);
  c->end = c->next + chunk_length(args->levels + 1);
  return args->sorted[c->next] == args->sorted[c->end - 1];
}

// A slice of `inner` floats.
typedef struct {
  void *data;
  gk_dtype dtype;
} float_slice;

HOST_DEVICE float_slice slice_at(const void *data, gk_dtype dtype, int64_t slice, int64_t inner) {
  float_slice result = {element_at(data, dtype, slice * inner), dtype};
  return result;
}

// Returns the next term and advances the cursor: the largest summed chunk that starts there and
// fits, or else one slice of dy.
HOST_DEVICE float_slice next_term(const segment_sum_args *args, segment_cursor *c) {
  int64_t at = c->next;
  int level = 0;
  while (level < args->levels && (at & (chunk_length(level + 1) - 1)) == 0 &&
         at + chunk_length(level + 1) <= c->end) {
    level++;
  }
  c->next += chunk_length(level);
  int64_t first = c->outer * chunk_count(args->count, level);
  if (level == 0) return slice_at(args->dy, args->dy_dtype, first + args->order[at], args->inner);
  return slice_at(args->chunks[level], GK_F32, first + chunk_count(at, level), args->inner);
}

HOST_DEVICE float_slice sum_target(const segment_sum_args *args, int64_t slice) {
  if (args->dx && !args->offsets) {
    slice = slice / args->count * args->size + args->sorted[slice % args->count];
  }
  if (args->dx) return slice_at(args->dx, args->dx_dtype, slice, args->inner);
  return slice_at(args->chunks[args->levels + 1], GK_F32, slice, args->inner);
}

// ---- Top-k ----

// An element of a row, with an integer key that sorts as its value does. NaN is the greatest.
typedef struct {
  int64_t key, index;
} candidate;

HOST_DEVICE int64_t order_key(const void *data, gk_dtype dtype, int64_t index) {
  if (!dtype_is_real(dtype)) return load_integer(data, dtype, index);
  double value = load_real(data, dtype, index);
  if (value != value) return INT64_MAX;
  int64_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits < 0 ? -(bits & INT64_MAX) : bits;  // the two zeros tie
}

HOST_DEVICE candidate candidate_at(const topk_args *args, int64_t row, int64_t index) {
  int64_t key = order_key(args->x, args->rows.dtype, row * args->rows.length + index);
  candidate c = {args->smallest ? ~key : key, index};
  return c;
}

// A strict order, in which no two elements of a row are equal.
HOST_DEVICE bool outranks(candidate a, candidate b) {
  return a.key > b.key || (a.key == b.key && a.index < b.index);
}

HOST_DEVICE void store_topk(const topk_args *args, int64_t row, int64_t place, int64_t index) {
  gk_dtype dtype = args->rows.dtype;
  args->indices[row * args->k + place] = index;
  move_element(element_at(args->values, dtype, row * args->k + place),
               element_at(args->x, dtype, row * args->rows.length + index), dtype_size(dtype));
}

#endif
