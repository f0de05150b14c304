// What a host can have the interpreter run: paths, expressions, and scripts with modules beside
// them; and the errors that come back.
#include <ftw.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "interpreter.h"

static void functions_are_found_by_their_paths(void **state) {
  gk_interpreter *lua = start(*state, (gk_interpreter_options){0});
  RUNS(
      "M = {n = 10, inner = {n = 20}, predict = function(x) return x + 1 end}\n"
      "function M:add(x) return self.n + x end M.inner.add, M.shadowed = M.add, M.predict\n"
      "_G['M.shadowed'] = function() return 0 end\n"
      "setmetatable(_G, {__index = function(_, name) assert(name == 'N', 'no such global') end})");
  gk_value one = gk_integer_value(1), result;
  assert_integer(CALL("M.predict", one), 2);
  assert_integer(CALL("M:add", one), 11);
  assert_integer(CALL("M.inner:add", one), 21);
  assert_integer(CALL("M.shadowed", one), 0);
  static const char *const wrong[][2] = {
      {"N.predict", "the global \"N\" must be a table, got nil"},
      {"M.n.x", "the global \"M.n\" must be a table, got 10"},
      {"M.absent", "the global \"M.absent\" must be a function, got nil"},
      {"M:n", "the global \"M:n\" must be a function, got 10"},
      {"M..predict", "the path must be"},
      {"M.", "got \"M.\""},
      {".M", "got \".M\""},
      {":add", "got \":add\""},
      {"M:inner.add", "got \"M:inner.add\""},
  };
  for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
    RAISES(gk_interpreter_call(lua, wrong[i][0], NULL, 0, NULL, 0), GK_ERROR_ARGUMENT, wrong[i][1]);
  }

  gk_value m = gk_handle_value(gk_handle_retain(eval(lua, "M").object.handle));
  SUCCEEDS(gk_interpreter_invoke(lua, m, "predict", &one, 1, &result, 1));
  assert_integer(result, 2);
  SUCCEEDS(gk_interpreter_invoke(lua, m, ":add", &one, 1, &result, 1));
  assert_integer(result, 11);
  SUCCEEDS(gk_interpreter_invoke(lua, eval(lua, "gk.ones{3}"), ":numel", NULL, 0, &result, 1));
  assert_integer(result, 3);
  RAISES(gk_interpreter_invoke(lua, m, NULL, NULL, 0, &result, 1), GK_ERROR_ARGUMENT,
         "target must be a function, got a table");
  assert_int_equal(result.kind, GK_VALUE_NIL);
  RAISES(gk_interpreter_invoke(lua, m, "n", NULL, 0, NULL, 0), GK_ERROR_ARGUMENT,
         "the target's \"n\" must be a function, got 10");
  RAISES(gk_interpreter_invoke(lua, one, ":f", NULL, 0, NULL, 0), GK_ERROR_ARGUMENT,
         "target must be a table, got 1");
  RAISES(gk_interpreter_invoke(lua, gk_handle_value(NULL), "f", NULL, 0, NULL, 0),
         GK_ERROR_ARGUMENT, "target is a NULL handle");
  gk_handle_release(m.object.handle);
  gk_interpreter_close(lua);
}

static void eval_takes_expressions_and_scripts(void **state) {
  gk_interpreter *lua = start(*state, (gk_interpreter_options){.no_bytecode = true});
  assert_integer(eval(lua, "\xEF\xBB\xBF#!/bin/gk\r\n1 + 2 -- three"), 3);
  assert_integer(eval(lua, "local x = 4 return x, 5"), 4);
  assert_int_equal(eval(lua, "x = 1").kind, GK_VALUE_NIL);
  assert_integer(eval(lua, "(function() x = x + 1 return x end)()"), 2);
  gk_value result, code = eval(lua, "string.dump(function() end)");
  RAISES(gk_interpreter_eval(lua, "code", code.string, code.length, &result), GK_ERROR_SCRIPT,
         "binary chunk");
  RAISES(gk_interpreter_eval(lua, "test", "#!\nx =", 6, &result), GK_ERROR_SCRIPT,
         "test:2: unexpected symbol");
  RAISES(gk_interpreter_eval(lua, "test", "1", 1, NULL), GK_ERROR_ARGUMENT, "result is missing");
  RAISES(gk_interpreter_eval_file(lua, "absent.lua", &result), GK_ERROR_FILE, "absent.lua");
  RUNS("local t <close> = gk.ones{1} return t");  // which is not converted
  gk_interpreter_close(lua);
}

