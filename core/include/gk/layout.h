// Layouts: immutable sets of elements of a [batch, rows, cols] array, held as square blocks. A
// block is absent, full, or partial with a bit for each element. A layout serves every device.
//
// A `gk_layout **` receives a reference that the caller releases; it is never a destination.
//
// Unlike Lua's, a position here has the batch entry first, and a range ends before its `end`.
#ifndef GK_LAYOUT_H
#define GK_LAYOUT_H

#include "gk/tensor.h"

typedef struct gk_layout gk_layout;

typedef struct {
  int64_t batch, rows, cols;  // in elements, each below 2^31
  int64_t block;              // a power of two from 1 to 128
} gk_layout_shape;

GK_API gk_layout *gk_layout_retain(const gk_layout *layout);
GK_API void gk_layout_release(gk_layout *layout);  // NULL is ignored

GK_API gk_layout_shape gk_layout_get_shape(const gk_layout *layout);

// The next four fetch a layout that lies on a GPU, as gk_layout_fetch does. If that fails, they
// return -1 or false.

// The numbers of present blocks, and of present elements.
GK_API int64_t gk_layout_count(const gk_layout *layout);
GK_API int64_t gk_layout_elements(const gk_layout *layout);

// Whether the shapes, the block sizes and the elements are the same.
GK_API bool gk_layout_equal(const gk_layout *a, const gk_layout *b);

// Whether it has an element. A position outside the shape gives false.
GK_API bool gk_layout_has(const gk_layout *layout, int64_t batch, int64_t row, int64_t col);

// ---- From rules. Time and memory follow the present blocks, and the rows. ----

GK_API gk_status gk_layout_full(gk_context *cx, gk_layout_shape shape, gk_layout **out);

// col <= row + offset
GK_API gk_status gk_layout_causal(gk_context *cx, gk_layout_shape shape, int64_t offset,
                                  gk_layout **out);

// row + offset - left <= col <= row + offset + right, where left and right are not negative.
GK_API gk_status gk_layout_window(gk_context *cx, gk_layout_shape shape, int64_t left,
                                  int64_t right, int64_t offset, gk_layout **out);

// The row and the column lie in one document. Documents follow each other from position 0, and must
// fit the longer of the two axes.
GK_API gk_status gk_layout_documents(gk_context *cx, gk_layout_shape shape, const int64_t *lengths,
                                     size_t count, gk_layout **out);

// In each batch entry, `density` of the blocks, rounded to the nearest whole number of them.
GK_API gk_status gk_layout_random(gk_context *cx, gk_layout_shape shape, double density,
                                  uint64_t seed, gk_layout **out);

// ---- Incrementally, in order of batch entry and block row. Once adding has failed, a builder can
// only be released. ----

typedef struct gk_layout_builder gk_layout_builder;

GK_API gk_status gk_layout_builder_create(gk_context *cx, gk_layout_shape shape,
                                          gk_layout_builder **out);
GK_API void gk_layout_builder_release(gk_layout_builder *builder);  // NULL is ignored

// Adds a block to the right of all that its block row has. `elements` is [block, block], or NULL
// for all of them; those past the layout's edges are ignored.
GK_API gk_status gk_layout_add_block(gk_context *cx, gk_layout_builder *builder, int64_t batch,
                                     int64_t block_row, int64_t block_col, const bool *elements);

// Adds columns first .. end - 1 of a row, as far as they lie inside the layout. Within a block row,
// ranges may come in any order, and overlap.
GK_API gk_status gk_layout_add_range(gk_context *cx, gk_layout_builder *builder, int64_t batch,
                                     int64_t row, int64_t first, int64_t end);

// The layout of what has been added.
GK_API gk_status gk_layout_build(gk_context *cx, gk_layout_builder *builder, gk_layout **out);

// ---- From tensors, of any dtype and on any device, for which they wait. The last two axes are the
// rows and columns, and any others are folded into the batch. ----

// `grid` has a 0 or 1 for each block, and `mask` for each element.
GK_API gk_status gk_layout_from_blocks(gk_context *cx, const gk_tensor *grid, int64_t block,
                                       gk_layout **out);
GK_API gk_status gk_layout_from_mask(gk_context *cx, const gk_tensor *mask, int64_t block,
                                     gk_layout **out);

// The whole blocks in which x has anything but 0, NaN included.
GK_API gk_status gk_layout_from_dense(gk_context *cx, const gk_tensor *x, int64_t block,
                                      gk_layout **out);

// The whole blocks that a gather or scatter touches in an array of `shape`. `index` holds, for the
// batch, the rows and the columns, the packed i32 or i64 blocks of a sparse tensor on `layout`, or
// NULL where an element's own position serves.
GK_API gk_status gk_layout_of_indices(gk_context *cx, const gk_layout *layout,
                                      const gk_tensor *const index[3], gk_layout_shape shape,
                                      gk_layout **out);

// ---- From tensors, with no wait. If the tensor is on a GPU, the layout lies there: attention and
// these three functions use it in place, and everything else fetches it. One that a graph makes
// follows its tensor at each replay. Only the thread that the context serves may use such a layout.
//
// The tensor's batch axis is optional. The result is intersected with `within`, which may be NULL.
// That has the sizes of `shape`. Both have the batch of `shape`, or 1. ----

// `indices` is i32 or i64 [batch, R, n]: the block columns of each block row, in any order. -1
// means none, and a repeat counts once. Another index out of range is an error, on a GPU at the
// next wait.
GK_API gk_status gk_layout_select(gk_context *cx, const gk_tensor *indices, gk_layout_shape shape,
                                  const gk_layout *within, gk_layout **out);

