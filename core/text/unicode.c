#include "text/unicode.h"

size_t partial_bytes(span text) {
  const unsigned char *at = (const unsigned char *)text.at;
  if (at[0] < 0xC2 || at[0] > 0xF4) return 0;
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  int low = at[0] == 0xE0 ? 0xA0 : at[0] == 0xF0 ? 0x90 : 0x80;
  int high = at[0] == 0xED ? 0x9F : at[0] == 0xF4 ? 0x8F : 0xBF;
  size_t count = 1, wanted = character_bytes(*text.at);
  for (; count < wanted && count < text.bytes && at[count] >= low && at[count] <= high; count++) {
    low = 0x80;
    high = 0xBF;
  }
  return count;
}

size_t valid_bytes(span text) {
  size_t at = 0;
  while (at < text.bytes) {
    size_t bytes = character_bytes(text.at[at]);
    if (bytes > 1 && partial_bytes(span_part(text, at, text.bytes)) < bytes) break;
    at += bytes;
  }
  return at;
}

bool in_ranges(const character_range *ranges, int32_t code) {
  while (ranges->last && ranges->last < code) ranges++;
  return ranges->last && ranges->first <= code;
}

// PCRE2's \s also has U+180E.
const character_range WHITE_SPACE[] = {{0x9, 0xD},
                                       {0x20, 0x20},
                                       {0x85, 0x85},
                                       {0xA0, 0xA0},
                                       {0x1680, 0x1680},
                                       {0x2000, 0x200A},
                                       {0x2028, 0x2029},
                                       {0x202F, 0x202F},
                                       {0x205F, 0x205F},
                                       {0x3000, 0x3000},
                                       {0}};

