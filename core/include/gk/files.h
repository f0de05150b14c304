#ifndef GK_FILES_H
#define GK_FILES_H

#include "gk/tensor.h"

#endif
