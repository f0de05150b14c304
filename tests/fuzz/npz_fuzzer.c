// The input is an npz file. One that has lost its signature belongs to the other targets.
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size < 4 || memcmp(data, "PK\3\4", 4) != 0) return 0;
  append("file.npz", data, size);
  try_file("file.npz");
  return 0;
}
