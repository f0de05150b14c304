// The check of the argument count. Lua would drop an argument past a function's last, and
// gk.gelu(x, "tanh") would silently give a result other than the one meant.
//
// An extra argument passes if it is nil, or the ctx that trails in f(op.forward(x)). The ctx of a
// built-in op is known by its type. That of a forward written in Lua may be any value, even "tanh",
// so such a forward notes its two results, and its ctx is known by coming right after its y.
#include "bind/runtime/protocol.h"

// The registry's key for those two results, in a weak array.
static const char RESULTS_KEY = 0;

bool is_ctx(lua_State *L, int index) {
  if (to_handle(L, index, &SAVED_HANDLE)) return true;
  if (index == 1) return false;
  luaL_checkstack(L, 3, NULL);
  lua_rawgetp(L, LUA_REGISTRYINDEX, &RESULTS_KEY);
  lua_rawgeti(L, -1, 1);
  lua_rawgeti(L, -2, 2);
  bool matches = lua_rawequal(L, index - 1, -2) && lua_rawequal(L, index, -1);
  lua_pop(L, 3);
  return matches;
}

// The stack index of the first argument after `count` that does not pass, or 0.
static int find_extra(call *c, int count) {
  for (int index = count + 1; index <= c->given; index++) {
    if (!lua_isnil(c->L, index) && !is_ctx(c->L, index)) return index;
  }
  return 0;
}

void arg_end(call *c, int count) {
  int index = find_extra(c, count);
  if (index) raise_error(c, "too many arguments, got %s after the last", describe(c->L, index));
}

void arg_end_of_unary(call *c, bool is_operator) {
  arg_end(c, is_operator && lua_rawequal(c->L, 1, 2) ? 2 : 1);
}

// ---- For the functions that are written in Lua ----

// first_extra(last, ...) gives the first of `...` that does not pass, or nothing.
static int first_extra(call *c) {
  int index = find_extra(c, 1);
  if (index) lua_pushvalue(c->L, index);
  return index ? 1 : 0;
}

// note_forward(y, ctx, ...) returns its arguments.
static int note_forward(lua_State *L) {
  int count = lua_gettop(L);
  if (count < 2) return count;
  lua_rawgetp(L, LUA_REGISTRYINDEX, &RESULTS_KEY);
  for (int i = 1; i <= 2; i++) {
    lua_pushvalue(L, i);
    lua_rawseti(L, -2, i);
  }
  lua_pop(L, 1);
  return count;
}

void open_arity(const tables *t) {
  static const binding functions[] = {{"first_extra", first_extra}, {0}};
  add_functions(t->L, t->internal, functions);
  lua_pushcfunction(t->L, note_forward);
  lua_setfield(t->L, t->internal, "note_forward");

  lua_createtable(t->L, 2, 0);
  lua_createtable(t->L, 0, 1);
  set_string(t->L, "__mode", "v");
  lua_setmetatable(t->L, -2);
  lua_rawsetp(t->L, LUA_REGISTRYINDEX, &RESULTS_KEY);
}
