// Collects blocks in order, and lays them out as tables. Masks are numbered as they first appear,
// so equal layouts get the same bytes however they were made.
#include "layout/builder.h"

#include <stdlib.h>

#define MAX_MASK_BYTES (MAX_BLOCK * MAX_BLOCK / 8)
#define KNOWN_BITS 10

typedef struct {
  int32_t line, col, mask;
} added_block;

// A block's entries in the tables; and, while those are filled in, in the builder too.
#define TABLE_BYTES_PER_BLOCK (5 * sizeof(int32_t))
#define BYTES_PER_BLOCK (TABLE_BYTES_PER_BLOCK + sizeof(added_block))

// It bypasses the op's device, so that a layout can be made while a graph is recorded.
static device *host_of(op_frame *op) {
  device *cpu = NULL;
  if (op_ok(op)) op_check(op, context_device(op->cx, (gk_device){GK_CPU, 0}, &cpu));
  return cpu;
}

// Checks against the CPU's memory first: the system overcommits, so malloc would succeed and the
// process be killed later.
static bool host_can_hold(op_frame *op, size_t count, size_t item_size) {
  const device *cpu = host_of(op);
  return cpu && count <= cpu->queue->capacity / item_size;
}

void *grow(op_frame *op, growing *array, size_t item_size) {
  if (!op_ok(op)) return NULL;
  if (array->count == array->capacity) {
    size_t capacity = array->capacity > 0 ? 2 * array->capacity : 64;
    bool fits = host_can_hold(op, 2 * capacity, item_size);  // sorting it takes as much again
    void *items = fits ? realloc(array->items, capacity * item_size) : NULL;
    if (!items) {
      op_fail(op, GK_ERROR_MEMORY, "out of host memory");
      return NULL;
    }
    array->items = items;
    array->capacity = capacity;
  }
  return (char *)array->items + array->count++ * item_size;
}

// ---- Masks. Rows of 8 bits or more are whole bytes, in the host's little-endian order. ----

bit_row mask_row(const uint8_t *bytes, int block_size, int row) {
  int at = row * block_size;
  bit_row bits = 0;
  memcpy(&bits, bytes + at / 8, (size_t)ceil_div(block_size, 8));
  return bits >> at % 8 & bit_range(0, block_size);
}

void block_bits(const layout_view *v, int32_t number, bit_row *bits) {
  int32_t mask = v->mask[number];
  for (int i = 0; i < v->block; i++) {
    bits[i] = mask == FULL_BLOCK ? bit_range(0, v->block)
                                 : mask_row(layout_mask_bits(v, mask), v->block, i);
  }
}

// Packs the first `rows` by `cols` elements, and returns how many of them are present.
static int pack_mask(const bit_row *bits, int block_size, int rows, int cols, uint8_t *bytes) {
  memset(bytes, 0, (size_t)layout_mask_bytes(block_size));
  bit_row inside = bit_range(0, cols);
  int present = 0;
  for (int i = 0, at = 0; i < rows; i++, at += block_size) {
    bit_row row = bits ? bits[i] & inside : inside;
    present += bit_count(row);
    if (block_size >= 8) {
      memcpy(bytes + at / 8, &row, (size_t)block_size / 8);
    } else {
      bytes[at / 8] |= (uint8_t)(row << at % 8);
    }
  }
  return present;
}

static uint64_t hash_bytes(const uint8_t *bytes, size_t count) {
  uint64_t hash = count;
  for (size_t at = 0; at < count; at += 8) {
    uint64_t word = 0;
    if (count - at >= 8) {
      memcpy(&word, bytes + at, 8);
    } else {
      memcpy(&word, bytes + at, count - at);
    }
    hash = (hash ^ word) * 0x9E3779B97F4A7C15U;
    hash ^= hash >> 32;
  }
  return hash;
}

static const uint8_t *stored_mask(const layout_builder *b, size_t number) {
  return (const uint8_t *)b->masks.items + number * (size_t)layout_mask_bytes(b->view.block);
}

