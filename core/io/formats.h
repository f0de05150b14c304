// The file formats. Reading a header checks it against the file's size and allocates no tensor.
#ifndef GK_IO_FORMATS_H
#define GK_IO_FORMATS_H

#include "io/stored.h"

// ---- npy.c ----

#define NPY_SUFFIX ".npy"

bool is_npy(op_frame *op, input_file *in);

// `name` is that of an array in an npz file, and NULL for an npy file.
bool read_npy_header(op_frame *op, tensor_file *file, const char *name);

int64_t npy_data_bytes(const gk_tensor *t);  // as written, without the header
bool write_npy(op_frame *op, const char *path, const gk_tensor *t);
bool write_npz(op_frame *op, const char *path, const gk_named_value *tensors, size_t count,
               bool compress);

// ---- safetensors.c ----

#define SAFETENSORS_SUFFIX ".safetensors"
#define METADATA_KEY "__metadata__"

// Orders structs whose first field is a name, for qsort and bsearch.
int compare_names(const void *a, const void *b);

// A plain tensor for a file. Codes are u8, and those in e2m1 have the order of memory.
typedef struct {
  const char *name;
  const gk_tensor *tensor;
  enum { HOLDS_ELEMENTS, HOLDS_E4M3, HOLDS_E2M1 } holds;
} file_item;

// What a file is to hold: tensors with distinct names, and an object of strings.
typedef struct {
  file_item *tensors;
  size_t count;
  json_t *metadata;
  const gk_tensor_source *source;  // of the values; NULL if `tensors` have them
} file_contents;

int64_t contents_bytes(file_contents contents);  // of the tensors

bool is_safetensors(op_frame *op, input_file *in);
bool read_safetensors_header(op_frame *op, tensor_file *file);

// It reorders the tensors.
bool write_safetensors(op_frame *op, const char *path, file_contents contents);

// ---- shards.c ----

#define INDEX_SUFFIX ".index.json"
#define WEIGHT_MAP_KEY "weight_map"
#define INDEX_METADATA_KEY "metadata"

// An index whose weight map holds only plain file names. The caller owns it.
gk_json *read_shard_index(op_frame *op, const char *path);

// The shards that an index names, as an object that maps each to itself; NULL if there is no such
// index. The caller owns it.
json_t *shard_names(gk_context *cx, const char *path);

bool write_shards(op_frame *op, const char *path, file_contents contents, int64_t shard_bytes);

// Removes what killed saves have left of any version of this checkpoint.
void remove_killed_saves(op_frame *op, const char *path);

// Removes the checkpoint's versions but `path`, with their shards.
void remove_other_versions(op_frame *op, const char *path);

// ---- folder.c, which says what a checkpoint's versions are ----

// "dir/model" for "dir/model.safetensors" and for its indexes; NULL for any other name.
const char *checkpoint_stem(op_frame *op, const char *path);

// The paths that its versions would have, from number 0, the whole file; NULL past the last.
const char *checkpoint_version(op_frame *op, const char *path, int number);

// Makes sure that the file just saved is the one that its folder stands for.
void make_latest_version(gk_context *cx, const char *path);

typedef struct {
  const char *path;         // NULL after a failure
  const char *passed_over;  // another version, if there is one
} folder_choice;

// A path that is no folder stands for itself.
folder_choice resolve_folder(op_frame *op, const char *path);

// ---- save.c: the checks that every save starts with ----

bool check_path(op_frame *op, const char *path);

// Waits for the devices and reports their faults: values computed from bad data must not replace a
// good file.
bool settle(op_frame *op);

// ---- endings.c ----

// Fails if the path's ending, in any letter case, is known as that of another format.
bool check_ending(op_frame *op, const char *path, gk_file_format format);

#endif
