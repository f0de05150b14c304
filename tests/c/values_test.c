// Tables, layouts, sparse tensors and handles, on their way between a host and the interpreter.
#include <math.h>

#include "interpreter.h"

#define NIL ((gk_value){0})

static gk_value item(gk_value array, size_t i) {
  assert_int_equal(array.kind, GK_VALUE_ARRAY);
  assert_in_range(i + 1, 1, array.length);
  return array.object.items[i];
}

static void tables_come_with_their_contents(void **state) {
  gk_interpreter *lua = start(*state, (gk_interpreter_options){0});
  gk_value t = eval(lua,
                    "{b = {}, ab = {7, 'x'}, a = {1, nil, 3}, [true] = 0, [2.5] = 0, [-1] = 0,"
                    " [2^53] = 0, [(1 << 53) + 1] = 0, f = print, o = setmetatable({1}, {})}");
  assert_int_equal(t.kind, GK_VALUE_TABLE);
  assert_int_equal(t.length, 10);
  const gk_field *fields = t.object.fields;
  assert_integer(fields[0].key, -1);
  assert_true(fields[1].key.number.real == 2.5);
  assert_integer(fields[3].key, (1LL << 53) + 1);
  for (int i = 0; i < 5; i++)
    assert_text(fields[4 + i].key, (const char *[]){"a", "ab", "b", "f", "o"}[i]);
  assert_int_equal(fields[9].key.kind, GK_VALUE_BOOLEAN);
  assert_int_equal(gk_value_field(t, "a").kind, GK_VALUE_TABLE);
  assert_text(item(gk_value_field(t, "ab"), 1), "x");
  assert_true(gk_value_field(t, "b").kind == GK_VALUE_ARRAY && gk_value_field(t, "b").length == 0);
  assert_int_equal(gk_value_field(t, "f").kind, GK_VALUE_HANDLE);
  assert_int_equal(gk_value_field(t, "o").kind, GK_VALUE_HANDLE);
  assert_int_equal(gk_value_field(t, "absent").kind, GK_VALUE_NIL);
  assert_int_equal(gk_value_field(gk_value_field(t, "ab"), "x").kind, GK_VALUE_NIL);

  RUNS("kept = {1} function is_kept(t) return t == kept end");
  assert_true(CALL("is_kept", eval(lua, "kept")).boolean);
  assert_false(CALL("is_kept", ARRAY(gk_integer_value(1))).boolean);
  assert_integer(CALL("rawget", ARRAY(NIL, gk_integer_value(5)), gk_integer_value(2)), 5);
  gk_interpreter_close(lua);
}

static int depth_of(gk_value value) {
  int depth = 0;
  for (; value.kind == GK_VALUE_ARRAY; depth++) value = value.length > 0 ? item(value, 0) : NIL;
  return depth;
}

static void cycles_repeats_and_depth_are_bounded(void **state) {
  gk_interpreter *lua = start(*state, (gk_interpreter_options){.lua_memory_limit = 4 << 20});
  gk_value cycle = eval(lua, "local t = {} t[1] = {t} return t"), inner = item(item(cycle, 0), 0);
  assert_int_equal(inner.kind, GK_VALUE_HANDLE);
  assert_true(CALL("rawequal", cycle, inner).boolean);

  gk_value tree = eval(lua, "local t = {} for _ = 1, 60 do t = {t, t} end return t");
  assert_int_equal(depth_of(tree), 61);
  assert_ptr_equal(item(tree, 0).object.items, item(tree, 1).object.items);

  RUNS("chain = {{}} for i = 2, 1000 do chain[i] = {chain[i - 1]} end");
  assert_int_equal(depth_of(eval(lua, "chain[1000]")), GK_MAX_VALUE_DEPTH);
  gk_value chain = eval(lua, "chain");  // each link is first met near the top
  for (size_t i = 0; i < chain.length; i++)
    assert_in_range(depth_of(item(chain, i)), 1, GK_MAX_VALUE_DEPTH - 1);
  assert_int_equal(depth_of(item(chain, GK_MAX_VALUE_DEPTH - 2)), GK_MAX_VALUE_DEPTH - 1);

  RUNS("big = {} for i = 1, 1 << 17 do big[i] = i end function get() return big end");
  gk_value big;
  RAISES(gk_interpreter_call(lua, "get", NULL, 0, &big, 1), GK_ERROR_MEMORY, "out of memory");
  SUCCEEDS(gk_interpreter_call(lua, "get", NULL, 0, NULL, 0));
  RUNS("return big");
  gk_interpreter_close(lua);
}

