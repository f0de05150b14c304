// Files: gk.load, gk.inspect and gk.save.
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "bind/runtime/sparse.h"

// ---- gk.load, and gk.inspect, which describes what loading would read ----

static void release_reader(void *object) {
  gk_reader_close(object);
}

static const handle_kind READER_HANDLE = {"gk.Reader", "reader", release_reader};

#define LAST_CODE_POINT 0x10FFFF

enum { LOAD, INSPECT };

typedef struct {
  const char *path;
  gk_reader *reader;
  bool quantized, strings;
  gk_device device;
  gk_read_options options;
} load_request;

// Checks the header of the name's shard, so that damage is found before any tensor is made.
static void check_loadable(call *c, const load_request *r, const char *name) {
  gk_stored_kind kind = gk_reader_kind(r->reader, name);
  bool may_be_strings = r->strings && gk_reader_has(r->reader, name);
  if (kind != GK_STORED_SPARSE && kind != GK_STORED_LAYOUT && !may_be_strings) {
    CORE(c, gk_reader_describe(c->cx, r->reader, name, NULL, NULL));
  }
  if (!gk_reader_has(r->reader, name)) {
    raise_error(c, "%s: \"%s\" is part of %sa sparse tensor or a layout; ask for the whole",
                r->path, name, r->quantized ? "a quantised tensor, " : "");
  }
}

// Adds a name to the set on top of the stack. To inspect one that is absent is no error.
static void select_name(call *c, const load_request *r, const char *name) {
  if (c->variant == LOAD) check_loadable(c, r, name);
  if (!gk_reader_has(r->reader, name)) return;
  lua_pushboolean(c->L, true);
  lua_setfield(c->L, -2, name);
}

static void select_prefix(call *c, const load_request *r, const char *prefix) {
  bool found = !*prefix || c->variant == INSPECT;
  for (size_t i = 0; i < gk_reader_count(r->reader); i++) {
    const char *name = gk_reader_name(r->reader, i);
    if (strncmp(name, prefix, strlen(prefix)) != 0) continue;
    select_name(c, r, name);
    found = true;
  }
  if (found) return;
  const char *first = gk_reader_name(r->reader, 0);
  raise_error(c, "%s: no tensor's name starts with \"%s\"%s", r->path, prefix,
              first ? lua_pushfstring(c->L, " (the first is \"%s\")", first) : "");
}

static void select_list(call *c, const load_request *r, int list) {
  for (lua_pushnil(c->L); lua_next(c->L, list); lua_pop(c->L, 2)) {
    if (!lua_isinteger(c->L, -2)) raise_argument(c, -2, "a key of only", "a position in a list");
    const char *name = arg_string(c, -1, "a name in only");
    lua_pushvalue(c->L, -3);
    select_name(c, r, name);
  }
}

// Pushes the set of the names that the option `only` asks for.
static void push_selection(call *c, const load_request *r, int only) {
  lua_newtable(c->L);
  if (lua_istable(c->L, only)) {
    select_list(c, r, only);
  } else if (lua_isnil(c->L, only) || lua_type(c->L, only) == LUA_TSTRING) {
    select_prefix(c, r, OR_DEFAULT(arg_string, c, only, "only", ""));
  } else {
    raise_argument(c, only, "only", "a prefix or a list of names");
  }
}

static void push_description(call *c, const load_request *r, const char *name,
                             gk_stored_kind kind) {
  static const char *const types[] = {[GK_STORED_TENSOR] = "tensor",
                                      [GK_STORED_LAYOUT] = "layout",
                                      [GK_STORED_SPARSE] = "sparse",
                                      [GK_STORED_UNKNOWN] = "unknown"};
  lua_createtable(c->L, 0, 4);
  set_string(c->L, "type", types[kind]);
  if (kind != GK_STORED_TENSOR) return;
  const char *stored_dtype;
  bool readable;
  CORE(c, gk_reader_stored_dtype(c->cx, r->reader, name, &stored_dtype, &readable));
  set_string(c->L, "stored_dtype", stored_dtype);
  if (!readable) return;
  gk_dtype dtype;
  gk_shape shape;
  CORE(c, gk_reader_describe(c->cx, r->reader, name, &dtype, &shape));
  set_string(c->L, "dtype", gk_dtype_name(dtype));
  push_shape(c->L, &shape);
  lua_setfield(c->L, -2, "shape");
}

