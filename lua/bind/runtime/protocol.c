// Turns bindings into Lua functions, and ops into tables that follow the forward/backward protocol.
#include "bind/runtime/protocol.h"

#include <limits.h>
#include <string.h>

#include "bind/runtime/layers.h"
#include "bind/runtime/sparse.h"

// ---- Functions ----

typedef enum { AS_FUNCTION, AS_CALL, AS_FORWARD } entry_point;

// Upvalues: the module's state, the binding, the name for messages, and the entry point.
static int dispatch(lua_State *L) {
  module_state *module = lua_touserdata(L, lua_upvalueindex(1));
  const binding *b = lua_touserdata(L, lua_upvalueindex(2));
  entry_point entry = (entry_point)lua_tointeger(L, lua_upvalueindex(4));
  call c = {.L = L,
            .module = module,
            .cx = module->cx,
            .name = lua_touserdata(L, lua_upvalueindex(3)),
            .variant = b->variant,
            .saves = entry == AS_FORWARD};
  if (!c.cx) raise_error(&c, "the Lua state is closing");
  if (entry == AS_CALL && lua_gettop(L) > 0) lua_remove(L, 1);
  c.given = lua_gettop(L);
  int results = b->function(&c);
  if (c.saves) offer_ctx(L, results);
  collect_if_due(&c);
  return results;
}

// Pushes the binding as a Lua function whose messages start with `name`.
static void push_entry(lua_State *L, const binding *b, const char *name, entry_point entry) {
  lua_pushlightuserdata(L, module_of(L));
  lua_pushlightuserdata(L, (void *)b);
  lua_pushlightuserdata(L, (void *)name);
  lua_pushinteger(L, entry);
  lua_pushcclosure(L, dispatch, 4);
}

void push_binding(lua_State *L, const binding *b) {
  push_entry(L, b, b->name, AS_FUNCTION);
}

void set_binding(lua_State *L, int table, const char *key, const binding *b) {
  table = lua_absindex(L, table);
  push_binding(L, b);
  lua_setfield(L, table, key);
}

// "sparse.exp" goes under "exp".
static const char *key_of(const binding *b) {
  const char *dot = strrchr(b->name, '.');
  return dot ? dot + 1 : b->name;
}

void add_functions(lua_State *L, int table, const binding *list) {
  for (const binding *b = list; b->name; b++) set_binding(L, table, key_of(b), b);
}

void add_operators(lua_State *L, int methods, int metatable) {
  static const char *const names[] = {"add",  "sub", "mul",  "div",  "pow", "idiv", "mod",
                                      "band", "bor", "bxor", "bnot", "shl", "shr"};
  for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
    lua_pushfstring(L, "__%s", names[i]);
    lua_getfield(L, methods, names[i]);
    lua_rawset(L, metatable);
  }
  lua_getfield(L, methods, "neg");
  lua_setfield(L, metatable, "__unm");
}

void add_choices(const tables *t, const char *key, const char *const *choices) {
  lua_newtable(t->L);
  for (int i = 0; choices[i]; i++) {
    lua_pushstring(t->L, choices[i]);
    lua_rawseti(t->L, -2, i + 1);
  }
  lua_setfield(t->L, t->internal, key);
}

// ---- Ops ----

const gk_saved *arg_saved(call *c, int index) {
  const gk_saved *saved = arg_object(c, index, "ctx", &SAVED_HANDLE);
  if (strcmp(gk_saved_op(saved), c->name) != 0) {
    raise_error(c, "ctx comes from %s.forward, not %s.forward", gk_saved_op(saved), c->name);
  }
  return saved;
}

// A number stands for a gradient with no axes, such as a loss has.
static const gk_tensor *arg_gradient(call *c, int index, const gk_saved *saved) {
  if (lua_type(c->L, index) != LUA_TNUMBER) return arg_tensor(c, index, "dy");
  gk_tensor *dy = push_tensor_from_value(c, index, "dy", gk_saved_device(saved), GK_F32);
  lua_replace(c->L, index);
  return dy;
}

