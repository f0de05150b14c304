// Routing: rows sorted into groups, and the steps of an expert layer around its GEMMs.
#include "bind/ops/routing.h"

#include <string.h>

// ---- gk.groups and its objects, gk.group and gk.ungroup ----

// The sizes that printing shows.
#define SHOWN_SIZES 16

static void release_groups(void *object) {
  gk_groups_release(object);
}

const handle_kind GROUPS_HANDLE = {"gk.Groups", "groups object", release_groups, "groups"};

const gk_groups *arg_groups(call *c, int index, const char *name) {
  if (!to_handle(c->L, index, &GROUPS_HANDLE)) {
    raise_argument(c, index, name, "the result of gk.groups");
  }
  return arg_object(c, index, name, &GROUPS_HANDLE);
}

static int new_groups(call *c) {
  const gk_tensor *ids = to_handle(c->L, 1, &TENSOR_HANDLE)
                             ? arg_tensor(c, 1, "ids")
                             : arg_integers(c, 1, "ids", default_device(c));
  int64_t count = arg_integer(c, 2, "n_groups");
  arg_end(c, 2);
  handle *h = push_handle(c, &GROUPS_HANDLE);
  gk_groups *groups = NULL;
  CORE(c, gk_groups_create(c->cx, ids, count, &groups));
  h->object = groups;
  return c->results;
}

static int index_groups(call *c) {
  static const binding free_binding = {"free", free_self, 0};
  static const struct {
    const char *name;
    const gk_tensor *(*get)(const gk_groups *groups);
  } fields[] = {{"sizes", gk_groups_sizes}, {"order", gk_groups_order}, {"ids", gk_groups_ids}};

  const char *key = lua_type(c->L, 2) == LUA_TSTRING ? lua_tostring(c->L, 2) : "";
  if (strcmp(key, "free") == 0) {
    push_binding(c->L, &free_binding);
    return 1;
  }
  for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) {
    if (strcmp(key, fields[i].name) != 0) continue;
    gk_tensor **field = push_tensor(c);
    *field = gk_tensor_retain(fields[i].get(arg_groups(c, 1, "it")));
    return 1;
  }
  return 0;
}

static int refuse_assignment(call *c) {
  raise_error(c, "cannot set %s: groups are immutable", describe(c->L, 2));
}

// Reads the first sizes and returns their number: none while a graph is being recorded.
static int read_first_sizes(call *c, const gk_tensor *sizes, int32_t values[SHOWN_SIZES]) {
  int64_t count = gk_tensor_numel(sizes) < SHOWN_SIZES ? gk_tensor_numel(sizes) : SHOWN_SIZES;
  gk_tensor **first = push_tensor(c);
  CORE(c, gk_narrow(c->cx, sizes, 0, 0, count, first));
  gk_status status = gk_tensor_read(c->cx, *first, values, (size_t)count * sizeof *values);
  if (status != GK_OK && status != GK_ERROR_CAPTURE) raise_core_error(c);
  return status == GK_OK ? (int)count : 0;
}

static void add_counted(luaL_Buffer *text, lua_Integer count, const char *noun) {
  lua_pushfstring(text->L, "%I %s%s", count, noun, count == 1 ? "" : "s");
  luaL_addvalue(text);
}

// "groups: 5 rows in 2 groups on cpu, sizes {2, 3}"
static int groups_text(call *c) {
  const handle *h = to_handle(c->L, 1, &GROUPS_HANDLE);
  if (!h || h->freed || !h->object) {
    lua_pushliteral(c->L, "groups (freed)");
    return 1;
  }
  const gk_tensor *sizes = gk_groups_sizes(h->object);
  int32_t values[SHOWN_SIZES];
  int shown = read_first_sizes(c, sizes, values);
  luaL_Buffer text;
  luaL_buffinit(c->L, &text);
  luaL_addstring(&text, "groups: ");
  add_counted(&text, gk_tensor_numel(gk_groups_order(h->object)), "row");
  luaL_addstring(&text, " in ");
  add_counted(&text, gk_tensor_numel(sizes), "group");
  luaL_addstring(&text, " on ");
  luaL_addstring(&text, gk_device_name(gk_tensor_device(sizes)));
  for (int i = 0; i < shown; i++) {
    lua_pushfstring(c->L, "%s%d", i == 0 ? ", sizes {" : ", ", (int)values[i]);
    luaL_addvalue(&text);
  }
  if (shown > 0) luaL_addstring(&text, shown < gk_tensor_numel(sizes) ? ", ...}" : "}");
  luaL_pushresult(&text);
  return 1;
}

enum { GROUP, UNGROUP };

static int reorder(call *c) {
  const gk_tensor *in = arg_tensor(c, 1, c->variant == GROUP ? "x" : "y");
  const gk_groups *groups = arg_groups(c, 2, "groups");
  arg_end(c, 2);
  gk_tensor **out = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, (c->variant == GROUP ? gk_group : gk_ungroup)(c->cx, in, groups, out, saved));
  return c->results;
}

