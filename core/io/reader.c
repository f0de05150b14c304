// A reader: one sorted list of names over one file, or over files that open on demand, which are
// the shards of an index or the members of an npz archive.
#include "io/reader.h"

#include <stdlib.h>

#include "io/quantized.h"
#include "io/sparse.h"

static void close_file(tensor_file *file) {
  input_close(&file->in);
  json_decref(file->header);
  free(file->tensors);
  *file = (tensor_file){0};
}

void gk_reader_close(gk_reader *r) {
  if (!r) return;
  for (size_t i = 0; i < r->file_count; i++) close_file(&r->files[i]);
  gk_json_release(r->index);
  archive_close(r->archive);
  json_decref(r->metadata);
  for (size_t i = 0; i < r->listed_count; i++) free(r->list[i].own_name);
  free(r->files);
  free(r->entries);
  free(r->list);
  free(r->path);
  free(r->passed_over);
  free(r);
}

// Takes the strings of `object` whose keys are new.
static bool add_metadata(op_frame *op, gk_reader *r, json_t *object) {
  const char *key;
  json_t *value;
  json_object_foreach(object, key, value) {
    if (json_is_string(value) && !json_object_get(r->metadata, key)) {
      set_member(op, r->metadata, key, json_incref(value));
    }
  }
  return op_ok(op);
}

static bool read_safetensors(op_frame *op, gk_reader *r, tensor_file *file) {
  return read_safetensors_header(op, file) &&
         add_metadata(op, r, json_object_get(file->header, METADATA_KEY));
}

static bool open_file_of(op_frame *op, gk_reader *r, const entry *e) {
  input_file *in = &e->file->in;
  if (!r->archive) {
    return input_open(op, path_beside(op, r->path, e->shard), in) &&
           read_safetensors(op, r, e->file);
  }
  const char *label = op_format(op, "%s, array \"%.200s\"", r->path, e->name);
  return archive_input(op, r->archive, e->member, label, in) &&
         FILE_REQUIRE(op, label, is_npy(op, in), "it is not in the npy format") &&
         read_npy_header(op, e->file, e->name);
}

bool use_file_of(op_frame *op, gk_reader *r, const entry *e) {
  if (r->current && r->current != e->file) input_suspend(&r->current->in);
  r->current = e->file;
  if (e->file->in.path || open_file_of(op, r, e)) return true;
  close_file(e->file);
  return false;
}

// Cuts ".npy" off a member's name. False for any other member, and for the copies of the files'
// attributes that macOS adds when it makes an archive.
static bool make_array_name(char *name) {
  static const char attributes[] = "__MACOSX/";
  if (!ends_with(name, NPY_SUFFIX) || strncmp(name, attributes, strlen(attributes)) == 0) {
    return false;
  }
  name[strlen(name) - strlen(NPY_SUFFIX)] = 0;
  return true;
}

static bool open_npz(op_frame *op, gk_reader *r, input_file *in) {
  r->archive = archive_open(op, in);
  if (!r->archive) return false;
  size_t members = 0;
  while (archive_name(r->archive, members)) members++;
  r->entries = calloc(members + 1, sizeof *r->entries);
  r->files = calloc(members + 1, sizeof *r->files);
  if (!have_memory(op, r->entries && r->files)) return false;
  for (size_t i = 0; i < members; i++) {
    char *name = archive_name(r->archive, i);
    if (!make_array_name(name)) continue;
    r->entries[r->count++] = (entry){name, .file = &r->files[r->file_count++], .member = i};
  }
  qsort(r->entries, r->count, sizeof *r->entries, compare_names);
  for (size_t i = 1; i < r->count; i++) {
    if (compare_names(&r->entries[i - 1], &r->entries[i]) != 0) continue;
    return file_fail(op, r->path, "two arrays are named \"%.200s\"", r->entries[i].name);
  }
  return FILE_REQUIRE(op, r->path, r->count > 0 || members == 0,
                      "it is a zip archive with no npy array, such as a PyTorch .pt or .bin "
                      "(convert it) or a workbook (save it as CSV)");
}

