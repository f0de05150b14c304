// Slices of text, growing arrays and a hash map of integers. Lack of memory fails the op.
#ifndef GK_TEXT_CONTAINERS_H
#define GK_TEXT_CONTAINERS_H

#include <stdlib.h>
#include <string.h>

#include "io/file.h"

typedef struct {
  const char *at;
  size_t bytes;
} span;

static inline span span_of(const char *text) {
  return (span){text, strlen(text)};
}

static inline span span_part(span text, size_t start, size_t end) {
  return (span){text.at + start, end - start};
}

static inline bool span_starts(span text, span start) {
  return text.bytes >= start.bytes && memcmp(text.at, start.at, start.bytes) == 0;
}

// The values for "%.*s" in a message.
#define SHOWN(text) (int)((text).bytes < 60 ? (text).bytes : 60), (text).at

// ---- Arrays. A zeroed one is empty; free(data) ends it. ----

typedef struct {
  void *data;
  size_t bytes, capacity;
} array;

#define ITEMS(a, type) ((type *)(a).data)
#define COUNT(a, type) ((a).bytes / sizeof(type))

bool array_grow(op_frame *op, array *a, size_t more);

// Room for `more` bytes at the end, which the caller then adds to a->bytes; NULL after a failure.
static inline void *array_room(op_frame *op, array *a, size_t more) {
  bool has_room = a->capacity - a->bytes > more || array_grow(op, a, more);
  return has_room ? (char *)a->data + a->bytes : NULL;
}

static inline bool array_add(op_frame *op, array *a, const void *data, size_t bytes) {
  void *end = array_room(op, a, bytes);
  if (!end) return false;
  if (bytes) memcpy(end, data, bytes);
  a->bytes += bytes;
  return true;
}

#define ARRAY_PUSH(op, a, type, ...) array_add(op, a, &(type){__VA_ARGS__}, sizeof(type))

static inline bool add_text(op_frame *op, array *a, span text) {
  return array_add(op, a, text.at, text.bytes);
}

static inline span array_text(const array *a) {
  return (span){a->data ? a->data : "", a->bytes};
}

// ---- A map from pairs of integers that are not negative, with open addressing ----

typedef struct {
  uint64_t key;  // 0 in a free slot
  int32_t value, rank;
} pair_slot;

// A zeroed one is empty; free(slots) ends it.
typedef struct {
  pair_slot *slots;
  size_t mask, count;
} pair_map;

static inline uint64_t pair_key(int32_t a, int32_t b) {
  return ((uint64_t)a + 1) << 32 | (uint32_t)b;
}

static inline size_t hash_key(uint64_t key) {
  return (key ^ key >> 29) * 0x9E3779B97F4A7C15 >> 32;
}

// The key's slot, or the free one where it belongs.
static inline pair_slot *pair_probe(const pair_map *map, uint64_t key) {
  size_t at = hash_key(key) & map->mask;
  while (map->slots[at].key && map->slots[at].key != key) at = (at + 1) & map->mask;
  return &map->slots[at];
}

static inline const pair_slot *pair_find(const pair_map *map, int32_t a, int32_t b) {
  const pair_slot *slot = map->slots ? pair_probe(map, pair_key(a, b)) : NULL;
  return slot && slot->key ? slot : NULL;
}

// Replaces an earlier entry.
bool pair_put(op_frame *op, pair_map *map, int32_t a, int32_t b, int32_t value, int32_t rank);

#endif
