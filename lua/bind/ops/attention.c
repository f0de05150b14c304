// gk.attention, gk.selected_attention, gk.paged_attention and gk.merge_attention.
#include "bind/ops/rotary.h"
#include "bind/runtime/protocol.h"
#include "bind/runtime/sparse.h"

static gk_attention_per arg_per(call *c, int index, const char *name) {
  return (gk_attention_per)arg_choice(c, index, name, NAMES("head", "batch", "kv_head"));
}

// In the core, a 0 stands for no cap. In Lua, nil does.
static double arg_softcap(call *c, int index, const char *name) {
  double softcap = arg_number(c, index, name);
  if (softcap == 0) raise_argument(c, index, name, "positive");
  return softcap;
}

static gk_attention_options arg_attention_options(call *c, int index) {
  enum { SCALE, BIAS, PER, SOFTCAP, SINKS, RELATIVE_BIAS, RELATIVE_FIRST };
  int at = arg_options(
      c, index,
      NAMES("scale", "bias", "per", "softcap", "sinks", "relative_bias", "relative_first"));
  return (gk_attention_options){
      .has_scale = !lua_isnil(c->L, at + SCALE),
      .scale = OR_DEFAULT(arg_number, c, at + SCALE, "scale", 0),
      .bias = arg_optional_sparse(c, at + BIAS, "bias"),
      .per = OR_DEFAULT(arg_per, c, at + PER, "per", GK_PER_HEAD),
      .softcap = OR_DEFAULT(arg_softcap, c, at + SOFTCAP, "softcap", 0),
      .sinks = arg_optional_tensor(c, at + SINKS, "sinks"),
      .relative_bias = arg_optional_tensor(c, at + RELATIVE_BIAS, "relative_bias"),
      .has_relative_first = !lua_isnil(c->L, at + RELATIVE_FIRST),
      .relative_first = OR_DEFAULT(arg_integer, c, at + RELATIVE_FIRST, "relative_first", 0),
  };
}

static int attention(call *c) {
  const gk_tensor *q = arg_tensor(c, 1, "q"), *k = arg_tensor(c, 2, "k");
  const gk_tensor *v = arg_tensor(c, 3, "v");
  const gk_layout *layout = OR_DEFAULT(arg_layout, c, 4, "layout", NULL);
  gk_attention_options options = arg_attention_options(c, 5);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_attention(c->cx, q, k, v, layout, &options, y, saved));
  return c->results;
}

// backward_into takes a request for each gradient that attention can have, whatever its options.
static int attention_backward(call *c) {
  enum { MOST_GRADIENTS = 6 };
  return usual_backward(c, arg_saved(c, 1), MOST_GRADIENTS);
}

// In the core, a 0 stands for the default block.
static int64_t arg_block(call *c, int index, const char *name) {
  int64_t block = arg_integer(c, index, name);
  if (block == 0) raise_argument(c, index, name, "a power of two from 16 to 128");
  return block;
}

static int selected_attention(call *c) {
  enum { BLOCK, CAUSAL, SCALE };
  const gk_tensor *q = arg_tensor(c, 1, "q"), *k = arg_tensor(c, 2, "k");
  const gk_tensor *v = arg_tensor(c, 3, "v"), *indices = arg_tensor(c, 4, "indices");
  int at = arg_options(c, 5, NAMES("block", "causal", "scale"));
  gk_selected_attention_options options = {
      .block = OR_DEFAULT(arg_block, c, at + BLOCK, "block", 0),
      .not_causal = !OR_DEFAULT(arg_boolean, c, at + CAUSAL, "causal", true),
      .has_scale = !lua_isnil(c->L, at + SCALE),
      .scale = OR_DEFAULT(arg_number, c, at + SCALE, "scale", 0),
  };
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_selected_attention(c->cx, q, k, v, indices, &options, y, saved));
  return c->results;
}

// In the core, a 0 stands for no window.
static int64_t arg_window(call *c, int index, const char *name) {
  int64_t window = arg_integer(c, index, name);
  if (window == 0) raise_argument(c, index, name, "at least 1");
  return window;
}

static gk_attention_per arg_per_head(call *c, int index, const char *name) {
  return arg_choice(c, index, name, NAMES("head", "kv_head")) ? GK_PER_KV_HEAD : GK_PER_HEAD;
}

