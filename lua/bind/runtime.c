#include "bind/bind.h"

void open_runtime(const tables *t) {}