// Takes over `in`.
static bool open_single(op_frame *op, gk_reader *r, input_file *in) {
  r->files = calloc(1, sizeof *r->files);
  if (!have_memory(op, r->files)) return false;
  tensor_file *file = r->current = &r->files[r->file_count++];
  file->in = *in;
  *in = (input_file){0};
  r->is_npy = is_npy(op, &file->in);
  if (!(r->is_npy ? read_npy_header(op, file, NULL) : read_safetensors(op, r, file))) return false;
  r->entries = calloc(file->count + 1, sizeof *r->entries);
  if (!have_memory(op, r->entries)) return false;
  for (size_t i = 0; i < file->count; i++) {
    r->entries[r->count++] = (entry){file->tensors[i].name, NULL, file};
  }
  return true;
}

// A safetensors file whose header has 0x04034B50 bytes starts like an archive.
static bool open_by_content(op_frame *op, gk_reader *r) {
  input_file in;
  bool is_npz = input_open(op, r->path, &in) && is_archive(op, &in) &&
                !(in.size > (int64_t)sizeof(uint64_t) && is_safetensors(op, &in));
  bool is_open = op_ok(op) && (is_npz ? open_npz(op, r, &in) : open_single(op, r, &in));
  input_close(&in);
  return is_open;
}

static int compare_shards(const void *a, const void *b) {
  return strcmp(((const entry *)a)->shard, ((const entry *)b)->shard);
}

// Takes the strings of `object`. json-c lets a few ill-formed UTF-8 sequences through, which
// Jansson must not report as a lack of memory.
static bool add_index_metadata(op_frame *op, gk_reader *r, const gk_json *object) {
  for (size_t i = 0; object && object->kind == GK_JSON_OBJECT && i < object->count; i++) {
    const char *key = whole_key(&object->items[i]), *text = whole_text(&object->items[i]);
    if (key && text) set_member(op, r->metadata, key, json_string_nocheck(text));
  }
  return op_ok(op);
}

static bool open_index(op_frame *op, gk_reader *r) {
  r->index = read_shard_index(op, r->path);
  if (!r->index) return false;
  const gk_json *map = object_member(r->index, WEIGHT_MAP_KEY);
  r->entries = calloc(map->count + 1, sizeof *r->entries);
  r->files = calloc(map->count + 1, sizeof *r->files);
  if (!have_memory(op, r->entries && r->files)) return false;
  for (const gk_json *item = map->items; item < map->items + map->count; item++) {
    r->entries[r->count++] = (entry){item->key, item->text};
  }
  qsort(r->entries, r->count, sizeof *r->entries, compare_shards);
  for (entry *e = r->entries; e < r->entries + r->count; e++) {
    if (e == r->entries || compare_shards(e - 1, e) != 0) r->file_count++;
    e->file = &r->files[r->file_count - 1];
  }
  qsort(r->entries, r->count, sizeof *r->entries, compare_names);
  return add_index_metadata(op, r, object_member(r->index, INDEX_METADATA_KEY));
}

entry *find_entry(const gk_reader *r, const char *name) {
  return name ? bsearch(&name, r->entries, r->count, sizeof *r->entries, compare_names) : NULL;
}

// A part that is missing is no error until someone asks for the whole. Nor is a later form, which
// may keep a tensor under the whole's own name.
static void list_whole(op_frame *op, gk_reader *r, const char *name, const char *form) {
  entry *namesake = find_entry(r, name);
  if (!FILE_REQUIRE(op, r->path, !namesake || form_kind(form) == GK_STORED_UNKNOWN,
                    "\"%.200s\" is a tensor, but its metadata says %.40s", name, form)) {
    return;
  }
  if (namesake) namesake->is_part = true;
  r->list[r->listed_count++] = (listed){name, form};
  const char *part;
  for (int i = 0; (part = part_name(op, name, form_kind(form), i)); i++) {
    entry *e = find_entry(r, part);
    if (e) e->is_part = true;
  }
}

// Pairs are known by their names alone, so no shard is opened.
static void list_pairs(op_frame *op, gk_reader *r, gk_dtype format) {
  pair_suffixes suffix = suffixes_of(format);
  for (entry *scales = r->entries; scales < r->entries + r->count && op_ok(op); scales++) {
    int stem = scales->is_part ? -1 : stem_length(scales->name, suffix.scales);
    if (stem < 0) continue;
    entry *codes = find_entry(r, op_format(op, "%.*s%s", stem, scales->name, suffix.codes));
    if (!codes || codes->is_part) continue;
    char *name = strdup(scales->name);
    if (!have_memory(op, name)) return;
    name[stem] = 0;
    codes->is_part = scales->is_part = true;
    r->list[r->listed_count++] = (listed){name, NULL, codes, scales, name};
  }
}

