// What the host asks the interpreter to run: scripts, expressions, and functions found by a path.
#include <string.h>

#include "embed/interpreter.h"
#include "embed/source.h"

typedef struct {
  gk_value *values;
  int count;
} result_list;

// Calls the function at stack index 2 with all that lies above it, as a task's last step.
static int call_for_results(lua_State *L, const char *name, result_list results) {
  interpreter_of(L)->blame = GK_ERROR_SCRIPT;
  lua_call(L, lua_gettop(L) - 2, LUA_MULTRET);
  int returned = lua_gettop(L) - 1, count = returned < results.count ? returned : results.count;
  lua_settop(L, 1 + count);
  read_values(L, 2, count, results.values, (value_place){"result", 1, name});
  for (int i = count; i < results.count; i++) results.values[i] = (gk_value){0};
  return count + 1;
}

static gk_status run_for_results(gk_interpreter *lua, lua_CFunction task, void *data,
                                 result_list results) {
  gk_status status = run_task(lua, task, data);
  for (int i = 0; status != GK_OK && results.values && i < results.count; i++) {
    results.values[i] = (gk_value){0};
  }
  return status;
}

// ---- Scripts ----

typedef struct {
  const char *name, *source;  // a file has only a name
  size_t length;
  result_list results;  // one, for eval
} script;

// Runs the chunk on top of the stack, or raises the error that loading has left there.
static int run_loaded(lua_State *L, const script *s, int outcome) {
  if (outcome != LUA_OK) {
    interpreter_of(L)->blame = outcome == LUA_ERRFILE ? GK_ERROR_FILE : GK_ERROR_SCRIPT;
    return lua_error(L);
  }
  if (s->results.count > 0 && !s->results.values) return luaL_error(L, "result is missing");
  lua_copy(L, -1, 2);
  lua_settop(L, 2);
  return call_for_results(L, s->name, s->results);
}

static int load_expression(lua_State *L, const script *s, const char *chunk_name) {
  size_t start = preamble_length(s->source, s->length);
  lua_pushliteral(L, "return ");
  lua_pushlstring(L, s->source + start, s->length - start);
  lua_concat(L, 2);
  return luaL_loadbufferx(L, lua_tostring(L, -1), lua_rawlen(L, -1), chunk_name, "t");
}

static int run_source(lua_State *L) {
  const script *s = lua_touserdata(L, 1);
  if (!s->name || !s->source) return luaL_error(L, "%s is missing", s->name ? "source" : "name");
  const char *chunk_name = lua_pushfstring(L, "=%s", s->name);
  int outcome = s->results.count > 0 ? load_expression(L, s, chunk_name) : LUA_ERRSYNTAX;
  if (outcome == LUA_ERRSYNTAX) {
    outcome = load_source(L, s->source, s->length, chunk_name, chunk_mode(L));
  }
  return run_loaded(L, s, outcome);
}

static int run_file(lua_State *L) {
  const script *s = lua_touserdata(L, 1);
  if (!s->name) return luaL_error(L, "path is missing");
  return run_loaded(L, s, luaL_loadfilex(L, s->name, chunk_mode(L)));
}

gk_status gk_interpreter_run(gk_interpreter *lua, const char *name, const char *source,
                             size_t length) {
  return run_task(lua, run_source, &(script){name, source, length});
}

gk_status gk_interpreter_run_file(gk_interpreter *lua, const char *path) {
  return run_task(lua, run_file, &(script){path});
}

gk_status gk_interpreter_eval(gk_interpreter *lua, const char *name, const char *source,
                              size_t length, gk_value *result) {
  script s = {name, source, length, {result, 1}};
  return run_for_results(lua, run_source, &s, s.results);
}

gk_status gk_interpreter_eval_file(gk_interpreter *lua, const char *path, gk_value *result) {
  script s = {path, .results = {result, 1}};
  return run_for_results(lua, run_file, &s, s.results);
}

// ---- Paths ----

static bool has_metafield(lua_State *L, const char *name) {
  bool has = luaL_getmetafield(L, -1, name) != LUA_TNIL;
  lua_pop(L, has);
  return has;
}

