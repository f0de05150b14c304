// Tensors on the stack of a host's Lua state.
#include "bind/bind.h"
#include "gk_lua.h"

void gk_lua_push_tensor(lua_State *L, const gk_tensor *t) {
  call c = {.L = L, .module = module_of(L), .cx = gk_lua_context(L), .name = "push_tensor"};
  if (!c.cx) raise_error(&c, "gk is not open in this Lua state");
  if (!t) raise_error(&c, "the tensor is missing");
  if (gk_tensor_context(t) != c.cx) raise_error(&c, "the tensor belongs to another context");
  gk_tensor **slot = push_tensor(&c);
  *slot = gk_tensor_retain(t);
  collect_if_due(&c);
}

gk_tensor *gk_lua_to_tensor(lua_State *L, int index) {
  const handle *h = to_handle(L, index, &TENSOR_HANDLE);
  return h && !h->freed ? h->tensor : NULL;
}

gk_tensor *gk_lua_check_tensor(lua_State *L, int index) {
  gk_tensor *t = gk_lua_to_tensor(L, index);
  luaL_argexpected(L, to_handle(L, index, &TENSOR_HANDLE), index, "tensor");
  luaL_argcheck(L, t, index, "the tensor has been freed");
  return t;
}
