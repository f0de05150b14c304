// The input is a safetensors file. Few edits of a header keep its length, so the file is also tried
// with the length that its braces and padding give.
#include "fuzz.h"

#define TEXT_AT 8
#define ALIGNMENT 8

static uint64_t header_length(const uint8_t *text, size_t size) {
  size_t at = 0;
  for (int depth = 0; at < size && (at == 0 || depth > 0); at++) {
    depth += (text[at] == '{') - (text[at] == '}');
  }
  while (at < size && at % ALIGNMENT != 0 && text[at] == ' ') at++;
  return at;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  append("file", data, size);
  try_file("file");

  if (size <= TEXT_AT) return 0;
  uint64_t length = header_length(data + TEXT_AT, size - TEXT_AT);
  if (memcmp(data, &length, sizeof length) == 0) return 0;
  append("file", &length, sizeof length);
  append("file", data + TEXT_AT, size - TEXT_AT);
  try_file("file");
  return 0;
}
