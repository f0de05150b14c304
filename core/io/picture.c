// A tensor or a sparse tensor as a PNG file, by way of libpng: the checks, the arrangement of the
// panels, and the range of the colours.
#include "io/picture.h"

#include <math.h>
#include <png.h>

#define MAX_SIDE 8192  // pixels
#define MAX_PANELS 1024
#define MAX_ELEMENTS ((int64_t)1 << 32)
#define DEFAULT_SIDE 1024
#define GAP 4        // pixels between panels
#define THINNEST 16  // a heat map's short side gets at least this fraction of the long one's room

// ---- What is drawn ----

static bool is_channel_count(int64_t size) {
  return size == 1 || size == 3 || size == MAX_CHANNELS;
}

static gk_picture_mode mode_of(const gk_picture_options *o, const gk_tensor *t) {
  if (o->mode != GK_PICTURE_AUTO) return o->mode;
  int64_t last = t && t->shape.rank == 3 ? t->shape.size[2] : 0;
  return last > 1 && is_channel_count(last) ? GK_PICTURE_HWC : GK_PICTURE_HEATMAP;
}

// Sets the canvas's panels, channels and elements, and gives `t` with its axes in the order that
// draw_dense takes. A vector is one row, and an image with two axes is gray.
static const gk_tensor *arrange_dense(op_frame *op, canvas *c, const gk_tensor *t,
                                      gk_picture_mode mode) {
  gk_shape shape = t->shape;
  int64_t stride[GK_MAX_AXES] = {0};
  memcpy(stride, t->stride, (size_t)shape.rank * sizeof *stride);
  bool has_channels = mode != GK_PICTURE_HEATMAP && shape.rank >= 3;
  for (int i = 0; has_channels && mode == GK_PICTURE_CHW && i < 3; i++) {
    shape.size[shape.rank - 3 + i] = t->shape.size[shape.rank - 3 + (i + 1) % 3];
    stride[shape.rank - 3 + i] = t->stride[shape.rank - 3 + (i + 1) % 3];
  }
  if (shape.rank == 0) shape = SHAPE(1);
  int cols = shape.rank - 1 - has_channels;
  int64_t channels = has_channels ? shape.size[cols + 1] : 1;
  if (!OP_REQUIRE(op, shape_numel(shape) > 0, "x has no elements to draw: its shape is %s",
                  SHAPE_TEXT(t->shape)) ||
      !OP_REQUIRE(op, is_channel_count(channels),
                  "an image has 1, 3 or 4 channels, but x of shape %s has %" PRId64 " in mode %s",
                  SHAPE_TEXT(t->shape), channels, mode == GK_PICTURE_CHW ? "chw" : "hwc")) {
    return NULL;
  }
  c->channels = (int)channels;
  c->across.elements = shape.size[cols];
  c->down.elements = cols > 0 ? shape.size[cols - 1] : 1;
  c->panels = cols > 0 ? shape_product(shape, 0, cols - 1) : 1;
  return op_view(op, t, 0, shape, stride);
}

static const gk_tensor *arrange_sparse(op_frame *op, canvas *c, const gk_sparse *s,
                                       gk_picture_mode mode) {
  const layout_view *v = &s->layout->host;
  *c = (canvas){v->batch, {v->rows}, {v->cols}, .channels = 1};
  return OP_REQUIRE(op, mode == GK_PICTURE_HEATMAP, "a sparse tensor's mode must be heatmap") &&
                 OP_REQUIRE(op, v->batch > 0 && v->rows > 0 && v->cols > 0,
                            "x has no elements to draw: it is %s", LAYOUT_TEXT(s->layout))
             ? s->blocks
             : NULL;
}

// ---- Sizes. The panels fill a grid that is about square, row by row. ----

typedef struct {
  int64_t down, across;  // in panels
  int64_t width, height;
} grid;

static void fit_axis(canvas_axis *axis, int64_t pixels) {
  // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): no axis is empty, and there is room
  axis->span = (axis->elements + pixels - 1) / pixels;
  axis->cells = (axis->elements + axis->span - 1) / axis->span;
  axis->zoom = max64(pixels / axis->elements, 1);
}