// One row of gk_reader_read_strings, as UTF-8 and without its padding.
static void push_string(call *c, const load_request *r, const gk_tensor *characters, int64_t row) {
  int64_t width = gk_tensor_shape(characters)->size[1], length = width;
  if (gk_tensor_dtype(characters) == GK_U8) {
    const char *bytes = (const char *)gk_tensor_data(characters) + row * width;
    while (length > 0 && !bytes[length - 1]) length--;
    lua_pushlstring(c->L, bytes, (size_t)length);
    return;
  }
  const uint32_t *points = (const uint32_t *)gk_tensor_data(characters) + row * width;
  while (length > 0 && !points[length - 1]) length--;
  luaL_Buffer text;
  luaL_buffinit(c->L, &text);
  for (int64_t i = 0; i < length; i++) {
    if (points[i] > LAST_CODE_POINT) {
      raise_error(c, "%s: string %I is not Unicode", r->path, (lua_Integer)row + 1);
    }
    lua_pushfstring(c->L, "%U", (long)points[i]);
    luaL_addvalue(&text);
  }
  luaL_pushresult(&text);
}

// Pushes an array of strings, or nothing if the name is that of a tensor.
static bool push_strings(call *c, const load_request *r, const char *name) {
  gk_tensor **characters = push_tensor(c);
  CORE(c, gk_reader_read_strings(c->cx, r->reader, name, characters));
  if (!*characters) {
    lua_pop(c->L, 1);
    return false;
  }
  lua_newtable(c->L);
  for (int64_t row = 0; row < gk_tensor_shape(*characters)->size[0]; row++) {
    push_string(c, r, *characters, row);
    lua_rawseti(c->L, -2, row + 1);
  }
  lua_remove(c->L, -2);
  return true;
}

static void push_stored(call *c, const load_request *r, const char *name) {
  gk_stored_kind kind = gk_reader_kind(r->reader, name);
  if (c->variant == INSPECT) {
    push_description(c, r, name, kind);
  } else if (kind == GK_STORED_LAYOUT) {
    gk_layout **layout = push_layout(c);
    CORE(c, gk_reader_read_layout(c->cx, r->reader, name, layout));
  } else if (kind == GK_STORED_SPARSE) {
    gk_sparse **s = push_sparse(c);
    CORE(c, gk_reader_read_sparse(c->cx, r->reader, name, r->device, &r->options, s));
  } else if (!r->strings || !push_strings(c, r, name)) {
    gk_tensor **t = push_tensor(c);
    CORE(c, gk_reader_read(c->cx, r->reader, name, r->device, &r->options, t));
  }
}

// Turns the set on top of the stack into the tensors. Names in order mostly follow the files.
static void read_selection(call *c, const load_request *r) {
  for (size_t i = 0; i < gk_reader_count(r->reader); i++) {
    const char *name = gk_reader_name(r->reader, i);
    bool selected = lua_getfield(c->L, -1, name) != LUA_TNIL;
    lua_pop(c->L, 1);
    if (!selected) continue;
    push_stored(c, r, name);
    lua_setfield(c->L, -2, name);
  }
}

static void push_metadata(lua_State *L, const gk_reader *reader) {
  lua_newtable(L);
  for (const char *key = NULL; (key = gk_reader_next_key(reader, key));) {
    set_string(L, key, gk_reader_metadata(reader, key));
  }
}

static void warn_of_other_version(lua_State *L, const gk_reader *reader) {
  const char *chosen, *other = gk_reader_passed_over(reader, &chosen);
  if (!other) return;
  warn_once(L, lua_pushfstring(L,
                               "load: the folder holds a checkpoint twice; by the files' times, %s "
                               "is read and not %s. Remove the one that is out of date",
                               chosen, other));
  lua_pop(L, 1);
}

static gk_reader *open_into(call *c, handle *owner, const char *path, bool quantized) {
  gk_reader *reader;
  CORE(c, (quantized ? gk_reader_open_quantized : gk_reader_open)(c->cx, path, &reader));
  owner->object = reader;
  warn_of_other_version(c->L, reader);
  return reader;
}

