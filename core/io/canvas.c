// Reducing elements to the cells of a picture. They come to the host in chunks, as f64, so the
// memory follows the picture's size and not the tensor's.
#include <math.h>

#include "io/picture.h"

#define CHUNK_ELEMENTS ((int64_t)1 << 18)

// ---- Cells ----

static bool allocate_cells(op_frame *op, canvas *c) {
  size_t cells = (size_t)(c->panels * c->down.cells * c->across.cells);
  c->values = op_host_memory(op, cells, (size_t)c->channels * sizeof *c->values);
  c->counts = op_host_memory(op, cells, sizeof *c->counts);
  return op_ok(op);
}

static int64_t cell_at(const canvas *c, int64_t panel, int64_t row, int64_t col) {
  return (panel * c->down.cells + row / c->down.span) * c->across.cells + col / c->across.span;
}

// Finite values rank lowest.
static int urgency(double value) {
  return isnan(value) ? 3 : isinf(value) ? 1 + (value > 0) : 0;
}

// The mean is a running one, in a form that cannot overflow.
static double combined(gk_picture_reduction reduction, double old, double value, uint32_t count) {
  if (!isfinite(old) || !isfinite(value)) return urgency(value) > urgency(old) ? value : old;
  if (reduction == GK_PICTURE_MEAN) return old + (value / count - old / count);
  return fabs(value) > fabs(old) ? value : old;
}

static void add_element(canvas *c, int64_t cell, const double *channels) {
  c->counts[cell] += c->counts[cell] < UINT32_MAX;
  double *values = c->values + cell * c->channels;
  for (int i = 0; i < c->channels; i++) {
    values[i] = combined(c->reduction, values[i], channels[i], c->counts[cell]);
  }
}

// ---- A tensor's elements, in row-major order and in chunks ----

typedef struct scan {
  canvas *canvas;
  const layout_view *layout;
  void (*take)(struct scan *s, int64_t count);  // the elements in `chunk`
  double *chunk;
  int64_t done;  // elements before the chunk
} scan;

// A chunk is a run along the first axis or, where one entry of that is too large, part of an entry.
// So it never splits a last axis, or two, of up to CHUNK_ELEMENTS elements. Each has its own frame,
// so that the copies do not pile up.
static bool scan_tensor(op_frame *op, scan *s, const gk_tensor *t) {
  int64_t length = t->shape.size[0], entry = shape_product(t->shape, 1, t->shape.rank);
  int64_t step = max64(CHUNK_ELEMENTS / entry, 1);
  for (int64_t first = 0; first < length && op_ok(op); first += step) {
    op_frame inner = op_begin(op->cx, op->name);
    op_input(&inner, "x", t, ALL_TYPES);
    int skipped = entry > CHUNK_ELEMENTS;
    gk_shape shape = {.rank = t->shape.rank - skipped};
    memcpy(shape.size, t->shape.size + skipped, (size_t)shape.rank * sizeof *shape.size);
    if (!skipped) shape.size[0] = min64(step, length - first);
    const gk_tensor *part = op_view(&inner, t, first * t->stride[0], shape, t->stride + skipped);
    const gk_tensor *wide = skipped ? NULL : op_as(&inner, part, GK_F64);
    if (part && skipped) scan_tensor(&inner, s, part);
    if (wide && op_download(&inner, s->chunk, wide->data, tensor_bytes(wide))) {
      s->take(s, shape_numel(shape));
      s->done += shape_numel(shape);
    }
    op_check(op, op_end(&inner));
  }
  return op_ok(op);
}

static bool draw(op_frame *op, scan s, const gk_tensor *t) {
  s.chunk = op_host_memory(op, (size_t)min64(gk_tensor_numel(t), CHUNK_ELEMENTS), sizeof *s.chunk);
  return allocate_cells(op, s.canvas) && (gk_tensor_numel(t) == 0 || scan_tensor(op, &s, t));
}

static void take_dense(scan *s, int64_t count) {
  canvas *c = s->canvas;
  int64_t rows = c->down.elements, cols = c->across.elements;
  int64_t at = s->done / c->channels, end = at + count / c->channels;
  for (const double *element = s->chunk; at < end;) {
    int64_t col = at % cols, cell = cell_at(c, at / cols / rows, at / cols % rows, col);
    int64_t run = min64(cols - col, end - at), left = c->across.span - col % c->across.span;
    for (at += run; run > 0; run--, element += c->channels) {
      add_element(c, cell, element);
      if (--left > 0) continue;
      left = c->across.span;
      cell++;
    }
  }
}

bool draw_dense(op_frame *op, canvas *c, const gk_tensor *t) {
  return draw(op, (scan){c, .take = take_dense}, t);
}

static void take_blocks(scan *s, int64_t count) {
  const layout_view *v = s->layout;
  int64_t area = (int64_t)v->block * v->block;
  for (int64_t first = 0; first < count; first += area) {
    int32_t number = (int32_t)((s->done + first) / area);
    block_place place = layout_place(v, number);
    int64_t row = (int64_t)place.row * v->block, col = (int64_t)place.col * v->block;
    for (int at = 0; at < area; at++) {
      int i = at >> v->shift, j = at & (v->block - 1);
      if (!layout_bit(v, v->mask[number], i, j)) continue;
      add_element(s->canvas, cell_at(s->canvas, place.batch, row + i, col + j),
                  s->chunk + first + at);
    }
  }
}

bool draw_sparse(op_frame *op, canvas *c, const gk_sparse *s) {
  return draw(op, (scan){c, &s->layout->host, take_blocks}, s->blocks);
}
