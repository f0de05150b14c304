// gk.matmul.
#include "bind/bind.h"

static int matmul(call *c) {
  const gk_tensor *a = arg_tensor(c, 1, "a"), *b = arg_tensor(c, 2, "b");
  int first = arg_options(c, 3, NAMES("trans_a", "trans_b", "tf32", "bias"));
  gk_matmul_options options = {.trans_a = OR_DEFAULT(arg_boolean, c, first, "trans_a", false),
                               .trans_b = OR_DEFAULT(arg_boolean, c, first + 1, "trans_b", false),
                               .tf32 = OR_DEFAULT(arg_boolean, c, first + 2, "tf32", false),
                               .bias = arg_optional_tensor(c, first + 3, "bias")};
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_matmul(c->cx, a, b, &options, y, saved));
  return c->results;
}

void open_matmul(const tables *t) {
  static const binding ops[] = {{"matmul", matmul}, {0}};
  add_ops(t->L, t->module, ops);
  add_functions(t->L, t->methods, ops);
}