// The value of the option `quantized` follows that of `only` on the stack.
static int read_path(call *c, load_request *r, int only) {
  r->quantized = OR_DEFAULT(arg_boolean, c, only + 1, "quantized", false);
  r->reader = open_into(c, push_local_handle(c, &READER_HANDLE), r->path, r->quantized);
  if (gk_reader_is_npy(r->reader)) {
    if (!lua_isnil(c->L, only)) {
      raise_error(c, "%s: only selects by name, but an npy file has one unnamed array", r->path);
    }
    push_stored(c, r, "");
    return 1;
  }
  push_selection(c, r, only);
  read_selection(c, r);
  push_metadata(c->L, r->reader);
  return 2;
}

static int load(call *c) {
  enum { DEVICE, DTYPE, ONLY, QUANTIZED, STRINGS };
  load_request r = {.path = arg_string(c, 1, "path")};
  int options = arg_options(c, 2, NAMES("device", "dtype", "only", "quantized", "strings"));
  r.strings = OR_DEFAULT(arg_boolean, c, options + STRINGS, "strings", false);
  r.device = OR_DEFAULT(arg_device, c, options + DEVICE, "device", default_device(c));
  r.options.cast_floats = !lua_isnil(c->L, options + DTYPE);
  if (r.options.cast_floats) r.options.float_dtype = arg_dtype(c, options + DTYPE, "dtype");
  return read_path(c, &r, options + ONLY);
}

static int inspect(call *c) {
  load_request r = {.path = arg_string(c, 1, "path")};
  return read_path(c, &r, arg_options(c, 2, NAMES("only", "quantized")));
}

// ---- gk.save. The strings and tensors stay alive in the caller's tables. ----

typedef void entry_reader(call *c, void *item, const char *key, const char *label);

static void read_tensor_entry(call *c, void *item, const char *key, const char *label) {
  gk_named_value *named = item;
  *named = (gk_named_value){key};
  if (is_sparse(c, -2)) {
    named->sparse = arg_sparse(c, -2, label);
  } else if (to_handle(c->L, -2, &LAYOUT_HANDLE)) {
    named->layout = arg_layout(c, -2, label);
  } else {
    named->tensor = arg_tensor(c, -2, label);
  }
}

static void read_metadata_entry(call *c, void *item, const char *key, const char *label) {
  *(gk_metadata_entry *)item = (gk_metadata_entry){key, arg_string(c, -2, label)};
}

// Pushes an array with an item for each entry of a table with string keys. `read` finds the value
// on the stack, under its label.
static void *push_entries(call *c, int table, const char *name, entry_reader *read,
                          size_t item_size, size_t *count) {
  lua_State *L = c->L;
  if (!lua_istable(L, table)) raise_argument(c, table, name, "a table");
  size_t room = 0;
  for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1)) room++;
  char *items = lua_newuserdatauv(L, room * item_size, 0);
  const char *key_label = lua_pushfstring(L, "a name in %s", name);
  for (lua_pushnil(L); *count < room && lua_next(L, table); lua_pop(L, 2)) {
    const char *key = arg_string(c, -2, key_label);
    read(c, items + (*count)++ * item_size, key, lua_pushfstring(L, "%s[\"%s\"]", name, key));
  }
  return items;
}

static bool is_beside(lua_State *L, const char *path, const char *own_name, const char *name) {
  lua_pushlstring(L, path, (size_t)(own_name - path));
  bool exists = access(lua_pushfstring(L, "%s%s", lua_tostring(L, -1), name), F_OK) == 0;
  lua_pop(L, 2);
  return exists;
}

// A file under one of transformers' names, which that library would pass over or refuse.
static void warn_about_transformers(lua_State *L, const char *path, const gk_save_options *o) {
  static const char whole[] = "model.safetensors";
  const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
  bool is_index = strcmp(name, "model.safetensors.index.json") == 0;
  if (!is_index && strcmp(name, whole) != 0) return;
  if (is_index && is_beside(L, path, name, whole)) {
    warn_once(L, lua_pushfstring(L,
                                 "save: transformers will load the older %s in place of %s; remove "
                                 "it if it is out of date",
                                 whole, path));
  }
  bool lacks_format = o->metadata_count > 0;
  for (size_t i = 0; i < o->metadata_count; i++) {
    if (strcmp(o->metadata[i].key, "format") == 0) lacks_format = false;
  }
  if (lacks_format && is_beside(L, path, name, "config.json")) {
    warn_once(L, lua_pushfstring(
                     L, "save: transformers 4 will refuse %s; add format = \"pt\" to its metadata",
                     path));
  }
}

