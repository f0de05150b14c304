// The colours of a picture's cells. No colour map contains any of the four special colours.
#include <math.h>

#include "io/picture.h"

#define OPAQUE 255
#define STOPS 5

static const color ABSENT = {{148, 152, 168, OPAQUE}};
static const color NOT_A_NUMBER = {{255, 0, 255, OPAQUE}};
static const color INFINITE = {{255, 0, 0, OPAQUE}};
static const color MINUS_INFINITE = {{0, 255, 255, OPAQUE}};

// Evenly spaced colours, from the least value to the greatest. Lightness rises all along the
// sequential map, and toward the middle of the diverging one, so neither relies on red and green.
static const uint8_t COLORMAPS[][STOPS][3] = {
    [GK_COLORMAP_SEQUENTIAL] =
        {{16, 12, 56}, {40, 72, 140}, {28, 140, 148}, {112, 200, 96}, {252, 240, 96}},
    [GK_COLORMAP_DIVERGING] =
        {{16, 52, 124}, {88, 152, 212}, {250, 250, 248}, {236, 156, 68}, {132, 52, 8}},
    [GK_COLORMAP_GRAY] =
        {{0, 0, 0}, {64, 64, 64}, {128, 128, 128}, {191, 191, 191}, {255, 255, 255}},
};

// From 0 to 1. The halves keep the widest range of doubles from overflowing.
static double share_of(const palette *p, double value) {
  double width = p->max / 2 - p->min / 2;
  if (width == 0) return value < p->min ? 0 : value > p->max ? 1 : 0.5;
  return fmin(fmax((value / 2 - p->min / 2) / width, 0), 1);
}

static color heat_color(const palette *p, double value) {
  double place = share_of(p, value) * (STOPS - 1);
  int stop = (int)fmin(place, STOPS - 2);
  const uint8_t *low = COLORMAPS[p->colormap][stop], *high = COLORMAPS[p->colormap][stop + 1];
  color mixed = {{0, 0, 0, OPAQUE}};
  for (int i = 0; i < 3; i++) {
    mixed.channel[i] = (uint8_t)lround(low[i] + (place - stop) * (high[i] - low[i]));
  }
  return mixed;
}

static color image_color(const palette *p, const double *values, int channels) {
  color pixel = {{0, 0, 0, OPAQUE}};
  for (int i = 0; i < (channels == 1 ? 3 : channels); i++) {
    pixel.channel[i] = (uint8_t)lround(UINT8_MAX * share_of(p, values[channels == 1 ? 0 : i]));
  }
  return pixel;
}

color cell_color(const canvas *c, const palette *p, int64_t cell) {
  if (c->counts[cell] == 0) return ABSENT;
  const double *values = c->values + cell * c->channels;
  for (int i = 0; i < c->channels; i++) {
    if (isnan(values[i])) return NOT_A_NUMBER;
    if (isinf(values[i])) return values[i] > 0 ? INFINITE : MINUS_INFINITE;
  }
  return p->is_image ? image_color(p, values, c->channels) : heat_color(p, *values);
}
