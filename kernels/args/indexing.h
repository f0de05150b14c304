#ifndef GK_KERNELS_ARGS_INDEXING_H
#define GK_KERNELS_ARGS_INDEXING_H

#include "queue.h"

#define INDEXING_KERNELS(X)

#endif
