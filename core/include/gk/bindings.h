// For gk's own Lua bindings, which live in another library. This is not part of the interface: gk.h
// does not include it, and any version may change it.
#ifndef GK_BINDINGS_H
#define GK_BINDINGS_H

#include "gk/context.h"
#include "gk/files.h"
#include "gk/layout.h"

// The elementwise ops by name, for tables that dense and sparse tensors have alike.
// clang-format off
#define GK_UNARY_OPS(X) \
  X(neg, GK_NEG) X(abs, GK_ABS) X(exp, GK_EXP) X(log, GK_LOG) \
  X(sqrt, GK_SQRT) X(rsqrt, GK_RSQRT) X(tanh, GK_TANH) X(sin, GK_SIN) \
  X(cos, GK_COS) X(relu, GK_RELU) X(sigmoid, GK_SIGMOID) X(silu, GK_SILU) \
  X(gelu, GK_GELU) X(softplus, GK_SOFTPLUS) X(log1p, GK_LOG1P) X(floor, GK_FLOOR) \
  X(ceil, GK_CEIL) X(round, GK_ROUND) X(sign, GK_SIGN)
#define GK_BINARY_OPS(X) \
  X(add, GK_ADD) X(sub, GK_SUB) X(mul, GK_MUL) X(div, GK_DIV) \
  X(pow, GK_POW) X(idiv, GK_IDIV) X(mod, GK_MOD) X(maximum, GK_MAXIMUM) \
  X(minimum, GK_MINIMUM)
#define GK_UNARY_OPS_WITHOUT_BACKWARD(X) \
  X(bnot, GK_BNOT) X(isnan, GK_ISNAN) X(isinf, GK_ISINF) X(isfinite, GK_ISFINITE)
#define GK_BINARY_OPS_WITHOUT_BACKWARD(X) \
  X(band, GK_BAND) X(bor, GK_BOR) X(bxor, GK_BXOR) X(shl, GK_SHL) \
  X(shr, GK_SHR) X(lt, GK_LT) X(le, GK_LE) X(gt, GK_GT) \
  X(ge, GK_GE) X(eq, GK_EQ) X(ne, GK_NE)
// clang-format on

// The live bytes of all devices together, and the bytes that the host has lent. It is cheap enough
// to ask after every op.
GK_API size_t gk_live_bytes(const gk_context *cx);

// How many more bytes may be live on the fullest device in use. It is as cheap.
GK_API size_t gk_spare_bytes(const gk_context *cx);

// Whether the context has joined a launcher's job through MPI, be it as its only rank.
GK_API bool gk_dist_is_joined(const gk_context *cx);

// Makes `message` the last error, and returns `status`.
GK_API gk_status gk_set_error(gk_context *cx, gk_status status, const char *message);

// If the default device became the CPU because the GPUs' driver does not work, the first call after
// that gives the reason. Any other gives NULL.
GK_API const char *gk_take_fallback(gk_context *cx);

// Names the first thing since the last call that a graph could not have recorded, or gives NULL.
GK_API const char *gk_take_uncapturable(gk_context *cx);

// Copies a caller's options, which may be NULL, over the zeroed struct `own` of this version. The
// fields that both have are copied even if it fails. `what` names the call in the message.
GK_API gk_status gk_options_copy(gk_context *cx, const char *what, void *own, size_t own_size,
                                 const void *options, size_t options_size);

GK_API gk_context *gk_layout_context(const gk_layout *layout);

// The elements with col - row = offset + k dilation, for k from -left to right. The caller checks
// that left and right are at least 0, the dilation at least 1, and the offset within 2^32 of 0.
GK_API gk_status gk_layout_dilated(gk_context *cx, gk_layout_shape shape, int64_t left,
                                   int64_t right, int64_t dilation, int64_t offset,
                                   gk_layout **out);

// The intersection of a layout with `within`, which lies on the host and has a batch of 1. A layout
// that a GPU has chosen stays there.
GK_API gk_status gk_layout_within(gk_context *cx, const gk_layout *layout, const gk_layout *within,
                                  gk_layout **out);

