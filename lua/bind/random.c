#include "bind/bind.h"

void open_random(const tables *t) {}
