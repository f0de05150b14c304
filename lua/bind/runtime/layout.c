// The layout object: its methods and operators.
#include "bind/runtime/layout.h"

static void release_layout(void *object) {
  gk_layout_release(object);
}

const handle_kind LAYOUT_HANDLE = {"gk.Layout", "layout", release_layout, "layout"};

const gk_layout *arg_layout(call *c, int index, const char *name) {
  return arg_object(c, index, name, &LAYOUT_HANDLE);
}

gk_layout **push_layout(call *c) {
  handle *h = push_handle(c, &LAYOUT_HANDLE);
  leave_scopes(c->module, h);
  return (gk_layout **)&h->object;
}

static const gk_layout *arg_self(call *c) {
  return arg_layout(c, 1, "self");
}

// For the core's functions that cannot say why fetching a layout from its GPU has failed.
static const gk_layout *arg_fetched(call *c, int index, const char *name) {
  const gk_layout *layout = arg_layout(c, index, name);
  gk_layout *fetched;
  CORE(c, gk_layout_fetch(c->cx, layout, &fetched));
  gk_layout_release(fetched);  // `layout` keeps it
  return layout;
}

static int push_integers(call *c, const int64_t *values, size_t count) {
  lua_createtable(c->L, (int)count, 0);
  for (size_t i = 0; i < count; i++) {
    lua_pushinteger(c->L, values[i]);
    lua_rawseti(c->L, -2, (lua_Integer)i + 1);
  }
  return 1;
}

int push_layout_shape(call *c, const gk_layout *layout) {
  gk_layout_shape s = gk_layout_get_shape(layout);
  return push_integers(c, (const int64_t[]){s.batch, s.rows, s.cols}, 3);
}

gk_shape arg_tile_counts(call *c, int index) {
  gk_shape times = arg_shape(c, index, "times");
  if (times.rank != 3) raise_error(c, "times must have 3 counts, got %d", times.rank);
  return times;
}

// ---- What a layout tells ----

static int shape(call *c) {
  arg_end(c, 1);
  return push_layout_shape(c, arg_self(c));
}

static int block(call *c) {
  arg_end(c, 1);
  lua_pushinteger(c->L, gk_layout_get_shape(arg_self(c)).block);
  return 1;
}

static int count(call *c) {
  arg_end(c, 1);
  lua_pushinteger(c->L, gk_layout_count(arg_fetched(c, 1, "self")));
  return 1;
}

static int elements(call *c) {
  arg_end(c, 1);
  lua_pushinteger(c->L, gk_layout_elements(arg_fetched(c, 1, "self")));
  return 1;
}

static int density(call *c) {
  const gk_layout *layout = arg_fetched(c, 1, "self");
  arg_end(c, 1);
  gk_layout_shape s = gk_layout_get_shape(layout);
  double all = (double)s.batch * (double)s.rows * (double)s.cols;
  lua_pushnumber(c->L, all > 0 ? (double)gk_layout_elements(layout) / all : 0);
  return 1;
}

// A position from 1, or from the end if it is negative, as the core's.
static int64_t arg_position(call *c, int index, const char *name, int64_t size) {
  lua_Integer position = arg_integer(c, index, name);
  if (position == 0 || position > size || position < -size) {
    raise_error(c, "%s must be from 1 to %I, got %I", name, (lua_Integer)size, position);
  }
  return position > 0 ? position - 1 : position + size;
}

static int has(call *c) {
  const gk_layout *layout = arg_fetched(c, 1, "self");
  gk_layout_shape s = gk_layout_get_shape(layout);
  int64_t row = arg_position(c, 2, "row", s.rows), col = arg_position(c, 3, "col", s.cols);
  int64_t batch = lua_isnoneornil(c->L, 4) ? 0 : arg_position(c, 4, "batch", s.batch);
  arg_end(c, 4);
  lua_pushboolean(c->L, gk_layout_has(layout, batch, row, col));
  return 1;
}

static int equal(call *c) {
  bool both = to_handle(c->L, 1, &LAYOUT_HANDLE) && to_handle(c->L, 2, &LAYOUT_HANDLE);
  lua_pushboolean(c->L, both && gk_layout_equal(arg_fetched(c, 1, "a"), arg_fetched(c, 2, "b")));
  return 1;
}

