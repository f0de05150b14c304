#ifndef GK_INDEXING_H
#define GK_INDEXING_H

#include "gk/tensor.h"

#endif
