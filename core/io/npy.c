// NumPy's npy format: a magic string, a version, the header's length, a header that is a Python
// dict literal, then the elements. An npz file is a zip archive with an npy file for each array.
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "io/archive.h"
#include "io/formats.h"

#define MAGIC "\x93NUMPY"
#define MAGIC_BYTES 6
#define MAX_HEADER_BYTES (1 << 20)
#define DATA_ALIGNMENT 64

typedef struct {
  op_frame *op;
  const char *path;
  char *at;          // in the header, whose strings get their closing zeros in place
  char *dtype_name;  // room for the type_name of an array that is no tensor

  // In an npz file, an array that gk cannot read is no error until someone asks for it. Parsing
  // then stops with no failure.
  bool is_member;
} parser;

static char peek(parser *p) {
  p->at += strspn(p->at, " \t\r\n");
  return *p->at;
}

static bool accept(parser *p, const char *token) {
  bool found = peek(p) && strncmp(p->at, token, strlen(token)) == 0;
  if (found) p->at += strlen(token);
  return found;
}

static bool expected(parser *p, const char *what) {
  int shown = 0;
  while (shown < 20 && isprint((unsigned char)p->at[shown])) shown++;
  return file_fail(p->op, p->path, "its npy header is malformed: expected %s at \"%.*s\"", what,
                   shown, p->at);
}

static bool expect(parser *p, const char *token) {
  return accept(p, token) || expected(p, token);
}

static const char *parse_string(parser *p) {
  char quote = peek(p);
  char *end = quote == '\'' || quote == '"' ? strchr(p->at + 1, quote) : NULL;
  if (!end) {
    expected(p, "a string");
    return NULL;
  }
  const char *text = p->at + 1;
  *end = 0;
  p->at = end + 1;
  return text;
}

static const char *kind_noun(char kind) {
  switch (kind) {
    case 'c': return "complex numbers";
    case 'O': return "pickled Python objects";
    case 'M':
    case 'm': return "dates or durations";
    case 'V': return "raw bytes";
    default: return "elements";
  }
}

static void name_type(parser *p, stored_tensor *t, const char *dtype) {
  snprintf(p->dtype_name, sizeof((tensor_file){0}.npy_dtype), "%s", dtype);
  t->type_name = p->dtype_name;
}

static bool leave_unread(parser *p, stored_tensor *t, const char *dtype) {
  name_type(p, t, dtype);
  return false;
}

// "U8" is 8 code points of UTF-32, and "S8" is 8 bytes.
static bool parse_string_type(const char *name, stored_tensor *t) {
  if (*name != 'U' && *name != 'S') return false;
  char *end;
  t->characters = strtoll(name + 1, &end, 10);
  if (*end || t->characters < 1 || t->characters > INT32_MAX) return false;
  t->character = stored_type_of(*name == 'U' ? GK_I32 : GK_U8);
  return true;
}

static bool parse_type(parser *p, stored_tensor *t) {
  if (peek(p) == '[') {
    if (p->is_member) return leave_unread(p, t, "structured");
    return file_fail(p->op, p->path, "gk cannot read a structured dtype; save each field alone");
  }
  const char *text = parse_string(p);
  if (!text) return false;
  const char *name = *text && strchr("<>|=", *text) ? text + 1 : text;
  t->big_endian = *text == '>';
  t->type = npy_type(name);
  if (parse_string_type(name, t)) {
    name_type(p, t, text);
    return true;
  }
  if (!t->type && p->is_member) return leave_unread(p, t, text);
  return FILE_REQUIRE(p->op, p->path, t->type, "gk cannot read %s of dtype '%.20s'",
                      kind_noun(*name), text);
}

static bool parse_order(parser *p, stored_tensor *t) {
  t->column_major = accept(p, "True");
  return t->column_major || accept(p, "False") || expected(p, "True or False");
}

static bool parse_shape(parser *p, stored_tensor *t) {
  if (!expect(p, "(")) return false;
  while (!accept(p, ")")) {
    if (!isdigit((unsigned char)peek(p))) return expected(p, "a size");
    if (t->axes == GK_MAX_AXES && !p->is_member) {
      return file_fail(p->op, p->path, "the array has more than %d axes", GK_MAX_AXES);
    }
    int64_t size = strtoll(p->at, &p->at, 10);  // saturates, and is refused later
    accept(p, "L");                             // as Python 2 wrote them
    if (t->axes < GK_MAX_AXES) t->shape.size[t->shape.rank++] = size;
    t->axes++;
    if (peek(p) != ')' && !expect(p, ",")) return false;
  }
  return true;
}

static const struct {
  const char *key;
  bool (*parse)(parser *p, stored_tensor *t);
} FIELDS[] = {{"descr", parse_type}, {"fortran_order", parse_order}, {"shape", parse_shape}};
#define FIELD_COUNT ((int)(sizeof FIELDS / sizeof *FIELDS))

static bool parse_field(parser *p, stored_tensor *t, bool *seen) {
  const char *key = parse_string(p);
  if (!key || !expect(p, ":")) return false;
  for (int i = 0; i < FIELD_COUNT; i++) {
    if (seen[i] || strcmp(key, FIELDS[i].key) != 0) continue;
    seen[i] = true;
    return FIELDS[i].parse(p, t);
  }
  return file_fail(p->op, p->path, "its npy header has an unknown or repeated key '%.40s'", key);
}

