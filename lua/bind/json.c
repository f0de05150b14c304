// Reading a JSON file, such as a checkpoint's config.json, for the parts written in Lua.
#include "bind/bind.h"

static void release_json(void *object) {
  gk_json_release(object);
}

static const handle_kind JSON_HANDLE = {"gk.Json", "JSON tree", release_json};

static void push_json(lua_State *L, const gk_json *value) {
  luaL_checkstack(L, 3, NULL);
  switch (value->kind) {
    case GK_JSON_NULL: lua_pushnil(L); return;
    case GK_JSON_BOOLEAN: lua_pushboolean(L, value->number.integer != 0); return;
    case GK_JSON_STRING: lua_pushstring(L, value->text); return;
    case GK_JSON_NUMBER:
      value->number.is_integer ? lua_pushinteger(L, value->number.integer)
                               : lua_pushnumber(L, value->number.real);
      return;
    default: lua_newtable(L);
  }
  for (size_t i = 0; i < value->count; i++) {
    const gk_json *item = &value->items[i];
    push_json(L, item);
    item->key ? lua_setfield(L, -2, item->key) : lua_rawseti(L, -2, (lua_Integer)i + 1);
  }
}

// Objects and arrays become tables, and null becomes nil.
static int read_json(call *c) {
  const char *path = arg_string(c, 1, "path");
  handle *owner = push_local_handle(c, &JSON_HANDLE);
  gk_json *root;
  CORE(c, gk_json_read(c->cx, path, &root));
  owner->object = root;
  push_json(c->L, root);
  return 1;
}

void open_json(const tables *t) {
  static const binding functions[] = {{"read_json", read_json}, {0}};
  add_functions(t->L, t->internal, functions);
}
