// A host that uses the ready-made interpreter. It loads a script once, calls it many times, and
// carries on after an error.
#include <gk_lua.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char SCRIPT[] =
    "function score(x, name)\n"
    "  print('scoring', name)\n"
    "  return (x * gain()):sum():item()\n"
    "end";

static void log_line(void *data, const char *text, size_t length) {
  printf("[script] %.*s", (int)length, text);
}

static gk_status gain(gk_host_call *call, const gk_value *arguments, int count, void *data) {
  return gk_host_return(call, gk_real_value(*(const double *)data));
}

// The result, or 0 after an error.
static double score(gk_interpreter *lua, gk_value x, const char *name) {
  gk_value arguments[] = {x, gk_string_value(name)}, result;
  if (gk_interpreter_call(lua, "score", arguments, 2, &result, 1) == GK_OK) {
    return result.number.real;
  }
  printf("%s\n%s\n", gk_interpreter_error(lua), gk_interpreter_traceback(lua));
  return 0;
}

static double score_all(gk_interpreter *lua, const gk_tensor *x) {
  double level = 1;
  if (gk_interpreter_register(lua, "gain", gain, &level) != GK_OK ||
      gk_interpreter_run(lua, "scoring", SCRIPT, strlen(SCRIPT)) != GK_OK) {
    fprintf(stderr, "%s\n", gk_interpreter_error(lua));
    return 0;
  }
  double total = score(lua, gk_tensor_value(x), "quiet");
  total += score(lua, gk_boolean_value(true), "a mistake");
  level = 10;
  return total + score(lua, gk_tensor_value(x), "loud");
}

int main(void) {
  gk_context *cx;
  if (gk_context_create(&cx) != GK_OK) return EXIT_FAILURE;
  gk_set_memory_ceiling(cx, 64 << 20);
  gk_interpreter_options options = {
      .lua_memory_limit = 8 << 20, .no_files = true, .no_process = true, .print = log_line};

  gk_interpreter *lua = NULL;
  gk_tensor *x = NULL;
  gk_device device;
  double total = 0;
  if (gk_default_device(cx, &device) != GK_OK || gk_arange(cx, device, GK_F32, 4, &x) != GK_OK) {
    fprintf(stderr, "%s\n", gk_last_error(cx));
  } else if (gk_interpreter_create(cx, &options, &lua) == GK_OK) {
    total = score_all(lua, x);
  }
  printf("total %g\n", total);

  gk_tensor_release(x);
  gk_interpreter_close(lua);
  gk_context_release(cx);
  return total == 66 ? EXIT_SUCCESS : EXIT_FAILURE;
}
