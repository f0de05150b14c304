// The entry point for reading CSV, and its last step: the chosen columns become one matrix.
#include <math.h>
#include <stdlib.h>

#include "io/csv/table.h"

#define CSV_TYPES (TYPE(GK_F32) | TYPE(GK_F64) | TYPE(GK_I32) | TYPE(GK_I64))

void gk_csv_release(gk_csv *csv) {
  if (!csv) return;
  for (size_t i = 0; i < csv->count; i++) free(csv->columns[i].labels);
  free(csv->columns);
  free(csv->store);
  free(csv->lines);
  free(csv);
}

// ---- Labels ----

// "NA" can be a label, such as North America, so only the caller's own words mean that one is
// missing.
static bool is_missing_label(const gk_csv_options *o, const char *cell) {
  return o->missing ? csv_is_missing(o, cell) : !*cell;
}

// `scratch` has room for a pointer to each row.
static bool list_labels(const csv_request *r, const csv_table *t, size_t column,
                        const char **scratch, gk_csv_column *out) {
  size_t count = 0, distinct = 0;
  for (size_t row = t->first; row < t->end; row++) {
    const char *cell = csv_cell(&t->sheet, row, column);
    if (!is_missing_label(r->options, cell)) scratch[count++] = cell;
  }
  qsort(scratch, count, sizeof *scratch, compare_names);
  for (size_t i = 0; i < count; i++) {
    if (i == 0 || strcmp(scratch[i], scratch[distinct - 1]) != 0) scratch[distinct++] = scratch[i];
  }
  out->labels = calloc(distinct + 1, sizeof *out->labels);
  if (!have_memory(r->op, out->labels)) return false;
  memcpy(out->labels, scratch, distinct * sizeof *scratch);
  out->label_count = distinct;
  return true;
}

static bool describe_columns(const csv_request *r, const csv_table *t, const csv_column *chosen,
                             size_t count, gk_csv *out) {
  const char **scratch = op_host_memory(r->op, t->end - t->first, sizeof *scratch);
  out->columns = calloc(count + 1, sizeof *out->columns);
  if (!have_memory(r->op, out->columns) || !scratch) return false;
  for (const csv_column *c = chosen; c < chosen + count; c++) {
    gk_csv_column *described = &out->columns[out->count++];
    described->name = t->has_header ? csv_column_name(t, c->position) : NULL;
    described->position = (int64_t)c->position + 1;
    if (c->is_labels && !list_labels(r, t, c->position, scratch, described)) return false;
  }
  return true;
}

// ---- Values ----

static csv_number cell_value(const gk_csv_options *o, const csv_column *c,
                             const gk_csv_column *described, const char *cell) {
  csv_number number = {NAN, .is_word = true};
  if (described->labels && !is_missing_label(o, cell)) {
    const char **label =
        bsearch(&cell, described->labels, described->label_count, sizeof cell, compare_names);
    int64_t code = label - described->labels;
    number = (csv_number){(double)code, code, .is_whole = true, .is_exact = true};
  } else if (!c->is_labels && !csv_is_missing(o, cell)) {
    csv_parse_number(cell, c->decimal, &number);
  }
  return number;
}

static bool holds_integer(double real, int64_t integer) {
  return real < 0x1p63 && (int64_t)real == integer;
}

// Both give NULL, or the reason why the dtype cannot hold the number.
static const char *set_float(gk_tensor *x, int64_t at, csv_number n, bool must_be_exact) {
  double stored = x->dtype == GK_F32 ? (float)n.real : n.real;
  if (must_be_exact && n.is_whole && !(n.is_exact && holds_integer(stored, n.integer))) {
    if (!n.is_exact) return "is an integer past 64 bits; list the column in labels";
    return holds_integer(n.real, n.integer)
               ? "is an integer that f32 would round; give dtype = \"f64\""
               : "is an integer that a float would round; give dtype = \"i64\", or list the column "
                 "in labels";
  }
  if (isinf(stored) && !n.is_word) {
    return isinf(n.real) ? "is too large for f64" : "is too large for f32; give dtype = \"f64\"";
  }
  if (x->dtype == GK_F32) ((float *)x->data)[at] = (float)stored;
  if (x->dtype == GK_F64) ((double *)x->data)[at] = stored;
  return NULL;
}

