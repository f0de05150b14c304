// Files on disk, with failures reported through the op frame. The first failure sticks here too.
#ifndef GK_IO_FILE_H
#define GK_IO_FILE_H

#include <sys/stat.h>

#include "runtime/op.h"

// Fails with GK_ERROR_FILE and "path: message", in which control characters become "?".
bool file_fail(op_frame *op, const char *path, const char *format, ...) PRINTF_LIKE(3);
#define FILE_REQUIRE(op, path, condition, ...) \
  (!op_ok(op) ? false : (condition) ? true : (file_fail(op, path, __VA_ARGS__), false))

// Fails with errno's text unless the system call succeeded.
bool system_check(op_frame *op, const char *path, const char *action, bool succeeded);

bool is_regular(op_frame *op, const char *path, const struct stat *status);

// Fails for lack of host memory unless the condition holds.
static inline bool have_memory(op_frame *op, bool condition) {
  if (!condition) op_fail(op, GK_ERROR_MEMORY, "out of host memory");
  return condition && op_ok(op);
}

// ---- Paths ----

// Formats a text that lives until op_end.
char *op_format(op_frame *op, const char *format, ...) PRINTF_LIKE(2);

const char *path_name(const char *path);  // its last part
char *path_beside(op_frame *op, const char *path, const char *name);
bool path_exists(const char *path);
bool ends_with(const char *text, const char *end);  // in any letter case

// ---- Reading ----

// A zeroed one is closed.
typedef struct input_file {
  char *path;
  int64_t size;
  bool is_open;
  int descriptor;
  struct stat identity;

  // For bytes that are not a file of their own, such as a member of an archive: does input_read.
  bool (*read)(op_frame *op, struct input_file *in, int64_t offset, void *target, size_t bytes);
  void *source;
} input_file;

// Follows links, and refuses all but regular files. Call input_close even after a failure.
bool input_open(op_frame *op, const char *path, input_file *in);
void input_close(input_file *in);

// Gives the descriptor back. The next read reopens the file, and fails if that has changed.
void input_suspend(input_file *in);

bool input_read(op_frame *op, input_file *in, int64_t offset, void *target, size_t bytes);

// The bytes and a closing zero, until op_end.
char *input_text(op_frame *op, input_file *in, int64_t offset, size_t bytes);

#endif
