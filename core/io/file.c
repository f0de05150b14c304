#include "io/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

// Of a longer path, messages show the end, which leaves room for the cause.
#define LONGEST_SHOWN_PATH 400

bool file_fail(op_frame *op, const char *path, const char *format, ...) {
  if (!op_ok(op)) return false;
  char cause[sizeof op->cx->message];
  va_list values;
  va_start(values, format);
  vsnprintf(cause, sizeof cause, format, values);
  va_end(values);
  size_t length = strlen(path);
  size_t cut = length > LONGEST_SHOWN_PATH ? length - LONGEST_SHOWN_PATH : 0;
  op_fail(op, GK_ERROR_FILE, "%s%s: %s", cut ? "..." : "", path + cut, cause);
  for (char *at = op->cx->message; *at; at++) {  // a file's own text must not steer a terminal
    if ((unsigned char)*at < ' ' || *at == 0x7F) *at = '?';
    if (*at == '\xC2' && (at[1] & 0xE0) == 0x80) at[0] = at[1] = '?';  // U+0080 to U+009F
  }
  return false;
}

bool system_check(op_frame *op, const char *path, const char *action, bool succeeded) {
  char text[128];
  return FILE_REQUIRE(op, path, succeeded, "cannot %s it: %s", action,
                      strerror_r(errno, text, sizeof text));
}

char *op_format(op_frame *op, const char *format, ...) {
  va_list values;
  va_start(values, format);
  size_t size = (size_t)vsnprintf(NULL, 0, format, values) + 1;
  va_end(values);
  char *text = op_host_memory(op, size, 1);
  va_start(values, format);
  if (text) vsnprintf(text, size, format, values);
  va_end(values);
  return text;
}

const char *path_name(const char *path) {
  const char *slash = strrchr(path, '/');
  return slash ? slash + 1 : path;
}

char *path_beside(op_frame *op, const char *path, const char *name) {
  return op_ok(op) ? op_format(op, "%.*s%s", (int)(path_name(path) - path), path, name) : NULL;
}

bool path_exists(const char *path) {
  struct stat status;
  return lstat(path, &status) == 0;
}

bool ends_with(const char *text, const char *end) {
  size_t length = strlen(text), end_length = strlen(end);
  return length >= end_length && strcasecmp(text + length - end_length, end) == 0;
}

bool is_regular(op_frame *op, const char *path, const struct stat *status) {
  return FILE_REQUIRE(op, path, S_ISREG(status->st_mode), "it is %s",
                      S_ISDIR(status->st_mode) ? "a folder" : "not a regular file");
}

// Without O_NONBLOCK, opening a pipe would wait for a writer.
static bool open_regular(op_frame *op, input_file *in, struct stat *status) {
  in->descriptor = open(in->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  in->is_open = in->descriptor >= 0;
  return system_check(op, in->path, "open", in->is_open && fstat(in->descriptor, status) == 0) &&
         is_regular(op, in->path, status);
}

bool input_open(op_frame *op, const char *path, input_file *in) {
  *in = (input_file){.path = op_ok(op) ? strdup(path) : NULL};
  if (!have_memory(op, in->path) || !open_regular(op, in, &in->identity)) return false;
  in->size = in->identity.st_size;
  return FILE_REQUIRE(op, path, in->size > 0, "the file is empty");
}

void input_suspend(input_file *in) {
  if (in->is_open) close(in->descriptor);
  in->is_open = false;
}

void input_close(input_file *in) {
  input_suspend(in);
  free(in->path);
  in->path = NULL;
}

static bool is_unchanged(const struct stat *a, const struct stat *b) {
  return a->st_dev == b->st_dev && a->st_ino == b->st_ino && a->st_size == b->st_size &&
         a->st_mtim.tv_sec == b->st_mtim.tv_sec && a->st_mtim.tv_nsec == b->st_mtim.tv_nsec;
}

static void resume(op_frame *op, input_file *in) {
  struct stat now;
  if (!open_regular(op, in, &now) || !FILE_REQUIRE(op, in->path, is_unchanged(&in->identity, &now),
                                                   "it has changed since it was opened")) {
    input_suspend(in);
  }
}

bool input_read(op_frame *op, input_file *in, int64_t offset, void *target, size_t bytes) {
  if (in->read) return op_ok(op) && in->read(op, in, offset, target, bytes);
  if (op_ok(op) && !in->is_open) resume(op, in);
  for (size_t done = 0; done < bytes && op_ok(op);) {
    int64_t at = offset + (int64_t)done;
    ssize_t got = pread(in->descriptor, (char *)target + done, bytes - done, at);
    if (got < 0 && errno == EINTR) continue;
    if (got == 0) file_fail(op, in->path, "it is truncated: it ends before byte %" PRId64, at);
    if (system_check(op, in->path, "read", got > 0)) done += (size_t)got;
  }
  return op_ok(op);
}

char *input_text(op_frame *op, input_file *in, int64_t offset, size_t bytes) {
  char *text = op_host_memory(op, bytes + 1, 1);
  return input_read(op, in, offset, text, bytes) ? text : NULL;
}
