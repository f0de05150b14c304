#include "bind/bind.h"

void open_indexing(const tables *t) {}
