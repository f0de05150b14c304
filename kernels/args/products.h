#ifndef GK_KERNELS_ARGS_PRODUCTS_H
#define GK_KERNELS_ARGS_PRODUCTS_H

#include "queue.h"

#define PRODUCTS_KERNELS(X)

#endif
