// One cell of a CSV file. A spreadsheet saves a number as it shows it, so "1.234,50 €", "(12)" and
// "7.5%" are all numbers.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "io/csv/table.h"

#define MAX_DIGITS 800  // more than any double has; a longer cell is no number
#define MAX_EXPONENT 100000
#define EXACT_DIGITS 15  // so many fit a double, as do the powers of ten up to EXACT_POWER
#define EXACT_POWER 22

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define NO_BREAK_SPACE "\xC2\xA0"
#define NARROW_NO_BREAK_SPACE "\xE2\x80\xAF"
#define THIN_SPACE "\xE2\x80\x89"

static const char *const SPACES[] = {" ", NO_BREAK_SPACE, NARROW_NO_BREAK_SPACE, THIN_SPACE, NULL};
static const char *const MINUS_SIGNS[] = {"-", "−", NULL};
static const char *const CURRENCIES[] = {"$", "€", "£", "¥", "₹", NULL};
static const char *const APOSTROPHES[] = {"'", "’", NULL};  // Switzerland's thousands

static bool is_digit(char c) {
  return c >= '0' && c <= '9';
}

static char lower(char c) {
  return c >= 'A' && c <= 'Z' ? (char)(c - 'A' + 'a') : c;
}

static bool is_letter(char c) {
  return lower(c) >= 'a' && lower(c) <= 'z';
}

bool csv_is_among(const char *text, const char *const *words) {
  for (; *words; words++) {
    size_t i = 0;
    while (text[i] && lower(text[i]) == (*words)[i]) i++;
    if (!text[i] && !(*words)[i]) return true;
  }
  return false;
}

// Steps over one of the tokens, if it is next.
static bool accept(const char **at, const char *const *tokens) {
  for (; *tokens; tokens++) {
    if (**at != **tokens || strncmp(*at, *tokens, strlen(*tokens)) != 0) continue;
    *at += strlen(*tokens);
    return true;
  }
  return false;
}

// ---- Numbers ----

// The value is digits * 10^exponent.
typedef struct {
  char digits[MAX_DIGITS + 16];  // with room for the exponent's text
  int count, exponent;
  bool is_negative, is_whole, is_grouped, has_space;
  bool has_unit, is_in_brackets;  // a unit is a currency or the percent sign
} numeral;

// A sign and a currency, in either order. Accountants put brackets around a negative amount.
static void take_prefix(const char **at, numeral *n) {
  bool has_sign = false;
  while (!is_digit(**at)) {
    if (!has_sign && (**at == '+' || **at == '(')) {
      n->is_negative = n->is_in_brackets = *(*at)++ == '(';
      has_sign = true;
    } else if (!has_sign && accept(at, MINUS_SIGNS)) {
      n->is_negative = has_sign = true;
    } else if (!n->has_unit && accept(at, CURRENCIES)) {
      n->has_unit = true;
    } else if (!accept(at, SPACES)) {
      return;
    }
  }
}

static bool take_suffix(const char *at, numeral *n) {
  while (*at) {
    if (n->is_in_brackets && *at == ')') {
      n->is_in_brackets = false;
      at++;
    } else if (!n->has_unit && *at == '%') {
      n->has_unit = true;
      n->is_whole = false;
      n->exponent -= 2;
      at++;
    } else if (!n->has_unit && accept(&at, CURRENCIES)) {
      n->has_unit = true;
    } else if (!accept(&at, SPACES)) {
      return false;
    }
  }
  return !n->is_in_brackets;
}

static int take_digits(const char **at, numeral *n) {
  int before = n->count;
  while (is_digit(**at) && n->count < MAX_DIGITS) n->digits[n->count++] = *(*at)++;
  return n->count - before;
}

// The length of the separator of thousands that is next, if a digit follows it.
static size_t separator_length(const char *at, char decimal) {
  const char *after = at;
  if (*at == (decimal == '.' ? ',' : '.')) {
    after++;
  } else if (!*at || (!accept(&after, SPACES) && !accept(&after, APOSTROPHES))) {
    return 0;
  }
  return is_digit(*after) ? (size_t)(after - at) : 0;
}

// Groups have three digits, but for the first. In India those before the last have two: 12,34,567.
// Being strict here is what tells "1,5" from "1,500".
static bool take_whole_part(const char **at, char decimal, numeral *n) {
  int lead = take_digits(at, n);
  const char *separator = *at;
  size_t length = separator_length(separator, decimal);
  if (length == 0) return true;
  if (lead < 1 || lead > 3 || n->digits[0] == '0') return false;
  n->is_grouped = true;
  n->has_space = *separator == ' ';
  int group = 3, inner = 0;
  for (bool is_first = true; separator_length(*at, decimal) && !strncmp(*at, separator, length);
       is_first = false) {
    bool is_indian = group == 2 && lead <= 2 && *separator == ',';
    if ((group != 3 && !is_indian) || (inner && group != inner)) return false;
    inner = is_first ? 0 : group;
    *at += length;
    group = take_digits(at, n);
  }
  return group == 3;
}