// pandas writes "3.0" for an integer in a column of floats.
static const char *set_integer(gk_tensor *x, int64_t at, csv_number n) {
  if (isnan(n.real)) return "is a missing value, which only a float dtype can hold";
  if (!n.is_exact) {
    if (fabs(n.real) >= 0x1p53) return "is too large to be an exact i64";
    if (n.real != floor(n.real)) return "is not an integer; give a float dtype";
    n.integer = (int64_t)n.real;
  }
  if (x->dtype == GK_I32 && n.integer != (int32_t)n.integer) {
    return "is too large for i32; give dtype = \"i64\"";
  }
  if (x->dtype == GK_I32) ((int32_t *)x->data)[at] = (int32_t)n.integer;
  if (x->dtype == GK_I64) ((int64_t *)x->data)[at] = n.integer;
  return NULL;
}

static bool fill(const csv_request *r, const csv_table *t, const csv_column *chosen,
                 const gk_csv *csv, gk_tensor *x) {
  int64_t at = 0;
  for (size_t row = t->first; row < t->end; row++) {
    for (size_t i = 0; i < csv->count; i++, at++) {
      const csv_column *c = &chosen[i];
      const char *cell = csv_cell(&t->sheet, row, c->position);
      csv_number n = cell_value(r->options, c, &csv->columns[i], cell);
      const char *problem = dtype_is_real(x->dtype)
                                ? set_float(x, at, n, c->is_whole || c->is_labels)
                                : set_integer(x, at, n);
      if (problem) return csv_fail_at(r, t, row, c->position, "%s", problem);
    }
  }
  return true;
}

static gk_tensor *read_matrix(const csv_request *r, gk_csv *csv) {
  csv_text text;
  if (!csv_read_text(r, &text)) return NULL;
  csv->store = malloc(text.bytes + 1);
  csv_table t = {0};
  if (!have_memory(r->op, csv->store) || !csv_split(r, text, csv->store, &t.sheet) ||
      !csv_find_table(r, &t)) {
    return NULL;
  }
  size_t count = 0;
  const csv_column *chosen = csv_choose_columns(r, &t, &count);
  if (!chosen || !describe_columns(r, &t, chosen, count, csv)) return NULL;
  csv->lines = calloc(t.end - t.first + 1, sizeof *csv->lines);
  if (!have_memory(r->op, csv->lines)) return NULL;
  for (size_t row = t.first; row < t.end; row++) csv->lines[row - t.first] = t.sheet.rows[row].line;
  gk_shape shape = SHAPE((int64_t)(t.end - t.first), (int64_t)count);
  gk_tensor *x = op_temporary(r->op, r->options->dtype, shape);
  return x && fill(r, &t, chosen, csv, x) ? x : NULL;
}

gk_status gk_csv_load(gk_context *cx, const char *path, gk_device device,
                      const gk_csv_options *options, gk_tensor **values, gk_csv **out) {
  op_frame op = op_begin(cx, "csv.load");
  gk_csv *csv = calloc(1, sizeof *csv);
  if (have_memory(&op, csv) && OP_REQUIRE(&op, path && *path, "the path is empty") &&
      op_dtype(&op, "dtype", options->dtype, CSV_TYPES) &&
      op_check(&op, refuse_capture(cx, "reading a file")) &&
      op_device(&op, (gk_device){GK_CPU, 0})) {
    const gk_tensor *x = read_matrix(&(csv_request){&op, path, options}, csv);
    if (x) op_check(&op, gk_to(cx, x, device, x->dtype, values));
  }
  if (!op_ok(&op)) gk_csv_release(csv);
  *out = op_ok(&op) ? csv : NULL;
  return op_end(&op);
}