static void error_tables_come_whole(void **state) {
  gk_context *cx = *state;
  gk_interpreter *lua = start(cx, (gk_interpreter_options){.lua_memory_limit = 4 << 20});
  RAISES(run(lua, "error{message = '100% bad', code = 7, at = {gk.ones{1}}}"), GK_ERROR_SCRIPT,
         "100% bad");
  gk_value error = gk_interpreter_error_value(lua);
  assert_contains(gk_interpreter_traceback(lua), "test:1");
  assert_integer(gk_value_field(error, "code"), 7);
  assert_floats(cx, gk_value_field(error, "at").object.items[0].tensor, FLOATS(1));
  assert_integer(CALL("rawget", error, gk_string_value("code")), 7);
  assert_int_equal(gk_interpreter_error_value(lua).kind, GK_VALUE_NIL);

  RUNS(
      "function raise(f) error(setmetatable({code = 8, message = 'field'}, {__tostring = f})) end");
  RAISES(run(lua, "raise(function() return 'method' end)"), GK_ERROR_SCRIPT, "method");
  assert_integer(gk_value_field(gk_interpreter_error_value(lua), "code"), 8);
  RAISES(run(lua, "raise(function() error('worse') end)"), GK_ERROR_SCRIPT, "worse");
  assert_integer(gk_value_field(gk_interpreter_error_value(lua), "code"), 8);
  RAISES(run(lua, "error{message = 1}"), GK_ERROR_SCRIPT, "raised a table");
  RAISES(run(lua, "error(9)"), GK_ERROR_SCRIPT, "9");
  assert_integer(gk_interpreter_error_value(lua), 9);
  RAISES(run(lua, "error('text', 0)"), GK_ERROR_SCRIPT, "text");
  assert_text(gk_interpreter_error_value(lua), "text");
  RAISES(gk_interpreter_call(lua, "absent", NULL, 0, NULL, 0), GK_ERROR_ARGUMENT, "absent");
  assert_int_equal(gk_interpreter_error_value(lua).kind, GK_VALUE_NIL);

  RAISES(run(lua, "local e = {message = 'huge'} for i = 1, 1 << 16 do e[i] = i end error(e)"),
         GK_ERROR_SCRIPT, "huge");
  assert_int_equal(gk_interpreter_error_value(lua).kind, GK_VALUE_NIL);
  gk_interpreter_close(lua);
}

static void layout_patterns_and_models_are_reached_from_c(void **state) {
  gk_context *cx = *state;
  gk_interpreter *lua = start(cx, (gk_interpreter_options){.no_files = true});
  gk_value eight = gk_integer_value(8), two = gk_integer_value(2), one = gk_integer_value(1);
  gk_value pattern =
      CALL("gk.layout.longformer", TABLE(FIELD("rows", eight), FIELD("radius", two),
                                         FIELD("global", ARRAY(one)), FIELD("block", two)));
  assert_int_equal(pattern.kind, GK_VALUE_LAYOUT);
  assert_true(gk_layout_has(pattern.layout, 0, 7, 0) && !gk_layout_has(pattern.layout, 0, 7, 3));

  gk_value config = TABLE(FIELD("model_type", gk_string_value("llama")), FIELD("vocab_size", eight),
                          FIELD("hidden_size", eight), FIELD("intermediate_size", eight),
                          FIELD("num_hidden_layers", two), FIELD("num_attention_heads", two));
  gk_value model = gk_handle_value(gk_handle_retain(CALL("gk.models.new", config).object.handle));
  gk_value arguments[] = {ARRAY(ARRAY(one, two)),
                          TABLE(FIELD("max_tokens", one), FIELD("temperature", gk_real_value(0)),
                                FIELD("stop", gk_array_value(NULL, 0)))};
  gk_value logits, ids;
  float scores[2][8];
  SUCCEEDS(gk_interpreter_invoke(lua, model, NULL, arguments, 1, &logits, 1));
  OK(gk_tensor_read(cx, logits.tensor, scores, sizeof scores));
  int best = 0;
  for (int id = 1; id < 8; id++) best = scores[1][id] > scores[1][best] ? id : best;
  SUCCEEDS(gk_interpreter_invoke(lua, model, ":generate", arguments, 2, &ids, 1));
  assert_int_equal(ids.object.items[0].length, 1);
  assert_integer(ids.object.items[0].object.items[0], best);
  gk_handle_release(model.object.handle);
  gk_interpreter_close(lua);
}

