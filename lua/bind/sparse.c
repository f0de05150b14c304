// The sparse tensor object, and the ops of gk.sparse that convert and rearrange.
#include "bind/sparse.h"

#include "bind/tensor.h"

static void release_sparse(void *object) {
  gk_sparse_release(object);
}

const handle_kind SPARSE_HANDLE = {"gk.Sparse", "sparse", release_sparse};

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

// ---- The object ----

static int layout(call *c) {
  const gk_sparse *s = arg_sparse(c, 1, "self");
  gk_layout **out = push_layout(c);
  *out = gk_layout_retain(gk_sparse_layout(s));
  return 1;
}

static int blocks(call *c) {
  const gk_sparse *s = arg_sparse(c, 1, "self");
  gk_tensor **out = push_tensor(c);
  *out = gk_tensor_retain(gk_sparse_blocks(s));
  return 1;
}

// ---- Conversions ----

enum { NEW, FROM_DENSE };

static int from_tensor(call *c) {
  const gk_tensor *t = arg_tensor(c, 1, c->variant == NEW ? "blocks" : "x");
  const gk_layout *on = arg_layout(c, 2, "layout");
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

void open_sparse(const tables *t) {
  static const binding ops[] = {{"sparse.new", from_tensor, NEW},
                                {"sparse.from_dense", from_tensor, FROM_DENSE},
                                {"sparse.to_dense", to_dense},
                                {0}};
  static const binding methods[] = {{"layout", layout}, {"blocks", blocks}, {0}};
  lua_State *L = t->L;
  add_sparse_ops(t, ops);
  push_handle_metatable(L, &SPARSE_HANDLE);
  lua_newtable(L);
  add_functions(L, lua_gettop(L), methods);
  lua_setfield(L, -2, "__index");
  lua_pop(L, 1);
}
