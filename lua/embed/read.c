// Values on their way from Lua's stack to the host.
//
// The contents of a table go into a userdata, so they count against Lua's memory limit. One table
// of anchors keeps those userdata alive, and every string and object that they point to, whatever a
// finalizer does to the original tables meanwhile. It also finds a table that is met again.
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "bind/runtime/sparse.h"
#include "embed/interpreter.h"

typedef struct {
  gk_value value;  // a plain handle until the contents are complete, which is what a cycle gets
  int height;      // the most tables on a way down from here, with this one
  gk_value contents[];
} converted_table;

static_assert(sizeof(gk_field) == 2 * sizeof(gk_value), "a field takes two places of `contents`");

typedef struct {
  lua_State *L;
  int anchors;  // a stack index, with nil until the first table is met
  lua_Integer anchored;
  int deepest;  // the most tables on any way down so far, from the outermost
} reader;

static gk_value read_any(reader *r, int index, int depth);

// ---- The order of fields ----

static int rank_of(const gk_value *key) {
  return key->kind == GK_VALUE_NUMBER ? 0 : key->kind == GK_VALUE_STRING ? 1 : 2;
}

// A long double holds every integer and every double.
static long double exact(gk_scalar number) {
  return number.is_integer ? (long double)number.integer : number.real;
}

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static int compare_fields(const void *first, const void *second) {
  const gk_value *a = &((const gk_field *)first)->key, *b = &((const gk_field *)second)->key;
  if (rank_of(a) != rank_of(b)) return rank_of(a) - rank_of(b);
  if (a->kind == GK_VALUE_NUMBER) return COMPARE(exact(a->number), exact(b->number));
  if (a->kind != GK_VALUE_STRING) return 0;
  int order = memcmp(a->string, b->string, a->length < b->length ? a->length : b->length);
  return order != 0 ? order : COMPARE(a->length, b->length);
}

// ---- Tables. `depth` counts the tables around a value. ----

static size_t count_keys(lua_State *L, int table, bool *is_array) {
  size_t count = 0;
  lua_Integer last = 0;
  for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1)) {
    lua_Integer key = lua_isinteger(L, -2) ? lua_tointeger(L, -2) : 0;
    if (key < 1) key = LUA_MAXINTEGER;
    if (key > last) last = key;
    count++;
  }
  *is_array = (size_t)last == count;
  return count;
}

static gk_value read_items(reader *r, int table, int depth, gk_value *items, size_t count) {
  for (size_t i = 0; i < count; i++) {
    lua_rawgeti(r->L, table, (lua_Integer)i + 1);
    items[i] = read_any(r, lua_gettop(r->L), depth + 1);
    lua_pop(r->L, 1);
  }
  return gk_array_value(items, count);
}

// A finalizer may have added or removed keys since they were counted.
static gk_value read_fields(reader *r, int table, int depth, gk_field *fields, size_t room) {
  lua_State *L = r->L;
  int top = lua_gettop(L);
  size_t count = 0;
  for (lua_pushnil(L); count < room && lua_next(L, table); lua_pop(L, 1)) {
    fields[count].key = read_any(r, top + 1, depth + 1);
    fields[count++].value = read_any(r, top + 2, depth + 1);
  }
  lua_settop(L, top);
  qsort(fields, count, sizeof *fields, compare_fields);
  return gk_table_value(fields, count);
}

static converted_table *convert_table(reader *r, int table, int depth) {
  lua_State *L = r->L;
  bool is_array;
  size_t count = count_keys(L, table, &is_array);
  size_t bytes = count * (is_array ? sizeof(gk_value) : sizeof(gk_field));
  gk_handle *handle = borrow_handle(L, table);
  lua_pushvalue(L, table);
  converted_table *t = lua_newuserdatauv(L, sizeof *t + bytes, 0);
  *t = (converted_table){.value = gk_handle_value(handle)};
  lua_rawset(L, r->anchors);
  int deepest_outside = r->deepest;
  r->deepest = depth + 1;
  t->value = is_array ? read_items(r, table, depth, t->contents, count)
                      : read_fields(r, table, depth, (gk_field *)t->contents, count);
  t->value.object.handle = handle;
  t->height = r->deepest - depth;
  r->deepest = deepest_outside;
  return t;
}

