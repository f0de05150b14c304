// The blocks of a product of two layouts.
#include <stdlib.h>

#include "layout/builder.h"

int64_t op_common_batch(op_frame *op, const gk_layout *a, const gk_layout *b) {
  if (!op_layout_input(op, "a", a) || !op_layout_input(op, "b", b)) return -1;
  int32_t m = a->host.batch, n = b->host.batch;
  if (!OP_REQUIRE(op, m == n || m == 1 || n == 1, "layouts of batch %d and %d do not fit together",
                  m, n)) {
    return -1;
  }
  return m == 1 ? n : m;
}

static int compare_cols(const void *a, const void *b) {
  return *(const int32_t *)a - *(const int32_t *)b;
}

// Lists the columns that one line of `a` reaches through `b`, in order, and returns their number.
// `seen` is all false before and after.
static int32_t reach(const layout_view *a, const layout_view *b, int32_t batch, int32_t row,
                     bool *seen, int32_t *cols) {
  int32_t line = layout_line(a, batch, row), count = 0;
  for (int32_t m = a->row_start[line]; m < a->row_start[line + 1] && count < b->block_cols; m++) {
    int32_t step = layout_line(b, batch, a->col[m]);
    for (int32_t n = b->row_start[step]; n < b->row_start[step + 1]; n++) {
      if (!seen[b->col[n]]) cols[count++] = b->col[n];
      seen[b->col[n]] = true;
    }
  }
  for (int32_t i = 0; i < count; i++) seen[cols[i]] = false;
  qsort(cols, (size_t)count, sizeof *cols, compare_cols);
  return count;
}

static gk_layout *make_product(op_frame *op, const gk_layout *left, const layout_key *key) {
  const layout_view *a = &left->host, *b = &key->other[0]->host;
  layout_builder out =
      builder_begin(op, (gk_layout_shape){key->value[0], a->rows, b->cols, a->block});
  bool *seen = op_host_memory(op, (size_t)b->block_cols, sizeof *seen);
  int32_t *cols = op_host_memory(op, (size_t)b->block_cols, sizeof *cols);
  for (int32_t batch = 0; batch < out.view.batch; batch++) {
    for (int32_t row = 0; row < a->block_rows && op_ok(op); row++) {
      int32_t count = reach(a, b, batch, row, seen, cols);
      for (int32_t i = 0; i < count; i++) builder_add(op, &out, batch, row, cols[i], NULL);
    }
  }
  return builder_end(op, &out);
}

gk_layout *op_layout_product(op_frame *op, const gk_layout *a, const gk_layout *b) {
  int64_t batch = op_common_batch(op, a, b);
  if (!OP_REQUIRE(op, a->host.cols == b->host.rows && a->host.block == b->host.block,
                  "a layout of %s cannot be multiplied by one of %s", LAYOUT_TEXT(a),
                  LAYOUT_TEXT(b))) {
    return NULL;
  }
  return op_layout_derive(op, a, make_product, (layout_key){{batch}, {b}});
}
