// The ready-made interpreter: making its Lua state, and ending it.
#include "embed/interpreter.h"

#include <lualib.h>
#include <stdlib.h>

#include "bind/runtime/version.h"
#include "embed/require.h"

// With no block, `old_size` is a type code.
static void *allocate(void *owner, void *block, size_t old_size, size_t size) {
  gk_interpreter *lua = owner;
  size_t others = lua->heap_bytes - (block ? old_size : 0), limit = lua->options.lua_memory_limit;
  if (limit > 0 && size > limit - others) return NULL;
  void *resized = size > 0 ? realloc(block, size) : NULL;
  if (size == 0) free(block);
  if (resized || size == 0) lua->heap_bytes = others + size;
  return resized;
}

static int print_to_host(lua_State *L) {
  int count = lua_gettop(L);
  luaL_Buffer line;
  luaL_buffinit(L, &line);
  for (int i = 1; i <= count; i++) {
    if (i > 1) luaL_addchar(&line, '\t');
    luaL_tolstring(L, i, NULL);
    luaL_addvalue(&line);
  }
  luaL_addchar(&line, '\n');
  luaL_pushresult(&line);
  const gk_interpreter_options *options = &interpreter_of(L)->options;
  options->print(options->print_data, lua_tostring(L, -1), lua_rawlen(L, -1));
  return 0;
}

// Calls a function of lua/gk/sandbox.lua.
static void sandbox(lua_State *L, const char *function) {
  push_source_result(L, "sandbox");
  lua_getfield(L, -1, function);
  lua_call(L, 0, 0);
  lua_pop(L, 1);
}

static int furnish(lua_State *L) {
  const gk_interpreter_options *options = &interpreter_of(L)->options;
  luaL_openlibs(L);
  gk_lua_open(L, lua_touserdata(L, 1));
  lua_setglobal(L, "gk");
  if (options->print) lua_register(L, "print", print_to_host);
  // Bytecode comes first, as it wraps functions that the others remove.
  if (options->no_bytecode) sandbox(L, "deny_bytecode");
  if (options->no_process) sandbox(L, "deny_process");
  if (options->no_files) sandbox(L, "deny_files");
  if (options->no_debug) sandbox(L, "deny_debug");
  if (!options->no_files) add_beside_searcher(L, chunk_mode(L));
  if (options->cancellable) watch_for_cancel(L);
  return 0;
}

gk_status gk_interpreter_create_sized(gk_context *cx, const gk_interpreter_options *options,
                                      gk_interpreter **out, size_t options_size) {
  *out = NULL;
  if (!cx) return GK_ERROR_ARGUMENT;
  gk_interpreter_options given = {0};
  gk_status status =
      gk_options_copy(cx, "interpreter", &given, sizeof given, options, options_size);
  if (status != GK_OK) return status;
  if (is_lua_too_old()) return gk_set_error(cx, GK_ERROR_SCRIPT, OLD_LUA_MESSAGE);
  gk_interpreter *lua = calloc(1, sizeof *lua);
  if (!lua) return GK_ERROR_MEMORY;
  lua->options = given;
  lua->message = "";
  lua->handles = open_handles(cx);
  lua->L = lua->handles ? lua_newstate(allocate, lua) : NULL;
  if (!lua->L || run_task(lua, furnish, cx) != GK_OK) {
    gk_interpreter_close(lua);
    return GK_ERROR_MEMORY;
  }
  *out = lua;
  return GK_OK;
}

void gk_interpreter_close(gk_interpreter *lua) {
  if (!lua) return;
  lua->activity = RUNNING;  // finalizers may call the host
  if (lua->L) lua_close(lua->L);
  close_handles(lua);
  free(lua->message_copy);
  free(lua->traceback);
  free(lua);
}

static int collect(lua_State *L) {
  lua_gc(L, LUA_GCCOLLECT);
  return 0;
}

gk_status gk_interpreter_collect(gk_interpreter *lua) {
  if (lua->activity == IDLE) drop_results(lua);
  return run_task(lua, collect, NULL);
}
