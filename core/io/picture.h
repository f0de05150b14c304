// Pictures of tensors. canvas.c reduces the elements to a grid of cells, colors.c gives each cell
// its colour, and picture.c checks the call and writes the PNG file.
#ifndef GK_IO_PICTURE_H
#define GK_IO_PICTURE_H

#include "io/formats.h"
#include "layout/sparse.h"

#define MAX_CHANNELS 4

// How one axis of a matrix is drawn. At least one of `span` and `zoom` is 1.
typedef struct {
  int64_t elements;
  int64_t span;  // elements to a cell; the last cell may have fewer
  int64_t cells;
  int64_t zoom;  // pixels to a cell
} canvas_axis;

// A panel for each matrix or image, cut into cells.
typedef struct {
  int64_t panels;
  canvas_axis down, across;
  int channels;
  gk_picture_reduction reduction;  // not the default
  double *values;                  // [panels][down.cells][across.cells][channels]
  uint32_t *counts;                // of each cell's present elements; they stop at UINT32_MAX
} canvas;

// ---- canvas.c. Both allocate the values and counts, until op_end. A cell with an element that is
// not finite takes that value: NaN first, then infinity, then its negative. ----

// `t` is [..., rows, cols, channels], or the same without the last axis if there is one channel.
bool draw_dense(op_frame *op, canvas *c, const gk_tensor *t);
bool draw_sparse(op_frame *op, canvas *c, const gk_sparse *s);

// ---- colors.c ----

typedef struct {
  uint8_t channel[MAX_CHANNELS];  // red, green, blue and alpha
} color;

typedef struct {
  bool is_image;
  gk_colormap colormap;  // for a heat map; not the default
  double min, max;       // finite and in order; they may be equal
} palette;

color cell_color(const canvas *c, const palette *p, int64_t cell);

#endif
