#include "io/json.h"

#include <stdlib.h>

json_t *parse_json(op_frame *op, const char *path, const char *what, const char *text,
                   size_t bytes) {
  if (!op_ok(op)) return NULL;
  json_error_t error;
  json_t *value = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, &error);
  if (!value) {
    file_fail(op, path, "%s is not valid JSON: %s (line %d, column %d)", what, error.text,
              error.line, error.column);
  }
  return value;
}

// Windows editors add a byte order mark, or save as UTF-16.
static json_t *parse_file(op_frame *op, const char *path, const char *text, size_t bytes) {
  size_t mark = strncmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
  if (memchr(text, 0, bytes < 4 ? bytes : 4)) {
    file_fail(op, path, "it is UTF-16 or binary, but JSON must be saved as UTF-8");
  }
  return parse_json(op, path, "it", text + mark, bytes - mark);
}

json_t *read_json_file(op_frame *op, const char *path) {
  input_file in;
  const char *text = NULL;
  if (input_open(op, path, &in) &&
      FILE_REQUIRE(op, path, in.size <= MAX_JSON_BYTES,
                   "it has %" PRId64 " bytes; the limit for JSON is %d", in.size, MAX_JSON_BYTES)) {
    text = input_text(op, &in, 0, (size_t)in.size);
  }
  input_close(&in);
  return text ? parse_file(op, path, text, (size_t)in.size) : NULL;
}

bool set_member(op_frame *op, json_t *object, const char *key, json_t *value) {
  return have_memory(op, json_object_set_new(object, key, value) == 0);
}

char *format_json(op_frame *op, const char *path, const json_t *value, size_t flags) {
  size_t bytes = op_ok(op) ? json_dumpb(value, NULL, 0, flags) : 0;
  if (!have_memory(op, bytes > 0) ||
      !FILE_REQUIRE(op, path, bytes <= MAX_JSON_BYTES,
                    "names and metadata take %zu bytes; the limit is %d", bytes, MAX_JSON_BYTES)) {
    return NULL;
  }
  char *text = op_host_memory(op, bytes + 1, 1);
  return text && have_memory(op, json_dumpb(value, text, bytes, flags) == bytes) ? text : NULL;
}

// ---- The public tree, which keeps Jansson out of the interface. Its parser bounds the depth. ----

static bool convert(json_t *value, gk_json *out);

static bool convert_items(json_t *value, gk_json *out) {
  size_t count = json_is_array(value) ? json_array_size(value) : json_object_size(value);
  out->items = calloc(count + 1, sizeof *out->items);
  if (!out->items) return false;
  out->count = count;
  const char *key;
  json_t *item;
  size_t i = 0;
  json_object_foreach(value, key, item) {
    out->items[i].key = strdup(key);
    if (!out->items[i].key || !convert(item, &out->items[i++])) return false;
  }
  json_array_foreach(value, i, item) {
    if (!convert(item, &out->items[i])) return false;
  }
  return true;
}

static bool convert(json_t *value, gk_json *out) {
  if (json_is_object(value) || json_is_array(value)) {
    out->kind = json_is_array(value) ? GK_JSON_ARRAY : GK_JSON_OBJECT;
    return convert_items(value, out);
  }
  if (json_is_string(value)) {
    out->kind = GK_JSON_STRING;
    out->text = strdup(json_string_value(value));
    return out->text != NULL;
  }
  if (json_is_number(value)) {
    out->kind = GK_JSON_NUMBER;
    out->number = json_is_real(value) ? gk_real(json_real_value(value))
                                      : gk_integer(json_integer_value(value));
  } else if (json_is_boolean(value)) {
    out->kind = GK_JSON_BOOLEAN;
    out->number = gk_integer(json_is_true(value));
  }
  return true;
}

gk_status gk_json_read(gk_context *cx, const char *path, gk_json **out) {
  op_frame op = op_begin(cx, "load");
  json_t *value = OP_REQUIRE(&op, path, "the path is missing") ? read_json_file(&op, path) : NULL;
  *out = value ? calloc(1, sizeof **out) : NULL;
  if (!have_memory(&op, *out && convert(value, *out))) {
    gk_json_release(*out);
    *out = NULL;
  }
  json_decref(value);
  return op_end(&op);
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
