// gk.attention.
#include "bind/runtime/sparse.h"

static gk_attention_per arg_per(call *c, int index, const char *name) {
  return (gk_attention_per)arg_choice(c, index, name, NAMES("head", "batch", "kv_head"));
}

// In the core, a 0 stands for no cap. In Lua, nil does.
static double arg_softcap(call *c, int index, const char *name) {
  double softcap = arg_number(c, index, name);
  if (softcap == 0) raise_argument(c, index, name, "positive");
  return softcap;
}

static gk_attention_options arg_attention_options(call *c, int index) {
  enum { SCALE, BIAS, PER, SOFTCAP, SINKS, RELATIVE_BIAS, RELATIVE_FIRST };
  int at = arg_options(
      c, index,
      NAMES("scale", "bias", "per", "softcap", "sinks", "relative_bias", "relative_first"));
  return (gk_attention_options){
      .has_scale = !lua_isnil(c->L, at + SCALE),
      .scale = OR_DEFAULT(arg_number, c, at + SCALE, "scale", 0),
      .bias = arg_optional_sparse(c, at + BIAS, "bias"),
      .per = OR_DEFAULT(arg_per, c, at + PER, "per", GK_PER_HEAD),
      .softcap = OR_DEFAULT(arg_softcap, c, at + SOFTCAP, "softcap", 0),
      .sinks = arg_optional_tensor(c, at + SINKS, "sinks"),
      .relative_bias = arg_optional_tensor(c, at + RELATIVE_BIAS, "relative_bias"),
      .has_relative_first = !lua_isnil(c->L, at + RELATIVE_FIRST),
      .relative_first = OR_DEFAULT(arg_integer, c, at + RELATIVE_FIRST, "relative_first", 0),
  };
}

static int attention(call *c) {
  const gk_tensor *q = arg_tensor(c, 1, "q"), *k = arg_tensor(c, 2, "k");
  const gk_tensor *v = arg_tensor(c, 3, "v");
  const gk_layout *layout = OR_DEFAULT(arg_layout, c, 4, "layout", NULL);
  gk_attention_options options = arg_attention_options(c, 5);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_attention(c->cx, q, k, v, layout, &options, y, saved));
  return c->results;
}

void open_attention(const tables *t) {
  static const binding ops[] = {{"attention", attention}, {0}};
  add_ops(t->L, t->module, ops);
}
