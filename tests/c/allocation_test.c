// Runs tests/misuse/fail_allocations.lua, which makes each allocation of each call fail in turn.
// This program has its own copy of gk, whose calls of malloc and its kin the linker redirects here.
#include <errno.h>
#include <lauxlib.h>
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

int main(void) {
  setenv("GK_MEMORY_CHECK", "exact", 1);  // no cache, so that every tensor is an allocation
  setenv("GK_DEVICE", "cpu", 1);
  setenv("LUA_PATH_5_4", "?.lua;?/init.lua", 1);
  const struct CMUnitTest tests[] = {cmocka_unit_test(every_allocation_may_fail)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
