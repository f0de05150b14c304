#include "bind/bind.h"

void open_elementwise(const tables *t) {}
