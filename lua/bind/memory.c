// When to collect garbage. Lua sees only the handles, which are tiny, so the bindings watch what
// hangs on them. They run full collections, because a step in generational mode frees nothing old.
//
// The marks move only at a collection. A loop whose scopes free everything therefore meets a few
// collections in its first turn, and then none for its tensors' sake.
#include "bind/bind.h"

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
