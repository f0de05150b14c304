// Tensors in files: safetensors, whole or in shards, and NumPy's npy and npz. Files hold data only.
#ifndef GK_FILES_H
#define GK_FILES_H

#include "gk/options.h"
#include "gk/sparse.h"

// ---- Reading ----

typedef struct gk_reader gk_reader;

// Opens a safetensors, npy or npz file, a shard index (*.json) or a checkpoint folder, and checks
// its header. A shard or an array of an npz file is opened when it is first described or read from.
// Of a checkpoint that a folder holds both whole and in shards, the file that was modified last is
// opened.
GK_API gk_status gk_reader_open(gk_context *cx, const char *path, gk_reader **out);

// The same, but each pair of codes and scales is one quantised tensor, under the name N: an
// F8_E4M3 tensor N with N_scale_inv, or N_blocks with N_scales. Describing or reading one fails if
// it is not laid out as gk/quantize.h says, and so does that of codes that have no scales.
GK_API gk_status gk_reader_open_quantized(gk_context *cx, const char *path, gk_reader **out);

GK_API void gk_reader_close(gk_reader *reader);  // NULL is ignored

// Whether it is an npy file, whose one tensor has the name "".
GK_API bool gk_reader_is_npy(const gk_reader *reader);

// The names, in strcmp order; NULL past the last. Like all its strings, they live with the reader.
GK_API size_t gk_reader_count(const gk_reader *reader);
GK_API const char *gk_reader_name(const gk_reader *reader, size_t position);
GK_API bool gk_reader_has(const gk_reader *reader, const char *name);

// A sparse tensor or a layout is stored as several tensors, but has one name in the list above.
typedef enum {
  GK_STORED_TENSOR,  // also for a name that the file lacks
  GK_STORED_LAYOUT,
  GK_STORED_SPARSE,
  GK_STORED_UNKNOWN,  // of a later version of the format
} gk_stored_kind;

GK_API gk_stored_kind gk_reader_kind(const gk_reader *reader, const char *name);

// The metadata's value for a key, and its key after `previous` (NULL: the first); NULL if there is
// none. For shards, it holds the index's strings and the metadata of the shards opened so far.
GK_API const char *gk_reader_metadata(const gk_reader *reader, const char *key);
GK_API const char *gk_reader_next_key(const gk_reader *reader, const char *previous);

// A type that gk lacks is widened if that is exact: int8, int16 and uint16 to i32, uint32 and
// uint64 to i64, fp8 to bf16. Describing a tensor of any other such type fails. Either result
// may be NULL.
GK_API gk_status gk_reader_describe(gk_context *cx, gk_reader *reader, const char *name,
                                    gk_dtype *dtype, gk_shape *shape);

// A tensor's type as safetensors spells it ("BF16", "F8_E4M3"), and whether gk can describe and
// read the tensor. A pair has the type of its codes. It fails only for a missing tensor or a
// damaged file.
GK_API gk_status gk_reader_stored_dtype(gk_context *cx, gk_reader *reader, const char *name,
                                        const char **stored_dtype, bool *readable);

typedef struct {
  bool cast_floats;  // to `float_dtype`; other tensors keep their dtype
  gk_dtype float_dtype;
} gk_read_options;

// Reads one tensor, and no other bytes. After a failure, a destination may be partly written.
GK_WITH_OPTIONS(gk_reader_read, (cx, reader, name, device, options, out), gk_context *cx,
                gk_reader *reader, const char *name, gk_device device,
                const gk_read_options *options, gk_tensor **out);

// Both check every value of the layout. Absent elements become 0, whatever the file holds.
GK_API gk_status gk_reader_read_layout(gk_context *cx, gk_reader *reader, const char *name,
                                       gk_layout **out);
GK_WITH_OPTIONS(gk_reader_read_sparse, (cx, reader, name, device, options, out), gk_context *cx,
                gk_reader *reader, const char *name, gk_device device,
                const gk_read_options *options, gk_sparse **out);

// ---- Saving. All first report a pending GPU fault, and replace the old file only once the new
// one is whole and on disk. They refuse a name with another format's ending, such as ".pt", unless
// the file that it replaces already has the format that they write. ----

// NumPy has no bf16, so that is written as f32.
GK_API gk_status gk_save_npy(gk_context *cx, const char *path, const gk_tensor *t);

// A name and one of the three.
typedef struct {
  const char *name;
  const gk_tensor *tensor;
  const gk_sparse *sparse;
  const gk_layout *layout;
} gk_named_value;

typedef struct {
  const char *key, *value;  // keys that start with "gk:" are reserved
} gk_metadata_entry;

typedef struct {
  const gk_metadata_entry *metadata;
  size_t metadata_count;
  int64_t shard_bytes;  // the most tensor bytes in a shard, unless one tensor has more; 0: 5 GB
} gk_save_options;

// A quantised tensor becomes the pair that gk_reader_open_quantized describes.
// If `path` ends in ".index.json", it becomes the index of shards that are written beside it.
GK_WITH_OPTIONS(gk_save_safetensors, (cx, path, tensors, count, options), gk_context *cx,
                const char *path, const gk_named_value *tensors, size_t count,
                const gk_save_options *options);

typedef struct {
  int64_t compress;  // a flag: deflates the arrays, as numpy.savez_compressed does
} gk_npz_options;

// Plain tensors only, each as gk_save_npy writes it.
GK_WITH_OPTIONS(gk_save_npz, (cx, path, tensors, count, options), gk_context *cx, const char *path,
                const gk_named_value *tensors, size_t count, const gk_npz_options *options);

#endif