// The library's patterns know Unicode 16, and PCRE2 10.40 to 10.42 only Unicode 14. These are the
// characters whose general category differs between Python 3.11's unicodedata and 3.14's, where the
// first has none.
const character_range LATE_CHARACTERS[] = {{0x897, 0x897, "Mn"},
                                           {0xCF3, 0xCF3, "Mc"},
                                           {0xECE, 0xECE, "Mn"},
                                           {0x1B4E, 0x1B4F, "Po"},
                                           {0x1B7F, 0x1B7F, "Po"},
                                           {0x1C89, 0x1C89, "Lu"},
                                           {0x1C8A, 0x1C8A, "Ll"},
                                           {0x2427, 0x2429, "So"},
                                           {0x2FFC, 0x2FFF, "So"},
                                           {0x31E4, 0x31E5, "So"},
                                           {0x31EF, 0x31EF, "So"},
                                           {0xA7CB, 0xA7CC, "Lu"},
                                           {0xA7CD, 0xA7CD, "Ll"},
                                           {0xA7DA, 0xA7DA, "Lu"},
                                           {0xA7DB, 0xA7DB, "Ll"},
                                           {0xA7DC, 0xA7DC, "Lu"},
                                           {0x105C0, 0x105F3, "Lo"},
                                           {0x10D40, 0x10D49, "Nd"},
                                           {0x10D4A, 0x10D4D, "Lo"},
                                           {0x10D4E, 0x10D4E, "Lm"},
                                           {0x10D4F, 0x10D4F, "Lo"},
                                           {0x10D50, 0x10D65, "Lu"},
                                           {0x10D69, 0x10D6D, "Mn"},
                                           {0x10D6E, 0x10D6E, "Pd"},
                                           {0x10D6F, 0x10D6F, "Lm"},
                                           {0x10D70, 0x10D85, "Ll"},
                                           {0x10D8E, 0x10D8F, "Sm"},
                                           {0x10EC2, 0x10EC4, "Lo"},
                                           {0x10EFC, 0x10EFF, "Mn"},
                                           {0x1123F, 0x11240, "Lo"},
                                           {0x11241, 0x11241, "Mn"},
                                           {0x11380, 0x11389, "Lo"},
                                           {0x1138B, 0x1138B, "Lo"},
                                           {0x1138E, 0x1138E, "Lo"},
                                           {0x11390, 0x113B5, "Lo"},
                                           {0x113B7, 0x113B7, "Lo"},
                                           {0x113B8, 0x113BA, "Mc"},
                                           {0x113BB, 0x113C0, "Mn"},
                                           {0x113C2, 0x113C2, "Mc"},
                                           {0x113C5, 0x113C5, "Mc"},
                                           {0x113C7, 0x113CA, "Mc"},
                                           {0x113CC, 0x113CD, "Mc"},
                                           {0x113CE, 0x113CE, "Mn"},
                                           {0x113CF, 0x113CF, "Mc"},
                                           {0x113D0, 0x113D0, "Mn"},
                                           {0x113D1, 0x113D1, "Lo"},
                                           {0x113D2, 0x113D2, "Mn"},
                                           {0x113D3, 0x113D3, "Lo"},
                                           {0x113D4, 0x113D5, "Po"},
                                           {0x113D7, 0x113D8, "Po"},
                                           {0x113E1, 0x113E2, "Mn"},
                                           {0x116D0, 0x116E3, "Nd"},
                                           {0x11B00, 0x11B09, "Po"},
                                           {0x11BC0, 0x11BE0, "Lo"},
                                           {0x11BE1, 0x11BE1, "Po"},
                                           {0x11BF0, 0x11BF9, "Nd"},
                                           {0x11F00, 0x11F01, "Mn"},
                                           {0x11F02, 0x11F02, "Lo"},
                                           {0x11F03, 0x11F03, "Mc"},
                                           {0x11F04, 0x11F10, "Lo"},
                                           {0x11F12, 0x11F33, "Lo"},
                                           {0x11F34, 0x11F35, "Mc"},
                                           {0x11F36, 0x11F3A, "Mn"},
                                           {0x11F3E, 0x11F3F, "Mc"},
                                           {0x11F40, 0x11F40, "Mn"},
                                           {0x11F41, 0x11F41, "Mc"},
                                           {0x11F42, 0x11F42, "Mn"},
                                           {0x11F43, 0x11F4F, "Po"},
                                           {0x11F50, 0x11F59, "Nd"},
                                           {0x11F5A, 0x11F5A, "Mn"},
                                           {0x1342F, 0x1342F, "Lo"},
                                           {0x13439, 0x1343F, "Cf"},
                                           {0x13440, 0x13440, "Mn"},
                                           {0x13441, 0x13446, "Lo"},
                                           {0x13447, 0x13455, "Mn"},
                                           {0x13460, 0x143FA, "Lo"},
                                           {0x16100, 0x1611D, "Lo"},
                                           {0x1611E, 0x16129, "Mn"},
                                           {0x1612A, 0x1612C, "Mc"},
                                           {0x1612D, 0x1612F, "Mn"},
                                           {0x16130, 0x16139, "Nd"},
                                           {0x16D40, 0x16D42, "Lm"},
                                           {0x16D43, 0x16D6A, "Lo"},
                                           {0x16D6B, 0x16D6C, "Lm"},
                                           {0x16D6D, 0x16D6F, "Po"},
                                           {0x16D70, 0x16D79, "Nd"},
                                           {0x18CFF, 0x18CFF, "Lo"},
                                           {0x1B132, 0x1B132, "Lo"},
                                           {0x1B155, 0x1B155, "Lo"},
                                           {0x1CC00, 0x1CCEF, "So"},
                                           {0x1CCF0, 0x1CCF9, "Nd"},
                                           {0x1CD00, 0x1CEB3, "So"},
                                           {0x1D2C0, 0x1D2D3, "No"},
                                           {0x1DF25, 0x1DF2A, "Ll"},
                                           {0x1E030, 0x1E06D, "Lm"},
                                           {0x1E08F, 0x1E08F, "Mn"},
                                           {0x1E4D0, 0x1E4EA, "Lo"},
                                           {0x1E4EB, 0x1E4EB, "Lm"},
                                           {0x1E4EC, 0x1E4EF, "Mn"},
                                           {0x1E4F0, 0x1E4F9, "Nd"},
                                           {0x1E5D0, 0x1E5ED, "Lo"},
                                           {0x1E5EE, 0x1E5EF, "Mn"},
                                           {0x1E5F0, 0x1E5F0, "Lo"},
                                           {0x1E5F1, 0x1E5FA, "Nd"},
                                           {0x1E5FF, 0x1E5FF, "Po"},
                                           {0x1F6DC, 0x1F6DC, "So"},
                                           {0x1F774, 0x1F776, "So"},
                                           {0x1F77B, 0x1F7D9, "So"},
                                           {0x1F8B2, 0x1F8BB, "So"},
                                           {0x1F8C0, 0x1F8C1, "So"},
                                           {0x1FA75, 0x1FA77, "So"},
                                           {0x1FA87, 0x1FA89, "So"},
                                           {0x1FA8F, 0x1FAC6, "So"},
                                           {0x1FACE, 0x1FADC, "So"},
                                           {0x1FADF, 0x1FAE9, "So"},
                                           {0x1FAF7, 0x1FAF8, "So"},
                                           {0x1FBCB, 0x1FBEF, "So"},
                                           {0x2B739, 0x2B739, "Lo"},
                                           {0x2EBF0, 0x2EE5D, "Lo"},
                                           {0x31350, 0x323AF, "Lo"},
                                           {0}};
