// The ids that the file's post-processor puts around one text.
#include "text/tokenizer.h"

static void add_id(const section *s, gk_tokenizer *t, const char *what, const gk_json *id) {
  ARRAY_PUSH(s->op, &t->template, int32_t, as_id(s, what, id));
}

// The field is [token, id].
static void add_mark(const section *s, gk_tokenizer *t, const char *key) {
  const gk_json *pair = field(s, key, GK_JSON_ARRAY);
  add_id(s, t, key, pair->count == 2 ? &pair->items[1] : NULL);
}

// Each piece is {"Sequence": {"id": "A"}}, or {"SpecialToken": {"id": a key of special_tokens}}.
static void read_pieces(const section *s, gk_tokenizer *t) {
  const gk_json *pieces = field(s, "single", GK_JSON_ARRAY);
  size_t texts = 0;
  for (size_t i = 0; i < pieces->count && op_ok(s->op); i++) {
    const gk_json *text = object_member(&pieces->items[i], "Sequence");
    section piece =
        open_section(s, s->name, text ? text : object_member(&pieces->items[i], "SpecialToken"));
    if (text) {
      choice_field(&piece, "id", WORDS("A"));
      t->before = COUNT(t->template, int32_t);
      texts++;
      continue;
    }
    span name = text_field(&piece, "id");
    const gk_json *special = object_member(optional_field(s, "special_tokens"), name.at);
    SECTION_REQUIRE(s, special, "special_tokens lacks \"%.*s\"", SHOWN(name));
    const gk_json *ids = of_kind(s, "ids", object_member(special, "ids"), GK_JSON_ARRAY);
    for (size_t j = 0; j < ids->count; j++) add_id(s, t, "an id", &ids->items[j]);
  }
  SECTION_REQUIRE(s, texts == 1, "single must have the text once, but has it %zu times", texts);
}

static void read_processor(const section *s, void *target) {
  gk_tokenizer *t = target;
  if (is_byte_level(s)) return;  // it changes only offsets
  SECTION_REQUIRE(s, !t->has_template, "a second %s is not supported", "template");
  t->has_template = true;
  if (has_type(s, "TemplateProcessing", WORDS("single", "pair", "special_tokens"))) {
    read_pieces(s, t);
  } else if (has_type(s, "RobertaProcessing",
                      WORDS("cls", "sep", "trim_offsets", "add_prefix_space")) ||
             has_type(s, "BertProcessing", WORDS("cls", "sep"))) {
    add_mark(s, t, "cls");
    add_mark(s, t, "sep");
    t->before = 1;
  } else {
    refuse_type(s);
  }
}

void read_template(const section *file, gk_tokenizer *t) {
  read_sequence(file, "post_processor", optional_field(file, "post_processor"), "processors",
                read_processor, t);
}

const int32_t *gk_tokenizer_template(const gk_tokenizer *tokenizer, size_t *before, size_t *after) {
  static const int32_t NO_IDS[1];
  *before = tokenizer->before;
  *after = COUNT(tokenizer->template, int32_t) - tokenizer->before;
  return tokenizer->template.data ? tokenizer->template.data : NO_IDS;
}
