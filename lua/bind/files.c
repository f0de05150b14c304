#include "bind/bind.h"

void open_files(const tables *t) {}
