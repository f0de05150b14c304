// Rotary positions.
#include "bind/ops/rotary.h"

#include "gk/layer_bindings.h"

// In the core, a 0 stands for the default. In Lua, nil does.
static double arg_base(call *c, int index, const char *name) {
  double base = arg_number(c, index, name);
  if (base == 0) raise_argument(c, index, name, "a finite number of at least 1");
  return base;
}

static int64_t arg_features(call *c, int index, const char *name) {
  int64_t features = arg_integer(c, index, name);
  if (features == 0) raise_argument(c, index, name, "even and at least 2");
  return features;
}

static double arg_scale(call *c, int index, const char *name) {
  double scale = arg_number(c, index, name);
  if (scale == 0) raise_argument(c, index, name, "above 0 and in the range of f32");
  return scale;
}

static gk_rotary_options arg_rotary_options(call *c, int index, const gk_tensor *x, int *axis) {
  enum { AXIS, BASE, FEATURES, FREQUENCIES, INTERLEAVED, INVERSE, OFFSET, POSITIONS, SCALE };
  int at = arg_options(c, index,
                       NAMES("axis", "base", "features", "frequencies", "interleaved", "inverse",
                             "offset", "positions", "scale"));
  *axis = lua_isnil(c->L, at + AXIS) ? -2 : arg_axis(c, at + AXIS, x);
  return (gk_rotary_options){
      .base = OR_DEFAULT(arg_base, c, at + BASE, "base", 0),
      .features = OR_DEFAULT(arg_features, c, at + FEATURES, "features", 0),
      .interleaved = OR_DEFAULT(arg_boolean, c, at + INTERLEAVED, "interleaved", false),
      .inverse = OR_DEFAULT(arg_boolean, c, at + INVERSE, "inverse", false),
      .offset = OR_DEFAULT(arg_integer, c, at + OFFSET, "offset", 0),
      .positions = lua_isnil(c->L, at + POSITIONS)
                       ? NULL
                       : arg_integers(c, at + POSITIONS, "positions", gk_tensor_device(x)),
      .frequencies = arg_optional_tensor(c, at + FREQUENCIES, "frequencies"),
      .scale = OR_DEFAULT(arg_scale, c, at + SCALE, "scale", 0),
  };
}

bool arg_rotation(call *c, int index, gk_rotary_options *options) {
  enum { BASE, FEATURES, FREQUENCIES, INTERLEAVED, SCALE };
  *options = (gk_rotary_options){0};
  if (lua_isnil(c->L, index) || lua_isboolean(c->L, index)) return lua_toboolean(c->L, index);
  if (!lua_istable(c->L, index)) raise_argument(c, index, "rotary", "a boolean or a table");
  int at = arg_fields(c, index, NAMES("base", "features", "frequencies", "interleaved", "scale"));
  options->base = OR_DEFAULT(arg_base, c, at + BASE, "rotary.base", 0);
  options->features = OR_DEFAULT(arg_features, c, at + FEATURES, "rotary.features", 0);
  options->frequencies = arg_optional_tensor(c, at + FREQUENCIES, "rotary.frequencies");
  options->interleaved = OR_DEFAULT(arg_boolean, c, at + INTERLEAVED, "rotary.interleaved", false);
  options->scale = OR_DEFAULT(arg_scale, c, at + SCALE, "rotary.scale", 0);
  return true;
}

static int rotary(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  int axis;
  gk_rotary_options options = arg_rotary_options(c, 2, x, &axis);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_rotary(c->cx, x, axis, &options, y, saved));
  return c->results;
}

// internal.rotary_into(y, x, options) lets a layer turn x straight into a view, or in place.
static int rotary_into(call *c) {
  gk_tensor *y = arg_tensor(c, 1, "y");
  const gk_tensor *x = arg_tensor(c, 2, "x");
  int axis;
  gk_rotary_options options = arg_rotary_options(c, 3, x, &axis);
  CORE(c, gk_rotary(c->cx, x, axis, &options, &y, NULL));
  return 0;
}

// internal.normed_rotary(x, weight, eps, options)
static int normed_rotary(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x"), *weight = arg_tensor(c, 2, "weight");
  double eps = arg_number(c, 3, "eps");
  int axis;
  gk_rotary_options options = arg_rotary_options(c, 4, x, &axis);
  gk_tensor **y = push_tensor(c);
  CORE(c, gk_normed_rotary(c->cx, x, axis, &options, weight, eps, y));
  return 1;
}

void open_rotary(const tables *t) {
  static const binding ops[] = {{"rotary", rotary}, {0}}, into = {"rotary", rotary_into},
                       normed = {"rotary", normed_rotary};
  add_ops(t->L, t->module, ops);
  set_binding(t->L, t->internal, "rotary_into", &into);
  set_binding(t->L, t->internal, "normed_rotary", &normed);
}
