// The entry points for saving: they check everything that they can before a file is touched.
#include <errno.h>
#include <stdlib.h>

#include "io/archive.h"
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

// The file's bytes must not depend on the order in which the tensors were given.
static gk_named_value *sorted_copy(op_frame *op, const gk_named_value *tensors, size_t count) {
  gk_named_value *copy = op_host_memory(op, count, sizeof *copy);
  for (size_t i = 0; copy && i < count && check_item(op, &tensors[i]); i++) copy[i] = tensors[i];
  if (!copy || !op_ok(op)) return NULL;
  qsort(copy, count, sizeof *copy, compare_names);
  for (size_t i = 1; i < count; i++) {
    if (compare_names(&copy[i - 1], &copy[i]) != 0) continue;
    op_fail(op, GK_ERROR_ARGUMENT, "two tensors are named \"%.200s\"", copy[i].name);
  }
  return copy;
}

// Every name must be distinct: those that were given, and those of the parts.
static file_contents plain_contents(op_frame *op, const gk_named_value *tensors, size_t count,
                                    const gk_save_options *options) {
  file_contents contents = {sorted_copy(op, tensors, count), count, make_metadata(op, options)};
  for (size_t i = 0; i < count && op_ok(op); i++) {
    if (strcmp(tensors[i].name, METADATA_KEY) != 0) continue;
    op_fail(op, GK_ERROR_ARGUMENT, "the format reserves the name " METADATA_KEY);
  }
  split_into_parts(op, &contents);
  contents.tensors = sorted_copy(op, contents.tensors, contents.count);
  for (size_t i = 0; i < count && op_ok(op); i++) {
    if (tensors[i].tensor) continue;
    if (bsearch(&tensors[i], contents.tensors, contents.count, sizeof *tensors, compare_names)) {
      op_fail(op, GK_ERROR_ARGUMENT, "two tensors are named \"%.200s\"", tensors[i].name);
    }
  }
  return contents;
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
