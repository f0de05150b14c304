// The builders of gk.layout that are written in C. lua/gk/layout/init.lua adds the patterns.
#include <limits.h>
#include <math.h>
#include <string.h>

#include "bind/runtime/layout.h"

#define CPU ((gk_device){GK_CPU, 0})
#define DEFAULT_BLOCK 64

// Every builder's options start with these, and its own follow from OWN on.
#define SHAPE_KEYS "rows", "cols", "batch", "block"
enum { ROWS, COLS, BATCH, BLOCK, OWN };

// `options` is the result of arg_options.
static gk_layout_shape arg_layout_shape(call *c, int options) {
  gk_layout_shape s = {.rows = arg_integer(c, options + ROWS, "rows")};
  s.cols = OR_DEFAULT(arg_integer, c, options + COLS, "cols", s.rows);
  s.batch = OR_DEFAULT(arg_integer, c, options + BATCH, "batch", 1);
  s.block = OR_DEFAULT(arg_integer, c, options + BLOCK, "block", DEFAULT_BLOCK);
  return s;
}

// ---- From tensors ----

enum { FROM_BLOCKS, FROM_MASK, FROM_DENSE };

static int from_tensor(call *c) {
  static const struct {
    const char *argument;
    gk_status (*make)(gk_context *cx, const gk_tensor *t, int64_t block, gk_layout **out);
  } kinds[] = {
      {"grid", gk_layout_from_blocks}, {"mask", gk_layout_from_mask}, {"x", gk_layout_from_dense}};
  const char *name = kinds[c->variant].argument;
  int64_t block = OR_DEFAULT(arg_integer, c, 2, "block", DEFAULT_BLOCK);
  arg_end(c, 2);
  bool is_table = lua_istable(c->L, 1);
  const gk_tensor *t =
      is_table ? push_tensor_from_value(c, 1, name, CPU, GK_F64) : arg_tensor(c, 1, name);
  if (is_table) lua_toclose(c->L, -1);
  gk_layout **out = push_layout(c);
  CORE(c, kinds[c->variant].make(c->cx, t, block, out));
  return 1;
}

static int import_tensors(call *c) {
  if (!lua_istable(c->L, 1)) raise_argument(c, 1, "tensors", "a table");
  int first = arg_options(c, 1, NAMES("shape", "blocks", "masks"));
  gk_layout_tensors t = {.shape = arg_tensor(c, first, "shape")};
  t.blocks = arg_tensor(c, first + 1, "blocks");
  t.masks = arg_tensor(c, first + 2, "masks");
  gk_layout **out = push_layout(c);
  CORE(c, gk_layout_import(c->cx, &t, out));
  return 1;
}

// (layout, batch, row, col, options), with the packed blocks of gk.layout.of_indices' arguments.
static int of_indices(call *c) {
  const gk_layout *layout = arg_layout(c, 1, "layout");
  const gk_tensor *index[3];
  for (int axis = 0; axis < 3; axis++) index[axis] = arg_optional_tensor(c, 2 + axis, "index");
  int options = arg_options(c, 5, NAMES(SHAPE_KEYS));
  gk_layout_shape s = gk_layout_get_shape(layout);
  s.rows = OR_DEFAULT(arg_integer, c, options + ROWS, "rows", s.rows);
  s.cols = OR_DEFAULT(arg_integer, c, options + COLS, "cols", s.cols);
  s.batch = OR_DEFAULT(arg_integer, c, options + BATCH, "batch", s.batch);
  s.block = OR_DEFAULT(arg_integer, c, options + BLOCK, "block", s.block);
  gk_layout **out = push_layout(c);
  CORE(c, gk_layout_of_indices(c->cx, layout, index, s, out));
  return 1;
}

enum { SELECT, TOPK_PER_ENTRY, TOPK_PER_ROW, DOCUMENTS };

