// Many contexts on many threads, and cancelling across them. It is meant for the sanitizers too.
#include <dlpack/dlpack.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "interpreter.h"

#define THREADS 6
#define ROUNDS 20
#define SLOTS 7

// ---- Any order. Each thread swaps what it has made for what another has left, and frees that.
// ----

typedef struct {
  gk_interpreter *lua;
  gk_context *cx;
  gk_tensor *tensor;
  DLManagedTensor *exported;
} leftover;

static _Atomic(leftover *) slots[SLOTS];
static atomic_int loans, failures;

static void dispose(leftover *left) {
  if (!left) return;
  gk_interpreter_close(left->lua);
  gk_context_release(left->cx);
  gk_tensor_release(left->tensor);
  if (left->exported) left->exported->deleter(left->exported);
  free(left);
}

static void leave(leftover left, unsigned *seed) {
  leftover *copy = malloc(sizeof *copy);
  if (copy) *copy = left;
  dispose(atomic_exchange(&slots[rand_r(seed) % SLOTS], copy));
}

static void end_loan(void *data) {
  free(data);
  loans--;
}

static const char WORK[] =
    "gk.set_device('cpu')\n"
    "function work(x)\n"
    "  local y = gk.gmm(x + 1, gk.ones{2, 4, 4}, {1, 3})\n"
    "  assert(y:sum():item() == 64 and gk.layout.causal{rows = 8, cols = 8, block = 8})\n"
    "  return y\n"
    "end";

static bool work(gk_context *cx, gk_interpreter *lua, unsigned *seed) {
  float *data = calloc(16, sizeof *data);
  gk_buffer buffer = {data, CPU, GK_F32, SHAPE(4, 4), .release = end_loan, .owner = data};
  gk_tensor *x;
  loans++;
  if (gk_tensor_from_buffer(cx, &buffer, &x) != GK_OK) return false;
  gk_value argument = gk_tensor_value(x), y;
  bool ok = gk_interpreter_run(lua, "work", WORK, strlen(WORK)) == GK_OK;
  for (int turn = 0; ok && turn < 3; turn++) {
    DLManagedTensor *exported = NULL;
    ok = gk_interpreter_call(lua, "work", &argument, 1, &y, 1) == GK_OK &&
         gk_tensor_to_dlpack(cx, y.tensor, &exported) == GK_OK;
    leave((leftover){.exported = exported}, seed);
    ok = ok && gk_interpreter_collect(lua) == GK_OK;
  }
  leave((leftover){.tensor = x}, seed);
  return ok;
}

static void *make_and_swap(void *seed) {
  for (int round = 0; round < ROUNDS; round++) {
    gk_context *cx = NULL;
    gk_interpreter *lua = NULL;
    failures += gk_context_create(&cx) != GK_OK || gk_interpreter_create(cx, NULL, &lua) != GK_OK ||
                !work(cx, lua, seed);
    leave((leftover){.cx = cx}, seed);
    leave((leftover){.lua = lua}, seed);
  }
  return NULL;
}

static void contexts_come_and_go_in_any_order(void **state) {
  pthread_t threads[THREADS];
  unsigned seeds[THREADS];
  for (int i = 0; i < THREADS; i++) {
    seeds[i] = (unsigned)i;
    assert_int_equal(pthread_create(&threads[i], NULL, make_and_swap, &seeds[i]), 0);
  }
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  for (int i = 0; i < SLOTS; i++) dispose(slots[i]);
  assert_int_equal(failures, 0);
  assert_int_equal(loans, 0);
}

// ---- Handles and shares ----

#define HANDLES 500

static void *release_handles(void *list) {
  for (int i = 0; i < HANDLES; i++) gk_handle_release(((gk_handle **)list)[i]);
  return NULL;
}

// Every thread has a reference to every handle, and the interpreter works or closes meanwhile.
static void handles_are_released_on_any_thread(void **state) {
  for (int round = 0; round < 4; round++) {
    gk_interpreter *lua = start(*state, (gk_interpreter_options){0});
    RUNS(
        "alive = setmetatable({}, {__mode = 'k'})\n"
        "function new() local t = {} alive[t] = true return t end");
    gk_handle *list[HANDLES];
    for (int i = 0; i < HANDLES; i++) {
      list[i] = eval(lua, "new()").object.handle;
      for (int thread = 0; thread < THREADS; thread++) gk_handle_retain(list[i]);
    }
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
      assert_int_equal(pthread_create(&threads[i], NULL, release_handles, list), 0);
    }
    for (int i = 0; i < 20 * round; i++) eval(lua, "new()");
    bool closes_early = round % 2 == 0;
    if (closes_early) gk_interpreter_close(lua);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    if (closes_early) continue;
    SUCCEEDS(gk_interpreter_collect(lua));
    RUNS("assert(not next(alive))");
    gk_interpreter_close(lua);
  }
}

