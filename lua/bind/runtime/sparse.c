// The sparse tensor object, and the ops of gk.sparse that convert and rearrange.
#include "bind/runtime/sparse.h"

#include "bind/runtime/tensor.h"

static void release_sparse(void *object) {
  gk_sparse_release(object);
}

const handle_kind SPARSE_HANDLE = {"gk.Sparse", "sparse tensor", release_sparse, "sparse"};

bool is_sparse(call *c, int index) {
  return to_handle(c->L, index, &SPARSE_HANDLE);
}

const gk_sparse *arg_sparse(call *c, int index, const char *name) {
  if (!is_sparse(c, index)) raise_argument(c, index, name, "a sparse tensor");
  return arg_object(c, index, name, &SPARSE_HANDLE);
}

const gk_sparse *arg_optional_sparse(call *c, int index, const char *name) {
  return OR_DEFAULT(arg_sparse, c, index, name, NULL);
}

gk_sparse **push_sparse(call *c) {
  return (gk_sparse **)&push_handle(c, &SPARSE_HANDLE)->object;
}

void add_sparse_ops(const tables *t, const binding *list) {
  lua_getfield(t->L, t->module, "sparse");
  add_ops(t->L, -1, list);
  lua_pop(t->L, 1);
}

void add_sparse_methods(const tables *t, const binding *list) {
  push_handle_metatable(t->L, &SPARSE_HANDLE);
  luaL_getsubtable(t->L, -1, "__index");
  add_functions(t->L, -1, list);
  lua_pop(t->L, 2);
}

// ---- The object ----

static int layout(call *c) {
  const gk_sparse *s = arg_sparse(c, 1, "self");
  arg_end(c, 1);
  gk_layout **out = push_layout(c);
  *out = gk_layout_retain(gk_sparse_layout(s));
  return 1;
}

static int blocks(call *c) {
  const gk_sparse *s = arg_sparse(c, 1, "self");
  arg_end(c, 1);
  gk_tensor **out = push_tensor(c);
  *out = gk_tensor_retain(gk_sparse_blocks(s));
  return 1;
}

static int shape(call *c) {
  arg_end(c, 1);
  return push_layout_shape(c, gk_sparse_layout(arg_sparse(c, 1, "self")));
}

static int dtype(call *c) {
  arg_end(c, 1);
  lua_pushstring(c->L, gk_dtype_name(gk_tensor_dtype(gk_sparse_blocks(arg_sparse(c, 1, "self")))));
  return 1;
}

static int device(call *c) {
  arg_end(c, 1);
  const gk_tensor *packed = gk_sparse_blocks(arg_sparse(c, 1, "self"));
  lua_pushstring(c->L, gk_device_name(gk_tensor_device(packed)));
  return 1;
}

// The arguments are those of a tensor's `to`, which reads them for an empty view of the blocks.
static int to(call *c) {
  arg_end(c, 3);
  const gk_sparse *s = arg_sparse(c, 1, "self");
  lua_settop(c->L, 3);
  gk_tensor **empty = push_tensor(c);
  CORE(c, gk_narrow(c->cx, gk_sparse_blocks(s), 0, 0, 0, empty));
  lua_getfield(c->L, 4, "to");
  lua_pushvalue(c->L, 4);
  lua_pushvalue(c->L, 2);
  lua_pushvalue(c->L, 3);
  lua_call(c->L, 3, 1);
  const gk_tensor *placed = arg_tensor(c, 5, "the result");
  gk_device target = gk_tensor_device(placed);
  gk_dtype type = gk_tensor_dtype(placed);
  discard_handle(c, 5);
  discard_handle(c, 4);
  gk_sparse **out = push_sparse(c);
  CORE(c, gk_sparse_to(c->cx, s, target, type, out));
  return 1;
}

// ---- Conversions ----

enum { NEW, FROM_DENSE };

