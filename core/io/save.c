// The entry points for saving: they check everything that they can before a file is touched.
#include <errno.h>
#include <stdlib.h>

#include "io/archive.h"
#include "io/quantized.h"
#include "io/sparse.h"

#define DEFAULT_SHARD_BYTES INT64_C(5000000000)
#define MAX_NPZ_BYTES 2000000000  // leaves room under MAX_ARCHIVE_BYTES for what deflating can add
#define NPZ_ENTRY_BYTES 384       // more than an array's headers take, apart from its name
#define SHORTEST_HEADER 8         // is_npy also takes a file that ends inside its first bytes

bool check_path(op_frame *op, const char *path) {
  return OP_REQUIRE(op, path && *path, "the path is empty") &&
         FILE_REQUIRE(op, path, *path_name(path), "it names a folder, not a file");
}

bool settle(op_frame *op) {
  return op_ok(op) && op_check(op, refuse_capture(op->cx, op->name)) &&
         op_check(op, gk_sync(op->cx));
}

// A file that already has the format may be replaced whatever its name, so that a run can go on
// from a checkpoint that release 0.1 wrote as "run.pt".
static bool check_name(op_frame *op, const char *path, gk_file_format format) {
  op_frame look = op_begin(op->cx, op->name);  // whose failures are not the save's
  input_file in = {0};
  bool has_format = path_exists(path) && input_open(&look, path, &in) &&
                    in.size > SHORTEST_HEADER &&
                    (format == GK_FORMAT_NPY ? is_npy : is_safetensors)(&look, &in);
  input_close(&in);
  return (op_end(&look) == GK_OK && has_format) || check_ending(op, path, format);
}

static bool check_npy(op_frame *op, const char *path, const gk_tensor *t) {
  return check_path(op, path) && OP_REQUIRE(op, t, "the tensor is missing") &&
         OP_REQUIRE(op, !dtype_is_quantized(t->dtype),
                    "the tensor is quantised (%s), which npy cannot hold; dequantize it, or save "
                    "it by name in a .safetensors file",
                    gk_dtype_name(t->dtype)) &&
         OP_REQUIRE(op, !ends_with(path, SAFETENSORS_SUFFIX) && !ends_with(path, ".json"),
                    "%.400s needs a table of named tensors; one tensor goes in an .npy file",
                    path) &&
         check_name(op, path, GK_FORMAT_NPY);
}

gk_status gk_save_npy(gk_context *cx, const char *path, const gk_tensor *t) {
  op_frame op = op_begin(cx, "save");
  if (check_npy(&op, path, t) && settle(&op)) write_npy(&op, path, t);
  return op_end(&op);
}

gk_status gk_check_save_npy(gk_context *cx, const char *path, const gk_tensor *t) {
  op_frame op = op_begin(cx, "save");
  if (check_npy(&op, path, t)) output_try(&op, path, npy_data_bytes(t));
  return op_end(&op);
}

static bool check_text(op_frame *op, const char *what, const char *text) {
  json_t *string = json_string(text);
  bool is_valid = string != NULL;
  json_decref(string);
  return OP_REQUIRE(op, text, "%s is missing", what) &&
         OP_REQUIRE(op, is_valid, "%s is not valid UTF-8: \"%.200s\"", what, text);
}

static bool check_entry(op_frame *op, const gk_metadata_entry *entry) {
  return check_text(op, "a metadata key", entry->key) &&
         check_text(op, "a metadata value", entry->value) &&
         OP_REQUIRE(op, !form_owner(entry->key),
                    "metadata keys that start with " FORM_PREFIX " are reserved, got \"%.200s\"",
                    entry->key);
}

