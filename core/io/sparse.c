// Sparse tensors and layouts as the plain tensors that a file holds, and back.
#include "io/sparse.h"

#include "io/quantized.h"
#include "ops/sparse/sparse.h"

enum { SHAPE_PART, PLACES_PART, MASKS_PART, VALUES_PART };

static const struct {
  const char *form, *noun;
  const char *suffix[MAX_PARTS];
} KINDS[] = {
    [GK_STORED_LAYOUT] = {"layout/1", "layout", {".shape", ".blocks", ".masks"}},
    [GK_STORED_SPARSE] = {"sparse/1",
                          "sparse tensor",
                          {".layout.shape", ".layout.blocks", ".layout.masks", ".blocks"}},
    [GK_STORED_UNKNOWN] = {0},
};

const char *form_owner(const char *key) {
  return strncmp(key, FORM_PREFIX, strlen(FORM_PREFIX)) == 0 ? key + strlen(FORM_PREFIX) : NULL;
}

gk_stored_kind form_kind(const char *form) {
  if (strcmp(form, KINDS[GK_STORED_LAYOUT].form) == 0) return GK_STORED_LAYOUT;
  return strcmp(form, KINDS[GK_STORED_SPARSE].form) == 0 ? GK_STORED_SPARSE : GK_STORED_UNKNOWN;
}

const char *part_name(op_frame *op, const char *name, gk_stored_kind kind, int position) {
  const char *suffix = position < MAX_PARTS ? KINDS[kind].suffix[position] : NULL;
  return suffix ? op_format(op, "%s%s", name, suffix) : NULL;
}

// ---- Saving ----

// Appends the parts of one item to `contents`.
static void add_parts(op_frame *op, const gk_named_value *item, file_contents *contents) {
  gk_stored_kind kind = item->sparse ? GK_STORED_SPARSE : GK_STORED_LAYOUT;
  gk_layout_tensors t = {0};
  op_check(op, gk_layout_export(op->cx, item->sparse ? item->sparse->layout : item->layout, &t));
  const gk_tensor *parts[MAX_PARTS] = {op_adopt(op, t.shape), op_adopt(op, t.blocks),
                                       op_adopt(op, t.masks),
                                       item->sparse ? item->sparse->blocks : NULL};
  const char *name;
  for (int i = 0; (name = part_name(op, item->name, kind, i)); i++) {
    contents->tensors[contents->count++] = (file_item){name, parts[i]};
  }
  const char *key = op_format(op, FORM_PREFIX "%s", item->name);
  if (key) set_member(op, contents->metadata, key, json_string(KINDS[kind].form));
}

void split_into_parts(op_frame *op, const gk_named_value *values, size_t count,
                      file_contents *contents) {
  contents->tensors = op_host_memory(op, count, MAX_PARTS * sizeof *contents->tensors);
  for (size_t i = 0; i < count && op_ok(op); i++) {
    if (!values[i].tensor) {
      add_parts(op, &values[i], contents);
    } else if (dtype_is_quantized(values[i].tensor->dtype)) {
      add_pair(op, &values[i], contents);
    } else {
      contents->tensors[contents->count++] = (file_item){values[i].name, values[i].tensor};
    }
  }
}

// ---- Loading ----

static bool check_kind(op_frame *op, const gk_reader *r, const char *name, gk_stored_kind kind) {
  return OP_REQUIRE(op, name, "the name is missing") && check_known(op, r, name) &&
         FILE_REQUIRE(op, reader_path(r), gk_reader_kind(r, name) == kind,
                      "it has no %s \"%.200s\"", KINDS[kind].noun, name);
}

static gk_tensor *read_part(op_frame *op, gk_reader *r, const char *name, gk_device device,
                            const gk_read_options *options) {
  gk_tensor *t = NULL;
  if (op_ok(op)) op_check(op, gk_reader_read(op->cx, r, name, device, options, &t));
  return op_adopt(op, t);
}

static gk_layout *read_layout(op_frame *op, gk_reader *r, const char *name, gk_stored_kind kind) {
  gk_tensor *parts[VALUES_PART];
  for (int i = 0; i < VALUES_PART; i++) {
    parts[i] = read_part(op, r, part_name(op, name, kind, i), (gk_device){GK_CPU, 0}, NULL);
  }
  if (!op_ok(op)) return NULL;
  gk_layout *layout = NULL;
  gk_layout_tensors tensors = {parts[SHAPE_PART], parts[PLACES_PART], parts[MASKS_PART]};
  gk_status status = gk_layout_import(op->cx, &tensors, &layout);
  if (status == GK_ERROR_ARGUMENT) {
    file_fail(op, reader_path(r), "%s \"%.200s\" is damaged: %s", KINDS[kind].noun, name,
              gk_last_error(op->cx));
  }
  op_check(op, status);
  return layout;
}

gk_status gk_reader_read_layout(gk_context *cx, gk_reader *r, const char *name, gk_layout **out) {
  op_frame op = op_begin(cx, "load");
  if (!check_kind(&op, r, name, GK_STORED_LAYOUT)) return op_end(&op);
  return op_end_layout(&op, read_layout(&op, r, name, GK_STORED_LAYOUT), out);
}

gk_status gk_reader_read_sparse_sized(gk_context *cx, gk_reader *r, const char *name,
                                      gk_device device, const gk_read_options *options,
                                      gk_sparse **out, size_t options_size) {
  op_frame op = op_begin(cx, "load");
  gk_read_options given = OP_OPTIONS(&op, gk_read_options, options, options_size);
  if (!check_kind(&op, r, name, GK_STORED_SPARSE)) return op_end(&op);
  SCOPED_LAYOUT layout = read_layout(&op, r, name, GK_STORED_SPARSE);
  const char *part = part_name(&op, name, GK_STORED_SPARSE, VALUES_PART);
  gk_tensor *blocks = read_part(&op, r, part, device, &given);
  if (FILE_REQUIRE(&op, reader_path(r), shape_equal(blocks->shape, blocks_shape(layout)),
                   "sparse tensor \"%.200s\" is damaged: its blocks have shape %s, not %s", name,
                   SHAPE_TEXT(blocks->shape), SHAPE_TEXT(blocks_shape(layout))) &&
      op_device(&op, device)) {
    op_clear_absent(&op, layout, blocks);
  }
  return op_end_sparse(&op, layout, blocks, out);
}