// Both axes get the same whole factor, which keeps the cells square, unless that would leave a heat
// map too thin to see.
static void fit_panel(canvas *c, int64_t room, bool is_image) {
  bool is_tall = c->down.elements > c->across.elements;
  canvas_axis *longer = is_tall ? &c->down : &c->across, *shorter = is_tall ? &c->across : &c->down;
  fit_axis(longer, room);
  *shorter = (canvas_axis){shorter->elements, longer->span,
                           (shorter->elements + longer->span - 1) / longer->span, longer->zoom};
  if (!is_image && shorter->cells * shorter->zoom < room / THINNEST) {
    fit_axis(shorter, room / THINNEST);
  }
}

static int64_t panel_pixels(const canvas_axis *axis) {
  return axis->cells * axis->zoom;
}

// An image keeps its own size unless one is given.
static bool fit_grid(op_frame *op, canvas *c, int64_t side, bool is_image, grid *g) {
  g->across = (int64_t)ceil(sqrt((double)c->panels));
  g->down = (c->panels + g->across - 1) / g->across;
  int64_t gaps = (g->across - 1) * GAP, room = ((side ? side : DEFAULT_SIDE) - gaps) / g->across;
  if (is_image && !side) room = max64(c->down.elements, c->across.elements);
  if (!OP_REQUIRE(op, room >= 1, "size %" PRId64 " is too small for %" PRId64 " panels", side,
                  c->panels)) {
    return false;
  }
  fit_panel(c, room, is_image);
  g->width = g->across * (panel_pixels(&c->across) + GAP) - GAP;
  g->height = g->down * (panel_pixels(&c->down) + GAP) - GAP;
  return OP_REQUIRE(op, max64(g->width, g->height) <= MAX_SIDE,
                    "the picture would have %" PRId64 " x %" PRId64
                    " pixels; the limit is %d a side, so give a size",
                    g->width, g->height, MAX_SIDE);
}

// ---- The range of the colours ----

typedef struct {
  double min, max;  // of the finite ones; 0 if there are none
  bool are_finite;
} extremes;

static extremes cell_extremes(const canvas *c) {
  extremes e = {HUGE_VAL, -HUGE_VAL, true};
  for (int64_t i = 0; i < c->panels * c->down.cells * c->across.cells * c->channels; i++) {
    double value = c->values[i];
    e.are_finite &= isfinite(value) != 0;
    if (!isfinite(value) || c->counts[i / c->channels] == 0) continue;
    e = (extremes){fmin(e.min, value), fmax(e.max, value), e.are_finite};
  }
  return e.min <= e.max ? e : (extremes){0, 0, e.are_finite};
}

// The range covers all the values, so that nothing is cut off unless the caller asks for it.
static palette choose_palette(const gk_picture_options *o, extremes e, bool is_image,
                              gk_dtype dtype) {
  palette p = {is_image, o->colormap, isnan(o->min) ? e.min : o->min,
               isnan(o->max) ? e.max : o->max};
  if (p.colormap == GK_COLORMAP_AUTO) {
    p.colormap = p.min < 0 && p.max > 0 ? GK_COLORMAP_DIVERGING : GK_COLORMAP_SEQUENTIAL;
  }
  double least = e.min, most = e.max;
  if (is_image) {
    least = fmin(least, 0);
    most = fmax(most, dtype_is_real(dtype) || dtype == GK_BOOL ? 1 : UINT8_MAX);
  } else if (p.colormap == GK_COLORMAP_DIVERGING) {
    most = fmax(fabs(p.min), fabs(p.max));
    least = 0 - most;
  }
  if (isnan(o->min)) p.min = fmin(least, o->max);  // fmin and fmax pass over NaN
  if (isnan(o->max)) p.max = fmax(most, p.min);
  return p;
}

// ---- Pixels ----

