// Contexts for other threads, and the tensors and values that they share.
#include "interpreter.h"

static gk_context *spawn(gk_context *cx) {
  gk_context *child;
  OK(gk_context_spawn(cx, &child));
  return child;
}

// Releases the context.
static int64_t first_draw(gk_context *cx) {
  gk_interpreter *lua = start(cx, (gk_interpreter_options){0});
  int64_t drawn = eval(lua, "gk.randint(1 << 62, {}):item()").number.integer;
  gk_interpreter_close(lua);
  gk_context_release(cx);
  return drawn;
}

static void spawned_contexts_draw_their_own_numbers(void **state) {
  gk_context *cx = *state;
  int64_t drawn[3][4];
  for (int run = 0; run < 3; run++) {
    OK(gk_seed(cx, run / 2));
    gk_context *child = spawn(cx);
    drawn[run][0] = first_draw(spawn(child));
    drawn[run][1] = first_draw(child);
    drawn[run][2] = first_draw(spawn(cx));
    drawn[run][3] = first_draw(gk_context_retain(cx));
  }
  assert_memory_equal(drawn[0], drawn[1], sizeof drawn[0]);
  for (int i = 4; i < 12; i++) {
    for (int j = 4; j < i; j++) assert_int_not_equal(drawn[i / 4][i % 4], drawn[j / 4][j % 4]);
  }
}

static void a_spawned_context_has_its_parents_ceiling(void **state) {
  gk_set_memory_ceiling(*state, 1 << 16);
  gk_context *cx = spawn(*state);
  gk_tensor *t;
  FAILS(gk_empty(cx, CPU, GK_U8, SHAPE(1 << 17), &t), GK_ERROR_MEMORY, "out of memory");
  gk_context_release(cx);
}

static void a_shared_tensor_is_read_only_on_both_sides(void **state) {
  gk_context *cx = *state, *guest = spawn(cx);
  gk_tensor *own = new_floats(cx, CPU, SHAPE(2, 2), FLOATS(1, 2, 3, 4)), *column, *share;
  OK(gk_select(cx, own, 1, 1, &column));
  FAILS(gk_tensor_share(cx, own, &share), GK_ERROR_ARGUMENT, "already in this context");
  FAILS(gk_tensor_share(cx, NULL, &share), GK_ERROR_ARGUMENT, "is missing");
  assert_int_equal(gk_tensor_share(guest, column, &share), GK_OK);
  assert_ptr_equal(gk_tensor_data(share), gk_tensor_data(column));
  assert_floats(guest, share, FLOATS(2, 4));
  assert_int_equal(gk_fill(guest, share, gk_real(0)), GK_ERROR_ARGUMENT);
  assert_contains(gk_last_error(guest), "is read-only");
  FAILS(gk_fill(cx, own, gk_real(0)), GK_ERROR_ARGUMENT, "while another context shares it");
  FAILS(gk_tensor_write(cx, column, FLOATS(0, 0)), GK_ERROR_ARGUMENT, "shares it");
  FAILS(gk_unary(cx, GK_NEG, own, &own, NULL), GK_ERROR_ARGUMENT, "shares it");
  RELEASE(share);
  OK(gk_tensor_write(cx, column, FLOATS(0, 0)));
  assert_floats(cx, own, FLOATS(1, 0, 3, 0));
  RELEASE(own, column);
  gk_context_release(guest);
}

static void a_share_outlives_its_owner(void **state) {
  gk_context *cx = *state, *owner = spawn(cx), *middle = spawn(cx);
  gk_tensor *own = new_floats(owner, CPU, SHAPE(2), FLOATS(1, 2)), *first, *second;
  assert_int_equal(gk_tensor_share(middle, own, &first), GK_OK);
  OK(gk_tensor_share(cx, first, &second));
  RELEASE(own, first);
  gk_context_release(owner);
  gk_context_release(middle);
  assert_floats(cx, second, FLOATS(1, 2));
  RELEASE(second);
}

static const char MODELS[] =
    "config = {model_type = 'llama', vocab_size = 32, hidden_size = 32, intermediate_size = 32,\n"
    "  num_hidden_layers = 2, num_attention_heads = 2, tie_word_embeddings = true}\n"
    "function make(format)\n"
    "  model = gk.models.new(config, {quantize = format}) return model:state()\n"
    "end\n"
    "function adopt(state)\n"
    "  model = gk.nn.skip_init(gk.models.new, config) model:load_state(state, {assign = true})\n"
    "end\n"
    "function score()\n"
    "  local ids = model:generate({{1, 2, 3}}, {max_tokens = 8, seed = 1, stop = {}})\n"
    "  return (model(ids) ^ 2):sum():item()\n"
    "end";

