#ifndef GK_SPARSE_ROWS_H
#define GK_SPARSE_ROWS_H

#include "gk/sparse.h"

#endif