// (tensor, shape, within, k or causal), from lua/gk/layout/chosen.lua.
static int choose(call *c) {
  const gk_tensor *t = arg_tensor(c, 1, "the source");
  const gk_layout *within = OR_DEFAULT(arg_layout, c, 3, "within", NULL);
  int64_t k = lua_tointeger(c->L, 4);
  bool causal = lua_toboolean(c->L, 4);
  gk_layout_per per = c->variant == TOPK_PER_ROW ? GK_LAYOUT_PER_ROW : GK_LAYOUT_PER_ENTRY;
  gk_layout_shape s = arg_layout_shape(c, arg_fields(c, 2, NAMES(SHAPE_KEYS)));
  gk_layout **out = push_layout(c);
  CORE(c, c->variant == SELECT ? gk_layout_select(c->cx, t, s, within, out)
          : c->variant == DOCUMENTS
              ? gk_layout_documents_from_tensor(c->cx, t, causal, s, within, out)
              : gk_layout_topk(c->cx, t, k, per, s, within, out));
  return 1;
}

// ---- From rules ----

static int full(call *c) {
  gk_layout_shape shape = arg_layout_shape(c, arg_options(c, 1, NAMES(SHAPE_KEYS)));
  gk_layout **out = push_layout(c);
  CORE(c, gk_layout_full(c->cx, shape, out));
  return 1;
}

static int causal(call *c) {
  int options = arg_options(c, 1, NAMES(SHAPE_KEYS, "offset"));
  gk_layout_shape shape = arg_layout_shape(c, options);
  int64_t offset = OR_DEFAULT(arg_integer, c, options + OWN, "offset", 0);
  gk_layout **out = push_layout(c);
  CORE(c, gk_layout_causal(c->cx, shape, offset, out));
  return 1;
}

static int window(call *c) {
  int options = arg_options(c, 1, NAMES(SHAPE_KEYS, "left", "right", "offset"));
  gk_layout_shape shape = arg_layout_shape(c, options);
  int64_t left = arg_integer(c, options + OWN, "left");
  int64_t right = arg_integer(c, options + OWN + 1, "right");
  int64_t offset = OR_DEFAULT(arg_integer, c, options + OWN + 2, "offset", 0);
  gk_layout **out = push_layout(c);
  CORE(c, gk_layout_window(c->cx, shape, left, right, offset, out));
  return 1;
}

// (shape, left, right, dilation, offset), which gk.layout.dilated has checked.
static int dilated(call *c) {
  int64_t n[4];
  for (int i = 0; i < 4; i++) n[i] = arg_integer(c, 2 + i, "an option");
  gk_layout_shape shape = arg_layout_shape(c, arg_fields(c, 1, NAMES(SHAPE_KEYS)));
  gk_layout **out = push_layout(c);
  CORE(c, gk_layout_dilated(c->cx, shape, n[0], n[1], n[2], n[3], out));
  return 1;
}

// The next number of the CPU's generator, so that gk.seed decides it.
static int64_t draw_seed(call *c) {
  gk_tensor **seed = push_tensor(c);
  CORE(c, gk_randint(c->cx, CPU, GK_I64, INT64_MAX, (gk_shape){0}, seed));
  int64_t value = *(const int64_t *)gk_tensor_data(*seed);
  discard_handle(c, -1);
  return value;
}

static int random_blocks(call *c) {
  int options = arg_options(c, 1, NAMES(SHAPE_KEYS, "density", "seed"));
  gk_layout_shape shape = arg_layout_shape(c, options);
  double density = arg_number(c, options + OWN, "density");
  int64_t seed = OR_DEFAULT(arg_integer, c, options + OWN + 1, "seed", draw_seed(c));
  gk_layout **out = push_layout(c);
  CORE(c, gk_layout_random(c->cx, shape, density, (uint64_t)seed, out));
  return 1;
}

// The length of the array at `index`. A tensor there is replaced by its elements.
static size_t arg_array(call *c, int index, const char *name) {
  if (to_handle(c->L, index, &TENSOR_HANDLE)) {
    lua_getfield(c->L, index, "totable");
    lua_pushvalue(c->L, index);
    lua_call(c->L, 1, 1);
    lua_replace(c->L, index);
  }
  if (!lua_istable(c->L, index)) raise_argument(c, index, name, "an array");
  return array_length(c, index, name);
}

