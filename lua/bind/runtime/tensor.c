// The tensor object: making one, asking about it, copying it, and writing to it.
#include "bind/runtime/tensor.h"

#include <string.h>

// The registry's key for the table of methods.
static const char METHODS_KEY = 0;

// ---- Making tensors ----

// The core's message names gk_empty, which the script did not call.
static void raise_allocation_error(call *c) {
  static const char prefix[] = "empty: ";
  const char *message = gk_last_error(c->cx);
  raise_error(c, "%s", message + (strstr(message, prefix) == message ? strlen(prefix) : 0));
}

gk_tensor *push_empty(call *c, gk_device device, gk_dtype dtype, gk_shape shape) {
  gk_tensor **t = push_tensor(c);
  CORE_OR(c, gk_empty(c->cx, device, dtype, shape, t), raise_allocation_error);
  return *t;
}

static int tensor(call *c) {
  placement p = arg_placement(c, 2, GK_F32, NULL);
  push_tensor_from_value(c, 1, "values", p.device, p.dtype);
  return 1;
}

gk_shape arg_shape_or_model(call *c, bool like, int options, placement *p) {
  if (!like) {
    gk_shape shape = arg_shape(c, 1, "shape");
    *p = arg_placement(c, options, GK_F32, NULL);
    return shape;
  }
  const gk_tensor *x = arg_tensor(c, 1, "x");
  gk_device device = gk_tensor_device(x);
  *p = arg_placement(c, options, gk_tensor_dtype(x), &device);
  if (gk_dtype_is_quantized(p->dtype)) {
    raise_error(c, "x is quantised (%s): give a dtype, or dequantize it first",
                gk_dtype_name(p->dtype));
  }
  return *gk_tensor_shape(x);
}

enum { ZEROS, ONES, FULL, EMPTY, LIKE = 4 };

static int filled(call *c) {
  int kind = c->variant & ~LIKE;
  placement p;
  gk_shape shape = arg_shape_or_model(c, c->variant & LIKE, kind == FULL ? 3 : 2, &p);
  gk_scalar value = kind == FULL ? arg_element(c, 2, "value", p.dtype) : gk_integer(kind == ONES);
  gk_tensor *t = push_empty(c, p.device, p.dtype, shape);
  if (kind != EMPTY) CORE(c, gk_fill(c->cx, t, value));
  return 1;
}

// ---- Asking ----

static int type(call *c) {
  arg_end(c, 1);
  const handle *h = to_handle(c->L, 1, NULL);
  lua_pushstring(c->L, h ? h->kind->type : NULL);
  return 1;
}

static int shape(call *c) {
  arg_end(c, 1);
  push_shape(c->L, gk_tensor_shape(arg_tensor(c, 1, "self")));
  return 1;
}

static int size(call *c) {
  arg_end(c, 2);
  const gk_tensor *t = arg_tensor(c, 1, "self");
  lua_pushinteger(c->L, gk_tensor_shape(t)->size[arg_axis(c, 2, t)]);
  return 1;
}

static int length(call *c) {
  const gk_shape *sizes = gk_tensor_shape(arg_tensor(c, 1, "t"));
  if (sizes->rank == 0) raise_error(c, "a tensor with no axes has no length");
  lua_pushinteger(c->L, sizes->size[0]);
  return 1;
}

static int numel(call *c) {
  arg_end(c, 1);
  lua_pushinteger(c->L, gk_tensor_numel(arg_tensor(c, 1, "self")));
  return 1;
}

static int nbytes(call *c) {
  arg_end(c, 1);
  lua_pushinteger(c->L, (lua_Integer)gk_tensor_nbytes(arg_tensor(c, 1, "self")));
  return 1;
}

static int dtype(call *c) {
  arg_end(c, 1);
  lua_pushstring(c->L, gk_dtype_name(gk_tensor_dtype(arg_tensor(c, 1, "self"))));
  return 1;
}

static int device(call *c) {
  arg_end(c, 1);
  lua_pushstring(c->L, gk_device_name(gk_tensor_device(arg_tensor(c, 1, "self"))));
  return 1;
}

static int item(call *c) {
  const gk_tensor *t = arg_plain_tensor(c, 1, "self");
  arg_end(c, 1);
  lua_Integer count = gk_tensor_numel(t);
  if (count != 1) raise_error(c, "the tensor must have one element, but has %I", count);
  push_elements(c, t, (gk_shape){0});
  return 1;
}

static int totable(call *c) {
  const gk_tensor *t = arg_plain_tensor(c, 1, "self");
  arg_end(c, 1);
  push_elements(c, t, *gk_tensor_shape(t));
  return 1;
}

// ---- Copying ----

static int cast(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  gk_dtype wanted = arg_dtype(c, 2, "dtype");
  arg_end(c, 2);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_cast(c->cx, x, wanted, y, saved));
  return c->results;
}

static int clone(call *c) {
  const gk_tensor *t = arg_tensor(c, 1, "self");
  arg_end(c, 1);
  gk_tensor **copy = push_tensor(c);
  CORE(c, gk_cast(c->cx, t, gk_tensor_dtype(t), copy, NULL));
  return 1;
}

// Reads the name of a device or of a dtype into `p`.
static void arg_destination(call *c, int index, placement *p) {
  const char *name = lua_type(c->L, index) == LUA_TSTRING ? arg_string(c, index, "the name") : "";
  if (gk_device_parse(c->cx, name, &p->device) == GK_OK) return;
  for (gk_dtype candidate = 0; gk_dtype_name(candidate); candidate++) {
    if (strcmp(name, gk_dtype_name(candidate)) != 0) continue;
    p->dtype = candidate;
    return;
  }
  raise_argument(
      c, index, "the destination",
      "a device (cpu, cuda, cuda:N) or a dtype (f32, f16, bf16, f64, i32, i64, u8, bool)");
}

