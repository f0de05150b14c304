// gk.tokenizer: text to token ids and back.
#include <stdlib.h>

#include "bind/bind.h"

static void release_tokenizer(void *object) {
  gk_tokenizer_release(object);
}

static void release_stream(void *object) {
  gk_text_stream_release(object);
}

static const handle_kind TOKENIZER_HANDLE = {"gk.Tokenizer", "tokenizer", release_tokenizer};
static const handle_kind STREAM_HANDLE = {"gk.TextStream", "text stream", release_stream};
static const handle_kind IDS_HANDLE = {"gk.Ids", "list of ids", free};

static gk_tokenizer *arg_self(call *c) {
  return arg_object(c, 1, "self", &TOKENIZER_HANDLE);
}

static const char *arg_text(call *c, int index, const char *name, size_t *bytes) {
  if (lua_type(c->L, index) != LUA_TSTRING) raise_argument(c, index, name, "a string");
  return lua_tolstring(c->L, index, bytes);
}

// -1 unless the value is an id.
static int32_t to_id(lua_State *L, int index) {
  int is_integer = 0;
  lua_Integer id = lua_type(L, index) == LUA_TNUMBER ? lua_tointegerx(L, index, &is_integer) : 0;
  return is_integer && id >= 0 && id <= INT32_MAX ? (int32_t)id : -1;
}

static int32_t arg_id(call *c, int index, const char *name) {
  int32_t id = to_id(c->L, index);
  if (id < 0) raise_argument(c, index, name, "an integer from 0 to 2147483647");
  return id;
}

static void push_ids(lua_State *L, const int32_t *ids, size_t count) {
  lua_createtable(L, count < INT32_MAX ? (int)count : 0, 0);
  for (size_t i = 0; i < count; i++) {
    lua_pushinteger(L, ids[i]);
    lua_rawseti(L, -2, (lua_Integer)i + 1);
  }
}

// ---- Tokenizers ----

static int load(call *c) {
  const char *path = arg_string(c, 1, "path");
  arg_end(c, 1);
  handle *h = push_handle(c, &TOKENIZER_HANDLE);
  gk_tokenizer *tokenizer;
  CORE(c, gk_tokenizer_load(c->cx, path, &tokenizer));
  h->object = tokenizer;
  return 1;
}

static int encode(call *c) {
  const gk_tokenizer *tokenizer = arg_self(c);
  size_t bytes, count;
  const char *text = arg_text(c, 2, "text", &bytes);
  enum { SPECIAL, ADDED };
  int options = arg_options(c, 3, NAMES("special", "added"));
  bool special = OR_DEFAULT(arg_boolean, c, options + SPECIAL, "special", false);
  bool added = OR_DEFAULT(arg_boolean, c, options + ADDED, "added", true);
  if (special && !added) raise_error(c, "special is true, so added cannot be false");
  gk_encode_options o = {special ? GK_ADDED_ALL : added ? GK_ADDED_ORDINARY : GK_ADDED_NONE};
  handle *owner = push_local_handle(c, &IDS_HANDLE);
  int32_t *ids;
  CORE(c, gk_tokenizer_encode(c->cx, tokenizer, text, bytes, &o, &ids, &count));
  owner->object = ids;
  push_ids(c->L, ids, count);
  return 1;
}

static int id_of(call *c) {
  const gk_tokenizer *tokenizer = arg_self(c);
  size_t bytes;
  const char *token = arg_text(c, 2, "token", &bytes);
  arg_end(c, 2);
  int32_t id = gk_tokenizer_id(tokenizer, token, bytes);
  id < 0 ? lua_pushnil(c->L) : lua_pushinteger(c->L, id);
  return 1;
}

static int token_of(call *c) {
  const gk_tokenizer *tokenizer = arg_self(c);
  size_t bytes;
  const char *token = gk_tokenizer_token(tokenizer, arg_id(c, 2, "id"), &bytes);
  arg_end(c, 2);
  token ? (void)lua_pushlstring(c->L, token, bytes) : lua_pushnil(c->L);
  return 1;
}

