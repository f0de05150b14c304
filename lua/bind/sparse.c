#include "bind/layout.h"

void open_sparse(const tables *t) {}