enum { METADATA, SHARD_BYTES, DRY_RUN, COMPRESS };

static bool is_npz_name(const char *path) {
  const char *dot = strrchr(path, '.');
  return dot && strcasecmp(dot, ".npz") == 0;
}

static void save_npz(call *c, const char *path, int options, bool is_dry) {
  if (!lua_isnil(c->L, options + METADATA) || !lua_isnil(c->L, options + SHARD_BYTES)) {
    raise_error(c, "an npz file has no metadata or shards; save a .safetensors file");
  }
  gk_npz_options o = {OR_DEFAULT(arg_boolean, c, options + COMPRESS, "compress", false)};
  size_t count = 0;
  const gk_named_value *tensors =
      push_entries(c, 2, "tensors", read_tensor_entry, sizeof *tensors, &count);
  CORE(c, is_dry ? gk_check_save_npz(c->cx, path, tensors, count)
                 : gk_save_npz(c->cx, path, tensors, count, &o));
}

static void save_table(call *c, const char *path, int options, bool is_dry) {
  gk_save_options o = {0};
  if (!lua_isnil(c->L, options + SHARD_BYTES)) {
    o.shard_bytes = arg_integer(c, options + SHARD_BYTES, "shard_bytes");
    if (o.shard_bytes <= 0) raise_argument(c, options + SHARD_BYTES, "shard_bytes", "positive");
  }
  if (!lua_isnil(c->L, options + METADATA)) {
    o.metadata = push_entries(c, options + METADATA, "metadata", read_metadata_entry,
                              sizeof *o.metadata, &o.metadata_count);
  }
  size_t count = 0;
  const gk_named_value *tensors =
      push_entries(c, 2, "tensors", read_tensor_entry, sizeof *tensors, &count);
  if (is_dry) {
    CORE(c, gk_check_save_safetensors(c->cx, path, tensors, count, &o));
    return;
  }
  CORE(c, gk_save_safetensors(c->cx, path, tensors, count, &o));
  warn_about_transformers(c->L, path, &o);
}

static void save_tensor(call *c, const char *path, int options, bool is_dry) {
  const gk_tensor *t = arg_tensor(c, 2, "the tensor");
  if (!lua_isnil(c->L, options + METADATA) || !lua_isnil(c->L, options + SHARD_BYTES)) {
    raise_error(c, "an npy file has no metadata or shards; save a table of named tensors");
  }
  CORE(c, (is_dry ? gk_check_save_npy : gk_save_npy)(c->cx, path, t));
}

static int save(call *c) {
  const char *path = arg_string(c, 1, "path");
  int options = arg_options(c, 3, NAMES("metadata", "shard_bytes", "dry_run", "compress"));
  bool is_dry = OR_DEFAULT(arg_boolean, c, options + DRY_RUN, "dry_run", false);
  if (lua_istable(c->L, 2) && is_npz_name(path)) {
    save_npz(c, path, options, is_dry);
  } else if (OR_DEFAULT(arg_boolean, c, options + COMPRESS, "compress", false)) {
    raise_error(c, "compress is for a table of named tensors in an .npz file, not for %s", path);
  } else if (lua_istable(c->L, 2)) {
    save_table(c, path, options, is_dry);
  } else if (to_handle(c->L, 2, &TENSOR_HANDLE)) {
    save_tensor(c, path, options, is_dry);
  } else if (is_sparse(c, 2) || to_handle(c->L, 2, &LAYOUT_HANDLE)) {
    raise_error(c, "a sparse tensor or a layout needs a name: save {name = value} as safetensors");
  } else {
    raise_argument(c, 2, "the second argument", "a tensor or a table of named tensors");
  }
  return 0;
}

