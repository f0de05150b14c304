// Between tensors and Lua's numbers, booleans and nested arrays.
//
// Elements pass through a buffer that Lua owns, so an error at any point leaks nothing.
#include "bind/runtime/tensor.h"
#include "common/numeric.h"

static size_t host_bytes(const gk_tensor *t) {
  return (size_t)gk_tensor_numel(t) * gk_dtype_size(gk_tensor_dtype(t));
}

// Either takes about 4 GiB of Lua's heap.
#define MOST_ELEMENTS (1 << 28)
#define MOST_ARRAYS (1 << 26)

// Arrays count too, since a tensor with no elements may have any number of rows.
static void check_fits_lua(call *c, const char *name, gk_shape shape) {
  double elements = 1, arrays = 0;
  for (int axis = 0; axis < shape.rank; axis++) {
    arrays += elements;
    elements *= (double)shape.size[axis];
  }
  if (elements <= MOST_ELEMENTS && arrays <= MOST_ARRAYS) return;
  raise_error(c, "%s is too large for Lua arrays: the most is %d elements, in %d arrays", name,
              MOST_ELEMENTS, MOST_ARRAYS);
}

// ---- One element ----

typedef struct {
  int64_t low, high;
  const char *text;  // NULL for a float type
} integer_range;

static const integer_range RANGES[GK_BOOL + 1] = {
    [GK_I32] = {INT32_MIN, INT32_MAX, "an integer that fits i32"},
    [GK_I64] = {INT64_MIN, INT64_MAX, "an integer that fits i64"},
    [GK_U8] = {0, UINT8_MAX, "an integer that fits u8"},
    [GK_BOOL] = {0, 1, "true, false, 0 or 1"},
};

// A format takes any number here, so that the core can say why it refuses the tensor.
static const integer_range *range_of(gk_dtype dtype) {
  return &RANGES[dtype_is_quantized(dtype) ? GK_F32 : dtype];
}

static const char *element_text(gk_dtype dtype) {
  return range_of(dtype)->text ? range_of(dtype)->text : "a number";
}

static bool to_element(lua_State *L, int index, gk_dtype dtype, gk_scalar *value) {
  int type = lua_type(L, index), is_integer = 0;
  if (type == LUA_TBOOLEAN) *value = gk_integer(lua_toboolean(L, index));
  if (type != LUA_TNUMBER) return type == LUA_TBOOLEAN;
  const integer_range *range = range_of(dtype);
  if (!range->text) {
    *value = lua_isinteger(L, index) ? gk_integer(lua_tointeger(L, index))
                                     : gk_real(lua_tonumber(L, index));
    return true;
  }
  *value = gk_integer(lua_tointegerx(L, index, &is_integer));
  return is_integer && value->integer >= range->low && value->integer <= range->high;
}

gk_scalar arg_element(call *c, int index, const char *name, gk_dtype dtype) {
  gk_scalar value;
  if (!to_element(c->L, index, dtype, &value)) raise_argument(c, index, name, element_text(dtype));
  return value;
}

// A position in a host buffer.
typedef struct {
  void *data;
  gk_dtype dtype;
  int64_t next;
} cursor;

static void push_element(lua_State *L, cursor *from) {
  int64_t i = from->next++;
  if (dtype_is_real(from->dtype)) {
    lua_pushnumber(L, load_real(from->data, from->dtype, i));
  } else if (from->dtype == GK_BOOL) {
    lua_pushboolean(L, load_integer(from->data, GK_BOOL, i) != 0);
  } else {
    lua_pushinteger(L, load_integer(from->data, from->dtype, i));
  }
}

static cursor push_buffer(call *c, const gk_tensor *t) {
  return (cursor){lua_newuserdatauv(c->L, host_bytes(t), 0), gk_tensor_dtype(t), 0};
}

// ---- From Lua ----

typedef struct {
  call *c;
  const char *name;
  gk_shape shape;
  lua_Integer path[GK_MAX_AXES];  // to the value being read
  cursor to;
} reader;

// Pushes and returns the name of the value being read, such as "values[2][1]".
static const char *push_path(const reader *r, int depth) {
  const char *path = lua_pushstring(r->c->L, r->name);
  for (int axis = 0; axis < depth; axis++) {
    path = lua_pushfstring(r->c->L, "%s[%I]", path, r->path[axis]);
    lua_remove(r->c->L, -2);
  }
  return path;
}

