#ifndef GK_REDUCE_H
#define GK_REDUCE_H

#include "gk/tensor.h"

#endif
