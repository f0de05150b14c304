// Layouts from Lua callbacks. The builder is a handle, so that a callback's error leaks nothing.
#include <math.h>
#include <string.h>

#include "bind/layout_build.h"

static void release_builder(void *object) {
  gk_layout_builder_release(object);
}

static const handle_kind BUILDER_HANDLE = {"gk.LayoutBuilder", "builder", release_builder};

// The core's messages for a builder name no function.
static _Noreturn void raise_builder_error(call *c) {
  static const char prefix[] = "layout: ";
  const char *message = gk_last_error(c->cx);
  if (strncmp(message, prefix, strlen(prefix)) != 0) raise_core_error(c);
  raise_error(c, "%s", message + strlen(prefix));
}

static gk_layout_builder *push_builder(call *c, gk_layout_shape shape) {
  handle *h = push_handle(c, &BUILDER_HANDLE);
  leave_scopes(c->module, h);
  lua_toclose(c->L, -1);
  gk_layout_builder *builder = NULL;
  CORE_OR(c, gk_layout_builder_create(c->cx, shape, &builder), raise_builder_error);
  h->object = builder;
  return builder;
}

static int push_built(call *c, gk_layout_builder *builder) {
  gk_layout **out = push_layout(c);
  CORE_OR(c, gk_layout_build(c->cx, builder, out), raise_builder_error);
  return 1;
}

// Calls the function at `index` with positions, which become Lua's.
static void call_at(call *c, int index, const int64_t *position, int count, int results) {
  lua_pushvalue(c->L, index);
  for (int i = 0; i < count; i++) lua_pushinteger(c->L, position[i] + 1);
  lua_call(c->L, count, results);
}

// Reads and pops an end of a range. Any column past the layout's edge serves for math.huge.
static int64_t pop_column(call *c, int64_t row) {
  double column = lua_type(c->L, -1) == LUA_TNUMBER ? lua_tonumber(c->L, -1) : NAN;
  if (column != floor(column)) {
    raise_error(c, "fn must return integers, got %s for row %I", describe(c->L, -1),
                (lua_Integer)row + 1);
  }
  lua_pop(c->L, 1);
  return column < 0 ? 0 : column > INT32_MAX ? (int64_t)INT32_MAX + 1 : (int64_t)column;
}

// Adds what a callback has left above `base`: the ends of ranges, or one array of them.
static void add_ranges(call *c, gk_layout_builder *builder, int base, int64_t batch, int64_t row) {
  lua_State *L = c->L;
  luaL_checkstack(L, LUA_MINSTACK, NULL);
  lua_Integer count = lua_gettop(L) - base;
  bool is_array = count == 1 && lua_istable(L, -1);
  if (count == 1 && !lua_toboolean(L, -1)) count = 0;
  if (is_array) count = (lua_Integer)lua_rawlen(L, -1);
  if (count % 2 != 0) {
    raise_error(c, "fn must return pairs of first and last, got %I values for row %I", count,
                (lua_Integer)row + 1);
  }
  for (; count > 0; count -= 2) {
    if (is_array) {
      lua_rawgeti(L, base + 1, count - 1);
      lua_rawgeti(L, base + 1, count);
    }
    int64_t last = pop_column(c, row), first = pop_column(c, row);
    if (gk_layout_add_range(c->cx, builder, batch, row, first - 1, last) != GK_OK) {
      raise_builder_error(c);
    }
  }
  lua_settop(L, base);
}

static int from_ranges(call *c) {
  arg_callable(c, 1, "fn");
  gk_layout_shape shape = arg_layout_shape(c, arg_options(c, 2, NAMES(SHAPE_KEYS)));
  gk_layout_builder *builder = push_builder(c, shape);
  int base = lua_gettop(c->L);
  for (int64_t batch = 0; batch < shape.batch; batch++) {
    for (int64_t row = 0; row < shape.rows; row++) {
      call_at(c, 1, (const int64_t[]){row, batch}, 2, LUA_MULTRET);
      add_ranges(c, builder, base, batch, row);
    }
  }
  return push_built(c, builder);
}

// Reads and pops a callback's answer, in which nil and 0 count as false.
static bool pop_truth(call *c, const char *name, const char *expected) {
  int type = lua_type(c->L, -1);
  if (type != LUA_TNIL && type != LUA_TBOOLEAN && type != LUA_TNUMBER) {
    raise_error(c, "%s must return %s, got %s", name, expected, describe(c->L, -1));
  }
  bool truth = type == LUA_TNUMBER ? lua_tonumber(c->L, -1) != 0 : lua_toboolean(c->L, -1);
  lua_pop(c->L, 1);
  return truth;
}

typedef struct {
  gk_layout_shape shape;
  gk_layout_builder *builder;
  int element, partial;  // the stack indices of that callback, and of the word "partial"
  bool *elements;
} asking;

static void ask_elements(call *c, const asking *a, const int64_t place[3]) {
  if (lua_isnil(c->L, a->element)) raise_error(c, "fn returned \"partial\", but element is nil");
  int64_t size = a->shape.block;
  for (int64_t at = 0; at < size * size; at++) {
    int64_t row = place[0] * size + at / size, col = place[1] * size + at % size;
    bool inside = row < a->shape.rows && col < a->shape.cols;
    if (inside) call_at(c, a->element, (const int64_t[]){row, col, place[2]}, 3, 1);
    a->elements[at] = inside && pop_truth(c, "element", "true or false");
  }
}

// The place is in the callback's order: block row, block column, batch entry.
static void ask_block(call *c, const asking *a, const int64_t place[3]) {
  call_at(c, 1, place, 3, 1);
  bool is_partial = lua_rawequal(c->L, -1, a->partial);
  if (is_partial) {
    lua_pop(c->L, 1);
    ask_elements(c, a, place);
  } else if (!pop_truth(c, "fn", "true, false or \"partial\"")) {
    return;
  }
  const bool *elements = is_partial ? a->elements : NULL;
  if (gk_layout_add_block(c->cx, a->builder, place[2], place[0], place[1], elements) != GK_OK) {
    raise_builder_error(c);
  }
}

static int from_function(call *c) {
  arg_callable(c, 1, "fn");
  int options = arg_options(c, 2, NAMES(SHAPE_KEYS, "element"));
  asking a = {.shape = arg_layout_shape(c, options), .element = options + OWN};
  if (!lua_isnil(c->L, a.element)) arg_callable(c, a.element, "element");
  a.builder = push_builder(c, a.shape);
  int64_t size = a.shape.block;
  a.elements = lua_newuserdatauv(c->L, (size_t)(size * size), 0);
  lua_pushliteral(c->L, "partial");
  a.partial = lua_gettop(c->L);
  for (int64_t batch = 0; batch < a.shape.batch; batch++) {
    for (int64_t row = 0; row * size < a.shape.rows; row++) {
      for (int64_t col = 0; col * size < a.shape.cols; col++) {
        ask_block(c, &a, (const int64_t[]){row, col, batch});
      }
    }
  }
  return push_built(c, a.builder);
}

const binding CALLBACK_BUILDERS[] = {
    {"layout.from_ranges", from_ranges},
    {"layout.from_function", from_function},
    {0},
};
