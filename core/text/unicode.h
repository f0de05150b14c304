// UTF-8, byte-level BPE's alphabet, and Unicode as the `tokenizers` library knows it.
#ifndef GK_TEXT_UNICODE_H
#define GK_TEXT_UNICODE_H

#include "text/containers.h"

// The length of the text's longest start that is valid UTF-8.
size_t valid_bytes(span text);

// Of a text that starts with no valid character: how many bytes could begin one, which may be 0.
size_t partial_bytes(span text);

// ---- For valid text ----

static inline size_t character_bytes(char first) {
  unsigned char byte = (unsigned char)first;
  return byte < 0x80 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

// The character at `*at`, which moves past it.
static inline int32_t next_character(span text, size_t *at) {
  const unsigned char *from = (const unsigned char *)text.at + *at;
  size_t bytes = character_bytes(text.at[*at]);
  int32_t code = bytes == 1 ? from[0] : from[0] & 0x7F >> bytes;
  for (size_t i = 1; i < bytes; i++) code = code << 6 | (from[i] & 0x3F);
  *at += bytes;
  return code;
}

static inline int32_t character_at(span text, size_t at) {
  return next_character(text, &at);
}

// Where the character before `at` starts.
static inline size_t previous_start(span text, size_t at) {
  do at--;
  while ((text.at[at] & 0xC0) == 0x80);
  return at;
}

// ---- GPT-2's alphabet, which has a printable character for each byte ----

static inline int32_t byte_character(unsigned char byte) {
  if (byte <= ' ') return 0x100 + byte;
  if (byte >= 0x7F && byte <= 0xA0) return 0x121 + byte - 0x7F;
  return byte == 0xAD ? 0x143 : byte;
}

// -1 for a character outside the alphabet.
static inline int character_byte(int32_t code) {
  int byte = code < 0x100 ? code : code <= 0x120 ? code - 0x100 : code - 0x121 + 0x7F;
  if (code == 0x143) byte = 0xAD;
  return byte <= 0xFF && byte_character((unsigned char)byte) == code ? byte : -1;
}

// ---- Properties ----

typedef struct {
  int32_t first, last;
  char category[3];
} character_range;

// Both lists are in order, and end in {0}.
extern const character_range WHITE_SPACE[];
extern const character_range LATE_CHARACTERS[];  // those that Unicode 15 and 16 added

bool in_ranges(const character_range *ranges, int32_t code);

// ---- Normalisation ----

typedef enum { FORM_NFC, FORM_NFD, FORM_NFKC, FORM_NFKD } normal_form;

// Adds the normalised text to `out`.
bool normalize(op_frame *op, normal_form form, span text, array *out);

#endif
