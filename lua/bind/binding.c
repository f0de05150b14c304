// Turns bindings into Lua functions, and stores them in tables.
#include "bind/binding.h"

#include <string.h>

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
  collect_if_due(&c);
  return results;
}

void push_entry(lua_State *L, const binding *b, const char *name, entry_point entry) {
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

const char *key_of(const binding *b) {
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