// The value on top of the stack, which the first `length` bytes of the path lead to, will not do.
static void refuse_step(lua_State *L, const char *path, size_t length, bool is_global,
                        const char *expected) {
  const char *got = describe(L, -1), *part = lua_pushlstring(L, path, length);
  if (length == 0 && !is_global) luaL_error(L, "target must be %s, got %s", expected, got);
  luaL_error(L, "the %s \"%s\" must be %s, got %s", is_global ? "global" : "target's", part,
             expected, got);
}

// Replaces the value on top of the stack by what the path leads to from there. For a method, its
// object stays below it. Returns how many values that makes.
static int follow_path(lua_State *L, const char *path, bool is_global) {
  for (const char *step = path;; step += strcspn(step, ".:")) {
    size_t done = (size_t)(step - path);
    if (done > 0 && *step == '\0') return 1;
    bool is_method = *step == ':' && (done > 0 || !is_global);
    step += is_method || done > 0;
    size_t length = strcspn(step, ".:");
    if (length == 0 || (is_method && step[length] != '\0')) {
      luaL_error(L, "the path must be as \"f\", \"M.f\" or \"object:f\" is, got \"%s\"", path);
    }
    if (!lua_istable(L, -1) && !has_metafield(L, "__index")) {
      refuse_step(L, path, done, is_global, "a table");
    }
    lua_pushlstring(L, step, length);
    lua_gettable(L, -2);
    if (is_method) return 2;
    lua_replace(L, -2);
  }
}

// A global may have any name, and one that looks like a path wins over that path.
static int follow_from_globals(lua_State *L, const char *path) {
  if (!strpbrk(path, ".:")) {
    lua_getglobal(L, path);
    return 1;
  }
  lua_pushglobaltable(L);
  lua_pushstring(L, path);
  if (lua_rawget(L, -2) != LUA_TNIL) {
    lua_replace(L, -2);
    return 1;
  }
  lua_pop(L, 1);
  return follow_path(L, path, true);
}

// ---- Calls ----

typedef struct {
  const gk_value *target;  // NULL for the globals
  const char *path;
  const gk_value *arguments;
  int argument_count;
  result_list results;
} request;

static void check_list(lua_State *L, const char *role, const gk_value *values, int count) {
  if (count < 0) luaL_error(L, "%s_count is %d, which is negative", role, count);
  if (count > 0 && !values) luaL_error(L, "the %ss are missing", role);
}

// The arguments are read first, since following the path may run a script's __index, which could
// free a tensor that the host has borrowed.
static int call_function(lua_State *L) {
  const request *r = lua_touserdata(L, 1);
  check_list(L, "argument", r->arguments, r->argument_count);
  check_list(L, "result", r->results.values, r->results.count);
  if (!r->target && !r->path) return luaL_error(L, "function is missing");
  const char *name = r->path ? r->path : "the target";
  for (int i = 0; i < r->argument_count; i++) {
    push_value(L, &r->arguments[i], (value_place){"argument", i + 1, name});
  }
  int pushed = 1;
  if (r->target) {
    push_value(L, r->target, (value_place){"target"});
    if (r->path) pushed = follow_path(L, r->path, false);
  } else {
    pushed = follow_from_globals(L, r->path);
  }
  if (!lua_isfunction(L, -1) && !has_metafield(L, "__call")) {
    refuse_step(L, name, r->path ? strlen(name) : 0, !r->target, "a function");
  }
  if (pushed == 2) lua_insert(L, -2);
  lua_rotate(L, 2, pushed);
  return call_for_results(L, name, r->results);
}

gk_status gk_interpreter_call(gk_interpreter *lua, const char *function, const gk_value *arguments,
                              int argument_count, gk_value *results, int result_count) {
  request r = {NULL, function, arguments, argument_count, {results, result_count}};
  return run_for_results(lua, call_function, &r, r.results);
}

gk_status gk_interpreter_invoke(gk_interpreter *lua, gk_value target, const char *path,
                                const gk_value *arguments, int argument_count, gk_value *results,
                                int result_count) {
  request r = {&target, path, arguments, argument_count, {results, result_count}};
  return run_for_results(lua, call_function, &r, r.results);
}
