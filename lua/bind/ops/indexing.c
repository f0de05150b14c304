// Joining tensors, picking and placing by index, and sorting.
#include "bind/runtime/protocol.h"
#include "bind/runtime/tensor.h"

enum { CAT, STACK };

static int join(call *c) {
  pad_arguments(c, 2);
  int count;
  const gk_tensor **parts = arg_tensor_list(c, 1, "parts", &count);
  int axis = 0;
  if (c->variant == CAT) axis = arg_axis(c, 2, parts[0]);
  if (c->variant == STACK && !lua_isnil(c->L, 2)) axis = arg_new_axis(c, 2, parts[0]);
  arg_end(c, 2);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, (c->variant == CAT ? gk_cat : gk_stack)(c->cx, parts, count, axis, y, saved));
  return c->results;
}

static int join_backward(call *c) {
  const gk_saved *saved = arg_saved(c, 1);
  const gk_tensor *dy = arg_tensor(c, 2, "dy");
  if (c->variant) arg_end(c, 3);
  int count = gk_saved_grad_count(saved);
  bool into = c->variant && !lua_isnoneornil(c->L, 3);
  if (into && !lua_istable(c->L, 3)) raise_argument(c, 3, "buffers", "a list");
  gk_grad *grads = push_gradient_list(c, count);
  for (int i = 0; into && i < count; i++) {
    lua_rawgeti(c->L, 3, i + 1);
    grads[i] = arg_gradient_request(c, -1);
    lua_pop(c->L, 1);
  }
  lua_createtable(c->L, count, 0);
  int list = lua_gettop(c->L);
  push_gradients(c, saved, &dy, 1, grads);
  for (int i = count; i > 0; i--) lua_rawseti(c->L, list, i);
  lua_settop(c->L, list);
  return 1;
}

enum { GATHER, INDEX_SELECT };

static int pick(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  int axis = arg_axis(c, 2, x);
  const gk_tensor *index = arg_integers(c, 3, "index", gk_tensor_device(x));
  arg_end(c, 3);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, (c->variant == GATHER ? gk_gather : gk_index_select)(c->cx, x, axis, index, y, saved));
  return c->results;
}

static int embedding(call *c) {
  const gk_tensor *weight = arg_tensor(c, 1, "weight");
  const gk_tensor *ids = arg_integers(c, 2, "ids", gk_tensor_device(weight));
  arg_end(c, 2);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_embedding(c->cx, weight, ids, y, saved));
  return c->results;
}

// forward returns values and ctx, as every op's does, and offers the indices as ctx.indices.
static int topk(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  int64_t k = arg_integer(c, 2, "k");
  int axis = lua_isnoneornil(c->L, 3) ? -1 : arg_axis(c, 3, x);
  arg_end(c, 3);
  gk_tensor **values = push_tensor(c);
  gk_tensor **indices = c->saves ? NULL : push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_topk(c->cx, x, k, axis, values, indices, saved));
  return c->results;
}

// The options may stand in the place of an absent axis.
static int sort(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  bool skips_axis = lua_istable(c->L, 2);
  int axis = skips_axis || lua_isnoneornil(c->L, 2) ? -1 : arg_axis(c, 2, x);
  int option = arg_options(c, skips_axis ? 2 : 3, NAMES("descending"));
  bool descending = OR_DEFAULT(arg_boolean, c, option, "descending", false);
  gk_tensor **values = push_tensor(c);
  gk_tensor **indices = c->saves ? NULL : push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_sort(c->cx, x, axis, descending, values, indices, saved));
  return c->results;
}

enum { SCATTER, SCATTER_ADD, INDEX_ADD, INDEX_COPY };

static int place(call *c) {
  gk_tensor *x = arg_tensor(c, 1, c->variant == INDEX_COPY ? "the target" : "x");
  int axis = arg_axis(c, 2, x);
  const gk_tensor *index = arg_integers(c, 3, "index", gk_tensor_device(x));
  bool is_number = c->variant < INDEX_ADD && (lua_isnumber(c->L, 4) || lua_isboolean(c->L, 4));
  gk_operand source = is_number ? gk_number_operand(arg_element(c, 4, "source", gk_tensor_dtype(x)))
                                : gk_tensor_operand(arg_tensor(c, 4, "source"));
  arg_end(c, 4);
  if (c->variant == INDEX_COPY) {
    CORE(c, gk_index_copy(c->cx, x, axis, index, source.tensor));
    lua_settop(c->L, 1);
    return 1;
  }
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  if (c->variant == INDEX_ADD) {
    CORE(c, gk_index_add(c->cx, x, axis, index, source.tensor, y, saved));
  } else {
    CORE(c, (c->variant == SCATTER ? gk_scatter : gk_scatter_add)(c->cx, x, axis, index, source, y,
                                                                  saved));
  }
  return c->results;
}

static int one_hot(call *c) {
  bool is_array = lua_istable(c->L, 1);
  const gk_tensor *ids =
      is_array ? arg_integers(c, 1, "ids", default_device(c)) : arg_tensor(c, 1, "ids");
  bool skips_classes = lua_istable(c->L, 2);
  int64_t classes = skips_classes ? -1 : OR_DEFAULT(arg_integer, c, 2, "classes", -1);
  int option = arg_options(c, skips_classes ? 2 : 3, NAMES("dtype"));
  gk_dtype dtype = OR_DEFAULT(arg_dtype, c, option, "dtype", GK_I64);
  gk_tensor **y = push_tensor(c);
  CORE(c, gk_one_hot(c->cx, ids, classes, dtype, y));
  return 1;
}

static int nonzero(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  arg_end(c, 1);
  gk_tensor **y = push_tensor(c);
  CORE(c, gk_nonzero(c->cx, x, y));
  return 1;
}

void open_indexing(const tables *t) {
  static const binding methods[] = {
      {"gather", pick, GATHER},
      {"index_select", pick, INDEX_SELECT},
      {"topk", topk},
      {"sort", sort},
      {"scatter", place, SCATTER},
      {"scatter_add", place, SCATTER_ADD},
      {"index_add", place, INDEX_ADD},
      {0},
  };
  static const binding others[] = {
      {"cat", join, CAT}, {"stack", join, STACK}, {"embedding", embedding}, {0}};
  static const binding without_backward[] = {{"one_hot", one_hot}, {"nonzero", nonzero}, {0}};
  static const binding in_place[] = {{"index_copy_", place, INDEX_COPY}, {0}};
  static const binding listed[][2] = {{{"cat", join_backward, 0}, {"cat", join_backward, 1}},
                                      {{"stack", join_backward, 0}, {"stack", join_backward, 1}}};
  add_ops(t->L, t->module, methods);
  add_ops(t->L, t->module, others);
  add_functions(t->L, t->module, without_backward);
  add_functions(t->L, t->methods, methods);
  add_functions(t->L, t->methods, without_backward);
  add_functions(t->L, t->methods, in_place);
  replace_backward(t->L, t->module, listed[CAT]);
  replace_backward(t->L, t->module, listed[STACK]);
}