static void layouts_sparse_tensors_and_ctxs_cross(void **state) {
  gk_context *cx = *state;
  gk_interpreter *lua = start(cx, (gk_interpreter_options){0});
  gk_layout *layout;
  OK(gk_layout_causal(cx, (gk_layout_shape){1, 4, 4, 2}, 0, &layout));
  gk_value s = CALL("gk.sparse.from_dense", eval(lua, "gk.ones{4, 4}"), gk_layout_value(layout));
  assert_int_equal(s.kind, GK_VALUE_SPARSE);
  RUNS("function parts(t) return {t.s:layout(), t.s:to_dense():sum():item()} end");
  s = eval(lua, "gk.sparse.from_dense(gk.ones{4, 4}, gk.layout.causal{rows = 4, block = 2})");
  gk_value parts = CALL("parts", TABLE(FIELD("s", gk_sparse_value(s.sparse))));
  assert_true(gk_layout_equal(item(parts, 0).layout, layout) && item(parts, 1).number.real == 10);
  gk_layout_release(layout);

  gk_tensor *x = new_floats(cx, CPU, SHAPE(2), FLOATS(-1, 2));
  gk_value input = gk_tensor_value(x), results[2];
  SUCCEEDS(gk_interpreter_call(lua, "gk.neg.forward", &input, 1, results, 2));
  assert_int_equal(results[1].kind, GK_VALUE_HANDLE);
  gk_handle *ctx = gk_handle_retain(results[1].object.handle);
  SUCCEEDS(gk_interpreter_collect(lua));
  assert_floats(cx, CALL("gk.neg.backward", gk_handle_value(ctx), input).tensor, FLOATS(1, -2));
  gk_handle_release(ctx);
  RELEASE(x);
  SUCCEEDS(gk_interpreter_collect(lua));
  assert_int_equal(gk_live_bytes(cx), 0);

  assert_int_equal(item(eval(lua, "local t <close> = gk.ones{1} return {t}"), 0).kind,
                   GK_VALUE_HANDLE);
  gk_interpreter_close(lua);
}

