// Reading arguments, and the errors for wrong ones.
#include <stdarg.h>
#include <string.h>

#include "bind/bind.h"
#include "common/dtype.h"

#define LONGEST_QUOTE 60

// The level of the nearest caller outside gk's own Lua files, or else of the nearest.
static int user_level(lua_State *L) {
  lua_Debug frame;
  for (int level = 1; lua_getstack(L, level, &frame) && lua_getinfo(L, "Sl", &frame); level++) {
    if (strncmp(frame.source, "@gk/", 4) != 0) return frame.currentline > 0 ? level : 1;
  }
  return 1;
}

// The message may quote a user's text or a file's, which must not steer a terminal.
static _Noreturn void raise_with_position(lua_State *L) {
  const char *message = lua_tostring(L, -1);
  luaL_where(L, user_level(L));
  luaL_Buffer shown;
  luaL_buffinit(L, &shown);
  for (const char *at = message; *at; at++)
    luaL_addchar(&shown, (unsigned char)*at < ' ' || *at == 0x7F ? '?' : *at);
  luaL_pushresult(&shown);
  lua_concat(L, 2);
  lua_error(L);
  __builtin_unreachable();
}

void raise_core_error(call *c) {
  luaL_checkstack(c->L, 5, NULL);
  lua_pushstring(c->L, gk_last_error(c->cx));
  raise_with_position(c->L);
}

void raise_error(call *c, const char *format, ...) {
  luaL_checkstack(c->L, 5, NULL);
  lua_pushfstring(c->L, "%s: ", c->name);
  va_list values;
  va_start(values, format);
  lua_pushvfstring(c->L, format, values);
  va_end(values);
  lua_concat(c->L, 2);
  raise_with_position(c->L);
}

const char *describe(lua_State *L, int index) {
  luaL_checkstack(L, 4, NULL);
  const handle *h = to_handle(L, index, NULL);
  // A plain call's stand-in reports its use here, since the script may catch the error.
  if (h && !h->kind->release && luaL_callmeta(L, index, "__tostring")) lua_pop(L, 1);
  if (h) return lua_pushfstring(L, "a %s%s", h->freed ? "freed " : "", h->kind->noun);
  switch (lua_type(L, index)) {
    case LUA_TNONE:
    case LUA_TNIL: return lua_pushliteral(L, "nil");
    case LUA_TBOOLEAN:
    case LUA_TNUMBER: return luaL_tolstring(L, index, NULL);
    case LUA_TSTRING:
      if (lua_rawlen(L, index) > LONGEST_QUOTE) return lua_pushliteral(L, "a long string");
      return lua_pushfstring(L, "\"%s\"", lua_tostring(L, index));
    default: return lua_pushfstring(L, "a %s", luaL_typename(L, index));
  }
}

void raise_argument(call *c, int index, const char *argument, const char *expected) {
  raise_error(c, "%s must be %s, got %s", argument, expected, describe(c->L, index));
}

void *arg_object(call *c, int index, const char *name, const handle_kind *kind) {
  const handle *h = to_handle(c->L, index, kind);
  if (!h) {
    const char *got = describe(c->L, index);
    raise_error(c, "%s must be a %s, got %s", name, kind->noun, got);
  }
  if (h->freed || !h->object) {
    raise_error(c, "%s is a %s that has been freed (by free, <close> or the end of gk.scope)", name,
                kind->noun);
  }
  return h->object;
}

gk_tensor *arg_tensor(call *c, int index, const char *name) {
  return arg_object(c, index, name, &TENSOR_HANDLE);
}

gk_tensor *arg_plain_tensor(call *c, int index, const char *name) {
  gk_tensor *t = arg_tensor(c, index, name);
  gk_dtype dtype = gk_tensor_dtype(t);
  if (!dtype_is_quantized(dtype)) return t;
  raise_error(c, "%s is quantised (%s): dequantize it first", name, gk_dtype_name(dtype));
}

gk_tensor *arg_optional_tensor(call *c, int index, const char *name) {
  return OR_DEFAULT(arg_tensor, c, index, name, NULL);
}

gk_tensor *arg_integers(call *c, int index, const char *name, gk_device device) {
  if (to_handle(c->L, index, &TENSOR_HANDLE)) return arg_tensor(c, index, name);
  if (!lua_istable(c->L, index)) raise_argument(c, index, name, "an integer tensor or an array");
  index = lua_absindex(c->L, index);
  int results = c->results;
  gk_tensor *t = push_tensor_from_value(c, index, name, device, GK_I64);
  lua_replace(c->L, index);
  c->results = results;
  return t;
}

