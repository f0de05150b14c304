// Recording and launching graphs, for lua/gk/capture.lua.
#include "bind/bind.h"

static void release_graph(void *object) {
  gk_graph_release(object);
}

static const handle_kind GRAPH_HANDLE = {"gk.Graph", "graph", release_graph};

// record(fn, [device]) returns the graph of what fn does on a device, then fn's results. It catches
// errors rather than use a to-be-closed value, which a dying coroutine would leave open. Nor can fn
// yield, so no other code gets into the graph.
static int record(call *c) {
  lua_State *L = c->L;
  gk_device device = OR_DEFAULT(arg_device, c, 2, "device", default_device(c));
  lua_settop(L, 1);
  handle *h = push_handle(c, &GRAPH_HANDLE);
  lua_insert(L, 1);
  CORE(c, gk_capture_begin(c->cx, device));
  c->module->recording = true;
  bool failed = lua_pcall(L, 0, LUA_MULTRET, 0) != LUA_OK;
  c->module->recording = false;
  gk_graph *graph = NULL;
  gk_status status = gk_capture_end(c->cx, failed ? NULL : &graph);
  if (failed) return lua_error(L);
  if (status != GK_OK) raise_core_error(c);
  h->object = graph;
  return lua_gettop(L);
}

// Ends `rehearse`, with fn at index 1 and its results above.
static int end_rehearsal(lua_State *L, int status, lua_KContext unused) {
  int results = lua_gettop(L) - 1;
  const char *what = status == LUA_YIELD ? "a yield" : gk_take_uncapturable(module_of(L)->cx);
  if (!what) return results;
  luaL_checkstack(L, 2, NULL);
  luaL_where(L, 2);  // the caller of `step`
  warn_once(L, lua_pushfstring(L, "%scapture: %s works on the CPU, but cannot be captured on a GPU",
                               lua_tostring(L, -1), what));
  lua_pop(L, 2);
  return results;
}

// rehearse(fn) stands in for `record` on the CPU. It returns fn's results, and warns if a GPU could
// not have recorded them.
static int rehearse(lua_State *L) {
  gk_take_uncapturable(module_of(L)->cx);
  lua_settop(L, 1);
  lua_pushvalue(L, 1);
  lua_callk(L, 0, LUA_MULTRET, 0, end_rehearsal);
  return end_rehearsal(L, LUA_OK, 0);
}

static int is_recording(call *c) {
  lua_pushboolean(c->L, c->module->recording);
  return 1;
}

static int replay(call *c) {
  gk_graph *graph = arg_object(c, 1, "graph", &GRAPH_HANDLE);
  CORE(c, gk_graph_launch(c->cx, graph));
  return 0;
}

static int check_fn(call *c) {
  arg_callable(c, 1, "fn");
  return 0;
}

void open_capture(const tables *t) {
  static const binding functions[] = {
      {"record", record},
      {"is_recording", is_recording},
      {"replay", replay},
      {0},
  };
  static const binding check = {"capture", check_fn};
  add_functions(t->L, t->internal, functions);
  set_binding(t->L, t->internal, "check_capture", &check);
  lua_pushcfunction(t->L, rehearse);
  lua_setfield(t->L, t->internal, "rehearse");
}
