// The signal sets a hook, which raises the error, so code that is left alone runs at full speed.
#include "interrupt.h"

#include <lauxlib.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>

#include "bind/runtime/wrap.h"

// The instructions that handlers of the first error may run. After them every instruction raises
// it again, which no pcall loop survives.
enum { GRACE = 1000 };

static lua_State *_Atomic running;  // the thread to stop; NULL outside traced_call
static atomic_int signals, raises;  // during this traced_call

static void stop(lua_State *L, lua_Debug *where) {
  if (signals == 0) {  // left on a coroutine by an earlier interrupt
    lua_sethook(L, NULL, 0, 0);
    return;
  }
  lua_sethook(L, stop, LUA_MASKCOUNT, raises++ == 0 ? GRACE : 1);
  lua_pushliteral(L, "interrupted");
  lua_error(L);
}

static void on_signal(int number) {
  lua_State *L = running;
  if (!L) return;
  signals++;
  lua_sethook(L, stop, LUA_MASKCOUNT, 1);  // which Lua allows in a signal handler
}

// ---- Coroutines: hooks are per thread, so the signal must know which one runs ----

static void switch_to(lua_State *thread) {
  running = thread;
  if (thread && signals > 0) lua_sethook(thread, stop, LUA_MASKCOUNT, 1);
}

// Calls upvalue 1, which runs the coroutine that is upvalue 2 or else the first argument.
static int follow(lua_State *L) {
  lua_State *outer = running, *inner = lua_tothread(L, lua_upvalueindex(2));
  if (!inner) {
    luaL_checktype(L, 1, LUA_TTHREAD);
    inner = lua_tothread(L, 1);
    lua_pushvalue(L, 1);
  } else {
    lua_pushnil(L);
  }
  lua_pushvalue(L, lua_upvalueindex(1));
  lua_rotate(L, 1, 2);  // the copy keeps the coroutine alive for as long as `running` names it
  switch_to(outer ? inner : NULL);
  int status = lua_pcall(L, lua_gettop(L) - 2, LUA_MULTRET, 0);
  switch_to(outer);
  return status == LUA_OK ? lua_gettop(L) - 1 : lua_error(L);
}

// coroutine.wrap, whose result has its coroutine as an upvalue. Upvalue: the original.
static int wrap(lua_State *L) {
  luaL_checktype(L, 1, LUA_TFUNCTION);
  lua_pushvalue(L, lua_upvalueindex(1));
  lua_pushvalue(L, 1);
  lua_call(L, 1, 1);
  if (lua_getupvalue(L, -1, 1)) lua_pushcclosure(L, follow, 2);
  return 1;
}

void catch_interrupts(lua_State *L) {
  static const luaL_Reg wrappers[] = {{"resume", follow}, {"close", follow}, {"wrap", wrap}, {0}};
  wrap_functions(L, "coroutine", wrappers);
  // Without SA_RESTART, so that a read which waits is stopped too.
  sigaction(SIGINT, &(struct sigaction){.sa_handler = on_signal}, NULL);
}

// ---- gk.interrupt: a script that stops at a moment of its own choosing ----

static atomic_bool is_deferring, was_deferred;
static struct sigaction usual_action;

static void end_deferring(void) {
  if (atomic_exchange(&is_deferring, false)) sigaction(SIGINT, &usual_action, NULL);
}

static void on_deferred_signal(int number) {
  was_deferred = true;
  end_deferring();
}

static int defer(lua_State *L) {
  was_deferred = false;
  if (!atomic_exchange(&is_deferring, true))
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_deferred_signal}, &usual_action);
  return 0;
}

static int is_pending(lua_State *L) {
  lua_pushboolean(L, was_deferred);
  return 1;
}

static int open_interrupt(lua_State *L) {
  static const luaL_Reg functions[] = {{"defer", defer}, {"is_pending", is_pending}, {0}};
  luaL_newlib(L, functions);
  return 1;
}

void preload_interrupt(lua_State *L) {
  luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
  lua_pushcfunction(L, open_interrupt);
  lua_setfield(L, -2, "gk.interrupt");
  lua_pop(L, 1);
}

// ---- Calls ----

static int add_traceback(lua_State *L) {
  luaL_traceback(L, L, luaL_tolstring(L, 1, NULL), 1);
  return 1;
}

int traced_call(lua_State *L, int arguments, int results) {
  int handler = lua_gettop(L) - arguments;
  lua_pushcfunction(L, add_traceback);
  lua_insert(L, handler);
  running = L;
  int status = lua_pcall(L, arguments, results, handler);
  running = NULL;
  end_deferring();
  if (signals > 0) {
    lua_sethook(L, NULL, 0, 0);
    clearerr(stdout);  // a write that the signal cut short is no failure of the run
  }
  signals = raises = 0;
  lua_remove(L, handler);
  return status;
}
