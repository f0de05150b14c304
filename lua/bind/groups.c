#include "bind/bind.h"

void open_groups(const tables *t) {}
