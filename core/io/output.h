// Replacing a file atomically, by writing it under a temporary name and renaming it.
#ifndef GK_IO_OUTPUT_H
#define GK_IO_OUTPUT_H

#include "io/file.h"

typedef struct output_file {
  const char *path, *temporary;
  int descriptor;

  // For bytes that are not a file of their own, such as a member of an archive: does output_write.
  bool (*write)(op_frame *op, struct output_file *out, const void *source, size_t bytes);
  void *sink;
} output_file;

output_file output_begin(op_frame *op, const char *path);
bool output_write(op_frame *op, output_file *out, const void *source, size_t bytes);

// Puts the file on disk under its name or, after any failure of the op, removes it.
bool output_end(op_frame *op, output_file *out);

// The three in one.
bool output_whole(op_frame *op, const char *path, const void *source, size_t bytes);

// Removes the temporary file, and leaves `path` as it was.
void output_discard(output_file *out);

// Waits until no other save has the turn for `path`, and keeps it until output_discard. Where the
// file system has no locks, it does not wait.
output_file output_take_turn(op_frame *op, const char *path);

// Checks that a file of this size could be saved there now, and leaves none.
bool output_try(op_frame *op, const char *path, int64_t bytes);

// Removes the temporary files of killed saves of `path`, as output_begin does. A hook sees each
// first.
typedef void leftover_hook(void *state, const char *temporary);
void output_remove_leftovers(op_frame *op, const char *path, leftover_hook *hook, void *state);

#endif
