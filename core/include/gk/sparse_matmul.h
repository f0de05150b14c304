#ifndef GK_SPARSE_MATMUL_H
#define GK_SPARSE_MATMUL_H

#include "gk/layout.h"

#endif
