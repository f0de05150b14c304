#ifndef GK_KERNELS_ARGS_SPARSE_H
#define GK_KERNELS_ARGS_SPARSE_H

#include "layout_view.h"

#define SPARSE_KERNELS(X)

#endif