// The slot that holds this mask, or the empty one where it belongs.
static int32_t *slot_of(const layout_builder *b, const uint8_t *bytes) {
  size_t size = (size_t)layout_mask_bytes(b->view.block);
  for (size_t at = hash_bytes(bytes, size);; at++) {
    int32_t *slot = &b->slots[at & (b->slot_count - 1)];
    if (*slot == 0 || memcmp(stored_mask(b, (size_t)*slot - 1), bytes, size) == 0) return slot;
  }
}

static bool make_slot(op_frame *op, layout_builder *b) {
  if (2 * b->masks.count < b->slot_count) return true;
  size_t count = b->slot_count > 0 ? 2 * b->slot_count : 64;
  int32_t *slots = calloc(count, sizeof *slots);
  if (!slots) return op_fail(op, GK_ERROR_MEMORY, "out of host memory");
  free(b->slots);
  b->slots = slots;
  b->slot_count = count;
  for (size_t i = 0; i < b->masks.count; i++) *slot_of(b, stored_mask(b, i)) = (int32_t)i + 1;
  return true;
}

static int32_t mask_number(op_frame *op, layout_builder *b, const uint8_t *bytes) {
  if (!make_slot(op, b)) return FULL_BLOCK;
  size_t size = (size_t)layout_mask_bytes(b->view.block);
  int32_t *slot = slot_of(b, bytes);
  uint8_t *copy = *slot == 0 ? grow(op, &b->masks, size) : NULL;
  if (copy) {
    memcpy(copy, bytes, size);
    *slot = (int32_t)b->masks.count;
  }
  return *slot - 1;
}

// ---- Adding blocks ----

bool op_block_size(op_frame *op, int64_t size) {
  return OP_REQUIRE(op, size >= 1 && size <= MAX_BLOCK && (size & (size - 1)) == 0,
                    "block must be a power of two from 1 to %d, got %" PRId64, MAX_BLOCK, size);
}

static bool check_size(op_frame *op, const char *name, int64_t size) {
  return OP_REQUIRE(op, size >= 0 && size <= INT32_MAX, "%s must be from 0 to %d, got %" PRId64,
                    name, INT32_MAX, size);
}

bool op_layout_shape(op_frame *op, gk_layout_shape s) {
  return op_block_size(op, s.block) && check_size(op, "batch", s.batch) &&
         check_size(op, "rows", s.rows) && check_size(op, "cols", s.cols) &&
         OP_REQUIRE(op, s.batch * ceil_div(max64(s.rows, s.cols), s.block) < INT32_MAX,
                    "a layout of %s is too large for blocks of %" PRId64
                    ": it must have fewer than %d block rows, and as few block columns",
                    SHAPE_TEXT(SHAPE(s.batch, s.rows, s.cols)), s.block, INT32_MAX);
}

int64_t layout_lines(gk_layout_shape s) {
  return max64(s.batch, 1) * max64(ceil_div(s.rows, s.block) + ceil_div(s.cols, s.block), 1);
}

bool op_layout_room(op_frame *op, gk_layout_shape s, int64_t count) {
  const device *cpu = host_of(op);
  if (!cpu ||
      !OP_REQUIRE(op, count <= INT32_MAX && host_can_hold(op, (size_t)count, BYTES_PER_BLOCK),
                  "a layout of %s in blocks of %" PRId64 " would have at least %" PRId64
                  " blocks, too many to hold: the most is %d, if memory allows",
                  SHAPE_TEXT(SHAPE(s.batch, s.rows, s.cols)), s.block, count, INT32_MAX)) {
    return false;
  }
  size_t bytes = (size_t)layout_lines(s) * sizeof(int32_t) + (size_t)count * TABLE_BYTES_PER_BLOCK;
  return bytes <= cpu->allocator.limit ||
         op_fail(op, GK_ERROR_MEMORY,
                 "out of memory on cpu: a layout of %s in blocks of %" PRId64
                 " needs at least %zu bytes, and the limit is %zu",
                 SHAPE_TEXT(SHAPE(s.batch, s.rows, s.cols)), s.block, bytes, cpu->allocator.limit);
}

layout_builder builder_begin(op_frame *op, gk_layout_shape s) {
  layout_builder b = {.last = -1};
  if (op_layout_shape(op, s) && op_layout_room(op, s, 0)) b.view = layout_sizes(s);
  return b;
}