static void *use_shares(void *weights) {
  static const char source[] = "function(weights) return weights.w:sum():item() end";
  for (int round = 0; round < ROUNDS; round++) {
    gk_context *cx = NULL;
    gk_interpreter *lua = NULL;
    gk_value share = {0}, function, sum;
    failures += gk_context_create(&cx) != GK_OK || gk_interpreter_create(cx, NULL, &lua) != GK_OK ||
                gk_value_share(cx, *(gk_value *)weights, &share) != GK_OK ||
                gk_interpreter_eval(lua, "sum", source, strlen(source), &function) != GK_OK ||
                gk_interpreter_invoke(lua, function, NULL, &share, 1, &sum, 1) != GK_OK ||
                sum.number.real != 64;
    gk_context_release(cx);
    gk_value_release(&share);
    gk_interpreter_close(lua);
  }
  return NULL;
}

static void threads_share_one_value_while_its_owner_works(void **state) {
  gk_context *cx = *state;
  gk_interpreter *lua = start(cx, (gk_interpreter_options){0});
  gk_value weights;
  OK(gk_value_share(cx, eval(lua, "w = gk.ones{8, 8} return {w = w}"), &weights));
  pthread_t threads[THREADS];
  for (int i = 0; i < THREADS; i++) {
    assert_int_equal(pthread_create(&threads[i], NULL, use_shares, &weights), 0);
  }
  RUNS("for _ = 1, 1000 do assert((w + w):sum():item() == 128) end");
  gk_interpreter_close(lua);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  gk_value_release(&weights);
  assert_int_equal(failures, 0);
}

// ---- Cancelling ----

static atomic_bool has_started;

static gk_status note_start(gk_host_call *call, const gk_value *arguments, int count, void *data) {
  has_started = true;
  return GK_OK;
}

static void *cancel_once_started(void *lua) {
  while (!atomic_exchange(&has_started, false)) sched_yield();
  failures += !gk_interpreter_cancel(lua);
  return NULL;
}

static void cancelling_stops_every_loop(void **state) {
  static const char *const loops[] = {
      "spin()",
      "while true do pcall(spin) end",
      "while true do xpcall(spin, spin) end",
      "while true do xpcall(error, spin) end",
      "while true do coroutine.resume(coroutine.create(spin)) end",
      "while true do coroutine.resume(made_earlier) end",
      "function f(n) while true do pcall(coroutine.wrap(n > 0 and f or spin), n - 1) end end f(30)",
      "spin_twice()",
      "coroutine.wrap(spin_twice)()",
      "co = coroutine.create(spin_twice) coroutine.resume(co)",
      "assert(select(2, coroutine.close(co)) == 'the script was cancelled') spin()",
      "gk.scope(function() local x = gk.ones{4} started() while true do x = -x end end)",
  };
  gk_interpreter *lua;
  gk_interpreter_options options = {.cancellable = true};
  assert_int_equal(gk_interpreter_create(*state, &options, &lua), GK_OK);
  assert_int_equal(gk_interpreter_register(lua, "started", note_start, NULL), GK_OK);
  assert_int_equal(run(lua,
                       "function spin() started() while true do end end "
                       "function spin_twice() local _ <close> = stubborn spin() end\n"
                       "stubborn = setmetatable({}, {__close = spin})\n"
                       "made_earlier = coroutine.create(spin)"),
                   GK_OK);
  for (size_t i = 0; i < sizeof loops / sizeof *loops; i++) {
    pthread_t watchdog;
    assert_int_equal(pthread_create(&watchdog, NULL, cancel_once_started, lua), 0);
    assert_int_equal(run(lua, loops[i]), GK_ERROR_CANCELLED);
    pthread_join(watchdog, NULL);
    assert_string_equal(gk_interpreter_error(lua), "the script was cancelled");
    assert_non_null(strstr(gk_interpreter_traceback(lua), "test:1"));
    assert_false(gk_interpreter_cancel(lua));
    assert_int_equal(run(lua, "assert(gk.scope(gk.ones, {2}):sum():item() == 2)"), GK_OK);
  }
  assert_int_equal(failures, 0);
  gk_interpreter_close(lua);
}

