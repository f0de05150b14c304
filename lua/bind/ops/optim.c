// The optimiser steps, for lua/gk/optim. Each takes an array of tables with the fields of a
// gk_parameter. A step also takes one table with the state and the options, and reads each
// parameter's own `lr`, `weight_decay` and `touched`.
#include <limits.h>

#include "bind/bind.h"

// The table keeps the tensor alive: raw access runs no code that could change it.
static gk_tensor *tensor_field(call *c, int table, const char *name) {
  lua_pushstring(c->L, name);
  lua_rawget(c->L, table);
  gk_tensor *t = arg_optional_tensor(c, -1, name);
  lua_pop(c->L, 1);
  return t;
}

static double number_field_or(call *c, int table, const char *name, double fallback) {
  lua_pushstring(c->L, name);
  lua_rawget(c->L, table);
  double value = OR_DEFAULT(arg_number, c, -1, name, fallback);
  lua_pop(c->L, 1);
  return value;
}

static double number_field(call *c, int table, const char *name) {
  return number_field_or(c, table, name, 0);
}

static bool flag_field(call *c, int table, const char *name) {
  lua_pushstring(c->L, name);
  lua_rawget(c->L, table);
  bool is_set = lua_toboolean(c->L, -1);
  lua_pop(c->L, 1);
  return is_set;
}

// Pushes a userdata that holds the list.
static gk_parameter *arg_parameters(call *c, int index, int *count) {
  lua_State *L = c->L;
  if (!lua_istable(L, index) || lua_rawlen(L, index) > INT_MAX) {
    raise_argument(c, index, "parameters", "an array");
  }
  *count = (int)lua_rawlen(L, index);
  gk_parameter *list = lua_newuserdatauv(L, (size_t)*count * sizeof *list, 0);
  for (int i = 0; i < *count; i++) {
    if (lua_rawgeti(L, index, i + 1) != LUA_TTABLE) raise_argument(c, -1, "a parameter", "a table");
    int entry = lua_gettop(L);
    list[i] = (gk_parameter){.value = tensor_field(c, entry, "value"),
                             .grad = tensor_field(c, entry, "grad"),
                             .master = tensor_field(c, entry, "master"),
                             .momentum = tensor_field(c, entry, "momentum"),
                             .variance = tensor_field(c, entry, "variance"),
                             .no_decay = flag_field(c, entry, "no_decay"),
                             .divided = flag_field(c, entry, "sharded")};
    lua_pop(L, 1);
  }
  return list;
}

typedef struct {
  const gk_tensor **lrs, **touched;
  double *decays;
} own_options;

// Pushes a userdata for each array. arg_parameters has checked the list.
static own_options arg_own_options(call *c, int index, int count, double usual_decay) {
  lua_State *L = c->L;
  own_options own;
  own.lrs = lua_newuserdatauv(L, (size_t)count * sizeof(gk_tensor *), 0);
  own.touched = lua_newuserdatauv(L, (size_t)count * sizeof(gk_tensor *), 0);
  own.decays = lua_newuserdatauv(L, (size_t)count * sizeof(double), 0);
  for (int i = 0; i < count; i++) {
    lua_rawgeti(L, index, i + 1);
    int entry = lua_gettop(L);
    own.lrs[i] = tensor_field(c, entry, "lr");
    own.touched[i] = tensor_field(c, entry, "touched");
    own.decays[i] = number_field_or(c, entry, "weight_decay", usual_decay);
    lua_pop(L, 1);
  }
  return own;
}

enum { ADAMW, SGD };

static int step(call *c) {
  if (!lua_istable(c->L, 2)) raise_argument(c, 2, "settings", "a table");
  int count;
  const gk_parameter *list = arg_parameters(c, 1, &count);
  gk_optimizer_state state = {tensor_field(c, 2, "lr"), tensor_field(c, 2, "step"),
                              tensor_field(c, 2, "grad_norm")};
  double weight_decay = number_field(c, 2, "weight_decay"), clip = number_field(c, 2, "clip");
  own_options own = arg_own_options(c, 1, count, weight_decay);
  if (c->variant == ADAMW) {
    double betas[] = {number_field(c, 2, "beta1"), number_field(c, 2, "beta2")};
    gk_adamw_options options = {
        betas, number_field(c, 2, "eps"), weight_decay, clip, own.lrs, own.decays, own.touched};
    CORE(c, gk_adamw_step(c->cx, list, count, &state, &options));
  } else {
    gk_sgd_options options = {
        number_field(c, 2, "momentum"), weight_decay, clip, own.lrs, own.decays, own.touched};
    CORE(c, gk_sgd_step(c->cx, list, count, &state, &options));
  }
  return 0;
}

static int zero_grad(call *c) {
  int count;
  const gk_parameter *list = arg_parameters(c, 1, &count);
  CORE(c, gk_zero_grad(c->cx, list, count));
  return 0;
}

static int mark_rows(call *c) {
  gk_tensor *touched = arg_tensor(c, 1, "touched");
  const gk_tensor *ids = arg_tensor(c, 2, "ids");
  CORE(c, gk_mark_rows(c->cx, touched, ids));
  return 0;
}

static int zero_rows(call *c) {
  gk_tensor *grad = arg_tensor(c, 1, "grad"), *touched = arg_tensor(c, 2, "touched");
  CORE(c, gk_zero_rows(c->cx, grad, touched));
  return 0;
}

void open_optim(const tables *t) {
  static const binding functions[] = {{"AdamW", step, ADAMW},   {"SGD", step, SGD},
                                      {"zero_grad", zero_grad}, {"mark_rows", mark_rows},
                                      {"zero_rows", zero_rows}, {0}};
  add_functions(t->L, t->internal, functions);
}
