#include "bind/bind.h"

void open_rowwise(const tables *t) {}
