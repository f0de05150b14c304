#ifndef GK_KERNELS_ARGS_MATMUL_H
#define GK_KERNELS_ARGS_MATMUL_H

#include "queue.h"

#define MATMUL_KERNELS(X)

#endif
