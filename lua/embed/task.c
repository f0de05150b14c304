// Running something in the interpreter for the host: catching its errors, and cancelling it.
#include <stdlib.h>
#include <string.h>

#include "bind/runtime/wrap.h"
#include "embed/interpreter.h"

#define INSTRUCTIONS_PER_CHECK 1000
#define CANCELLED_MESSAGE "the script was cancelled"

// The copies lie outside Lua's heap, which may be full. With no memory there is none.
static void replace_text(char **slot, const char *text) {
  free(*slot);
  *slot = text ? strdup(text) : NULL;
}

static void keep_traceback(lua_State *L, int level) {
  luaL_traceback(L, L, NULL, level);
  replace_text(&interpreter_of(L)->traceback, lua_tostring(L, -1));
  lua_pop(L, 1);
}

// ---- Cancelling ----

// Lua leaves hooks off in a coroutine that an error from a hook has ended, so nothing could stop
// its __close methods. Such a coroutine is marked, in the space that each thread has for the host.
static bool *was_stopped(lua_State *thread) {
  return lua_getextraspace(thread);
}

// It runs before every call too, so a script that catches the error can start no new pcall,
// coroutine or op. A memory error skips the handlers of xpcall, which would run inside the hook,
// where nothing could stop them.
static void stop_if_cancelled(lua_State *L, lua_Debug *event) {
  gk_interpreter *lua = interpreter_of(L);
  if (atomic_load_explicit(&lua->activity, memory_order_relaxed) != CANCELLED) return;
  if (!lua->is_unwinding) {
    lua->is_unwinding = true;
    keep_traceback(L, 0);
  }
  *was_stopped(L) = L != lua->L;  // new threads copy the main one's mark
  raise_memory_error(L);
}

// coroutine.close, which leaves a marked coroutine as it is. Upvalue: the original.
static int close_unless_stopped(lua_State *L) {
  luaL_checktype(L, 1, LUA_TTHREAD);
  if (!*was_stopped(lua_tothread(L, 1))) return lua_tocfunction(L, lua_upvalueindex(1))(L);
  lua_pushboolean(L, false);
  lua_pushliteral(L, CANCELLED_MESSAGE);
  return 2;
}

static int end_body(lua_State *L, int outcome, lua_KContext unused) {
  return outcome == LUA_OK || outcome == LUA_YIELD ? lua_gettop(L) : lua_error(L);
}

// Calls the upvalue. Catching its error turns hooks on again before its variables are closed.
static int run_body(lua_State *L) {
  lua_pushvalue(L, lua_upvalueindex(1));
  lua_insert(L, 1);
  return end_body(L, lua_pcallk(L, lua_gettop(L) - 1, LUA_MULTRET, 0, 0, end_body), 0);
}

// coroutine.wrap, which closes a failed coroutine by itself. Upvalue: the original.
static int wrap_body(lua_State *L) {
  luaL_checktype(L, 1, LUA_TFUNCTION);
  lua_settop(L, 1);
  lua_pushcclosure(L, run_body, 1);
  return lua_tocfunction(L, lua_upvalueindex(1))(L);
}

// The hook is always there, since another thread can neither find the running coroutine nor set a
// hook without a race.
void watch_for_cancel(lua_State *L) {
  static const luaL_Reg wrappers[] = {{"close", close_unless_stopped}, {"wrap", wrap_body}, {0}};
  wrap_functions(L, "coroutine", wrappers);
  *was_stopped(L) = false;
  lua_sethook(L, stop_if_cancelled, LUA_MASKCALL | LUA_MASKCOUNT, INSTRUCTIONS_PER_CHECK);
}

bool gk_interpreter_cancel(gk_interpreter *lua) {
  int found = RUNNING;
  if (!lua->options.cancellable) return false;
  return atomic_compare_exchange_strong(&lua->activity, &found, CANCELLED) || found == CANCELLED;
}

// ---- Errors ----

static int push_message(lua_State *L) {
  if (lua_isstring(L, 1) || luaL_getmetafield(L, 1, "__tostring") != LUA_TNIL) {
    luaL_tolstring(L, 1, NULL);
    return 1;
  }
  lua_pushliteral(L, "message");
  if (!lua_istable(L, 1) || lua_rawget(L, 1) != LUA_TSTRING) {
    lua_pushfstring(L, "the script raised %s as an error", describe(L, 1));
  }
  return 1;
}

