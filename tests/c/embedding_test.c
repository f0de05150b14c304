// The ready-made interpreter, and gk in a host's own Lua state.
#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>
#include <stdio.h>

#include "interpreter.h"

static void values_make_the_round_trip(void **state) {
  gk_context *cx = *state;
  gk_interpreter *lua = start(cx, (gk_interpreter_options){0});
  RUNS("function echo(x, ...) collectgarbage() return -x, ... end");
  gk_tensor *x = new_floats(cx, CPU, SHAPE(2), FLOATS(1, 2));
  gk_value values[7] = {gk_tensor_value(x),
                        gk_integer_value(INT64_MAX),
                        gk_real_value(0.5),
                        {GK_VALUE_STRING, .string = "a\0b", 3},
                        {0},
                        gk_boolean_value(true),
                        gk_integer_value(1)};
  for (int turn = 0; turn < 3; turn++) {
    assert_int_equal(gk_interpreter_call(lua, "echo", values, 6, values, 7), GK_OK);
  }
  assert_true(values[1].number.is_integer && values[1].number.integer == INT64_MAX);
  assert_true(!values[2].number.is_integer && values[2].number.real == 0.5);
  assert_int_equal(values[3].length, 3);
  assert_memory_equal(values[3].string, "a\0b", 4);
  assert_true(values[4].kind == GK_VALUE_NIL && values[5].boolean);
  assert_int_equal(values[6].kind, GK_VALUE_NIL);
  gk_tensor *kept = gk_tensor_retain(values[0].tensor);
  RELEASE(x);
  assert_int_equal(gk_interpreter_collect(lua), GK_OK);
  assert_floats(cx, kept, FLOATS(-1, -2));
  RELEASE(kept);
  assert_int_equal(gk_live_bytes(cx), 0);
  gk_interpreter_close(lua);
}

static void source_may_start_as_a_file_does(void **state) {
  gk_interpreter *lua = start(*state, (gk_interpreter_options){.no_bytecode = true});
  RUNS("\xEF\xBB\xBF");
  RUNS("#!/bin/gk");
  RAISES(run(lua, "\xEF\xBB\xBF error('here')"), GK_ERROR_SCRIPT, "test:1: here");
  RAISES(run(lua, "\xEF\xBB\xBF#!/bin/gk\r\nerror('here')"), GK_ERROR_SCRIPT, "test:2: here");
  RAISES(run(lua, "\xEF\xBB\xBF\33Lua"), GK_ERROR_SCRIPT, "binary chunk");
  RAISES(gk_interpreter_run(lua, "test", "\xEF\xBB\xBF", 2), GK_ERROR_SCRIPT, "unexpected symbol");
  gk_interpreter_close(lua);
}

static void errors_leave_it_usable(void **state) {
  gk_interpreter *lua = start(*state, (gk_interpreter_options){0});
  RUNS(
      "function inner() error('broken') end\nfunction outer() inner() end\n"
      "function list() return {} end\nfunction stale() local t <close> = gk.ones{1} return t end");
  gk_value result = gk_integer_value(1), nothing = gk_tensor_value(NULL);
  RAISES(gk_interpreter_call(lua, "outer", NULL, 0, &result, 1), GK_ERROR_SCRIPT, "test:1: broken");
  assert_contains(gk_interpreter_traceback(lua), "test:2: in function 'outer'");
  assert_int_equal(result.kind, GK_VALUE_NIL);
  RAISES(gk_interpreter_call(lua, "absent", NULL, 0, NULL, 0), GK_ERROR_ARGUMENT,
         "\"absent\" must be a function, got nil");
  assert_string_equal(gk_interpreter_traceback(lua), "");
  RAISES(gk_interpreter_call(lua, "stale", NULL, 0, &result, 1), GK_ERROR_SCRIPT, "has been freed");
  RAISES(gk_interpreter_call(lua, "list", &nothing, 1, NULL, 0), GK_ERROR_ARGUMENT, "NULL tensor");
  RAISES(gk_interpreter_call(lua, "list", NULL, -1, NULL, 0), GK_ERROR_ARGUMENT, "is negative");
  RAISES(run(lua, "x ="), GK_ERROR_SCRIPT, "test:1: unexpected symbol");
  RAISES(run(lua, "error({})"), GK_ERROR_SCRIPT, "raised a table");
  RAISES(run(lua, "local function f() return 1 + f() end f()"), GK_ERROR_SCRIPT, "stack overflow");
  RAISES(gk_interpreter_run_file(lua, "absent.lua"), GK_ERROR_FILE, "absent.lua");
  RUNS("assert(gk.ones{3}:sum():item() == 3)");
  gk_interpreter_close(lua);
}

