// GEMMs: gk.matmul, and the grouped gk.gmm and gk.group_gemm.
#include "bind/ops/routing.h"
#include "bind/runtime/protocol.h"

static int matmul(call *c) {
  const gk_tensor *a = arg_tensor(c, 1, "a"), *b = arg_tensor(c, 2, "b");
  int first = arg_options(c, 3, NAMES("trans_a", "trans_b", "tf32", "bias", "fp8"));
  gk_matmul_options options = {.trans_a = OR_DEFAULT(arg_boolean, c, first, "trans_a", false),
                               .trans_b = OR_DEFAULT(arg_boolean, c, first + 1, "trans_b", false),
                               .tf32 = OR_DEFAULT(arg_boolean, c, first + 2, "tf32", false),
                               .bias = arg_optional_tensor(c, first + 3, "bias"),
                               .fp8 = OR_DEFAULT(arg_boolean, c, first + 4, "fp8", false)};
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_matmul(c->cx, a, b, &options, y, saved));
  return c->results;
}

static const char *const ACTIVATIONS[] = {"relu", "sigmoid", "silu", "gelu", NULL};

static gk_activation arg_activation(call *c, int index, const char *name) {
  return (gk_activation)(GK_ACT_RELU + arg_choice(c, index, name, ACTIVATIONS));
}

// Pushes room for `count` items, which lives as long as the call.
static void *push_array(call *c, size_t count, size_t item_size) {
  return lua_newuserdatauv(c->L, count * item_size, 0);
}

static gk_sizes arg_sizes(call *c, int index) {
  lua_State *L = c->L;
  if (to_handle(L, index, &GROUPS_HANDLE))
    return (gk_sizes){.groups = arg_groups(c, index, "sizes")};
  if (to_handle(L, index, &TENSOR_HANDLE))
    return (gk_sizes){.tensor = arg_tensor(c, index, "sizes")};
  if (!lua_istable(L, index)) {
    raise_argument(c, index, "sizes", "an array, an integer tensor or groups");
  }
  size_t count = array_length(c, index, "sizes");
  int64_t *array = push_array(c, count, sizeof *array);
  for (size_t i = 0; i < count; i++) {
    lua_rawgeti(L, index, (lua_Integer)i + 1);
    array[i] = arg_integer(c, -1, "each of sizes");
    lua_pop(L, 1);
  }
  return (gk_sizes){.array = array, .count = (int64_t)count};
}

static int gmm(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x"), *w = arg_tensor(c, 2, "w");
  int at = arg_options(c, 4, NAMES("trans_b", "bias", "act", "fp8", "tf32"));
  gk_sizes sizes = arg_sizes(c, 3);
  gk_gmm_options options = {OR_DEFAULT(arg_boolean, c, at, "trans_b", false),
                            arg_optional_tensor(c, at + 1, "bias"),
                            OR_DEFAULT(arg_activation, c, at + 2, "act", GK_ACT_NONE),
                            OR_DEFAULT(arg_boolean, c, at + 3, "fp8", false),
                            OR_DEFAULT(arg_boolean, c, at + 4, "tf32", false)};
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_gmm(c->cx, x, w, sizes, &options, y, saved));
  return c->results;
}

// ---- group_gemm, whose arguments, results and gradients are lists ----

enum { PROBLEM_PARTS = 3 };

// Entry `part` of the list at `list`, or NULL if it is nil and `optional`. `owner` is for messages.
static gk_tensor *list_tensor(call *c, int list, int part, bool optional, const char *name,
                              int owner) {
  bool is_nil = lua_rawgeti(c->L, list, part) == LUA_TNIL;
  const handle *h = to_handle(c->L, -1, &TENSOR_HANDLE);
  gk_tensor *t = h && !h->freed ? h->tensor : NULL;
  if (!t && !(is_nil && optional)) {
    raise_error(c, "%s must be a tensor, got %s, in problem %d", name, describe(c->L, -1), owner);
  }
  lua_pop(c->L, 1);
  return t;
}

static int arg_list_length(call *c, int index, const char *name, const char *expected) {
  if (!lua_istable(c->L, index)) raise_argument(c, index, name, expected);
  lua_Integer count = (lua_Integer)lua_rawlen(c->L, index);
  if (count > GK_MAX_PROBLEMS) {
    raise_error(c, "%s has %I entries; the most is %d", name, count, GK_MAX_PROBLEMS);
  }
  return (int)count;
}

