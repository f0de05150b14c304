// The pieces of an expert layer: gk.route, balance_loss, swiglu, dispatch and combine.
#include "bind/groups.h"

static const char *const GATES[] = {"softmax", "softmax_all", "sigmoid", NULL};

gk_gate arg_gate(call *c, int index, const char *name) {
  return (gk_gate)arg_choice(c, index, name, GATES);
}

// The plain call returns the weights and the ids. route.forward keeps the ids in its ctx.
static int route(call *c) {
  const gk_tensor *logits = arg_tensor(c, 1, "logits");
  int options = arg_options(c, 2, NAMES("top_k", "gate"));
  int64_t top_k = arg_integer(c, options, "top_k");
  gk_gate gate = OR_DEFAULT(arg_gate, c, options + 1, "gate", GK_GATE_SOFTMAX);
  gk_tensor **weights = push_tensor(c);
  gk_tensor **ids = c->saves ? NULL : push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_route(c->cx, logits, top_k, gate, weights, ids, saved));
  return c->results;
}

static int balance_loss(call *c) {
  const gk_tensor *logits = arg_tensor(c, 1, "logits");
  const gk_tensor *ids = arg_integers(c, 2, "ids", gk_tensor_device(logits));
  arg_end(c, 2);
  gk_tensor **loss = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_balance_loss(c->cx, logits, ids, loss, saved));
  return c->results;
}

static int swiglu(call *c) {
  const gk_tensor *h = arg_tensor(c, 1, "h");
  arg_end(c, 1);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_swiglu(c->cx, h, y, saved));
  return c->results;
}

static int dispatch(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  const gk_groups *groups = arg_groups(c, 2, "groups");
  arg_end(c, 2);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_dispatch(c->cx, x, groups, y, saved));
  return c->results;
}

static int combine(call *c) {
  const gk_tensor *y = arg_tensor(c, 1, "y");
  const gk_groups *groups = arg_groups(c, 2, "groups");
  const gk_tensor *weights = arg_optional_tensor(c, 3, "weights");
  arg_end(c, 3);
  gk_tensor **out = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_combine(c->cx, y, groups, weights, out, saved));
  return c->results;
}

void open_routing(const tables *t) {
  static const binding ops[] = {
      {"route", route, 0},       {"balance_loss", balance_loss, 0}, {"swiglu", swiglu, 0},
      {"dispatch", dispatch, 0}, {"combine", combine, 0},           {0},
  };
  add_ops(t->L, t->module, ops);
  add_choices(t, "gates", GATES);
}
