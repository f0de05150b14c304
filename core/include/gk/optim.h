#ifndef GK_OPTIM_H
#define GK_OPTIM_H

#include "gk/tensor.h"

#endif