static gk_status cancel_now(gk_host_call *call, const gk_value *arguments, int count, void *lua) {
  gk_interpreter_cancel(lua);
  return GK_OK;
}

static void cancelling_leaves_no_layer_running(void **state) {
  static const char *const stops[] = {
      "gk.nn.Sequential{gk.nn.Linear(2, 2), Stop()}(gk.ones{1, 2})",
      "gk.nn.skip_init(function() cancel() return Stop() end)",
      "gk.profile(function() cancel() print() end)",
      "gk.models.new{model_type = 'llama', vocab_size = 8, hidden_size = 8, intermediate_size = "
      "8,\n"
      "  num_hidden_layers = 1, num_attention_heads = 2}:generate({{1}}, {on_token = cancel, stop "
      "= {}})",
  };
  gk_interpreter *lua = start(*state, (gk_interpreter_options){.cancellable = true});
  SUCCEEDS(gk_interpreter_register(lua, "cancel", cancel_now, lua));
  RUNS(
      "Stop = gk.nn.Module:extend('Stop') function Stop:forward(x) cancel() return -x end\n"
      "function train()\n"
      "  local net = gk.nn.Sequential{gk.nn.Linear(2, 2), gk.relu}\n"
      "  local y, ctx = net:forward(gk.ones{1, 2}) net:backward(ctx, y)\n"
      "  gk.exp.backward(select(2, gk.exp.forward(y)), y)\n"
      "end");
  for (size_t i = 0; i < sizeof stops / sizeof *stops; i++) {
    RAISES(run(lua, stops[i]), GK_ERROR_CANCELLED, "cancelled");
    assert_int_equal(gk_live_bytes(*state), 0);
    RUNS("gk.profile(train)");
  }
  gk_interpreter_close(lua);
}

static void cancelling_a_recomputation_returns_to_the_present(void **state) {
  static const char *const stops[] = {"go()", "coroutine.wrap(go)()"};
  gk_interpreter *lua = start(*state, (gk_interpreter_options){.cancellable = true});
  SUCCEEDS(gk_interpreter_register(lua, "cancel", cancel_now, lua));
  RUNS(
      "inner = gk.nn.Module:extend('Stop')() inner:add_buffer('count', gk.zeros{})\n"
      "function inner:forward(x) if ctx then cancel() end self.count:add_(1) return -x end\n"
      "inner.training = true layer = gk.nn.Recompute(inner)\n"
      "y, ctx = layer:forward(gk.ones{1}) layer:eval()\n"
      "gk.rand{9} position = gk.rng_state():totable()[2]\n"
      "function go() layer:backward(ctx, y) end");
  for (size_t i = 0; i < sizeof stops / sizeof *stops; i++) {
    RAISES(run(lua, stops[i]), GK_ERROR_CANCELLED, "cancelled");
    RUNS("assert(inner.count:item() == 1 and inner.training == false)");
    RUNS("assert(gk.rng_state():totable()[2] == position)");
  }
  gk_interpreter_close(lua);
}

static void cancellable_coroutines_work_as_usual(void **state) {
  gk_interpreter *lua;
  gk_interpreter_options options = {.cancellable = true};
  assert_int_equal(gk_interpreter_create(*state, &options, &lua), GK_OK);
  const char *source =
      "local closed = 0\n"
      "local guard = setmetatable({}, {__close = function() closed = closed + 1 end})\n"
      "local function body(f, a) local _ <close> = guard return f(coroutine.yield(a + 1)) end\n"
      "local sound, failing = coroutine.wrap(body), coroutine.wrap(body)\n"
      "assert(sound(math.modf, 1) == 2 and select(2, sound(2.5)) == 0.5)\n"
      "assert(failing(error, 2) == 3 and select(2, pcall(failing, guard)) == guard)\n"
      "local co = coroutine.create(body)\n"
      "assert(coroutine.resume(co, error, 1) and coroutine.close(co) and closed == 3)";
  if (run(lua, source) != GK_OK) fail_msg("%s", gk_interpreter_error(lua));
  gk_interpreter_close(lua);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(contexts_come_and_go_in_any_order),
      CONTEXT_TEST(handles_are_released_on_any_thread),
      CONTEXT_TEST(threads_share_one_value_while_its_owner_works),
      CONTEXT_TEST(cancelling_stops_every_loop),
      CONTEXT_TEST(cancelling_leaves_no_layer_running),
      CONTEXT_TEST(cancelling_a_recomputation_returns_to_the_present),
      CONTEXT_TEST(cancellable_coroutines_work_as_usual),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
