#include "bind/layout.h"

void open_sparse_matmul(const tables *t) {}
