// The safetensors format: the header's length in 8 bytes, a JSON header that gives each tensor's
// dtype, shape and bytes, then the data, which those bytes cover exactly.
#include <stdlib.h>

#include "io/formats.h"

#define LENGTH_BYTES 8
#define MAX_FILE_BYTES ((int64_t)1 << 62)  // expanded views could overflow the offsets

int compare_names(const void *a, const void *b) {
  return strcmp(*(const char *const *)a, *(const char *const *)b);
}

// ---- Reading ----

// What people pass in place of a safetensors file, by its first bytes.
static const struct {
  const char *start, *noun;
} LOOK_ALIKES[] = {
    {"PK\3\4", "a zip archive, such as a PyTorch .pt or .bin; convert it"},
    {"\x80\2", "a pickle, which gk does not run; convert it"},
    {"\x80\4", "a pickle, which gk does not run; convert it"},
    {"\x1F\x8B", "compressed with gzip; unpack it"},
    {"GGUF", "a GGUF file; convert it"},
    {"version h", "a Git LFS pointer; fetch the data with git lfs pull"},
    {"<", "a web page, perhaps from a failed download"},
    {"{", "JSON; a shard index needs a name that ends in .json"},
    {"\x89PNG", "a PNG picture"},
    {"", "something else, or damaged"},
};

static const char *look_alike(const char *start) {
  int i = 0;
  while (strncmp(start, LOOK_ALIKES[i].start, strlen(LOOK_ALIKES[i].start)) != 0) i++;
  return LOOK_ALIKES[i].noun;
}

bool is_safetensors(op_frame *op, input_file *in) {
  uint64_t length;
  char first;
  return input_read(op, in, 0, &length, LENGTH_BYTES) &&
         input_read(op, in, LENGTH_BYTES, &first, 1) && first == '{' &&
         length <= (uint64_t)in->size - LENGTH_BYTES;
}

// -1 after a failure.
static int64_t read_header_length(op_frame *op, input_file *in) {
  char start[LENGTH_BYTES + 2] = {0};
  uint64_t length;
  input_read(op, in, 0, start, LENGTH_BYTES + 1);
  memcpy(&length, start, sizeof length);
  if (start[LENGTH_BYTES] != '{') {
    bool is_table = ends_with(in->path, ".csv") || ends_with(in->path, ".tsv");
    file_fail(op, in->path, "it is neither safetensors nor npy, but %s",
              is_table ? "a table by its name; read it with gk.csv.load" : look_alike(start));
  } else if (length > MAX_JSON_BYTES) {
    file_fail(op, in->path, "its header claims %" PRIu64 " bytes; the limit is %d", length,
              MAX_JSON_BYTES);
  } else if ((int64_t)length > in->size - LENGTH_BYTES) {
    file_fail(op, in->path, "it is truncated: its header has %" PRIu64 " bytes, the file %" PRId64,
              length, in->size);
  }
  return op_ok(op) ? (int64_t)length : -1;
}

static bool is_array_of_sizes(const json_t *array) {
  size_t i;
  const json_t *item;
  json_array_foreach(array, i, item) {
    if (!json_is_integer(item) || json_integer_value(item) < 0) return false;
  }
  return json_is_array(array);
}

static int64_t integer_at(const json_t *array, size_t i) {
  return json_integer_value(json_array_get(array, i));
}

// NULL if the fields are all there and well formed.
static const char *missing_field(const json_t *fields) {
  const json_t *offsets = json_object_get(fields, "data_offsets");
  if (!json_is_string(json_object_get(fields, "dtype"))) return "a dtype";
  if (!is_array_of_sizes(json_object_get(fields, "shape")))
    return "a shape of whole numbers from 0";
  bool in_order = is_array_of_sizes(offsets) && json_array_size(offsets) == 2 &&
                  integer_at(offsets, 0) <= integer_at(offsets, 1);
  return in_order ? NULL : "data_offsets of two whole numbers in order";
}

