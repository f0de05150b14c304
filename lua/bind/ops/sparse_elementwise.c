// Elementwise ops on sparse tensors, as functions, methods and operators.
#include "bind/ops/elementwise.h"
#include "bind/runtime/sparse.h"

static gk_sparse_operand arg_operand(call *c, int index, const char *name, const char *expected) {
  int type = lua_type(c->L, index);
  if (type == LUA_TNUMBER || type == LUA_TBOOLEAN) {
    return (gk_sparse_operand){NULL, arg_scalar(c, index, name)};
  }
  if (!is_sparse(c, index)) raise_argument(c, index, name, expected);
  return (gk_sparse_operand){arg_sparse(c, index, name)};
}

static int unary(call *c) {
  const gk_sparse *s = arg_sparse(c, 1, "s");
  gk_unary_op which = arg_unary_op(c);
  gk_sparse **y = push_sparse(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_sparse_unary(c->cx, which, s, y, saved));
  return c->results;
}

static int with_dense(call *c, bool dense_first) {
  const gk_tensor *dense = arg_tensor(c, dense_first ? 1 : 2, dense_first ? "a" : "b");
  const gk_sparse *s = arg_sparse(c, dense_first ? 2 : 1, dense_first ? "b" : "a");
  arg_end(c, 2);
  gk_sparse **y = push_sparse(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_sparse_binary_dense(c->cx, (gk_binary_op)c->variant, s, dense, dense_first, y, saved));
  return c->results;
}

int sparse_binary(call *c) {
  if (to_handle(c->L, 1, &TENSOR_HANDLE)) return with_dense(c, true);
  if (to_handle(c->L, 2, &TENSOR_HANDLE)) return with_dense(c, false);
  const char *expected = "a sparse tensor, a tensor or a number";
  gk_sparse_operand a = arg_operand(c, 1, "a", expected), b = arg_operand(c, 2, "b", expected);
  arg_end(c, 2);
  gk_sparse **y = push_sparse(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_sparse_binary(c->cx, (gk_binary_op)c->variant, a, b, y, saved));
  return c->results;
}

static int where(call *c) {
  const gk_sparse *mask = arg_sparse(c, 1, "mask");
  const char *expected = "a sparse tensor or a number";
  gk_sparse_operand a = arg_operand(c, 2, "a", expected), b = arg_operand(c, 3, "b", expected);
  arg_end(c, 3);
  gk_sparse **y = push_sparse(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_sparse_where(c->cx, mask, a, b, y, saved));
  return c->results;
}

static int cast(call *c) {
  const gk_sparse *s = arg_sparse(c, 1, "s");
  gk_dtype dtype = arg_dtype(c, 2, "dtype");
  arg_end(c, 2);
  gk_sparse **y = push_sparse(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_sparse_cast(c->cx, s, dtype, y, saved));
  return c->results;
}

static int refuse_comparison(call *c) {
  raise_error(c,
              "Lua's <, <=, > and >= cannot give a sparse tensor: use a:lt(b), a:le(b) and so on");
}

#define UNARY(name, which) {"sparse." #name, unary, which},
#define BINARY(name, which) {"sparse." #name, sparse_binary, which},

// clang-format off
static const binding OPS[] = {
    GK_UNARY_OPS(UNARY)
    GK_BINARY_OPS(BINARY)
    {"sparse.where", where},
    {"sparse.cast", cast},
    {0},
};

static const binding WITHOUT_BACKWARD[] = {
    GK_UNARY_OPS_WITHOUT_BACKWARD(UNARY)
    GK_BINARY_OPS_WITHOUT_BACKWARD(BINARY)
    {0},
};
// clang-format on

void open_sparse_elementwise(const tables *t) {
  static const binding comparison = {"sparse", refuse_comparison};
  add_sparse_ops(t, OPS);
  lua_getfield(t->L, t->module, "sparse");
  add_functions(t->L, -1, WITHOUT_BACKWARD);
  lua_pop(t->L, 1);
  add_sparse_methods(t, OPS);
  add_sparse_methods(t, WITHOUT_BACKWARD);

  push_handle_metatable(t->L, &SPARSE_HANDLE);
  int metatable = lua_gettop(t->L);
  lua_getfield(t->L, metatable, "__index");
  add_operators(t->L, metatable + 1, metatable);
  set_binding(t->L, metatable, "__lt", &comparison);
  set_binding(t->L, metatable, "__le", &comparison);
  lua_pop(t->L, 2);
}