static int documents(call *c) {
  lua_State *L = c->L;
  int options = arg_options(c, 1, NAMES(SHAPE_KEYS, "lengths"));
  size_t count = arg_array(c, options + OWN, "lengths");
  int64_t *lengths = lua_newuserdatauv(L, count * sizeof *lengths, 0), total = 0;
  for (size_t i = 0; i < count; i++) {
    lua_rawgeti(L, options + OWN, (lua_Integer)i + 1);
    lengths[i] = arg_integer(c, -1, "each of lengths");
    if (lengths[i] > 0 && __builtin_add_overflow(total, lengths[i], &total)) total = INT64_MAX;
    lua_pop(L, 1);
  }
  if (lua_isnil(L, options + ROWS)) {
    lua_pushinteger(L, total);
    lua_replace(L, options + ROWS);
  }
  gk_layout_shape shape = arg_layout_shape(c, options);
  gk_layout **out = push_layout(c);
  CORE(c, gk_layout_documents(c->cx, shape, lengths, count, out));
  return 1;
}

// ---- From other layouts ----

static int matmul(call *c) {
  const gk_layout *a = arg_layout(c, 1, "a"), *b = arg_layout(c, 2, "b");
  int option = arg_options(c, 3, NAMES("mode"));
  int mode = lua_isnil(c->L, option)
                 ? GK_LAYOUT_EXACT
                 : arg_choice(c, option, "mode", NAMES("exact", "fast", "tight"));
  gk_layout **out = push_layout(c);
  CORE(c, gk_layout_matmul(c->cx, a, b, (gk_layout_product)mode, out));
  return 1;
}

static int stack(call *c) {
  arg_end(c, 1);
  if (!lua_istable(c->L, 1)) raise_argument(c, 1, "layouts", "an array of layouts");
  size_t count = array_length(c, 1, "layouts");
  if (count > INT_MAX) raise_argument(c, 1, "layouts", "a shorter array");
  const gk_layout **layouts = lua_newuserdatauv(c->L, count * sizeof(gk_layout *), 0);
  for (size_t i = 0; i < count; i++) {
    lua_rawgeti(c->L, 1, (lua_Integer)i + 1);
    layouts[i] = arg_layout(c, lua_gettop(c->L), "each of layouts");
    lua_pop(c->L, 1);
  }
  gk_layout **out = push_layout(c);
  CORE(c, gk_layout_stack(c->cx, layouts, (int)count, out));
  return 1;
}

// ---- From Lua callbacks. The builder is a handle, so that a callback's error leaks nothing. ----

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

static const binding CALLBACK_BUILDERS[] = {
    {"layout.from_ranges", from_ranges},
    {"layout.from_function", from_function},
    {0},
};

void open_layout_builders(const tables *t) {
  static const binding builders[] = {
      {"layout.from_blocks", from_tensor, FROM_BLOCKS},
      {"layout.from_mask", from_tensor, FROM_MASK},
      {"layout.from_dense", from_tensor, FROM_DENSE},
      {"layout.import", import_tensors},
      {"layout.full", full},
      {"layout.causal", causal},
      {"layout.window", window},
      {"layout.random", random_blocks},
      {"layout.documents", documents},
      {"layout.matmul", matmul},
      {"layout.stack", stack},
      {0},
  };
  static const binding packed = {"layout.of_indices", of_indices};
  static const binding band = {"layout.dilated", dilated};
  static const binding chosen[] = {
      [SELECT] = {"layout.select", choose, SELECT},
      [TOPK_PER_ENTRY] = {"layout.topk", choose, TOPK_PER_ENTRY},
      [TOPK_PER_ROW] = {"layout.topk", choose, TOPK_PER_ROW},
      [DOCUMENTS] = {"layout.documents", choose, DOCUMENTS},
  };
  set_binding(t->L, t->internal, "select_blocks", &chosen[SELECT]);
  set_binding(t->L, t->internal, "topk_per_entry", &chosen[TOPK_PER_ENTRY]);
  set_binding(t->L, t->internal, "topk_per_row", &chosen[TOPK_PER_ROW]);
  set_binding(t->L, t->internal, "documents_from_tensor", &chosen[DOCUMENTS]);
  lua_newtable(t->L);
  add_functions(t->L, -1, builders);
  add_functions(t->L, -1, CALLBACK_BUILDERS);
  lua_setfield(t->L, t->internal, "layout");
  set_binding(t->L, t->internal, "of_packed_indices", &packed);
  set_binding(t->L, t->internal, "dilated_band", &band);
  lua_pushinteger(t->L, DEFAULT_BLOCK);
  lua_setfield(t->L, t->internal, "default_block");
}
