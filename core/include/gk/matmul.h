#ifndef GK_MATMUL_H
#define GK_MATMUL_H

#include "gk/tensor.h"

#endif
