// Values on their way between the host and Lua's stack.
#include <string.h>

#include "embed/interpreter.h"

gk_value gk_boolean_value(bool boolean) {
  return (gk_value){.kind = GK_VALUE_BOOLEAN, .boolean = boolean};
}

gk_value gk_integer_value(int64_t integer) {
  return (gk_value){.kind = GK_VALUE_NUMBER, .number = gk_integer(integer)};
}

gk_value gk_real_value(double real) {
  return (gk_value){.kind = GK_VALUE_NUMBER, .number = gk_real(real)};
}

gk_value gk_string_value(const char *string) {
  return (gk_value){
      .kind = GK_VALUE_STRING, .string = string, .length = string ? strlen(string) : 0};
}

gk_value gk_tensor_value(const gk_tensor *tensor) {
  return (gk_value){.kind = GK_VALUE_TENSOR, .tensor = (gk_tensor *)tensor};
}

static void refuse(lua_State *L, value_place place, const char *reason) {
  lua_pushfstring(L, "%s %d of %s %s", place.role, place.position, place.function, reason);
  lua_error(L);
}

void push_value(lua_State *L, const gk_value *value, value_place place) {
  luaL_checkstack(L, LUA_MINSTACK, "too many values");
  switch (value->kind) {
    case GK_VALUE_NIL: lua_pushnil(L); return;
    case GK_VALUE_BOOLEAN: lua_pushboolean(L, value->boolean); return;
    case GK_VALUE_NUMBER:
      value->number.is_integer ? lua_pushinteger(L, value->number.integer)
                               : lua_pushnumber(L, value->number.real);
      return;
    case GK_VALUE_STRING:
      if (!value->string) refuse(L, place, "is a NULL string");
      lua_pushlstring(L, value->string, value->length);
      return;
    case GK_VALUE_TENSOR:
      if (!value->tensor) refuse(L, place, "is a NULL tensor");
      if (gk_tensor_context(value->tensor) != gk_lua_context(L)) {
        refuse(L, place, "belongs to another context");
      }
      gk_lua_push_tensor(L, value->tensor);
      return;
    default: refuse(L, place, lua_pushfstring(L, "has the unknown kind %d", (int)value->kind));
  }
}

static gk_tensor *read_tensor(lua_State *L, int index, value_place place) {
  gk_tensor *t = gk_lua_to_tensor(L, index);
  if (t) return t;
  if (to_handle(L, index, &TENSOR_HANDLE)) refuse(L, place, "is a tensor that has been freed");
  refuse(L, place,
         lua_pushfstring(L, "must be nil, a boolean, a number, a string or a tensor, got %s",
                         describe(L, index)));
  return NULL;
}

gk_value read_value(lua_State *L, int index, value_place place) {
  gk_value text = {.kind = GK_VALUE_STRING};
  switch (lua_type(L, index)) {
    case LUA_TNIL: return (gk_value){0};
    case LUA_TBOOLEAN: return gk_boolean_value(lua_toboolean(L, index));
    case LUA_TNUMBER:
      return lua_isinteger(L, index) ? gk_integer_value(lua_tointeger(L, index))
                                     : gk_real_value(lua_tonumber(L, index));
    case LUA_TSTRING: text.string = lua_tolstring(L, index, &text.length); return text;
    default: return gk_tensor_value(read_tensor(L, index, place));
  }
}
