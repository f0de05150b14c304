#ifndef GK_KERNELS_ARGS_RANDOM_H
#define GK_KERNELS_ARGS_RANDOM_H

#include "queue.h"

#define RANDOM_KERNELS(X)

#endif
