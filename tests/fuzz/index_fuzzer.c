// The input is a shard index and then its shards, each after a separator.
#include "fuzz.h"

#define SEPARATOR "<shard>"
#define INDEX "m.index.json"

static const uint8_t *end_of_file(const uint8_t *at, const uint8_t *end) {
  const uint8_t *found = memmem(at, (size_t)(end - at), SEPARATOR, strlen(SEPARATOR));
  return found ? found : end;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  const uint8_t *end = data + size, *at = end_of_file(data, end);
  append(INDEX, data, (size_t)(at - data));
  int shards = 0;
  for (const uint8_t *next = at; next < end; shards++) {
    next = end_of_file(next + strlen(SEPARATOR), end);
  }
  for (int i = 1; i <= shards; i++) {
    char name[64];
    snprintf(name, sizeof name, "m-%05d-of-%05d.safetensors", i, shards);
    const uint8_t *first = at + strlen(SEPARATOR);
    at = end_of_file(first, end);
    append(name, first, (size_t)(at - first));
  }
  try_file(INDEX);
  return 0;
}