const gk_tensor **arg_tensor_list(call *c, int index, const char *name, int *count) {
  lua_State *L = c->L;
  if (!lua_istable(L, index)) raise_argument(c, index, name, "an array of tensors");
  size_t length = array_length(c, index, name);
  if (length == 0 || length > INT_MAX) {
    raise_error(c, "%s must hold 1 to %d tensors, got %I", name, INT_MAX, (lua_Integer)length);
  }
  *count = (int)length;
  const gk_tensor **list = lua_newuserdatauv(L, length * sizeof(gk_tensor *), 0);
  for (int i = 0; i < *count; i++) {
    lua_rawgeti(L, index, i + 1);
    int item = lua_gettop(L);
    const handle *h = to_handle(L, item, &TENSOR_HANDLE);
    bool usable = h && !h->freed && h->tensor;  // only an error needs the name
    list[i] = usable ? h->tensor : arg_tensor(c, item, lua_pushfstring(L, "%s[%d]", name, i + 1));
    lua_pop(L, 1);
  }
  return list;
}

gk_grad arg_gradient_request(call *c, int index) {
  if (!lua_toboolean(c->L, index) || is_frozen_gradient(c->L, index)) {
    return (gk_grad){NULL, lua_isnil(c->L, index) ? GK_GRAD_WRITE : GK_GRAD_SKIP};
  }
  return (gk_grad){arg_tensor(c, index, "a gradient buffer"), GK_GRAD_ADD};
}

gk_grad *push_gradient_list(call *c, int count) {
  gk_grad *grads = lua_newuserdatauv(c->L, (size_t)count * sizeof *grads, 0);
  memset(grads, 0, (size_t)count * sizeof *grads);
  return grads;
}

// Pushes an empty handle for each gradient, and returns the stack index of the first.
static int push_gradient_handles(call *c, const gk_saved *saved) {
  int first = lua_gettop(c->L) + 1;
  for (int i = 0; i < gk_saved_grad_count(saved); i++) {
    push_handle(c, gk_saved_grad_is_sparse(saved, i) ? &SPARSE_HANDLE : &TENSOR_HANDLE);
  }
  return first;
}

// Gives the handles from `first` on their gradients, and replaces those that get none by nil.
static void fill_gradient_handles(lua_State *L, int first, const gk_grad *grads) {
  for (int index = first; index <= lua_gettop(L); index++, grads++) {
    handle *h = lua_touserdata(L, index);
    if (grads->mode == GK_GRAD_WRITE)
      h->object = grads->sparse ? (void *)grads->sparse : grads->tensor;
    if (h->object) continue;
    lua_pushnil(L);
    lua_replace(L, index);
  }
}

void push_gradients(call *c, const gk_saved *saved, const gk_tensor *const *dy, int dy_count,
                    gk_grad *grads) {
  int first = push_gradient_handles(c, saved);
  CORE(c, gk_backward(c->cx, saved, dy, dy_count, grads, gk_saved_grad_count(saved)));
  fill_gradient_handles(c->L, first, grads);
}

int usual_backward(call *c, const gk_saved *saved, int most_requests) {
  const gk_sparse *sparse_dy = is_sparse(c, 2) ? arg_sparse(c, 2, "dy") : NULL;
  bool is_list = lua_istable(c->L, 2) && gk_saved_result_count(saved) > 1;
  const gk_tensor *dy = sparse_dy || is_list ? NULL : arg_gradient(c, 2, saved);
  int count = gk_saved_grad_count(saved), buffers = c->variant ? lua_gettop(c->L) - 2 : 0;
  if (c->variant) arg_end(c, 2 + most_requests);
  int dy_count = 1;
  const gk_tensor **all_dy = is_list ? arg_tensor_list(c, 2, "dy", &dy_count) : &dy;
  gk_grad *grads = push_gradient_list(c, count);
  for (int i = 0; i < count && i < buffers; i++) grads[i] = arg_gradient_request(c, 3 + i);
  int first = push_gradient_handles(c, saved);
  CORE(c, sparse_dy ? gk_sparse_backward(c->cx, saved, sparse_dy, grads, count)
                    : gk_backward(c->cx, saved, all_dy, dy_count, grads, count));
  fill_gradient_handles(c->L, first, grads);
  return count;
}

