// Beyond what the sanitizers see: a refusal is one printable line that names the file, what loads
// is as described and well formed, it survives a save, and no tensor is left behind.
#include <ctype.h>

#include "fuzz.h"

#define SHARD_BYTES 64

size_t loaded_values, refusals;

static const gk_device CPU = {GK_CPU, 0};
static gk_context *cx;

gk_context *trial_context(void) {
  if (!cx) CHECK(gk_context_create(&cx) == GK_OK);
  return cx;
}

static void check_ok(gk_status status) {
  if (status != GK_OK) fprintf(stderr, "%s\n", gk_last_error(cx));
  CHECK(status == GK_OK);
}

bool succeeds(gk_status status) {
  if (status == GK_OK) return true;
  const char *message = gk_last_error(cx);
  if (status != GK_ERROR_FILE || !strstr(message, in_folder(""))) check_ok(status);
  for (const char *at = message; *at; at++) CHECK(!iscntrl((unsigned char)*at));
  refusals++;
  return false;
}

// ---- Values ----

static bool is_like(const gk_tensor *t, gk_dtype dtype, const gk_shape *shape) {
  const gk_shape *own = gk_tensor_shape(t);
  return gk_tensor_dtype(t) == dtype && own->rank == shape->rank &&
         memcmp(own->size, shape->size, (size_t)own->rank * sizeof *own->size) == 0;
}

static bool same_tensor(const gk_tensor *a, const gk_tensor *b) {
  return is_like(a, gk_tensor_dtype(b), gk_tensor_shape(b)) &&
         (gk_tensor_nbytes(a) == 0 ||
          memcmp(gk_tensor_data(a), gk_tensor_data(b), gk_tensor_nbytes(a)) == 0);
}

static bool same_value(gk_named_value a, gk_named_value b) {
  if (a.tensor) return b.tensor && same_tensor(a.tensor, b.tensor);
  if (a.layout) return b.layout && gk_layout_equal(a.layout, b.layout);
  return b.sparse && gk_layout_equal(gk_sparse_layout(a.sparse), gk_sparse_layout(b.sparse)) &&
         same_tensor(gk_sparse_blocks(a.sparse), gk_sparse_blocks(b.sparse));
}

static void release(gk_named_value value) {
  gk_tensor_release((gk_tensor *)value.tensor);
  gk_layout_release((gk_layout *)value.layout);
  gk_sparse_release((gk_sparse *)value.sparse);
}

// ---- Reading ----

static gk_tensor *read_tensor(gk_reader *reader, const char *name) {
  const char *stored_dtype;
  bool readable = false;
  gk_dtype dtype;
  gk_shape shape;
  gk_tensor *t = NULL, *cast = NULL;
  succeeds(gk_reader_stored_dtype(cx, reader, name, &stored_dtype, &readable));
  CHECK(succeeds(gk_reader_describe(cx, reader, name, &dtype, &shape)) == readable);
  if (!succeeds(gk_reader_read(cx, reader, name, CPU, NULL, &t))) return NULL;
  CHECK(readable && is_like(t, dtype, &shape));
  const uint8_t *bytes = gk_tensor_data(t);
  for (size_t i = 0; dtype == GK_BOOL && i < gk_tensor_nbytes(t); i++) CHECK(bytes[i] <= 1);
  check_ok(gk_reader_read(cx, reader, name, CPU, &(gk_read_options){true, GK_F16}, &cast));
  gk_tensor_release(cast);
  return t;
}

// The layout counts the elements that it says it has, and the others hold 0.
static void check_sparse(const gk_sparse *s) {
  const gk_layout *layout = gk_sparse_layout(s);
  const gk_tensor *blocks = gk_sparse_blocks(s);
  gk_tensor *indices = NULL;
  check_ok(gk_layout_indices(cx, layout, CPU, &indices));
  const int32_t(*places)[3] = gk_tensor_data(indices);
  const char *values = gk_tensor_data(blocks), zero[8] = {0};
  size_t size = gk_dtype_size(gk_tensor_dtype(blocks));
  int64_t side = gk_layout_get_shape(layout).block, present = 0;
  for (int64_t i = 0; i < gk_tensor_numel(blocks); i++) {
    const int32_t *place = places[i / side / side];
    int64_t row = place[1] * side + i / side % side, col = place[2] * side + i % side;
    bool has = gk_layout_has(layout, place[0], row, col);
    CHECK(has || memcmp(values + i * size, zero, size) == 0);
    present += has;
  }
  CHECK(present == gk_layout_elements(layout));
  gk_tensor_release(indices);
}