static gk_problem arg_problem(call *c, int list, int number) {
  if (lua_rawgeti(c->L, list, number) != LUA_TTABLE) {
    raise_error(c, "problem %d must be {a, b} or {a, b, bias}, got %s", number, describe(c->L, -1));
  }
  const char *key = push_stray_key(c->L, -1, PROBLEM_PARTS);
  if (key) {
    raise_error(c, "problem %d must be {a, b} or {a, b, bias}, but has the key %s", number, key);
  }
  gk_problem p = {list_tensor(c, -1, 1, false, "a", number),
                  list_tensor(c, -1, 2, false, "b", number),
                  list_tensor(c, -1, 3, true, "bias", number)};
  lua_pop(c->L, 1);
  return p;
}

// Replaces the `count` values on top of the stack by an array of them.
static void pack_list(lua_State *L, int count) {
  lua_createtable(L, count, 0);
  lua_insert(L, -count - 1);
  for (int i = count; i >= 1; i--) lua_rawseti(L, -i - 1, i);
}

static int group_gemm(call *c) {
  lua_State *L = c->L;
  int count = arg_list_length(c, 1, "problems", "a list of {a, b, bias}");
  array_length(c, 1, "problems");
  int at = arg_options(c, 2, NAMES("act", "concat", "tf32"));
  gk_group_gemm_options options = {OR_DEFAULT(arg_activation, c, at, "act", GK_ACT_NONE),
                                   OR_DEFAULT(arg_boolean, c, at + 1, "concat", false),
                                   OR_DEFAULT(arg_boolean, c, at + 2, "tf32", false)};
  gk_problem *problems = push_array(c, (size_t)count, sizeof *problems);
  for (int i = 0; i < count; i++) problems[i] = arg_problem(c, 1, i + 1);

  int results = options.concat ? 1 : count;
  gk_tensor **y = push_array(c, (size_t)results, sizeof(gk_tensor *));
  int first = lua_gettop(L) + 1;
  for (int i = 0; i < results; i++) y[i] = *push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_group_gemm(c->cx, problems, count, &options, y, saved));
  for (int i = 0; i < results; i++) ((handle *)lua_touserdata(L, first + i))->tensor = y[i];
  if (options.concat) return c->results;

  if (saved) lua_insert(L, first);
  pack_list(L, count);
  if (saved) lua_insert(L, first);
  return saved ? 2 : 1;
}

// backward_into's third argument has the form of the gradients, with a request in each place.
static void read_buffers(call *c, int list, int problems, gk_grad *grads) {
  lua_State *L = c->L;
  arg_list_length(c, list, "buffers", "a list of {da, db, dbias}");
  for (int number = 1; number <= problems; number++, grads += PROBLEM_PARTS) {
    int type = lua_rawgeti(L, list, number);
    if (type != LUA_TNIL && type != LUA_TTABLE) raise_argument(c, -1, "each of buffers", "a table");
    for (int part = 0; part < PROBLEM_PARTS && type == LUA_TTABLE; part++) {
      lua_rawgeti(L, -1, part + 1);
      grads[part] = arg_gradient_request(c, -1);
      lua_pop(L, 1);
    }
    lua_pop(L, 1);
  }
}

static int group_gemm_backward(call *c) {
  lua_State *L = c->L;
  const gk_saved *saved = arg_saved(c, 1);
  if (c->variant) arg_end(c, 3);
  lua_settop(L, 3);
  bool listed = !to_handle(L, 2, &TENSOR_HANDLE);
  int results = listed ? arg_list_length(c, 2, "dy", "a tensor or a list of tensors") : 1;
  const gk_tensor **dy = push_array(c, (size_t)results, sizeof(gk_tensor *));
  for (int i = 0; i < results; i++) {
    dy[i] = listed ? list_tensor(c, 2, i + 1, false, "dy", i + 1) : arg_tensor(c, 2, "dy");
  }
  int count = gk_saved_grad_count(saved), problems = count / PROBLEM_PARTS;
  gk_grad *grads = push_gradient_list(c, count);
  if (c->variant && !lua_isnil(L, 3)) read_buffers(c, 3, problems, grads);

  lua_createtable(L, problems, 0);
  int list = lua_gettop(L);
  push_gradients(c, saved, dy, results, grads);
  for (int number = problems; number >= 1; number--) {
    pack_list(L, PROBLEM_PARTS);
    lua_rawseti(L, list, number);
  }
  return 1;
}

void open_gemm(const tables *t) {
  static const binding methods[] = {{"matmul", matmul}, {0}};
  static const binding ops[] = {{"gmm", gmm}, {"group_gemm", group_gemm}, {0}};
  static const binding listed[2] = {{"group_gemm", group_gemm_backward, 0},
                                    {"group_gemm", group_gemm_backward, 1}};
  add_ops(t->L, t->module, methods);
  add_functions(t->L, t->methods, methods);
  add_ops(t->L, t->module, ops);
  replace_backward(t->L, t->module, listed);
  add_choices(t, "activations", ACTIVATIONS);
}
