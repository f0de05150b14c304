// In place of libFuzzer: gives a target each seed of a folder, which must load, and then copies of
// it with one bit flipped.
#include <glob.h>
#include <unistd.h>

#include "fuzz.h"

#define MOST_BYTES (1 << 16)
#define DAMAGED_COPIES 20

static size_t draw(size_t end) {
  static uint64_t state = 1;
  state = state * 6364136223846793005U + 1442695040888963407U;
  return (size_t)(state >> 33) % end;
}

static void replay(const char *path) {
  static uint8_t bytes[MOST_BYTES];
  FILE *file = fopen(path, "rb");
  CHECK(file);
  size_t size = fread(bytes, 1, sizeof bytes, file);
  CHECK(size > 0 && feof(file) && fclose(file) == 0);

  size_t loaded = loaded_values, refused = refusals;
  LLVMFuzzerTestOneInput(bytes, size);
  CHECK(loaded_values > loaded && refusals == refused);
  for (int i = 0; i < DAMAGED_COPIES; i++) {
    size_t at = draw(size);
    uint8_t flip = (uint8_t)(1 << draw(8));
    bytes[at] ^= flip;
    LLVMFuzzerTestOneInput(bytes, size);
    bytes[at] ^= flip;
  }
}

int main(int argc, char **argv) {
  glob_t seeds;
  CHECK(argc == 2 && chdir(argv[1]) == 0 && glob("*", 0, NULL, &seeds) == 0);
  for (size_t i = 0; i < seeds.gl_pathc; i++) replay(seeds.gl_pathv[i]);
  printf("%zu seeds: %zu values loaded, %zu refusals\n", seeds.gl_pathc, loaded_values, refusals);
  globfree(&seeds);
  CHECK(refusals > 0);
  return 0;
}
