// json-c reads this JSON, since Jansson refuses Infinity, NaN, integers past 64 bits and lone
// surrogates.
//
// Both libraries define json_object_get and json_object_iter_next. Those names are linked to
// Jansson's, so this file must not call them.
#include "io/json_file.h"

#include <json_object.h>
#include <json_tokener.h>
#include <linkhash.h>
#include <math.h>
#include <stdlib.h>

#define MAX_DEPTH 2048  // bounds the recursion below

typedef struct {
  const char *name;  // for messages
  int64_t first_line;
  const char *text;  // with a closing zero
  size_t bytes;
  enum { NOT_SEARCHED, NOT_FOUND, FOUND } least_integer;
} json_text;

// ---- From json-c's tree to gk's own ----

// Whether INT64_MIN in the tree can be what the text says, and not a clamped value.
static bool spells_least_integer(json_text *source) {
  static const char least[] = "-9223372036854775808";
  if (source->least_integer == NOT_SEARCHED) {
    const char *at = strstr(source->text, least);
    while (at && strspn(at + 1, "0123456789") >= strlen(least)) at = strstr(at + 1, least);
    source->least_integer = at ? FOUND : NOT_FOUND;
  }
  return source->least_integer == FOUND;
}

// json-c clamps an integer to the range from INT64_MIN to UINT64_MAX, and the true value is lost.
// Infinity stands for it, which no caller takes for a count.
static gk_scalar integer_value(json_text *source, json_object *value) {
  int64_t integer = json_object_get_int64(value);
  uint64_t large = json_object_get_uint64(value);
  if (integer == INT64_MIN && !spells_least_integer(source)) return gk_real(-HUGE_VAL);
  if (large > INT64_MAX) return gk_real(large == UINT64_MAX ? HUGE_VAL : (double)large);
  return gk_integer(integer);
}

static bool convert(json_text *source, json_object *value, gk_json *out);

static char *copy_of(const char *text, size_t bytes) {
  char *copy = calloc(bytes + 1, 1);
  return copy ? memcpy(copy, text, bytes) : NULL;
}

static bool make_items(gk_json *out, gk_json_kind kind, size_t count) {
  out->kind = kind;
  out->items = calloc(count + 1, sizeof *out->items);
  out->count = out->items ? count : 0;
  return out->items != NULL;
}

static bool convert_array(json_text *source, json_object *array, gk_json *out) {
  if (!make_items(out, GK_JSON_ARRAY, json_object_array_length(array))) return false;
  for (size_t i = 0; i < out->count; i++) {
    if (!convert(source, json_object_array_get_idx(array, i), &out->items[i])) return false;
  }
  return true;
}

static bool convert_object(json_text *source, json_object *object, gk_json *out) {
  if (!make_items(out, GK_JSON_OBJECT, (size_t)json_object_object_length(object))) return false;
  gk_json *item = out->items;
  json_object_iter member;
  json_object_object_foreachC(object, member) {
    item->key = copy_of(member.key, strlen(member.key));
    if (!item->key || !convert(source, member.val, item++)) return false;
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
static bool convert(json_text *source, json_object *value, gk_json *out) {
  switch (json_object_get_type(value)) {
    case json_type_object: return convert_object(source, value, out);
    case json_type_array: return convert_array(source, value, out);
    case json_type_string: return convert_string(value, out);
    case json_type_int: return set_number(out, GK_JSON_NUMBER, integer_value(source, value));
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
static json_object *parse(op_frame *op, const json_text *source, int strictness) {
  // json-c clears a stack of the given depth, which would take most of a short text's time.
  json_tokener *tokener = json_tokener_new_ex((int)min64((int64_t)source->bytes + 2, MAX_DEPTH));
  if (!have_memory(op, tokener)) return NULL;
  json_tokener_set_flags(tokener, JSON_TOKENER_VALIDATE_UTF8 | strictness);
  json_object *value = json_tokener_parse_ex(tokener, source->text, (int)source->bytes + 1);
  enum json_tokener_error error = json_tokener_get_error(tokener);
  size_t end = json_tokener_get_parse_end(tokener);
  json_tokener_free(tokener);
  // From json-c 0.17 on, only the lenient mode takes an integer past 64 bits.
  if (error == json_tokener_error_parse_number && strictness) return parse(op, source, 0);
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
  json_object *value = parse(op, &source, JSON_TOKENER_STRICT);
  gk_json *root = op_ok(op) ? calloc(1, sizeof *root) : NULL;
  bool is_whole = have_memory(op, root && convert(&source, value, root));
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
    if (strcmp(object->items[i].key, key) == 0) return &object->items[i];
  }
  return NULL;
}

const char *whole_text(const gk_json *value) {
  return value->text && strlen(value->text) == (size_t)value->number.integer ? value->text : NULL;
}
