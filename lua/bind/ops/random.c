// Random and counting tensors, dropout, sampling, and the generators' state.
#include <float.h>

#include "bind/runtime/tensor.h"

static const gk_device HOST = {GK_CPU, 0};

enum { UNIFORM, NORMAL, LIKE = 2 };

static int random_floats(call *c) {
  placement p;
  gk_shape shape = arg_shape_or_model(c, c->variant & LIKE, 2, &p);
  gk_tensor **y = push_tensor(c);
  CORE(c, (c->variant & NORMAL ? gk_randn : gk_rand)(c->cx, p.device, p.dtype, shape, y));
  return 1;
}

static int randint(call *c) {
  int64_t high = arg_integer(c, 1, "high");
  gk_shape shape = arg_shape(c, 2, "shape");
  placement p = arg_placement(c, 3, GK_I64, NULL);
  gk_tensor **y = push_tensor(c);
  CORE(c, gk_randint(c->cx, p.device, p.dtype, high, shape, y));
  return 1;
}

enum { ARANGE, RANDPERM };

static int from_count(call *c) {
  int64_t count = arg_integer(c, 1, "count");
  placement p = arg_placement(c, 2, GK_I64, NULL);
  gk_tensor **y = push_tensor(c);
  CORE(c, (c->variant == ARANGE ? gk_arange : gk_randperm)(c->cx, p.device, p.dtype, count, y));
  return 1;
}

static gk_scalar arg_exact_number(call *c, int index, const char *name) {
  arg_number(c, index, name);
  return arg_scalar(c, index, name);
}

// (count, options), or (first, last, step, options) in which the step may be left out.
static int arange(call *c) {
  if (lua_type(c->L, 2) != LUA_TNUMBER) return from_count(c);
  gk_scalar first = arg_exact_number(c, 1, "first"), last = arg_exact_number(c, 2, "last");
  bool skips_step = lua_istable(c->L, 3);
  gk_scalar step = gk_integer(1);
  if (!skips_step) step = OR_DEFAULT(arg_exact_number, c, 3, "step", step);
  bool is_whole = first.is_integer && last.is_integer && step.is_integer;
  placement p = arg_placement(c, skips_step ? 3 : 4, is_whole ? GK_I64 : GK_F32, NULL);
  gk_tensor **y = push_tensor(c);
  CORE(c, gk_arange_from(c->cx, p.device, p.dtype, first, last, step, y));
  return 1;
}

static int linspace(call *c) {
  double first = arg_number(c, 1, "first"), last = arg_number(c, 2, "last");
  int64_t count = arg_integer(c, 3, "count");
  placement p = arg_placement(c, 4, GK_F32, NULL);
  gk_tensor **y = push_tensor(c);
  CORE(c, gk_linspace(c->cx, p.device, p.dtype, first, last, count, y));
  return 1;
}

static int eye(call *c) {
  int64_t rows = arg_integer(c, 1, "rows");
  bool skips_columns = lua_istable(c->L, 2);
  int64_t columns = skips_columns ? rows : OR_DEFAULT(arg_integer, c, 2, "columns", rows);
  placement p = arg_placement(c, skips_columns ? 2 : 3, GK_F32, NULL);
  gk_tensor **y = push_tensor(c);
  CORE(c, gk_eye(c->cx, p.device, p.dtype, rows, columns, y));
  return 1;
}

static int multinomial(call *c) {
  const gk_tensor *weights = arg_tensor(c, 1, "weights");
  int64_t count = arg_integer(c, 2, "count");
  int option = arg_options(c, 3, NAMES("replacement"));
  bool replacement = OR_DEFAULT(arg_boolean, c, option, "replacement", false);
  gk_tensor **y = push_tensor(c);
  CORE(c, gk_multinomial(c->cx, weights, count, replacement, y));
  return 1;
}

static int sample(call *c) {
  const gk_tensor *logits = arg_tensor(c, 1, "logits");
  int option = arg_options(c, 2, NAMES("temperature", "top_k", "top_p", "seeds", "positions"));
  double temperature = OR_DEFAULT(arg_number, c, option, "temperature", 1);
  gk_sample_options options = {
      .top_k = OR_DEFAULT(arg_integer, c, option + 1, "top_k", 0),
      .top_p = OR_DEFAULT(arg_number, c, option + 2, "top_p", 1),
      .seeds = arg_optional_tensor(c, option + 3, "seeds"),
      .positions = arg_optional_tensor(c, option + 4, "positions"),
  };
  if (options.top_p == 0) options.top_p = DBL_MIN;  // in C, 0 stands for the default
  gk_tensor **ids = push_tensor(c);
  CORE(c, gk_sample(c->cx, logits, temperature, &options, ids));
  return 1;
}

static int dropout(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  double p = arg_number(c, 2, "p");
  int option = arg_options(c, 3, NAMES("training"));
  if (!OR_DEFAULT(arg_boolean, c, option, "training", true) && p >= 0 && p <= 1) p = 0;
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_dropout(c->cx, x, p, y, saved));
  return c->results;
}

static int seed(call *c) {
  uint64_t value = (uint64_t)arg_integer(c, 1, "seed");
  arg_end(c, 1);
  CORE(c, gk_seed(c->cx, value));
  return 0;
}

// The state is a tensor, {seed, position}, so that it can be saved with a model's weights.
static int rng_state(call *c) {
  gk_device device = OR_DEFAULT(arg_device, c, 1, "device", default_device(c));
  arg_end(c, 1);
  gk_rng_state state;
  CORE(c, gk_get_rng_state(c->cx, device, &state));
  gk_tensor **t = push_tensor(c);
  CORE(c, gk_empty(c->cx, HOST, GK_I64, (gk_shape){1, {2}}, t));
  CORE(c, gk_tensor_write(c->cx, *t, &state, sizeof state));
  return 1;
}

static int set_rng_state(call *c) {
  gk_device device = OR_DEFAULT(arg_device, c, 2, "device", default_device(c));
  const gk_tensor *t = arg_integers(c, 1, "state", HOST);
  arg_end(c, 2);
  if (gk_tensor_dtype(t) != GK_I64 || gk_tensor_numel(t) != 2) {
    raise_error(c, "state must be 2 elements of i64, as from gk.rng_state, got %I of %s",
                (lua_Integer)gk_tensor_numel(t), gk_dtype_name(gk_tensor_dtype(t)));
  }
  gk_rng_state state;
  CORE(c, gk_tensor_read(c->cx, t, &state, sizeof state));
  CORE(c, gk_set_rng_state(c->cx, device, state));
  return 0;
}

void open_random(const tables *t) {
  static const binding functions[] = {
      {"rand", random_floats, UNIFORM},
      {"randn", random_floats, NORMAL},
      {"randint", randint},
      {"rand_like", random_floats, UNIFORM | LIKE},
      {"randn_like", random_floats, NORMAL | LIKE},
      {"randperm", from_count, RANDPERM},
      {"arange", arange},
      {"linspace", linspace},
      {"eye", eye},
      {"sample", sample},
      {"seed", seed},
      {"rng_state", rng_state},
      {"set_rng_state", set_rng_state},
      {0},
  };
  static const binding ops[] = {{"dropout", dropout}, {0}};
  static const binding sampling[] = {{"multinomial", multinomial}, {0}};
  add_functions(t->L, t->module, functions);
  add_ops(t->L, t->module, ops);
  add_functions(t->L, t->module, sampling);
  add_functions(t->L, t->methods, ops);
  add_functions(t->L, t->methods, sampling);
}