static int backward(call *c) {
  const gk_saved *saved = arg_saved(c, 1);
  return usual_backward(c, saved, gk_saved_grad_count(saved));
}

static int op_text(lua_State *L) {
  lua_pushfstring(L, "op: gk.%s", lua_tostring(L, lua_upvalueindex(1)));
  return 1;
}

static void set_backward(lua_State *L, const char *name, const binding pair[2]) {
  push_entry(L, &pair[0], name, AS_FUNCTION);
  lua_setfield(L, -2, "backward");
  push_entry(L, &pair[1], name, AS_FUNCTION);
  lua_setfield(L, -2, "backward_into");
}

void replace_backward(lua_State *L, int table, const binding pair[2]) {
  lua_getfield(L, table, key_of(pair));
  set_backward(L, pair->name, pair);
  lua_pop(L, 1);
}

void add_ops(lua_State *L, int table, const binding *list) {
  static const binding usual[2] = {{NULL, backward, 0}, {NULL, backward, 1}};
  table = lua_absindex(L, table);
  for (const binding *b = list; b->name; b++) {
    lua_createtable(L, 0, 3);
    push_entry(L, b, b->name, AS_FORWARD);
    lua_setfield(L, -2, "forward");
    set_backward(L, b->name, usual);

    lua_createtable(L, 0, 2);
    push_entry(L, b, b->name, AS_CALL);
    lua_setfield(L, -2, "__call");
    lua_pushstring(L, b->name);
    lua_pushcclosure(L, op_text, 1);
    lua_setfield(L, -2, "__tostring");
    lua_setmetatable(L, -2);
    lua_setfield(L, table, key_of(b));
  }
}

// ctx:free, and the by-products that an op offers, such as ctx.ids.
static int index_saved(call *c) {
  static const binding free_binding = {"free", free_self, 0};
  const char *key = lua_type(c->L, 2) == LUA_TSTRING ? lua_tostring(c->L, 2) : "";
  if (strcmp(key, "free") == 0) {
    push_binding(c->L, &free_binding);
    return 1;
  }
  const gk_tensor *t = gk_saved_tensor(arg_object(c, 1, "it", &SAVED_HANDLE), key);
  if (!t) return 0;
  gk_tensor **field = push_tensor(c);
  *field = gk_tensor_retain(t);
  return 1;
}

static int saved_text(call *c) {
  const handle *h = to_handle(c->L, 1, &SAVED_HANDLE);
  bool live = h && !h->freed && h->saved;
  lua_pushfstring(c->L, "ctx of %s", live ? gk_saved_op(h->saved) : "nothing (freed)");
  return 1;
}

// gradient_names(ctx) gives an array with a name, or false, for each gradient; nothing for a ctx
// that is not a built-in op's.
static int gradient_names(call *c) {
  if (!to_handle(c->L, 1, &SAVED_HANDLE)) return 0;
  const gk_saved *saved = arg_object(c, 1, "ctx", &SAVED_HANDLE);
  lua_createtable(c->L, gk_saved_grad_count(saved), 0);
  for (int i = 0; i < gk_saved_grad_count(saved); i++) {
    if (!lua_pushstring(c->L, gk_saved_grad_name(saved, i))) {
      lua_pop(c->L, 1);
      lua_pushboolean(c->L, false);
    }
    lua_rawseti(c->L, -2, i + 1);
  }
  return 1;
}

void open_protocol(const tables *t) {
  static const binding for_hosts[] = {{"gradient_names", gradient_names}, {0}};
  add_functions(t->L, t->internal, for_hosts);
  static const binding index = {"ctx", index_saved, 0}, text = {"ctx", saved_text, 0};
  push_handle_metatable(t->L, &SAVED_HANDLE);
  set_binding(t->L, -1, "__index", &index);
  set_binding(t->L, -1, "__tostring", &text);
  lua_pop(t->L, 1);
}
