// Brute-force top-k by Hamming distance, in one pass over the codes.
//
// A query keeps a list of candidates in the order of their indices, and a histogram of their
// distances. That gives the k-th smallest distance so far, and only a code below this threshold
// joins the list. Most codes therefore cost one popcount and a comparison. At the end, a stable
// counting sort writes the first k candidates.
//
// A task takes a tile of queries, which share each block of codes while it is in the L1 cache. With
// too few tiles for the threads, the codes are split into parts too. Each part then has its own
// lists, and the counting sort merges them. The result is exact, so the split cannot change it.
#include "cpu/cpu.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define DISTANCES (MAX_CODE_BITS + 1)
#define GROUP 64    // codes that are tested together: one for each bit of a mask
#define BLOCK 2048  // codes that a tile's queries share
#define MAX_TILE 32
#define TILE_BYTES (1 << 20)  // a tile has fewer queries if their lists would take more
#define SHORTEST_PART 65536
#define TASKS_PER_THREAD 2
#define CODES_PER_ELEMENT 4  // so many codes cost what the parallel loops call an element

// ---- Finding the codes below a threshold ----

typedef struct {
  uint64_t query, mask;
  int threshold;
} probe;

// Bit i of `marks` stands for code first + i.
typedef struct {
  int64_t first;
  uint64_t marks;
} marked_group;

// The first group from `first` on that has a code below the threshold; without one, no marks.
typedef marked_group scan_function(probe p, const int64_t *codes, int64_t first, int64_t end);

static inline int distance_to(probe p, int64_t code) {
  return __builtin_popcountll(((uint64_t)code ^ p.query) & p.mask);
}

// Whether any of 8 codes is below the threshold, with a single branch.
static inline bool has_nearer(probe p, const int64_t *codes) {
  int signs = 0;
#pragma GCC unroll 8
  for (int i = 0; i < 8; i++) signs |= distance_to(p, codes[i]) - p.threshold;
  return signs < 0;
}

VECTORISED static marked_group scan_by_scalars(probe p, const int64_t *codes, int64_t first,
                                               int64_t end) {
  while (first + 8 <= end && !has_nearer(p, codes + first)) first += 8;
  uint64_t marks = 0;
  for (int64_t j = min64(first + GROUP, end) - 1; j >= first; j--) {
    marks = 2 * marks + (distance_to(p, codes[j]) < p.threshold);
  }
  return (marked_group){first, marks};
}

#ifdef __x86_64__
__attribute__((target("avx512f,avx512vpopcntdq"))) static marked_group scan_by_vectors(
    probe p, const int64_t *codes, int64_t first, int64_t end) {
  const __m512i query = _mm512_set1_epi64((int64_t)p.query);
  const __m512i mask = _mm512_set1_epi64((int64_t)p.mask);
  const __m512i threshold = _mm512_set1_epi64(p.threshold);
  for (; first + GROUP <= end; first += GROUP) {
    __m512i distances[GROUP / 8], least = threshold;
#pragma GCC unroll 8
    for (int64_t i = 0; i < GROUP / 8; i++) {
      distances[i] =
          _mm512_popcnt_epi64((_mm512_loadu_si512(codes + first + 8 * i) ^ query) & mask);
      least = _mm512_min_epu32(least, distances[i]);
    }
    if (!_mm512_cmplt_epi64_mask(least, threshold)) continue;
    uint64_t marks = 0;
#pragma GCC unroll 8
    for (int i = 0; i < GROUP / 8; i++) {
      marks |= (uint64_t)_mm512_cmplt_epi64_mask(distances[i], threshold) << 8 * i;
    }
    return (marked_group){first, marks};
  }
  return first < end ? scan_by_scalars(p, codes, first, end) : (marked_group){0};
}
#endif

static scan_function *best_scan(void) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512vpopcntdq")) return scan_by_vectors;
#endif
  return scan_by_scalars;
}

// ---- One query's candidates, from one part of the codes ----

typedef struct {
  const hamming_topk_args *args;
  scan_function *scan;
  int64_t tile, parts, part_length;
  int64_t capacity, list_bytes;  // of a list
  char *lists;                   // [parts, queries], if there are several parts
} plan;

// Fewer than k candidates are below the threshold. Once there are k in all, it is the k-th's
// distance. The histogram also counts those that have been dropped, which all rank after the k-th.
typedef struct {
  int threshold;
  int64_t count, below;
  int32_t histogram[DISTANCES];
  int32_t indices[];  // the plan's capacity of them, and then a byte for the distance of each
} candidates;

static candidates *list_at(const plan *p, char *lists, int64_t index) {
  return (candidates *)(lists + index * p->list_bytes);
}

static uint8_t *distances_of(const plan *p, candidates *list) {
  return (uint8_t *)(list->indices + p->capacity);
}

static void keep_first_k(const plan *p, candidates *list) {
  uint8_t *distances = distances_of(p, list);
  const int threshold = list->threshold;
  int64_t kept = 0, ties = p->args->k - list->below;
  for (int64_t i = 0, count = list->count; i < count; i++) {
    const uint8_t distance = distances[i];
    list->indices[kept] = list->indices[i];
    distances[kept] = distance;
    kept += distance < threshold + (ties > 0);
    ties -= distance == threshold;
  }
  list->count = kept;
}

