// Recording and launching graphs, for lua/gk/capture.lua.
#include "bind/bind.h"

static void release_graph(void *object) {
  gk_graph_release(object);
}

static const handle_kind GRAPH_HANDLE = {"gk.Graph", "graph", release_graph};

static int capture_begin(call *c) {
  gk_device device = arg_device(c, 1, "device");
  CORE(c, gk_capture_begin(c->cx, device));
  c->module->recording = true;
  return 0;
}

// Ends the recording and returns its graph, which no scope frees.
static int capture_end(call *c) {
  handle *h = push_handle(c, &GRAPH_HANDLE);
  leave_scopes(c->module, h);
  c->module->recording = false;
  gk_graph *graph = NULL;
  if (gk_capture_end(c->cx, &graph) != GK_OK) raise_core_error(c);  // there is no second try
  h->object = graph;
  return 1;
}

static int capture_abandon(call *c) {
  if (c->module->recording) gk_capture_end(c->cx, NULL);
  c->module->recording = false;
  return 0;
}

static int is_recording(call *c) {
  lua_pushboolean(c->L, c->module->recording);
  return 1;
}

static int graph_launch(call *c) {
  gk_graph *graph = arg_object(c, 1, "graph", &GRAPH_HANDLE);
  CORE(c, gk_graph_launch(c->cx, graph));
  return 0;
}

void open_capture(const tables *t) {
  static const binding functions[] = {
      {"capture_begin", capture_begin},     {"capture_end", capture_end},
      {"capture_abandon", capture_abandon}, {"is_recording", is_recording},
      {"graph_launch", graph_launch},       {0},
  };
  add_functions(t->L, t->internal, functions);
}