int64_t arg_integer(call *c, int index, const char *name) {
  int is_integer = 0;
  lua_Integer value = 0;
  if (lua_type(c->L, index) == LUA_TNUMBER) value = lua_tointegerx(c->L, index, &is_integer);
  if (!is_integer) raise_argument(c, index, name, "an integer");
  return value;
}

double arg_number(call *c, int index, const char *name) {
  if (lua_type(c->L, index) != LUA_TNUMBER) raise_argument(c, index, name, "a number");
  return lua_tonumber(c->L, index);
}

gk_scalar arg_scalar(call *c, int index, const char *name) {
  if (lua_isboolean(c->L, index)) return gk_integer(lua_toboolean(c->L, index));
  if (lua_isinteger(c->L, index)) return gk_integer(lua_tointeger(c->L, index));
  return gk_real(arg_number(c, index, name));
}

bool arg_boolean(call *c, int index, const char *name) {
  if (!lua_isboolean(c->L, index)) raise_argument(c, index, name, "true or false");
  return lua_toboolean(c->L, index);
}

// NULL for anything but a string with no zero byte inside.
static const char *to_text(lua_State *L, int index) {
  size_t length = 0;
  const char *text = lua_type(L, index) == LUA_TSTRING ? lua_tolstring(L, index, &length) : NULL;
  return text && strlen(text) == length ? text : NULL;
}

const char *arg_string(call *c, int index, const char *name) {
  if (lua_type(c->L, index) != LUA_TSTRING) raise_argument(c, index, name, "a string");
  const char *text = to_text(c->L, index);
  if (!text) raise_error(c, "%s has a zero byte after %s", name, describe(c->L, index));
  return text;
}

void arg_callable(call *c, int index, const char *name) {
  if (lua_isfunction(c->L, index)) return;
  if (lua_isnone(c->L, index) || luaL_getmetafield(c->L, index, "__call") == LUA_TNIL) {
    raise_argument(c, index, name, "a function");
  }
  lua_pop(c->L, 1);
}

const char *push_stray_key(lua_State *L, int index, lua_Integer length) {
  index = lua_absindex(L, index);
  for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) {
    lua_Integer key = lua_isinteger(L, -2) ? lua_tointeger(L, -2) : 0;
    if (key < 1 || key > length) return describe(L, lua_absindex(L, -2));
  }
  return NULL;
}

size_t array_length(call *c, int index, const char *name) {
  lua_Integer length = (lua_Integer)lua_rawlen(c->L, index);
  const char *key = push_stray_key(c->L, index, length);
  if (key) raise_error(c, "%s must be an array without gaps, but has the key %s", name, key);
  for (lua_Integer i = 1; i < length; i++) {
    if (lua_rawgeti(c->L, index, i) == LUA_TNIL) {
      raise_error(c, "%s must be an array without gaps, but has no entry %I", name, i);
    }
    lua_pop(c->L, 1);
  }
  return (size_t)length;
}

// -1 if the value at `index` is none of the names.
static int find_name(lua_State *L, int index, const char *const *names) {
  const char *text = to_text(L, index);
  for (int i = 0; text && names[i]; i++) {
    if (strcmp(text, names[i]) == 0) return i;
  }
  return -1;
}

static const char *push_names(lua_State *L, const char *const *names) {
  luaL_Buffer list;
  luaL_buffinit(L, &list);
  for (int i = 0; names[i]; i++) {
    if (i > 0) luaL_addstring(&list, ", ");
    luaL_addstring(&list, names[i]);
  }
  luaL_pushresult(&list);
  return lua_tostring(L, -1);
}

int arg_choice(call *c, int index, const char *name, const char *const *choices) {
  int found = find_name(c->L, index, choices);
  if (found >= 0) return found;
  const char *got = describe(c->L, index);
  raise_error(c, "%s must be one of %s, got %s", name, push_names(c->L, choices), got);
}

#define DTYPE_NAME(listed, name, ...) #name,
static const char *const FORMATS[] = {QUANTIZED_DTYPES(DTYPE_NAME) NULL};
#undef DTYPE_NAME