static void a_hosts_mistakes_are_named(void **state) {
  gk_context *cx = *state, *other;
  OK(gk_context_spawn(cx, &other));
  gk_interpreter *lua = start(cx, (gk_interpreter_options){0});
  gk_interpreter *stranger = start(other, (gk_interpreter_options){0});
  gk_value foreign = eval(stranger,
                          "local l, t = gk.layout.causal{rows = 2, block = 2}, gk.ones{2, 2}\n"
                          "return {t, l, gk.sparse.from_dense(t, l), print}");
  gk_value one = gk_integer_value(1), endless = gk_array_value(&endless, 1);
  const struct {
    gk_value value;
    const char *message;
  } cases[] = {
      {endless, "argument 2 of print nests tables more than 64 deep"},
      {TABLE({NIL, one}), "argument 2 of print, at [field 1], has a nil key"},
      {ARRAY(one, TABLE({gk_real_value(NAN), one})), "at [2][field 1], has a NaN key"},
      {gk_array_value(NULL, 1), "argument 2 of print has NULL items"},
      {gk_array_value(&one, (size_t)1 << 40), "has the length 1099511627776"},
      {TABLE(FIELD("a", TABLE({one, gk_table_value(NULL, 1)}))), "at .a[1], has NULL fields"},
      {gk_layout_value(NULL), "is a NULL layout"},
      {gk_sparse_value(NULL), "is a NULL sparse tensor"},
      {gk_handle_value(NULL), "is a NULL handle"},
      {{.kind = 99}, "has the unknown kind 99"},
      {ARRAY(item(foreign, 0)), "at [1], belongs to another context"},
      {item(foreign, 1), "belongs to another context"},
      {item(foreign, 2), "belongs to another context"},
      {item(foreign, 3), "argument 2 of print has a handle of another interpreter"},
      {foreign, "has a handle of another interpreter"},
  };
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
    gk_value arguments[] = {one, cases[i].value};
    RAISES(gk_interpreter_call(lua, "print", arguments, 2, NULL, 0), GK_ERROR_ARGUMENT,
           cases[i].message);
  }
  gk_value nest[GK_MAX_VALUE_DEPTH + 1] = {gk_array_value(NULL, 0)};
  for (int i = 1; i <= GK_MAX_VALUE_DEPTH; i++) nest[i] = gk_array_value(&nest[i - 1], 1);
  assert_int_equal(depth_of(CALL("assert", nest[GK_MAX_VALUE_DEPTH - 1])), GK_MAX_VALUE_DEPTH);
  RAISES(gk_interpreter_call(lua, "assert", &nest[GK_MAX_VALUE_DEPTH], 1, NULL, 0),
         GK_ERROR_ARGUMENT, "64 deep");
  gk_interpreter_close(stranger);
  gk_interpreter_close(lua);
  gk_context_release(other);
}

// ---- Host functions ----

// Returns its arguments, of which a table is a new one.
static gk_status echo(gk_host_call *call, const gk_value *arguments, int count, void *data) {
  gk_status status = GK_OK;
  for (int i = 0; i < count && status == GK_OK; i++) {
    gk_value copy = arguments[i];
    if (copy.kind == GK_VALUE_ARRAY || copy.kind == GK_VALUE_TABLE) copy.object.handle = NULL;
    status = gk_host_return(call, copy);
  }
  return status;
}

static gk_status keep(gk_host_call *call, const gk_value *arguments, int count, void *kept) {
  *(gk_handle **)kept = gk_handle_retain(arguments[0].object.handle);
  return GK_OK;
}

static void host_functions_take_and_give_the_same(void **state) {
  gk_interpreter *lua = start(*state, (gk_interpreter_options){.lua_memory_limit = 2 << 20});
  gk_handle *callback;
  SUCCEEDS(gk_interpreter_register(lua, "echo", echo, NULL));
  SUCCEEDS(gk_interpreter_register(lua, "keep", keep, &callback));
  RUNS(
      "local t = {a = {}, f = print} local u, f = echo(t, print)\n"
      "assert(u ~= t and u.a == t.a and u.f == print and f == print)\n"
      "keep(function(x) return x + 1 end)");
  // If borrowed handles piled up, even after errors, the memory would run out.
  RUNS(
      "local freed = gk.ones{1} freed:free()\n"
      "for _ = 1, 50000 do echo({{}}) assert(not pcall(echo, {{}}, freed)) end");
  SUCCEEDS(gk_interpreter_collect(lua));
  gk_value one = gk_integer_value(1), two;
  SUCCEEDS(gk_interpreter_invoke(lua, gk_handle_value(callback), NULL, &one, 1, &two, 1));
  assert_integer(two, 2);
  RUNS("last = setmetatable({}, {__gc = function() echo({{}}, print) end})");
  gk_interpreter_close(lua);
  gk_handle_release(gk_handle_retain(callback));
  gk_handle_release(callback);
}

