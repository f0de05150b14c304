// The methods that give views, and the readers of positions, ranges and axes. They use Lua's
// positions: from 1, and negative from the end.
#include "bind/runtime/tensor.h"
#include "common/numeric.h"

// The core's position for Lua's. It is negative if there is none.
static int64_t from_zero(int64_t position, int64_t size) {
  return position < 0 ? position + size : position - 1;
}

static int64_t arg_position(call *c, int index, lua_Integer size) {
  lua_Integer position = arg_integer(c, index, "a position"), at = from_zero(position, size);
  if (at < 0 || at >= size) {
    raise_error(c, "there is no position %I in an axis of size %I (positions count from 1)",
                position, size);
  }
  return at;
}

// As in string.sub, both ends are included, and an end outside the axis is moved to it.
static gk_range arg_range(call *c, int index, lua_Integer size) {
  lua_State *L = c->L;
  const char *key = push_stray_key(L, index, 3);
  if (key) raise_error(c, "a range must be {first, last, step}, but has the key %s", key);
  int top = lua_gettop(L);
  for (int i = 1; i <= 3; i++) lua_rawgeti(L, index, i);
  lua_Integer first = OR_DEFAULT(arg_integer, c, top + 1, "a range's first", 1);
  lua_Integer last = OR_DEFAULT(arg_integer, c, top + 2, "a range's last", -1);
  lua_Integer step = OR_DEFAULT(arg_integer, c, top + 3, "a range's step", 1);
  lua_settop(L, top);
  if (first == 0) raise_error(c, "a range cannot start at 0 (positions count from 1)");
  if (step < 1) raise_error(c, "a range's step must be at least 1, got %I; flip reverses", step);
  first = min64(max64(from_zero(first, size), 0), size);
  last = min64(from_zero(last, size), size - 1);
  return (gk_range){first, last < first ? 0 : (last - first) / step + 1, step};
}

int arg_ranges(call *c, int index, const gk_tensor *t, gk_range ranges[GK_MAX_AXES]) {
  if (!lua_istable(c->L, index)) raise_argument(c, index, "ranges", "an array");
  const gk_shape *shape = gk_tensor_shape(t);
  lua_Integer count = (lua_Integer)array_length(c, index, "ranges");
  if (count > shape->rank) {
    raise_error(c, "there are %I positions or ranges, but the tensor has %d %s", count, shape->rank,
                shape->rank == 1 ? "axis" : "axes");
  }
  for (int axis = 0; axis < count; axis++) {
    bool is_range = lua_rawgeti(c->L, index, axis + 1) == LUA_TTABLE;
    int entry = lua_gettop(c->L);
    ranges[axis] = is_range ? arg_range(c, entry, shape->size[axis])
                            : (gk_range){arg_position(c, entry, shape->size[axis])};
    lua_pop(c->L, 1);
  }
  return (int)count;
}

gk_tensor *push_part(call *c, const gk_tensor *t, int index) {
  const gk_shape *shape = gk_tensor_shape(t);
  gk_range ranges[GK_MAX_AXES];
  int count = 1;
  if (lua_istable(c->L, index)) {
    count = arg_ranges(c, index, t, ranges);
  } else {
    arg_integer(c, index, "a position");
    if (shape->rank == 0) raise_error(c, "a tensor with no axes has no positions; use item()");
    ranges[0] = (gk_range){arg_position(c, index, shape->size[0])};
  }
  gk_tensor **view = push_tensor(c);
  CORE(c, gk_slice(c->cx, t, ranges, count, view, NULL));
  return *view;
}

int64_t arg_axes(call *c, int index, const gk_tensor *t) {
  if (!lua_istable(c->L, index)) return INT64_C(1) << arg_axis(c, index, t);
  int64_t axes = 0;
  for (size_t i = 1, count = array_length(c, index, "axes"); i <= count; i++) {
    lua_rawgeti(c->L, index, (lua_Integer)i);
    int axis = arg_axis(c, -1, t);
    if (axes >> axis & 1) raise_error(c, "axes names axis %d twice", axis + 1);
    axes |= INT64_C(1) << axis;
    lua_pop(c->L, 1);
  }
  return axes;
}

static int narrow(call *c) {
  const gk_tensor *t = arg_tensor(c, 1, "self");
  int axis = arg_axis(c, 2, t);
  lua_Integer position = arg_integer(c, 3, "first"), length = arg_integer(c, 4, "length");
  arg_end(c, 4);
  lua_Integer size = gk_tensor_shape(t)->size[axis], first = from_zero(position, size);
  if (first < 0 || length < 0 || length > size - first) {
    raise_error(
        c, "first = %I and length = %I do not fit axis %d, of size %I (positions count from 1)",
        position, length, axis + 1, size);
  }
  gk_tensor **view = push_tensor(c);
  CORE(c, gk_narrow(c->cx, t, axis, first, length, view));
  return 1;
}

static int transpose(call *c) {
  const gk_tensor *t = arg_tensor(c, 1, "self");
  int axis_a = arg_axis(c, 2, t), axis_b = arg_axis(c, 3, t);
  arg_end(c, 3);
  gk_tensor **view = push_tensor(c);
  CORE(c, gk_transpose(c->cx, t, axis_a, axis_b, view));
  return 1;
}

static int permute(call *c) {
  const gk_tensor *t = arg_tensor(c, 1, "self");
  if (!lua_istable(c->L, 2)) raise_argument(c, 2, "order", "an array of axes");
  arg_end(c, 2);
  int order[GK_MAX_AXES], count = arg_shape(c, 2, "order").rank;
  for (int i = 0; i < count; i++) {
    lua_rawgeti(c->L, 2, i + 1);
    order[i] = arg_axis(c, -1, t);
    lua_pop(c->L, 1);
  }
  gk_tensor **view = push_tensor(c);
  CORE(c, gk_permute(c->cx, t, order, count, view));
  return 1;
}

enum { RESHAPE, EXPAND };

static int with_shape(call *c) {
  const gk_tensor *t = arg_tensor(c, 1, "self");
  gk_shape shape = arg_shape(c, 2, "shape");
  arg_end(c, 2);
  gk_tensor **view = push_tensor(c);
  CORE(c, (c->variant == RESHAPE ? gk_reshape : gk_expand)(c->cx, t, shape, view));
  return 1;
}

static int contiguous(call *c) {
  const gk_tensor *t = arg_tensor(c, 1, "self");
  arg_end(c, 1);
  gk_tensor **result = push_tensor(c);
  CORE(c, gk_contiguous(c->cx, t, result));
  return 1;
}

void open_views(const tables *t) {
  static const binding methods[] = {
      {"narrow", narrow},
      {"transpose", transpose},
      {"permute", permute},
      {"reshape", with_shape, RESHAPE},
      {"expand", with_shape, EXPAND},
      {"contiguous", contiguous},
      {0},
  };
  add_functions(t->L, t->methods, methods);
}
