#ifndef GK_KERNELS_ARGS_ROUTING_H
#define GK_KERNELS_ARGS_ROUTING_H

#include "queue.h"

#define ROUTING_KERNELS(X)

#endif
