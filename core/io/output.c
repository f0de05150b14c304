// A temporary name follows from the final one, so a save finds what a killed save of the same path
// has left. A writer holds a lock on its file, which ends with the process: that tells a leftover
// from a save in progress.
#include "io/output.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>

#define MAX_ATTEMPTS 10000
#define LONGEST_GAP 16  // of free temporary names, past which no leftover is looked for
#define TURN (-1)       // the attempt whose name output_take_turn locks

// A hash stands for the name, which may be too long to add to.
static const char *temporary_path(op_frame *op, const char *path, int attempt) {
  uint64_t hash = 0;
  for (const char *at = path_name(path); *at; at++) {
    hash = (hash + (unsigned char)*at) * 0x9E3779B97F4A7C15U;
    hash ^= hash >> 32;
  }
  return path_beside(op, path, op_format(op, ".gk-%016" PRIx64 "-%d.tmp", hash, attempt));
}

static bool is_named(int descriptor, const char *path) {
  struct stat opened, named;
  return fstat(descriptor, &opened) == 0 && lstat(path, &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

// NFS locks only what is open for writing, but a leftover may have a read-only file's permissions.
// Returns whether there was a file.
static bool remove_if_left(const char *temporary, leftover_hook *hook, void *state) {
  int flags = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, descriptor = open(temporary, O_RDWR | flags);
  if (descriptor < 0 && errno == EACCES) descriptor = open(temporary, O_RDONLY | flags);
  if (descriptor < 0) return false;
  if (flock(descriptor, LOCK_EX | LOCK_NB) == 0 && is_named(descriptor, temporary)) {
    if (hook) hook(state, temporary);
    unlink(temporary);
  }
  close(descriptor);
  return true;
}

// Trying names, unlike listing the folder, costs the same however many files that holds.
void output_remove_leftovers(op_frame *op, const char *path, leftover_hook *hook, void *state) {
  const char *temporary;
  for (int attempt = TURN, gap = 0;
       gap < LONGEST_GAP && (temporary = temporary_path(op, path, attempt)); attempt++) {
    gap = remove_if_left(temporary, hook, state) ? 0 : gap + 1;
  }
}

// Between its creation and its lock, another save may mistake a new file for a leftover and remove
// it. On a file system without locks, no save removes leftovers.
static bool claim(int descriptor, const char *temporary) {
  bool is_taken = flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  return !is_taken && is_named(descriptor, temporary);
}

static void create_temporary(op_frame *op, output_file *out, mode_t mode) {
  for (int attempt = 0; (out->temporary = temporary_path(op, out->path, attempt)); attempt++) {
    if (!FILE_REQUIRE(op, out->path, attempt < MAX_ATTEMPTS,
                      "cannot create it: its %d temporary names are all taken", attempt)) {
      return;
    }
    int descriptor = open(out->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (descriptor < 0) {
      system_check(op, out->path, "create", errno == EEXIST);
    } else if (claim(descriptor, out->temporary)) {
      out->descriptor = descriptor;
      return;
    } else {
      close(descriptor);
    }
  }
}

// The holder removes the file before it lets go, so one that has waited starts again.
output_file output_take_turn(op_frame *op, const char *path) {
  const char *temporary = temporary_path(op, path, TURN);
  for (int attempt = 0; temporary && attempt < MAX_ATTEMPTS; attempt++) {
    int descriptor = open(temporary, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (descriptor < 0) break;
    bool is_locked = flock(descriptor, LOCK_EX) == 0;
    if (is_locked ? is_named(descriptor, temporary) : errno != EINTR) {
      return (output_file){path, temporary, descriptor};
    }
    close(descriptor);
  }
  return (output_file){.descriptor = -1};
}

output_file output_begin(op_frame *op, const char *path) {
  output_file out = {.path = path, .descriptor = -1};
  struct stat old;
  bool replaces = op_ok(op) && stat(path, &old) == 0 && is_regular(op, path, &old);
  mode_t mode = replaces ? old.st_mode & 0777 : 0666;
  output_remove_leftovers(op, path, NULL, NULL);
  create_temporary(op, &out, mode);
  if (replaces && op_ok(op)) fchmod(out.descriptor, mode);  // undoes the umask, where it can
  return out;
}

bool output_write(op_frame *op, output_file *out, const void *source, size_t bytes) {
  if (out->write) return out->write(op, out, source, bytes);
  for (size_t done = 0; done < bytes && op_ok(op);) {
    ssize_t put = write(out->descriptor, (const char *)source + done, bytes - done);
    if (put < 0 && errno == EINTR) continue;
    if (system_check(op, out->path, "write", put > 0)) done += (size_t)put;
  }
  return op_ok(op);
}

// Syncs the folder, to make a rename durable. A failure is not reported: some file systems cannot
// sync a folder, and the old file has already been replaced.
static void sync_folder(const char *folder) {
  int descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

void output_discard(output_file *out) {
  if (out->descriptor < 0) return;
  if (is_named(out->descriptor, out->temporary)) unlink(out->temporary);
  close(out->descriptor);
}

// The file is closed last, for the lock's sake; fsync reports all that closing could. Where locks
// do not reach from one machine to the next, the temporary name may by now be another save's.
bool output_end(op_frame *op, output_file *out) {
  if (out->descriptor < 0) return false;
  const char *folder = path_beside(op, out->path, ".");
  if (op_ok(op)) system_check(op, out->path, "write", fsync(out->descriptor) == 0);
  if (FILE_REQUIRE(op, out->path, is_named(out->descriptor, out->temporary),
                   "its temporary file was removed during the save") &&
      system_check(op, out->path, "replace", rename(out->temporary, out->path) == 0)) {
    sync_folder(folder);
  }
  output_discard(out);
  return op_ok(op);
}

bool output_whole(op_frame *op, const char *path, const void *source, size_t bytes) {
  output_file out = output_begin(op, path);
  output_write(op, &out, source, bytes);
  return output_end(op, &out);
}

// The path is no folder, so rmdir removes nothing. But Linux first checks all that a rename would:
// the name's length, a sticky folder, an immutable file.
static bool check_replaceable(op_frame *op, const char *path) {
  bool is_allowed = rmdir(path) == 0 || errno == ENOENT || errno == ENOTDIR;
  return system_check(op, path, "replace", is_allowed);
}

bool output_try(op_frame *op, const char *path, int64_t bytes) {
  output_file out = output_begin(op, path);
  if (op_ok(op) && check_replaceable(op, path)) {
    errno = posix_fallocate(out.descriptor, 0, bytes);
    system_check(op, path, "write", errno != ENOSPC && errno != EDQUOT && errno != EFBIG);
  }
  output_discard(&out);
  return op_ok(op);
}
