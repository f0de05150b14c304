#include "runtime/shape.h"

#include <inttypes.h>
#include <stdio.h>

const char *shape_text(gk_shape shape, char *text) {
  int length = snprintf(text, SHAPE_TEXT_SIZE, "[");
  for (int axis = 0; axis < shape.rank && axis < GK_MAX_AXES; axis++) {
    length += snprintf(text + length, (size_t)(SHAPE_TEXT_SIZE - length), "%s%" PRId64,
                       axis > 0 ? ", " : "", shape.size[axis]);
  }
  snprintf(text + length, (size_t)(SHAPE_TEXT_SIZE - length), "]");
  return text;
}

bool shape_is_valid(gk_shape shape) {
  if (shape.rank < 0 || shape.rank > GK_MAX_AXES) return false;
  int64_t product = 1;
  for (int axis = 0; axis < shape.rank; axis++) {
    int64_t size = shape.size[axis];
    if (size < 0 || (size > 0 && __builtin_mul_overflow(product, size, &product))) return false;
  }
  return product <= (int64_t)1 << MAX_ELEMENTS_POWER;
}

bool shape_equal(gk_shape a, gk_shape b) {
  if (a.rank != b.rank) return false;
  for (int axis = 0; axis < a.rank; axis++) {
    if (a.size[axis] != b.size[axis]) return false;
  }
  return true;
}

int64_t shape_product(gk_shape shape, int first, int end) {
  int64_t product = 1;
  for (int axis = first; axis < end; axis++) product *= shape.size[axis];
  return product;
}

gk_shape shape_without(gk_shape shape, int axis) {
  shape.rank--;
  for (int i = axis; i < shape.rank; i++) shape.size[i] = shape.size[i + 1];
  return shape;
}

bool shape_broadcast(gk_shape a, gk_shape b, gk_shape *out) {
  out->rank = a.rank > b.rank ? a.rank : b.rank;
  for (int back = 1; back <= out->rank; back++) {
    int64_t in_a = back <= a.rank ? a.size[a.rank - back] : 1;
    int64_t in_b = back <= b.rank ? b.size[b.rank - back] : 1;
    if (in_a != in_b && in_a != 1 && in_b != 1) return false;
    out->size[out->rank - back] = in_a == 1 ? in_b : in_a;
  }
  return true;
}

bool shape_broadcasts_to(gk_shape from, gk_shape to) {
  gk_shape both;
  return shape_broadcast(from, to, &both) && shape_equal(both, to);
}
