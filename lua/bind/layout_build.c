// The builders of gk.layout that are one call of the core.
#include "bind/layout_build.h"

#include <limits.h>

#define CPU ((gk_device){GK_CPU, 0})

gk_layout_shape arg_layout_shape(call *c, int options) {
  gk_layout_shape s = {.rows = arg_integer(c, options + ROWS, "rows")};
  s.cols = OR_DEFAULT(arg_integer, c, options + COLS, "cols", s.rows);
  s.batch = OR_DEFAULT(arg_integer, c, options + BATCH, "batch", 1);
  s.block = arg_integer(c, options + BLOCK, "block");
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
  int64_t block = arg_integer(c, 2, "block");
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
  lua_newtable(t->L);
  add_functions(t->L, -1, builders);
  add_functions(t->L, -1, CALLBACK_BUILDERS);
  lua_setfield(t->L, t->internal, "layout");
  set_binding(t->L, t->internal, "of_packed_indices", &packed);
}
