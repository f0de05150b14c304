// Unicode normalisation. utf8proc decomposes and composes, but the marks are put in order here,
// since its own sort takes quadratic time.
#include <utf8proc.h>

#include "text/unicode.h"

#define LONGEST_DECOMPOSITION 18

// The library normalises by Unicode 9, so it leaves later characters as they are, and moves no mark
// across them. These ranges hold the later ones that utf8proc would act on, and U+11A7, which some
// versions of utf8proc drop after a Hangul syllable.
static const character_range INERT[] = {{0x7FD, 0x7FD},
                                        {0x897, 0x8D3},
                                        {0x9FE, 0x9FE},
                                        {0xC3C, 0xC3C},
                                        {0xD3B, 0xD3C},
                                        {0xEBA, 0xEBA},
                                        {0x11A7, 0x11A7},
                                        {0x1715, 0x1715},
                                        {0x1ABF, 0x1AFF},
                                        {0x1DF6, 0x1DFA},
                                        {0x32FF, 0x32FF},
                                        {0xA7F1, 0xA7F4},
                                        {0xA82C, 0xA82C},
                                        {0xAB69, 0xAB69},
                                        {0x105C9, 0x107BA},
                                        {0x10D24, 0x10F85},
                                        {0x11070, 0x11070},
                                        {0x1133B, 0x1133B},
                                        {0x11382, 0x113D0},
                                        {0x1145E, 0x1145E},
                                        {0x11839, 0x11A99},
                                        {0x11D42, 0x11F42},
                                        {0x1611E, 0x1612F},
                                        {0x16D63, 0x16FF1},
                                        {0x1CCD6, 0x1CCF9},
                                        {0x1E030, 0x1E6FF},
                                        {0x1F16C, 0x1F16C},
                                        {0x1FBF0, 0x1FBF9},
                                        {0}};

static int combining_class(int32_t code) {
  return code < 0x300 ? 0 : utf8proc_get_property(code)->combining_class;
}

static int compare_keys(const void *a, const void *b) {
  uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
  return (x > y) - (x < y);
}

// A stable sort by class: each key is the class, the position and the character.
static void sort_marks(op_frame *op, int32_t *marks, size_t count) {
  uint64_t *keys = malloc(count * sizeof *keys);
  if (have_memory(op, keys)) {
    for (size_t i = 0; i < count; i++) {
      keys[i] = (uint64_t)combining_class(marks[i]) << 56 | i << 21 | (uint64_t)marks[i];
    }
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++) marks[i] = (int32_t)(keys[i] & 0x1FFFFF);
  }
  free(keys);
}

static void order_marks(op_frame *op, int32_t *codes, size_t count) {
  for (size_t start = 0, end; start < count; start = end + 1) {
    bool is_ordered = true;
    int previous = 0, class;
    for (end = start; end < count && (class = combining_class(codes[end])) > 0; end++) {
      is_ordered &= previous <= class;
      previous = class;
    }
    if (!is_ordered) sort_marks(op, codes + start, end - start);
  }
}

// Moves the decomposed characters to `out`.
static void flush(op_frame *op, normal_form form, array *decomposed, array *out) {
  int32_t *codes = decomposed->data;
  size_t count = COUNT(*decomposed, int32_t);
  order_marks(op, codes, count);
  if (count > 1 && (form == FORM_NFC || form == FORM_NFKC)) {
    count = (size_t)utf8proc_normalize_utf32(codes, (utf8proc_ssize_t)count,
                                             UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  }
  uint8_t *to = array_room(op, out, 4 * count);
  for (size_t i = 0; to && i < count; i++) {
    utf8proc_ssize_t bytes = utf8proc_encode_char(codes[i], to);
    to += bytes;
    out->bytes += (size_t)bytes;
  }
  decomposed->bytes = 0;
}

static bool is_ascii(span text, size_t at) {
  return at >= text.bytes || (unsigned char)text.at[at] < 0x80;
}

bool normalize(op_frame *op, normal_form form, span text, array *out) {
  bool is_compatible = form == FORM_NFKC || form == FORM_NFKD;
  utf8proc_option_t options = UTF8PROC_DECOMPOSE | (is_compatible ? UTF8PROC_COMPAT : 0);
  array decomposed = {0};
  for (size_t at = 0; at < text.bytes && op_ok(op);) {
    size_t start = at;  // of what stays as it is: ASCII that no mark follows, or an inert character
    while (at < text.bytes && is_ascii(text, at) && is_ascii(text, at + 1)) at++;
    int32_t code = at == start ? next_character(text, &at) : -1;
    if (code < 0 || in_ranges(INERT, code)) {
      flush(op, form, &decomposed, out);
      add_text(op, out, span_part(text, start, at));
      continue;
    }
    int32_t *to = array_room(op, &decomposed, LONGEST_DECOMPOSITION * sizeof *to);
    if (!to) break;
    utf8proc_ssize_t count =
        utf8proc_decompose_char(code, to, LONGEST_DECOMPOSITION, options, NULL);
    decomposed.bytes += (size_t)count * sizeof *to;
  }
  flush(op, form, &decomposed, out);
  free(decomposed.data);
  return op_ok(op);
}
