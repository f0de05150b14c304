// A CSV text as rows of cells. libcsv does the splitting and the quotes; this file finds the
// delimiter, by splitting the first lines with each of the usual ones.
#include <csv.h>

#include "io/csv/table.h"

#define SAMPLE_LINES 200
#define CELL_BUFFER_STEP (1 << 16)

size_t csv_extent(const csv_sheet *s, size_t row) {
  size_t extent = s->rows[row].count;
  while (extent > 0 && !*csv_cell(s, row, extent - 1)) extent--;
  return extent;
}

// ---- Splitting ----

typedef struct {
  csv_sheet *sheet;
  uint32_t used, cells;  // of the store's bytes, and of the starts
  uint32_t line;         // that libcsv is reading
  csv_row row;           // under way
  bool is_quoted;        // its last cell, if that is empty
  bool has_text;         // any row so far
} splitter;

// Where spaces are the delimiter, a run of them counts once. `text` is NULL for an empty cell
// with no quotes. A formula loses the apostrophe that saving has put before it.
static void add_cell(void *text, size_t bytes, void *state) {
  splitter *s = state;
  if (!text && s->sheet->delimiter == ' ') return;
  s->sheet->starts[s->cells] = s->used;
  if (text) memcpy(s->sheet->store + s->used, text, bytes);
  s->used += (uint32_t)bytes;
  s->sheet->store[s->used++] = 0;
  const char *cell = s->sheet->store + s->sheet->starts[s->cells];
  s->sheet->starts[s->cells++] += *cell == '\'' && csv_is_formula(cell);
  s->row.count++;
  s->is_quoted = text != NULL;
}

// libcsv reports every CR and LF outside quotes, so the LF of a CRLF ends a row that starts on the
// next line. In a single column, "" is how a missing value differs from an empty row.
static void end_row(int terminator, void *state) {
  splitter *s = state;
  if (s->row.line > s->line) return;
  csv_sheet *sheet = s->sheet;
  if (s->row.count > 1 && !s->has_text) sheet->row_count = 0;  // it is no single column after all
  sheet->rows[sheet->row_count] = s->row;
  bool is_value = s->row.count == 1 && s->is_quoted &&
                  (sheet->row_count == 0 || sheet->rows[sheet->row_count - 1].count == 1);
  bool is_filled = csv_extent(sheet, sheet->row_count) > 0, is_empty = !is_value && !is_filled;
  s->has_text |= is_filled;
  sheet->row_count += !is_empty;
  s->row = (csv_row){s->cells, 0, s->line + 1, is_empty};
}

// Quoted delimiters count too, so there is room for whatever libcsv finds.
static bool allocate(const csv_request *r, csv_text text, csv_sheet *sheet) {
  int64_t lines = 0, delimiters = 0;
  for (const char *at = text.at; at < text.at + text.bytes; at++) {
    lines += *at == '\n' || (*at == '\r' && at[1] != '\n');
    delimiters += *at == sheet->delimiter;
  }
  if (lines + delimiters > MAX_CSV_CELLS) {
    return CSV_FAIL(r, "it has %" PRId64 " cells; the limit for CSV is 2^28", lines + delimiters);
  }
  sheet->starts = op_host_memory(r->op, (size_t)(lines + delimiters + 1), sizeof *sheet->starts);
  sheet->rows = op_host_memory(r->op, (size_t)lines + 1, sizeof *sheet->rows);
  return op_ok(r->op);
}

typedef struct {
  uint32_t line;  // of the row with the wrong quote, or 0
  bool is_unclosed;
} quote_fault;

// The text is whole lines. After a wrong quote, the sheet has the rows before it. libcsv gets one
// line at a time, since it does not count them.
static quote_fault split(const csv_request *r, csv_text text, csv_sheet *sheet) {
  struct csv_parser parser;
  if (!allocate(r, text, sheet) ||
      !have_memory(r->op, csv_init(&parser, CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL |
                                                CSV_EMPTY_IS_NULL) == 0)) {
    return (quote_fault){0};
  }
  csv_set_delim(&parser, (unsigned char)sheet->delimiter);
  csv_set_blk_size(&parser, CELL_BUFFER_STEP);
  splitter s = {sheet, .line = text.line, .row.line = text.line};
  bool is_sound = true;
  while (is_sound && text.bytes > 0) {
    const char *line = text.at;
    s.line = text.line;
    size_t bytes = csv_take_line(&text);
    is_sound = csv_parse(&parser, line, bytes, add_cell, end_row, &s) == bytes;
  }
  bool is_unclosed = is_sound && csv_fini(&parser, add_cell, end_row, &s) != 0;
  have_memory(r->op, csv_error(&parser) == CSV_SUCCESS || csv_error(&parser) == CSV_EPARSE);
  csv_free(&parser);
  return (quote_fault){is_sound && !is_unclosed ? 0 : s.row.line, is_unclosed};
}

// ---- The delimiter ----

// The commonest number of cells in a row, of those from 2 on; or 0.
static size_t usual_width(const csv_sheet *s) {
  size_t width = 0, most = 0;
  for (size_t row = 0; row < s->row_count; row++) {
    size_t count = s->rows[row].count, alike = 0;
    for (size_t i = 0; i < s->row_count; i++) alike += s->rows[i].count == count;
    if (count < 2 || alike < most) continue;
    most = alike;
    width = count;
  }
  return width;
}

