#include "bind/bind.h"

void open_optim(const tables *t) {}
