#include "bind/bind.h"

void open_products(const tables *t) {}
