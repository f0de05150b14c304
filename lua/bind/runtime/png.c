// gk.png: pictures of tensors and sparse tensors.
#include <math.h>

#include "bind/runtime/sparse.h"

// The core's enums start with their default, which has no name.
static int arg_setting(call *c, int index, const char *name, const char *const *choices) {
  return lua_isnil(c->L, index) ? 0 : 1 + arg_choice(c, index, name, choices);
}

static double arg_bound(call *c, int index, const char *name) {
  if (lua_isnil(c->L, index)) return NAN;
  double bound = arg_number(c, index, name);
  if (!isfinite(bound)) raise_argument(c, index, name, "a finite number");
  return bound;
}

static int save(call *c) {
  const char *path = arg_string(c, 1, "path");
  if (!is_sparse(c, 2) && !to_handle(c->L, 2, &TENSOR_HANDLE)) {
    raise_argument(c, 2, "x", "a tensor or a sparse tensor");
  }
  const gk_sparse *s = is_sparse(c, 2) ? arg_sparse(c, 2, "x") : NULL;
  const gk_tensor *t = s ? NULL : arg_tensor(c, 2, "x");
  enum { MODE, COLORMAP, REDUCE, MIN, MAX, SIZE };
  int options = arg_options(c, 3, NAMES("mode", "colormap", "reduce", "min", "max", "size"));
  gk_picture_options o = {0};
  o.mode = arg_setting(c, options + MODE, "mode", NAMES("heatmap", "hwc", "chw"));
  o.colormap =
      arg_setting(c, options + COLORMAP, "colormap", NAMES("sequential", "diverging", "gray"));
  o.reduction = arg_setting(c, options + REDUCE, "reduce", NAMES("absmax", "mean"));
  o.min = arg_bound(c, options + MIN, "min");
  o.max = arg_bound(c, options + MAX, "max");
  if (!lua_isnil(c->L, options + SIZE)) {
    o.size = arg_integer(c, options + SIZE, "size");
    if (o.size <= 0) raise_argument(c, options + SIZE, "size", "positive");
  }
  double range[2];
  CORE(c, gk_png_save(c->cx, path, t, s, &o, range));
  lua_pushnumber(c->L, range[0]);
  lua_pushnumber(c->L, range[1]);
  return 2;
}

void open_png(const tables *t) {
  static const binding functions[] = {{"png.save", save}, {0}};
  lua_newtable(t->L);
  add_functions(t->L, lua_gettop(t->L), functions);
  lua_setfield(t->L, t->module, "png");
}
