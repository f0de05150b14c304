#include <dirent.h>
#include <limits.h>
#include <unistd.h>

#include "fuzz.h"

static char folder[PATH_MAX];

static void remove_folder(void) {
  empty_folder();
  rmdir(folder);
}

const char *in_folder(const char *name) {
  static char path[PATH_MAX + NAME_MAX + 1];
  if (!*folder) {
    const char *parent = getenv("TMPDIR");
    snprintf(folder, sizeof folder, "%s/gk-fuzz-XXXXXX", parent ? parent : "/tmp");
    CHECK(mkdtemp(folder) && atexit(remove_folder) == 0);
  }
  snprintf(path, sizeof path, "%s/%s", folder, name);
  return path;
}

void empty_folder(void) {
  DIR *listing = opendir(in_folder(""));
  CHECK(listing);
  for (const struct dirent *item; (item = readdir(listing));) {
    if (item->d_type != DT_DIR) unlinkat(dirfd(listing), item->d_name, 0);
  }
  closedir(listing);
}

void append(const char *name, const void *bytes, size_t size) {
  FILE *file = fopen(in_folder(name), "ab");
  CHECK(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
}
