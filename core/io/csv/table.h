// Reading a CSV file, in steps that each have a file:
//
//   text.c     bytes to UTF-8
//   sheet.c    the delimiter, and the text as rows of cells, by way of libcsv
//   outline.c  which rows are a title, the header, the table and notes
//   columns.c  which columns hold numbers and which labels, and the decimal mark
//   load.c     the tensor
//
// cell.c reads one cell, and save.c writes a table. No step guesses where a wrong guess would
// change a number: it fails, with the line and the option that settles the matter. Nothing here
// depends on the C locale.
#ifndef GK_IO_CSV_TABLE_H
#define GK_IO_CSV_TABLE_H

#include "io/formats.h"

// As UTF-8, a file of this size takes at most three times as much, so offsets fit 32 bits.
#define MAX_CSV_BYTES ((int64_t)1 << 30)
#define MAX_CSV_CELLS ((int64_t)1 << 28)
#define MAX_CSV_COLUMNS (1 << 20)

typedef struct {
  op_frame *op;
  const char *path;
  const gk_csv_options *options;
} csv_request;

#define CSV_FAIL(r, ...) file_fail((r)->op, (r)->path, __VA_ARGS__)

// ---- text.c ----

typedef struct {
  const char *at;  // with a closing zero, and no other
  size_t bytes;
  uint32_t line;  // the number of its first line in the file
} csv_text;

// The file as UTF-8, without a byte order mark, until op_end.
bool csv_read_text(const csv_request *r, csv_text *text);

// Takes the first line off the text, and gives its length with its end: LF, CR or both.
size_t csv_take_line(csv_text *text);

// ---- cell.c ----

typedef struct {
  double real;
  int64_t integer;  // if `is_exact`
  bool is_whole;    // it is written with no fraction, exponent or percent sign
  bool is_exact;    // it is whole, and fits i64
  bool is_word;     // such as "inf" or "TRUE"
  bool has_space;   // a plain one, between its thousands
} csv_number;

// False if the text is no number under this decimal mark. The other mark may separate thousands.
bool csv_parse_number(const char *text, char decimal, csv_number *number);

// The same under the mark that was given or, without one, under either.
bool csv_is_number(const gk_csv_options *o, const char *text, csv_number *number);

// Empty, or a word for no value, such as "NA".
bool csv_is_missing(const gk_csv_options *o, const char *text);

// Whether a text that is no number still has a quantity in it, as "12 kg" or a date has. Its code
// as a label would pass for that quantity.
bool csv_resembles_number(const char *text);

// Whether a spreadsheet would run the text, but for any apostrophes at its start.
bool csv_is_formula(const char *text);

// Whether the text is one of the words, which are in lower case, in any case of its ASCII letters.
bool csv_is_among(const char *text, const char *const *words);

// ---- sheet.c ----

typedef struct {
  uint32_t first, count;  // its cells, in the sheet's `starts`
  uint32_t line;          // where it starts in the file
  bool follows_gap;       // of empty rows, which the sheet leaves out
} csv_row;

typedef struct {
  char delimiter;
  bool is_guessed;   // the delimiter
  char *store;       // the cells, each with a closing zero
  uint32_t *starts;  // of the cells in `store`
  csv_row *rows;
  size_t row_count;
} csv_sheet;

// `store` has room for the text's bytes and one more. The rest of the sheet lives until op_end.
bool csv_split(const csv_request *r, csv_text text, char *store, csv_sheet *sheet);

// "" past the row's end.
static inline const char *csv_cell(const csv_sheet *s, size_t row, size_t column) {
  const csv_row *r = &s->rows[row];
  return column < r->count ? s->store + s->starts[r->first + column] : "";
}

// The number of a row's cells up to the last one that is not empty.
size_t csv_extent(const csv_sheet *s, size_t row);

// ---- outline.c ----

typedef struct {
  csv_sheet sheet;
  bool has_header;
  size_t header;      // its row
  size_t unnamed;     // 1 if the header has no cell for the first column, as R writes it; else 0
  size_t first, end;  // the rows of values
  size_t width;       // every one of them has at least so many cells, and any more are empty
} csv_table;

// Fills in all but the sheet.
bool csv_find_table(const csv_request *r, csv_table *t);

// "" if the column has none.
const char *csv_column_name(const csv_table *t, size_t column);

// ---- columns.c ----

typedef struct {
  size_t position;
  bool is_labels;
  bool is_whole;  // all its numbers are, so rounding one would be a mistake
  char decimal;
} csv_column;

// The columns to load, in order, until op_end.
csv_column *csv_choose_columns(const csv_request *r, const csv_table *t, size_t *count);

// Fails with the place of a cell and its text, which the cause follows.
bool csv_fail_at(const csv_request *r, const csv_table *t, size_t row, size_t column,
                 const char *format, ...) PRINTF_LIKE(5);

#endif