static int to(call *c) {
  const gk_tensor *t = arg_tensor(c, 1, "self");
  placement p = {gk_tensor_dtype(t), gk_tensor_device(t)};
  if (lua_istable(c->L, 2)) {
    int first = arg_options(c, 2, NAMES("dtype", "device"));
    lua_pushstring(c->L, gk_dtype_name(p.dtype));  // which may be a format
    if (!lua_rawequal(c->L, first, -1)) p.dtype = OR_DEFAULT(arg_dtype, c, first, "dtype", p.dtype);
    p.device = OR_DEFAULT(arg_device, c, first + 1, "device", p.device);
  } else {
    arg_destination(c, 2, &p);
    if (!lua_isnoneornil(c->L, 3)) arg_destination(c, 3, &p);
    arg_end(c, 3);
  }
  gk_tensor **result = push_tensor(c);
  CORE(c, gk_to(c->cx, t, p.device, p.dtype, result));
  return 1;
}

// ---- Writing in place ----

static void fill_from(call *c, gk_tensor *target, int index) {
  gk_scalar value = arg_element(c, index, "value", gk_tensor_dtype(target));
  CORE(c, gk_fill(c->cx, target, value));
}

// Writes the tensor, array, number or boolean at `index`.
static void assign(call *c, gk_tensor *target, int index, const char *name) {
  if (lua_type(c->L, index) == LUA_TNUMBER || lua_isboolean(c->L, index)) {
    fill_from(c, target, index);
  } else if (lua_istable(c->L, index)) {
    const gk_tensor *source =
        push_tensor_from_value(c, index, name, gk_tensor_device(target), gk_tensor_dtype(target));
    CORE(c, gk_copy(c->cx, target, source));
    discard_handle(c, -1);
  } else if (to_handle(c->L, index, &TENSOR_HANDLE)) {
    CORE(c, gk_copy(c->cx, target, arg_tensor(c, index, name)));
  } else {
    raise_argument(c, index, name, "a tensor, an array or a number");
  }
}

static int copy_(call *c) {
  arg_end(c, 2);
  bool from_tensor = to_handle(c->L, 2, &TENSOR_HANDLE);
  assign(c, (from_tensor ? arg_tensor : arg_plain_tensor)(c, 1, "self"), 2, "source");
  lua_settop(c->L, 1);
  return 1;
}

static int fill_(call *c) {
  arg_end(c, 2);
  fill_from(c, arg_plain_tensor(c, 1, "self"), 2);
  lua_settop(c->L, 1);
  return 1;
}

// ---- t[key] ----

// ipairs reads one position past the end and expects nil there. It is a C function, so it can be
// told from a script that is off by one, which gets an error.
static bool ends_ipairs(lua_State *L, const gk_tensor *t) {
  const gk_shape *sizes = gk_tensor_shape(t);
  lua_Debug caller;
  return sizes->rank > 0 && lua_tointeger(L, 2) == sizes->size[0] + 1 &&
         lua_getstack(L, 1, &caller) && lua_getinfo(L, "S", &caller) &&
         strcmp(caller.what, "C") == 0;
}

static int get(call *c) {
  if (lua_type(c->L, 2) == LUA_TSTRING) {
    lua_rawgetp(c->L, LUA_REGISTRYINDEX, &METHODS_KEY);
    lua_pushvalue(c->L, 2);
    lua_gettable(c->L, -2);
    return 1;
  }
  const gk_tensor *t = arg_plain_tensor(c, 1, "t");
  if (ends_ipairs(c->L, t)) return 0;
  push_part(c, t, 2);
  return 1;
}

static int set(call *c) {
  lua_settop(c->L, 3);
  assign(c, push_part(c, arg_plain_tensor(c, 1, "t"), 2), 3, "value");
  discard_handle(c, -1);
  return 0;
}

void open_tensor(const tables *t) {
  static const binding functions[] = {
      {"tensor", tensor},
      {"zeros", filled, ZEROS},
      {"ones", filled, ONES},
      {"full", filled, FULL},
      {"empty", filled, EMPTY},
      {"zeros_like", filled, ZEROS | LIKE},
      {"ones_like", filled, ONES | LIKE},
      {"full_like", filled, FULL | LIKE},
      {"empty_like", filled, EMPTY | LIKE},
      {"type", type},
      {0},
  };
  static const binding ops[] = {{"cast", cast}, {0}};
  static const binding methods[] = {
      {"shape", shape},    {"size", size},
      {"numel", numel},    {"nbytes", nbytes},
      {"dtype", dtype},    {"device", device},
      {"item", item},      {"totable", totable},
      {"to", to},          {"clone", clone},
      {"copy_", copy_},    {"fill_", fill_},
      {"free", free_self}, {0},
  };
  static const binding getter = {"t[i]", get}, setter = {"t[i] = value", set}, len = {"#t", length};
  add_functions(t->L, t->module, functions);
  add_ops(t->L, t->module, ops);
  add_functions(t->L, t->methods, ops);
  add_functions(t->L, t->methods, methods);
  open_views(t);

  lua_pushvalue(t->L, t->methods);
  lua_rawsetp(t->L, LUA_REGISTRYINDEX, &METHODS_KEY);
  set_binding(t->L, t->metamethods, "__index", &getter);
  set_binding(t->L, t->metamethods, "__newindex", &setter);
  set_binding(t->L, t->metamethods, "__len", &len);
  push_text_function(t, "tensor");
  lua_setfield(t->L, t->metamethods, "__tostring");
}