static void open_groups(const tables *t) {
  static const binding functions[] = {{"groups", new_groups, 0}, {0}};
  static const binding ops[] = {{"group", reorder, GROUP}, {"ungroup", reorder, UNGROUP}, {0}};
  static const binding index = {"groups", index_groups, 0}, text = {"groups", groups_text, 0},
                       assign = {"groups", refuse_assignment, 0};
  add_functions(t->L, t->module, functions);
  add_ops(t->L, t->module, ops);
  push_handle_metatable(t->L, &GROUPS_HANDLE);
  set_binding(t->L, -1, "__index", &index);
  set_binding(t->L, -1, "__newindex", &assign);
  set_binding(t->L, -1, "__tostring", &text);
  lua_pop(t->L, 1);
}

// ---- gk.route, balance_loss, swiglu, dispatch and combine ----

static const char *const GATES[] = {"softmax", "softmax_all", "sigmoid", "sigmoid_all", NULL};

static gk_gate arg_gate(call *c, int index, const char *name) {
  return (gk_gate)arg_choice(c, index, name, GATES);
}

// To the core, 0 means that an option was left out.
static double arg_positive(call *c, int index, const char *name) {
  double x = arg_number(c, index, name);
  if (x == 0) raise_argument(c, index, name, "a positive number");
  return x;
}

static int64_t arg_count(call *c, int index, const char *name) {
  int64_t count = arg_integer(c, index, name);
  if (count == 0) raise_argument(c, index, name, "a positive integer");
  return count;
}

gk_route_options arg_route_options(call *c, int first) {
  gk_route_options o = {OR_DEFAULT(arg_gate, c, first, "gate", GK_GATE_SOFTMAX),
                        arg_optional_tensor(c, first + 1, "choice_bias"),
                        OR_DEFAULT(arg_count, c, first + 2, "expert_groups", 0), 0,
                        OR_DEFAULT(arg_positive, c, first + 4, "scale", 0)};
  bool has_top = o.expert_groups != 0 || !lua_isnil(c->L, first + 3);
  o.top_groups = has_top ? arg_count(c, first + 3, "top_groups") : 0;
  return o;
}

gk_swiglu_options arg_swiglu_options(call *c, int first, const char *const keys[3]) {
  return (gk_swiglu_options){OR_DEFAULT(arg_positive, c, first, keys[0], 0),
                             OR_DEFAULT(arg_positive, c, first + 1, keys[1], 0),
                             OR_DEFAULT(arg_number, c, first + 2, keys[2], 0)};
}

// The plain call returns the weights and the ids. route.forward keeps the ids in its ctx.
static int route(call *c) {
  const gk_tensor *logits = arg_tensor(c, 1, "logits");
  int at = arg_options(c, 2, NAMES("top_k", ROUTE_KEYS));
  int64_t top_k = arg_integer(c, at, "top_k");
  gk_route_options options = arg_route_options(c, at + 1);
  gk_tensor **weights = push_tensor(c);
  gk_tensor **ids = c->saves ? NULL : push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_route_with(c->cx, logits, top_k, &options, weights, ids, saved));
  return c->results;
}

static int balance_loss(call *c) {
  const gk_tensor *logits = arg_tensor(c, 1, "logits");
  const gk_tensor *ids = arg_integers(c, 2, "ids", gk_tensor_device(logits));
  arg_end(c, 2);
  gk_tensor **loss = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_balance_loss(c->cx, logits, ids, loss, saved));
  return c->results;
}

static int swiglu(call *c) {
  const gk_tensor *h = arg_tensor(c, 1, "h");
  const char *const *keys = NAMES("alpha", "limit", "shift");
  gk_swiglu_options options = arg_swiglu_options(c, arg_options(c, 2, keys), keys);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_swiglu_with(c->cx, h, &options, y, saved));
  return c->results;
}

static int dispatch(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  const gk_groups *groups = arg_groups(c, 2, "groups");
  arg_end(c, 2);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_dispatch(c->cx, x, groups, y, saved));
  return c->results;
}

static int combine(call *c) {
  const gk_tensor *y = arg_tensor(c, 1, "y");
  const gk_groups *groups = arg_groups(c, 2, "groups");
  const gk_tensor *weights = arg_optional_tensor(c, 3, "weights");
  arg_end(c, 3);
  gk_tensor **out = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_combine(c->cx, y, groups, weights, out, saved));
  return c->results;
}

void open_routing(const tables *t) {
  static const binding ops[] = {
      {"route", route, 0},       {"balance_loss", balance_loss, 0}, {"swiglu", swiglu, 0},
      {"dispatch", dispatch, 0}, {"combine", combine, 0},           {0},
  };
  open_groups(t);
  add_ops(t->L, t->module, ops);
  add_choices(t, "gates", GATES);
}
