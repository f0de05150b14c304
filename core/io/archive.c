#include "io/archive.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>
#include <unzip.h>
#include <zip.h>

#define SIGNATURE_BYTES 4
#define EMPTY_ARCHIVE_BYTES 22
#define MAX_DEFLATE_RATIO 1032  // no deflate stream expands more
#define PAST_THE_LIMIT ", which is past the limit for npz; unzip it, and load its npy files"
#define STORED 0
#define FLAG_ENCRYPTED 1
#define FLAG_UTF8 (1 << 11)

// ---- minizip's access to a file that gk has already opened and checked ----

static voidpf open_stream(voidpf opaque, const void *descriptor, int mode) {
  int copy = fcntl(*(const int *)descriptor, F_DUPFD_CLOEXEC, 0);
  FILE *stream = copy < 0 ? NULL : fdopen(copy, mode & ZLIB_FILEFUNC_MODE_WRITE ? "wb" : "rb");
  if (copy >= 0 && !stream) close(copy);
  return stream;
}

// minizip overlooks a failed write while it finishes a compressed member; the stream does not.
static int close_stream(voidpf opaque, voidpf stream) {
  int has_failed = ferror(stream);
  return fclose(stream) != 0 || has_failed;
}

// With these, minizip takes the address of a descriptor for a path.
static zlib_filefunc64_def stream_functions(void) {
  zlib_filefunc64_def functions;
  fill_fopen64_filefunc(&functions);
  functions.zopen64_file = open_stream;
  functions.zclose_file = close_stream;
  return functions;
}

// ---- Reading the directory ----

typedef struct {
  archive *owner;
  char *name;
  unz64_file_pos place;
  int64_t size;
  bool is_encrypted;
  int method;
} archive_member;

struct archive {
  unzFile zip;
  size_t count;
  archive_member *members;
  const archive_member *current;  // the one that minizip has open, if any
  int64_t position;               // in its bytes
};

bool is_archive(op_frame *op, input_file *in) {
  char start[SIGNATURE_BYTES];
  return in->size >= SIGNATURE_BYTES && input_read(op, in, 0, start, sizeof start) &&
         (memcmp(start, "PK\3\4", sizeof start) == 0 ||
          (memcmp(start, "PK\5\6", sizeof start) == 0 && in->size == EMPTY_ARCHIVE_BYTES));
}

static bool check_directory(op_frame *op, const char *path, bool is_sound) {
  return FILE_REQUIRE(op, path, is_sound,
                      "it is a truncated or damaged zip archive: its directory cannot be read");
}

// `room` is the part of the file that no earlier member has claimed. Members that overlap, or sizes
// that no stream could reach, would let a small file fill the memory.
static bool list_member(op_frame *op, const char *path, archive *a, uint64_t *room) {
  archive_member *m = &a->members[a->count];
  char name[MAX_MEMBER_NAME + 1] = {0};
  unz_file_info64 info = {0};
  bool is_read =
      (a->count == 0 ? unzGoToFirstFile(a->zip) : unzGoToNextFile(a->zip)) == UNZ_OK &&
      unzGetCurrentFileInfo64(a->zip, &info, name, MAX_MEMBER_NAME, NULL, 0, NULL, 0) == UNZ_OK &&
      unzGetFilePos64(a->zip, &m->place) == UNZ_OK;
  if (!check_directory(op, path, is_read) ||
      !FILE_REQUIRE(op, path, info.size_filename <= MAX_MEMBER_NAME,
                    "a member's name has %lu bytes; the limit is %d", info.size_filename,
                    MAX_MEMBER_NAME)) {
    return false;
  }
  if (info.uncompressed_size > MAX_ARCHIVE_BYTES) {
    return file_fail(op, path, "\"%.200s\" has 2 GiB or more" PAST_THE_LIMIT, name);
  }
  uint64_t ratio = info.compression_method == STORED ? 1 : MAX_DEFLATE_RATIO;
  bool is_readable = info.compression_method == STORED || info.compression_method == Z_DEFLATED;
  if (!FILE_REQUIRE(op, path,
                    info.compressed_size <= *room &&
                        (!is_readable || info.uncompressed_size / ratio <= info.compressed_size),
                    "it is damaged: \"%.200s\" claims more bytes than the file can hold", name)) {
    return false;
  }
  *room -= info.compressed_size;
  *m = (archive_member){a,
                        strdup(name),
                        m->place,
                        (int64_t)info.uncompressed_size,
                        info.flag & FLAG_ENCRYPTED,
                        (int)info.compression_method};
  a->count++;
  return have_memory(op, m->name);
}

static bool list_members(op_frame *op, input_file *in, archive *a) {
  if (in->size > MAX_ARCHIVE_BYTES) {
    return file_fail(op, in->path, "it is a zip archive of 2 GiB or more" PAST_THE_LIMIT);
  }
  zlib_filefunc64_def functions = stream_functions();
  unz_global_info64 whole = {0};
  a->zip = unzOpen2_64(&in->descriptor, &functions);
  if (!check_directory(op, in->path, a->zip && unzGetGlobalInfo64(a->zip, &whole) == UNZ_OK) ||
      !FILE_REQUIRE(op, in->path, whole.number_entry <= MAX_MEMBERS,
                    "it has %llu members; the limit is %d", (unsigned long long)whole.number_entry,
                    MAX_MEMBERS)) {
    return false;
  }
  a->members = calloc(whole.number_entry + 1, sizeof *a->members);
  if (!have_memory(op, a->members)) return false;
  uint64_t room = (uint64_t)in->size;
  while (a->count < whole.number_entry && list_member(op, in->path, a, &room)) continue;
  return op_ok(op);
}

