// Top-k of each row of x [rows, length]. A thread takes a row, and keeps the best k so far in a
// min-heap, which it heapsorts at the end. If k is a large part of a long row, a radix sort of the
// whole row is faster.
#include "cpu/cpu.h"
#include "ops/indexing/common.h"

// Puts `c` in the place of entry `at`, and moves it down to where it belongs.
static void sift_down(candidate *heap, int64_t size, int64_t at, candidate c) {
  for (int64_t child = 2 * at + 1; child < size; at = child, child = 2 * at + 1) {
    if (child + 1 < size && outranks(heap[child], heap[child + 1])) child++;
    if (outranks(heap[child], c)) break;
    heap[at] = heap[child];
  }
  heap[at] = c;
}

static void topk_row(const row_worker *worker, int64_t row) {
  const topk_args *args = worker->args;
  candidate *heap = worker->workspace;
  for (int64_t i = args->k - 1; i >= 0; i--) {
    sift_down(heap, args->k, i, candidate_at(args, row, i));
  }
  for (int64_t i = args->k; i < args->rows.length; i++) {
    candidate c = candidate_at(args, row, i);
    if (outranks(c, heap[0])) sift_down(heap, args->k, 0, c);
  }
  for (int64_t place = args->k - 1; place >= 0; place--) {
    store_topk(args, row, place, heap[0].index);
    sift_down(heap, place, 0, heap[place]);
  }
}

#define DIGIT_BITS 11
#define DIGITS (1 << DIGIT_BITS)

// Rises as the key falls.
static uint64_t rank_bits(candidate c) {
  return (uint64_t)c.key ^ INT64_MAX;
}

// Least significant digit first, which is stable. Bits in which all keys agree are skipped, as the
// low ones of a widened float are.
static void radix_sort_row(const row_worker *worker, int64_t row) {
  const topk_args *args = worker->args;
  const int64_t length = args->rows.length;
  candidate *from = worker->workspace, *to = from + length;
  uint64_t varying = 0;
  for (int64_t i = 0; i < length; i++) {
    from[i] = candidate_at(args, row, i);
    varying |= (uint64_t)(from[i].key ^ from[0].key);
  }
  while (varying) {
    const int shift = __builtin_ctzll(varying);
    varying &= ~((uint64_t)(DIGITS - 1) << shift);
    int64_t next[DIGITS + 1] = {0};
    for (int64_t i = 0; i < length; i++) next[(rank_bits(from[i]) >> shift) % DIGITS + 1]++;
    for (int digit = 1; digit < DIGITS; digit++) next[digit] += next[digit - 1];
    for (int64_t i = 0; i < length; i++)
      to[next[(rank_bits(from[i]) >> shift) % DIGITS]++] = from[i];
    candidate *spare = from;
    from = to;
    to = spare;
  }
  for (int64_t place = 0; place < args->k; place++) store_topk(args, row, place, from[place].index);
}

gk_status cpu_topk(queue *q, const topk_args *args) {
  row_layout rows = args->rows;
  if (args->k >= 256 && args->k >= rows.length / 8) {
    size_t bytes = 2 * (size_t)rows.length * sizeof(candidate);
    return for_each_row(q, rows.count, rows.length, bytes, radix_sort_row, args);
  }
  size_t heap_bytes = (size_t)args->k * sizeof(candidate);
  return for_each_row(q, rows.count, rows.length, heap_bytes, topk_row, args);
}