static int template(call *c) {
  size_t before, after;
  const int32_t *ids = gk_tokenizer_template(arg_self(c), &before, &after);
  arg_end(c, 1);
  push_ids(c->L, ids, before);
  push_ids(c->L, ids + before, after);
  return 2;
}

static int size(call *c) {
  lua_pushinteger(c->L, (lua_Integer)gk_tokenizer_size(arg_self(c)));
  return 1;
}

// ---- Decoding ----

static gk_decode_options arg_decode_options(call *c, int index) {
  int options = arg_options(c, index, NAMES("special"));
  return (gk_decode_options){!OR_DEFAULT(arg_boolean, c, options, "special", true)};
}

static gk_text_stream *create_stream(call *c, handle *h, gk_decode_options options) {
  gk_text_stream *stream;
  CORE(c, gk_text_stream_create(c->cx, arg_self(c), &options, &stream));
  return h->object = stream;
}

static int push_text(call *c, gk_text_stream *s, const int32_t *ids, size_t count, bool finish) {
  const char *text;
  size_t bytes;
  CORE(c, gk_text_stream_push(c->cx, s, ids, count, finish, &text, &bytes));
  lua_pushlstring(c->L, text, bytes);
  return 1;
}

static int decode(call *c) {
  lua_State *L = c->L;
  arg_self(c);
  if (!lua_istable(L, 2)) raise_argument(c, 2, "ids", "an array of integers");
  size_t count = array_length(c, 2, "ids");
  gk_decode_options options = arg_decode_options(c, 3);
  int32_t *ids = lua_newuserdatauv(L, count * sizeof *ids, 0);
  for (size_t i = 0; i < count; i++) {
    lua_Integer position = (lua_Integer)i + 1;
    lua_rawgeti(L, 2, position);
    int top = lua_gettop(L);
    ids[i] = to_id(L, top);
    if (ids[i] < 0) arg_id(c, top, lua_pushfstring(L, "ids[%I]", position));
    lua_pop(L, 1);
  }
  gk_text_stream *s = create_stream(c, push_local_handle(c, &STREAM_HANDLE), options);
  return push_text(c, s, ids, count, true);
}

static int stream(call *c) {
  arg_self(c);
  gk_decode_options options = arg_decode_options(c, 2);
  create_stream(c, push_handle(c, &STREAM_HANDLE), options);
  return 1;
}

static int push(call *c) {
  gk_text_stream *s = arg_object(c, 1, "self", &STREAM_HANDLE);
  int32_t id = arg_id(c, 2, "id");
  arg_end(c, 2);
  return push_text(c, s, &id, 1, false);
}

static int finish(call *c) {
  gk_text_stream *s = arg_object(c, 1, "self", &STREAM_HANDLE);
  arg_end(c, 1);
  return push_text(c, s, NULL, 0, true);
}

// ---- Registration ----

void open_tokenizer(const tables *t) {
  static const binding functions[] = {{"tokenizer.load", load}, {0}};
  static const binding methods[] = {
      {"tokenizer.encode", encode},  {"tokenizer.decode", decode},
      {"tokenizer.stream", stream},  {"tokenizer.id", id_of},
      {"tokenizer.token", token_of}, {"tokenizer.template", template},
      {"tokenizer.free", free_self}, {0},
  };
  static const binding stream_methods[] = {
      {"stream.push", push}, {"stream.finish", finish}, {"stream.free", free_self}, {0}};
  static const binding length = {"tokenizer", size};
  lua_State *L = t->L;
  push_class(L, &TOKENIZER_HANDLE, methods);
  set_binding(L, lua_gettop(L), "__len", &length);
  push_class(L, &STREAM_HANDLE, stream_methods);
  lua_pop(L, 2);
  lua_newtable(L);
  add_functions(L, lua_gettop(L), functions);
  lua_setfield(L, t->module, "tokenizer");
}
