#ifndef GK_KERNELS_ARGS_SPARSE_ROWS_H
#define GK_KERNELS_ARGS_SPARSE_ROWS_H

#include "layout_view.h"

#define SPARSE_ROWS_KERNELS(X)

#endif
