// Slices and the other views that have a backward pass; flip, pad and triangles.
#include "bind/runtime/protocol.h"
#include "bind/runtime/tensor.h"
#include "common/numeric.h"

#define MOST_PARTS (1 << 20)

static int slice(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  gk_range ranges[GK_MAX_AXES];
  int count = arg_ranges(c, 2, x, ranges);
  arg_end(c, 2);
  gk_tensor **view = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_slice(c->cx, x, ranges, count, view, saved));
  return c->results;
}

// Pushes a userdata with the sizes of the parts: those of an array, or one size repeated.
static const int64_t *arg_sizes(call *c, int index, int64_t whole, int *count) {
  bool listed = lua_istable(c->L, index);
  if (!listed && lua_type(c->L, index) != LUA_TNUMBER) {
    raise_argument(c, index, "size", "an integer or an array of sizes");
  }
  int64_t size = listed ? 1 : arg_integer(c, index, "size");
  if (size < (whole > 0)) raise_argument(c, index, "size", "at least 1");
  lua_Integer parts = whole > 0 ? (whole - 1) / size + 1 : 1;
  if (listed) parts = (lua_Integer)array_length(c, index, "sizes");
  if (parts > MOST_PARTS) raise_error(c, "that is %I parts; the most is %d", parts, MOST_PARTS);
  int64_t *sizes = lua_newuserdatauv(c->L, (size_t)parts * sizeof *sizes, 0);
  for (*count = 0; *count < parts; ++*count) {
    if (listed) lua_rawgeti(c->L, index, *count + 1);
    sizes[*count] = listed ? arg_integer(c, -1, "a size") : min64(size, whole - *count * size);
    if (listed) lua_pop(c->L, 1);
  }
  return sizes;
}

static int split(call *c) {
  lua_State *L = c->L;
  const gk_tensor *x = arg_tensor(c, 1, "x");
  pad_arguments(c, 3);
  if (lua_isnil(L, 3)) {
    lua_pushinteger(L, 1);
    lua_replace(L, 3);
  }
  int axis = arg_axis(c, 3, x), count;
  const int64_t *sizes = arg_sizes(c, 2, gk_tensor_shape(x)->size[axis], &count);
  arg_end(c, 3);
  gk_tensor **views = lua_newuserdatauv(L, (size_t)count * sizeof(gk_tensor *), 0);
  lua_createtable(L, count, 0);
  int list = lua_gettop(L);
  for (int i = 1; i <= count; i++) {
    push_tensor(c);
    lua_rawseti(L, list, i);
  }
  c->results = 1;
  gk_saved **saved = push_saved(c);
  CORE(c, gk_split(c->cx, x, sizes, count, axis, views, saved));
  for (int i = 0; i < count; i++) {
    lua_rawgeti(L, list, i + 1);
    ((handle *)lua_touserdata(L, -1))->tensor = views[i];
    lua_pop(L, 1);
  }
  return c->results;
}

static int split_backward(call *c) {
  const gk_saved *saved = arg_saved(c, 1);
  if (c->variant) arg_end(c, 3);
  lua_settop(c->L, 3);
  int count;
  const gk_tensor **dy = arg_tensor_list(c, 2, "dy", &count);
  gk_grad grad = c->variant ? arg_gradient_request(c, 3) : (gk_grad){0};
  push_gradients(c, saved, dy, count, &grad);
  return 1;
}

// The ops that take x and at most one number.
enum { SQUEEZE, UNSQUEEZE, TRANSPOSE, FLIP, TRIL, TRIU };

static int64_t arg_setting(call *c, const gk_tensor *x) {
  switch (c->variant) {
    case SQUEEZE:
      if (lua_isnoneornil(c->L, 2)) return 0;
      if (arg_axes(c, 2, x) == 0) raise_error(c, "axes is empty; leave it out to squeeze all");
      return arg_axes(c, 2, x);
    case UNSQUEEZE: return arg_new_axis(c, 2, x);
    case TRANSPOSE: return 0;
    case FLIP: return arg_axes(c, 2, x);
    default: return OR_DEFAULT(arg_integer, c, 2, "diagonal", 0);
  }
}

static gk_status rearrange(call *c, const gk_tensor *x, int64_t setting, gk_tensor **y,
                           gk_saved **saved) {
  switch (c->variant) {
    case SQUEEZE: return gk_squeeze(c->cx, x, setting, y, saved);
    case UNSQUEEZE: return gk_unsqueeze(c->cx, x, (int)setting, y, saved);
    case TRANSPOSE: return gk_transpose_matrix(c->cx, x, y, saved);
    case FLIP: return gk_flip(c->cx, x, setting, y, saved);
    default: return (c->variant == TRIL ? gk_tril : gk_triu)(c->cx, x, setting, y, saved);
  }
}

static int with_setting(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  int64_t setting = arg_setting(c, x);
  arg_end(c, c->variant == TRANSPOSE ? 1 : 2);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, rearrange(c, x, setting, y, saved));
  return c->results;
}

static int pad(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  if (!lua_istable(c->L, 2)) raise_argument(c, 2, "widths", "an array of integers");
  int64_t widths[2 * GK_MAX_AXES];
  lua_Integer count = (lua_Integer)array_length(c, 2, "widths");
  if (count > 2 * (lua_Integer)GK_MAX_AXES) {
    raise_error(c, "widths has %I numbers; the most is %d", count, 2 * GK_MAX_AXES);
  }
  for (int i = 0; i < count; i++) {
    lua_rawgeti(c->L, 2, i + 1);
    widths[i] = arg_integer(c, -1, "a width");
    lua_pop(c->L, 1);
  }
  int option = arg_options(c, 3, NAMES("value"));
  gk_scalar value = gk_integer(0);
  if (!lua_isnil(c->L, option)) value = arg_element(c, option, "value", gk_tensor_dtype(x));
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_pad(c->cx, x, widths, (int)count, value, y, saved));
  return c->results;
}

void open_shapes(const tables *t) {
  static const binding ops[] = {
      {"slice", slice},
      {"split", split},
      {"squeeze", with_setting, SQUEEZE},
      {"unsqueeze", with_setting, UNSQUEEZE},
      {"t", with_setting, TRANSPOSE},
      {"flip", with_setting, FLIP},
      {"tril", with_setting, TRIL},
      {"triu", with_setting, TRIU},
      {"pad", pad},
      {0},
  };
  static const binding listed[2] = {{"split", split_backward, 0}, {"split", split_backward, 1}};
  add_ops(t->L, t->module, ops);
  add_functions(t->L, t->methods, ops);
  replace_backward(t->L, t->module, listed);
}
