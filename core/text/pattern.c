// A pattern is rewritten construct by construct, and only those whose meaning in Oniguruma is known
// pass. Every set of characters, such as \s or \p{L}, is spelt out as Oniguruma has it.
#include "text/pattern.h"

#include <stdio.h>

#include "text/unicode.h"

#define LONGEST_PATTERN 16384
#define DIGITS "0123456789"
#define HEX_DIGITS DIGITS "abcdefABCDEF"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

// A match may backtrack this much, and this much more for each byte of its text.
#define BASE_STEPS 100000
#define STEPS_PER_BYTE 100

typedef struct {
  const section *s;
  const char *at;  // the rest of the source, which ends in a zero
  array out;
} rewriter;

static void put(rewriter *r, const char *text) {
  add_text(r->s->op, &r->out, span_of(text));
}

static void copy(rewriter *r, size_t bytes) {
  array_add(r->s->op, &r->out, r->at, bytes);
  r->at += bytes;
}

static bool is_next(const rewriter *r, const char *text) {
  return strncmp(r->at, text, strlen(text)) == 0;
}

static bool is_among(char c, const char *set) {
  return c && strchr(set, c);
}

// Names the next bytes as the cause.
static void refuse(rewriter *r, size_t bytes) {
  span construct = {r->at, strnlen(r->at, bytes)};
  construct.bytes = valid_bytes(construct);
  SECTION_REQUIRE(r->s, false, "\"%.*s\" in its pattern is not supported, at \"%.*s\"",
                  SHOWN(construct), (int)valid_bytes((span){r->at, strnlen(r->at, 24)}), r->at);
}

static bool goes_on(const rewriter *r) {
  return *r->at && op_ok(r->s->op);
}

// ---- Sets of characters, as the inside of a class ----

static void put_range(rewriter *r, int32_t first, int32_t last) {
  char text[32];
  snprintf(text, sizeof text, first == last ? "\\x{%X}" : "\\x{%X}-\\x{%X}", first, last);
  put(r, text);
}

static void put_category(rewriter *r, const char *name) {
  put(r, "\\p{");
  put(r, name);
  put(r, "}");
  for (const character_range *range = LATE_CHARACTERS; range->last; range++) {
    if (span_starts(span_of(range->category), span_of(name))) {
      put_range(r, range->first, range->last);
    }
  }
}

static void put_spaces(rewriter *r, bool negated) {
  int32_t next = 0;
  for (const character_range *range = WHITE_SPACE; range->last; range++) {
    negated ? put_range(r, next, range->first - 1) : put_range(r, range->first, range->last);
    next = range->last + 1;
  }
  if (negated) put_range(r, next, 0x10FFFF);
}

// Outside a class, Oniguruma's \w also has Latin-1's superscripts and fractions.
static void put_word_characters(rewriter *r, bool in_class) {
  for (const char *const *name = WORDS("L", "M", "Nd", "Nl", "Pc"); *name; name++) {
    put_category(r, *name);
  }
  put(r, "\\x{24B6}-\\x{24E9}\\x{1F130}-\\x{1F149}\\x{1F150}-\\x{1F169}\\x{1F170}-\\x{1F189}");
  if (!in_class) put(r, "\\x{B2}\\x{B3}\\x{B9}\\x{BC}-\\x{BE}");
}

// \p{NAME}, for the general categories that later versions of Unicode have only added to.
static void rewrite_property(rewriter *r) {
  static const char KNOWN[] =
      "{L}{Lu}{Ll}{Lt}{Lm}{Lo}{M}{Me}{N}{Nd}{Nl}{No}{P}{Pc}{Pd}{Ps}{Pe}{Pi}{Pf}{Po}"
      "{S}{Sm}{Sc}{Sk}{So}{Z}{Zs}{Zl}{Zp}{Cc}{Cf}{Co}";
  size_t bytes = strcspn(r->at, "}") + 1;
  if ((bytes != 5 && bytes != 6) || !memmem(KNOWN, sizeof KNOWN - 1, r->at + 2, bytes - 2) ||
      r->at[2] != '{') {
    refuse(r, bytes);
    return;
  }
  put_category(r, (char[]){r->at[3], bytes == 6 ? r->at[4] : 0, 0});
  r->at += bytes;
}

static bool is_set(const char *at) {
  return at[0] == '\\' && is_among(at[1], "sSdDwWpP");
}

