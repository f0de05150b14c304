// json-c reads this JSON, since Jansson refuses Infinity, NaN, integers past 64 bits and lone
// surrogates.
//
// Both libraries define json_object_get and json_object_iter_next. Those names are linked to
// Jansson's, so this file must not call them.
#include "io/json_file.h"

#include <errno.h>
#include <json_object.h>
#include <json_tokener.h>
#include <linkhash.h>
#include <stdlib.h>

#define MAX_DEPTH 2048    // bounds the recursion below
#define ZERO_BYTE '\xFF'  // stands for one in json-c's strings; UTF-8 has no such byte
#define DIGITS "0123456789"

typedef struct {
  const char *name;  // for messages
  int64_t first_line;
  const char *text;  // with a closing zero
  size_t bytes;
} json_text;

// ---- From json-c's tree to gk's own ----

static bool convert(json_object *value, gk_json *out);

static char *copy_of(const char *text, size_t bytes) {
  char *copy = calloc(bytes + 1, 1);
  for (size_t i = 0; copy && i < bytes; i++) {
    if (text[i] != ZERO_BYTE) copy[i] = text[i];
  }
  return copy;
}

static bool make_items(gk_json *out, gk_json_kind kind, size_t count) {
  out->kind = kind;
  out->items = calloc(count + 1, sizeof *out->items);
  out->count = out->items ? count : 0;
  return out->items != NULL;
}

static bool convert_array(json_object *array, gk_json *out) {
  if (!make_items(out, GK_JSON_ARRAY, json_object_array_length(array))) return false;
  for (size_t i = 0; i < out->count; i++) {
    if (!convert(json_object_array_get_idx(array, i), &out->items[i])) return false;
  }
  return true;
}

static bool convert_object(json_object *object, gk_json *out) {
  if (!make_items(out, GK_JSON_OBJECT, (size_t)json_object_object_length(object))) return false;
  gk_json *item = out->items;
  json_object_iter member;
  json_object_object_foreachC(object, member) {
    item->key_bytes = (uint32_t)strlen(member.key);
    item->key = copy_of(member.key, item->key_bytes);
    if (!item->key || !convert(member.val, item++)) return false;
  }
  return true;
}

static bool set_number(gk_json *out, gk_json_kind kind, gk_scalar number) {
  out->kind = kind;
  out->number = number;
  return true;
}

static bool convert_string(json_object *string, gk_json *out) {
  int length = json_object_get_string_len(string);
  out->text = copy_of(json_object_get_string(string), (size_t)length);
  return out->text && set_number(out, GK_JSON_STRING, gk_integer(length));
}

// False for lack of memory.
static bool convert(json_object *value, gk_json *out) {
  switch (json_object_get_type(value)) {
    case json_type_object: return convert_object(value, out);
    case json_type_array: return convert_array(value, out);
    case json_type_string: return convert_string(value, out);
    case json_type_int:
      return set_number(out, GK_JSON_NUMBER, gk_integer(json_object_get_int64(value)));
    case json_type_double:
      return set_number(out, GK_JSON_NUMBER, gk_real(json_object_get_double(value)));
    case json_type_boolean:
      return set_number(out, GK_JSON_BOOLEAN, gk_integer(json_object_get_boolean(value)));
    default: return true;
  }
}

static void free_parts(gk_json *value) {
  for (size_t i = 0; i < value->count; i++) free_parts(&value->items[i]);
  free(value->items);
  free(value->key);
  free(value->text);
}

void gk_json_release(gk_json *root) {
  if (root) free_parts(root);
  free(root);
}

// ---- What json-c would change ----
//
// It reports no error for three forms, but gives another value: it clamps an integer past 64 bits,
// ends a key at \u0000 and, in version 0.16, takes an escaped character for a surrogate if its low
// 16 bits are one, as with U+1D800. The rare text that has such a form is spelt another way, and
// parsed a second time.

// The code of the escape \uXXXX at `at`, or -1 if there is none.
static long escaped_code(const char *at) {
  if (at[0] != '\\' || at[1] != 'u' || strnlen(at, 6) < 6) return -1;
  return strtol((char[]){at[2], at[3], at[4], at[5], 0}, NULL, 16);
}

static char *copy_bytes(char *to, const char **from, size_t bytes) {
  memcpy(to, *from, bytes);
  *from += bytes;
  return to + bytes;
}

// Both copy a token from `*from`, step over it, and return the end of the copy.
static char *respell_escape(char *to, const char **from) {
  long first = escaped_code(*from);
  bool is_misread = (first & 0xFC3E) == 0xD836;  // the first half of U+1D800, U+2DFFF and so on
  long second = is_misread ? escaped_code(*from + 6) : -1;
  if (first == 0) {
    *to++ = ZERO_BYTE;
    *from += 6;
  } else if (second >= 0xDC00 && second <= 0xDFFF) {
    long code = 0x10000 + ((first - 0xD800) << 10) + (second - 0xDC00);
    *to++ = (char)(0xF0 | code >> 18);
    for (int shift = 12; shift >= 0; shift -= 6) *to++ = (char)(0x80 | (code >> shift & 0x3F));
    *from += 12;
  } else {
    to = copy_bytes(to, from, strnlen(*from, 2));
  }
  return to;
}

// An exponent makes a float of an integer that i64 cannot hold.
static char *respell_number(char *to, const char **from) {
  size_t bytes = strspn(*from, "-+.eE" DIGITS);
  char *end;
  errno = 0;
  (void)!strtoll(*from, &end, 10);
  bool is_too_large = errno == ERANGE && end == *from + bytes;
  to = copy_bytes(to, from, bytes);
  return is_too_large ? stpcpy(to, "e0") : to;
}

