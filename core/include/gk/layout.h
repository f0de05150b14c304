// Layouts: immutable sets of elements of a [batch, rows, cols] array, held as square blocks. A
// block is absent, full, or partial with a bit for each element. A layout belongs to no device.
//
// A `gk_layout **` receives a reference that the caller releases; it is never a destination.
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

// The numbers of present blocks, and of present elements.
GK_API int64_t gk_layout_count(const gk_layout *layout);
GK_API int64_t gk_layout_elements(const gk_layout *layout);

// Whether the shapes, the block sizes and the elements are the same.
GK_API bool gk_layout_equal(const gk_layout *a, const gk_layout *b);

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

// ---- As plain tensors, for files ----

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