static void contents_outlive_changes_to_their_table(void **state) {
  gk_context *cx = *state;
  gk_interpreter *lua = start(cx, (gk_interpreter_options){0});
  SUCCEEDS(gk_interpreter_register(lua, "echo", echo, NULL));
  // A finalizer that is always due empties the tables while they are being converted.
  RUNS(
      "collectgarbage('generational', 1) victims = {}\n"
      "local function arm() setmetatable({}, {__gc = function()\n"
      "  for _, t in ipairs(victims) do t[1], t[2] = nil end\n"
      "  arm() end}) end\n"
      "arm()\n"
      "local cut = 0\n"
      "for _ = 1, 20 do\n"
      "  local all = {}\n"
      "  for i = 1, 2000 do all[i] = {('x'):rep(50) .. i, gk.ones{1}} end\n"
      "  victims = all\n"
      "  local copies = {echo(table.unpack(all))}\n"
      "  victims = {}\n"
      "  for i, copy in ipairs(copies) do\n"
      "    assert(not copy[1] or copy[1] == ('x'):rep(50) .. i and copy[2]:item() == 1)\n"
      "    cut = cut + (copy[1] and not all[i][1] and 1 or 0)\n"
      "  end\n"
      "end\n"
      "assert(cut > 0, 'no table was emptied during a call')");
  gk_interpreter_close(lua);
}

// ---- Random values ----

typedef struct {
  unsigned seed;
  gk_value places[4096];
  size_t used;
  gk_value objects;  // an array of those that are not made here
} generator;

static gk_value random_value(generator *g, int depth) {
  static const char bytes[] = "a\0\xFF%s.long enough not to be one of Lua's short strings";
  int r = rand_r(&g->seed) / 16, kind = rand_r(&g->seed) / 16 % (depth < 4 ? 9 : 5);
  if (kind == 0) return gk_boolean_value(r % 2);
  if (kind == 1) return gk_integer_value((int64_t)((uint64_t)r << r % 60));
  if (kind == 2) return gk_real_value(r / 4.0);
  if (kind == 3) return (gk_value){GK_VALUE_STRING, .string = bytes, (size_t)r % sizeof bytes};
  if (kind == 4) return item(g->objects, (size_t)r % g->objects.length);
  bool is_array = kind < 7;
  size_t length = (size_t)r % 4 + !is_array, places = is_array ? length : 2 * length;
  gk_value *contents = g->places + g->used;
  g->used += places;
  for (size_t i = 0; i < places; i++) {
    // Keys ascend, and make no array.
    gk_value key = i == 0 ? gk_integer_value(-r) : (gk_value){GK_VALUE_STRING, .string = bytes, i};
    contents[i] = is_array || i % 2 ? random_value(g, depth + 1) : key;
  }
  return is_array ? gk_array_value(contents, length) : gk_table_value((gk_field *)contents, length);
}

static void assert_same(gk_value a, gk_value b) {
  assert_int_equal(a.kind, b.kind);
  assert_int_equal(a.length, b.length);
  if (a.kind == GK_VALUE_BOOLEAN) assert_int_equal(a.boolean, b.boolean);
  if (a.kind == GK_VALUE_NUMBER && a.number.is_integer) assert_integer(b, a.number.integer);
  if (a.kind == GK_VALUE_NUMBER && !a.number.is_integer) {
    assert_true(!b.number.is_integer && a.number.real == b.number.real);
  }
  if (a.kind == GK_VALUE_STRING)
    assert_true(!memcmp(a.string, b.string, a.length) && !b.string[b.length]);
  if (a.kind == GK_VALUE_TENSOR) assert_ptr_equal(a.tensor, b.tensor);
  if (a.kind == GK_VALUE_LAYOUT) assert_ptr_equal(a.layout, b.layout);
  if (a.kind == GK_VALUE_SPARSE) assert_ptr_equal(a.sparse, b.sparse);
  for (size_t i = 0; a.kind == GK_VALUE_ARRAY && i < a.length; i++)
    assert_same(item(a, i), item(b, i));
  for (size_t i = 0; a.kind == GK_VALUE_TABLE && i < a.length; i++) {
    assert_same(a.object.fields[i].key, b.object.fields[i].key);
    assert_same(a.object.fields[i].value, b.object.fields[i].value);
  }
}

