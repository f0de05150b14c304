#ifndef GK_RANDOM_H
#define GK_RANDOM_H

#include "gk/tensor.h"

#endif
