// gk_handle: the host's reference to a Lua value, which lies in Lua's registry meanwhile.
//
// The last release may come on any thread, where Lua must not be touched. It only moves the handle
// to a lock-free list, which the interpreter sweeps. That list lives until the interpreter and all
// its handles have gone, so they can go in any order.
#include <stdlib.h>

#include "embed/interpreter.h"

struct handle_registry {
  atomic_size_t references;  // the interpreter's, and one for each live handle
  _Atomic(gk_handle *) dead;
  _Atomic(const gk_context *) cx;
};

struct gk_handle {
  atomic_size_t references;
  handle_registry *registry;
  int slot;         // in Lua's registry
  gk_handle *next;  // in the list of borrowed handles, and later in that of dead ones
};

// ---- On any thread ----

static void release_registry(handle_registry *registry) {
  if (!registry || atomic_fetch_sub(&registry->references, 1) > 1) return;
  for (gk_handle *h = registry->dead, *next; h; h = next) {
    next = h->next;
    free(h);
  }
  free(registry);
}

gk_handle *gk_handle_retain(const gk_handle *handle) {
  gk_handle *h = (gk_handle *)handle;
  if (h) atomic_fetch_add_explicit(&h->references, 1, memory_order_relaxed);
  return h;
}

void gk_handle_release(gk_handle *handle) {
  if (!handle || atomic_fetch_sub(&handle->references, 1) > 1) return;
  handle_registry *registry = handle->registry;  // a sweep may free the handle once it is listed
  gk_handle *first = atomic_load(&registry->dead);
  do {
    handle->next = first;
  } while (!atomic_compare_exchange_weak(&registry->dead, &first, handle));
  release_registry(registry);
}

const gk_context *handle_context(const gk_handle *h) {
  return h->registry->cx;
}

// ---- On the interpreter's thread ----

handle_registry *open_handles(gk_context *cx) {
  handle_registry *registry = malloc(sizeof *registry);
  if (registry) *registry = (handle_registry){.references = 1, .cx = cx};
  return registry;
}

static void release_list(gk_handle *list, const gk_handle *end) {
  for (gk_handle *next; list != end; list = next) {
    next = list->next;
    gk_handle_release(list);
  }
}

void close_handles(gk_interpreter *lua) {
  release_list(lua->borrowed, NULL);
  if (lua->handles) lua->handles->cx = NULL;
  release_registry(lua->handles);
}

gk_handle *borrow_handle(lua_State *L, int index) {
  gk_interpreter *lua = interpreter_of(L);
  lua_pushvalue(L, index);
  int slot = luaL_ref(L, LUA_REGISTRYINDEX);
  gk_handle *h = malloc(sizeof *h);
  if (!h) {
    luaL_unref(L, LUA_REGISTRYINDEX, slot);
    raise_memory_error(L);
    return NULL;
  }
  *h = (gk_handle){.references = 1, .registry = lua->handles, .slot = slot, .next = lua->borrowed};
  atomic_fetch_add_explicit(&lua->handles->references, 1, memory_order_relaxed);
  return lua->borrowed = h;
}

void return_handles(lua_State *L, gk_handle *list, const gk_handle *end) {
  release_list(list, end);
  handle_registry *registry = interpreter_of(L)->handles;
  if (!atomic_load_explicit(&registry->dead, memory_order_relaxed)) return;
  for (gk_handle *h = atomic_exchange(&registry->dead, NULL), *next; h; h = next) {
    next = h->next;
    luaL_unref(L, LUA_REGISTRYINDEX, h->slot);
    free(h);
  }
}

bool push_handle_value(lua_State *L, const gk_handle *h) {
  if (h->registry != interpreter_of(L)->handles) return false;
  lua_rawgeti(L, LUA_REGISTRYINDEX, h->slot);
  return true;
}