static const char OBJECTS[] =
    "function pass(...) return ... end\n"
    "local l, t = gk.layout.causal{rows = 2, block = 2}, gk.ones{2, 2}\n"
    "return {t, l, gk.sparse.from_dense(t, l), print}";

static void random_values_make_the_round_trip(void **state) {
  gk_context *cx = *state;
  gk_interpreter *lua = start(cx, (gk_interpreter_options){0});
  static generator g = {.seed = 1};
  OK(gk_value_share(cx, eval(lua, OBJECTS), &g.objects));
  for (int turn = 0; turn < 2000; turn++) {
    g.used = 0;
    gk_value sent = random_value(&g, 0), back = CALL("pass", sent), copy;
    assert_same(sent, back);
    OK(gk_value_share(cx, back, &copy));
    if (turn % 50 == 0) SUCCEEDS(gk_interpreter_collect(lua));
    assert_same(sent, copy);
    assert_same(sent, CALL("pass", copy));
    gk_value_release(&copy);
  }
  gk_value_release(&g.objects);
  gk_interpreter_close(lua);
}

// The script's ballast leaves a little more room each time. The fixture and the sanitizers look for
// leaks.
static void any_conversion_may_run_out_of_memory(void **state) {
  gk_context *cx = *state;
  gk_interpreter *lua = start(cx, (gk_interpreter_options){.lua_memory_limit = 1 << 20});
  static generator g = {.seed = 2};
  OK(gk_value_share(cx, eval(lua, OBJECTS), &g.objects));
  SUCCEEDS(gk_interpreter_register(lua, "echo", echo, NULL));
  RUNS(
      "ballast = {} for i = 1, 2000 do ballast[i] = {} end\n"
      "function fill() while true do rest = {rest} end end\n"
      "function unload() ballast[#ballast] = nil end\n"
      "function raise(t) error(echo(t)) end");
  gk_value items[12], sent, back;
  for (int i = 0; i < 12; i++) items[i] = random_value(&g, 2);
  sent = TABLE(FIELD("items", gk_array_value(items, 12)), FIELD("message", gk_string_value("no")));
  RAISES(gk_interpreter_call(lua, "fill", NULL, 0, NULL, 0), GK_ERROR_MEMORY, "out of memory");
  int failures = 0;
  for (; gk_interpreter_call(lua, "pass", &sent, 1, &back, 1) != GK_OK; failures++) {
    assert_contains(gk_interpreter_error(lua), "memory");
    gk_interpreter_call(lua, "unload", NULL, 0, NULL, 0);
    assert_in_range(failures, 0, 1000);
  }
  assert_same(sent, back);
  assert_true(failures > 20);
  for (failures = 0; gk_interpreter_error_value(lua).kind != GK_VALUE_TABLE; failures++) {
    gk_interpreter_call(lua, "unload", NULL, 0, NULL, 0);
    assert_int_not_equal(gk_interpreter_call(lua, "raise", &sent, 1, NULL, 0), GK_OK);
    if (strcmp(gk_interpreter_error(lua), "no") != 0)
      assert_contains(gk_interpreter_error(lua), "memory");
    assert_in_range(failures, 0, 1000);
  }
  assert_same(sent, gk_interpreter_error_value(lua));
  gk_value_release(&g.objects);
  gk_interpreter_close(lua);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      CONTEXT_TEST(tables_come_with_their_contents),
      CONTEXT_TEST(cycles_repeats_and_depth_are_bounded),
      CONTEXT_TEST(layouts_sparse_tensors_and_ctxs_cross),
      CONTEXT_TEST(a_hosts_mistakes_are_named),
      CONTEXT_TEST(host_functions_take_and_give_the_same),
      CONTEXT_TEST(contents_outlive_changes_to_their_table),
      CONTEXT_TEST(random_values_make_the_round_trip),
      CONTEXT_TEST(any_conversion_may_run_out_of_memory),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
