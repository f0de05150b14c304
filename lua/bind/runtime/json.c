// The reading half of gk.json, which lua/gk/json.lua completes, and the saving of text.
#include "bind/bind.h"

// The registry's names for gk.json.null, and for the metatable that marks a table as an array.
#define NULL_VALUE "gk.json.null"
#define ARRAY_METATABLE "gk.json.array"

static void release_json(void *object) {
  gk_json_release(object);
}

static const handle_kind JSON_HANDLE = {"gk.Json", "JSON tree", release_json};

// With `omit_null`, an object's members that are null are left out. An array keeps its length.
static void push_json(lua_State *L, const gk_json *value, bool omit_null) {
  luaL_checkstack(L, 3, NULL);
  switch (value->kind) {
    case GK_JSON_NULL: lua_getfield(L, LUA_REGISTRYINDEX, NULL_VALUE); return;
    case GK_JSON_BOOLEAN: lua_pushboolean(L, value->number.integer != 0); return;
    case GK_JSON_STRING: lua_pushlstring(L, value->text, (size_t)value->number.integer); return;
    case GK_JSON_NUMBER:
      value->number.is_integer ? lua_pushinteger(L, value->number.integer)
                               : lua_pushnumber(L, value->number.real);
      return;
    case GK_JSON_ARRAY:
      lua_createtable(L, (int)value->count, 0);
      luaL_setmetatable(L, ARRAY_METATABLE);
      break;
    case GK_JSON_OBJECT: lua_createtable(L, 0, (int)value->count); break;
  }
  for (size_t i = 0; i < value->count; i++) {
    const gk_json *item = &value->items[i];
    if (omit_null && item->key && item->kind == GK_JSON_NULL) continue;
    if (item->key) lua_pushlstring(L, item->key, item->key_bytes);
    push_json(L, item, omit_null);
    item->key ? lua_rawset(L, -3) : lua_rawseti(L, -2, (lua_Integer)i + 1);
  }
}

static bool arg_omit_null(call *c, int index) {
  int options = arg_options(c, index, NAMES("omit_null"));
  return OR_DEFAULT(arg_boolean, c, options, "omit_null", false);
}

static int push_parsed(call *c, const char *source, int64_t first_line, bool omit_null) {
  size_t bytes;
  const char *text = lua_tolstring(c->L, 1, &bytes);
  handle *owner = push_local_handle(c, &JSON_HANDLE);
  gk_json *root;
  CORE(c, gk_json_parse(c->cx, c->name, source, first_line, text, bytes, &root));
  owner->object = root;
  push_json(c->L, root, omit_null);
  return 1;
}

static int decode(call *c) {
  if (lua_type(c->L, 1) != LUA_TSTRING) raise_argument(c, 1, "text", "a string");
  return push_parsed(c, "text", 1, arg_omit_null(c, 2));
}

// (text, path, the number of the line, omit_null)
static int decode_line(call *c) {
  luaL_checktype(c->L, 1, LUA_TSTRING);
  return push_parsed(c, arg_string(c, 2, "path"), arg_integer(c, 3, "line"),
                     lua_toboolean(c->L, 4));
}

static int load(call *c) {
  const char *path = arg_string(c, 1, "path");
  bool omit_null = arg_omit_null(c, 2);
  handle *owner = push_local_handle(c, &JSON_HANDLE);
  gk_json *root;
  CORE(c, gk_json_read_as(c->cx, c->name, path, &root));
  owner->object = root;
  push_json(c->L, root, omit_null);
  return 1;
}

// (path, text)
static int save_json(call *c) {
  size_t bytes;
  const char *path = arg_string(c, 1, "path"), *text = luaL_checklstring(c->L, 2, &bytes);
  CORE(c, gk_save_text(c->cx, c->name, path, GK_FORMAT_JSON, text, bytes));
  return 0;
}

static int null_text(lua_State *L) {
  lua_pushliteral(L, "null");
  return 1;
}

static void push_null(lua_State *L) {
  lua_newuserdatauv(L, 0, 0);
  lua_createtable(L, 0, 1);
  lua_pushcfunction(L, null_text);
  lua_setfield(L, -2, "__tostring");
  lua_setmetatable(L, -2);
  lua_pushvalue(L, -1);
  lua_setfield(L, LUA_REGISTRYINDEX, NULL_VALUE);
}

void open_json(const tables *t) {
  static const binding functions[] = {{"json.decode", decode}, {"json.load", load}, {0}};
  static const binding line = {"json.lines", decode_line}, save = {"json.save", save_json};
  lua_State *L = t->L;
  set_binding(L, t->internal, "decode_json_line", &line);
  set_binding(L, t->internal, "save_json", &save);
  luaL_newmetatable(L, ARRAY_METATABLE);
  lua_setfield(L, t->internal, "json_array");
  lua_newtable(L);
  add_functions(L, lua_gettop(L), functions);
  push_null(L);
  lua_setfield(L, -2, "null");
  lua_setfield(L, t->internal, "json");
}