static gk_paged_attention_options arg_paged_options(call *c, int index) {
  enum {
    K,
    V,
    Q_NORM,
    K_NORM,
    EPS,
    ROTARY,
    SCALE,
    SOFTCAP,
    SINKS,
    WINDOW,
    LAYOUT,
    PER,
    BLOCKS,
    BLOCK
  };
  int at = arg_options(c, index,
                       NAMES("k", "v", "q_norm", "k_norm", "eps", "rotary", "scale", "softcap",
                             "sinks", "window", "layout", "per", "blocks", "block"));
  gk_rotary_options rotary;
  bool rotates = arg_rotation(c, at + ROTARY, &rotary);
  return (gk_paged_attention_options){
      .k = arg_optional_tensor(c, at + K, "k"),
      .v = arg_optional_tensor(c, at + V, "v"),
      .q_norm = arg_optional_tensor(c, at + Q_NORM, "q_norm"),
      .k_norm = arg_optional_tensor(c, at + K_NORM, "k_norm"),
      .has_eps = !lua_isnil(c->L, at + EPS),
      .eps = OR_DEFAULT(arg_number, c, at + EPS, "eps", 0),
      .rotary = rotates,
      .rotary_base = rotary.base,
      .rotary_features = rotary.features,
      .rotary_interleaved = rotary.interleaved,
      .rotary_frequencies = rotary.frequencies,
      .rotary_scale = rotary.scale,
      .has_scale = !lua_isnil(c->L, at + SCALE),
      .scale = OR_DEFAULT(arg_number, c, at + SCALE, "scale", 0),
      .softcap = OR_DEFAULT(arg_softcap, c, at + SOFTCAP, "softcap", 0),
      .sinks = arg_optional_tensor(c, at + SINKS, "sinks"),
      .window = OR_DEFAULT(arg_window, c, at + WINDOW, "window", 0),
      .layout = OR_DEFAULT(arg_layout, c, at + LAYOUT, "layout", NULL),
      .per = OR_DEFAULT(arg_per_head, c, at + PER, "per", GK_PER_HEAD),
      .blocks = arg_optional_tensor(c, at + BLOCKS, "blocks"),
      .block = OR_DEFAULT(arg_block, c, at + BLOCK, "block", 0),
  };
}

static int paged_attention(call *c) {
  const gk_tensor *q = arg_tensor(c, 1, "q");
  gk_tensor *keys = arg_tensor(c, 2, "keys"), *values = arg_tensor(c, 3, "values");
  const gk_tensor *pages = arg_integers(c, 4, "pages", gk_tensor_device(q));
  const gk_tensor *lengths = arg_integers(c, 5, "lengths", gk_tensor_device(q));
  gk_paged_attention_options options = arg_paged_options(c, 6);
  gk_tensor **y = push_tensor(c);
  CORE(c, gk_paged_attention(c->cx, q, keys, values, pages, lengths, &options, y));
  return 1;
}

static int merge_attention(call *c) {
  int count, lse_count;
  pad_arguments(c, 2);
  arg_end(c, 2);
  const gk_tensor **ys = arg_tensor_list(c, 1, "ys", &count);
  const gk_tensor **lses = arg_tensor_list(c, 2, "lses", &lse_count);
  if (lse_count != count) raise_error(c, "ys holds %d tensors, but lses %d", count, lse_count);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_merge_attention(c->cx, ys, lses, count, y, saved));
  return c->results;
}

// A list with a request for each gradient; or nil or false for them all.
static void arg_requests(call *c, int index, const char *name, gk_grad *grads, int count) {
  bool is_list = lua_toboolean(c->L, index);
  if (is_list && !lua_istable(c->L, index)) raise_argument(c, index, name, "a list");
  for (int i = 0; i < count; i++) {
    if (is_list) lua_rawgeti(c->L, index, i + 1);
    grads[i] = arg_gradient_request(c, is_list ? -1 : index);
    if (is_list) lua_pop(c->L, 1);
  }
}

// Gives two lists, and as backward_into takes two.
static int merge_backward(call *c) {
  lua_State *L = c->L;
  const gk_saved *saved = arg_saved(c, 1);
  if (c->variant) arg_end(c, 4);
  lua_settop(L, 4);
  int dy_count = 1, count = gk_saved_grad_count(saved) / 2;
  const gk_tensor *dy = lua_istable(L, 2) ? NULL : arg_tensor(c, 2, "dy");
  const gk_tensor **all_dy = dy ? &dy : arg_tensor_list(c, 2, "dy", &dy_count);
  gk_grad *grads = push_gradient_list(c, 2 * count);
  if (c->variant) {
    arg_requests(c, 3, "the buffers for ys", grads, count);
    arg_requests(c, 4, "the buffers for lses", grads + count, count);
  }
  lua_createtable(L, count, 0);
  lua_createtable(L, count, 0);
  int lists = lua_gettop(L) - 1;
  push_gradients(c, saved, all_dy, dy_count, grads);
  for (int i = 2 * count - 1; i >= 0; i--) lua_rawseti(L, lists + i / count, i % count + 1);
  return 2;
}

void open_attention(const tables *t) {
  static const binding ops[] = {{"attention", attention},
                                {"selected_attention", selected_attention},
                                {"merge_attention", merge_attention},
                                {0}};
  static const binding own[2] = {{"attention", attention_backward, 0},
                                 {"attention", attention_backward, 1}};
  static const binding listed[2] = {{"merge_attention", merge_backward, 0},
                                    {"merge_attention", merge_backward, 1}};
  static const binding functions[] = {{"paged_attention", paged_attention}, {0}};
  add_ops(t->L, t->module, ops);
  add_functions(t->L, t->module, functions);
  replace_backward(t->L, t->module, own);
  replace_backward(t->L, t->module, listed);
}