static bool check_size(op_frame *op, const char *path, const stored_tensor *t) {
  if (!FILE_REQUIRE(op, path, shape_is_valid(t->shape), "tensor \"%.200s\": shape %s is too large",
                    t->name, SHAPE_TEXT(t->shape))) {
    return false;
  }
  int64_t needed = shape_numel(t->shape) * t->type->size;
  return FILE_REQUIRE(op, path, needed == t->end - t->begin,
                      "tensor \"%.200s\": %s of shape %s needs %" PRId64
                      " bytes, but its data_offsets span %" PRId64,
                      t->name, t->type_name, SHAPE_TEXT(t->shape), needed, t->end - t->begin);
}

// A tensor that gk cannot represent is no error until someone asks for it.
static bool parse_tensor(op_frame *op, const input_file *in, int64_t data_at, const json_t *fields,
                         stored_tensor *t) {
  const char *missing = missing_field(fields);
  if (missing) return file_fail(op, in->path, "tensor \"%.200s\" lacks %s", t->name, missing);
  const json_t *shape = json_object_get(fields, "shape");
  const json_t *offsets = json_object_get(fields, "data_offsets");
  if (integer_at(offsets, 1) > in->size - data_at) {
    return file_fail(op, in->path,
                     "it is truncated: tensor \"%.200s\" ends at byte %" PRId64
                     " of the data, which has %" PRId64,
                     t->name, integer_at(offsets, 1), in->size - data_at);
  }
  t->begin = data_at + integer_at(offsets, 0);
  t->end = data_at + integer_at(offsets, 1);
  t->type_name = json_string_value(json_object_get(fields, "dtype"));
  t->type = safetensors_type(t->type_name);
  t->axes = json_array_size(shape);
  if (!t->type || t->axes > GK_MAX_AXES) return true;
  t->shape.rank = (int)t->axes;
  for (size_t axis = 0; axis < t->axes; axis++) t->shape.size[axis] = integer_at(shape, axis);
  return check_size(op, in->path, t);
}

static bool check_metadata(op_frame *op, const char *path, json_t *metadata) {
  const char *key;
  json_t *value;
  json_object_foreach(metadata, key, value) {
    if (!json_is_string(value)) return file_fail(op, path, "metadata \"%.200s\" is no string", key);
  }
  return FILE_REQUIRE(op, path, json_is_object(metadata) || json_is_null(metadata),
                      "its " METADATA_KEY " is not an object");
}

static int compare_places(const void *a, const void *b) {
  const stored_tensor *s = a, *t = b;
  return s->begin != t->begin ? (s->begin > t->begin) - (s->begin < t->begin)
                              : (s->end > t->end) - (s->end < t->end);
}

// Overlaps would let a small file fill the memory, and stray bytes mean that the data has shifted.
static bool check_coverage(op_frame *op, tensor_file *file, int64_t data_at) {
  qsort(file->tensors, file->count, sizeof *file->tensors, compare_places);
  int64_t reached = data_at;
  for (const stored_tensor *t = file->tensors; t < file->tensors + file->count; t++) {
    if (t->begin != reached) {
      return file_fail(op, file->in.path, "tensor \"%.200s\" %s", t->name,
                       t->begin < reached ? "overlaps another" : "follows a gap in the data");
    }
    reached = t->end;
  }
  return FILE_REQUIRE(op, file->in.path, reached == file->in.size,
                      "it has %" PRId64 " stray bytes after its last tensor",
                      file->in.size - reached);
}

