#include "text/fields.h"

#include "text/unicode.h"

#define ID_LIMIT (1 << 21)

static const gk_json NOTHING = {.text = ""};

static int find_word(const char *word, const char *const *words) {
  for (int i = 0; word && words[i]; i++) {
    if (strcmp(word, words[i]) == 0) return i;
  }
  return -1;
}

const gk_json *optional_field(const section *s, const char *key) {
  const gk_json *value = object_member(s->json, key);
  return value && value->kind != GK_JSON_NULL ? value : NULL;
}

const gk_json *of_kind(const section *s, const char *what, const gk_json *json, gk_json_kind kind) {
  static const char *const NOUNS[] = {
      [GK_JSON_NULL] = "null",       [GK_JSON_BOOLEAN] = "a boolean",
      [GK_JSON_NUMBER] = "a number", [GK_JSON_STRING] = "a string",
      [GK_JSON_ARRAY] = "an array",  [GK_JSON_OBJECT] = "an object",
  };
  bool fits = SECTION_REQUIRE(s, json && json->kind == kind, "%s must be %s, got %s", what,
                              NOUNS[kind], json ? NOUNS[json->kind] : "nothing");
  return fits ? json : &NOTHING;
}

const gk_json *field(const section *s, const char *key, gk_json_kind kind) {
  return of_kind(s, key, object_member(s->json, key), kind);
}

// json-c lets overlong forms and surrogates pass.
span checked_text(const section *s, const char *what, span text) {
  bool is_valid = SECTION_REQUIRE(s, valid_bytes(text) == text.bytes, "%s is not UTF-8", what);
  return is_valid ? text : span_of("");
}

span as_text(const section *s, const char *what, const gk_json *json) {
  json = of_kind(s, what, json, GK_JSON_STRING);
  return checked_text(s, what, (span){json->text, (size_t)json->number.integer});
}

int32_t as_id(const section *s, const char *what, const gk_json *json) {
  gk_scalar id = of_kind(s, what, json, GK_JSON_NUMBER)->number;
  bool fits = SECTION_REQUIRE(s, id.is_integer && id.integer >= 0 && id.integer < ID_LIMIT,
                              "%s must be an integer from 0 to %d, got %.15g", what, ID_LIMIT - 1,
                              id.is_integer ? (double)id.integer : id.real);
  return fits ? (int32_t)id.integer : 0;
}

span text_field(const section *s, const char *key) {
  return as_text(s, key, object_member(s->json, key));
}

span character_field(const section *s, const char *key) {
  span text = text_field(s, key);
  SECTION_REQUIRE(s, text.bytes > 0 && character_bytes(*text.at) == text.bytes,
                  "%s must be one character, got \"%.*s\"", key, SHOWN(text));
  return text;
}

bool flag_field(const section *s, const char *key, bool fallback) {
  return optional_field(s, key) ? field(s, key, GK_JSON_BOOLEAN)->number.integer != 0 : fallback;
}

int choice_field(const section *s, const char *key, const char *const *choices) {
  const gk_json *value = field(s, key, GK_JSON_STRING);
  int choice = find_word(whole_text(value), choices);
  bool is_known =
      SECTION_REQUIRE(s, choice >= 0, "%s \"%.60s\" is not supported", key, value->text);
  return is_known ? choice : 0;
}

// ---- Sections ----

section open_section(const section *outer, const char *name, const gk_json *json) {
  section s = {outer->op, outer->path, name, NULL, ""};
  if (!json || json->kind == GK_JSON_NULL) return s;
  s.json = of_kind(&s, "it", json, GK_JSON_OBJECT);
  if (!optional_field(&s, "type")) return s;
  s.type = text_field(&s, "type").at;
  const char *whole_name = op_format(s.op, "%s %.60s", name, s.type);
  if (whole_name) s.name = whole_name;
  return s;
}

bool only_fields(const section *s, const char *const *fields) {
  for (size_t i = 0; s->json && i < s->json->count; i++) {
    const gk_json *item = &s->json->items[i];
    SECTION_REQUIRE(s, strcmp(item->key, "type") == 0 || find_word(whole_key(item), fields) >= 0,
                    "the field \"%.60s\" is not supported", item->key);
  }
  return op_ok(s->op);
}

bool has_type(const section *s, const char *type, const char *const *fields) {
  return strcmp(s->type, type) == 0 && only_fields(s, fields);
}

bool refuse_type(const section *s) {
  return file_fail(s->op, s->path, "%s %s", s->name, *s->type ? "is not supported" : "has no type");
}

void read_sequence(const section *outer, const char *name, const gk_json *json, const char *list,
                   void (*read)(const section *s, void *target), void *target) {
  section s = open_section(outer, name, json);
  if (has_type(&s, "Sequence", WORDS(list))) {
    const gk_json *items = field(&s, list, GK_JSON_ARRAY);
    for (size_t i = 0; i < items->count; i++) {
      read_sequence(&s, name, &items->items[i], list, read, target);
    }
  } else if (s.json && op_ok(s.op)) {
    read(&s, target);
  }
}

// ---- Fields that several kinds of step share ----

span pattern_field(const section *s, bool *is_regex) {
  section pattern = *s;
  pattern.json = field(s, "pattern", GK_JSON_OBJECT);
  only_fields(&pattern, WORDS("String", "Regex"));
  *is_regex = optional_field(&pattern, "Regex") != NULL;
  span text = text_field(&pattern, *is_regex ? "Regex" : "String");
  SECTION_REQUIRE(s, text.bytes > 0, "%s is not supported", "an empty pattern");
  return text;
}

// Older files have add_prefix_space in place of prepend_scheme.
bool is_metaspace(const section *s, span *replacement, prepend_scheme *scheme) {
  if (!has_type(s, "Metaspace",
                WORDS("replacement", "prepend_scheme", "split", "add_prefix_space", "str_rep"))) {
    return false;
  }
  *replacement = character_field(s, "replacement");
  *scheme = optional_field(s, "prepend_scheme")
                ? choice_field(s, "prepend_scheme", WORDS("always", "first", "never"))
                : PREPEND_ALWAYS;
  return SECTION_REQUIRE(s, flag_field(s, "add_prefix_space", true) || *scheme == PREPEND_NEVER,
                         "add_prefix_space is false, so prepend_scheme must be %s", "\"never\"");
}

bool is_byte_level(const section *s) {
  return has_type(s, "ByteLevel", WORDS("add_prefix_space", "trim_offsets", "use_regex"));
}
