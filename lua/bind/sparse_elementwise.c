// Elementwise ops on sparse tensors, as functions, methods and operators.
#include "bind/sparse.h"

static gk_sparse_operand arg_operand(call *c, int index, const char *name) {
  int type = lua_type(c->L, index);
  if (type == LUA_TNUMBER || type == LUA_TBOOLEAN) {
    return (gk_sparse_operand){NULL, arg_scalar(c, index, name)};
  }
  if (!is_sparse(c, index)) raise_argument(c, index, name, "a sparse tensor or a number");
  return (gk_sparse_operand){arg_sparse(c, index, name)};
}

static int unary(call *c) {
  const gk_sparse *s = arg_sparse(c, 1, "s");
  arg_end_of_unary(c, c->variant == GK_NEG || c->variant == GK_BNOT);
  gk_sparse **y = push_sparse(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_sparse_unary(c->cx, (gk_unary_op)c->variant, s, y, saved));
  return c->results;
}

static int binary(call *c) {
  gk_sparse_operand a = arg_operand(c, 1, "a"), b = arg_operand(c, 2, "b");
  arg_end(c, 2);
  gk_sparse **y = push_sparse(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_sparse_binary(c->cx, (gk_binary_op)c->variant, a, b, y, saved));
  return c->results;
}

static int where(call *c) {
  const gk_sparse *mask = arg_sparse(c, 1, "mask");
  gk_sparse_operand a = arg_operand(c, 2, "a"), b = arg_operand(c, 3, "b");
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

static const binding OPS[] = {
    {"sparse.neg", unary, GK_NEG},
    {"sparse.abs", unary, GK_ABS},
    {"sparse.exp", unary, GK_EXP},
    {"sparse.log", unary, GK_LOG},
    {"sparse.sqrt", unary, GK_SQRT},
    {"sparse.rsqrt", unary, GK_RSQRT},
    {"sparse.tanh", unary, GK_TANH},
    {"sparse.sin", unary, GK_SIN},
    {"sparse.cos", unary, GK_COS},
    {"sparse.relu", unary, GK_RELU},
    {"sparse.sigmoid", unary, GK_SIGMOID},
    {"sparse.silu", unary, GK_SILU},
    {"sparse.gelu", unary, GK_GELU},
    {"sparse.add", binary, GK_ADD},
    {"sparse.sub", binary, GK_SUB},
    {"sparse.mul", binary, GK_MUL},
    {"sparse.div", binary, GK_DIV},
    {"sparse.pow", binary, GK_POW},
    {"sparse.idiv", binary, GK_IDIV},
    {"sparse.mod", binary, GK_MOD},
    {"sparse.maximum", binary, GK_MAXIMUM},
    {"sparse.minimum", binary, GK_MINIMUM},
    {"sparse.where", where},
    {"sparse.cast", cast},
    {0},
};

static const binding WITHOUT_BACKWARD[] = {
    {"sparse.bnot", unary, GK_BNOT},
    {"sparse.band", binary, GK_BAND},
    {"sparse.bor", binary, GK_BOR},
    {"sparse.bxor", binary, GK_BXOR},
    {"sparse.shl", binary, GK_SHL},
    {"sparse.shr", binary, GK_SHR},
    {"sparse.lt", binary, GK_LT},
    {"sparse.le", binary, GK_LE},
    {"sparse.gt", binary, GK_GT},
    {"sparse.ge", binary, GK_GE},
    {"sparse.eq", binary, GK_EQ},
    {"sparse.ne", binary, GK_NE},
    {0},
};

// Each operator is the method of the same name.
static void add_operators(lua_State *L) {
  static const char *const names[] = {"add",  "sub", "mul",  "div",  "pow", "idiv", "mod",
                                      "band", "bor", "bxor", "bnot", "shl", "shr"};
  static const binding comparison = {"sparse", refuse_comparison};
  push_handle_metatable(L, &SPARSE_HANDLE);
  lua_getfield(L, -1, "__index");
  int methods = lua_gettop(L), metatable = methods - 1;
  for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
    lua_pushfstring(L, "__%s", names[i]);
    lua_getfield(L, methods, names[i]);
    lua_rawset(L, metatable);
  }
  lua_getfield(L, methods, "neg");
  lua_setfield(L, metatable, "__unm");
  set_binding(L, metatable, "__lt", &comparison);
  set_binding(L, metatable, "__le", &comparison);
  lua_pop(L, 2);
}

void open_sparse_elementwise(const tables *t) {
  add_sparse_ops(t, OPS);
  lua_getfield(t->L, t->module, "sparse");
  add_functions(t->L, -1, WITHOUT_BACKWARD);
  lua_pop(t->L, 1);
  add_sparse_methods(t, OPS);
  add_sparse_methods(t, WITHOUT_BACKWARD);
  add_operators(t->L);
}
