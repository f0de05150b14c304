// The gk program: a Lua interpreter with the gk module loaded.
#include <lauxlib.h>
#include <lualib.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bind/runtime/warnings.h"
#include "embed/require.h"
#include "embed/source.h"
#include "gk/bindings.h"
#include "gk_lua.h"
#include "interrupt.h"
#include "options.h"
#include "parts.h"

// This process's place among the ranks of a launcher's job. A rank that fails ends them all.
static gk_dist_info place = {.size = 1};

// Joining at the start lets the others notice even a rank that ends before its first collective.
// If it fails, the first use of gk.dist says why.
static void join_at_start(lua_State *L) {
  gk_context *cx = gk_lua_context(L);
  if (gk_dist_join(cx, &place) != GK_OK || !gk_dist_is_joined(cx)) return;
  setenv("GK_ALONE", "1", 1);  // for a gk that the script starts, which is no rank
  // A rank that is ended must not lose what it has printed. MPICH has taken the stream's own buffer
  // away, and without one the ranks' lines would mix.
  static char buffer[BUFSIZ];
  setvbuf(stdout, buffer, _IOLBF, sizeof buffer);
}

static void end_job(lua_State *L, int exit_status) {
  if (place.size == 1) return;
  fflush(NULL);
  gk_dist_abort(gk_lua_context(L), exit_status);
}

static void print_message(const char *label, const char *message) {
  fflush(stdout);  // keeps the order where both streams go to one place
  char rank[32] = "";
  if (place.size > 1) snprintf(rank, sizeof rank, "rank %d: ", place.rank);
  fprintf(stderr, "gk: %s%s%s\n", rank, label, message);
}

// gk's own warnings are shown even without -W.
static int show_warning(lua_State *L) {
  print_message("warning: ", lua_tostring(L, 1));
  return 0;
}

// Prints and pops the message of a failed call. Returns whether the call succeeded.
static bool report(lua_State *L, int status) {
  if (status == LUA_OK) return true;
  const char *message = lua_tostring(L, -1);
  print_message("", message ? message : "an error with no message");
  lua_pop(L, 1);
  return false;
}

// Runs the chunk that lies under its arguments.
static bool run_chunk(lua_State *L, int arguments) {
  return report(L, traced_call(L, arguments, 0));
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
  int status = lua_isboolean(L, 1) ? !lua_toboolean(L, 1) : (int)luaL_optinteger(L, 1, 0);
  if (status == EXIT_SUCCESS && !finish(L)) status = EXIT_FAILURE;
  if (status != EXIT_SUCCESS) end_job(L, status);
  if (!lua_toboolean(L, 2)) gk_dist_leave(gk_lua_context(L));  // closing the state does it too
  lua_pushvalue(L, lua_upvalueindex(1));
  lua_pushinteger(L, status);
  lua_pushvalue(L, 2);
  lua_call(L, 2, 0);
  return 0;
}

