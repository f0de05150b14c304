// Handles: userdata that own an object of the core. A handle is freed by hand, by the scope in
// which it was made, or by the garbage collector.
#include <string.h>

#include "bind/bind.h"

// ---- Handles ----

// A key in the metatable of every handle.
static const char HANDLE_MARK = 0;

static void release_tensor(void *object) {
  gk_tensor_release(object);
}

static void release_saved(void *object) {
  gk_saved_release(object);
}

const handle_kind TENSOR_HANDLE = {"gk.Tensor", "tensor", release_tensor, "tensor"};
const handle_kind SAVED_HANDLE = {"gk.Ctx", "ctx", release_saved};

handle *to_handle(lua_State *L, int index, const handle_kind *kind) {
  if (lua_type(L, index) != LUA_TUSERDATA || !lua_getmetatable(L, index)) return NULL;
  bool marked = lua_rawgetp(L, -1, &HANDLE_MARK) != LUA_TNIL;
  lua_pop(L, 2);
  handle *h = marked ? lua_touserdata(L, index) : NULL;
  return h && (!kind || h->kind == kind) ? h : NULL;
}

void leave_scopes(module_state *module, handle *h) {
  if (h->serial == 0) return;
  if (h->older) h->older->newer = h->newer;
  if (h->newer) {
    h->newer->older = h->older;
  } else {
    module->newest = h->older;
  }
  h->serial = 0;
}

static void release_object(handle *h) {
  if (h->object) h->kind->release(h->object);
  h->object = NULL;
}

// A finalizer can run in the middle of a binding that is using the object. What it frees is
// therefore only marked, and released when the handle itself is collected.
void free_handle(lua_State *L, module_state *module, handle *h) {
  leave_scopes(module, h);
  h->freed = true;
  bool in_finalizer = lua_gc(L, LUA_GCISRUNNING) < 0;
  if (!in_finalizer) release_object(h);
}

int free_self(call *c) {
  handle *h = to_handle(c->L, 1, NULL);
  if (!h) raise_argument(c, 1, "self", "a tensor or another of gk's objects");
  arg_end(c, 1);
  free_handle(c->L, c->module, h);
  return 0;
}

void discard_handle(call *c, int index) {
  free_handle(c->L, c->module, lua_touserdata(c->L, index));
  lua_remove(c->L, index);
  c->results--;
}

static int collect(lua_State *L) {
  handle *h = to_handle(L, 1, NULL);
  if (!h || h->collected) return 0;  // a script can call __gc too
  h->collected = true;
  module_state *module = lua_touserdata(L, lua_upvalueindex(1));
  module->handles--;
  leave_scopes(module, h);
  h->freed = true;
  release_object(h);
  return 0;
}

static int close_handle(lua_State *L) {
  handle *h = to_handle(L, 1, NULL);
  if (h) free_handle(L, lua_touserdata(L, lua_upvalueindex(1)), h);
  return 0;
}

void push_handle_metatable(lua_State *L, const handle_kind *kind) {
  if (!luaL_newmetatable(L, kind->metatable)) return;
  lua_pushboolean(L, true);
  lua_rawsetp(L, -2, &HANDLE_MARK);
  lua_pushlightuserdata(L, module_of(L));
  luaL_setfuncs(L, (const luaL_Reg[]){{"__gc", collect}, {"__close", close_handle}, {NULL, NULL}},
                1);
}

void push_class(lua_State *L, const handle_kind *kind, const binding *methods) {
  push_handle_metatable(L, kind);
  lua_newtable(L);
  add_functions(L, lua_gettop(L), methods);
  lua_setfield(L, -2, "__index");
}

handle *push_handle(call *c, const handle_kind *kind) {
  luaL_checkstack(c->L, 4, NULL);
  handle *h = lua_newuserdatauv(c->L, sizeof *h, 0);
  *h = (handle){.kind = kind};
  push_handle_metatable(c->L, kind);
  lua_setmetatable(c->L, -2);
  module_state *module = c->module;
  h->serial = ++module->serial;
  h->older = module->newest;
  if (h->older) h->older->newer = h;
  module->newest = h;
  module->handles++;
  c->results++;
  return h;
}

handle *push_local_handle(call *c, const handle_kind *kind) {
  handle *h = push_handle(c, kind);
  lua_toclose(c->L, -1);
  return h;
}

gk_tensor **push_tensor(call *c) {
  return &push_handle(c, &TENSOR_HANDLE)->tensor;
}

gk_saved **push_saved(call *c) {
  return c->saves ? &push_handle(c, &SAVED_HANDLE)->saved : NULL;
}

// ---- gk.scope and gk.keep ----
//
// Handles form one list, oldest first, numbered as they are made. A scope notes the latest number
// when it starts, and at its end frees the later ones. Those that it returns stay in the list,
// where they belong to the scope around it.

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
  bool with_upvalues;  // Lua functions count as tables
  int tables;  // stack index of the tables met, as an array and as a set; nil before the first
  lua_Integer count;
} search;

// Visits a handle, or queues a table.
static void meet(search *s, int index) {
  lua_State *L = s->c->L;
  handle *h = to_handle(L, index, NULL);
  if (h) s->visit(s->c->module, h, s->start);
  bool is_closure = s->with_upvalues && lua_isfunction(L, index) && !lua_iscfunction(L, index);
  if (!lua_istable(L, index) && !is_closure) return;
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

// What is in the table or function on top of the stack. The globals are no function's own.
static void meet_contents(search *s) {
  lua_State *L = s->c->L;
  if (lua_istable(L, -1)) {
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
      meet(s, -2);
      meet(s, -1);
    }
    return;
  }
  const char *name;
  for (int i = 1; (name = lua_getupvalue(L, -1, i)); i++, lua_pop(L, 1)) {
    if (strcmp(name, "_ENV") != 0) meet(s, -1);
  }
}

