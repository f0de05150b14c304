// Checked access to the objects of a tokenizer.json. After a failure, each gives an empty value.
#ifndef GK_TEXT_FIELDS_H
#define GK_TEXT_FIELDS_H

#include "io/json_file.h"
#include "text/containers.h"

typedef struct {
  op_frame *op;
  const char *path;
  const char *name;     // for messages: "model", "pre_tokenizer Split"
  const gk_json *json;  // NULL if the file has none, or null
  const char *type;     // its "type" field, or ""
} section;

// Fails with "path: name: message".
#define SECTION_REQUIRE(s, condition, format, ...) \
  FILE_REQUIRE((s)->op, (s)->path, condition, "%s: " format, (s)->name, __VA_ARGS__)

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

section open_section(const section *outer, const char *name, const gk_json *json);

// Whether the section has this type, in which case only_fields applies, with "type" allowed.
bool has_type(const section *s, const char *type, const char *const *fields);
bool refuse_type(const section *s);

// Refuses any other field, since it might change the result.
bool only_fields(const section *s, const char *const *fields);

// Calls `read` for the section or, if it is a Sequence, for each of the sections in its field
// `list`, to any depth.
void read_sequence(const section *outer, const char *name, const gk_json *json, const char *list,
                   void (*read)(const section *s, void *target), void *target);

// NULL if it is missing or null.
const gk_json *optional_field(const section *s, const char *key);

// These two never give NULL. `what` names the value in messages.
const gk_json *of_kind(const section *s, const char *what, const gk_json *json, gk_json_kind kind);
const gk_json *field(const section *s, const char *key, gk_json_kind kind);

span checked_text(const section *s, const char *what, span text);  // valid UTF-8
span as_text(const section *s, const char *what, const gk_json *json);
int32_t as_id(const section *s, const char *what, const gk_json *json);

span text_field(const section *s, const char *key);
span character_field(const section *s, const char *key);
bool flag_field(const section *s, const char *key, bool fallback);
int choice_field(const section *s, const char *key, const char *const *choices);

// The field "pattern", which is {"String": text} or {"Regex": text}.
span pattern_field(const section *s, bool *is_regex);

// Metaspace's fields, which are the same in a pre-tokenizer and a decoder.
typedef enum { PREPEND_ALWAYS, PREPEND_FIRST, PREPEND_NEVER } prepend_scheme;
bool is_metaspace(const section *s, span *replacement, prepend_scheme *scheme);
bool is_byte_level(const section *s);

#endif
