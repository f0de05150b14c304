// The patterns of a tokenizer.json, which are written for Oniguruma, matched by PCRE2.
#ifndef GK_TEXT_PATTERN_H
#define GK_TEXT_PATTERN_H

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "text/fields.h"

// Refuses a pattern that the two libraries might read differently, or that can match empty text.
// The caller gives the result to pcre2_code_free.
pcre2_code *compile_pattern(const section *s, span source, bool is_regex);

// What matching writes to, so that threads can share patterns. A zeroed one is ready.
typedef struct {
  pcre2_match_data *data;
  pcre2_match_context *limits;
} matcher;

void matcher_free(matcher *m);

// The first match from `from` on, in valid UTF-8. False if there is none, or the op has failed.
bool find_match(op_frame *op, matcher *m, const pcre2_code *pattern, span text, size_t from,
                size_t *start, size_t *end);

#endif
