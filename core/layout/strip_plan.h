// The planner of block-sparse products. It allocates nothing, so it runs twice: once to count, and
// once to write. Piece n of a sampled output is that output's block n.
#ifndef GK_LAYOUT_STRIP_PLAN_H
#define GK_LAYOUT_STRIP_PLAN_H

#include "args/sparse_matmul.h"
#include "layout_view.h"

typedef struct {
  const layout_view *layout;  // NULL if the operand is dense; one of batch 1 serves every entry
  bool transposed;            // k runs down the layout's rows
} strip_side;

// All layouts have one block size. If the output is dense, `a` is sparse and `b` is not.
typedef struct {
  strip_side a, b;
  const layout_view *out;  // NULL if the output is dense
  int32_t batch;           // of the output

  // An output of batch 1 may be the sum of this many entries' products; else it is 1. A dense
  // operand then holds its entries one after another along k, `entry_depth` blocks apart.
  int32_t summed, entry_depth;
} strip_problem;

typedef struct {
  strip_problem problem;
  int32_t *first_term;  // [strip_list_count + 1], zeroed: the planner's working memory
  strip *strips;        // both NULL to count
  strip_term *terms;
  int64_t strip_count, term_count;
} strip_plan;

int32_t strip_list_count(const strip_problem *problem);
void plan_strips(strip_plan *plan);

// False if the counts outgrew the tables' 32 bits, and the planner stopped.
bool strip_plan_fits(const strip_plan *plan);

#endif
