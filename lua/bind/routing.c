#include "bind/bind.h"

void open_routing(const tables *t) {}
