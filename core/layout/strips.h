// The cached tables of a block-sparse product, as kernels/args/sparse_matmul.h describes them.
#ifndef GK_LAYOUT_STRIPS_H
#define GK_LAYOUT_STRIPS_H

#include "args/sparse_matmul.h"
#include "layout/layout.h"

// The fields are those of a strip_problem, in strip_plan.h.
typedef struct {
  const gk_layout *a, *b, *out;
  bool a_transposed, b_transposed;
  int32_t batch, summed, entry_depth;
} strip_request;

// Sets the strips, their count, the terms and the pieces. They are built once per device.
bool op_strips(op_frame *op, const strip_request *request, sparse_product_args *args);

// A layout of batch 1 with the whole blocks that any batch entry has.
gk_layout *op_layout_overlay(op_frame *op, const gk_layout *layout);

#endif