enum { TO_BLOCKS, TO_MASK, INDICES, LOOKUP };

static int to_tensor(call *c) {
  static gk_status (*const write[])(gk_context *, const gk_layout *, gk_device, gk_tensor **) = {
      gk_layout_to_blocks, gk_layout_to_mask, gk_layout_indices, gk_layout_lookup};
  const gk_layout *layout = arg_self(c);
  int option = arg_options(c, 2, NAMES("device"));
  gk_device device = OR_DEFAULT(arg_device, c, option, "device", default_device(c));
  gk_tensor **y = push_tensor(c);
  CORE(c, write[c->variant](c->cx, layout, device, y));
  return 1;
}

static int export_tensors(call *c) {
  const gk_layout *layout = arg_self(c);
  arg_end(c, 1);
  lua_createtable(c->L, 0, 3);
  gk_tensor **shape = push_tensor(c), **blocks = push_tensor(c), **masks = push_tensor(c);
  gk_layout_tensors t = {0};
  CORE(c, gk_layout_export(c->cx, layout, &t));
  *shape = t.shape;
  *blocks = t.blocks;
  *masks = t.masks;
  lua_setfield(c->L, -4, "masks");
  lua_setfield(c->L, -3, "blocks");
  lua_setfield(c->L, -2, "shape");
  return 1;
}

// ---- Layouts from layouts ----

static int combine(call *c) {
  const gk_layout *a = arg_layout(c, 1, "the left operand");
  const gk_layout *b = arg_layout(c, 2, "the right operand");
  gk_layout **out = push_layout(c);
  CORE(c, gk_layout_combine(c->cx, (gk_layout_operator)c->variant, a, b, out));
  return 1;
}

// internal.layout_within(layout, within)
static int within(call *c) {
  const gk_layout *layout = arg_layout(c, 1, "layout"), *outer = arg_layout(c, 2, "within");
  gk_layout **out = push_layout(c);
  CORE(c, gk_layout_within(c->cx, layout, outer, out));
  return 1;
}

enum { TRANSPOSE, COMPLEMENT, FETCH };

static int unary(call *c) {
  static gk_status (*const make[])(gk_context *, const gk_layout *, gk_layout **) = {
      gk_layout_transpose, gk_layout_complement, gk_layout_fetch};
  const gk_layout *layout = arg_self(c);
  arg_end_of_unary(c, c->variant == COMPLEMENT);
  gk_layout **out = push_layout(c);
  CORE(c, make[c->variant](c->cx, layout, out));
  return 1;
}

enum { REBLOCK, SPLIT, MERGE, REPEAT_INTERLEAVE };

static int rearrange(call *c) {
  static const struct {
    const char *argument;
    gk_status (*make)(gk_context *cx, const gk_layout *layout, int64_t value, gk_layout **out);
  } kinds[] = {{"block", gk_layout_reblock},
               {"parts", gk_layout_split},
               {"parts", gk_layout_merge},
               {"times", gk_layout_repeat_interleave}};
  const gk_layout *layout = arg_self(c);
  int64_t value = arg_integer(c, 2, kinds[c->variant].argument);
  arg_end(c, 2);
  gk_layout **out = push_layout(c);
  CORE(c, kinds[c->variant].make(c->cx, layout, value, out));
  return 1;
}

static int tile(call *c) {
  const gk_layout *layout = arg_self(c);
  gk_shape times = arg_tile_counts(c, 2);
  arg_end(c, 2);
  gk_layout **out = push_layout(c);
  CORE(c, gk_layout_tile(c->cx, layout, times.size, out));
  return 1;
}

static int narrow(call *c) {
  const gk_layout *layout = arg_self(c);
  gk_layout_shape s = gk_layout_get_shape(layout);
  int axis = (int)arg_position(c, 2, "axis", 3);
  int64_t size = (const int64_t[]){s.batch, s.rows, s.cols}[axis];
  int64_t length = arg_integer(c, 4, "length");
  bool at_end = length == 0 && arg_integer(c, 3, "first") == size + 1;
  int64_t first = at_end ? size : arg_position(c, 3, "first", size);
  arg_end(c, 4);
  gk_layout **out = push_layout(c);
  CORE(c, gk_layout_narrow(c->cx, layout, axis, first, length, out));
  return 1;
}

