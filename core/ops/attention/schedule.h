// The order in which the attention kernels take a layout's lines of tiles, and the turns that its
// columns then take at the rows of dq. The kernels' args.h defines both tables.
#ifndef GK_OPS_ATTENTION_SCHEDULE_H
#define GK_OPS_ATTENTION_SCHEDULE_H

#include "common/layout_view.h"

typedef struct {
  int32_t length, place;
} ranked_line;

// Orders each entry's `count` lines by length, the longest first. `room` has `count` elements.
void rank_lines(int32_t *order, const int32_t *start, int32_t entries, int32_t count,
                ranked_line *room);

typedef struct {
  int32_t turns;  // so far
  int32_t step;   // at which the latest column comes to the row
} row_visits;

// Returns whether the turns are worth taking, and only then are they all set. They are for causal,
// full and banded layouts, and not for scattered ones, whose columns would mostly wait for each
// other. `room` has an element for each block row.
bool deal_turns(int32_t *turns, const layout_view *v, const int32_t *col_order, row_visits *room);

#endif
