// What the files of the tensor object share.
#ifndef GK_BIND_RUNTIME_TENSOR_H
#define GK_BIND_RUNTIME_TENSOR_H

#include "bind/bind.h"

// ---- tensor.c ----

// Pushes a tensor whose elements are not yet written.
gk_tensor *push_empty(call *c, gk_device device, gk_dtype dtype, gk_shape shape);

// The shape for a call such as zeros(shape). With `like`, argument 1 is instead a tensor, which
// also gives the defaults of the placement at `options`.
gk_shape arg_shape_or_model(call *c, bool like, int options, placement *p);

// ---- table.c ----

// A number or boolean that an element of `dtype` can hold.
gk_scalar arg_element(call *c, int index, const char *name, gk_dtype dtype);

// Pushes the elements as nested arrays of this shape, or as one value if it has no axes.
void push_elements(call *c, const gk_tensor *t, gk_shape shape);

// ---- view.c ----

void open_views(const tables *t);

// Pushes t[key], where `index` holds a position or an array of ranges.
gk_tensor *push_part(call *c, const gk_tensor *t, int index);

// Reads an array with a position or {first, last, step} for each leading axis. Returns its length.
int arg_ranges(call *c, int index, const gk_tensor *t, gk_range ranges[GK_MAX_AXES]);

// An axis, or an array of distinct ones, as a set.
int64_t arg_axes(call *c, int index, const gk_tensor *t);

// ---- device.c ----

// Pushes a function that forwards to the one called `name` in lua/gk/text.lua.
void push_text_function(const tables *t, const char *name);

#endif
