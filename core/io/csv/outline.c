// Where the table lies in a sheet. People put a title above it and notes below, and a header is
// only known by what it holds: text over columns of numbers.
#include <math.h>
#include <stdio.h>

#include "io/csv/table.h"

#define SAMPLE_ROWS 200
#define NO_ROW SIZE_MAX
#define FIRST_YEAR 1800
#define LAST_YEAR 2200
#define LAST_ROWS 5         // among which a total is looked for
#define SUM_TOLERANCE 1e-3  // a sheet shows its terms rounded

#define ASK_HEADER "give header = true or false"

// What the first rows say about the table's columns.
typedef struct {
  const csv_request *request;
  const csv_sheet *sheet;
  size_t rows;         // of the sample
  bool *is_numeric;    // by column: it has a number
  bool has_numbers;    // any has
  size_t used;         // columns with something in them, in the rows that have a number
  size_t left, cells;  // the first of those columns, and the most cells in such a row
} survey;

typedef struct {
  size_t filled, numbers;
  size_t headings;  // texts in numeric columns
  size_t first;     // the first column that is filled
  bool starts_with_text;
} row_facts;

static row_facts facts_of(const survey *s, size_t row) {
  row_facts f = {0};
  for (size_t column = 0; column < s->sheet->rows[row].count; column++) {
    const char *cell = csv_cell(s->sheet, row, column);
    if (!*cell) continue;
    csv_number number;
    bool is_missing = csv_is_missing(s->request->options, cell);
    bool is_number = !is_missing && csv_is_number(s->request->options, cell, &number);
    bool is_text = !is_missing && !is_number;
    if (f.filled++ == 0) f = (row_facts){1, .first = column, .starts_with_text = is_text};
    f.numbers += is_number;
    f.headings += is_text && s->is_numeric[column];
  }
  return f;
}

static bool is_comment(const survey *s, size_t row) {
  const char *cell = csv_cell(s->sheet, row, 0);
  return cell[0] == '#' && (cell[1] == ' ' || !cell[1]);
}

static bool has_values(const survey *s, size_t row) {
  return facts_of(s, row).numbers > 0 && !is_comment(s, row);
}

static bool take_survey(const csv_request *r, const csv_sheet *sheet, survey *s) {
  size_t widest = 0;
  for (size_t row = 0; row < sheet->row_count; row++) {
    widest = (size_t)max64((int64_t)widest, sheet->rows[row].count);
  }
  *s = (survey){r, sheet, (size_t)min64((int64_t)sheet->row_count, SAMPLE_ROWS),
                op_host_memory(r->op, widest, sizeof(bool)), .left = widest};
  bool *is_used = op_host_memory(r->op, widest, sizeof *is_used);
  if (!op_ok(r->op)) return false;
  for (size_t row = 0; row < s->rows; row++) s->has_numbers |= has_values(s, row);
  for (size_t row = 0; row < s->rows; row++) {
    if (s->has_numbers && !has_values(s, row)) continue;
    s->cells = (size_t)max64((int64_t)s->cells, sheet->rows[row].count);
    for (size_t column = 0; column < sheet->rows[row].count; column++) {
      const char *cell = csv_cell(sheet, row, column);
      csv_number number;
      if (!*cell) continue;
      s->is_numeric[column] |= csv_is_number(r->options, cell, &number);
      s->used += !is_used[column];
      s->left = column < s->left ? column : s->left;
      is_used[column] = true;
    }
  }
  return true;
}

static uint32_t line_of(const survey *s, size_t row) {
  return s->sheet->rows[row].line;
}

// One text with no value beside it, in a table of several columns.
static bool is_lone_text(const survey *s, size_t row) {
  row_facts f = facts_of(s, row);
  return f.filled == 1 && f.starts_with_text && s->used > 1;
}

// Whether another row of the sample has the same text in this column, as labels do.
static bool recurs(const survey *s, size_t row, size_t column) {
  const char *cell = csv_cell(s->sheet, row, column);
  for (size_t other = 0; other < s->rows; other++) {
    if (other != row && strcmp(cell, csv_cell(s->sheet, other, column)) == 0) return true;
  }
  return false;
}

// ---- Above the table ----

// Whether a row that has a number could be part of a title, such as "Year;2024".
static bool is_property(const survey *s, size_t row, row_facts f) {
  return is_comment(s, row) || (f.filled < s->used && f.filled <= (f.starts_with_text ? 2 : 1));
}

// pandas writes the header of a single column as ",name".
static bool names_the_columns(const survey *s, row_facts f) {
  if (f.filled == 1) return s->used == 1 || (s->used == 2 && f.first > s->left);
  return 2 * f.filled > s->used;
}

