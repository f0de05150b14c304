// Elementwise ops, as functions, methods and operators.
#include "bind/ops/elementwise.h"

#include "bind/runtime/protocol.h"
#include "bind/runtime/sparse.h"

static gk_operand arg_operand(call *c, int index, const char *name) {
  int type = lua_type(c->L, index);
  if (type == LUA_TNUMBER || type == LUA_TBOOLEAN) {
    return gk_number_operand(arg_scalar(c, index, name));
  }
  if (type != LUA_TUSERDATA) raise_argument(c, index, name, "a tensor or a number");
  return gk_tensor_operand(arg_tensor(c, index, name));
}

gk_unary_op arg_unary_op(call *c) {
  if (c->variant != GK_GELU || !lua_istable(c->L, 2) || is_ctx(c->L, 2)) {
    arg_end_of_unary(c, c->variant == GK_NEG || c->variant == GK_BNOT);
    return (gk_unary_op)c->variant;
  }
  int option = arg_options(c, 2, NAMES("approximate"));
  if (lua_isnil(c->L, option)) return GK_GELU;
  return arg_choice(c, option, "approximate", NAMES("none", "tanh")) ? GK_GELU_TANH : GK_GELU;
}

static int unary(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  gk_unary_op which = arg_unary_op(c);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_unary(c->cx, which, x, y, saved));
  return c->results;
}

static int binary(call *c) {
  // Lua asks the left operand for its operator, so dense * sparse comes here.
  if (!c->saves && to_handle(c->L, 1, &TENSOR_HANDLE) && is_sparse(c, 2)) return sparse_binary(c);
  gk_operand a = arg_operand(c, 1, "a"), b = arg_operand(c, 2, "b");
  arg_end(c, 2);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_binary(c->cx, (gk_binary_op)c->variant, a, b, y, saved));
  return c->results;
}

static int update(call *c) {
  gk_tensor *target = arg_tensor(c, 1, "the target");
  gk_operand b = arg_operand(c, 2, "b");
  arg_end(c, 2);
  CORE(c, gk_update(c->cx, (gk_binary_op)c->variant, target, b));
  lua_settop(c->L, 1);
  return 1;
}

static int where(call *c) {
  const gk_tensor *mask = arg_tensor(c, 1, "mask");
  gk_operand a = arg_operand(c, 2, "a"), b = arg_operand(c, 3, "b");
  arg_end(c, 3);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_where(c->cx, mask, a, b, y, saved));
  return c->results;
}

static int clamp(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  bool has_low = !lua_isnoneornil(c->L, 2), has_high = !lua_isnoneornil(c->L, 3);
  gk_operand low = has_low ? arg_operand(c, 2, "min") : (gk_operand){0};
  gk_operand high = has_high ? arg_operand(c, 3, "max") : (gk_operand){0};
  arg_end(c, 3);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_clamp(c->cx, x, has_low ? &low : NULL, has_high ? &high : NULL, y, saved));
  return c->results;
}

static int allclose(call *c) {
  gk_operand a = arg_operand(c, 1, "a"), b = arg_operand(c, 2, "b");
  int option = arg_options(c, 3, NAMES("rtol", "atol"));
  double rtol = OR_DEFAULT(arg_number, c, option, "rtol", 1e-5);
  double atol = OR_DEFAULT(arg_number, c, option + 1, "atol", 1e-8);
  bool close = false;
  CORE(c, gk_allclose(c->cx, a, b, rtol, atol, &close));
  lua_pushboolean(c->L, close);
  return 1;
}

// Lua turns the result of a comparison operator into one boolean, and a tensor would be true.
static int refuse_comparison(call *c) {
  bool strict = c->variant == GK_LT;
  raise_error(c, "Lua's %s cannot give a tensor: use a:%s(b) or a:%s(b), or compare t:item()",
              strict ? "< and >" : "<= and >=", c->name, strict ? "gt" : "ge");
}

#define UNARY(name, which) {#name, unary, which},
#define BINARY(name, which) {#name, binary, which},

// clang-format off
static const binding OPS[] = {
    GK_UNARY_OPS(UNARY)
    GK_BINARY_OPS(BINARY)
    {"where", where},
    {"clamp", clamp},
    {0},
};

static const binding WITHOUT_BACKWARD[] = {
    GK_UNARY_OPS_WITHOUT_BACKWARD(UNARY)
    GK_BINARY_OPS_WITHOUT_BACKWARD(BINARY)
    {"allclose", allclose},
    {0},
};
// clang-format on

static const binding IN_PLACE[] = {
    {"add_", update, GK_ADD},
    {"sub_", update, GK_SUB},
    {"mul_", update, GK_MUL},
    {"div_", update, GK_DIV},
    {0},
};

void open_elementwise(const tables *t) {
  static const binding less = {"lt", refuse_comparison, GK_LT},
                       at_most = {"le", refuse_comparison, GK_LE};
  add_ops(t->L, t->module, OPS);
  add_functions(t->L, t->module, WITHOUT_BACKWARD);
  add_functions(t->L, t->methods, OPS);
  add_functions(t->L, t->methods, WITHOUT_BACKWARD);
  add_functions(t->L, t->methods, IN_PLACE);
  add_operators(t->L, t->methods, t->metamethods);
  set_binding(t->L, t->metamethods, "__lt", &less);
  set_binding(t->L, t->metamethods, "__le", &at_most);
}