// The text has passed json-c, which also takes single quotes. False if it needs no change.
static bool respell(op_frame *op, json_text *source) {
  char *text = op_host_memory(op, source->bytes + source->bytes / 8 + 1, 1), *to = text, quote = 0;
  if (!text) return false;
  for (const char *at = source->text; *at;) {
    if (quote && *at == '\\') {
      to = respell_escape(to, &at);
    } else if (!quote && strchr("-" DIGITS, *at)) {
      to = respell_number(to, &at);
    } else {
      if (*at == quote) {
        quote = 0;
      } else if (!quote && (*at == '"' || *at == '\'')) {
        quote = *at;
      }
      *to++ = *at++;
    }
  }
  bool differs = strcmp(text, source->text) != 0;
  source->text = text;
  source->bytes = (size_t)(to - text);
  return differs;
}

// ---- Reading ----

static void refuse_text(op_frame *op, const json_text *source, size_t place, const char *cause) {
  int64_t line = source->first_line, column = 1;
  for (const char *at = source->text; at < source->text + place && *at; at++) {
    line += *at == '\n';
    column = *at == '\n' ? 1 : column + 1;
  }
  file_fail(op, source->name, "it is not valid JSON: %s (line %" PRId64 ", column %" PRId64 ")",
            cause, line, column);
}

// The text's closing zero tells json-c that no more follows. NULL is also JSON's null.
static json_object *parse(op_frame *op, const json_text *source, int flags) {
  // json-c clears a stack of the given depth, which would take most of a short text's time.
  json_tokener *tokener = json_tokener_new_ex((int)min64((int64_t)source->bytes + 2, MAX_DEPTH));
  if (!have_memory(op, tokener)) return NULL;
  json_tokener_set_flags(tokener, flags);
  json_object *value = json_tokener_parse_ex(tokener, source->text, (int)source->bytes + 1);
  enum json_tokener_error error = json_tokener_get_error(tokener);
  size_t end = json_tokener_get_parse_end(tokener);
  json_tokener_free(tokener);
  // From json-c 0.17 on, only the lenient mode takes an integer past 64 bits.
  if (error == json_tokener_error_parse_number && flags & JSON_TOKENER_STRICT) {
    return parse(op, source, flags & ~JSON_TOKENER_STRICT);
  }
  if (error == json_tokener_error_depth) {
    file_fail(op, source->name, "its values nest past the greatest depth, %d", MAX_DEPTH);
  } else if (error != json_tokener_success) {
    refuse_text(op, source, end, json_tokener_error_desc(error));
  } else if (end < source->bytes) {
    refuse_text(op, source, end, "more follows its value");
  }
  return value;
}

// Windows editors add a byte order mark, or save as UTF-16.
static gk_json *parse_text(op_frame *op, json_text source) {
  if (!FILE_REQUIRE(op, source.name, !memchr(source.text, 0, source.bytes < 4 ? source.bytes : 4),
                    "it is UTF-16 or binary, but JSON must be saved as UTF-8")) {
    return NULL;
  }
  size_t mark = strncmp(source.text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
  source.text += mark;
  source.bytes -= mark;
  json_object *value = parse(op, &source, JSON_TOKENER_STRICT | JSON_TOKENER_VALIDATE_UTF8);
  if (op_ok(op) && respell(op, &source)) {
    json_object_put(value);
    value = parse(op, &source, 0);
  }
  gk_json *root = op_ok(op) ? calloc(1, sizeof *root) : NULL;
  bool is_whole = have_memory(op, root && convert(value, root));
  json_object_put(value);
  if (is_whole) return root;
  gk_json_release(root);
  return NULL;
}

static bool check_size(op_frame *op, const char *name, int64_t bytes) {
  return FILE_REQUIRE(op, name, bytes <= MAX_JSON_BYTES,
                      "it has %" PRId64 " bytes; the limit for JSON is %d", bytes, MAX_JSON_BYTES);
}

gk_json *read_json_file(op_frame *op, const char *path) {
  input_file in;
  const char *text = NULL;
  if (input_open(op, path, &in) && check_size(op, path, in.size)) {
    text = input_text(op, &in, 0, (size_t)in.size);
  }
  input_close(&in);
  return text ? parse_text(op, (json_text){path, 1, text, (size_t)in.size}) : NULL;
}

gk_status gk_json_read_as(gk_context *cx, const char *what, const char *path, gk_json **out) {
  op_frame op = op_begin(cx, what);
  *out = OP_REQUIRE(&op, path, "the path is missing") ? read_json_file(&op, path) : NULL;
  return op_end(&op);
}

gk_status gk_json_read(gk_context *cx, const char *path, gk_json **out) {
  return gk_json_read_as(cx, "load", path, out);
}

gk_status gk_json_parse(gk_context *cx, const char *what, const char *source, int64_t first_line,
                        const char *text, size_t bytes, gk_json **out) {
  op_frame op = op_begin(cx, what);
  *out = check_size(&op, source, (int64_t)bytes)
             ? parse_text(&op, (json_text){source, first_line, text, bytes})
             : NULL;
  return op_end(&op);
}

const gk_json *object_member(const gk_json *object, const char *key) {
  for (size_t i = 0; object && object->kind == GK_JSON_OBJECT && i < object->count; i++) {
    const char *own = whole_key(&object->items[i]);
    if (own && strcmp(own, key) == 0) return &object->items[i];
  }
  return NULL;
}

const char *whole_text(const gk_json *value) {
  return value->text && strlen(value->text) == (size_t)value->number.integer ? value->text : NULL;
}

const char *whole_key(const gk_json *item) {
  return strlen(item->key) == item->key_bytes ? item->key : NULL;
}
