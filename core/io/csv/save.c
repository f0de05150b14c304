// Writing a matrix as CSV. Every number has the digits to load as the same value.
#include <csv.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "io/csv/table.h"

#define BUFFER_BYTES (1 << 16)
#define NUMBER_BYTES 40

typedef struct {
  op_frame *op;
  const gk_csv_format *format;
  output_file file;
  char *buffer;
  size_t used;
  int64_t total;
  bool is_one_column;  // where a bare decimal comma would pass for the delimiter
} csv_writer;

static void flush(csv_writer *w) {
  output_write(w->op, &w->file, w->buffer, w->used);
  w->used = 0;
}

static void put(csv_writer *w, const char *text, size_t bytes) {
  w->total += (int64_t)bytes;
  if (!FILE_REQUIRE(w->op, w->file.path, w->total <= MAX_CSV_BYTES,
                    "it would pass the limit for CSV, 1 GiB")) {
    return;
  }
  if (w->used + bytes > BUFFER_BYTES) flush(w);
  if (bytes > BUFFER_BYTES) {
    output_write(w->op, &w->file, text, bytes);
  } else {
    memcpy(w->buffer + w->used, text, bytes);
    w->used += bytes;
  }
}

// Quotes keep whatever the text holds, its outer spaces too. They do not stop a spreadsheet from
// running a formula, but an apostrophe before it does.
static void put_quoted(csv_writer *w, const char *text) {
  size_t bytes = csv_write(NULL, 0, text, strlen(text));
  char *quoted = malloc(bytes);
  if (have_memory(w->op, quoted)) {
    csv_write(quoted, bytes, text, strlen(text));
    put(w, "\"'", csv_is_formula(text) ? 2 : 1);
    put(w, quoted + 1, bytes - 1);
  }
  free(quoted);
}

// The fewest digits that give the value back, as f32 unless it is f64. Exactly three decimals get a
// fourth, since "1.500" could be read as thousands.
static void put_float(csv_writer *w, double value, bool is_wide) {
  char text[NUMBER_BYTES];
  if (isnan(value)) {
    put(w, "NaN", strlen("NaN"));
    return;
  }
  for (int digits = is_wide ? 15 : 6; digits <= 17; digits++) {
    snprintf(text, sizeof text - 2, "%.*g", digits, value);
    double again = strtod(text, NULL);
    if ((is_wide ? again : (float)again) == value) break;
  }
  char *point = strchr(text, '.');
  bool is_doubtful = point && strlen(point) == 4 && text[*text == '-'] != '0';
  if (point) *point = w->format->decimal;
  bool needs_quotes = point && *point == ',' && (w->format->delimiter == ',' || w->is_one_column);
  if (is_doubtful) memcpy(text + strlen(text), "0", 2);
  needs_quotes ? put_quoted(w, text) : put(w, text, strlen(text));
}

// `wide` is f64 or i64, on the host.
static void put_value(csv_writer *w, const gk_tensor *wide, gk_dtype dtype, int64_t at) {
  int64_t width = wide->shape.size[1];
  const gk_csv_column *column = w->format->columns ? &w->format->columns[at % width] : NULL;
  bool is_real = wide->dtype == GK_F64;
  int64_t integer = is_real ? 0 : ((const int64_t *)wide->data)[at];
  double real = is_real ? ((const double *)wide->data)[at] : (double)integer;
  char text[NUMBER_BYTES];
  if (column && column->labels) {
    bool is_code = real >= 0 && real < (double)column->label_count && real == floor(real);
    if (OP_REQUIRE(w->op, is_code || isnan(real),
                   "x[%" PRId64 "][%" PRId64 "] is %g, but its column has %zu labels, with codes "
                   "from 0",
                   at / width + 1, at % width + 1, real, column->label_count)) {
      put_quoted(w, is_code ? column->labels[(size_t)real] : "");
    }
  } else if (!is_real || (real == floor(real) && fabs(real) < 0x1p53 && real != 0)) {
    put(w, text,
        (size_t)snprintf(text, sizeof text, "%" PRId64, is_real ? (int64_t)real : integer));
  } else {
    put_float(w, real, dtype == GK_F64);
  }
}

static void put_table(csv_writer *w, const gk_tensor *wide, gk_dtype dtype) {
  const gk_csv_format *f = w->format;
  int64_t width = wide->shape.size[1];
  bool has_header = false;
  for (int64_t i = 0; f->columns && i < width; i++) has_header |= f->columns[i].name != NULL;
  for (int64_t at = has_header ? -width : 0; at < gk_tensor_numel(wide) && op_ok(w->op); at++) {
    const char *name = at < 0 ? f->columns[at + width].name : NULL;
    at < 0 ? put_quoted(w, name ? name : "") : put_value(w, wide, dtype, at);
    put(w, (at + 1) % width == 0 ? "\n" : &f->delimiter, 1);
  }
  flush(w);
}

// A vector is one column. NULL after a failure.
static const gk_tensor *host_matrix(op_frame *op, const gk_tensor *x, const gk_csv_format *f) {
  if (!op_input(op, "x", x, ALL_TYPES) ||
      !OP_REQUIRE(op, x->shape.rank == 1 || x->shape.rank == 2,
                  "x must have 1 or 2 axes, got shape %s", SHAPE_TEXT(x->shape))) {
    return NULL;
  }
  gk_shape shape = SHAPE(x->shape.size[0], x->shape.rank == 2 ? x->shape.size[1] : 1);
  int64_t width = shape.size[1];
  gk_tensor *wide = NULL;
  if (OP_REQUIRE(op, width >= 1 && width <= MAX_CSV_COLUMNS && shape_numel(shape) <= MAX_CSV_CELLS,
                 "x has shape %s; CSV holds from 1 to 2^20 columns, and at most 2^28 cells",
                 SHAPE_TEXT(x->shape)) &&
      OP_REQUIRE(op, !f->columns || (int64_t)f->column_count == width,
                 "columns has %zu entries, but x has shape %s", f->column_count,
                 SHAPE_TEXT(x->shape)) &&
      settle(op)) {
    gk_dtype dtype = dtype_is_real(x->dtype) ? GK_F64 : GK_I64;
    gk_tensor *host = NULL;
    op_check(op, gk_to(op->cx, x, (gk_device){GK_CPU, 0}, dtype, &host));
    if (op_ok(op)) op_check(op, gk_contiguous(op->cx, host, &wide));
    gk_tensor_release(host);
  }
  return op_view(op, op_adopt(op, wide), 0, shape, NULL);
}

gk_status gk_csv_save(gk_context *cx, const char *path, const gk_tensor *x,
                      const gk_csv_format *format) {
  op_frame op = op_begin(cx, "csv.save");
  if (!check_path(&op, path) || !check_ending(&op, path, GK_FORMAT_CSV)) return op_end(&op);
  const gk_tensor *wide = host_matrix(&op, x, format);
  locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);  // for this thread's printf and strtod
  char *buffer = op_host_memory(&op, BUFFER_BYTES, 1);
  if (have_memory(&op, plain) && wide) {
    locale_t own = uselocale(plain);
    csv_writer w = {&op, format, output_begin(&op, path), buffer,
                    .is_one_column = wide->shape.size[1] == 1};
    put_table(&w, wide, x->dtype);
    output_end(&op, &w.file);
    uselocale(own);
  }
  if (plain) freelocale(plain);
  return op_end(&op);
}
