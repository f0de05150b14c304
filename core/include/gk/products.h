#ifndef GK_PRODUCTS_H
#define GK_PRODUCTS_H

#include "gk/tensor.h"

#endif