// Of the rows of text above the values, the header is the first of the fullest, unless that is set
// apart from the next. A row with more cells than the table is a sentence with commas in it.
static size_t find_header(const survey *s) {
  size_t best = NO_ROW, most = 0;
  for (size_t row = 0; row < s->rows; row++) {
    row_facts f = facts_of(s, row);
    bool is_found = best != NO_ROW && names_the_columns(s, facts_of(s, best));
    if (f.numbers > 0 && (is_found || !is_property(s, row, f))) break;
    bool is_remark =
        is_comment(s, row) && (s->sheet->rows[row].count != s->cells || s->sheet->delimiter == ' ');
    if (f.numbers > 0 || f.headings == 0 || is_remark) continue;
    size_t rank = csv_extent(s->sheet, row) > s->cells ? 1 : f.filled;
    bool is_apart = best != NO_ROW && (s->sheet->rows[row].follows_gap || is_comment(s, best) ||
                                       (most == 1 && s->used > 1));
    if (rank > most || (rank == most && is_apart)) {
      best = row;
      most = rank;
    }
  }
  return best != NO_ROW && names_the_columns(s, facts_of(s, best)) ? best : NO_ROW;
}

// The first row that is no title, in a sheet whose header is not known.
static size_t skip_title(const survey *s) {
  size_t row = 0;
  for (; row + 1 < s->rows; row++) {
    row_facts f = facts_of(s, row);
    bool is_short = s->sheet->rows[row].count < s->used;
    bool is_apart = s->sheet->rows[row + 1].follows_gap;
    bool is_title = is_lone_text(s, row)
                        ? f.headings > 0 || is_short || is_apart || !s->has_numbers
                        : f.numbers == 0 && f.headings > 0 && !names_the_columns(s, f);
    if (!is_title && !is_comment(s, row)) break;
  }
  return row;
}

// The numbers of a row, seen as a sequence.
typedef struct {
  size_t count;
  double first, step;
  bool is_even;     // whole numbers, in equal steps that are not 0
  bool is_ordered;  // they rise or fall throughout
  bool are_years;
} sequence;

static sequence sequence_of(const survey *s, size_t row) {
  sequence q = {.is_even = true, .is_ordered = true, .are_years = true};
  double last = 0;
  for (size_t column = 0; row < s->rows && column < s->sheet->rows[row].count; column++) {
    csv_number n;
    if (!csv_is_number(s->request->options, csv_cell(s->sheet, row, column), &n)) continue;
    if (q.count == 0) q.first = n.real;
    if (q.count == 1) q.step = n.real - last;
    q.is_even &=
        n.is_whole && !n.is_word && (q.count == 0 || (n.real - last == q.step && q.step != 0));
    q.is_ordered &= !n.is_word && (q.count == 0 || (n.real - last) * q.step > 0);
    q.are_years &= q.is_ordered && n.is_whole && n.real >= FIRST_YEAR && n.real <= LAST_YEAR;
    last = n.real;
    q.count++;
  }
  return q;
}

// A cross table has names down its side and numbers along its top, in order. Its corner is empty,
// or says what the names are.
static bool tops_cross_table(const survey *s, size_t row, sequence own) {
  if (!own.is_ordered || recurs(s, row, 0)) return false;
  return !*csv_cell(s->sheet, row, 0) || (own.count >= 2 && facts_of(s, row).starts_with_text);
}

// pandas names a single column "0", and writes a float of that value as "0.0".
static bool tops_unnamed_column(const survey *s, size_t row) {
  if (s->used != 1 || strcmp(csv_cell(s->sheet, row, 0), "0") != 0) return false;
  while (++row < s->rows) {
    csv_number n;
    if (csv_is_number(s->request->options, csv_cell(s->sheet, row, 0), &n) && n.is_whole) break;
  }
  return row >= s->rows;
}

// Columns can have numbers for names: 0, 1, 2 from pandas, years, or the steps of a scale.
static bool judge_numbers(const survey *s, size_t row) {
  sequence own = sequence_of(s, row), next = sequence_of(s, row + 1);
  bool counts_up =
      own.is_even && own.count > 0 && own.first == 0 && (own.count < 2 || own.step == 1);
  if (row + 1 == s->rows) return false;
  bool has_index = !*csv_cell(s->sheet, row, 0) && strcmp(csv_cell(s->sheet, row + 1, 0), "0") == 0;
  if (counts_up && has_index) return true;
  bool has_years =
      own.are_years && !next.are_years && (own.count >= 2 || facts_of(s, row).starts_with_text);
  bool is_scale = own.count >= 3 && own.is_even && !next.is_even;
  if ((own.count >= 2 && counts_up) || has_years || is_scale || tops_cross_table(s, row, own) ||
      tops_unnamed_column(s, row)) {
    CSV_FAIL(s->request,
             "line %" PRIu32
             " could be values, or a header that has numbers for names; " ASK_HEADER,
             line_of(s, row));
  }
  return false;
}