// The shape that the first elements suggest. Reading then holds all the others to it.
static gk_shape measure(call *c, int index, const char *name) {
  lua_State *L = c->L;
  gk_shape shape = {0};
  int top = lua_gettop(L);
  for (lua_pushvalue(L, index); lua_istable(L, -1); lua_rawgeti(L, -1, 1)) {
    for (int outer = top + 1; outer < lua_gettop(L); outer++) {
      if (lua_rawequal(L, outer, -1)) raise_error(c, "%s contains itself", name);
    }
    if (shape.rank == GK_MAX_AXES) {
      raise_error(c, "%s is nested too deeply: a tensor has at most %d axes", name, GK_MAX_AXES);
    }
    shape.size[shape.rank++] = (int64_t)lua_rawlen(L, -1);
  }
  lua_settop(L, top);
  return shape;
}

static void check_array(const reader *r, int index, int depth) {
  lua_State *L = r->c->L;
  lua_Integer size = r->shape.size[depth];
  if (!lua_istable(L, index)) {
    const char *path = push_path(r, depth);
    raise_argument(r->c, index, path, lua_pushfstring(L, "an array of length %I", size));
  }
  lua_Integer length = (lua_Integer)lua_rawlen(L, index);
  if (length != size) {
    raise_error(r->c, "%s is ragged: %s has length %I, not %I", r->name, push_path(r, depth),
                length, size);
  }
  // Only an error needs the path.
  if (push_stray_key(L, index, size)) array_length(r->c, index, push_path(r, depth));
}

static void read_value(reader *r, int index, int depth) {
  lua_State *L = r->c->L;
  if (depth == r->shape.rank) {
    gk_scalar value;
    if (!to_element(L, index, r->to.dtype, &value)) {
      raise_argument(r->c, index, push_path(r, depth), element_text(r->to.dtype));
    }
    store_scalar(r->to.data, r->to.dtype, r->to.next++, value);
    return;
  }
  check_array(r, index, depth);
  for (lua_Integer i = 1; i <= r->shape.size[depth]; i++) {
    r->path[depth] = i;
    lua_rawgeti(L, index, i);
    read_value(r, lua_gettop(L), depth + 1);
    lua_pop(L, 1);
  }
}

static gk_tensor *push_tensor_from_array(call *c, int index, const char *name, gk_device device,
                                         gk_dtype dtype) {
  reader r = {.c = c, .name = name, .shape = measure(c, index, name)};
  check_fits_lua(c, name, r.shape);
  gk_tensor *t = push_empty(c, device, dtype, r.shape);
  r.to = push_buffer(c, t);
  read_value(&r, index, 0);
  CORE(c, gk_tensor_write(c->cx, t, r.to.data, host_bytes(t)));
  lua_pop(c->L, 1);
  return t;
}

gk_tensor *push_tensor_from_value(call *c, int index, const char *name, gk_device device,
                                  gk_dtype dtype) {
  luaL_checkstack(c->L, GK_MAX_AXES + LUA_MINSTACK, NULL);
  index = lua_absindex(c->L, index);
  if (lua_istable(c->L, index)) return push_tensor_from_array(c, index, name, device, dtype);
  if (lua_type(c->L, index) != LUA_TNUMBER && !lua_isboolean(c->L, index)) {
    raise_argument(c, index, name, "a number, a boolean or an array");
  }
  gk_scalar value = arg_element(c, index, name, dtype);
  gk_tensor *t = push_empty(c, device, dtype, (gk_shape){0});
  CORE(c, gk_fill(c->cx, t, value));
  return t;
}

// ---- To Lua ----

void push_shape(lua_State *L, const gk_shape *shape) {
  lua_createtable(L, shape->rank, 0);
  for (int axis = 0; axis < shape->rank; axis++) {
    lua_pushinteger(L, shape->size[axis]);
    lua_rawseti(L, -2, axis + 1);
  }
}

static void push_nested(lua_State *L, cursor *from, const gk_shape *shape, int depth) {
  if (depth == shape->rank) {
    push_element(L, from);
    return;
  }
  int64_t size = shape->size[depth];
  lua_createtable(L, (int)size, 0);
  for (int64_t i = 1; i <= size; i++) {
    push_nested(L, from, shape, depth + 1);
    lua_rawseti(L, -2, i);
  }
}

void push_elements(call *c, const gk_tensor *t, gk_shape shape) {
  check_fits_lua(c, "the tensor", shape);
  luaL_checkstack(c->L, GK_MAX_AXES + LUA_MINSTACK, NULL);
  cursor from = push_buffer(c, t);
  CORE(c, gk_tensor_read(c->cx, t, from.data, host_bytes(t)));
  push_nested(c->L, &from, &shape, 0);
  lua_remove(c->L, -2);
}
