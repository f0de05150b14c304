// The input is a stored layout: its `shape`, a byte with the number of blocks, its `blocks`, and
// its `masks`. It gets a header that fits, so that every input reaches the checks of the values.
// The file has it twice: as a layout, and under a sparse tensor.
#include "fuzz.h"

#define BLOCK_BYTES 16
#define MOST_SIDE 128
#define MOST_VALUE_BYTES (1 << 16)

typedef struct {
  char header[2048];
  uint8_t *data;
  size_t size;
} draft;

static void add_part(draft *d, const char *owner, const char *part, const char *dtype,
                     const char *shape, const void *bytes, size_t size) {
  size_t used = strlen(d->header);
  snprintf(d->header + used, sizeof d->header - used,
           ",\"%s.%s\":{\"dtype\":\"%s\",\"shape\":[%s],\"data_offsets\":[%zu,%zu]}", owner, part,
           dtype, shape, d->size, d->size + size);
  memcpy(d->data + d->size, bytes, size);
  d->size += size;
}

typedef struct {
  gk_layout_shape shape;
  size_t side, count, masks, mask_bytes;
  const uint8_t *tables;
} stored_layout;

static void add_layout(draft *d, const char *name, const stored_layout *s) {
  char shape[64];
  add_part(d, name, "shape", "I64", "4", &s->shape, sizeof s->shape);
  snprintf(shape, sizeof shape, "%zu,4", s->count);
  add_part(d, name, "blocks", "I32", shape, s->tables, s->count * BLOCK_BYTES);
  snprintf(shape, sizeof shape, "%zu,%zu", s->masks, s->mask_bytes);
  add_part(d, name, "masks", "U8", shape, s->tables + s->count * BLOCK_BYTES,
           s->masks * s->mask_bytes);
}

// No value is 0. Where they would be too many, some blocks are missing.
static void add_values(draft *d, const stored_layout *s) {
  static uint8_t values[MOST_VALUE_BYTES];
  size_t block_bytes = s->side * s->side * sizeof(uint16_t), most = sizeof values / block_bytes;
  size_t count = s->count < most ? s->count : most;
  char shape[64];
  snprintf(shape, sizeof shape, "%zu,%zu,%zu", count, s->side, s->side);
  memset(values, 1, count * block_bytes);
  add_part(d, "s", "blocks", "F16", shape, values, count * block_bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  stored_layout s;
  if (size <= sizeof s.shape) return 0;
  memcpy(&s.shape, data, sizeof s.shape);
  s.tables = data + sizeof s.shape + 1;
  size_t left = size - sizeof s.shape - 1, count = data[sizeof s.shape];
  s.count = count < left / BLOCK_BYTES ? count : left / BLOCK_BYTES;
  s.side = s.shape.block >= 1 && s.shape.block <= MOST_SIDE ? (size_t)s.shape.block : 1;
  s.mask_bytes = (s.side * s.side + 7) / 8;
  s.masks = (left - s.count * BLOCK_BYTES) / s.mask_bytes;

  draft d = {"{\"__metadata__\":{\"gk:l\":\"layout/1\",\"gk:s\":\"sparse/1\"}",
             malloc(2 * size + MOST_VALUE_BYTES)};
  CHECK(d.data);
  add_layout(&d, "l", &s);
  add_layout(&d, "s.layout", &s);
  add_values(&d, &s);
  uint64_t length = strlen(d.header) + 1;
  d.header[length - 1] = '}';
  append("file", &length, sizeof length);
  append("file", d.header, length);
  append("file", d.data, d.size);
  free(d.data);
  try_file("file");
  return 0;
}
