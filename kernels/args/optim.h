#ifndef GK_KERNELS_ARGS_OPTIM_H
#define GK_KERNELS_ARGS_OPTIM_H

#include "queue.h"

#define OPTIM_KERNELS(X)

#endif