static gk_status host_negate(gk_host_call *call, const gk_value *arguments, int count, void *cx) {
  if (count != 1 || arguments[0].kind != GK_VALUE_TENSOR) return gk_host_fail(call, "100% wrong");
  gk_tensor *y = NULL;
  gk_status status = gk_unary(cx, GK_NEG, arguments[0].tensor, &y, NULL);
  if (status == GK_OK) status = gk_host_return(call, gk_tensor_value(y));
  gk_tensor_release(y);
  return status == GK_OK ? gk_host_return(call, gk_string_value("done")) : status;
}

static gk_status host_reenter(gk_host_call *call, const gk_value *arguments, int count, void *lua) {
  return run(lua, "") == GK_OK ? GK_OK : gk_host_fail(call, gk_interpreter_error(lua));
}

static void scripts_call_the_host(void **state) {
  gk_interpreter *lua = start(*state, (gk_interpreter_options){0});
  assert_int_equal(gk_interpreter_register(lua, "negate", host_negate, *state), GK_OK);
  assert_int_equal(gk_interpreter_register(lua, "reenter", host_reenter, lua), GK_OK);
  RUNS(
      "local y, word = coroutine.wrap(negate)(gk.ones{1}) assert(y:item() == -1 and word == "
      "'done')");
  RAISES(run(lua, "negate(1)"), GK_ERROR_SCRIPT, "test:1: negate: 100% wrong");
  RAISES(run(lua, "local t = gk.ones{1} t:free() negate(t)"), GK_ERROR_SCRIPT,
         "argument 1 of negate is a tensor that has been freed");
  RAISES(run(lua, "negate(gk.ones({1}, {dtype = 'f64'}))"), GK_ERROR_SCRIPT, "is f64");
  RAISES(run(lua, "reenter()"), GK_ERROR_SCRIPT, "the interpreter is busy");
  RUNS("last = setmetatable({}, {__gc = reenter})");
  gk_interpreter_close(lua);
}

static void keep_line(void *line, const char *text, size_t length) {
  snprintf(line, 64, "%.*s", (int)length, text);
}

static void print_goes_to_the_host(void **state) {
  char line[64];
  gk_interpreter *lua = start(*state, (gk_interpreter_options){.print = keep_line, line});
  RUNS("print(1, nil, setmetatable({}, {__tostring = function() return 'it' end}))");
  assert_string_equal(line, "1\tnil\tit\n");
  gk_interpreter_close(lua);
}

static void memory_is_capped(void **state) {
  gk_set_memory_ceiling(*state, 1 << 20);
  gk_interpreter *lua = start(*state, (gk_interpreter_options){.lua_memory_limit = 1 << 20});
  RAISES(run(lua, "local t = {} while true do t = {t} end"), GK_ERROR_MEMORY, "out of memory");
  RAISES(run(lua, "gk.set_memory_limit(nil) gk.ones{1 << 20}"), GK_ERROR_SCRIPT, "out of memory");
  RUNS("for _ = 1, 100 do gk.ones{1 << 15} local _ = ('x'):rep(1 << 16) end");
  gk_interpreter_close(lua);
}

// Each limit makes another allocation fail. The fixture and the sanitizers look for leaks.
static void any_lua_allocation_may_fail(void **state) {
  gk_context *cx = *state;
  OK(gk_set_default_device(cx, CPU));
  gk_status status = GK_ERROR_MEMORY;
  for (size_t limit = 1; status != GK_OK; limit += 997) {
    gk_interpreter *lua;
    gk_interpreter_options options = {limit, .cancellable = true, .no_files = true};
    status = gk_interpreter_create(cx, &options, &lua);
    if (status == GK_OK) status = gk_interpreter_register(lua, "negate", host_negate, cx);
    if (status == GK_OK) status = run(lua, "t = {} for i = 1, 99 do t[i] = negate(gk.ones{2}) end");
    if (status == GK_ERROR_SCRIPT) assert_contains(gk_interpreter_error(lua), "memory");
    gk_interpreter_close(lua);
    assert_in_range(limit, 1, 1 << 20);
  }
}