static int check_svg_name(call *c) {
  CORE(c, gk_check_ending(c->cx, "layout.save_svg", arg_string(c, 1, "path"), GK_FORMAT_SVG));
  return 0;
}

// ---- For lua/gk/models, which reads and writes a checkpoint one tensor at a time ----

// (path) gives a reader, and an array of its names in order.
static int open_reader(call *c) {
  const char *path = arg_string(c, 1, "path");
  const gk_reader *reader = open_into(c, push_handle(c, &READER_HANDLE), path, false);
  lua_newtable(c->L);
  for (size_t i = 0; i < gk_reader_count(reader); i++) {
    lua_pushstring(c->L, gk_reader_name(reader, i));
    lua_rawseti(c->L, -2, (lua_Integer)i + 1);
  }
  return 2;
}

// (reader, name) gives an entry of gk.inspect.
static int describe_stored(call *c) {
  load_request r = {.reader = arg_object(c, 1, "reader", &READER_HANDLE)};
  const char *name = arg_string(c, 2, "name");
  push_description(c, &r, name, gk_reader_kind(r.reader, name));
  return 1;
}

// (reader, name, the elements to skip, target)
static int read_part(call *c) {
  gk_reader *reader = arg_object(c, 1, "reader", &READER_HANDLE);
  const char *name = arg_string(c, 2, "name");
  int64_t first = arg_integer(c, 3, "first");
  CORE(c, gk_reader_read_part(c->cx, reader, name, first, arg_tensor(c, 4, "target")));
  return 0;
}

enum { VALUES_FUNCTION = 4, LATEST_RESULT };

static int call_for_values(lua_State *L) {
  lua_pushstring(L, lua_touserdata(L, 2));
  lua_remove(L, 2);
  lua_call(L, 1, 1);
  return 1;
}

// No error may pass through the core, so the result or the error waits on the stack.
static const gk_tensor *values_from_lua(void *state, const char *name) {
  lua_State *L = state;
  lua_pushcfunction(L, call_for_values);
  lua_pushvalue(L, VALUES_FUNCTION);
  lua_pushlightuserdata(L, (void *)name);
  lua_pcall(L, 2, 1, 0);
  lua_replace(L, LATEST_RESULT);
  const handle *h = to_handle(L, LATEST_RESULT, &TENSOR_HANDLE);
  return h && !h->freed ? h->tensor : NULL;
}

// (path, tensors that give the shapes and dtypes, shard_bytes or 0, a function from a name to the
// tensor with its values)
static int save_checkpoint(call *c) {
  static const gk_metadata_entry format = {"format", "pt"};
  const char *path = arg_string(c, 1, "path");
  const gk_save_options o = {&format, 1, arg_integer(c, 3, "shard_bytes")};
  lua_settop(c->L, LATEST_RESULT);
  size_t count = 0;
  const gk_named_value *tensors =
      push_entries(c, 2, "tensors", read_tensor_entry, sizeof *tensors, &count);
  const gk_tensor_source source = {values_from_lua, c->L};
  if (gk_save_checkpoint(c->cx, path, tensors, count, &o, &source) == GK_OK) return 0;
  if (lua_isnil(c->L, LATEST_RESULT) || to_handle(c->L, LATEST_RESULT, NULL)) raise_core_error(c);
  lua_pushvalue(c->L, LATEST_RESULT);
  return lua_error(c->L);
}

static int make_folder(call *c) {
  CORE(c, gk_make_folder(c->cx, arg_string(c, 1, "folder")));
  return 0;
}

static int copy_file(call *c) {
  CORE(c, gk_copy_file(c->cx, arg_string(c, 1, "from"), arg_string(c, 2, "to")));
  return 0;
}

void open_files(const tables *t) {
  static const binding functions[] = {
      {"load", load, LOAD}, {"inspect", inspect, INSPECT}, {"save", save}, {0}};
  static const binding helpers[] = {{"check_svg_name", check_svg_name},
                                    {"open_reader", open_reader},
                                    {"describe_stored", describe_stored},
                                    {"read_part", read_part},
                                    {"save_checkpoint", save_checkpoint},
                                    {"make_folder", make_folder},
                                    {"copy_file", copy_file},
                                    {0}};
  add_functions(t->L, t->module, functions);
  add_functions(t->L, t->internal, helpers);
}
