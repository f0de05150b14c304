// The input is an npy file. Few edits of a header keep its length, so the file is also tried with
// the length that its first newline gives.
#include "fuzz.h"

#define LENGTH_AT 8
#define TEXT_AT 10

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  append("file", data, size);
  try_file("file");

  const uint8_t *end = size > TEXT_AT ? memchr(data + TEXT_AT, '\n', size - TEXT_AT) : NULL;
  uint16_t length = end ? (uint16_t)(end + 1 - (data + TEXT_AT)) : 0;
  if (!end || memcmp(data + LENGTH_AT, &length, sizeof length) == 0) return 0;
  append("file", data, LENGTH_AT);
  append("file", &length, sizeof length);
  append("file", data + TEXT_AT, size - TEXT_AT);
  try_file("file");
  return 0;
}