typedef enum { GK_LAYOUT_PER_ENTRY, GK_LAYOUT_PER_ROW } gk_layout_per;

// `scores` is [batch, R, C] in any dtype. Keeps the k highest blocks of `within`, or all if it has
// fewer. NaN is highest, and a tie goes to the earlier block.
GK_API gk_status gk_layout_topk(gk_context *cx, const gk_tensor *scores, int64_t k,
                                gk_layout_per per, gk_layout_shape shape, const gk_layout *within,
                                gk_layout **out);

// As gk_layout_documents, for `lengths` in i32 or i64 [batch, n]. With `causal`, also col <= row.
GK_API gk_status gk_layout_documents_from_tensor(gk_context *cx, const gk_tensor *lengths,
                                                 bool causal, gk_layout_shape shape,
                                                 const gk_layout *within, gk_layout **out);

// An equal layout on the host, which no replay changes: `layout` itself unless it lies on a GPU.
// Then the first call waits, and so does the first after each replay.
GK_API gk_status gk_layout_fetch(gk_context *cx, const gk_layout *layout, gk_layout **out);

// ---- From other layouts. Where there are two, they have one block size, and one of batch 1 is
// repeated to fit the other. All but gk_layout_stack remember their result. ----

typedef enum {
  GK_LAYOUT_AND,
  GK_LAYOUT_OR,
  GK_LAYOUT_XOR,
  GK_LAYOUT_MINUS,  // in a, and not in b
} gk_layout_operator;

GK_API gk_status gk_layout_combine(gk_context *cx, gk_layout_operator which, const gk_layout *a,
                                   const gk_layout *b, gk_layout **out);
GK_API gk_status gk_layout_complement(gk_context *cx, const gk_layout *layout, gk_layout **out);

// Which whole blocks (r, c) a product has.
typedef enum {
  GK_LAYOUT_EXACT,  // some k has a block (r, k) in a and (k, c) in b
  GK_LAYOUT_FAST,   // row r of a or column c of b has a block
  GK_LAYOUT_TIGHT,  // both have
} gk_layout_product;

GK_API gk_status gk_layout_matmul(gk_context *cx, const gk_layout *a, const gk_layout *b,
                                  gk_layout_product mode, gk_layout **out);

GK_API gk_status gk_layout_transpose(gk_context *cx, const gk_layout *layout, gk_layout **out);

// The same elements in blocks of another size.
GK_API gk_status gk_layout_reblock(gk_context *cx, const gk_layout *layout, int64_t block,
                                   gk_layout **out);

// Elements first .. first + length - 1 along axis 0, 1 or 2.
GK_API gk_status gk_layout_narrow(gk_context *cx, const gk_layout *layout, int axis, int64_t first,
                                  int64_t length, gk_layout **out);

// [B, M, N] to [B parts, M, N / parts], where entry b parts + h is part h of entry b; and back.
GK_API gk_status gk_layout_split(gk_context *cx, const gk_layout *layout, int64_t parts,
                                 gk_layout **out);
GK_API gk_status gk_layout_merge(gk_context *cx, const gk_layout *layout, int64_t parts,
                                 gk_layout **out);

// The whole repeated along each axis; and each batch entry `times` times in a row.
GK_API gk_status gk_layout_tile(gk_context *cx, const gk_layout *layout, const int64_t times[3],
                                gk_layout **out);
GK_API gk_status gk_layout_repeat_interleave(gk_context *cx, const gk_layout *layout, int64_t times,
                                             gk_layout **out);

// The batch entries of one or more layouts, one after another.
GK_API gk_status gk_layout_stack(gk_context *cx, const gk_layout *const *layouts, int count,
                                 gk_layout **out);

// ---- As tensors, for a grid of R by C blocks ----

// bool [batch, R, C], and bool [batch, rows, cols].
GK_API gk_status gk_layout_to_blocks(gk_context *cx, const gk_layout *layout, gk_device device,
                                     gk_tensor **y);
GK_API gk_status gk_layout_to_mask(gk_context *cx, const gk_layout *layout, gk_device device,
                                   gk_tensor **y);

// i32 [count, 3]: each block's batch entry, block row and block column.
GK_API gk_status gk_layout_indices(gk_context *cx, const gk_layout *layout, gk_device device,
                                   gk_tensor **y);

// i32 [batch, R, C]: each block's number, or -1.
GK_API gk_status gk_layout_lookup(gk_context *cx, const gk_layout *layout, gk_device device,
                                  gk_tensor **y);

// ---- As plain tensors, for files. Both directions refuse a layout whose block rows and block
// columns, over all batch entries, number more than 2^20 plus 64 for each present block. ----

typedef struct {
  gk_tensor *shape;   // i64 [4]: batch, rows, cols, block
  gk_tensor *blocks;  // i32 [count, 4]: batch entry, block row, block column, and mask or -1
  gk_tensor *masks;   // u8 [masks, ceil(block^2 / 8)]: element (i, j) is bit i * block + j
} gk_layout_tensors;

// The three are results on the CPU: set each to NULL, or to a destination.
GK_API gk_status gk_layout_export(gk_context *cx, const gk_layout *layout, gk_layout_tensors *out);

// Checks every value, so the tensors may come from anywhere. The blocks keep their numbers.
GK_API gk_status gk_layout_import(gk_context *cx, const gk_layout_tensors *tensors,
                                  gk_layout **out);

#endif
