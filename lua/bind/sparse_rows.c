#include "bind/sparse.h"

void open_sparse_rows(const tables *t) {}
