#include "bind/bind.h"

void open_matmul(const tables *t) {}