static bool list_names(op_frame *op, gk_reader *r) {
  r->list = calloc(r->count + json_object_size(r->metadata) + 1, sizeof *r->list);
  if (!have_memory(op, r->list)) return false;
  const char *key;
  json_t *form;
  json_object_foreach(r->metadata, key, form) {
    if (form_owner(key)) list_whole(op, r, form_owner(key), json_string_value(form));
  }
  if (r->joins_pairs) {
    list_pairs(op, r, GK_FP8);
    list_pairs(op, r, GK_MXFP4);
  }
  for (const entry *e = r->entries; e < r->entries + r->count; e++) {
    if (!e->is_part) r->list[r->listed_count++] = (listed){e->name};
  }
  qsort(r->list, r->listed_count, sizeof *r->list, compare_names);
  for (size_t i = 1; r->joins_pairs && i < r->listed_count; i++) {
    if (compare_names(&r->list[i - 1], &r->list[i]) != 0) continue;
    return file_fail(op, r->path, "\"%.200s\" is stored twice: also as blocks and scales",
                     r->list[i].name);
  }
  return op_ok(op);
}

static bool open_path(op_frame *op, gk_reader *r, folder_choice choice) {
  const char *path = choice.path;
  if (!path) return false;
  r->path = strdup(path);
  r->passed_over = choice.passed_over ? strdup(path_name(choice.passed_over)) : NULL;
  r->metadata = json_object();
  if (!have_memory(op, r->path && r->metadata && (r->passed_over || !choice.passed_over)))
    return false;
  return (ends_with(path, ".json") ? open_index(op, r) : open_by_content(op, r)) &&
         list_names(op, r);
}

static gk_status open_reader(gk_context *cx, const char *path, bool joins_pairs, gk_reader **out) {
  op_frame op = op_begin(cx, "load");
  *out = calloc(1, sizeof **out);
  if (*out) (*out)->joins_pairs = joins_pairs;
  if (!have_memory(&op, *out) || !OP_REQUIRE(&op, path && *path, "the path is empty") ||
      !open_path(&op, *out, resolve_folder(&op, path))) {
    gk_reader_close(*out);
    *out = NULL;
  }
  return op_end(&op);
}

gk_status gk_reader_open(gk_context *cx, const char *path, gk_reader **out) {
  return open_reader(cx, path, false, out);
}

gk_status gk_reader_open_quantized(gk_context *cx, const char *path, gk_reader **out) {
  return open_reader(cx, path, true, out);
}

bool gk_reader_is_npy(const gk_reader *r) {
  return r->is_npy;
}

size_t gk_reader_count(const gk_reader *r) {
  return r->listed_count;
}

const char *gk_reader_name(const gk_reader *r, size_t position) {
  return position < r->listed_count ? r->list[position].name : NULL;
}

const listed *find_listed(const gk_reader *r, const char *name) {
  return name ? bsearch(&name, r->list, r->listed_count, sizeof *r->list, compare_names) : NULL;
}

bool gk_reader_has(const gk_reader *r, const char *name) {
  return find_listed(r, name) != NULL;
}

gk_stored_kind gk_reader_kind(const gk_reader *r, const char *name) {
  const listed *item = find_listed(r, name);
  return item && item->form ? form_kind(item->form) : GK_STORED_TENSOR;
}

const char *reader_path(const gk_reader *r) {
  return r->path;
}

const char *gk_reader_passed_over(const gk_reader *r, const char **chosen) {
  *chosen = r->path;
  return r->passed_over;
}

const char *gk_reader_metadata(const gk_reader *r, const char *key) {
  return json_string_value(json_object_get(r->metadata, key));
}

const char *gk_reader_next_key(const gk_reader *r, const char *previous) {
  json_t *all = r->metadata;
  void *at = previous ? json_object_iter_next(all, json_object_iter_at(all, previous))
                      : json_object_iter(all);
  while (at && form_owner(json_object_iter_key(at))) at = json_object_iter_next(all, at);
  return json_object_iter_key(at);
}

bool check_known(op_frame *op, const gk_reader *r, const char *name) {
  return FILE_REQUIRE(op, r->path, gk_reader_kind(r, name) != GK_STORED_UNKNOWN,
                      "\"%.200s\" is stored as %.40s, which this version of gk cannot read", name,
                      find_listed(r, name)->form);
}
