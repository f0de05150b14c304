// Runs tests/misuse/fail_allocations.lua, which makes each allocation of each call fail in turn.
// This program has its own copy of gk, whose calls of malloc and its kin the linker redirects here.
#include <errno.h>
#include <lauxlib.h>
#include <limits.h>
#include <lualib.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "gk_lua.h"
#include "support.h"

static atomic_llong asked, outstanding;
static long long first_refused, refusals;

static bool refuses(void) {
  long long number = ++asked;
  return number >= first_refused && number - first_refused < refusals;
}

static void *counted(void *memory) {
  outstanding += memory != NULL;
  return memory;
}

// NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): the linker's names
void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t size);
int __real_posix_memalign(void **memory, size_t alignment, size_t size);
void __real_free(void *memory);
int __real_lua_gc(lua_State *L, int what, ...);

void *__wrap_malloc(size_t size) {
  return refuses() ? NULL : counted(__real_malloc(size));
}

void *__wrap_calloc(size_t count, size_t size) {
  return refuses() ? NULL : counted(__real_calloc(count, size));
}

void *__wrap_realloc(void *memory, size_t size) {
  if (!memory) return __wrap_malloc(size);
  return refuses() ? NULL : __real_realloc(memory, size);
}

char *__wrap_strdup(const char *text) {
  char *copy = __wrap_malloc(strlen(text) + 1);
  return copy ? memcpy(copy, text, strlen(text) + 1) : NULL;
}

int __wrap_posix_memalign(void **memory, size_t alignment, size_t size) {
  int error = refuses() ? ENOMEM : __real_posix_memalign(memory, alignment, size);
  outstanding += error == 0;
  return error;
}

void __wrap_free(void *memory) {
  outstanding -= memory != NULL;
  __real_free(memory);
}

// A binding collects all garbage after each refusal, which would take most of this test's time.
// One in seven really does. gk passes lua_gc no further arguments.
int __wrap_lua_gc(lua_State *L, int what, ...) {
  static int collections;
  if (refusals && what == LUA_GCCOLLECT && ++collections % 7) return 0;
  return __real_lua_gc(L, what);
}
// NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)

// call_failing(first, count, fn, ...) is pcall(fn, ...) with `count` allocations refused from the
// `first` on. Before pcall's results it returns whether fn got that far.
static int call_failing(lua_State *L) {
  first_refused = luaL_checkinteger(L, 1);
  refusals = luaL_checkinteger(L, 2);
  asked = 0;
  bool ok = lua_pcall(L, lua_gettop(L) - 3, LUA_MULTRET, 0) == LUA_OK;
  refusals = 0;
  lua_pushboolean(L, asked >= first_refused);
  lua_replace(L, 1);
  lua_pushboolean(L, ok);
  lua_replace(L, 2);
  return lua_gettop(L);
}

static int count_outstanding(lua_State *L) {
  lua_pushinteger(L, outstanding);
  return 1;
}

static int open_gk(lua_State *L) {
  luaL_openlibs(L);
  gk_lua_open(L, NULL);
  lua_register(L, "call_failing", call_failing);
  lua_register(L, "outstanding", count_outstanding);
  return 0;
}

static void every_allocation_may_fail(void **state) {
  lua_State *L = luaL_newstate();
  lua_pushcfunction(L, open_gk);
  if (lua_pcall(L, 0, 0, 0) != LUA_OK || luaL_dofile(L, "misuse/fail_allocations.lua") != LUA_OK) {
    fail_msg("%s", lua_tostring(L, -1));
  }
  lua_close(L);
  assert_int_equal(outstanding, 0);
}

static void refuse_from(long long first) {
  asked = 0;
  first_refused = first;
  refusals = LLONG_MAX;
}

static gk_status echo(gk_host_call *call, const gk_value *arguments, int count, void *data) {
  return gk_host_return(call, arguments[0]);
}

// Passes a table with each kind of value through a script and a host's function, and shares the
// result with another context.
static gk_status pass_values(gk_interpreter *lua, gk_context *other, double *sum) {
  static const char SCRIPT[] =
      "function(t) return echo({t, {x = gk.ones{3} * t.scale, name = t.name .. '!'}}) end";
  static const char OBJECTS[] =
      "{print, gk.layout.full{rows = 4, block = 4}, gk.nn.Linear(2, 2), ('x'):rep(99)}";
  const gk_field fields[] = {{gk_string_value("scale"), gk_real_value(2.5)},
                             {gk_string_value("name"), gk_string_value("a")}};
  gk_value table = gk_table_value(fields, 2), result, shared = {0};
  gk_status status = gk_interpreter_register(lua, "echo", echo, NULL);
  if (!status) status = gk_interpreter_eval(lua, "test", OBJECTS, strlen(OBJECTS), &result);
  if (!status) status = gk_interpreter_eval(lua, "test", SCRIPT, strlen(SCRIPT), &result);
  if (!status) status = gk_interpreter_invoke(lua, result, NULL, &table, 1, &result, 1);
  if (status) {
    assert_non_null(strstr(gk_interpreter_error(lua), "memory"));
    return status;
  }
  status = gk_value_share(other, result, &shared);
  if (status) {
    assert_non_null(strstr(gk_last_error(other), "memory"));
    return status;
  }
  assert_string_equal(gk_value_field(shared.object.items[1], "name").string, "a!");
  const float *x = gk_tensor_data(gk_value_field(shared.object.items[1], "x").tensor);
  *sum = x[0] + x[1] + x[2];
  gk_value_release(&shared);
  return GK_OK;
}

// Here Lua's allocations fail too. Those of an interpreter's start are many, so it takes some.
static void a_host_goes_on_after_any_allocation_fails(void **state) {
  gk_context *cx, *other;
  gk_interpreter *lua;
  double sum;
  assert_int_equal(gk_context_create(&cx), GK_OK);
  for (long long first = 1;; first += 1 + first / 16) {
    other = NULL;
    refuse_from(first);
    gk_status status = gk_context_spawn(cx, &other);
    if (!status) status = gk_interpreter_create(cx, NULL, &lua);
    refusals = 0;
    if (!status) break;
    assert_int_equal(status, GK_ERROR_MEMORY);
    gk_context_release(other);
  }
  assert_int_equal(pass_values(lua, other, &sum), GK_OK);
  for (long long first = 1;; first++) {
    refuse_from(first);
    gk_status status = pass_values(lua, other, &sum);
    refusals = 0;
    sum = 0;
    assert_int_equal(pass_values(lua, other, &sum), GK_OK);
    assert_true(sum == 7.5);
    if (!status) break;
  }
  assert_true(first_refused > 100);
  gk_interpreter_close(lua);
  gk_context_release(other);
  gk_context_release(cx);
  assert_int_equal(outstanding, 0);
}

int main(void) {
  setenv("GK_MEMORY_CHECK", "exact", 1);  // no cache, so that every tensor is an allocation
  setenv("GK_DEVICE", "cpu", 1);
  setenv("LUA_PATH_5_4", "?.lua;?/init.lua", 1);
  const struct CMUnitTest tests[] = {cmocka_unit_test(a_host_goes_on_after_any_allocation_fails),
                                     cmocka_unit_test(every_allocation_may_fail)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
