#ifndef GK_ROWWISE_H
#define GK_ROWWISE_H

#include "gk/tensor.h"

#endif
