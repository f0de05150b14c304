// What each column of a table holds, and which columns are loaded.
#include <stdarg.h>
#include <stdio.h>

#include "io/csv/table.h"

#define SHOWN_NAMES 8

bool csv_fail_at(const csv_request *r, const csv_table *t, size_t row, size_t column,
                 const char *format, ...) {
  char cause[512];
  va_list values;
  va_start(values, format);
  vsnprintf(cause, sizeof cause, format, values);
  va_end(values);
  const char *name = csv_column_name(t, column);
  return CSV_FAIL(r, "line %" PRIu32 ", column %zu%s%.60s%s: \"%.60s\" %s", t->sheet.rows[row].line,
                  column + 1, *name ? " (" : "", name, *name ? ")" : "",
                  csv_cell(&t->sheet, row, column), cause);
}

// ---- What the cells are ----

// "1.5" is a number only with a decimal point, "1,5" only with a comma, and "1.500" with either.
typedef enum {
  FILLED,
  TEXT,
  QUANTITY,  // a text that resembles a number
  NUMBER,    // other than a word such as "inf", which is a label among labels
  NEEDS_POINT,
  NEEDS_COMMA,
  EITHER_MARK,
  WHOLE,
  FRACTIONAL,
  SPACED,  // "1 500"
  TRAITS,
} trait;

// For each trait, the number of the first row that has it, counted from 1; or 0.
typedef struct {
  uint32_t first[TRAITS];
  uint32_t texts, quantities;
  bool is_labels, is_chosen;  // by the caller
} column_survey;

static void note(column_survey *c, trait which, size_t row) {
  if (!c->first[which]) c->first[which] = (uint32_t)row + 1;
}

static void survey_cell(const gk_csv_options *o, column_survey *c, size_t row, const char *cell) {
  if (*cell) note(c, FILLED, row);
  if (csv_is_missing(o, cell)) return;
  csv_number number;
  if (!csv_is_number(o, cell, &number)) {
    note(c, TEXT, row);
    c->texts++;
    if (!csv_resembles_number(cell)) return;
    note(c, QUANTITY, row);
    c->quantities++;
    return;
  }
  if (number.is_word) return;
  note(c, NUMBER, row);
  if (number.has_space) note(c, SPACED, row);
  trait mark = WHOLE;
  if (!o->decimal && strpbrk(cell, ".,")) {
    csv_number other;
    mark = !csv_parse_number(cell, ',', &other)   ? NEEDS_POINT
           : !csv_parse_number(cell, '.', &other) ? NEEDS_COMMA
                                                  : EITHER_MARK;
    note(c, mark, row);
  }
  if (number.is_whole && mark == WHOLE) note(c, WHOLE, row);
  if (!number.is_whole && mark != EITHER_MARK) note(c, FRACTIONAL, row);
}

typedef struct {
  const csv_request *request;
  const csv_table *table;
  column_survey *columns;
  char decimal;  // on which the columns of numbers agree, or 0
} table_survey;

static char agreed_mark(const table_survey *s) {
  bool needs_point = false, needs_comma = false;
  for (const column_survey *c = s->columns; c < s->columns + s->table->width; c++) {
    if (c->first[TEXT] || c->is_labels) continue;
    needs_point |= c->first[NEEDS_POINT] > 0;
    needs_comma |= c->first[NEEDS_COMMA] > 0;
  }
  return needs_point == needs_comma ? 0 : needs_point ? '.' : ',';
}

// ---- One column ----

#define FAIL_AT_FIRST(s, column, which, ...) \
  csv_fail_at((s)->request, (s)->table, (s)->columns[column].first[which] - 1, column, __VA_ARGS__)

static bool has_mark(const table_survey *s, size_t column, char mark) {
  for (size_t row = s->table->first; row < s->table->end; row++) {
    if (strchr(csv_cell(&s->table->sheet, row, column), mark)) return true;
  }
  return false;
}

// Where "1.500" is all that there is to go by, commas between the cells speak for a decimal point.
// A column that also has "987" speaks against it, and a single column has no such commas.
static char decimal_mark(const table_survey *s, size_t column) {
  const uint32_t *first = s->columns[column].first;
  const csv_sheet *sheet = &s->table->sheet;
  if (s->request->options->decimal) return s->request->options->decimal;
  if (first[NEEDS_POINT] && first[NEEDS_COMMA]) {
    size_t other = first[NEEDS_POINT] - 1;
    FAIL_AT_FIRST(s, column, NEEDS_COMMA,
                  "needs a decimal comma, but \"%.60s\" in line %" PRIu32 " needs a point",
                  csv_cell(sheet, other, column), sheet->rows[other].line);
  }
  if (first[NEEDS_COMMA]) return ',';
  if (first[NEEDS_POINT] || !first[EITHER_MARK]) return '.';
  if (s->decimal) return s->decimal;
  bool has_commas = sheet->delimiter == ',' && (s->table->width > 1 || !sheet->is_guessed);
  if (!has_commas || first[WHOLE] || has_mark(s, column, ',')) {
    FAIL_AT_FIRST(s, column, EITHER_MARK,
                  "could have decimals or thousands; give decimal = \".\" or \",\"");
  }
  return '.';
}