// The keys are sorted, for the same reason as the tensors below.
static json_t *make_metadata(op_frame *op, const gk_save_options *options) {
  json_t *metadata = json_object();
  size_t count = options->metadata_count;
  gk_metadata_entry *entries = op_host_memory(op, count, sizeof *entries);
  for (size_t i = 0; entries && i < count && check_entry(op, &options->metadata[i]); i++) {
    entries[i] = options->metadata[i];
  }
  if (!have_memory(op, metadata) || !entries) return metadata;
  qsort(entries, count, sizeof *entries, compare_names);
  for (const gk_metadata_entry *entry = entries; entry < entries + count; entry++) {
    if (OP_REQUIRE(op, !json_object_get(metadata, entry->key),
                   "the metadata has the key \"%.200s\" twice", entry->key)) {
      set_member(op, metadata, entry->key, json_string(entry->value));
    }
  }
  return metadata;
}

static bool check_item(op_frame *op, const gk_named_value *item) {
  int values = !!item->tensor + !!item->sparse + !!item->layout;
  return check_text(op, "a tensor's name", item->name) &&
         OP_REQUIRE(op, values > 0, "tensor \"%.200s\" is missing", item->name) &&
         OP_REQUIRE(op, values == 1, "\"%.200s\" has %d values, not one", item->name, values);
}

// The items start with their names. The file's bytes must not depend on their order.
static bool sort_distinct(op_frame *op, void *items, size_t count, size_t size) {
  if (!items || !op_ok(op)) return false;
  qsort(items, count, size, compare_names);
  for (const char *item = items; count > 1; count--, item += size) {
    if (compare_names(item, item + size) != 0) continue;
    return op_fail(op, GK_ERROR_ARGUMENT, "two tensors are named \"%.200s\"",
                   *(const char *const *)item);
  }
  return true;
}

static gk_named_value *sorted_copy(op_frame *op, const gk_named_value *tensors, size_t count) {
  gk_named_value *copy = op_host_memory(op, count, sizeof *copy);
  for (size_t i = 0; copy && i < count && check_item(op, &tensors[i]); i++) copy[i] = tensors[i];
  return sort_distinct(op, copy, count, sizeof *copy) ? copy : NULL;
}

// Fails if a part of this quantised tensor would take the name of another value.
static void check_pair_names(op_frame *op, const gk_named_value *item, const gk_named_value *sorted,
                             size_t count) {
  pair_suffixes suffix = suffixes_of(item->tensor->dtype);
  for (int i = *suffix.codes ? 0 : 1; i < 2; i++) {
    const char *part = op_format(op, "%s%s", item->name, i ? suffix.scales : suffix.codes);
    OP_REQUIRE(op, !bsearch(&part, sorted, count, sizeof *sorted, compare_names),
               "two tensors are named \"%.200s\": the quantised \"%.200s\" keeps its %s there",
               part, item->name, i ? "scales" : "codes");
  }
}

// Every name must be distinct: those that were given, and those of the parts.
static file_contents plain_contents(op_frame *op, const gk_named_value *tensors, size_t count,
                                    const gk_save_options *options) {
  const gk_named_value *sorted = sorted_copy(op, tensors, count);
  file_contents contents = {.metadata = make_metadata(op, options)};
  for (size_t i = 0; sorted && i < count; i++) {
    OP_REQUIRE(op, strcmp(sorted[i].name, METADATA_KEY) != 0,
               "the format reserves the name " METADATA_KEY);
    if (tensor_quantized(sorted[i].tensor).format) check_pair_names(op, &sorted[i], sorted, count);
  }
  split_into_parts(op, sorted, count, &contents);
  sort_distinct(op, contents.tensors, contents.count, sizeof *contents.tensors);
  for (size_t i = 0; i < count && op_ok(op); i++) {
    if (tensors[i].tensor && tensors[i].tensor->dtype != GK_MXFP4) continue;
    if (bsearch(&tensors[i], contents.tensors, contents.count, sizeof(file_item), compare_names)) {
      op_fail(op, GK_ERROR_ARGUMENT, "two tensors are named \"%.200s\"", tensors[i].name);
    }
  }
  return contents;
}

static void mark_e4m3_codes(op_frame *op, file_contents contents) {
  for (size_t i = 0; i < contents.count && op_ok(op); i++) {
    file_item *item = &contents.tensors[i];
    if (item->tensor->dtype != GK_U8) continue;
    const char *scales = op_format(op, "%s%s", item->name, suffixes_of(GK_FP8).scales);
    if (scales && bsearch(&scales, contents.tensors, contents.count, sizeof *item, compare_names)) {
      item->holds = HOLDS_E4M3;
    }
  }
}

