// The tables by which the attention kernels walk a layout. Each is made once, and cached with it.
#ifndef GK_OPS_ATTENTION_TABLES_H
#define GK_OPS_ATTENTION_TABLES_H

#include "layout/layout.h"

// Sets the orders of `a`, and its turns if its plan takes them. `tiled` is in the plan's tiles.
void add_walk_tables(op_frame *op, attention_args *a, const gk_layout *tiled);

// Sets the quarters of `a`. `halved` has the elements of `tiled`, in blocks of half the size.
void add_quarters(op_frame *op, attention_args *a, const gk_layout *tiled, const gk_layout *halved);

#endif