// With no number to go by, only a label that occurs again shows that the first row is no header.
static void judge_labels(const survey *s, size_t first) {
  for (size_t column = 0; column < s->sheet->rows[first].count; column++) {
    const char *cell = csv_cell(s->sheet, first, column);
    if (csv_resembles_number(cell) || (*cell && recurs(s, first, column))) return;
  }
  CSV_FAIL(s->request,
           "it has no numbers, so line %" PRIu32 " could be labels or a header; " ASK_HEADER,
           line_of(s, first));
}

static void find_start(const survey *s, csv_table *t) {
  const gk_csv_options *o = s->request->options;
  bool is_placed = o->skip >= 0;
  size_t row = is_placed || o->header == GK_CSV_NO_HEADER ? NO_ROW : find_header(s);
  t->has_header = row != NO_ROW || o->header == GK_CSV_HEADER;
  if (row == NO_ROW) row = is_placed ? 0 : skip_title(s);
  row_facts f = facts_of(s, row);
  bool is_apart = row + 1 < s->rows && s->sheet->rows[row + 1].follows_gap;
  bool could_be_title = (is_lone_text(s, row) && s->used > 2) ||
                        (f.filled == 1 && s->used > 1 && is_apart);  // such as a year
  if (!t->has_header && !is_placed && could_be_title) {
    CSV_FAIL(s->request,
             "line %" PRIu32 " could be a title, or a row with no values; give skip = %" PRIu32
             " to leave it out, or skip = %" PRIu32,
             line_of(s, row), line_of(s, row), line_of(s, row) - 1);
  }
  if (!t->has_header && o->header == GK_CSV_FIND_HEADER) {
    if (!s->has_numbers) judge_labels(s, row);
    t->has_header = f.numbers > 0 ? judge_numbers(s, row) : f.headings > 0;
  }
  t->header = row;
  t->first = row + t->has_header;
}

// ---- Below the table ----

// A text that could be a label whose values are missing: it is one word, or occurs above.
static bool is_lone_label(const survey *s, size_t row) {
  size_t column = facts_of(s, row).first;
  return is_lone_text(s, row) && !s->is_numeric[column] &&
         (!strpbrk(csv_cell(s->sheet, row, column), " :") || recurs(s, row, column));
}

static bool is_note(const survey *s, size_t row) {
  return is_comment(s, row) || (is_lone_text(s, row) && !is_lone_label(s, row));
}

static const char *first_cell(const survey *s, size_t row) {
  return csv_cell(s->sheet, row, facts_of(s, row).first);
}

// By its first cell, or the first word of that, as in "Total (kg)".
static bool is_called_total(const survey *s, size_t row) {
  static const char *const totals[] = {
      "total",          "totals", "subtotal", "grand total", "sum",     "summe", "gesamt",
      "gesamtergebnis", "totale", "totaal",   "mean",        "average", NULL};
  const char *cell = first_cell(s, row);
  char word[16];
  snprintf(word, sizeof word, "%.*s", (int)strcspn(cell, " :"), cell);
  return csv_is_among(cell, totals) || csv_is_among(word, totals);
}

// Whether each number of the last row is the sum of its column, which shows a total in any
// language. Among few terms, or with a sum no larger than they are, that could be chance.
static bool holds_sums(const survey *s, const csv_table *t, char decimal) {
  size_t last = t->end - 1;
  bool stands_out = false;
  for (size_t column = 0; column < s->sheet->rows[last].count; column++) {
    csv_number total, term;
    if (!csv_parse_number(csv_cell(s->sheet, last, column), decimal, &total)) continue;
    double sum = 0, largest = 0;
    size_t terms = 0;
    for (size_t row = t->first; row < last; row++) {
      if (!csv_parse_number(csv_cell(s->sheet, row, column), decimal, &term) || term.is_word)
        continue;
      sum += term.real;
      largest = fmax(largest, fabs(term.real));
      terms += term.real != 0;
    }
    if (!(fabs(sum - total.real) <= SUM_TOLERANCE * fabs(sum))) return false;
    stands_out |= terms >= 3 && fabs(total.real) > largest;
  }
  return stands_out;
}

static void ask_rows(const survey *s, const csv_table *t, size_t row, const char *noun) {
  CSV_FAIL(s->request,
           "line %" PRIu32
           ", \"%.60s\", could be %s under the table; give rows = %zu to leave it out, or "
           "rows = %zu",
           line_of(s, row), first_cell(s, row), noun, row - t->first, t->end - t->first);
}