static void open_libraries(lua_State *L, const command_line *line) {
  lua_pushboolean(L, find_flag(line, FLAG_NO_ENVIRONMENT) != NULL);
  lua_setfield(L, LUA_REGISTRYINDEX, "LUA_NOENV");  // which the package library reads
  lua_pushcfunction(L, show_warning);
  lua_setfield(L, LUA_REGISTRYINDEX, SHOW_WARNING_KEY);
  luaL_openlibs(L);
  add_beside_searcher(L, "t");
  luaL_requiref(L, "gk", luaopen_gk, 1);
  lua_getglobal(L, "os");
  lua_getfield(L, -1, "exit");
  lua_pushcclosure(L, checked_exit, 1);
  lua_setfield(L, -2, "exit");
  lua_pop(L, 2);
  push_part(L, "help");
  lua_setglobal(L, "help");
  open_parts(L);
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

static bool run_code(lua_State *L, const char *code, const char *chunk_name) {
  return report(L, load_source(L, code, strlen(code), chunk_name, "t")) && run_chunk(L, 0);
}

// A NULL path is standard input.
static bool run_file(lua_State *L, const char *path, char **arguments, int count) {
  if (!report(L, luaL_loadfilex(L, path, "t"))) return false;
  luaL_checkstack(L, count + 1, "too many arguments");
  for (int i = 0; i < count; i++) lua_pushstring(L, arguments[i]);
  return run_chunk(L, count);
}

static bool run_init(lua_State *L) {
  const char *chunk_name = getenv("LUA_INIT_5_4") ? "=LUA_INIT_5_4" : "=LUA_INIT";
  const char *init = getenv(chunk_name + 1);
  if (!init) return true;
  return init[0] == '@' ? run_file(L, init + 1, NULL, 0) : run_code(L, init, chunk_name);
}

// Takes "MODULE" or "GLOBAL=MODULE". As in stock Lua, the module "name-2" goes to the global
// "name".
static int require_global(lua_State *L) {
  const char *request = lua_tostring(L, 1), *equals = strchr(request, '=');
  lua_pushglobaltable(L);
  lua_pushlstring(L, request, strcspn(request, equals ? "=" : "-"));
  lua_getglobal(L, "require");
  lua_pushstring(L, equals ? equals + 1 : request);
  lua_call(L, 1, 1);
  lua_settable(L, -3);
  return 0;
}

// The flags that act in the order given.
static bool run_flag(lua_State *L, const flag *f) {
  if (f->kind == FLAG_WARNINGS) lua_warning(L, "@on", 0);
  if (f->kind == FLAG_EXECUTE) return run_code(L, f->value, "=(command line)");
  if (f->kind != FLAG_REQUIRE) return true;
  lua_pushcfunction(L, require_global);
  lua_pushstring(L, f->value);
  return run_chunk(L, 1);
}

static bool has_nothing_to_do(const command_line *line) {
  return line->script == line->argc && !find_flag(line, FLAG_EXECUTE) &&
         !find_flag(line, FLAG_VERSION) && !find_flag(line, FLAG_INFO);
}

static bool is_interactive(const command_line *line) {
  return find_flag(line, FLAG_INTERACTIVE) || (has_nothing_to_do(line) && isatty(STDIN_FILENO));
}

// Everything that comes before the REPL, as far as the first failure.
static bool run_user_code(lua_State *L, const command_line *line) {
  if (!find_flag(line, FLAG_NO_ENVIRONMENT) && !run_init(L)) return false;
  for (int i = 0; i < line->flag_count; i++) {
    if (!run_flag(L, &line->flags[i])) return false;
  }
  if (line->script < line->argc) {
    char **words = line->argv + line->script;
    const char *path = line->script_is_stdin ? NULL : words[0];
    return run_file(L, path, words + 1, line->argc - line->script - 1);
  }
  return !has_nothing_to_do(line) || is_interactive(line) || run_file(L, NULL, NULL, 0);
}

static bool run_part(lua_State *L, const char *name) {
  push_part(L, name);
  return report(L, lua_pcall(L, 0, 0, 0));
}

static bool run_command_line(lua_State *L, const command_line *line) {
  open_libraries(L, line);
  preload_interrupt(L);
  set_arg(L, line);
  join_at_start(L);
  const flag *device = find_flag(line, FLAG_DEVICE);
  if (device && !call_gk(L, "set_device", device->value)) return false;
  bool wants_info = find_flag(line, FLAG_INFO) != NULL;
  if (wants_info || find_flag(line, FLAG_VERSION))
    printf("gk %s (%s)\n", gk_version(), LUA_RELEASE);
  if (wants_info && !run_part(L, "info")) return false;
  if (!is_interactive(line)) return run_user_code(L, line) && finish(L);

  // The REPL starts even after a failure, since what the script left is worth looking at.
  catch_interrupts(L);
  bool started_well = run_user_code(L, line);
  return run_part(L, "repl") && finish(L) && started_well;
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
  if (!succeeded) end_job(L, EXIT_FAILURE);
  lua_close(L);
  return succeeded;
}

static bool obey(command_line *line) {
  if (!find_flag(line, FLAG_HELP)) return interpret(line);
  print_usage(stdout);
  return flush_output();
}

int main(int argc, char **argv) {
  command_line line;
  bool succeeded = parse_command_line(argc, argv, &line) && obey(&line);
  free(line.flags);
  return succeeded ? EXIT_SUCCESS : EXIT_FAILURE;
}
