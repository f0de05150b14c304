// What the tests of the ready-made interpreter share.
#ifndef GK_TESTS_INTERPRETER_H
#define GK_TESTS_INTERPRETER_H

#include "gk_lua.h"
#include "support.h"

#define ARRAY(...) gk_array_value((gk_value[]){__VA_ARGS__}, COUNT(gk_value, __VA_ARGS__))
#define TABLE(...) gk_table_value((gk_field[]){__VA_ARGS__}, COUNT(gk_field, __VA_ARGS__))
#define FIELD(key, value) \
  { gk_string_value(key), value }

// These expect the interpreter to be called lua.
#define SUCCEEDS(call)                                              \
  do {                                                              \
    if ((call) != GK_OK) fail_msg("%s", gk_interpreter_error(lua)); \
  } while (0)

#define CALL(function, ...) call_with(lua, function, ARRAY(__VA_ARGS__))

#define RUNS(source) SUCCEEDS(run(lua, source))

#define RAISES(call, status, text)                    \
  do {                                                \
    assert_int_equal(call, status);                   \
    assert_contains(gk_interpreter_error(lua), text); \
  } while (0)

static inline void assert_contains(const char *whole, const char *part) {
  if (!strstr(whole, part)) fail_msg("\"%s\" is not in: %s", part, whole);
}

static inline gk_interpreter *start(gk_context *cx, gk_interpreter_options options) {
  gk_interpreter *lua;
  OK(gk_set_default_device(cx, CPU));
  assert_int_equal(gk_interpreter_create(cx, &options, &lua), GK_OK);
  return lua;
}

static inline gk_status run(gk_interpreter *lua, const char *source) {
  return gk_interpreter_run(lua, "test", source, strlen(source));
}

static inline gk_value eval(gk_interpreter *lua, const char *source) {
  gk_value result;
  SUCCEEDS(gk_interpreter_eval(lua, "test", source, strlen(source), &result));
  return result;
}

// The function's first result.
static inline gk_value call_with(gk_interpreter *lua, const char *function, gk_value arguments) {
  gk_value result;
  SUCCEEDS(gk_interpreter_call(lua, function, arguments.object.items, (int)arguments.length,
                               &result, 1));
  return result;
}

static inline void assert_integer(gk_value value, int64_t wanted) {
  assert_true(value.kind == GK_VALUE_NUMBER && value.number.is_integer);
  assert_int_equal(value.number.integer, wanted);
}

static inline void assert_text(gk_value value, const char *wanted) {
  assert_int_equal(value.kind, GK_VALUE_STRING);
  assert_string_equal(value.string, wanted);
}

#endif
