#ifndef GK_KERNELS_ARGS_SPARSE_MATMUL_H
#define GK_KERNELS_ARGS_SPARSE_MATMUL_H

#include "layout_view.h"

#define SPARSE_MATMUL_KERNELS(X)

#endif