static int from_tensor(call *c) {
  const gk_tensor *t = arg_tensor(c, 1, c->variant == NEW ? "blocks" : "x");
  const gk_layout *on = arg_layout(c, 2, "layout");
  arg_end(c, 2);
  gk_sparse **y = push_sparse(c);
  gk_saved **saved = push_saved(c);
  CORE(c, (c->variant == NEW ? gk_sparse_new : gk_sparse_from_dense)(c->cx, t, on, y, saved));
  return c->results;
}

static int to_dense(call *c) {
  const gk_sparse *s = arg_sparse(c, 1, "s");
  int option = arg_options(c, 2, NAMES("fill"));
  gk_scalar fill = lua_isnil(c->L, option)
                       ? gk_integer(0)
                       : arg_element(c, option, "fill", gk_tensor_dtype(gk_sparse_blocks(s)));
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_sparse_to_dense(c->cx, s, fill, y, saved));
  return c->results;
}

// ---- Rearranging ----

static int adapt(call *c) {
  const gk_sparse *s = arg_sparse(c, 1, "s");
  const gk_layout *onto = arg_layout(c, 2, "layout");
  arg_end(c, 2);
  gk_sparse **y = push_sparse(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_sparse_adapt(c->cx, s, onto, y, saved));
  return c->results;
}

static int transpose(call *c) {
  const gk_sparse *s = arg_sparse(c, 1, "s");
  arg_end(c, 1);
  gk_sparse **y = push_sparse(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_sparse_transpose(c->cx, s, y, saved));
  return c->results;
}

enum { SPLIT, MERGE, REPEAT_INTERLEAVE };

static int by_factor(call *c) {
  static gk_status (*const run[])(gk_context *, const gk_sparse *, int64_t, gk_sparse **,
                                  gk_saved **) = {gk_sparse_split, gk_sparse_merge,
                                                  gk_sparse_repeat_interleave};
  const gk_sparse *s = arg_sparse(c, 1, "s");
  int64_t factor = arg_integer(c, 2, c->variant == REPEAT_INTERLEAVE ? "times" : "parts");
  arg_end(c, 2);
  gk_sparse **y = push_sparse(c);
  gk_saved **saved = push_saved(c);
  CORE(c, run[c->variant](c->cx, s, factor, y, saved));
  return c->results;
}

static int tile(call *c) {
  const gk_sparse *s = arg_sparse(c, 1, "s");
  gk_shape times = arg_tile_counts(c, 2);
  arg_end(c, 2);
  gk_sparse **y = push_sparse(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_sparse_tile(c->cx, s, times.size, y, saved));
  return c->results;
}

static const binding CONSTRUCTORS[] = {
    {"sparse.new", from_tensor, NEW}, {"sparse.from_dense", from_tensor, FROM_DENSE}, {0}};

// These are methods too.
static const binding OPS[] = {
    {"sparse.to_dense", to_dense},
    {"sparse.adapt", adapt},
    {"sparse.transpose", transpose},
    {"sparse.split", by_factor, SPLIT},
    {"sparse.merge", by_factor, MERGE},
    {"sparse.repeat_interleave", by_factor, REPEAT_INTERLEAVE},
    {"sparse.tile", tile},
    {0},
};

static const binding METHODS[] = {
    {"layout", layout}, {"blocks", blocks}, {"shape", shape},    {"dtype", dtype},
    {"device", device}, {"to", to},         {"free", free_self}, {0},
};

void open_sparse(const tables *t) {
  lua_newtable(t->L);
  lua_setfield(t->L, t->module, "sparse");
  add_sparse_ops(t, CONSTRUCTORS);
  add_sparse_ops(t, OPS);
  add_sparse_methods(t, METHODS);
  add_sparse_methods(t, OPS);
  push_handle_metatable(t->L, &SPARSE_HANDLE);
  push_text_function(t, "sparse");
  lua_setfield(t->L, -2, "__tostring");
  lua_pop(t->L, 1);
}
