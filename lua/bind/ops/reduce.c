// Reductions and running sums, as functions and methods.
#include "bind/runtime/tensor.h"

// Reads (axes, options) from `index` on, where the options may stand in the place of absent axes.
// `keys` starts with "keepdim". Returns the stack index of its value.
static int arg_reduction(call *c, int index, const gk_tensor *x, const char *const *keys,
                         gk_reduce_options *options) {
  lua_State *L = c->L;
  bool skips_axes =
      lua_istable(L, index) && lua_rawlen(L, index) == 0 && lua_isnoneornil(L, index + 1);
  *options = (gk_reduce_options){0};
  if (!skips_axes && !lua_isnoneornil(L, index)) options->axes = arg_axes(c, index, x);
  int option = arg_options(c, skips_axes ? index : index + 1, keys);
  options->keepdim = OR_DEFAULT(arg_boolean, c, option, "keepdim", false);
  return option;
}

static int reduce(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  gk_reduce_options options;
  arg_reduction(c, 2, x, NAMES("keepdim"), &options);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_reduce(c->cx, (gk_reduction)c->variant, x, &options, y, saved));
  return c->results;
}

enum { VAR, STD };

static int variance(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  gk_reduce_options options;
  int option = arg_reduction(c, 2, x, NAMES("keepdim", "correction"), &options);
  double correction = OR_DEFAULT(arg_number, c, option + 1, "correction", 1);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, (c->variant == VAR ? gk_var : gk_std)(c->cx, x, correction, &options, y, saved));
  return c->results;
}

static int norm(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  bool skips_p = lua_istable(c->L, 2) && lua_rawlen(c->L, 2) == 0;
  double p = skips_p ? 2 : OR_DEFAULT(arg_number, c, 2, "p", 2);
  gk_reduce_options options;
  arg_reduction(c, skips_p ? 2 : 3, x, NAMES("keepdim"), &options);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_norm(c->cx, x, p, &options, y, saved));
  return c->results;
}

static int cumsum(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  int axis = arg_axis(c, 2, x);
  arg_end(c, 2);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_cumsum(c->cx, x, axis, y, saved));
  return c->results;
}

void open_reduce(const tables *t) {
  static const binding ops[] = {
      {"sum", reduce, GK_SUM}, {"mean", reduce, GK_MEAN}, {"max", reduce, GK_MAX},
      {"min", reduce, GK_MIN}, {"var", variance, VAR},    {"std", variance, STD},
      {"norm", norm},          {"cumsum", cumsum},        {0},
  };
  static const binding without_backward[] = {
      {"argmax", reduce, GK_ARGMAX},
      {"argmin", reduce, GK_ARGMIN},
      {"any", reduce, GK_ANY},
      {"all", reduce, GK_ALL},
      {0},
  };
  add_ops(t->L, t->module, ops);
  add_functions(t->L, t->module, without_backward);
  add_functions(t->L, t->methods, ops);
  add_functions(t->L, t->methods, without_backward);
}
