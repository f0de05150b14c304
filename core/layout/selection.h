// Layouts that lie on the device which chose them. kernels/ops/selection/args.h says how one is
// defined. Attention builds its tables there. Every other op gets, from op_layout_input, an equal
// layout that has been fetched to the host.
//
// A layout that a graph makes changes at each replay. So what is built or fetched from it is kept
// only until its tensors' versions change.
#ifndef GK_LAYOUT_SELECTION_H
#define GK_LAYOUT_SELECTION_H

#include "layout/builder.h"
#include "ops/selection/args.h"

#define LEAST_TILE 32
#define TILE_SIZES 3  // 32, 64 and 128

typedef struct {
  gk_tensor *tensor;
  uint64_t version, recording;
  bool has_diagonals;
} built_tables;

// In a layout that has one, `host` holds the sizes, and bounds in place of the counts. `tables` is
// the grid or the spans.
struct layout_selection {
  gk_tensor *grid, *spans;  // at least one of them
  gk_layout *within;        // on the host, or NULL
  bool is_causal;           // no span passes its row
  bool is_recorded;         // a graph makes it

  gk_layout *fetched;
  uint64_t fetched_version;
  built_tables built[TILE_SIZES];
};

static inline bool lies_on(const gk_layout *layout, const device *dev) {
  return layout && layout->selection && tensor_device(layout->tables) == dev;
}

// As op_layout_input, but a layout that lies on the op's device stays there.
bool op_device_layout_input(op_frame *op, const char *name, const gk_layout **layout);

// The elements of `layout`, or with NULL all those of `shape`, in the tiles and with the batch of
// `shape`. The layout lies on the host or on the op's device. The view is valid until op_end.
selection op_selection(op_frame *op, const gk_layout *layout, gk_layout_shape shape);

// The blocks of `grid` and the spans, either of which may be NULL, inside `outer`. Each has been
// cut to outer's own grid or spans, and replaces those. `sizes` has bounds for its counts.
gk_layout *op_layout_on_device(op_frame *op, layout_view sizes, const gk_tensor *grid,
                               const gk_tensor *spans, bool is_causal, const gk_layout *outer);

// Adds what a selection in the host's memory has of a block.
void builder_add_selected(op_frame *op, layout_builder *b, const selection *s, block_place block);

// The layout that equals a selection in the host's memory.
gk_layout *op_layout_of_selection(op_frame *op, const selection *s);

// ---- Tables on the device (selection_tables.c) ----

// The sizes in these tiles, with bounds for the counts.
layout_view op_selection_bounds(op_frame *op, const gk_layout *layout, int32_t tile);

// The counts in the views are bounds. The transposed one has only its rows, without `line`.
typedef struct {
  layout_view layout, transposed;
  const int32_t *row_order, *col_order;
  const int32_t *diagonal_start, *diagonal_tiles;
} selection_tables;

// Valid until op_end. `tile` is 32, 64 or 128.
bool op_selection_tables(op_frame *op, const gk_layout *layout, int32_t tile, bool with_diagonals,
                         selection_tables *out);

// ---- For the files of this folder ----

uint64_t selection_version(const layout_selection *s);

// Whether what was made from it at this version still holds.
bool selection_is_at(const layout_selection *s, uint64_t version);

void selection_free(layout_selection *s);

// The layout on the host. It lives until the next fetch after a replay.
const gk_layout *op_fetch_layout(op_frame *op, const gk_layout *layout);

#endif