static bool read_value(gk_reader *reader, const char *name, gk_named_value *value) {
  gk_stored_kind kind = gk_reader_kind(reader, name);
  gk_layout *layout = NULL;
  gk_sparse *sparse = NULL;
  gk_tensor *tensor = NULL;
  if (kind == GK_STORED_LAYOUT) {
    succeeds(gk_reader_read_layout(cx, reader, name, &layout));
  } else if (kind == GK_STORED_SPARSE) {
    if (succeeds(gk_reader_read_sparse(cx, reader, name, CPU, NULL, &sparse))) check_sparse(sparse);
  } else {
    tensor = read_tensor(reader, name);
  }
  *value = (gk_named_value){name, tensor, sparse, layout};
  return tensor || sparse || layout;
}

// ---- Saving ----

// False for what a reader takes, but a writer refuses to put into a file of this name.
static bool save(const char *name, gk_reader *reader, const gk_named_value *values, size_t count) {
  if (gk_reader_is_npy(reader)) {
    if (count > 0) check_ok(gk_save_npy(cx, in_folder(name), values->tensor));
    return count > 0;
  }
  gk_save_options options = {.shard_bytes = strstr(name, ".json") ? SHARD_BYTES : 0};
  gk_npz_options packed = {.compress = count % 2};
  gk_status status = strstr(name, ".npz")
                         ? gk_save_npz(cx, in_folder(name), values, count, &packed)
                         : gk_save_safetensors(cx, in_folder(name), values, count, &options);
  const char *message = status == GK_ERROR_ARGUMENT ? gk_last_error(cx) : "";
  if (strstr(message, "two tensors are named") || strstr(message, "reserves the name") ||
      strstr(message, "not valid UTF-8") || strstr(message, "npz")) {
    return false;
  }
  check_ok(status);
  return true;
}

static void check_saved(const char *name, const gk_named_value *values, size_t count) {
  gk_reader *reader;
  check_ok(gk_reader_open(cx, in_folder(name), &reader));
  CHECK(gk_reader_count(reader) == count);
  for (size_t i = 0; i < count; i++) {
    gk_named_value again;
    CHECK(read_value(reader, values[i].name, &again) && same_value(values[i], again));
    release(again);
  }
  gk_reader_close(reader);
}

static void try_reader(const char *name, gk_reader *reader) {
  gk_named_value *values = calloc(gk_reader_count(reader) + 1, sizeof *values);
  CHECK(values);
  size_t count = 0;
  const char *item;
  for (size_t i = 0; (item = gk_reader_name(reader, i)); i++) {
    CHECK(gk_reader_has(reader, item) &&
          (i == 0 || strcmp(gk_reader_name(reader, i - 1), item) < 0));
    count += read_value(reader, item, &values[count]);
  }
  for (const char *key = NULL; (key = gk_reader_next_key(reader, key));) {
    CHECK(gk_reader_metadata(reader, key));
  }
  if (save(name, reader, values, count)) check_saved(name, values, count);
  loaded_values += count;
  while (count > 0) release(values[--count]);
  free(values);
}

// ---- Pairs of codes and scales ----

static void check_quantized(const gk_tensor *q) {
  gk_tensor *values = NULL, *again = NULL;
  gk_reader *reader;
  check_ok(gk_dequantize(cx, q, GK_BF16, &values));
  check_ok(gk_save_safetensors(cx, in_folder("pair"), &(gk_named_value){"q", q}, 1, NULL));
  check_ok(gk_reader_open_quantized(cx, in_folder("pair"), &reader));
  check_ok(gk_reader_read(cx, reader, "q", CPU, NULL, &again));
  CHECK(same_tensor(q, again));
  gk_reader_close(reader);
  gk_tensor_release(values);
  gk_tensor_release(again);
}

// A sound file may have codes without scales, so these refusals are not counted.
static void try_pairs(const char *name) {
  size_t refused = refusals;
  gk_reader *reader;
  bool is_open = succeeds(gk_reader_open_quantized(cx, in_folder(name), &reader));
  const char *item;
  for (size_t i = 0; is_open && (item = gk_reader_name(reader, i)); i++) {
    gk_tensor *t =
        gk_reader_kind(reader, item) == GK_STORED_TENSOR ? read_tensor(reader, item) : NULL;
    if (t && gk_dtype_is_quantized(gk_tensor_dtype(t))) check_quantized(t);
    gk_tensor_release(t);
  }
  gk_reader_close(reader);
  refusals = refused;
}

void try_file(const char *name) {
  trial_context();
  if (strstr(name, ".json")) {
    gk_json *tree;
    if (succeeds(gk_json_read(cx, in_folder(name), &tree))) gk_json_release(tree);
  }
  try_pairs(name);
  gk_reader *reader;
  if (succeeds(gk_reader_open(cx, in_folder(name), &reader))) try_reader(name, reader);
  gk_reader_close(reader);
  CHECK(gk_live_bytes(cx) == 0);
  empty_folder();
}
