// How much memory the process may use.
#ifndef GK_KERNELS_CPU_CAPACITY_H
#define GK_KERNELS_CPU_CAPACITY_H

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

// The smaller of `bytes` and the number in a file. A missing file, or "max", sets no limit.
static inline size_t capped_by_file(size_t bytes, const char *path) {
  FILE *file = fopen(path, "re");
  if (!file) return bytes;
  char text[32];
  size_t limit = fgets(text, sizeof text, file) ? strtoull(text, NULL, 10) : 0;
  fclose(file);
  return limit > 0 && limit < bytes ? limit : bytes;
}

// A container sees its own limit at the root of the cgroup tree, of version 2 or 1. Past that the
// kernel kills the process, where gk would collect garbage or report an error.
static inline size_t host_capacity(void) {
  size_t bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
  bytes = capped_by_file(bytes, "/sys/fs/cgroup/memory.max");
  return capped_by_file(bytes, "/sys/fs/cgroup/memory/memory.limit_in_bytes");
}

#endif
