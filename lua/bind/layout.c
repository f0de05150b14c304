// The layout object, and the C part of gk.layout.
#include "bind/layout.h"

static void release_layout(void *object) {
  gk_layout_release(object);
}

const handle_kind LAYOUT_HANDLE = {"gk.Layout", "layout", release_layout};

const gk_layout *arg_layout(call *c, int index, const char *name) {
  return arg_object(c, index, name, &LAYOUT_HANDLE);
}

gk_layout **push_layout(call *c) {
  handle *h = push_handle(c, &LAYOUT_HANDLE);
  leave_scopes(c->module, h);
  return (gk_layout **)&h->object;
}

enum { FROM_BLOCKS, FROM_MASK, FROM_DENSE };

static int from_tensor(call *c) {
  static const struct {
    const char *argument;
    gk_status (*make)(gk_context *cx, const gk_tensor *t, int64_t block, gk_layout **out);
  } kinds[] = {
      {"grid", gk_layout_from_blocks}, {"mask", gk_layout_from_mask}, {"x", gk_layout_from_dense}};
  const char *name = kinds[c->variant].argument;
  int64_t block = arg_integer(c, 2, "block");
  const gk_tensor *t = lua_istable(c->L, 1)
                           ? push_tensor_from_value(c, 1, name, (gk_device){GK_CPU, 0}, GK_F64)
                           : arg_tensor(c, 1, name);
  gk_layout **out = push_layout(c);
  CORE(c, kinds[c->variant].make(c->cx, t, block, out));
  return 1;
}

static int shape(call *c) {
  gk_layout_shape s = gk_layout_get_shape(arg_layout(c, 1, "self"));
  const int64_t sizes[] = {s.batch, s.rows, s.cols};
  lua_createtable(c->L, 3, 0);
  for (int axis = 0; axis < 3; axis++) {
    lua_pushinteger(c->L, sizes[axis]);
    lua_rawseti(c->L, -2, axis + 1);
  }
  return 1;
}

static int block(call *c) {
  lua_pushinteger(c->L, gk_layout_get_shape(arg_layout(c, 1, "self")).block);
  return 1;
}

static int count(call *c) {
  lua_pushinteger(c->L, gk_layout_count(arg_layout(c, 1, "self")));
  return 1;
}

static int equal(call *c) {
  bool both = to_handle(c->L, 1, &LAYOUT_HANDLE) && to_handle(c->L, 2, &LAYOUT_HANDLE);
  lua_pushboolean(c->L, both && gk_layout_equal(arg_layout(c, 1, "a"), arg_layout(c, 2, "b")));
  return 1;
}

void open_layout(const tables *t) {
  static const binding functions[] = {{"from_blocks", from_tensor, FROM_BLOCKS},
                                      {"from_mask", from_tensor, FROM_MASK},
                                      {"from_dense", from_tensor, FROM_DENSE},
                                      {0}};
  static const binding methods[] = {{"shape", shape}, {"block", block}, {"count", count}, {0}};
  static const binding metamethods[] = {{"__eq", equal}, {0}};
  lua_State *L = t->L;
  lua_newtable(L);
  add_functions(L, lua_gettop(L), functions);
  lua_setfield(L, t->module, "layout");
  push_handle_metatable(L, &LAYOUT_HANDLE);
  add_functions(L, lua_gettop(L), metamethods);
  lua_newtable(L);
  add_functions(L, lua_gettop(L), methods);
  lua_setfield(L, -2, "__index");
  lua_pop(L, 1);

  lua_newtable(L);  // the families that open next fill it in
  lua_setfield(L, t->module, "sparse");
}