static gk_value read_table(reader *r, int table, int depth) {
  lua_State *L = r->L;
  luaL_checkstack(L, LUA_MINSTACK, "too many values");
  if (lua_isnil(L, r->anchors)) {
    lua_createtable(L, 8, 2);
    lua_replace(L, r->anchors);
  }
  lua_pushvalue(L, table);
  lua_rawget(L, r->anchors);
  const converted_table *t = lua_touserdata(L, -1);
  lua_pop(L, 1);
  if (!t && depth == GK_MAX_VALUE_DEPTH) return gk_handle_value(borrow_handle(L, table));
  if (!t) t = convert_table(r, table, depth);
  if (depth + t->height > GK_MAX_VALUE_DEPTH) return gk_handle_value(t->value.object.handle);
  if (depth + t->height > r->deepest) r->deepest = depth + t->height;
  return t->value;
}

// ---- Any value ----

// A tensor, a layout or a sparse tensor, with a NULL pointer if it has been freed; else nil.
static gk_value read_object(lua_State *L, int index) {
  const handle *h = to_handle(L, index, NULL);
  if (!h) return (gk_value){0};
  void *object = h->freed ? NULL : h->object;
  if (h->kind == &TENSOR_HANDLE) return gk_tensor_value(object);
  if (h->kind == &LAYOUT_HANDLE) return gk_layout_value(object);
  return h->kind == &SPARSE_HANDLE ? gk_sparse_value(object) : (gk_value){0};
}

static gk_value read_any(reader *r, int index, int depth) {
  lua_State *L = r->L;
  gk_value value = {.kind = GK_VALUE_STRING};
  switch (lua_type(L, index)) {
    case LUA_TNIL: return (gk_value){0};
    case LUA_TBOOLEAN: return gk_boolean_value(lua_toboolean(L, index));
    case LUA_TNUMBER:
      return lua_isinteger(L, index) ? gk_integer_value(lua_tointeger(L, index))
                                     : gk_real_value(lua_tonumber(L, index));
    case LUA_TSTRING: value.string = lua_tolstring(L, index, &value.length); break;
    case LUA_TTABLE:
      if (!lua_getmetatable(L, index)) return read_table(r, index, depth);
      lua_pop(L, 1);
      return gk_handle_value(borrow_handle(L, index));
    default:
      value = read_object(L, index);
      if (value.kind == GK_VALUE_NIL || FLAW_OF(&value)) {
        return gk_handle_value(borrow_handle(L, index));
      }
  }
  if (depth > 0) {
    lua_pushvalue(L, index);
    lua_rawseti(L, r->anchors, ++r->anchored);
  }
  return value;
}

static reader begin_reading(lua_State *L) {
  luaL_checkstack(L, LUA_MINSTACK, "too many values");
  lua_pushnil(L);
  return (reader){.L = L, .anchors = lua_gettop(L)};
}

void read_values(lua_State *L, int first, int count, gk_value *out, value_place place) {
  reader r = begin_reading(L);
  for (int i = 0; i < count; i++) {
    out[i] = read_any(&r, first + i, 0);
    if (out[i].kind == GK_VALUE_HANDLE && read_object(L, first + i).kind != GK_VALUE_NIL) {
      lua_pushfstring(L, "%s %d of %s is a %s that has been freed", place.role, place.position + i,
                      place.function, to_handle(L, first + i, NULL)->kind->noun);
      lua_error(L);
    }
  }
}

gk_value read_error_value(lua_State *L, int index) {
  reader r = begin_reading(L);
  return (lua_istable(L, index) ? read_table : read_any)(&r, index, 0);
}