// ---- Modules beside a script ----

static const char *const FILES[][2] = {
    {"main.lua",
     "return {first = require 'first', late = function(name) return require(name) end}"},
    {"first.lua", "return require 'lib'"},
    {"lib/init.lua",
     "return {near = require 'near', late = function(name) return require(name) end}"},
    {"lib/near.lua", "return 'inner'"},
    {"near.lua", "return 'outer'"},
    {"lib/far.lua", "return select(2, ...)"},
    {"second.lua", "return 2"},
    {"preloaded.lua", "return 'beside'"},
    {"broken.lua", "x ="},
    {"binary.lua", "\33Lua"},
};

static char folder[64];

static const char *inside(const char *name) {
  static char path[128];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  return path;
}

static int write_files(void **state) {
  snprintf(folder, sizeof folder, "/tmp/gk ?;%%s.XXXXXX");
  if (!mkdtemp(folder) || mkdir(inside("lib"), 0700) != 0) return 1;
  for (size_t i = 0; i < sizeof FILES / sizeof *FILES; i++) {
    FILE *file = fopen(inside(FILES[i][0]), "w");
    if (!file) return 1;
    fputs(FILES[i][1], file);
    fclose(file);
  }
  return open_context(state);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
  return remove(path);
}

static int remove_files(void **state) {
  return nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS) | close_context(state);
}

static gk_status require_late(gk_interpreter *lua, const char *name) {
  return gk_interpreter_call(lua, "M.late", (gk_value[]){gk_string_value(name)}, 1, NULL, 0);
}

static void scripts_require_files_beside_them(void **state) {
  gk_interpreter *lua = start(
      *state, (gk_interpreter_options){.no_process = true, .no_bytecode = true, .no_debug = true});
  gk_value module;
  RUNS("function keep(module) M = module end function package.preload.preloaded() return 1 end");
  SUCCEEDS(gk_interpreter_eval_file(lua, inside("main.lua"), &module));
  assert_text(gk_value_field(gk_value_field(module, "first"), "near"), "inner");
  CALL("keep", module);
  assert_integer(CALL("M.late", gk_string_value("second")), 2);
  assert_text(CALL("M.first.late", gk_string_value("lib.far")), inside("lib/far.lua"));
  assert_integer(CALL("M.late", gk_string_value("preloaded")), 1);
  RAISES(require_late(lua, "absent"), GK_ERROR_SCRIPT, inside("absent/init.lua"));
  RAISES(require_late(lua, "broken"), GK_ERROR_SCRIPT, "error loading module 'broken' from file");
  RAISES(require_late(lua, "binary"), GK_ERROR_SCRIPT, "attempt to load a binary chunk");
  RAISES(run(lua, "require 'main'"), GK_ERROR_SCRIPT, "module 'main' not found");
  gk_interpreter_close(lua);

  lua = start(*state, (gk_interpreter_options){.no_files = true});
  RAISES(gk_interpreter_run_file(lua, inside("main.lua")), GK_ERROR_SCRIPT,
         "module 'first' not found");
  gk_interpreter_close(lua);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      CONTEXT_TEST(functions_are_found_by_their_paths),
      CONTEXT_TEST(eval_takes_expressions_and_scripts),
      CONTEXT_TEST(error_tables_come_whole),
      CONTEXT_TEST(layout_patterns_and_models_are_reached_from_c),
      cmocka_unit_test_setup_teardown(scripts_require_files_beside_them, write_files, remove_files),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
