// A CSV file's bytes as UTF-8. Only a byte order mark or the caller says what the encoding is.
#include <iconv.h>

#include "io/csv/table.h"

#define MOST_GROWTH 3  // of a text that becomes UTF-8

// Longer marks come before those that they start with.
static const struct {
  const char *bytes;
  size_t length;
  const char *encoding;
} MARKS[] = {{"\xEF\xBB\xBF", 3, "UTF-8"},
             {"\xFF\xFE\0\0", 4, "UTF-32LE"},
             {"\0\0\xFE\xFF", 4, "UTF-32BE"},
             {"\xFF\xFE", 2, "UTF-16LE"},
             {"\xFE\xFF", 2, "UTF-16BE"}};

// What people pass in place of a CSV file, by its first bytes.
static const struct {
  const char *start, *noun;
} LOOK_ALIKES[] = {
    {"PK\3\4", "a zip archive, such as an .xlsx or .ods workbook; save the sheet as CSV"},
    {"\xD0\xCF\x11\xE0", "an .xls workbook; save the sheet as CSV"},
    {"\x1F\x8B", "compressed with gzip; unpack it"},
    {"\x93NUMPY", "an npy file; read it with gk.load"},
    {"version https://git-lfs", "a Git LFS pointer; fetch the data with git lfs pull"},
};

size_t csv_take_line(csv_text *text) {
  size_t length = strcspn(text->at, "\r\n");
  length += text->at[length] == '\r';
  length += text->at[length] == '\n';
  *text = (csv_text){text->at + length, text->bytes - length, text->line + 1};
  return length;
}

static char *read_bytes(const csv_request *r, size_t *bytes) {
  input_file in;
  char *raw = NULL;
  if (input_open(r->op, r->path, &in) &&
      FILE_REQUIRE(r->op, r->path, in.size <= MAX_CSV_BYTES,
                   "it has %" PRId64 " bytes; the limit for CSV is 1 GiB", in.size)) {
    *bytes = (size_t)in.size;
    raw = input_text(r->op, &in, 0, *bytes);
  }
  input_close(&in);
  for (size_t i = 0; raw && i < sizeof LOOK_ALIKES / sizeof *LOOK_ALIKES; i++) {
    if (strncmp(raw, LOOK_ALIKES[i].start, strlen(LOOK_ALIKES[i].start)) != 0) continue;
    CSV_FAIL(r, "it is not CSV, but %s", LOOK_ALIKES[i].noun);
  }
  return op_ok(r->op) ? raw : NULL;
}

// The number of the line in which the text ends.
static uint32_t last_line(csv_text text) {
  bool ends_line = text.bytes == 0 || strchr("\r\n", text.at[text.bytes - 1]);
  while (text.bytes > 0) csv_take_line(&text);
  return text.line - !ends_line;
}

static bool convert(const csv_request *r, const char *encoding, char *raw, size_t bytes,
                    csv_text *text) {
  size_t room = MOST_GROWTH * bytes;
  char *start = op_host_memory(r->op, room + 1, 1), *end = start;
  if (!start) return false;
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (!OP_REQUIRE(r->op, *encoding && (intptr_t)converter != -1,
                  "encoding must be a name that iconv knows, such as \"windows-1252\", got "
                  "\"%.60s\"",
                  encoding)) {
    if ((intptr_t)converter != -1) iconv_close(converter);
    return false;
  }
  bool is_whole = iconv(converter, &raw, &bytes, &end, &room) != (size_t)-1;
  iconv(converter, NULL, NULL, &end, &room);  // some encodings hold their last character back
  iconv_close(converter);
  *text = (csv_text){start, (size_t)(end - start), 1};
  return FILE_REQUIRE(r->op, r->path, !memchr(start, 0, text->bytes),
                      "it has zero bytes: it is no text, or UTF-16 without a byte order mark, for "
                      "which give encoding = \"UTF-16LE\"") &&
         FILE_REQUIRE(r->op, r->path, is_whole,
                      "line %" PRIu32
                      " is not %.60s; give the file's encoding, such as encoding = "
                      "\"windows-1252\" for Excel's plain CSV in Western languages",
                      last_line(*text), encoding);
}

bool csv_read_text(const csv_request *r, csv_text *text) {
  size_t bytes = 0;
  char *raw = read_bytes(r, &bytes);
  if (!raw) return false;
  for (size_t i = 0; i < sizeof MARKS / sizeof *MARKS; i++) {
    size_t length = MARKS[i].length;
    if (bytes < length || memcmp(raw, MARKS[i].bytes, length) != 0) continue;
    return convert(r, MARKS[i].encoding, raw + length, bytes - length, text);
  }
  return convert(r, r->options->encoding ? r->options->encoding : "UTF-8", raw, bytes, text);
}
