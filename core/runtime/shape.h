// Arithmetic on shapes, and their text for messages.
#ifndef GK_RUNTIME_SHAPE_H
#define GK_RUNTIME_SHAPE_H

#include "gk/types.h"

// SHAPE(2, 3) is a gk_shape of rank 2.
#define SHAPE(...) \
  ((gk_shape){(int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), {__VA_ARGS__}})
#define SCALAR_SHAPE ((gk_shape){0})

// "[2, 3]", valid to the end of the enclosing block.
#define SHAPE_TEXT(shape) shape_text(shape, (char[SHAPE_TEXT_SIZE]){0})
#define SHAPE_TEXT_SIZE (GK_MAX_AXES * 22 + 3)
const char *shape_text(gk_shape shape, char *text);

// Leaves room to multiply by an element's size.
#define MAX_ELEMENTS_POWER 56

// Whether the rank and sizes are in range, and no product of sizes can overflow.
bool shape_is_valid(gk_shape shape);

bool shape_equal(gk_shape a, gk_shape b);

// The product of the sizes of axes first .. end - 1.
int64_t shape_product(gk_shape shape, int first, int end);

static inline int64_t shape_numel(gk_shape shape) {
  return shape_product(shape, 0, shape.rank);
}

static inline int64_t shape_last(gk_shape shape) {
  return shape.size[shape.rank - 1];
}

gk_shape shape_without(gk_shape shape, int axis);

// NumPy's rule. False if the two do not fit together.
bool shape_broadcast(gk_shape a, gk_shape b, gk_shape *out);
bool shape_broadcasts_to(gk_shape from, gk_shape to);

#endif