// What lies between the panels stays 0, which is transparent.
static void paint(const canvas *c, const palette *p, const grid *g, size_t depth, uint8_t *pixels) {
  size_t line = (size_t)g->width * depth;
  int64_t cell = 0;
  for (int64_t panel = 0; panel < c->panels; panel++) {
    uint8_t *row = pixels + panel / g->across * (panel_pixels(&c->down) + GAP) * line +
                   panel % g->across * (panel_pixels(&c->across) + GAP) * depth;
    for (int64_t y = 0; y < c->down.cells; y++, row += c->down.zoom * line) {
      uint8_t *at = row;
      for (int64_t x = 0; x < c->across.cells; x++) {
        color shade = cell_color(c, p, cell++);
        for (int64_t i = 0; i < c->across.zoom; i++, at += depth) memcpy(at, shade.channel, depth);
      }
      for (int64_t i = 1; i < c->down.zoom; i++) memcpy(row + i * line, row, (size_t)(at - row));
    }
  }
}

static bool write_png(op_frame *op, const char *path, const canvas *c, const palette *p,
                      const grid *g, png_uint_32 format) {
  png_image image = {.version = PNG_IMAGE_VERSION,
                     .width = (png_uint_32)g->width,
                     .height = (png_uint_32)g->height,
                     .format = format};
  png_alloc_size_t bytes = PNG_IMAGE_PNG_SIZE_MAX(image);
  uint8_t *pixels = op_host_memory(op, PNG_IMAGE_SIZE(image), 1);
  void *encoded = op_host_memory(op, bytes, 1);
  if (!op_ok(op)) return false;
  paint(c, p, g, PNG_IMAGE_PIXEL_SIZE(format), pixels);
  return FILE_REQUIRE(op, path,
                      png_image_write_to_memory(&image, encoded, &bytes, false, pixels, 0, NULL),
                      "cannot encode it: %s", image.message) &&
         output_whole(op, path, encoded, bytes);
}

static bool check_options(op_frame *op, const gk_picture_options *o) {
  return OP_REQUIRE(op, o->size >= 0 && o->size <= MAX_SIDE,
                    "size is %" PRId64 " pixels; the limit is %d", o->size, MAX_SIDE) &&
         OP_REQUIRE(op, !(o->min >= o->max), "min must be below max, got %g and %g", o->min,
                    o->max);
}

gk_status gk_png_save(gk_context *cx, const char *path, const gk_tensor *t, const gk_sparse *s,
                      const gk_picture_options *o, double range[2]) {
  op_frame op = op_begin(cx, "png.save");
  if (!check_path(&op, path) || !check_ending(&op, path, GK_FORMAT_PNG) || !check_options(&op, o) ||
      !(s ? op_sparse_input(&op, "x", s, ALL_TYPES) : op_input(&op, "x", t, ALL_TYPES))) {
    return op_end(&op);
  }
  gk_picture_mode mode = mode_of(o, t);
  bool is_image = mode != GK_PICTURE_HEATMAP;
  canvas c = {0};
  grid g = {0};
  const gk_tensor *x = s ? arrange_sparse(&op, &c, s, mode) : arrange_dense(&op, &c, t, mode);
  c.reduction = o->reduction ? o->reduction : is_image ? GK_PICTURE_MEAN : GK_PICTURE_ABSMAX;
  if (x &&
      OP_REQUIRE(&op, !is_image || o->colormap == GK_COLORMAP_AUTO,
                 "colormap is for the mode heatmap, but x is drawn as an image") &&
      OP_REQUIRE(&op, gk_tensor_numel(x) <= MAX_ELEMENTS,
                 "x has %" PRId64 " elements; the limit for a picture is 2^32",
                 gk_tensor_numel(x)) &&
      OP_REQUIRE(&op, c.panels <= MAX_PANELS,
                 "x holds %" PRId64 " matrices or images; the limit for a picture is %d", c.panels,
                 MAX_PANELS) &&
      fit_grid(&op, &c, o->size, is_image, &g) && settle(&op) &&
      (s ? draw_sparse(&op, &c, s) : draw_dense(&op, &c, x))) {
    extremes e = cell_extremes(&c);
    palette p = choose_palette(o, e, is_image, x->dtype);
    bool has_alpha = c.panels > 1 || c.channels == MAX_CHANNELS;
    bool is_gray = is_image && c.channels == 1 && e.are_finite;
    write_png(&op, path, &c, &p, &g,
              has_alpha ? PNG_FORMAT_RGBA : (is_gray ? PNG_FORMAT_GRAY : PNG_FORMAT_RGB));
    range[0] = p.min;
    range[1] = p.max;
  }
  return op_end(&op);
}
