// The gk program: a Lua interpreter with the gk module loaded.
#include <lauxlib.h>
#include <lualib.h>
#include <stdlib.h>
#include <string.h>

#include "gk_lua.h"
#include "options.h"

// Prints and pops the message of a failed call. Returns whether the call succeeded.
static bool report(lua_State *L, int status) {
  if (status == LUA_OK) return true;
  const char *message = lua_tostring(L, -1);
  fflush(stdout);  // keeps the order where both streams go to one place
  fprintf(stderr, "gk: %s\n", message ? message : "an error with no message");
  lua_pop(L, 1);
  return false;
}

static int add_traceback(lua_State *L) {
  luaL_traceback(L, L, luaL_tolstring(L, 1, NULL), 1);
  return 1;
}

// Runs the chunk that lies under its arguments.
static bool run_chunk(lua_State *L, int arguments) {
  int handler = lua_gettop(L) - arguments;
  lua_pushcfunction(L, add_traceback);
  lua_insert(L, handler);
  int status = lua_pcall(L, arguments, 0, handler);
  lua_remove(L, handler);
  return report(L, status);
}

// Calls a function of the module, with a string or with nothing.
static bool call_gk(lua_State *L, const char *function, const char *argument) {
  luaopen_gk(L);
  lua_getfield(L, -1, function);
  lua_replace(L, -2);
  if (argument) lua_pushstring(L, argument);
  return report(L, lua_pcall(L, argument != NULL, 0, 0));
}

static bool flush_output(void) {
  if (fflush(stdout) == 0 && !ferror(stdout)) return true;
  fputs("gk: cannot write to standard output\n", stderr);
  return false;
}

// A run has succeeded only if its queued GPU work is sound and its output has arrived.
static bool finish(lua_State *L) {
  return call_gk(L, "sync", NULL) && flush_output();
}

// os.exit, with the same last checks before a successful end. Upvalue: the original.
static int checked_exit(lua_State *L) {
  lua_settop(L, 2);
  bool succeeds = lua_isboolean(L, 1) ? lua_toboolean(L, 1) : luaL_optinteger(L, 1, 0) == 0;
  lua_pushvalue(L, lua_upvalueindex(1));
  if (succeeds && !finish(L)) {
    lua_pushboolean(L, false);
  } else {
    lua_pushvalue(L, 1);
  }
  lua_pushvalue(L, 2);
  lua_call(L, 2, 0);
  return 0;
}

static void open_libraries(lua_State *L) {
  luaL_openlibs(L);
  luaL_requiref(L, "gk", luaopen_gk, 1);
  lua_getglobal(L, "os");
  lua_getfield(L, -1, "exit");
  lua_pushcclosure(L, checked_exit, 1);
  lua_setfield(L, -2, "exit");
  lua_pop(L, 2);
}

// As in stock Lua: arg[0] is the script or, if there is none, the program.
static void set_arg(lua_State *L, const command_line *line) {
  int zero = line->script < line->argc ? line->script : 0;
  lua_newtable(L);
  for (int i = 0; i < line->argc; i++) {
    lua_pushstring(L, line->argv[i]);
    lua_rawseti(L, -2, i - zero);
  }
  lua_setglobal(L, "arg");
}

static bool run_code(lua_State *L, const char *code) {
  return report(L, luaL_loadbufferx(L, code, strlen(code), "=(command line)", "t")) &&
         run_chunk(L, 0);
}

static bool run_script(lua_State *L, const command_line *line) {
  if (!report(L, luaL_loadfilex(L, line->argv[line->script], "t"))) return false;
  int count = line->argc - line->script - 1;
  luaL_checkstack(L, count + 1, "too many arguments");
  for (int i = 1; i <= count; i++) lua_pushstring(L, line->argv[line->script + i]);
  return run_chunk(L, count);
}

static bool run_command_line(lua_State *L, const command_line *line) {
  open_libraries(L);
  set_arg(L, line);
  const flag *device = find_flag(line, FLAG_DEVICE);
  if (device && !call_gk(L, "set_device", device->value)) return false;
  for (const flag *f = line->flags; f < line->flags + line->flag_count; f++) {
    if (f->kind == FLAG_EXECUTE && !run_code(L, f->value)) return false;
  }
  return (line->script == line->argc || run_script(L, line)) && finish(L);
}

static int protected_run(lua_State *L) {
  lua_pushboolean(L, run_command_line(L, lua_touserdata(L, 1)));
  return 1;
}

static bool interpret(command_line *line) {
  lua_State *L = luaL_newstate();
  if (!L) {
    fputs("gk: out of memory\n", stderr);
    return false;
  }
  lua_pushcfunction(L, protected_run);
  lua_pushlightuserdata(L, line);
  bool succeeded = report(L, lua_pcall(L, 1, 1, 0)) && lua_toboolean(L, -1);
  lua_close(L);
  return succeeded;
}

static bool obey(command_line *line) {
  if (find_flag(line, FLAG_HELP)) {
    print_usage(stdout);
    return flush_output();
  }
  if (find_flag(line, FLAG_VERSION)) {
    printf("gk %s (%s)\n", gk_version(), LUA_RELEASE);
    return flush_output();
  }
  if (line->script < line->argc || find_flag(line, FLAG_EXECUTE)) return interpret(line);
  print_usage(stderr);
  return false;
}

int main(int argc, char **argv) {
  command_line line;
  bool succeeded = parse_command_line(argc, argv, &line) && obey(&line);
  free(line.flags);
  return succeeded ? EXIT_SUCCESS : EXIT_FAILURE;
}
