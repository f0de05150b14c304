// Describing and reading the plain and quantised tensors of a reader, and its strings.
#include "io/quantized.h"
#include "io/reader.h"
#include "io/sparse.h"

static bool check_plain(op_frame *op, const gk_reader *r, const char *name) {
  return check_known(op, r, name) &&
         FILE_REQUIRE(op, r->path, gk_reader_kind(r, name) == GK_STORED_TENSOR,
                      "\"%.200s\" is stored as %.40s, not as a plain tensor", name,
                      find_listed(r, name)->form);
}

// The tensor, whose file becomes the current one.
static const stored_tensor *find_stored(op_frame *op, gk_reader *r, const char *name) {
  const entry *e = find_entry(r, name);
  if (!OP_REQUIRE(op, name, "the name is missing") || !check_plain(op, r, name) ||
      !FILE_REQUIRE(op, r->path, e, "it has no tensor \"%.200s\"", name) ||
      !use_file_of(op, r, e)) {
    return NULL;
  }
  const char *path = e->file->in.path;
  const stored_tensor *t =
      bsearch(&name, e->file->tensors, e->file->count, sizeof *t, compare_names);
  if (!t) file_fail(op, path, "it has no tensor \"%.200s\", though the index says so", name);
  return t;
}

// The same, if gk can read it.
static const stored_tensor *locate(op_frame *op, gk_reader *r, const char *name) {
  const stored_tensor *t = find_stored(op, r, name);
  if (!t) return NULL;
  const char *path = r->archive ? r->path : r->current->in.path;
  bool readable =
      FILE_REQUIRE(op, r->current->in.path, !t->character,
                   "a tensor cannot hold strings of dtype %.40s; give strings = true",
                   t->type_name) &&
      FILE_REQUIRE(op, path, t->type, "tensor \"%.200s\" has dtype %.40s, which gk cannot read",
                   name, t->type_name) &&
      FILE_REQUIRE(op, path, t->axes <= GK_MAX_AXES,
                   "tensor \"%.200s\" has %zu axes; the most is %d", name, t->axes, GK_MAX_AXES);
  return readable ? t : NULL;
}

static const listed *find_pair(const gk_reader *r, const char *name) {
  const listed *item = find_listed(r, name);
  return item && item->codes ? item : NULL;
}

// What a plain tensor or a pair loads as, if gk can read it.
static bool describe(op_frame *op, gk_reader *r, const char *name, loaded_as *out) {
  const listed *pair = find_pair(r, name);
  const stored_tensor *t = locate(op, r, pair ? pair->codes->name : name);
  if (t && pair) {
    const stored_tensor *scales = locate(op, r, pair->scales->name);
    gk_dtype named_as = strcmp(name, t->name) == 0 ? GK_FP8 : GK_MXFP4;
    return scales && describe_pair(op, r->path, named_as, t, scales, out);
  }
  if (t) *out = (loaded_as){t->type->dtype, t->shape};
  return t && (!r->joins_pairs || !find_listed(r, name) || check_unpaired(op, r->path, t));
}

gk_status gk_reader_describe(gk_context *cx, gk_reader *r, const char *name, gk_dtype *dtype,
                             gk_shape *shape) {
  op_frame op = op_begin(cx, "load");
  loaded_as as;
  if (!describe(&op, r, name, &as)) return op_end(&op);
  if (dtype) *dtype = as.dtype;
  if (shape) *shape = as.shape;
  return op_end(&op);
}

gk_status gk_reader_stored_dtype(gk_context *cx, gk_reader *r, const char *name,
                                 const char **stored_dtype, bool *readable) {
  op_frame op = op_begin(cx, "load");
  const listed *pair = find_pair(r, name);
  if (pair) find_stored(&op, r, pair->scales->name);
  const stored_tensor *t = find_stored(&op, r, pair ? pair->codes->name : name);
  if (t) {
    *stored_dtype = t->type ? t->type->safetensors : t->type_name;
    gk_status status = gk_reader_describe(cx, r, name, NULL, NULL);
    *readable = status == GK_OK;
    if (status != GK_ERROR_FILE) op_check(&op, status);
  }
  return op_end(&op);
}

