// Layouts that hold another's elements in new places.
#include "layout/builder.h"

// ---- Transposing ----

static void transpose_bits(const layout_view *v, int32_t number, bit_row *bits) {
  bit_row source[MAX_BLOCK];
  block_bits(v, number, source);
  memset(bits, 0, (size_t)v->block * sizeof *bits);
  for (int i = 0; i < v->block; i++) {
    bit_row row = source[i], bit = (bit_row)1 << i;
    for (int j = 0; row; j++, row >>= 1) bits[j] |= row & 1 ? bit : 0;
  }
}

static gk_layout *make_transpose(op_frame *op, const gk_layout *layout, const layout_key *key) {
  const layout_view *v = &layout->host;
  layout_builder b = builder_begin(op, (gk_layout_shape){v->batch, v->cols, v->rows, v->block});
  bit_row bits[MAX_BLOCK];
  for (int32_t entry = 0, mask = FULL_BLOCK; entry < v->count && op_ok(op); entry++) {
    int32_t number = v->col_block[entry];
    block_place p = layout_place(v, number);
    bool is_full = v->mask[number] == FULL_BLOCK;
    if (!is_full && v->mask[number] != mask) {
      mask = v->mask[number];
      transpose_bits(v, number, bits);
    }
    builder_add(op, &b, p.batch, p.col, p.row, is_full ? NULL : bits);
  }
  return builder_end(op, &b);
}

gk_layout *op_layout_transpose(op_frame *op, const gk_layout *layout) {
  return op_layout_derive(op, layout, make_transpose, (layout_key){0});
}

// ---- Rearranging. The key holds the new batch, rows, cols and block, and a kind. ----

typedef enum { TILE, INTERLEAVE, SPLIT, MERGE } arrangement;

typedef struct {
  const gk_layout *source;
  gk_layout_shape from, to;
  arrangement kind;
} rearranging;

static int64_t patch_count(const rearranging *r) {
  if (r->source->host.count == 0) return 0;
  if (r->kind == MERGE) return r->from.batch;
  if (r->kind != TILE) return r->to.batch;
  return r->to.batch * (r->to.rows / r->from.rows) * (r->to.cols / r->from.cols);
}

static layout_patch nth_patch(const void *data, int64_t n) {
  const rearranging *r = data;
  gk_layout_shape from = r->from, to = r->to;
  layout_patch p = {.source = r->source, .rows = from.rows, .cols = min64(from.cols, to.cols)};
  if (r->kind == TILE) {
    int64_t down = to.rows / from.rows, across = to.cols / from.cols;
    p.to = (element_place){n / across / down, n / across % down * p.rows, n % across * p.cols};
    p.from.batch = p.to.batch % from.batch;
  } else if (r->kind == MERGE) {
    int64_t parts = from.batch / to.batch;
    p.from.batch = n;
    p.to = (element_place){n / parts, 0, n % parts * p.cols};
  } else {
    int64_t times = to.batch / from.batch;
    p.from = (element_place){n / times, 0, r->kind == SPLIT ? n % times * p.cols : 0};
    p.to.batch = n;
  }
  return p;
}

static gk_layout *make_rearranged(op_frame *op, const gk_layout *layout, const layout_key *key) {
  const int64_t *k = key->value;
  rearranging r = {
      layout, gk_layout_get_shape(layout), {k[0], k[1], k[2], k[3]}, (arrangement)k[4]};
  if (!op_layout_shape(op, r.to)) return NULL;
  return op_layout_paste(op, r.to, patch_count(&r), nth_patch, &r);
}

static gk_layout *rearrange(op_frame *op, const gk_layout *layout, arrangement kind,
                            gk_layout_shape to) {
  gk_layout_shape from = gk_layout_get_shape(layout);
  if (memcmp(&from, &to, sizeof to) == 0) return gk_layout_retain(layout);
  return op_layout_derive(op, layout, make_rearranged,
                          (layout_key){{to.batch, to.rows, to.cols, to.block, kind}});
}

static bool check_factor(op_frame *op, const char *name, int64_t factor, int least) {
  return OP_REQUIRE(op, factor >= least && factor <= INT32_MAX,
                    "%s must be from %d to %d, got %" PRId64, name, least, INT32_MAX, factor);
}

gk_layout *op_layout_reblock(op_frame *op, const gk_layout *layout, int64_t block_size) {
  if (!op_layout_input(op, "layout", layout)) return NULL;
  gk_layout_shape to = gk_layout_get_shape(layout);
  to.block = block_size;
  return rearrange(op, layout, TILE, to);
}

gk_layout *op_layout_repeat(op_frame *op, const gk_layout *layout, int64_t batch) {
  if (!op_layout_input(op, "layout", layout)) return NULL;
  gk_layout_shape to = gk_layout_get_shape(layout);
  if (!OP_REQUIRE(op, to.batch == batch || to.batch == 1,
                  "a layout of batch %" PRId64 " does not fit a batch of %" PRId64, to.batch,
                  batch)) {
    return NULL;
  }
  to.batch = batch;
  return rearrange(op, layout, TILE, to);
}

gk_layout *op_layout_tile(op_frame *op, const gk_layout *layout, const int64_t times[3]) {
  for (int axis = 0; axis < 3; axis++) check_factor(op, "a repeat count", times[axis], 0);
  if (!op_layout_input(op, "layout", layout)) return NULL;
  gk_layout_shape s = gk_layout_get_shape(layout);
  return rearrange(
      op, layout, TILE,
      (gk_layout_shape){s.batch * times[0], s.rows * times[1], s.cols * times[2], s.block});
}

gk_layout *op_layout_interleave(op_frame *op, const gk_layout *layout, int64_t times) {
  if (!op_layout_input(op, "layout", layout) || !check_factor(op, "the repeat count", times, 0)) {
    return NULL;
  }
  gk_layout_shape to = gk_layout_get_shape(layout);
  to.batch *= times;
  return rearrange(op, layout, INTERLEAVE, to);
}

gk_layout *op_layout_split(op_frame *op, const gk_layout *layout, int64_t parts) {
  if (!op_layout_input(op, "layout", layout) || !check_factor(op, "parts", parts, 1)) return NULL;
  gk_layout_shape s = gk_layout_get_shape(layout);
  if (!OP_REQUIRE(op, s.cols % parts == 0,
                  "%" PRId64 " columns do not divide into %" PRId64 " parts", s.cols, parts)) {
    return NULL;
  }
  return rearrange(op, layout, SPLIT,
                   (gk_layout_shape){s.batch * parts, s.rows, s.cols / parts, s.block});
}

gk_layout *op_layout_merge(op_frame *op, const gk_layout *layout, int64_t parts) {
  if (!op_layout_input(op, "layout", layout) || !check_factor(op, "parts", parts, 1)) return NULL;
  gk_layout_shape s = gk_layout_get_shape(layout);
  if (!OP_REQUIRE(op, s.batch % parts == 0,
                  "a batch of %" PRId64 " does not divide into sets of %" PRId64 " parts", s.batch,
                  parts)) {
    return NULL;
  }
  return rearrange(op, layout, MERGE,
                   (gk_layout_shape){s.batch / parts, s.rows, s.cols * parts, s.block});
}
