#include "bind/bind.h"

void open_reduce(const tables *t) {}