static bool check_destination(op_frame *op, const char *path, int64_t shard_bytes) {
  return check_path(op, path) &&
         OP_REQUIRE(op, !ends_with(path, NPY_SUFFIX),
                    "%.400s cannot hold named tensors; they go in a .safetensors or .npz file",
                    path) &&
         OP_REQUIRE(op, shard_bytes >= 0, "shard_bytes must be positive, got %" PRId64,
                    shard_bytes) &&
         OP_REQUIRE(
             op, ends_with(path, INDEX_SUFFIX) || !(shard_bytes || ends_with(path, ".json")),
             "the path of shards is that of their index, such as model.safetensors" INDEX_SUFFIX
             ", not %.400s",
             path) &&
         (ends_with(path, INDEX_SUFFIX) || check_name(op, path, GK_FORMAT_SAFETENSORS));
}

static bool save_safetensors(op_frame *op, const char *path, const gk_named_value *tensors,
                             size_t count, const gk_save_options *options,
                             const gk_tensor_source *source) {
  if (!check_destination(op, path, options->shard_bytes)) return false;
  file_contents contents = plain_contents(op, tensors, count, options);
  contents.source = source;
  if (source) mark_e4m3_codes(op, contents);
  bool is_sharded = ends_with(path, INDEX_SUFFIX);
  output_file turn = {.descriptor = -1};
  if (settle(op)) {
    // Two saves at once would choose the same names, and mix their shards.
    if (is_sharded) turn = output_take_turn(op, path);
    remove_killed_saves(op, path);
  }
  int64_t shard_bytes = options->shard_bytes ? options->shard_bytes : DEFAULT_SHARD_BYTES;
  if (is_sharded ? write_shards(op, path, contents, shard_bytes)
                 : write_safetensors(op, path, contents)) {
    make_latest_version(op->cx, path);
  }
  output_discard(&turn);
  json_decref(contents.metadata);
  return op_ok(op);
}

gk_status gk_save_safetensors_sized(gk_context *cx, const char *path, const gk_named_value *tensors,
                                    size_t count, const gk_save_options *options,
                                    size_t options_size) {
  op_frame op = op_begin(cx, "save");
  gk_save_options given = OP_OPTIONS(&op, gk_save_options, options, options_size);
  save_safetensors(&op, path, tensors, count, &given, NULL);
  return op_end(&op);
}

gk_status gk_save_checkpoint(gk_context *cx, const char *path, const gk_named_value *tensors,
                             size_t count, const gk_save_options *options,
                             const gk_tensor_source *source) {
  op_frame op = op_begin(cx, "save");
  if (save_safetensors(&op, path, tensors, count, options, source))
    remove_other_versions(&op, path);
  return op_end(&op);
}

gk_status gk_check_save_safetensors(gk_context *cx, const char *path, const gk_named_value *tensors,
                                    size_t count, const gk_save_options *options) {
  op_frame op = op_begin(cx, "save");
  if (!check_destination(&op, path, options->shard_bytes)) return op_end(&op);
  file_contents contents = plain_contents(&op, tensors, count, options);
  if (op_ok(&op)) {
    remove_killed_saves(&op, path);
    output_try(&op, path, contents_bytes(contents));
  }
  json_decref(contents.metadata);
  return op_end(&op);
}

// The file's size without compression, or a little more. It stops counting past the limit.
static int64_t npz_bytes(const gk_named_value *tensors, size_t count) {
  int64_t bytes = NPZ_ENTRY_BYTES;
  for (size_t i = 0; i < count && bytes <= MAX_NPZ_BYTES; i++) {
    bytes +=
        npy_data_bytes(tensors[i].tensor) + 2 * (int64_t)strlen(tensors[i].name) + NPZ_ENTRY_BYTES;
  }
  return bytes;
}