// Visits every handle among the values from `first` to the top of the stack, and among the keys and
// values of tables to any depth.
static void visit_handles(search s, int first) {
  lua_State *L = s.c->L;
  luaL_checkstack(L, LUA_MINSTACK, NULL);
  lua_pushnil(L);
  s.tables = lua_gettop(L);
  for (int index = first; index < s.tables; index++) meet(&s, index);
  for (lua_Integer i = 1; i <= s.count; i++) {
    lua_rawgeti(L, s.tables, i);
    meet_contents(&s);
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
    if (h->holders > 0) {
      leave_scopes(module, h);
    } else if (!h->returned) {
      free_handle(L, module, h);
    }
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

static void run_scope(call *c, bool with_upvalues) {
  lua_State *L = c->L;
  arg_callable(c, 1, "fn");
  guard *g = lua_newuserdatauv(L, sizeof *g, 0);
  *g = (guard){c->module, c->module->serial, true};
  luaL_setmetatable(L, GUARD_METATABLE);
  lua_insert(L, 1);
  lua_toclose(L, 1);
  lua_call(L, lua_gettop(L) - 2, LUA_MULTRET);
  visit_handles((search){c, spare, g->start, with_upvalues}, 2);
  end_scope(L, g);
}

static int scope(call *c) {
  run_scope(c, false);
  return lua_gettop(c->L) - 1;
}

static int keep(call *c) {
  visit_handles((search){c, exempt}, 1);
  return lua_gettop(c->L);
}

// hold(new, old), for a parameter that is assigned. Unlike keep, it leaves a tensor to its scope if
// the parameter is put back in time.
static int hold(call *c) {
  handle *taken = to_handle(c->L, 1, NULL), *dropped = to_handle(c->L, 2, NULL);
  if (taken) taken->holders++;
  if (dropped) dropped->holders--;
  return 0;
}

// own(fn, ...) is a scope for a result that outlives its call, as the ctx of a host's autograd
// does. It also spares what returned functions have captured. In place of the results it gives an
// owner, which is the last handle of its run in the list, and holds the number that the run
// follows.
static void release_nothing(void *object) {}

static const handle_kind OWNER_HANDLE = {"gk.Owner", "owner", release_nothing};

static int own(call *c) {
  uint64_t start = c->module->serial;
  run_scope(c, true);
  push_handle(c, &OWNER_HANDLE)->start = start;
  return 1;
}

// disown(owner) frees what that scope has spared.
static int disown(call *c) {
  handle *h = to_handle(c->L, 1, &OWNER_HANDLE);
  if (!h || h->serial == 0) raise_argument(c, 1, "owner", "the result of own");
  for (handle *made = h->older, *older; made && made->serial > h->start; made = older) {
    older = made->older;
    if (made->holders == 0) free_handle(c->L, c->module, made);
  }
  leave_scopes(c->module, h);
  return 0;
}

void open_scope(const tables *t) {
  static const binding for_layers[] = {{"hold", hold}, {"own", own}, {"disown", disown}, {0}};
  add_functions(t->L, t->internal, for_layers);
  static const binding functions[] = {{"scope", scope}, {"keep", keep}, {0}};
  add_functions(t->L, t->module, functions);
  luaL_newmetatable(t->L, GUARD_METATABLE);
  lua_pushcfunction(t->L, close_guard);
  lua_setfield(t->L, -2, "__close");
  lua_pop(t->L, 1);
}

// ---- When to collect garbage ----
//
// Lua sees only the handles, which are tiny, so the bindings watch the memory that they own. They
// run full collections, because a step in generational mode frees nothing old.
//
// The marks move only at a collection. A loop whose scopes free everything therefore meets a few
// collections in its first turn, and then none for its tensors' sake.

#define LEAST_BYTES ((size_t)256 << 20)

// A view has no bytes to count, and Lua's incremental pace slackens without bound on a stream of
// objects with finalizers, so handles have a mark too. It grows with Lua's heap, as the cost of a
// collection does.
#define LEAST_HANDLES ((size_t)1 << 13)
#define HANDLES_PER_HEAP_KIB 4

static size_t larger(size_t a, size_t b) {
  return a > b ? a : b;
}

bool collect_now(call *c) {
  if (lua_gc(c->L, LUA_GCCOLLECT) < 0) return false;  // inside a finalizer
  module_state *module = c->module;
  size_t heap_kib = (size_t)lua_gc(c->L, LUA_GCCOUNT);
  module->survived = gk_live_bytes(c->cx);
  module->handle_mark = larger(2 * module->handles, HANDLES_PER_HEAP_KIB * heap_kib);
  return true;
}

static bool is_due(const module_state *module) {
  if (module->handles > larger(module->handle_mark, LEAST_HANDLES)) return true;
  size_t live = gk_live_bytes(module->cx);
  if (live <= module->survived) return false;
  bool is_short = live - module->survived > gk_spare_bytes(module->cx);  // half the room has gone
  return is_short || live > larger(2 * module->survived, LEAST_BYTES);
}

void collect_if_due(call *c) {
  if (is_due(c->module) && lua_gc(c->L, LUA_GCISRUNNING) > 0) collect_now(c);
}
