#include "bind/bind.h"

void open_tensor(const tables *t) {}
