// gk.save. The strings and tensors stay alive in the caller's tables.
#include "bind/sparse.h"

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

enum { METADATA, SHARD_BYTES };

static void save_table(call *c, const char *path, int options) {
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
  CORE(c, gk_save_safetensors(c->cx, path, tensors, count, &o));
}

static void save_tensor(call *c, const char *path, int options) {
  const gk_tensor *t = arg_tensor(c, 2, "the tensor");
  if (!lua_isnil(c->L, options + METADATA) || !lua_isnil(c->L, options + SHARD_BYTES)) {
    raise_error(c, "an npy file has no metadata or shards; save a table of named tensors");
  }
  CORE(c, gk_save_npy(c->cx, path, t));
}

static int save(call *c) {
  const char *path = arg_string(c, 1, "path");
  int options = arg_options(c, 3, NAMES("metadata", "shard_bytes"));
  if (lua_istable(c->L, 2)) {
    save_table(c, path, options);
  } else if (to_handle(c->L, 2, &TENSOR_HANDLE)) {
    save_tensor(c, path, options);
  } else if (is_sparse(c, 2) || to_handle(c->L, 2, &LAYOUT_HANDLE)) {
    raise_error(c, "a sparse tensor or a layout needs a name: save {name = value} as safetensors");
  } else {
    raise_argument(c, 2, "the second argument", "a tensor or a table of named tensors");
  }
  return 0;
}

void open_save(const tables *t) {
  static const binding functions[] = {{"save", save}, {0}};
  add_functions(t->L, t->module, functions);
}