bool read_safetensors_header(op_frame *op, tensor_file *file) {
  input_file *in = &file->in;
  int64_t length = read_header_length(op, in), data_at = LENGTH_BYTES + length;
  if (length < 0) return false;
  const char *text = input_text(op, in, LENGTH_BYTES, (size_t)length);
  file->header = parse_json(op, in->path, "its header", text, (size_t)length);
  file->tensors = calloc(json_object_size(file->header) + 1, sizeof *file->tensors);
  if (!have_memory(op, file->tensors)) return false;
  const char *name;
  json_t *fields;
  json_object_foreach(file->header, name, fields) {
    if (strcmp(name, METADATA_KEY) == 0) {
      check_metadata(op, in->path, fields);
    } else {
      file->tensors[file->count].name = name;
      parse_tensor(op, in, data_at, fields, &file->tensors[file->count++]);
    }
    if (!op_ok(op)) return false;
  }
  check_coverage(op, file, data_at);
  qsort(file->tensors, file->count, sizeof *file->tensors, compare_names);
  return op_ok(op);
}

// ---- Writing ----

int64_t contents_bytes(file_contents contents) {
  int64_t total = 0;
  for (size_t i = 0; i < contents.count; i++) {
    if (__builtin_add_overflow(total, tensor_bytes(contents.tensors[i].tensor), &total)) {
      return INT64_MAX;  // of expanded views, which no disk will hold
    }
  }
  return total;
}

// With the widest elements first, every tensor is aligned for readers that map the file.
static int compare_widths(const void *a, const void *b) {
  const file_item *s = a, *t = b;
  int wider = dtype_size(t->tensor->dtype) - dtype_size(s->tensor->dtype);
  return wider ? wider : compare_names(a, b);
}

// NULL for lack of memory.
static json_t *tensor_fields(const file_item *item, int64_t begin, int64_t end) {
  const gk_tensor *t = item->tensor;
  json_t *shape = json_array();
  for (int axis = 0; axis < t->shape.rank; axis++) {
    if (json_array_append_new(shape, json_integer(t->shape.size[axis])) == 0) continue;
    json_decref(shape);
    return NULL;
  }
  const char *type = item->holds == HOLDS_E4M3 ? "F8_E4M3" : stored_type_of(t->dtype)->safetensors;
  return json_pack("{s:s, s:o, s:[I, I]}", "dtype", type, "shape", shape, "data_offsets",
                   (json_int_t)begin, (json_int_t)end);
}

static const char *header_text(op_frame *op, const char *path, file_contents contents) {
  json_t *header = json_object();
  if (json_object_size(contents.metadata) > 0) {
    set_member(op, header, METADATA_KEY, json_incref(contents.metadata));
  }
  int64_t begin = 0;
  for (size_t i = 0; i < contents.count && op_ok(op); i++) {
    const file_item *item = &contents.tensors[i];
    int64_t end = begin + (int64_t)tensor_bytes(item->tensor);
    set_member(op, header, item->name, tensor_fields(item, begin, end));
    if (end > MAX_FILE_BYTES) file_fail(op, path, "the tensors are too large for a file");
    begin = end;
  }
  const char *text = format_json(op, path, header, JSON_COMPACT);
  json_decref(header);
  return text;
}

bool write_safetensors(op_frame *op, const char *path, file_contents contents) {
  if (!op_ok(op)) return false;
  qsort(contents.tensors, contents.count, sizeof *contents.tensors, compare_widths);
  const char *text = header_text(op, path, contents);
  if (!text) return false;
  int64_t length = round_up((int64_t)strlen(text), LENGTH_BYTES);
  output_file out = output_begin(op, path);
  output_write(op, &out, &length, sizeof length);
  output_write(op, &out, op_format(op, "%-*s", (int)length, text), (size_t)length);
  for (size_t i = 0; i < contents.count && op_ok(op); i++) {
    const file_item *item = &contents.tensors[i];
    const gk_tensor_source *source = contents.source;
    const gk_tensor *t = source ? source->values(source->state, item->name) : item->tensor;
    if (OP_REQUIRE(op, t && gk_tensor_numel(t) == gk_tensor_numel(item->tensor),
                   "there are no values for \"%.200s\"", item->name)) {
      write_elements(op, &out, t, item->tensor->dtype, item->holds == HOLDS_E2M1);
    }
  }
  return output_end(op, &out);
}