static void rewrite_set(rewriter *r, bool in_class) {
  char letter = r->at[1];
  bool negated = is_among(letter, "SDWP");
  if (in_class && negated && letter != 'S') refuse(r, 2);
  if (!in_class) put(r, negated ? "[^" : "[");
  if (is_among(letter, "pP")) {
    rewrite_property(r);
  } else {
    if (is_among(letter, "sS")) put_spaces(r, in_class && negated);
    if (is_among(letter, "dD")) put_category(r, "Nd");
    if (is_among(letter, "wW")) put_word_characters(r, in_class);
    r->at += 2;
  }
  if (!in_class) put(r, "]");
}

// ---- Constructs ----

// One character, as itself or as an escape. To Oniguruma, \x80 and above are bytes.
static void rewrite_character(rewriter *r) {
  const char *at = r->at;
  if (*at != '\\') {
    copy(r, character_bytes(*at));
  } else if (is_among(at[1], "tnrf") ||
             (at[1] >= ' ' && !is_among(at[1], LETTERS DIGITS) && character_bytes(at[1]) == 1)) {
    copy(r, 2);
  } else if (at[1] == 'x' && is_among(at[2], "01234567") && is_among(at[3], HEX_DIGITS)) {
    copy(r, 4);
  } else if (is_next(r, "\\x{") && at[3 + strspn(at + 3, HEX_DIGITS)] == '}') {
    copy(r, 4 + strspn(at + 3, HEX_DIGITS));
  } else if (at[1] == 'u' && strspn(at + 2, HEX_DIGITS) >= 4) {
    r->at += 2;
    put(r, "\\x{");
    copy(r, 4);
    put(r, "}");
  } else {
    refuse(r, 2);
  }
}

// Oniguruma nests and intersects classes. PCRE2 would take those signs for members.
static void rewrite_class(rewriter *r) {
  copy(r, is_next(r, "[^") ? 2 : 1);
  if (*r->at == ']') refuse(r, 1);
  while (goes_on(r) && *r->at != ']') {
    if (*r->at == '[') {
      refuse(r, 1);
    } else if (is_next(r, "&&")) {
      refuse(r, 2);
    } else if (*r->at == '-' && is_set(r->at + 1)) {
      refuse(r, 3);
    } else if (is_set(r->at)) {
      rewrite_set(r, true);
      if (*r->at == '-' && r->at[1] != ']') refuse(r, 1);
    } else {
      rewrite_character(r);
    }
  }
  if (*r->at) copy(r, 1);
}

// (?i:...) may hold alternatives of ASCII letters, apostrophes and classes of letters. Oniguruma
// also folds ligatures and the sharp s to pairs of letters, which PCRE2 does not.
static void rewrite_caseless(rewriter *r) {
  copy(r, strlen("(?i:"));
  while (goes_on(r) && *r->at != ')') {
    size_t members = *r->at == '[' ? strspn(r->at + 1, LETTERS) : 0;
    if (members > 0 && r->at[members + 1] == ']') {
      copy(r, members + 2);
    } else if ((is_among(*r->at, "sS") && is_among(r->at[1], "stST[")) ||
               (is_among(*r->at, "fF") && is_among(r->at[1], "filFIL["))) {
      refuse(r, 2);
    } else if (is_among(*r->at, LETTERS "'|")) {
      copy(r, 1);
    } else {
      refuse(r, character_bytes(*r->at));
    }
  }
}

static void rewrite_group(rewriter *r) {
  if (is_next(r, "(?i:")) {
    rewrite_caseless(r);
  } else if (is_next(r, "(?<=") || is_next(r, "(?<!")) {
    copy(r, 4);
  } else if (r->at[1] == '?' && is_among(r->at[2], ":=!>")) {
    copy(r, 3);
  } else if (is_among(r->at[1], "?*")) {
    refuse(r, 4);
  } else {
    copy(r, 1);
  }
}

// To Oniguruma, {n,m}+ is not possessive, {n}? is not lazy, and {,m} starts at 0.
static void rewrite_interval(rewriter *r) {
  size_t least = strspn(r->at + 1, DIGITS), end = 1 + least;
  bool is_range = r->at[end] == ',';
  if (is_range) end += 1 + strspn(r->at + end + 1, DIGITS);
  if (least == 0 || r->at[end] != '}') {
    refuse(r, end + 1);
  } else if (is_among(r->at[end + 1], is_range ? "+" : "+?")) {
    refuse(r, end + 2);
  } else {
    copy(r, end + 1);
  }
}

