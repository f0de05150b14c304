// Stands in for the CUDA back end in a build without it.
#include <stdio.h>

#include "backend.h"

static int count_devices(char *why, size_t size) {
  snprintf(why, size, "gk was built without CUDA");
  return 0;
}

const backend *cuda_backend(void) {
  static const backend table = {.count = count_devices};
  return &table;
}