// The right delimiter gives rows of one width, and leaves the numbers whole: "1,5;2,5" has six
// bytes in numbers under the semicolon, and two under the comma. 0 if it does not divide the text.
static size_t score(const gk_csv_options *o, const csv_sheet *s) {
  size_t width = usual_width(s), points = 0;
  bool has_quoted_comma = false;
  for (size_t row = 0; row < s->row_count; row++) {
    if (s->rows[row].count != width) continue;
    points++;
    for (size_t column = 0; column < width; column++) {
      const char *cell = csv_cell(s, row, column);
      csv_number number;
      if (csv_is_number(o, cell, &number)) points += strlen(cell);
      has_quoted_comma |= strchr(cell, ',') != NULL;
    }
  }
  bool is_decimal = s->delimiter == o->decimal && width == 2 && !has_quoted_comma;
  return is_decimal ? 0 : points;
}

// Whether spaces divide the last row into numbers, as numpy.savetxt does, or lie between quoted
// cells, as in R's write.table.
static bool is_spaced(const csv_request *r, csv_text sample, char *store) {
  csv_sheet whole = {'\t', .store = store}, spaced = {' ', .store = store};
  csv_number number;
  if (split(r, sample, &whole).line) {
    return !split(r, sample, &spaced).line && spaced.row_count > 0 &&
           spaced.rows[spaced.row_count - 1].count > 1;
  }
  if (whole.row_count == 0 ||
      csv_is_number(r->options, csv_cell(&whole, whole.row_count - 1, 0), &number)) {
    return false;
  }
  split(r, sample, &spaced);
  size_t last = spaced.row_count - 1, count = spaced.row_count ? spaced.rows[last].count : 0;
  for (size_t column = 0; column < count; column++) {
    if (!csv_is_number(r->options, csv_cell(&spaced, last, column), &number)) return false;
  }
  return count > 1;
}

static const char *delimiter_text(const char *delimiter) {
  return *delimiter == '\t' ? "\\t" : delimiter;
}

static char guess_delimiter(const csv_request *r, csv_text text, char *store) {
  static const char *const usual[] = {",", ";", "\t", "|"};
  csv_text sample = text;
  for (int i = 0; i < SAMPLE_LINES && text.bytes > 0; i++) csv_take_line(&text);
  sample.bytes -= text.bytes;
  const char *best = NULL, *rival = NULL;
  size_t most = 0;
  for (size_t i = 0; i < sizeof usual / sizeof *usual; i++) {
    csv_sheet sheet = {*usual[i], .store = store};
    if (!memchr(sample.at, sheet.delimiter, sample.bytes)) continue;
    if (!split(r, sample, &sheet).line && sheet.row_count == 0) return sheet.delimiter;  // ";;;"
    size_t points = score(r->options, &sheet);
    if (points == 0 || points < most) continue;
    rival = points == most ? best : NULL;
    best = usual[i];
    most = points;
  }
  if (rival) {
    CSV_FAIL(r, "its cells could be divided in two ways; give delimiter = \"%s\" or \"%s\"",
             delimiter_text(rival), delimiter_text(best));
  }
  if (best) return *best;
  if (is_spaced(r, sample, store)) return ' ';
  return r->options->decimal == ',' ? ';' : ',';
}

// Takes off a first line such as "sep=;", which names the delimiter for Excel. 0 if there is none.
static char take_named_delimiter(csv_text *text) {
  const char *at = text->at + (*text->at == '"');
  char start[] = "....";
  memcpy(start, at, strnlen(at, strlen(start)));
  if (!csv_is_among(start, (const char *const[]){"sep=", NULL})) return 0;
  char delimiter = at[strlen(start)];
  if (!delimiter || !strchr(",;\t|: ", delimiter)) return 0;
  csv_take_line(text);
  return delimiter;
}

bool csv_split(const csv_request *r, csv_text text, char *store, csv_sheet *sheet) {
  const gk_csv_options *o = r->options;
  char named = take_named_delimiter(&text);
  while (text.line <= o->skip && text.bytes > 0) csv_take_line(&text);
  *sheet = (csv_sheet){o->delimiter ? o->delimiter : named, .store = store};
  sheet->is_guessed = !sheet->delimiter;
  if (sheet->is_guessed) sheet->delimiter = guess_delimiter(r, text, store);
  quote_fault fault = split(r, text, sheet);
  if (fault.line) {
    return CSV_FAIL(r, "line %" PRIu32 " has a quote that %s%s", fault.line,
                    fault.is_unclosed
                        ? "is never closed"
                        : "neither starts nor ends a cell; inside a quoted cell, write it twice",
                    sheet->row_count < 2 ? ". If the table starts below it, give skip" : "");
  }
  for (size_t i = 0; i < sheet->row_count; i++) {
    const csv_row *row = &sheet->rows[i];
    if (row->count <= MAX_CSV_COLUMNS) continue;
    return CSV_FAIL(r, "line %" PRIu32 " has %" PRIu32 " cells; the limit for CSV is 2^20 columns",
                    row->line, row->count);
  }
  return op_ok(r->op);
}