static bool advance(op_frame *op, layout_builder *b, int64_t batch, int64_t row, int64_t col) {
  const layout_view *v = &b->view;
  bool inside = batch >= 0 && batch < v->batch && row >= 0 && row < v->block_rows && col >= 0 &&
                col < v->block_cols;
  if (!OP_REQUIRE(op, inside, "block %s is outside the grid of %s",
                  SHAPE_TEXT(SHAPE(batch, row, col)),
                  SHAPE_TEXT(SHAPE(v->batch, v->block_rows, v->block_cols)))) {
    return false;
  }
  int64_t previous = b->last;
  b->last = (batch * v->block_rows + row) * v->block_cols + col;
  return OP_REQUIRE(op, b->last > previous, "block %s is out of order, or given twice",
                    SHAPE_TEXT(SHAPE(batch, row, col))) &&
         OP_REQUIRE(op, b->blocks.count < INT32_MAX, "a layout has at most %d blocks", INT32_MAX);
}

static bool append(op_frame *op, layout_builder *b, block_place p, int32_t mask, int present) {
  const layout_view *v = &b->view;
  if (present == 0) return true;
  if (b->blocks.count == b->blocks.capacity) {
    gk_layout_shape shape = {v->batch, v->rows, v->cols, v->block};
    op_layout_room(op, shape, (int64_t)b->blocks.count + 1);
  }
  added_block *added = grow(op, &b->blocks, sizeof *added);
  if (!added) return false;
  *added = (added_block){p.batch * v->block_rows + p.row, p.col, mask};
  b->elements += present;
  return true;
}

bool builder_add(op_frame *op, layout_builder *b, int64_t batch, int64_t row, int64_t col,
                 const bit_row *bits) {
  if (!builder_flush(op, b) || !advance(op, b, batch, row, col)) return false;
  const layout_view *v = &b->view;
  int rows = (int)min64(v->block, v->rows - row * v->block);
  int cols = (int)min64(v->block, v->cols - col * v->block);
  int area = v->block * v->block, present = area;
  uint8_t bytes[MAX_MASK_BYTES];
  if (bits || rows * cols < area) present = pack_mask(bits, v->block, rows, cols, bytes);
  int32_t mask = present == area || present == 0 ? FULL_BLOCK : mask_number(op, b, bytes);
  if (b->learning) *b->learning = (known_block){b->learning->name, mask, (int16_t)present, true};
  b->learning = NULL;
  return append(op, b, (block_place){(int32_t)batch, (int32_t)row, (int32_t)col}, mask, present);
}

bool builder_repeat(op_frame *op, layout_builder *b, int32_t times, int present) {
  if (!op_ok(op)) return false;
  added_block last = ((const added_block *)b->blocks.items)[b->blocks.count - 1];
  block_place p = {last.line / b->view.block_rows, last.line % b->view.block_rows, last.col + 1};
  for (; p.col <= last.col + times && advance(op, b, p.batch, p.row, p.col); p.col++) {
    append(op, b, p, last.mask, present);
  }
  return op_ok(op);
}

// A block at a ragged edge loses elements, so it is never known.
bool builder_add_known(op_frame *op, layout_builder *b, block_place p, block_name name) {
  const layout_view *v = &b->view;
  if (!builder_flush(op, b)) return true;
  if (p.row >= v->rows >> v->shift || p.col >= v->cols >> v->shift) return false;
  if (!b->known) b->known = op_host_memory(op, 1 << KNOWN_BITS, sizeof *b->known);
  if (!b->known) return true;
  known_block *known = &b->known[hash_bytes((uint8_t *)&name, sizeof name) >> (64 - KNOWN_BITS)];
  if (!known->is_set || memcmp(&known->name, &name, sizeof name) != 0) {
    *known = (known_block){name};
    b->learning = known;
    return false;
  }
  if (advance(op, b, p.batch, p.row, p.col)) append(op, b, p, known->mask, known->present);
  return true;
}

static int compare_places(const void *a, const void *b) {
  int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;
  return (x > y) - (x < y);
}

