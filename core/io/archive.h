// Zip archives, by way of minizip: the container of NumPy's npz. A member is read as an input_file
// and written as an output_file, so the code for npy serves both.
#ifndef GK_IO_ARCHIVE_H
#define GK_IO_ARCHIVE_H

#include "io/output.h"

// Past these, writers turn to zip's 64-bit form. minizip 1.1, which Debian 12 and Ubuntu 22.04
// have, misreads that form's sizes and offsets.
#define MAX_ARCHIVE_BYTES INT32_MAX  // of the file, and of each member once it is unpacked
#define MAX_MEMBERS 65535

#define MAX_MEMBER_NAME 1024  // bytes

// ---- Reading ----

typedef struct archive archive;

bool is_archive(op_frame *op, input_file *in);

// Reads the directory, and checks its sizes against the file's. `in` may be closed afterwards.
archive *archive_open(op_frame *op, input_file *in);
void archive_close(archive *a);  // NULL is ignored

// Lives with the archive, and the caller may shorten it. NULL past the last.
char *archive_name(const archive *a, size_t member);

// `label` stands for the path in messages. The read that reaches the member's end checks its CRC.
// Members are streams, so a read that goes back, or follows one of another member, starts again.
bool archive_input(op_frame *op, archive *a, size_t member, const char *label, input_file *in);

// ---- Writing ----

typedef struct {
  output_file file;
  output_file member;  // writes to the member that was added last
  void *zip;
} archive_output;

// The caller keeps to the limits above. Call archive_end even after a failure.
bool archive_begin(op_frame *op, const char *path, archive_output *out);

bool archive_add(op_frame *op, archive_output *out, const char *name, bool compress);

// As output_end.
bool archive_end(op_frame *op, archive_output *out);

#endif
