#ifndef GK_KERNELS_ARGS_ROWWISE_H
#define GK_KERNELS_ARGS_ROWWISE_H

#include "queue.h"

#define ROWWISE_KERNELS(X)

#endif
