#ifndef GK_KERNELS_ARGS_GROUPS_H
#define GK_KERNELS_ARGS_GROUPS_H

#include "queue.h"

#define GROUPS_KERNELS(X)

#endif