static void models_run_on_shared_weights(void **state) {
  gk_value formats[] = {{0}, gk_string_value("fp8"), gk_string_value("mxfp4")}, weights;
  gk_context *cx = *state;
  for (int i = 0; i < 3; i++) {
    gk_context *owners = spawn(cx);
    gk_interpreter *owner = start(owners, (gk_interpreter_options){0});
    gk_interpreter *lua = start(cx, (gk_interpreter_options){0});
    assert_int_equal(run(owner, MODELS), GK_OK);
    RUNS(MODELS);
    OK(gk_value_share(cx, call_with(owner, "make", ARRAY(formats[i])), &weights));
    assert_null(weights.object.handle);
    gk_tensor *up = gk_value_field(weights, "blocks.1.mlp.up.weight").tensor;
    assert_int_equal(gk_dtype_is_quantized(gk_tensor_dtype(up)), i > 0);
    CALL("adopt", weights);
    SUCCEEDS(gk_interpreter_collect(lua));
    assert_int_equal(gk_live_bytes(cx), 0);  // nothing was copied
    double wanted = eval(owner, "score()").number.real;
    assert_int_equal(run(owner, "model:load_state(gk.models.new(config):state())"),
                     GK_ERROR_SCRIPT);
    assert_contains(gk_interpreter_error(owner), "shares it");
    gk_interpreter_close(owner);
    gk_context_release(owners);
    gk_value_release(&weights);
    assert_int_equal(weights.kind, GK_VALUE_NIL);
    RAISES(run(lua, "model:load_state(gk.models.new(config):state())"), GK_ERROR_SCRIPT,
           "read-only");
    RAISES(run(lua, "local w = model.blocks[1].mlp.up.weight w:copy_(w:clone())"), GK_ERROR_SCRIPT,
           "read-only");
    assert_true(wanted > 0 && eval(lua, "score()").number.real == wanted);
    gk_interpreter_close(lua);
  }
}

static void what_cannot_be_shared_is_refused(void **state) {
  gk_context *cx = *state, *other = spawn(cx);
  gk_interpreter *lua = start(other, (gk_interpreter_options){0});
  RUNS(
      "t, l = gk.ones{2, 2}, gk.layout.causal{rows = 2, block = 2}\n"
      "function tree(depth, leaf) for _ = 1, depth do leaf = {leaf, leaf} end return leaf end");
  static const char *const cases[][2] = {
      {"l", "share: the value is a layout of another context"},
      {"{t, gk.sparse.from_dense(t, l)}", "share: an item is a sparse tensor of another context"},
      {"{t, {f = print}}", "an item is a handle of another context"},
      {"tree(60, t)", "the value holds more than 16777216 values"},
      {"tree(10, ('x'):rep(1 << 20))", "the value has more than 1073741824 bytes of strings"},
  };
  gk_value share, endless = gk_array_value(&endless, 1);
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
    FAILS(gk_value_share(cx, eval(lua, cases[i][0]), &share), GK_ERROR_ARGUMENT, cases[i][1]);
    assert_int_equal(share.kind, GK_VALUE_NIL);
  }
  FAILS(gk_value_share(cx, endless, &share), GK_ERROR_ARGUMENT, "more than 64 deep");
  FAILS(gk_value_share(cx, ARRAY(gk_tensor_value(NULL)), &share), GK_ERROR_ARGUMENT, "NULL tensor");
  RUNS("t:fill_(0)");  // so no share of it is left
  gk_interpreter_close(lua);
  gk_context_release(other);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      CONTEXT_TEST(spawned_contexts_draw_their_own_numbers),
      CONTEXT_TEST(a_spawned_context_has_its_parents_ceiling),
      CONTEXT_TEST(a_shared_tensor_is_read_only_on_both_sides),
      CONTEXT_TEST(a_share_outlives_its_owner),
      CONTEXT_TEST(models_run_on_shared_weights),
      CONTEXT_TEST(what_cannot_be_shared_is_refused),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
