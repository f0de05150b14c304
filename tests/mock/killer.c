// Preloaded by the specs of kills. With GK_TEST_KILL_AT=N, the process is killed just before its
// Nth call that changes which files a folder has.
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>

#define EXPORTED __attribute__((visibility("default")))

// A shell that the process starts is left alone.
__attribute__((constructor)) static void stay_in_this_process(void) {
  unsetenv("LD_PRELOAD");
}

static void count_call(void) {
  static long calls;
  const char *last = getenv("GK_TEST_KILL_AT");
  if (last && ++calls == strtol(last, NULL, 10)) raise(SIGKILL);
}

static int call_with_path(const char *name, const char *path) {
  int (*real)(const char *);
  *(void **)&real = dlsym(RTLD_NEXT, name);
  count_call();
  return real(path);
}

EXPORTED int unlink(const char *name) {
  return call_with_path("unlink", name);
}

EXPORTED int remove(const char *filename) {
  return call_with_path("remove", filename);
}

EXPORTED int rename(const char *old, const char *new) {
  int (*real)(const char *, const char *);
  *(void **)&real = dlsym(RTLD_NEXT, "rename");
  count_call();
  return real(old, new);
}
