// What the files of gk.layout's builders share.
#ifndef GK_BIND_LAYOUT_BUILD_H
#define GK_BIND_LAYOUT_BUILD_H

#include "bind/layout.h"

// Every builder's options start with these, and its own follow from OWN on.
#define SHAPE_KEYS "rows", "cols", "batch", "block"
enum { ROWS, COLS, BATCH, BLOCK, OWN };

// `options` is the result of arg_options.
gk_layout_shape arg_layout_shape(call *c, int options);

extern const binding CALLBACK_BUILDERS[];  // (layout_callbacks.c)

#endif
