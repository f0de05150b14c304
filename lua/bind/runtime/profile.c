// The profiler, for lua/gk/profile.lua.
#include "bind/bind.h"

static void release_profile(void *object) {
  gk_profile_release(object);
}

static void abandon_profile(void *cx) {
  gk_profile_end(cx, NULL);
}

static const handle_kind PROFILE_HANDLE = {"gk.ProfileData", "profile", release_profile};

// It holds the context while the profiler runs, so that an error stops the profiler.
static const handle_kind RUNNING_HANDLE = {"gk.Profiler", "profiler", abandon_profile};

static void set_number(lua_State *L, const char *key, double value) {
  lua_pushnumber(L, value);
  lua_setfield(L, -2, key);
}

static void push_row(lua_State *L, const gk_profile_row *row) {
  lua_createtable(L, 0, 9);
  set_string(L, "name", row->name);
  set_string(L, "device", gk_device_name(row->device));
  lua_pushboolean(L, row->backward);
  lua_setfield(L, -2, "backward");
  set_number(L, "seconds", row->seconds);
  set_number(L, "host_seconds", row->host_seconds);
  set_integer(L, "calls", row->calls);
  set_integer(L, "allocated", (lua_Integer)row->allocated);
  set_integer(L, "peak", (lua_Integer)row->peak);
}

// {seconds =, ops = {row, ...}, peak = {[device] = bytes}}
static void push_figures(lua_State *L, const gk_profile *profile) {
  lua_createtable(L, 0, 3);
  set_number(L, "seconds", gk_profile_seconds(profile));
  lua_newtable(L);
  lua_newtable(L);
  for (size_t i = 0; gk_profile_get_row(profile, i); i++) {
    const gk_profile_row *row = gk_profile_get_row(profile, i);
    push_row(L, row);
    lua_rawseti(L, -3, (lua_Integer)i + 1);
    set_integer(L, gk_device_name(row->device), (lua_Integer)gk_profile_peak(profile, row->device));
  }
  lua_setfield(L, -3, "peak");
  lua_setfield(L, -2, "ops");
}

// Calls the function on top of the stack. An error passes through and keeps its traceback, and
// closes `running` on its way. A coroutine that dies closes nothing, so there the error is caught.
static void call_profiled(call *c, handle *running) {
  bool is_main_thread = lua_pushthread(c->L);
  lua_pop(c->L, 1);
  if (is_main_thread) {
    lua_call(c->L, 0, LUA_MULTRET);
  } else if (lua_pcall(c->L, 0, LUA_MULTRET, 0) != LUA_OK) {
    free_handle(c->L, c->module, running);
    lua_error(c->L);
  }
}

// profile(fn) returns the profile's handle, its figures, and then fn's results.
static int profile(call *c) {
  enum { FUNCTION = 1, RUNNING, PROFILE, FIGURES };
  lua_State *L = c->L;
  arg_callable(c, FUNCTION, "fn");
  lua_settop(L, FUNCTION);
  handle *running = push_local_handle(c, &RUNNING_HANDLE);
  handle *h = push_handle(c, &PROFILE_HANDLE);
  leave_scopes(c->module, h);
  lua_pushvalue(L, FUNCTION);
  CORE(c, gk_profile_begin(c->cx));
  running->object = c->cx;
  call_profiled(c, running);
  running->object = NULL;
  if (gk_profile_end(c->cx, (gk_profile **)&h->object) != GK_OK) raise_core_error(c);
  luaL_checkstack(L, LUA_MINSTACK, NULL);
  push_figures(L, h->object);
  lua_insert(L, FIGURES);
  return lua_gettop(L) - RUNNING;
}

static int save_trace(call *c) {
  const gk_profile *data = arg_object(c, 1, "self", &PROFILE_HANDLE);
  const char *path = arg_string(c, 2, "path");
  CORE(c, gk_profile_save_trace(c->cx, data, path));
  return 0;
}

void open_profile(const tables *t) {
  static const binding functions[] = {
      {"profile", profile}, {"profile.save_trace", save_trace}, {0}};
  add_functions(t->L, t->internal, functions);
}