static void refuse_text(const table_survey *s, size_t column) {
  const csv_table *t = s->table;
  const uint32_t *first = s->columns[column].first;
  trait which = first[NUMBER] ? TEXT : QUANTITY;
  size_t row = first[which] - 1;
  const char *place = "";
  if (row <= t->first + 1) place = ". If the table starts lower, give skip or header";
  if (row > t->first && row + 2 >= t->end) place = ". If the table ends above it, give rows";
  FAIL_AT_FIRST(s, column, which,
                "is not a number; list the column in labels, leave it out of columns, or list the "
                "text in missing%s",
                place);
}

static csv_column describe_column(const table_survey *s, size_t column) {
  const column_survey *c = &s->columns[column];
  const csv_table *t = s->table;
  csv_column described = {column, .is_labels = true};
  if (c->is_labels) return described;
  if (c->first[TEXT] && (c->first[NUMBER] || 2 * c->quantities >= c->texts)) refuse_text(s, column);
  if (c->first[TEXT]) return described;
  if (c->first[SPACED] && t->width == 1 && t->sheet.is_guessed && !s->request->options->decimal) {
    FAIL_AT_FIRST(s, column, SPACED,
                  "could be one number or two; give decimal = \",\" or delimiter = \" \"");
  }
  char decimal = decimal_mark(s, column);
  bool is_whole = !c->first[FRACTIONAL] && !(c->first[EITHER_MARK] && has_mark(s, column, decimal));
  return (csv_column){column, false, is_whole, decimal};
}

// ---- Which columns ----

static void refuse_name(const table_survey *s, const char *option, const char *name) {
  char names[SHOWN_NAMES * 48] = "";
  for (size_t i = 0; i < s->table->width && i < SHOWN_NAMES; i++) {
    snprintf(names + strlen(names), sizeof names - strlen(names), "%s\"%.40s\"", i ? ", " : "",
             csv_column_name(s->table, i));
  }
  const char *more = s->table->width > SHOWN_NAMES ? " and more" : "";
  CSV_FAIL(s->request, "%s has \"%.60s\", but %s%s%s", option, name,
           s->table->has_header ? "the columns are " : "there is no header; give positions",
           s->table->has_header ? names : "", s->table->has_header ? more : "");
}

// NULL after a failure.
static column_survey *find_column(const table_survey *s, const char *option,
                                  gk_csv_selector which) {
  size_t width = s->table->width, found = 0, position = 0;
  if (!which.name) {
    int64_t place = which.position < 0 ? which.position + (int64_t)width : which.position - 1;
    if (place >= 0 && place < (int64_t)width) return &s->columns[place];
    CSV_FAIL(s->request, "%s has %" PRId64 ", but the table has %zu column%s, counted from 1",
             option, which.position, width, width == 1 ? "" : "s");
    return NULL;
  }
  for (size_t i = 0; s->table->has_header && i < width; i++) {
    if (strcmp(csv_column_name(s->table, i), which.name) != 0) continue;
    position = i;
    found++;
  }
  if (found == 0) refuse_name(s, option, which.name);
  if (found > 1) {
    CSV_FAIL(s->request, "%s has \"%.60s\", but %zu columns have that name; give a position",
             option, which.name, found);
  }
  return found == 1 ? &s->columns[position] : NULL;
}

// A margin or a spacer has no name and no value. Under a header, a first column with no name holds
// the names or numbers of the rows, as pandas and R write them.
static bool is_left_out(const table_survey *s, size_t column, size_t kept) {
  const csv_table *t = s->table;
  const column_survey *c = &s->columns[column];
  if (*csv_column_name(t, column) || c->is_labels) return false;
  if (!c->first[FILLED]) return t->has_header || kept == 0;
  bool has_fractions = !c->first[TEXT] && (c->first[FRACTIONAL] || c->first[EITHER_MARK]);
  return t->has_header && column == 0 && !has_fractions;
}

csv_column *csv_choose_columns(const csv_request *r, const csv_table *t, size_t *count) {
  const gk_csv_options *o = r->options;
  table_survey s = {r, t, op_host_memory(r->op, t->width, sizeof *s.columns)};
  csv_column *chosen = op_host_memory(r->op, t->width, sizeof *chosen);
  for (size_t i = 0; i < o->label_count && op_ok(r->op); i++) {
    column_survey *c = find_column(&s, "labels", o->labels[i]);
    if (c) c->is_labels = true;
  }
  if (!s.columns || !op_ok(r->op)) return NULL;
  for (size_t row = t->first; row < t->end; row++) {
    for (size_t i = 0; i < t->width; i++) {
      survey_cell(o, &s.columns[i], row, csv_cell(&t->sheet, row, i));
    }
  }
  s.decimal = agreed_mark(&s);
  *count = 0;
  for (size_t i = 0; i < (o->columns ? o->column_count : t->width) && op_ok(r->op); i++) {
    column_survey *c = o->columns ? find_column(&s, "columns", o->columns[i]) : &s.columns[i];
    if (!c || (!o->columns && is_left_out(&s, i, *count))) continue;
    size_t position = (size_t)(c - s.columns);
    if (c->is_chosen) CSV_FAIL(r, "columns has column %zu twice", position + 1);
    c->is_chosen = true;
    if (op_ok(r->op)) chosen[(*count)++] = describe_column(&s, position);
  }
  return op_ok(r->op) ? chosen : NULL;
}
