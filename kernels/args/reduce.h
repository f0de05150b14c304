#ifndef GK_KERNELS_ARGS_REDUCE_H
#define GK_KERNELS_ARGS_REDUCE_H

#include "queue.h"

#define REDUCE_KERNELS(X)

#endif
