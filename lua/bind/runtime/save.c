// gk.save. The strings and tensors stay alive in the caller's tables.
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "bind/runtime/sparse.h"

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

// ---- For lua/gk/models, which writes a checkpoint one tensor at a time ----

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

void open_save(const tables *t) {
  static const binding functions[] = {{"save", save}, {0}};
  static const binding helpers[] = {{"check_svg_name", check_svg_name},
                                    {"save_checkpoint", save_checkpoint},
                                    {"make_folder", make_folder},
                                    {"copy_file", copy_file},
                                    {0}};
  add_functions(t->L, t->module, functions);
  add_functions(t->L, t->internal, helpers);
}