// For pictures: counts one batch entry's elements in square cells, row by row. `counts` has
// `length` places, which must be ceil(rows / cell) * ceil(cols / cell).
GK_API gk_status gk_layout_coverage(gk_context *cx, const gk_layout *layout, int64_t batch,
                                    int64_t cell, int64_t *counts, size_t length);

// ---- Files ----

typedef enum {
  GK_FORMAT_NPY,
  GK_FORMAT_SAFETENSORS,
  GK_FORMAT_SVG,
  GK_FORMAT_NPZ,
  GK_FORMAT_PNG,
  GK_FORMAT_CSV,
  GK_FORMAT_JSON,
  GK_FORMAT_TRACE,
} gk_file_format;

// Fails if the path has the ending of another format. `what` names the call in the message.
GK_API gk_status gk_check_ending(gk_context *cx, const char *what, const char *path,
                                 gk_file_format format);

// Replaces the file atomically, after checking its ending.
GK_API gk_status gk_save_text(gk_context *cx, const char *what, const char *path,
                              gk_file_format format, const char *text, size_t bytes);

// Dry runs of the saves in gk/files.h: they fail where those would, and leave no file.
GK_API gk_status gk_check_save_npy(gk_context *cx, const char *path, const gk_tensor *t);
GK_API gk_status gk_check_save_npz(gk_context *cx, const char *path, const gk_named_value *tensors,
                                   size_t count);
GK_API gk_status gk_check_save_safetensors(gk_context *cx, const char *path,
                                           const gk_named_value *tensors, size_t count,
                                           const gk_save_options *options);

// If the reader's folder holds a checkpoint both whole and in shards, the name of the file that was
// not opened; else NULL. `chosen` gets the path of the one that was.
GK_API const char *gk_reader_passed_over(const gk_reader *reader, const char **chosen);

// A vector of NumPy's strings, as a row of characters for each, padded with zeros: i32 code points
// or, for byte strings, u8. `out` is on the CPU, and is left alone if the array holds no strings.
GK_API gk_status gk_reader_read_strings(gk_context *cx, gk_reader *reader, const char *name,
                                        gk_tensor **out);

// ---- The folder of a model ----

// Fills `target`, a float tensor of any shape and strides, with the elements of a stored one from
// number `first` on, in row-major order. It reads no other bytes. A u8 target gets the bytes of an
// 8-bit type as they are stored.
GK_API gk_status gk_reader_read_part(gk_context *cx, gk_reader *reader, const char *name,
                                     int64_t first, gk_tensor *target);

// Gives the values of a tensor just before they are written, or NULL to fail the save. The result
// must live until the next call.
typedef struct {
  const gk_tensor *(*values)(void *state, const char *name);
  void *state;
} gk_tensor_source;

// As gk_save_safetensors, but `tensors` are plain and give only the shapes and dtypes, so the
// values need not exist all at once. A u8 tensor N beside an N_scale_inv is stored as F8_E4M3.
// Afterwards it removes the checkpoint's other versions, whole or in shards.
GK_API gk_status gk_save_checkpoint(gk_context *cx, const char *path, const gk_named_value *tensors,
                                    size_t count, const gk_save_options *options,
                                    const gk_tensor_source *source);

// With its parents. It may exist already.
GK_API gk_status gk_make_folder(gk_context *cx, const char *path);

// Replaces `to` atomically. It does nothing if `from` does not exist.
GK_API gk_status gk_copy_file(gk_context *cx, const char *from, const char *to);

// ---- JSON, such as a checkpoint's config.json ----

typedef enum {
  GK_JSON_NULL,
  GK_JSON_BOOLEAN,
  GK_JSON_NUMBER,
  GK_JSON_STRING,
  GK_JSON_ARRAY,
  GK_JSON_OBJECT,
} gk_json_kind;

