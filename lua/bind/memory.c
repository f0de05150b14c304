// When to collect garbage. Lua sees only the handles, which are tiny, so the bindings watch the
// tensors' bytes. They run full collections, because a step in generational mode frees nothing old.
#include "bind/bind.h"

static void set_threshold(module_state *module, size_t survived) {
  module->survived = survived;
  module->threshold = 2 * survived > LEAST_THRESHOLD ? 2 * survived : LEAST_THRESHOLD;
}

bool collect_now(call *c) {
  if (lua_gc(c->L, LUA_GCCOLLECT) < 0) return false;  // inside a finalizer
  set_threshold(c->module, gk_live_bytes(c->cx));
  return true;
}

void collect_if_due(call *c) {
  size_t live = gk_live_bytes(c->cx);
  if (live < c->module->survived) set_threshold(c->module, live);
  if (live > c->module->threshold && lua_gc(c->L, LUA_GCISRUNNING) > 0) collect_now(c);
}
