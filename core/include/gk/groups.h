#ifndef GK_GROUPS_H
#define GK_GROUPS_H

#include "gk/tensor.h"

#endif
