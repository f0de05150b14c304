#ifndef GK_SPARSE_H
#define GK_SPARSE_H

#include "gk/layout.h"

#endif