static void rewrite(rewriter *r) {
  while (goes_on(r)) {
    if (*r->at == '[') {
      rewrite_class(r);
    } else if (*r->at == '(') {
      rewrite_group(r);
    } else if (*r->at == '{') {
      rewrite_interval(r);
    } else if (is_set(r->at)) {
      rewrite_set(r, false);
    } else if (is_next(r, "\\A") || is_next(r, "\\z")) {
      copy(r, 2);
    } else {
      rewrite_character(r);
    }
  }
}

// ---- PCRE2 ----

static const char *error_text(int error, PCRE2_UCHAR text[static 128]) {
  pcre2_get_error_message(error, text, 128);
  return (const char *)text;
}

static pcre2_code *compile(const section *s, span text, uint32_t options) {
  int error;
  PCRE2_SIZE offset;
  pcre2_code *pattern =
      pcre2_compile((PCRE2_SPTR)text.at, text.bytes, options, &error, &offset, NULL);
  if (!pattern) {
    have_memory(s->op, error != PCRE2_ERROR_HEAP_FAILED);
    SECTION_REQUIRE(s, false, "its pattern is not supported: %s",
                    error_text(error, (PCRE2_UCHAR[128]){0}));
    return NULL;
  }
  uint32_t matches_empty = 0;
  pcre2_pattern_info(pattern, PCRE2_INFO_MATCHEMPTY, &matches_empty);
  SECTION_REQUIRE(s, !matches_empty, "a pattern that can match %s is not supported", "empty text");
  pcre2_jit_compile(pattern, PCRE2_JIT_COMPLETE);  // without it, PCRE2 interprets the pattern
  return pattern;
}

pcre2_code *compile_pattern(const section *s, span source, bool is_regex) {
  if (!SECTION_REQUIRE(s, source.bytes <= LONGEST_PATTERN,
                       "its pattern has %zu bytes; the limit is %d", source.bytes,
                       LONGEST_PATTERN)) {
    return NULL;
  }
  if (!is_regex) return compile(s, source, PCRE2_UTF | PCRE2_LITERAL);
  rewriter r = {s, source.at};
  put(&r, "(*LF)");
  rewrite(&r);
  SECTION_REQUIRE(s, r.at == source.at + source.bytes, "its pattern has %s", "a zero byte");
  uint32_t options = PCRE2_UTF | PCRE2_MULTILINE | PCRE2_NO_AUTO_CAPTURE;
  pcre2_code *pattern = op_ok(s->op) ? compile(s, array_text(&r.out), options) : NULL;
  free(r.out.data);
  return pattern;
}

void matcher_free(matcher *m) {
  pcre2_match_data_free(m->data);
  pcre2_match_context_free(m->limits);
}

bool find_match(op_frame *op, matcher *m, const pcre2_code *pattern, span text, size_t from,
                size_t *start, size_t *end) {
  if (from == text.bytes) return false;
  if (!m->data) m->data = pcre2_match_data_create(1, NULL);
  if (!m->limits) m->limits = pcre2_match_context_create(NULL);
  if (!have_memory(op, m->data && m->limits)) return false;
  int64_t steps = BASE_STEPS + STEPS_PER_BYTE * (int64_t)(text.bytes - from);
  pcre2_set_match_limit(m->limits, (uint32_t)min64(steps, UINT32_MAX));
  PCRE2_SPTR subject = (PCRE2_SPTR)text.at;
  uint32_t options = PCRE2_NO_UTF_CHECK;
  int result = pcre2_match(pattern, subject, text.bytes, from, options, m->data, m->limits);
  if (result == PCRE2_ERROR_JIT_STACKLIMIT) {  // the interpreter backtracks on the heap
    options |= PCRE2_NO_JIT;
    result = pcre2_match(pattern, subject, text.bytes, from, options, m->data, m->limits);
  }
  if (result == PCRE2_ERROR_NOMATCH || !have_memory(op, result != PCRE2_ERROR_NOMEMORY) ||
      !OP_REQUIRE(op, result >= 0, "the tokenizer's pattern fails on this text: %s",
                  error_text(result, (PCRE2_UCHAR[128]){0}))) {
    return false;
  }
  const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(m->data);
  *start = bounds[0];
  *end = bounds[1];
  return true;
}
