// The file's normalizers and pre-tokenizers, each as one or more steps.
#include "text/tokenizer.h"

#define GPT2_PATTERN \
  "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

// The library's Digits step goes by Unicode 17.
#define DIGIT_PATTERN "[\\p{N}\\x{11DE0}-\\x{11DE9}\\x{16FF4}-\\x{16FF6}]"

// Takes over the pattern, and copies the text.
static void add_step(const section *s, gk_tokenizer *t, step new, span text) {
  if (!SECTION_REQUIRE(s, t->step_count < MAX_STEPS, "it passes the limit of %d steps",
                       MAX_STEPS)) {
    pcre2_code_free(new.pattern);
    return;
  }
  add_text(s->op, &new.text, text);
  t->steps[t->step_count++] = new;
}

static void add_split(const section *s, gk_tokenizer *t, pcre2_code *pattern, behavior how,
                      bool inverts) {
  add_step(s, t, (step){STEP_SPLIT, .pattern = pattern, .behavior = how, .inverts = inverts},
           span_of(""));
}

static pcre2_code *read_pattern(const section *s) {
  bool is_regex;
  span source = pattern_field(s, &is_regex);
  return compile_pattern(s, source, is_regex);
}

static void read_normalizer(const section *s, void *target) {
  static const char *const FORMS[] = {"NFC", "NFD", "NFKC", "NFKD"};
  gk_tokenizer *t = target;
  for (normal_form form = FORM_NFC; form <= FORM_NFKD; form++) {
    if (!has_type(s, FORMS[form], WORDS("type"))) continue;
    add_step(s, t, (step){STEP_NORMALIZE, .form = form}, span_of(""));
    return;
  }
  if (has_type(s, "Prepend", WORDS("prepend"))) {
    add_step(s, t, (step){STEP_PREPEND}, text_field(s, "prepend"));
  } else if (has_type(s, "Replace", WORDS("pattern", "content"))) {
    span content = text_field(s, "content");
    add_step(s, t, (step){STEP_REPLACE, .pattern = read_pattern(s)}, content);
  } else {
    refuse_type(s);
  }
}

// Which piece is the first, the library decides by offsets that it carries through each rewriting.
static void add_metaspace(const section *s, gk_tokenizer *t, span mark, prepend_scheme scheme) {
  bool only_first = scheme == PREPEND_FIRST;
  for (int i = 0; only_first && i < t->step_count; i++) {
    SECTION_REQUIRE(s, t->steps[i].kind == STEP_ADDED || t->steps[i].kind == STEP_SPLIT,
                    "prepend_scheme %s is not supported after a step that changes the text",
                    "\"first\"");
  }
  if (scheme != PREPEND_NEVER) {
    add_step(s, t, (step){STEP_PREPEND, .unless_present = true, .only_first = only_first}, mark);
  }
  add_step(s, t, (step){STEP_REPLACE, .pattern = compile_pattern(s, span_of(" "), false)}, mark);
  if (flag_field(s, "split", true)) {
    add_split(s, t, compile_pattern(s, mark, false), MERGED_WITH_NEXT, false);
  }
}

static void add_byte_level(const section *s, gk_tokenizer *t) {
  if (field(s, "add_prefix_space", GK_JSON_BOOLEAN)->number.integer) {
    add_step(s, t, (step){STEP_PREPEND, .unless_present = true}, span_of(" "));
  }
  if (flag_field(s, "use_regex", true)) {
    add_split(s, t, compile_pattern(s, span_of(GPT2_PATTERN), true), ISOLATED, false);
  }
  add_step(s, t, (step){STEP_BYTES}, span_of(""));
}

static void read_pre_tokenizer(const section *s, void *target) {
  gk_tokenizer *t = target;
  span mark;
  prepend_scheme scheme;
  if (is_byte_level(s)) {
    add_byte_level(s, t);
  } else if (is_metaspace(s, &mark, &scheme)) {
    add_metaspace(s, t, mark, scheme);
  } else if (has_type(s, "Digits", WORDS("individual_digits"))) {
    behavior how = flag_field(s, "individual_digits", false) ? ISOLATED : CONTIGUOUS;
    add_split(s, t, compile_pattern(s, span_of(DIGIT_PATTERN), true), how, false);
  } else if (has_type(s, "Split", WORDS("pattern", "behavior", "invert"))) {
    behavior how = choice_field(
        s, "behavior",
        WORDS("Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"));
    bool inverts = flag_field(s, "invert", false);
    add_split(s, t, read_pattern(s), how, inverts);
  } else {
    refuse_type(s);
  }
}

void read_steps(const section *file, gk_tokenizer *t) {
  add_step(file, t, (step){STEP_ADDED, .added = &t->added}, span_of(""));
  read_sequence(file, "normalizer", optional_field(file, "normalizer"), "normalizers",
                read_normalizer, t);
  read_added_tokens(file, t);
  add_step(file, t, (step){STEP_ADDED, .added = &t->added_normalized}, span_of(""));
  read_sequence(file, "pre_tokenizer", optional_field(file, "pre_tokenizer"), "pretokenizers",
                read_pre_tokenizer, t);
}
