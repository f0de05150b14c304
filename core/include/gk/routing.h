#ifndef GK_ROUTING_H
#define GK_ROUTING_H

#include "gk/tensor.h"

#endif