gk_dtype arg_dtype(call *c, int index, const char *name) {
  if (find_name(c->L, index, FORMATS) >= 0) {
    raise_error(c, "%s must be a plain dtype, got %s: gk.quantize makes quantised tensors", name,
                describe(c->L, index));
  }
  const char *names[DTYPE_COUNT + 1] = {NULL};
  for (gk_dtype dtype = 0; (int)dtype < DTYPE_COUNT; dtype++) names[dtype] = gk_dtype_name(dtype);
  return (gk_dtype)arg_choice(c, index, name, names);
}

gk_dtype arg_quantized_dtype(call *c, int index, const char *name) {
  return (gk_dtype)(GK_FP8 + arg_choice(c, index, name, FORMATS));
}

gk_device arg_device(call *c, int index, const char *name) {
  gk_device device;
  if (gk_device_parse(c->cx, arg_string(c, index, name), &device) != GK_OK) {
    raise_error(c, "%s", gk_last_error(c->cx));
  }
  return device;
}

gk_device default_device(call *c) {
  gk_device device;
  CORE(c, gk_default_device(c->cx, &device));
  const char *why = gk_take_fallback(c->cx);
  if (why) {
    warn_once(c->L, lua_pushfstring(c->L, "running on the CPU, since no GPU can be used: %s", why));
    lua_pop(c->L, 1);
  }
  return device;
}

gk_shape arg_shape(call *c, int index, const char *name) {
  if (!lua_istable(c->L, index)) raise_argument(c, index, name, "an array of sizes");
  lua_Integer rank = (lua_Integer)array_length(c, index, name);
  if (rank > GK_MAX_AXES) raise_error(c, "%s has %I axes; the most is %d", name, rank, GK_MAX_AXES);
  gk_shape shape = {.rank = (int)rank};
  for (int axis = 0; axis < shape.rank; axis++) {
    lua_rawgeti(c->L, index, axis + 1);
    int is_integer = 0;
    if (lua_type(c->L, -1) == LUA_TNUMBER) shape.size[axis] = lua_tointegerx(c->L, -1, &is_integer);
    if (!is_integer) {
      raise_error(c, "%s[%d] must be an integer, got %s", name, axis + 1, describe(c->L, -1));
    }
    lua_pop(c->L, 1);
  }
  return shape;
}

static int axis_among(call *c, int index, int rank, const char *owner) {
  lua_Integer axis = arg_integer(c, index, "axis");
  if (axis == 0 || axis > rank || axis < -rank) {
    raise_error(c, "there is no axis %I in a %s with %d %s (axes count from 1)", axis, owner, rank,
                rank == 1 ? "axis" : "axes");
  }
  return (int)(axis > 0 ? axis - 1 : axis + rank);
}

int arg_axis(call *c, int index, const gk_tensor *t) {
  return axis_among(c, index, gk_tensor_shape(t)->rank, "tensor");
}

int arg_new_axis(call *c, int index, const gk_tensor *t) {
  return axis_among(c, index, gk_tensor_shape(t)->rank + 1, "result");
}

void pad_arguments(call *c, int count) {
  if (lua_gettop(c->L) < count) lua_settop(c->L, count);
}

int arg_fields(call *c, int index, const char *const *keys) {
  lua_State *L = c->L;
  bool given = !lua_isnoneornil(L, index);
  if (given && !lua_istable(L, index)) raise_argument(c, index, "options", "a table");
  pad_arguments(c, index);
  int first = lua_gettop(L) + 1, count = 0;
  while (keys[count]) count++;
  luaL_checkstack(L, count + LUA_MINSTACK, NULL);
  lua_settop(L, first + count - 1);
  if (!given) return first;
  for (lua_pushnil(L); lua_next(L, index);) {
    int found = find_name(L, -2, keys);
    if (found < 0) {
      const char *key = describe(L, -2);
      raise_error(c, "unknown option %s; the options are %s", key, push_names(L, keys));
    }
    lua_replace(L, first + found);
  }
  return first;
}

int arg_options(call *c, int index, const char *const *keys) {
  int first = arg_fields(c, index, keys);
  arg_end(c, index);
  return first;
}

placement arg_placement(call *c, int index, gk_dtype dtype, const gk_device *device) {
  int first = arg_options(c, index, NAMES("dtype", "device"));
  placement p = {OR_DEFAULT(arg_dtype, c, first, "dtype", dtype)};
  p.device = OR_DEFAULT(arg_device, c, first + 1, "device", device ? *device : default_device(c));
  return p;
}
