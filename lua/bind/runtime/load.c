// gk.load, and gk.inspect, which describes what loading would read.
#include <string.h>

#include "bind/runtime/sparse.h"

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

// ---- For lua/gk/models, which reads a checkpoint one tensor at a time ----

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

void open_load(const tables *t) {
  static const binding functions[] = {{"load", load, LOAD}, {"inspect", inspect, INSPECT}, {0}};
  static const binding helpers[] = {{"open_reader", open_reader},
                                    {"describe_stored", describe_stored},
                                    {"read_part", read_part},
                                    {0}};
  add_functions(t->L, t->module, functions);
  add_functions(t->L, t->internal, helpers);
}