size_t sort_places(int64_t *places, size_t count) {
  if (count == 0) return 0;
  qsort(places, count, sizeof *places, compare_places);
  size_t distinct = 1;
  for (size_t i = 1; i < count; i++) {
    if (places[i] != places[distinct - 1]) places[distinct++] = places[i];
  }
  return distinct;
}

bool builder_add_place(op_frame *op, layout_builder *b, int64_t place) {
  const layout_view *v = &b->view;
  int64_t line = place / v->block_cols;
  return builder_add(op, b, line / v->block_rows, line % v->block_rows, place % v->block_cols,
                     NULL);
}

// ---- The tables. The view's pointers are const for everyone but these functions. ----

// Turns the lists' lengths into their ends, and returns the longest.
static int32_t accumulate(int32_t *lengths, int64_t lists) {
  int32_t longest = 0, end = 0;
  for (int64_t i = 0; i <= lists; i++) {
    longest = (int32_t)max64(longest, lengths[i]);
    lengths[i] = end += lengths[i];
  }
  return longest;
}

static void fill_rows(layout_view *v, const added_block *blocks) {
  int32_t *start = (int32_t *)v->row_start;
  for (int32_t n = 0; n < v->count; n++) {
    ((int32_t *)v->line)[n] = blocks[n].line;
    ((int32_t *)v->col)[n] = blocks[n].col;
    ((int32_t *)v->mask)[n] = blocks[n].mask;
    start[blocks[n].line + 1]++;
  }
  v->longest_row = accumulate(start, (int64_t)v->batch * v->block_rows);
}

// A counting sort. Filling each list from its end leaves its start behind.
static void fill_cols(layout_view *v) {
  int32_t *start = (int32_t *)v->col_start;
  for (int32_t n = 0; n < v->count; n++) {
    block_place p = layout_place(v, n);
    start[p.batch * v->block_cols + p.col]++;
  }
  v->longest_col = accumulate(start, (int64_t)v->batch * v->block_cols);
  for (int32_t n = v->count - 1; n >= 0; n--) {
    block_place p = layout_place(v, n);
    int32_t entry = --start[p.batch * v->block_cols + p.col];
    ((int32_t *)v->col_row)[entry] = p.row;
    ((int32_t *)v->col_block)[entry] = n;
  }
}

static gk_tensor *new_tables(op_frame *op, size_t bytes) {
  device *cpu = host_of(op);
  if (!cpu) return NULL;
  gk_tensor *tables = tensor_new(cpu, op->name, GK_U8, SHAPE((int64_t)bytes), FOR_CACHE);
  if (op_check(op, tables ? GK_OK : GK_ERROR_MEMORY) && tables) memset(tables->data, 0, bytes);
  return tables;
}

gk_layout *builder_layout(op_frame *op, layout_builder *b) {
  if (!builder_flush(op, b)) return NULL;
  layout_view v = b->view;
  v.count = (int32_t)b->blocks.count;
  v.masks = (int32_t)b->masks.count;
  size_t bytes = layout_locate(&v, NULL);
  gk_tensor *tables = new_tables(op, bytes);
  gk_layout *layout = tables ? malloc(sizeof *layout) : NULL;
  if (!layout) {
    gk_tensor_release(tables);
    op_fail(op, GK_ERROR_MEMORY, "out of host memory");
    return NULL;
  }
  layout_locate(&v, tables->data);
  fill_rows(&v, b->blocks.items);
  fill_cols(&v);
  if (v.masks > 0) {
    memcpy((uint8_t *)v.bits, b->masks.items, b->masks.count * (size_t)layout_mask_bytes(v.block));
  }
  *layout = (gk_layout){.references = 1,
                        .watchers = 1,
                        .host = v,
                        .tables = tables,
                        .hash = hash_bytes(tables->data, bytes),
                        .elements = b->elements};
  for (int32_t n = 0; n < v.count; n++) layout->partial_blocks += v.mask[n] != FULL_BLOCK;
  return layout;
}

void builder_free(layout_builder *b) {
  free(b->blocks.items);
  free(b->masks.items);
  free(b->edges.items);
  free(b->slots);
  *b = (layout_builder){0};
}

gk_layout *builder_end(op_frame *op, layout_builder *b) {
  gk_layout *layout = builder_layout(op, b);
  builder_free(b);
  return layout;
}
