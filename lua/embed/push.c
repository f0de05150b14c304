// Values on their way from the host to Lua's stack.
#include <limits.h>
#include <math.h>

#include "bind/runtime/sparse.h"
#include "embed/interpreter.h"

// The way from an argument down to a value inside it, for messages.
typedef struct trail {
  const struct trail *outer;  // NULL at the argument itself
  const gk_value *key;        // NULL in an array
  size_t position;            // from 1
  int depth;                  // the tables around the value
} trail;

typedef struct {
  call c;
  value_place place;
} pusher;

static void push_any(pusher *p, const gk_value *value, const trail *at);

// Pushes a text such as ".layers[2]".
static void push_trail(lua_State *L, const trail *at) {
  if (!at->outer) {
    lua_pushliteral(L, "");
    return;
  }
  push_trail(L, at->outer);
  const gk_value *key = at->key;
  if (key && key->kind == GK_VALUE_STRING) {
    lua_pushliteral(L, ".");
    lua_pushlstring(L, key->string, key->length);
    lua_concat(L, 2);
  } else if (!key || (key->kind == GK_VALUE_NUMBER && key->number.is_integer)) {
    lua_pushfstring(L, "[%I]", key ? (lua_Integer)key->number.integer : (lua_Integer)at->position);
  } else {
    lua_pushfstring(L, "[field %I]", (lua_Integer)at->position);
  }
  lua_concat(L, 2);
}

static void refuse(const pusher *p, const trail *at, const char *reason) {
  lua_State *L = p->c.L;
  value_place place = p->place;
  lua_pushfstring(L, place.function ? "%s %d of %s" : "%s", place.role, place.position,
                  place.function);
  push_trail(L, at);
  lua_pushfstring(L, at->outer ? "%s, at %s, %s" : "%s%s %s", lua_tostring(L, -2),
                  lua_tostring(L, -1), reason);
  lua_error(L);
}

static void push_items(pusher *p, const gk_value *array, const trail *at) {
  lua_createtable(p->c.L, (int)array->length, 0);
  for (size_t i = 0; i < array->length; i++) {
    push_any(p, &array->object.items[i], &(trail){at, NULL, i + 1, at->depth + 1});
    lua_rawseti(p->c.L, -2, (lua_Integer)i + 1);
  }
}

static void push_fields(pusher *p, const gk_value *table, const trail *at) {
  static const gk_value unnamed = {0};
  lua_State *L = p->c.L;
  lua_createtable(L, 0, (int)table->length);
  for (size_t i = 0; i < table->length; i++) {
    const gk_value *key = &table->object.fields[i].key;
    trail inner = {at, &unnamed, i + 1, at->depth + 1};
    if (key->kind == GK_VALUE_NIL) refuse(p, &inner, "has a nil key");
    if (key->kind == GK_VALUE_NUMBER && !key->number.is_integer && isnan(key->number.real)) {
      refuse(p, &inner, "has a NaN key");
    }
    push_any(p, key, &inner);
    inner.key = key;
    push_any(p, &table->object.fields[i].value, &inner);
    lua_rawset(L, -3);
  }
}

static void push_contents(pusher *p, const gk_value *value, const trail *at) {
  lua_State *L = p->c.L;
  luaL_checkstack(L, LUA_MINSTACK, "too many values");
  if (at->depth == GK_MAX_VALUE_DEPTH) {
    refuse(p, &(trail){0},
           lua_pushfstring(L, "nests tables more than %d deep", GK_MAX_VALUE_DEPTH));
  }
  if (value->length > INT_MAX) {
    refuse(p, at, lua_pushfstring(L, "has the length %I", (lua_Integer)value->length));
  }
  (value->kind == GK_VALUE_ARRAY ? push_items : push_fields)(p, value, at);
}

// Each userdata exists before it takes its reference, so that an error leaks nothing.
static void push_object(pusher *p, const gk_value *value, const trail *at) {
  if (context_of(value) != p->c.cx) refuse(p, at, "belongs to another context");
  if (value->kind == GK_VALUE_TENSOR) {
    gk_tensor **slot = push_tensor(&p->c);
    *slot = gk_tensor_retain(value->tensor);
  } else if (value->kind == GK_VALUE_LAYOUT) {
    gk_layout **slot = push_layout(&p->c);
    *slot = gk_layout_retain(value->layout);
  } else {
    gk_sparse **slot = push_sparse(&p->c);
    *slot = gk_sparse_retain(value->sparse);
  }
  collect_if_due(&p->c);
}

static void push_any(pusher *p, const gk_value *value, const trail *at) {
  lua_State *L = p->c.L;
  // Beside a handle the contents are not read, so they need not have been kept.
  if ((has_contents(value) || value->kind == GK_VALUE_HANDLE) && value->object.handle) {
    if (!push_handle_value(L, value->object.handle)) {
      refuse(p, at, "has a handle of another interpreter");
    }
    return;
  }
  const char *flaw = FLAW_OF(value);
  if (flaw) refuse(p, at, flaw);
  switch (value->kind) {
    case GK_VALUE_NIL: lua_pushnil(L); return;
    case GK_VALUE_BOOLEAN: lua_pushboolean(L, value->boolean); return;
    case GK_VALUE_NUMBER:
      value->number.is_integer ? lua_pushinteger(L, value->number.integer)
                               : lua_pushnumber(L, value->number.real);
      return;
    case GK_VALUE_STRING: lua_pushlstring(L, value->string, value->length); return;
    case GK_VALUE_ARRAY:
    case GK_VALUE_TABLE: push_contents(p, value, at); return;
    default: push_object(p, value, at);
  }
}

void push_value(lua_State *L, const gk_value *value, value_place place) {
  luaL_checkstack(L, LUA_MINSTACK, "too many values");
  module_state *module = module_of(L);
  pusher p = {{.L = L, .module = module, .cx = module->cx}, place};
  push_any(&p, value, &(trail){0});
}
