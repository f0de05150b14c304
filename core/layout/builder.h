// Making a layout, from blocks in order, from ranges of columns, or from rectangles of other
// layouts:
//
//   layout_builder b = builder_begin(op, shape);
//   for (...) builder_add(op, &b, batch, row, col, bits);
//   return builder_end(op, &b);
//
// Failures stick to the op, so only builder_end needs a check, and it must always be called.
#ifndef GK_LAYOUT_BUILDER_H
#define GK_LAYOUT_BUILDER_H

#include "layout/layout.h"

// One row of a block: column j is bit j. A block's elements are an array of `block` of them.
typedef unsigned __int128 bit_row;

// Columns first .. end - 1, where 0 <= first and end <= MAX_BLOCK.
static inline bit_row bit_range(int64_t first, int64_t end) {
  return first < end ? ~(bit_row)0 >> (MAX_BLOCK - (end - first)) << first : 0;
}

static inline int bit_count(bit_row bits) {
  return __builtin_popcountll((uint64_t)bits) + __builtin_popcountll((uint64_t)(bits >> 64));
}

// One row of a packed mask.
bit_row mask_row(const uint8_t *bytes, int block_size, int row);

// The elements of a block of a layout on the host.
void block_bits(const layout_view *v, int32_t number, bit_row *bits);

typedef struct {
  int64_t first, end;
} interval;

// An array that grows. Its owner frees `items`.
typedef struct {
  void *items;
  size_t count, capacity;
} growing;

// Room for one more item at the end; NULL after a failure.
void *grow(op_frame *op, growing *array, size_t item_size);

// A caller's name for the elements of a block. Within one layout, blocks of one name are the same.
typedef struct {
  int64_t first, second;
} block_name;

typedef struct {
  block_name name;
  int32_t mask;
  int16_t present;
  bool is_set;
} known_block;

typedef struct {
  layout_view view;  // the sizes alone; all 0 if the shape was refused
  growing blocks, masks;
  int32_t *slots;  // a hash table of the masks' numbers, plus 1
  size_t slot_count;
  int64_t elements;
  int64_t last;   // line * block_cols + col of the latest block given, or -1
  growing edges;  // of the ranges in `range_line`, which are not yet blocks
  int64_t range_line;
  known_block *known;     // a direct-mapped cache of named blocks, in the op's memory; or NULL
  known_block *learning;  // the one that the next block fills in, or NULL
} layout_builder;

bool op_block_size(op_frame *op, int64_t block_size);
bool op_layout_shape(op_frame *op, gk_layout_shape shape);

// The block rows and block columns of all batch entries. Each costs a table entry and a loop
// iteration, so an empty batch or an empty entry counts as one.
int64_t layout_lines(gk_layout_shape shape);

// Fails if this many blocks cannot fit the CPU's memory or its limit. Adding checks that as it
// goes; a caller that knows a lower bound can use it to fail early.
bool op_layout_room(op_frame *op, gk_layout_shape shape, int64_t count);

// Runs a statement for every place in the grid of a view, in order, until the op fails.
#define FOR_EACH_PLACE(op, v, p)                                   \
  for (block_place p = {0}; p.batch < (v)->batch; p.batch++)       \
    for (p.row = 0; p.row < (v)->block_rows && op_ok(op); p.row++) \
      for (p.col = 0; p.col < (v)->block_cols; p.col++)

layout_builder builder_begin(op_frame *op, gk_layout_shape shape);

// Adds a block after all earlier ones; `bits` is NULL for a full one. Elements past the layout's
// edges are dropped, then an empty block is too, and one that has every element becomes full.
bool builder_add(op_frame *op, layout_builder *b, int64_t batch, int64_t row, int64_t col,
                 const bit_row *bits);

// Adds the block that was added last again, in each of the next `times` block columns. None of them
// may be cut by the layout's right edge. `present` is its number of elements, which is not 0.
bool builder_repeat(op_frame *op, layout_builder *b, int32_t times, int present);

// Saves working out the same mask again and again, which costs far more than adding a block:
//
//   if (!builder_add_known(op, b, place, name)) builder_add(op, b, ..., its elements);
//
// If it returns false, builder_add must follow.
bool builder_add_known(op_frame *op, layout_builder *b, block_place place, block_name name);

// Adds columns first .. end - 1 of a row of elements, as far as they lie inside the layout. Block
// rows come in order; within one, ranges may come in any order and overlap.
bool builder_add_range(op_frame *op, layout_builder *b, int64_t batch, int64_t row, int64_t first,
                       int64_t end);

// Turns the ranges given so far into blocks. Adding a block and ending both do so.
bool builder_flush(op_frame *op, layout_builder *b);

// Sorts places in a grid, each line * block_cols + col, and returns how many distinct ones there
// are.
size_t sort_places(int64_t *places, size_t count);

// Adds the full block at such a place.
bool builder_add_place(op_frame *op, layout_builder *b, int64_t place);

// Both return the layout, or NULL after a failure. builder_end also frees the builder.
gk_layout *builder_layout(op_frame *op, layout_builder *b);
gk_layout *builder_end(op_frame *op, layout_builder *b);
void builder_free(layout_builder *b);

// ---- scan.c ----

// The elements of a tensor on any device, in row-major order on the host, until op_end.
const void *op_host_values(op_frame *op, const char *name, const gk_tensor *t, unsigned types);

// ---- paste.c ----

typedef struct {
  int64_t batch, row, col;  // in elements
} element_place;

// A rectangle of one batch entry of a layout, and where it goes. It lies inside both layouts.
typedef struct {
  const gk_layout *source;
  element_place from, to;
  int64_t rows, cols;
} layout_patch;

typedef layout_patch patch_function(const void *data, int64_t number);

// The union of patches 0 .. count - 1, whose sources may have any block size.
gk_layout *op_layout_paste(op_frame *op, gk_layout_shape shape, int64_t count,
                           patch_function *patch, const void *data);

#endif
