// The input is a CSV file. It is read with no options, and with a set that its bytes choose. What
// loads has codes that its labels cover, and the same values after a save.
#include <math.h>

#include "fuzz.h"

static const gk_device CPU = {GK_CPU, 0};

static void check_saved(gk_context *cx, const gk_tensor *x, const gk_csv *csv) {
  gk_csv_column *unnamed = calloc(csv->count, sizeof *unnamed);
  CHECK(unnamed);
  for (size_t i = 0; i < csv->count; i++) unnamed[i].name = "n";
  gk_csv_format format = {';', ',', csv->columns, csv->count};
  CHECK(gk_csv_save(cx, in_folder("copy"), x, &format) == GK_OK);  // which checks the codes
  format.columns = unnamed;
  CHECK(gk_csv_save(cx, in_folder("copy"), x, &format) == GK_OK);
  free(unnamed);

  gk_csv_options options = {gk_tensor_dtype(x), ';', .header = GK_CSV_HEADER, .rows = -1};
  gk_tensor *again = NULL;
  gk_csv *described;
  CHECK(gk_csv_load(cx, in_folder("copy"), CPU, &options, &again, &described) == GK_OK);
  CHECK(gk_tensor_numel(again) == gk_tensor_numel(x));
  const double *want = gk_tensor_data(x), *got = gk_tensor_data(again);
  for (int64_t i = 0; gk_tensor_dtype(x) == GK_F64 && i < gk_tensor_numel(x); i++) {
    CHECK(want[i] == got[i] || (isnan(want[i]) && isnan(got[i])));
  }
  gk_tensor_release(again);
  gk_csv_release(described);
}

static bool try_options(const gk_csv_options *options, bool counts) {
  gk_context *cx = trial_context();
  gk_tensor *x = NULL;
  gk_csv *csv;
  size_t before = refusals;
  bool loads = succeeds(gk_csv_load(cx, in_folder("file"), CPU, options, &x, &csv));
  if (!counts) refusals = before;
  if (loads) {
    CHECK(gk_tensor_shape(x)->size[1] == (int64_t)csv->count);
    if (csv->count > 0) check_saved(cx, x, csv);
    gk_tensor_release(x);
    gk_csv_release(csv);
  }
  CHECK(gk_live_bytes(cx) == 0);
  return loads;
}

// Takes one of so many choices out of `bits`.
static int draw(uint64_t *bits, int choices) {
  int choice = (int)(*bits % (uint64_t)choices);
  *bits /= (uint64_t)choices;
  return choice;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  append("file", data, size);
  gk_csv_options o = {GK_F64, .skip = -1, .rows = -1};
  loaded_values += try_options(&o, true);

  uint64_t bits = 0;
  for (size_t i = 0; i < size; i++) bits = bits * 1000003 + data[i];
  static const gk_dtype dtypes[] = {GK_F32, GK_F64, GK_I32, GK_I64};
  static const gk_csv_selector last = {NULL, -1};
  o.dtype = dtypes[draw(&bits, 4)];
  o.delimiter = ",; "[draw(&bits, 4)];
  o.decimal = ".,"[draw(&bits, 3)];
  o.header = (gk_csv_header)draw(&bits, 3);
  o.skip = draw(&bits, 3) - 1;
  o.rows = draw(&bits, 4) - 1;
  o.encoding = draw(&bits, 2) ? "windows-1252" : NULL;
  o.labels = &last;
  o.label_count = (size_t)draw(&bits, 2);
  try_options(&o, false);  // a seed need not load with these
  empty_folder();
  return 0;
}