// Fills `target` from a stored tensor's element number `first` on. A u8 target gets the bytes of an
// 8-bit type as they are.
static void read_run(op_frame *op, gk_reader *r, const char *name, int64_t first,
                     gk_tensor *target) {
  const stored_tensor *t = locate(op, r, name);
  if (!t || !target) return;
  stored_tensor run = *t;
  run.begin += first * t->type->size;
  if (target->dtype == GK_U8 && t->type->size == 1) run.type = stored_type_of(GK_U8);
  gk_tensor *packed =
      gk_tensor_is_contiguous(target) ? target : op_temporary(op, target->dtype, target->shape);
  if (read_elements(op, &r->current->in, &run, packed) && packed != target) {
    op_copy(op, target, packed);
  }
}

static void read_pair(op_frame *op, gk_reader *r, const listed *pair, gk_tensor *q) {
  if (!op_clear_padding(op, q)) return;
  read_run(op, r, pair->codes->name, 0, op_codes(op, q));
  read_run(op, r, pair->scales->name, 0, op_scales(op, q));
  if (q->dtype == GK_MXFP4) op_reorder_codes(op, op_codes(op, q));
}

gk_status gk_reader_read_sized(gk_context *cx, gk_reader *r, const char *name, gk_device device,
                               const gk_read_options *options, gk_tensor **out,
                               size_t options_size) {
  op_frame op = op_begin(cx, "load");
  gk_read_options given = OP_OPTIONS(&op, gk_read_options, options, options_size);
  bool casts = given.cast_floats;
  if (casts) op_dtype(&op, "dtype", given.float_dtype, FLOAT_TYPES | TYPE(GK_F64));
  op_check(&op, refuse_capture(cx, "reading a file"));
  loaded_as as;
  if (!describe(&op, r, name, &as) || !op_device(&op, device)) return op_end(&op);
  gk_dtype dtype = casts && dtype_is_real(as.dtype) ? given.float_dtype : as.dtype;
  gk_tensor *target = op_result(&op, "out", out, dtype, as.shape);
  if (dtype_is_quantized(dtype)) {
    read_pair(&op, r, find_pair(r, name), target);
  } else {
    read_run(&op, r, name, 0, target);
  }
  return op_end(&op);
}

gk_status gk_reader_read_part(gk_context *cx, gk_reader *r, const char *name, int64_t first,
                              gk_tensor *target) {
  op_frame op = op_begin(cx, "load");
  op_check(&op, refuse_capture(cx, "reading a file"));
  const stored_tensor *t = locate(&op, r, name);
  int64_t count = gk_tensor_numel(target);
  if (t && op_target(&op, "target", target, ALL_TYPES) &&
      OP_REQUIRE(&op, !t->column_major && first >= 0 && first <= shape_numel(t->shape) - count,
                 "tensor \"%.200s\" has no run of %" PRId64 " elements after %" PRId64, name, count,
                 first)) {
    read_run(&op, r, name, first, target);
  }
  return op_end(&op);
}

gk_status gk_reader_read_strings(gk_context *cx, gk_reader *r, const char *name, gk_tensor **out) {
  op_frame op = op_begin(cx, "load");
  op_check(&op, refuse_capture(cx, "reading a file"));
  const stored_tensor *t = find_pair(r, name) ? NULL : find_stored(&op, r, name);
  if (!t || !t->character) return op_end(&op);
  input_file *in = &r->current->in;
  bool is_vector = t->axes == 1 || (t->axes == 2 && t->shape.size[1] == 1);
  int64_t each = t->characters * t->character->size, bytes = t->end - t->begin;
  if (FILE_REQUIRE(&op, in->path, is_vector,
                   "strings must be a vector or a column, not of shape %s", SHAPE_TEXT(t->shape)) &&
      FILE_REQUIRE(&op, in->path, bytes % each == 0 && bytes / each == t->shape.size[0],
                   "its %" PRId64 " bytes are not %" PRId64 " strings of dtype %.40s", bytes,
                   t->shape.size[0], t->type_name) &&
      op_device(&op, (gk_device){GK_CPU, 0})) {
    stored_tensor matrix = *t;
    matrix.type = t->character;
    matrix.shape = SHAPE(t->shape.size[0], t->characters);
    matrix.column_major = false;
    read_elements(&op, in, &matrix, op_result(&op, "out", out, matrix.type->dtype, matrix.shape));
  }
  return op_end(&op);
}