// minizip cannot open the archive of no members, which NumPy writes for no arrays.
archive *archive_open(op_frame *op, input_file *in) {
  archive *a = calloc(1, sizeof *a);
  char start[SIGNATURE_BYTES];
  if (have_memory(op, a) && input_read(op, in, 0, start, sizeof start) &&
      (start[2] == '\5' || list_members(op, in, a))) {
    return a;
  }
  archive_close(a);
  return NULL;
}

void archive_close(archive *a) {
  if (!a) return;
  if (a->zip) unzClose(a->zip);
  for (size_t i = 0; i < a->count; i++) free(a->members[i].name);
  free(a->members);
  free(a);
}

char *archive_name(const archive *a, size_t member) {
  return member < a->count ? a->members[member].name : NULL;
}

// ---- Reading a member ----

static bool check_stream(op_frame *op, const input_file *in, bool is_sound, const char *cause) {
  const archive_member *m = in->source;
  if (!is_sound) m->owner->current = NULL;
  return FILE_REQUIRE(op, in->path, is_sound, "it is damaged: %s", cause);
}

static bool rewind_member(op_frame *op, const input_file *in) {
  const archive_member *m = in->source;
  archive *a = m->owner;
  unzCloseCurrentFile(a->zip);
  a->current = m;
  a->position = 0;
  bool is_open =
      unzGoToFilePos64(a->zip, &m->place) == UNZ_OK && unzOpenCurrentFile(a->zip) == UNZ_OK;
  return check_stream(op, in, is_open, "its header in the archive does not match the directory");
}

static bool read_next(op_frame *op, const input_file *in, char *target, int64_t bytes) {
  archive *a = ((const archive_member *)in->source)->owner;
  for (int64_t done = 0; done < bytes;) {
    int got = unzReadCurrentFile(a->zip, target + done, (unsigned)(bytes - done));
    if (!check_stream(op, in, got > 0, "its data cannot be unpacked")) return false;
    done += got;
    a->position += got;
  }
  return true;
}

static bool read_member(op_frame *op, input_file *in, int64_t offset, void *target, size_t bytes) {
  const archive_member *m = in->source;
  archive *a = m->owner;
  if (!FILE_REQUIRE(op, in->path, offset + (int64_t)bytes <= m->size,
                    "it is truncated: it ends before byte %" PRId64, m->size) ||
      ((a->current != m || a->position > offset) && !rewind_member(op, in))) {
    return false;
  }
  char skipped[4096];
  while (a->position < offset) {
    if (!read_next(op, in, skipped, min64(offset - a->position, sizeof skipped))) return false;
  }
  if (!read_next(op, in, target, (int64_t)bytes) || a->position < m->size) return op_ok(op);
  a->current = NULL;
  return check_stream(op, in, unzCloseCurrentFile(a->zip) == UNZ_OK, "its checksum is wrong");
}

bool archive_input(op_frame *op, archive *a, size_t member, const char *label, input_file *in) {
  archive_member *m = &a->members[member];
  *in = (input_file){op_ok(op) ? strdup(label) : NULL, m->size, .read = read_member, .source = m};
  return have_memory(op, in->path) &&
         FILE_REQUIRE(op, label, !m->is_encrypted, "it is encrypted; unpack the archive first") &&
         FILE_REQUIRE(op, label, m->method == STORED || m->method == Z_DEFLATED,
                      "it is packed by zip's method %d, but gk reads only stored and deflated "
                      "members; unpack the archive first",
                      m->method);
}

// ---- Writing ----

// minizip reports a failed write as ZIP_ERRNO, and can otherwise fail only for lack of memory.
static bool check_written(op_frame *op, const char *path, int status) {
  return system_check(op, path, "write", status != ZIP_ERRNO) && have_memory(op, status == ZIP_OK);
}

static bool write_member(op_frame *op, output_file *out, const void *source, size_t bytes) {
  return op_ok(op) &&
         check_written(op, out->path, zipWriteInFileInZip(out->sink, source, (unsigned)bytes));
}

bool archive_begin(op_frame *op, const char *path, archive_output *out) {
  *out = (archive_output){output_begin(op, path)};
  if (!op_ok(op)) return false;
  zlib_filefunc64_def functions = stream_functions();
  out->zip = zipOpen2_64(&out->file.descriptor, APPEND_STATUS_CREATE, NULL, &functions);
  out->member = (output_file){path, .descriptor = -1, .write = write_member, .sink = out->zip};
  return system_check(op, path, "create", out->zip);
}

// Every member has the format's earliest date, so that equal contents give the same bytes.
bool archive_add(op_frame *op, archive_output *out, const char *name, bool compress) {
  enum { JANUARY_1980 = 0x00210000, MADE_ON_UNIX = 3 << 8 | 20, MEMORY_LEVEL = 8 };
  zip_fileinfo info = {.dosDate = JANUARY_1980, .external_fa = (uLong)(S_IFREG | 0644) << 16};
  return op_ok(op) &&
         check_written(op, out->file.path,
                       zipOpenNewFileInZip4_64(out->zip, name, &info, NULL, 0, NULL, 0, NULL,
                                               compress ? Z_DEFLATED : STORED,
                                               compress ? Z_DEFAULT_COMPRESSION : 0, false,
                                               -MAX_WBITS, MEMORY_LEVEL, Z_DEFAULT_STRATEGY, NULL,
                                               0, MADE_ON_UNIX, FLAG_UTF8, false));
}

bool archive_end(op_frame *op, archive_output *out) {
  if (out->zip) check_written(op, out->file.path, zipClose(out->zip, NULL));
  return output_end(op, &out->file);
}
