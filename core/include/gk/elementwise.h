#ifndef GK_ELEMENTWISE_H
#define GK_ELEMENTWISE_H

#include "gk/tensor.h"

#endif