static void access_can_be_left_out(void **state) {
  static const char *const files[] = {
      "io.open('x')",
      "io.lines('x')",
      "os.remove('x')",
      "dofile('x')",
      "loadfile('x')",
      "gk.load('x')",
      "gk.inspect('x')",
      "gk.save('x', {})",
      "gk.csv.load('x')",
      "gk.csv.save('x', gk.ones{1})",
      "gk.json.lines('x')",
      "gk.json.load('x')",
      "gk.json.save('x', {})",
      "gk.png.save('x', gk.ones{1})",
      "gk.models.load('x')",
      "gk.models.new{model_type = 'llama', num_hidden_layers = 0, vocab_size = 1}:save('x')",
      "gk.tokenizer.load('x')",
      "gk.layout.causal{rows = 16, cols = 16, block = 8}:save_svg('x.svg')"};
  gk_interpreter *lua = start(
      *state, (gk_interpreter_options){.no_files = true, .no_debug = true, .no_bytecode = true});
  for (size_t i = 0; i < sizeof files / sizeof *files; i++) {
    RAISES(run(lua, files[i]), GK_ERROR_SCRIPT, "the host has left out file access");
  }
  RUNS("assert(not debug and not pcall(require, 'debug') and #package.searchers == 1)");
  RUNS("assert(require('gk').nn.Linear(2, 2))");
  RAISES(run(lua, "gk.profile(os.time):save_trace('a.json')"), GK_ERROR_SCRIPT, "file access");
  RAISES(run(lua, "gk.plot({1}):save_svg('a.svg')"), GK_ERROR_SCRIPT, "file access");
  RUNS("for _ in gk.progress(2, {log_every = 0}) do end");
  RUNS("assert(gk.json.decode(gk.json.encode{7})[1] == 7)");
  gk_interpreter_close(lua);

  lua = start(*state, (gk_interpreter_options){.no_process = true});
  RAISES(run(lua, "os.exit(1)"), GK_ERROR_SCRIPT, "os.exit: the host has left out process access");
  RAISES(run(lua, "os.execute('true')"), GK_ERROR_SCRIPT, "process access");
  RAISES(run(lua, "io.popen('true')"), GK_ERROR_SCRIPT, "process access");
  RAISES(run(lua, "gk.dist.barrier()"), GK_ERROR_SCRIPT, "process access");
  RAISES(run(lua, "gk.nn.MoE(1, 1, 1, {parallel = 'data'})(gk.ones({1}))"), GK_ERROR_SCRIPT,
         "process access");
  gk_interpreter_close(lua);
}

static void bytecode_can_be_left_out(void **state) {
  gk_interpreter *lua = start(*state, (gk_interpreter_options){.no_bytecode = true});
  RUNS(
      "path, code = os.tmpname(), string.dump(function() end) package.path = path\n"
      "io.open(path, 'wb'):write(code):close() function where() return path end");
  static const char *const ways[] = {"assert(load(code, 'code', 'b'))", "assert(loadfile(path))",
                                     "dofile(path)", "require 'it'", LUA_SIGNATURE};
  for (size_t i = 0; i < sizeof ways / sizeof *ways; i++) {
    RAISES(run(lua, ways[i]), GK_ERROR_SCRIPT, "attempt to load a binary chunk");
  }
  gk_value path;
  assert_int_equal(gk_interpreter_call(lua, "where", NULL, 0, &path, 1), GK_OK);
  RAISES(gk_interpreter_run_file(lua, path.string), GK_ERROR_SCRIPT, "binary chunk");
  RUNS(
      "io.open(path, 'w'):write('return gk'):close()\n"
      "assert(require 'it' == gk and dofile(path) == gk and os.remove(path))\n"
      "assert(load('return gk')() == gk and load('return x', 'x', 't', {x = 1})() == 1)");
  gk_interpreter_close(lua);
}

static int check_argument(lua_State *L) {
  gk_lua_check_tensor(L, 1);
  return 0;
}

static int push_argument(lua_State *L) {
  gk_lua_push_tensor(L, lua_touserdata(L, 1));
  return 1;
}

static void assert_refused(lua_State *L, lua_CFunction function, void *argument, const char *text) {
  lua_pushcfunction(L, function);
  lua_pushlightuserdata(L, argument);
  assert_int_equal(lua_pcall(L, 1, 0, 0), LUA_ERRRUN);
  assert_contains(lua_tostring(L, -1), text);
}

static void a_hosts_state_shares_its_context(void **state) {
  gk_context *cx = *state, *other;
  assert_int_equal(gk_context_create(&other), GK_OK);
  gk_tensor *t = new_floats(cx, CPU, SHAPE(1), FLOATS(1));
  gk_tensor *foreign = new_floats(other, CPU, SHAPE(1), FLOATS(1));
  lua_State *L = luaL_newstate();
  luaL_openlibs(L);
  assert_null(gk_lua_context(L));
  assert_refused(L, push_argument, t, "gk is not open");
  gk_lua_open(L, cx);
  assert_ptr_equal(gk_lua_context(L), cx);
  assert_null(gk_lua_to_tensor(L, -1));
  assert_refused(L, push_argument, foreign, "another context");
  assert_refused(L, check_argument, t, "tensor expected, got light userdata");
  gk_lua_push_tensor(L, t);
  RELEASE(t, foreign);
  assert_floats(cx, gk_lua_check_tensor(L, -1), FLOATS(1));
  lua_close(L);
  gk_context_release(other);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      CONTEXT_TEST(values_make_the_round_trip),  CONTEXT_TEST(source_may_start_as_a_file_does),
      CONTEXT_TEST(errors_leave_it_usable),      CONTEXT_TEST(scripts_call_the_host),
      CONTEXT_TEST(print_goes_to_the_host),      CONTEXT_TEST(memory_is_capped),
      CONTEXT_TEST(any_lua_allocation_may_fail), CONTEXT_TEST(access_can_be_left_out),
      CONTEXT_TEST(bytecode_can_be_left_out),    CONTEXT_TEST(a_hosts_state_shares_its_context),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