static bool parse_header(parser *p, stored_tensor *t) {
  bool seen[FIELD_COUNT] = {false};
  if (!expect(p, "{")) return false;
  while (!accept(p, "}")) {
    if (!parse_field(p, t, seen) || (peek(p) != '}' && !expect(p, ","))) return false;
  }
  for (int i = 0; i < FIELD_COUNT; i++) {
    if (!seen[i]) return file_fail(p->op, p->path, "its npy header lacks '%s'", FIELDS[i].key);
  }
  return !peek(p) || expected(p, "its end");
}

bool is_npy(op_frame *op, input_file *in) {
  char start[MAGIC_BYTES];
  size_t bytes = (size_t)min64(in->size, MAGIC_BYTES);
  return input_read(op, in, 0, start, bytes) && memcmp(start, MAGIC, bytes) == 0;
}

// Also sets where the data begins.
static char *read_header_text(op_frame *op, input_file *in, int64_t *begin) {
  uint8_t version[2];
  if (!input_read(op, in, MAGIC_BYTES, version, sizeof version) ||
      !FILE_REQUIRE(op, in->path, version[0] >= 1 && version[0] <= 3 && version[1] == 0,
                    "it has npy version %d.%d; gk reads 1.0, 2.0 and 3.0", version[0],
                    version[1])) {
    return NULL;
  }
  uint32_t length = 0;
  int length_at = MAGIC_BYTES + sizeof version, text_at = length_at + (version[0] == 1 ? 2 : 4);
  if (!input_read(op, in, length_at, &length, (size_t)(text_at - length_at)) ||
      !FILE_REQUIRE(op, in->path, length <= MAX_HEADER_BYTES,
                    "its npy header has %" PRIu32 " bytes; the limit is %d", length,
                    MAX_HEADER_BYTES)) {
    return NULL;
  }
  *begin = text_at + (int64_t)length;
  return input_text(op, in, text_at, length);
}

static bool check_size(op_frame *op, const char *path, const stored_tensor *t) {
  if (!FILE_REQUIRE(op, path, shape_is_valid(t->shape), "shape %s is too large",
                    SHAPE_TEXT(t->shape))) {
    return false;
  }
  int64_t needed = shape_numel(t->shape) * t->type->size, present = t->end - t->begin;
  return FILE_REQUIRE(op, path, needed == present,
                      "it %s: shape %s needs %" PRId64 " bytes, but there are %" PRId64,
                      needed > present ? "is truncated" : "holds more than one array's data",
                      SHAPE_TEXT(t->shape), needed, present);
}

bool read_npy_header(op_frame *op, tensor_file *file, const char *name) {
  input_file *in = &file->in;
  stored_tensor t = {.name = name ? name : "", .end = in->size};
  parser p = {op, in->path, read_header_text(op, in, &t.begin), file->npy_dtype, name != NULL};
  if (p.at && parse_header(&p, &t) && t.type && t.axes <= GK_MAX_AXES) check_size(op, in->path, &t);
  file->tensors = op_ok(op) ? malloc(sizeof t) : NULL;
  if (!have_memory(op, file->tensors)) return false;
  file->tensors[file->count++] = t;
  return true;
}

static void write_header(op_frame *op, output_file *out, const stored_type *type, gk_shape shape) {
  const char *sizes = SHAPE_TEXT(shape);
  const char *dict = op_format(op, "{'descr': '%c%s', 'fortran_order': False, 'shape': (%.*s%s), }",
                               type->size == 1 ? '|' : '<', type->npy, (int)strlen(sizes) - 2,
                               sizes + 1, shape.rank == 1 ? "," : "");
  if (!dict) return;
  static const char start[] = MAGIC "\1\0";
  int64_t before = sizeof start - 1 + sizeof(uint16_t);
  uint16_t length =
      (uint16_t)(round_up(before + (int64_t)strlen(dict) + 1, DATA_ALIGNMENT) - before);
  output_write(op, out, start, sizeof start - 1);
  output_write(op, out, &length, sizeof length);
  output_write(op, out, op_format(op, "%-*s\n", length - 1, dict), length);
}

static gk_dtype npy_dtype(gk_dtype dtype) {
  return stored_type_of(dtype)->npy ? dtype : GK_F32;  // NumPy has no bf16
}

int64_t npy_data_bytes(const gk_tensor *t) {
  return shape_numel(t->shape) * dtype_size(npy_dtype(t->dtype));
}

static void write_array(op_frame *op, output_file *out, const gk_tensor *t) {
  gk_dtype dtype = npy_dtype(t->dtype);
  write_header(op, out, stored_type_of(dtype), t->shape);
  write_elements(op, out, t, dtype, false);
}

bool write_npy(op_frame *op, const char *path, const gk_tensor *t) {
  output_file out = output_begin(op, path);
  write_array(op, &out, t);
  return output_end(op, &out);
}

bool write_npz(op_frame *op, const char *path, const gk_named_value *tensors, size_t count,
               bool compress) {
  archive_output out;
  archive_begin(op, path, &out);
  for (const gk_named_value *item = tensors; item < tensors + count && op_ok(op); item++) {
    const char *name = op_format(op, "%s" NPY_SUFFIX, item->name);
    archive_add(op, &out, name, compress);
    write_array(op, &out.member, item->tensor);
  }
  return archive_end(op, &out);
}