static bool take_exponent(const char **at, numeral *n) {
  if (lower(**at) != 'e') return true;
  ++*at;
  bool is_negative = !accept(at, WORDS("+")) && accept(at, MINUS_SIGNS);
  if (n->is_grouped || !is_digit(**at)) return false;
  int exponent = 0;
  for (; is_digit(**at); ++*at) exponent = (int)min64(exponent * 10 + (**at - '0'), MAX_EXPONENT);
  n->exponent += is_negative ? -exponent : exponent;
  n->is_whole = false;
  return true;
}

// One multiplication or division of exact doubles rounds correctly. strtod does the rest, from a
// text with no decimal mark, which it would take from the locale.
static csv_number value_of(numeral *n) {
  uint64_t whole = 0;
  bool fits = true;
  for (int i = 0; i < n->count && fits; i++) {
    fits = !__builtin_mul_overflow(whole, 10, &whole) &&
           !__builtin_add_overflow(whole, n->digits[i] - '0', &whole);
  }
  double real;
  if (n->count <= EXACT_DIGITS && abs(n->exponent) <= EXACT_POWER) {
    double power = 1;
    for (int i = 0; i < abs(n->exponent); i++) power *= 10;
    real = n->exponent < 0 ? (double)whole / power : (double)whole * power;
  } else {
    snprintf(n->digits + n->count, sizeof n->digits - (size_t)n->count, "e%d", n->exponent);
    real = strtod(n->digits, NULL);
  }
  return (csv_number){n->is_negative ? -real : real, (int64_t)(n->is_negative ? 0 - whole : whole),
                      n->is_whole,
                      n->is_whole && fits && whole <= (uint64_t)INT64_MAX + n->is_negative,
                      .has_space = n->has_space};
}

static bool parse_word(const char *text, csv_number *number) {
  *number = (csv_number){.is_word = true};
  if (csv_is_among(text, WORDS("true", "false"))) {
    number->integer = lower(*text) == 't';
    number->real = (double)number->integer;
    return number->is_whole = number->is_exact = true;
  }
  bool is_negative = !accept(&text, WORDS("+")) && accept(&text, MINUS_SIGNS);
  number->real = lower(*text) == 'n' ? NAN : is_negative ? -HUGE_VAL : HUGE_VAL;
  return csv_is_among(text, WORDS("inf", "infinity", "nan"));
}

bool csv_parse_number(const char *text, char decimal, csv_number *number) {
  numeral n;
  memset(&n.count, 0, sizeof n - offsetof(numeral, count));  // clearing the digits would be slow
  const char *at = text;
  take_prefix(&at, &n);
  if (!is_digit(*at) && *at != decimal) return parse_word(text, number);
  if (!take_whole_part(&at, decimal, &n)) return false;
  n.is_whole = *at != decimal;
  if (!n.is_whole) {
    at++;
    n.exponent = -take_digits(&at, &n);
  }
  if (n.count == 0 || !take_exponent(&at, &n) || !take_suffix(at, &n)) return false;
  *number = value_of(&n);
  return true;
}

bool csv_is_number(const gk_csv_options *o, const char *text, csv_number *number) {
  if (o->decimal) return csv_parse_number(text, o->decimal, number);
  return csv_parse_number(text, '.', number) || csv_parse_number(text, ',', number);
}

// ---- Other cells ----

bool csv_is_missing(const gk_csv_options *o, const char *text) {
  for (size_t i = 0; i < o->missing_count; i++) {
    if (strcmp(text, o->missing[i]) == 0) return true;
  }
  return !*text || (!o->missing && !is_digit(*text) &&
                    csv_is_among(text, WORDS("na", "n/a", "#n/a", "<na>", "null", "none", "?")));
}

// Excel also starts one at + - and @. It does more than arithmetic only by a call or a link.
bool csv_is_formula(const char *text) {
  text += strspn(text, "'");
  return (*text == '=' && text[1]) || (*text && strchr("+-@", *text) && strpbrk(text, "(|!"));
}

// A digit with no word before it, or only a currency such as "R$" or "CHF". A word is ASCII
// letters, or more bytes than one symbol has.
bool csv_resembles_number(const char *text) {
  if (strncmp(text, "０", 3) >= 0 && strncmp(text, "９", 3) <= 0) return true;  // full-width digits
  size_t before = strcspn(text, "0123456789"), letters = 0, others = 0;
  if (!text[before]) return false;
  for (const char *at = text; at < text + before;) {
    if (accept(&at, CURRENCIES)) return true;
    if (accept(&at, SPACES)) continue;
    letters += is_letter(*at);
    others += (unsigned char)*at++ >= 0x80;
  }
  const char *after_code = text + strspn(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZ");
  bool has_code = letters == 3 && after_code == text + 3 && accept(&after_code, SPACES);
  return has_code || (letters == 0 && others <= 3);
}