// The message handler. It keeps a text for the error, and leaves the error itself as it is. If
// __tostring fails, the text is that failure's.
static int explain(lua_State *L) {
  gk_interpreter *lua = interpreter_of(L);
  if (lua->blame == GK_ERROR_SCRIPT) keep_traceback(L, 1);
  if (lua_type(L, 1) == LUA_TSTRING) return 1;
  lua_pushcfunction(L, push_message);
  lua_pushvalue(L, 1);
  lua_pcall(L, 1, 1, 0);
  replace_text(&lua->message_copy, lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1) : NULL);
  lua_settop(L, 1);
  return 1;
}

// Returns what keeps the converted error valid.
static int convert_error(lua_State *L) {
  interpreter_of(L)->error_value = read_error_value(L, 1);
  return 2;
}

static gk_status fail(gk_interpreter *lua, gk_status status, const char *literal) {
  lua->message = literal;
  return status;
}

// The error is all that the stack holds. Its value stays nil if there is no memory to convert it.
static gk_status take_error(gk_interpreter *lua, int outcome) {
  lua_State *L = lua->L;
  if (outcome == LUA_ERRMEM) {
    // Lua's emergency collection runs no finalizers, so dead tensors would keep the heap full.
    drop_results(lua);
    lua_gc(L, LUA_GCCOLLECT);
    return fail(lua, GK_ERROR_MEMORY, "Lua is out of memory");
  }
  if (lua_type(L, 1) == LUA_TSTRING) replace_text(&lua->message_copy, lua_tostring(L, 1));
  if (lua->blame == GK_ERROR_SCRIPT) {
    lua_pushcfunction(L, convert_error);
    lua_insert(L, 1);
    lua_pcall(L, 1, 2, 0);
  }
  return fail(lua, lua->blame, lua->message_copy ? lua->message_copy : "the message is lost");
}

gk_value gk_interpreter_error_value(const gk_interpreter *lua) {
  return lua->error_value;
}

const char *gk_interpreter_error(const gk_interpreter *lua) {
  return lua->message;
}

const char *gk_interpreter_traceback(const gk_interpreter *lua) {
  return lua->traceback ? lua->traceback : "";
}

// ---- Tasks ----

// The previous results lie below the task, which may have been given them as arguments.
static int call_task(lua_State *L, lua_CFunction task, void *data) {
  int handler = lua_gettop(L) + 1;
  lua_pushcfunction(L, explain);
  lua_pushcfunction(L, task);
  lua_pushlightuserdata(L, data);
  int outcome = lua_pcall(L, 1, LUA_MULTRET, handler);
  lua_rotate(L, 1, -handler);
  lua_pop(L, handler);
  return outcome;
}

void drop_results(gk_interpreter *lua) {
  gk_handle *borrowed = lua->borrowed;
  lua->borrowed = NULL;
  lua->error_value = (gk_value){0};
  lua_settop(lua->L, 0);
  return_handles(lua->L, borrowed, NULL);
}

// The collection frees what the script's scopes and to-be-closed variables would have.
static int recover(lua_State *L) {
  lua_gc(L, LUA_GCCOLLECT);
  push_source_result(L, "cancelled");
  lua_getfield(L, -1, "recover");
  lua_call(L, 0, 0);
  lua_gc(L, LUA_GCCOLLECT);
  return 0;
}

static gk_status end_cancelled(gk_interpreter *lua) {
  lua->activity = RECOVERING;  // which no further cancel interrupts
  drop_results(lua);
  lua_pushcfunction(lua->L, recover);
  lua_pcall(lua->L, 0, 0, 0);
  lua->activity = IDLE;
  return fail(lua, GK_ERROR_CANCELLED, CANCELLED_MESSAGE);
}

gk_status run_task(gk_interpreter *lua, lua_CFunction task, void *data) {
  if (lua->activity != IDLE) {
    return fail(lua, GK_ERROR_ARGUMENT, "the interpreter is busy: a script is running in it");
  }
  replace_text(&lua->traceback, NULL);
  if (!lua_checkstack(lua->L, 3)) lua_settop(lua->L, 0);
  return_handles(lua->L, NULL, NULL);  // so that the task can collect what the host has released
  gk_handle *previous = lua->borrowed;
  lua->borrowed = NULL;
  lua->error_value = (gk_value){0};
  lua->blame = GK_ERROR_ARGUMENT;
  lua->is_unwinding = false;
  lua->activity = RUNNING;
  int outcome = call_task(lua->L, task, data);
  return_handles(lua->L, previous, NULL);
  gk_status status = outcome == LUA_OK ? GK_OK : take_error(lua, outcome);
  if (!atomic_compare_exchange_strong(&lua->activity, &(int){RUNNING}, IDLE)) {
    status = end_cancelled(lua);
  }
  if (status != GK_OK && lua->error_value.kind == GK_VALUE_NIL) drop_results(lua);
  return status;
}
