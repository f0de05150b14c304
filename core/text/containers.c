#include "text/containers.h"

bool array_grow(op_frame *op, array *a, size_t more) {
  size_t capacity = 2 * a->bytes + more + 64;
  void *data = more < MAX_ALLOCATION ? realloc(a->data, capacity) : NULL;
  if (!data) return have_memory(op, false);
  a->data = data;
  a->capacity = capacity;
  return true;
}

static bool pair_grow(op_frame *op, pair_map *map) {
  size_t size = map->slots ? 4 * (map->mask + 1) : 64;
  pair_map larger = {calloc(size, sizeof(pair_slot)), size - 1, map->count};
  if (!larger.slots) return have_memory(op, false);
  for (size_t i = 0; map->slots && i <= map->mask; i++) {
    if (map->slots[i].key) *pair_probe(&larger, map->slots[i].key) = map->slots[i];
  }
  free(map->slots);
  *map = larger;
  return true;
}

bool pair_put(op_frame *op, pair_map *map, int32_t a, int32_t b, int32_t value, int32_t rank) {
  if (2 * map->count >= map->mask && !pair_grow(op, map)) return false;
  pair_slot *slot = pair_probe(map, pair_key(a, b));
  map->count += !slot->key;
  *slot = (pair_slot){pair_key(a, b), value, rank};
  return true;
}