VECTORISED static void collect_candidates(const plan *p, candidates *list, int64_t query,
                                          int64_t first, int64_t end) {
  const int64_t *codes = p->args->codes;
  uint8_t *distances = distances_of(p, list);
  while (first < end && list->threshold > 0) {
    const probe sought = {(uint64_t)query, p->args->mask, list->threshold};
    const marked_group group = p->scan(sought, codes, first, end);
    if (!group.marks) return;
    const int added = __builtin_popcountll(group.marks);
    if (list->count + added > p->capacity) keep_first_k(p, list);
    int64_t at = list->count;
    for (uint64_t marks = group.marks; marks; marks &= marks - 1, at++) {
      const int64_t index = group.first + __builtin_ctzll(marks);
      const int distance = distance_to(sought, codes[index]);
      list->indices[at] = (int32_t)index;
      distances[at] = (uint8_t)distance;
      list->histogram[distance]++;
    }
    list->count = at;
    list->below += added;
    while (list->below >= p->args->k) list->below -= list->histogram[--list->threshold];
    first = group.first + GROUP;
  }
}

// The counting sort, for one part's candidates. `lists` starts at the query's list of the first
// part. At each distance, the earlier parts come first.
static void write_ranked(const plan *p, char *lists, int64_t query, int64_t part) {
  const int64_t k = p->args->k, pitch = p->args->query_count;
  int32_t *ranked_distances = p->args->distances + query * k;
  int64_t *ranked_indices = p->args->indices + query * k;
  int64_t next[DISTANCES], rank = 0;
  for (int distance = 0; distance < DISTANCES; distance++) {
    next[distance] = k;
    for (int64_t other = 0; other < p->parts && rank < k; other++) {
      const int64_t end = min64(rank + list_at(p, lists, other * pitch)->histogram[distance], k);
      if (other == part) {
        next[distance] = rank;
        for (int64_t at = rank; at < end; at++) ranked_distances[at] = distance;
      }
      rank = end;
    }
  }
  candidates *list = list_at(p, lists, part * pitch);
  const uint8_t *distances = distances_of(p, list);
  for (int64_t i = 0, count = list->count; i < count; i++) {
    const int64_t at = next[distances[i]]++;
    if (at < k) ranked_indices[at] = list->indices[i];
  }
}

// ---- Tasks ----

static void search_tile(const row_worker *worker, int64_t task) {
  const plan *p = worker->args;
  const hamming_topk_args *args = p->args;
  const int64_t part = task % p->parts, query = task / p->parts * p->tile;
  const int64_t queries = min64(p->tile, args->query_count - query);
  char *lists =
      p->lists ? (char *)list_at(p, p->lists, part * args->query_count + query) : worker->workspace;
  for (int64_t i = 0; i < queries; i++) *list_at(p, lists, i) = (candidates){DISTANCES};
  const int64_t end = min64((part + 1) * p->part_length, args->code_count);
  for (int64_t first = part * p->part_length; first < end; first += BLOCK) {
    for (int64_t i = 0; i < queries; i++) {
      collect_candidates(p, list_at(p, lists, i), args->queries[query + i], first,
                         min64(first + BLOCK, end));
    }
  }
  for (int64_t i = 0; i < queries && !p->lists; i++) {
    write_ranked(p, (char *)list_at(p, lists, i), query + i, 0);
  }
}

static void write_part(const row_worker *worker, int64_t task) {
  const plan *p = worker->args;
  const int64_t query = task / p->parts;
  write_ranked(p, (char *)list_at(p, p->lists, query), query, task % p->parts);
}

// A full list drops to k candidates, which leaves room for as many again and a group.
static void size_lists(plan *p) {
  p->part_length = round_up(ceil_div(p->args->code_count, p->parts), GROUP);
  p->capacity = min64(2 * p->args->k + GROUP, p->part_length);
  size_t bytes = sizeof(candidates) + (size_t)p->capacity * (sizeof(int32_t) + sizeof(uint8_t));
  p->list_bytes = round_up((int64_t)bytes, CACHE_LINE);
}

static plan choose_plan(const hamming_topk_args *args, int threads) {
  const int64_t queries = args->query_count, tasks = threads > 1 ? TASKS_PER_THREAD * threads : 1;
  plan p = {args, best_scan(), .parts = 1};
  size_lists(&p);
  p.tile = max64(1, min64(MAX_TILE, TILE_BYTES / p.list_bytes));
  p.parts = max64(1, min64(tasks / ceil_div(queries, p.tile), args->code_count / SHORTEST_PART));
  p.tile = min64(p.tile, ceil_div(queries, ceil_div(tasks, p.parts)));
  size_lists(&p);
  return p;
}

gk_status cpu_hamming_topk(queue *q, const hamming_topk_args *args) {
  plan p = choose_plan(args, q->sm_count);
  const int64_t tasks = ceil_div(args->query_count, p.tile) * p.parts;
  const int64_t cost = p.tile * (p.part_length / CODES_PER_ELEMENT + p.capacity);
  if (p.parts == 1) {
    return for_each_row(q, tasks, cost, (size_t)(p.tile * p.list_bytes), search_tile, &p);
  }
  const int64_t lists = p.parts * args->query_count;
  p.lists = queue_scratch(q, (size_t)(lists * p.list_bytes));
  if (!p.lists) return GK_ERROR_MEMORY;
  gk_status status = for_each_row(q, tasks, cost, 0, search_tile, &p);
  return status == GK_OK ? for_each_row(q, lists, p.capacity, 0, write_part, &p) : status;
}
