// gk.scope and gk.keep.
//
// Handles form one list, oldest first, numbered as they are made. A scope notes
// the latest number when it starts, and at its end frees the later ones. Those that it returns stay
// in the list, where they belong to the scope around it.
#include "bind/bind.h"

#define GUARD_METATABLE "gk.Scope"

// A to-be-closed value, so that an error ends the scope without being caught and losing its
// traceback.
typedef struct {
  module_state *module;
  uint64_t start;
  bool open;
} guard;

typedef void visitor(module_state *module, handle *h, uint64_t start);

typedef struct {
  call *c;
  visitor *visit;
  uint64_t start;
  int tables;  // stack index of the tables met, as an array and as a set; nil before the first
  lua_Integer count;
} search;

// Visits a handle, or queues a table.
static void meet(search *s, int index) {
  lua_State *L = s->c->L;
  handle *h = to_handle(L, index, NULL);
  if (h) s->visit(s->c->module, h, s->start);
  if (!lua_istable(L, index)) return;
  index = lua_absindex(L, index);
  if (s->count == 0) {
    lua_newtable(L);
    lua_replace(L, s->tables);
  }
  lua_pushvalue(L, index);
  bool known = lua_rawget(L, s->tables) != LUA_TNIL;
  lua_pop(L, 1);
  if (known) return;
  lua_pushvalue(L, index);
  lua_pushboolean(L, true);
  lua_rawset(L, s->tables);
  lua_pushvalue(L, index);
  lua_rawseti(L, s->tables, ++s->count);
}

// Visits every handle among the values from `first` to the top of the stack, and among the keys and
// values of tables to any depth.
static void visit_handles(call *c, int first, visitor *visit, uint64_t start) {
  lua_State *L = c->L;
  luaL_checkstack(L, LUA_MINSTACK, NULL);
  lua_pushnil(L);
  search s = {.c = c, .visit = visit, .start = start, .tables = lua_gettop(L)};
  for (int index = first; index < s.tables; index++) meet(&s, index);
  for (lua_Integer i = 1; i <= s.count; i++) {
    lua_rawgeti(L, s.tables, i);
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
      meet(&s, -2);
      meet(&s, -1);
    }
    lua_pop(L, 1);
  }
  lua_pop(L, 1);
}

static void spare(module_state *module, handle *h, uint64_t start) {
  if (h->serial > start) h->returned = true;
}

static void exempt(module_state *module, handle *h, uint64_t start) {
  leave_scopes(module, h);
}

static void end_scope(lua_State *L, guard *g) {
  module_state *module = g->module;
  g->open = false;
  for (handle *h = module->newest, *older; h && h->serial > g->start; h = older) {
    older = h->older;
    if (!h->returned) free_handle(L, module, h);
    h->returned = false;
  }
}

// A coroutine that dies leaves its scopes open until it is closed, if it ever is. By then the later
// handles may be anyone's, so such a scope frees nothing.
static int close_guard(lua_State *L) {
  guard *g = luaL_checkudata(L, 1, GUARD_METATABLE);
  lua_Debug catcher;
  bool is_dead_coroutine = !lua_pushthread(L) && !lua_getstack(L, 1, &catcher);
  if (g->open && !is_dead_coroutine) end_scope(L, g);
  return 0;
}

static int scope(call *c) {
  lua_State *L = c->L;
  arg_callable(c, 1, "fn");
  guard *g = lua_newuserdatauv(L, sizeof *g, 0);
  *g = (guard){c->module, c->module->serial, true};
  luaL_setmetatable(L, GUARD_METATABLE);
  lua_insert(L, 1);
  lua_toclose(L, 1);
  lua_call(L, lua_gettop(L) - 2, LUA_MULTRET);
  visit_handles(c, 2, spare, g->start);
  end_scope(L, g);
  return lua_gettop(L) - 1;
}

static int keep(call *c) {
  visit_handles(c, 1, exempt, 0);
  return lua_gettop(c->L);
}

void open_scope(const tables *t) {
  static const binding functions[] = {{"scope", scope}, {"keep", keep}, {0}};
  add_functions(t->L, t->module, functions);
  luaL_newmetatable(t->L, GUARD_METATABLE);
  lua_pushcfunction(t->L, close_guard);
  lua_setfield(t->L, -2, "__close");
  lua_pop(t->L, 1);
}