// Notes that are set apart are left out. Any other last row that is not like the rest needs `rows`.
static void find_end(const survey *s, csv_table *t) {
  int64_t wanted = s->request->options->rows;
  t->end = s->sheet->row_count;
  if (wanted >= 0) {
    t->end = t->first + (size_t)min64(wanted, (int64_t)(t->end - t->first));
    return;
  }
  for (size_t row = t->end; row-- > t->first + 1 && is_note(s, row);) {
    if (s->sheet->rows[row].follows_gap || is_comment(s, row)) t->end = row;
  }
  if (t->end - t->first < 2) return;
  size_t last = t->end - 1;
  for (size_t row = t->end - (size_t)min64((int64_t)(last - t->first), LAST_ROWS); row <= last;
       row++) {
    if (is_called_total(s, row) && (row == last || !recurs(s, row, facts_of(s, row).first))) {
      ask_rows(s, t, row, "a total");
    }
  }
  if (holds_sums(s, t, '.') || holds_sums(s, t, ',')) ask_rows(s, t, last, "a total");
  bool is_apart = s->sheet->rows[last].follows_gap && facts_of(s, last).filled == 1 && s->used > 1;
  if (is_apart || (is_lone_text(s, last) && (s->used > 2 || strchr(first_cell(s, last), ':')))) {
    ask_rows(s, t, last, "a note");
  }
}

// ---- The width ----

// One column with decimal commas needs no delimiter, so it is also two columns of integers. Only a
// header with two names, or a row that is no such number, tells them apart.
static void check_two_columns(const survey *s, const csv_table *t) {
  const csv_sheet *sheet = s->sheet;
  if (!sheet->is_guessed || sheet->delimiter != ',' || s->cells != 2 ||
      s->request->options->decimal || (t->has_header && sheet->rows[t->header].count > 1)) {
    return;
  }
  size_t example = NO_ROW;
  for (size_t row = t->first; row < t->end; row++) {
    const char *decimals = csv_cell(sheet, row, 1);
    char joined[128];
    csv_number number;
    snprintf(joined, sizeof joined, "%s,%s", csv_cell(sheet, row, 0), decimals);
    if (sheet->rows[row].count == 2 && !csv_parse_number(joined, ',', &number)) return;
    if (*decimals && example == NO_ROW) example = row;
  }
  if (example == NO_ROW) return;
  CSV_FAIL(s->request,
           "line %" PRIu32
           ", \"%.30s,%.30s\", could be one number or two; give decimal = \",\" or "
           "delimiter = \",\"",
           line_of(s, example), csv_cell(sheet, example, 0), csv_cell(sheet, example, 1));
}

// R's write.table gives the column of row names no cell in the header. Between commas, a row that
// is one cell too long is more likely a number with a comma in it.
static bool lacks_first_name(const csv_table *t) {
  const csv_sheet *s = &t->sheet;
  return t->has_header && t->first < t->end && s->delimiter != ',' &&
         csv_extent(s, t->first) == s->rows[t->header].count + 1;
}

// A row that is short or long has lost or gained a cell somewhere, so its values cannot be placed.
static void find_width(const survey *s, csv_table *t) {
  const csv_sheet *sheet = s->sheet;
  t->unnamed = lacks_first_name(t);
  size_t model = t->header, most = sheet->rows[model].count + t->unnamed;
  t->width = csv_extent(sheet, model) + t->unnamed;
  size_t wrong = NO_ROW;
  for (size_t row = t->first; row < t->end && wrong == NO_ROW; row++) {
    size_t extent = csv_extent(sheet, row);
    if (extent > most) wrong = row;
    t->width = extent > t->width ? extent : t->width;
  }
  for (size_t row = t->first; row < t->end && wrong == NO_ROW; row++) {
    if (sheet->rows[row].count < t->width) wrong = row;
  }
  if (wrong == NO_ROW) return;
  CSV_FAIL(s->request,
           "line %" PRIu32 " has %" PRIu32 " cell%s, but line %" PRIu32 " has %" PRIu32
           "; if one of them is not part of the table, give skip or rows",
           line_of(s, wrong), sheet->rows[wrong].count, sheet->rows[wrong].count == 1 ? "" : "s",
           line_of(s, model), sheet->rows[model].count);
}

bool csv_find_table(const csv_request *r, csv_table *t) {
  survey s;
  if (t->sheet.row_count == 0) {
    return CSV_FAIL(r, "it has only empty rows%s", r->options->skip > 0 ? " after skip" : "");
  }
  if (!take_survey(r, &t->sheet, &s)) return false;
  find_start(&s, t);
  find_end(&s, t);
  check_two_columns(&s, t);
  find_width(&s, t);
  return op_ok(r->op);
}

// numpy.savetxt writes its header as a comment.
const char *csv_column_name(const csv_table *t, size_t column) {
  if (!t->has_header || column < t->unnamed) return "";
  const char *name = csv_cell(&t->sheet, t->header, column - t->unnamed);
  return column == 0 && name[0] == '#' && name[1] == ' ' ? name + 2 : name;
}