// The tensors in the order of their names; NULL after a failure.
static const gk_named_value *check_npz(op_frame *op, const char *path,
                                       const gk_named_value *tensors, size_t count) {
  const size_t longest = MAX_MEMBER_NAME - strlen(NPY_SUFFIX);
  if (!check_path(op, path) || !check_ending(op, path, GK_FORMAT_NPZ) ||
      !OP_REQUIRE(op, count <= MAX_MEMBERS, "there are %zu tensors; the limit for npz is %d", count,
                  MAX_MEMBERS)) {
    return NULL;
  }
  const gk_named_value *sorted = sorted_copy(op, tensors, count);
  for (size_t i = 0; sorted && i < count; i++) {
    const char *name = sorted[i].name;
    if (!OP_REQUIRE(op, sorted[i].tensor,
                    "\"%.200s\" is a sparse tensor or a layout, which npz cannot hold; save it in "
                    "a .safetensors file",
                    name) ||
        !OP_REQUIRE(op, !dtype_is_quantized(sorted[i].tensor->dtype),
                    "\"%.200s\" is quantised, which npz cannot hold; dequantize it, or save it in "
                    "a .safetensors file",
                    name) ||
        !OP_REQUIRE(op, strlen(name) <= longest,
                    "the name \"%.40s...\" has %zu bytes; the limit for npz is %zu", name,
                    strlen(name), longest)) {
      return NULL;
    }
  }
  return OP_REQUIRE(op, npz_bytes(tensors, count) <= MAX_NPZ_BYTES,
                    "the tensors pass the limit for npz, %d bytes; save a .safetensors file",
                    MAX_NPZ_BYTES)
             ? sorted
             : NULL;
}

gk_status gk_save_npz_sized(gk_context *cx, const char *path, const gk_named_value *tensors,
                            size_t count, const gk_npz_options *options, size_t options_size) {
  op_frame op = op_begin(cx, "save");
  gk_npz_options given = OP_OPTIONS(&op, gk_npz_options, options, options_size);
  const gk_named_value *sorted = check_npz(&op, path, tensors, count);
  if (sorted && settle(&op)) write_npz(&op, path, sorted, count, given.compress != 0);
  return op_end(&op);
}

gk_status gk_check_save_npz(gk_context *cx, const char *path, const gk_named_value *tensors,
                            size_t count) {
  op_frame op = op_begin(cx, "save");
  if (check_npz(&op, path, tensors, count)) output_try(&op, path, npz_bytes(tensors, count));
  return op_end(&op);
}

gk_status gk_save_text(gk_context *cx, const char *what, const char *path, gk_file_format format,
                       const char *text, size_t bytes) {
  op_frame op = op_begin(cx, what);
  if (check_path(&op, path) && check_ending(&op, path, format))
    output_whole(&op, path, text, bytes);
  return op_end(&op);
}

gk_status gk_make_folder(gk_context *cx, const char *path) {
  op_frame op = op_begin(cx, "save");
  if (!OP_REQUIRE(&op, *path, "the path is empty")) return op_end(&op);
  char *parents = op_format(&op, "%s/", path);
  if (!parents) return op_end(&op);
  for (size_t end = 1; op_ok(&op) && parents[end]; end++) {
    if (parents[end] != '/') continue;
    parents[end] = 0;
    system_check(&op, parents, "create", mkdir(parents, 0777) == 0 || errno == EEXIST);
    parents[end] = '/';
  }
  FILE_REQUIRE(&op, path, path_exists(parents), "it is not a folder");
  return op_end(&op);
}

gk_status gk_copy_file(gk_context *cx, const char *from, const char *to) {
  op_frame op = op_begin(cx, "save");
  input_file in = {0};
  struct stat status;
  bool exists = stat(from, &status) == 0;
  if (exists && status.st_size == 0) {  // which input_open refuses
    output_whole(&op, to, "", 0);
  } else if (exists && input_open(&op, from, &in)) {
    output_whole(&op, to, input_text(&op, &in, 0, (size_t)in.size), (size_t)in.size);
  }
  input_close(&in);
  return op_end(&op);
}