typedef struct gk_json {
  gk_json_kind kind;
  uint32_t key_bytes;  // the key's length, since it may hold zeros
  char *key;           // of an object's item
  char *text;          // a string
  gk_scalar number;    // a number; a boolean as 0 or 1; a string's length, since it may hold zeros
  size_t count;        // of an array's or object's items
  struct gk_json *items;
} gk_json;

// Of a repeated key, the last value counts. An integer that i64 cannot hold is the nearest float.
GK_API gk_status gk_json_read(gk_context *cx, const char *path, gk_json **out);

// The same, where `what` names the call in messages.
GK_API gk_status gk_json_read_as(gk_context *cx, const char *what, const char *path, gk_json **out);

// The same for a text, which has a zero after its bytes. Messages call it `source`, and count its
// lines from `first_line`.
GK_API gk_status gk_json_parse(gk_context *cx, const char *what, const char *source,
                               int64_t first_line, const char *text, size_t bytes, gk_json **out);

GK_API void gk_json_release(gk_json *root);  // NULL is ignored

// ---- CSV. docs/csv.md gives the meaning of the options. ----

// A column's name or, if that is NULL, its position: from 1, or back from -1.
typedef struct {
  const char *name;
  int64_t position;
} gk_csv_selector;

typedef enum { GK_CSV_FIND_HEADER, GK_CSV_HEADER, GK_CSV_NO_HEADER } gk_csv_header;

// An option that was not given is 0 or NULL, but -1 for `skip` and `rows`.
typedef struct {
  gk_dtype dtype;
  char delimiter, decimal;
  const char *encoding;
  gk_csv_header header;
  int64_t skip, rows;
  const gk_csv_selector *columns, *labels;
  const char *const *missing;
  size_t column_count, label_count, missing_count;
} gk_csv_options;

typedef struct {
  const char *name;     // NULL if there is no header
  int64_t position;     // in the file, from 1
  const char **labels;  // by their codes; NULL for a column of numbers
  size_t label_count;
} gk_csv_column;

typedef struct {
  size_t count;
  gk_csv_column *columns;
  char *store;      // of the names and labels
  uint32_t *lines;  // where each row starts in the file, from 1
} gk_csv;

// `values` gets [rows, columns], and is never a destination.
GK_API gk_status gk_csv_load(gk_context *cx, const char *path, gk_device device,
                             const gk_csv_options *options, gk_tensor **values, gk_csv **out);
GK_API void gk_csv_release(gk_csv *csv);  // NULL is ignored

typedef struct {
  char delimiter, decimal;
  const gk_csv_column *columns;  // or NULL
  size_t column_count;
} gk_csv_format;

GK_API gk_status gk_csv_save(gk_context *cx, const char *path, const gk_tensor *x,
                             const gk_csv_format *format);

// ---- Pictures. docs/pictures.md gives the meaning of the options. ----

typedef enum {
  GK_PICTURE_AUTO,
  GK_PICTURE_HEATMAP,
  GK_PICTURE_HWC,
  GK_PICTURE_CHW,
} gk_picture_mode;

typedef enum {
  GK_COLORMAP_AUTO,
  GK_COLORMAP_SEQUENTIAL,
  GK_COLORMAP_DIVERGING,
  GK_COLORMAP_GRAY,
} gk_colormap;

typedef enum { GK_PICTURE_BY_MODE, GK_PICTURE_ABSMAX, GK_PICTURE_MEAN } gk_picture_reduction;

typedef struct {
  gk_picture_mode mode;
  gk_colormap colormap;
  gk_picture_reduction reduction;
  double min, max;  // finite, or NaN for the default
  int64_t size;     // or 0
} gk_picture_options;

// Draws `s` or, if that is NULL, `t`. `range` gets the values at the two ends of the colours.
GK_API gk_status gk_png_save(gk_context *cx, const char *path, const gk_tensor *t,
                             const gk_sparse *s, const gk_picture_options *options,
                             double range[2]);

#endif