// ---- For lua/gk/layout/picture.lua ----

// coverage(layout, batch, cell, cells) gives the array of gk_layout_coverage.
static int coverage(call *c) {
  const gk_layout *layout = arg_self(c);
  int64_t batch = arg_integer(c, 2, "batch") - 1, cell = arg_integer(c, 3, "cell");
  size_t cells = (size_t)arg_integer(c, 4, "cells");
  int64_t *counts = lua_newuserdatauv(c->L, cells * sizeof *counts, 0);
  CORE(c, gk_layout_coverage(c->cx, layout, batch, cell, counts, cells));
  return push_integers(c, counts, cells);
}

// Upvalues: the internal table, and the name of a function in picture.lua.
static int call_picture_function(lua_State *L) {
  lua_getfield(L, lua_upvalueindex(1), "load");
  lua_pushliteral(L, "layout/picture");
  lua_call(L, 1, 1);
  lua_getfield(L, -1, lua_tostring(L, lua_upvalueindex(2)));
  lua_insert(L, 1);
  lua_pop(L, 1);
  lua_call(L, lua_gettop(L) - 1, LUA_MULTRET);
  return lua_gettop(L);
}

static void set_picture_function(const tables *t, const char *name) {
  lua_pushvalue(t->L, t->internal);
  lua_pushstring(t->L, name);
  lua_pushcclosure(t->L, call_picture_function, 2);
  lua_setfield(t->L, -2, name);
}

// ---- Registration ----

static void push_methods(const tables *t) {
  static const binding methods[] = {
      {"layout.shape", shape},
      {"layout.block", block},
      {"layout.count", count},
      {"layout.elements", elements},
      {"layout.density", density},
      {"layout.has", has},
      {"layout.to_blocks", to_tensor, TO_BLOCKS},
      {"layout.to_mask", to_tensor, TO_MASK},
      {"layout.indices", to_tensor, INDICES},
      {"layout.lookup", to_tensor, LOOKUP},
      {"layout.export", export_tensors},
      {"layout.fetch", unary, FETCH},
      {"layout.transpose", unary, TRANSPOSE},
      {"layout.reblock", rearrange, REBLOCK},
      {"layout.split", rearrange, SPLIT},
      {"layout.merge", rearrange, MERGE},
      {"layout.repeat_interleave", rearrange, REPEAT_INTERLEAVE},
      {"layout.tile", tile},
      {"layout.narrow", narrow},
      {"layout.free", free_self},
      {0},
  };
  lua_newtable(t->L);
  add_functions(t->L, -1, methods);
  set_picture_function(t, "picture");
  set_picture_function(t, "svg");
  set_picture_function(t, "save_svg");
}

static void open_object(const tables *t) {
  static const struct {
    const char *event;
    binding binding;
  } operators[] = {
      {"__eq", {"layout", equal}},
      {"__band", {"layout", combine, GK_LAYOUT_AND}},
      {"__bor", {"layout", combine, GK_LAYOUT_OR}},
      {"__bxor", {"layout", combine, GK_LAYOUT_XOR}},
      {"__sub", {"layout", combine, GK_LAYOUT_MINUS}},
      {"__bnot", {"layout", unary, COMPLEMENT}},
  };
  push_handle_metatable(t->L, &LAYOUT_HANDLE);
  for (size_t i = 0; i < sizeof operators / sizeof *operators; i++) {
    set_binding(t->L, -1, operators[i].event, &operators[i].binding);
  }
  set_picture_function(t, "__tostring");
  push_methods(t);
  lua_setfield(t->L, -2, "__index");
  lua_pop(t->L, 1);
}

void open_layout(const tables *t) {
  static const binding helpers[] = {{"coverage", coverage}, {"layout_within", within}, {0}};
  open_object(t);
  add_functions(t->L, t->internal, helpers);
}
