// Devices, their memory and their stopwatch, and what gk says about itself.
#include "bind/runtime/tensor.h"

#define INFO_METATABLE "gk.Info"
#define MOST_TIMED_CALLS 1000000

static gk_device arg_optional_device(call *c, int index) {
  return OR_DEFAULT(arg_device, c, index, "device", default_device(c));
}

// ---- Devices ----

static int set_device(call *c) {
  gk_device device = arg_device(c, 1, "device");
  arg_end(c, 1);
  CORE(c, gk_set_default_device(c->cx, device));
  return 0;
}

static int get_device(call *c) {
  arg_end(c, 0);
  lua_pushstring(c->L, gk_device_name(default_device(c)));
  return 1;
}

static int synchronize(call *c) {
  arg_end(c, 0);
  CORE(c, gk_sync(c->cx));
  return 0;
}

static int info(call *c) {
  lua_State *L = c->L;
  gk_device device = arg_optional_device(c, 1);
  arg_end(c, 1);
  gk_device_info about;
  CORE(c, gk_describe_device(c->cx, device, &about));
  lua_createtable(L, 0, 9);
  luaL_setmetatable(L, INFO_METATABLE);
  set_string(L, "version", gk_version());
  set_string(L, "device", gk_device_name(device));
  set_string(L, "model", about.model);
  set_string(L, "path", about.path);
  set_integer(L, "processors", about.processors);
  if (about.capability > 0) set_integer(L, "capability", about.capability);
  if (*gk_last_path(c->cx)) set_string(L, "last_path", gk_last_path(c->cx));
  int gpus = gk_gpu_count(c->cx);
  if (gpus == 0) set_string(L, "why_no_gpu", gk_last_error(c->cx));
  set_integer(L, "gpus", gpus);
  return 1;
}

// ---- Memory ----

static int memory(call *c) {
  gk_device device = arg_optional_device(c, 1);
  arg_end(c, 1);
  gk_memory_info bytes;
  CORE(c, gk_memory(c->cx, device, &bytes));
  lua_createtable(c->L, 0, 4);
  set_integer(c->L, "live", (lua_Integer)bytes.live);
  set_integer(c->L, "peak", (lua_Integer)bytes.peak);
  set_integer(c->L, "reserved", (lua_Integer)bytes.reserved);
  set_integer(c->L, "limit", (lua_Integer)bytes.limit);
  return 1;
}

static int reset_peak(call *c) {
  gk_device device = arg_optional_device(c, 1);
  arg_end(c, 1);
  CORE(c, gk_reset_peak(c->cx, device));
  return 0;
}

static int set_memory_limit(call *c) {
  lua_Integer bytes = OR_DEFAULT(arg_integer, c, 1, "bytes", 0);
  if (bytes < 1 && !lua_isnoneornil(c->L, 1)) raise_argument(c, 1, "bytes", "positive, or nil");
  gk_device device = arg_optional_device(c, 2);
  arg_end(c, 2);
  CORE(c, gk_set_memory_limit(c->cx, device, (size_t)bytes));
  return 0;
}

static int trim_memory(call *c) {
  gk_device device = arg_optional_device(c, 1);
  arg_end(c, 1);
  collect_now(c);
  CORE(c, gk_trim_memory(c->cx, device));
  return 0;
}

// ---- The stopwatch of gk.time ----

static lua_Integer arg_count(call *c, int index, const char *name, int least, int fallback) {
  lua_Integer count = OR_DEFAULT(arg_integer, c, index, name, fallback);
  if (count < least) raise_error(c, "%s must be at least %d, got %I", name, least, count);
  if (count > MOST_TIMED_CALLS) {
    raise_error(c, "%s must be at most %d, got %I", name, MOST_TIMED_CALLS, count);
  }
  return count;
}

// Checks the arguments of gk.time, and returns its options with the defaults filled in.
static int time_settings(call *c) {
  lua_State *L = c->L;
  arg_callable(c, 1, "fn");
  int options = arg_options(c, 2, NAMES("samples", "warmup", "cold", "lead", "device"));
  lua_createtable(L, 0, 5);
  set_integer(L, "samples", arg_count(c, options, "samples", 1, 21));
  set_integer(L, "warmup", arg_count(c, options + 1, "warmup", 0, 3));
  lua_pushboolean(L, OR_DEFAULT(arg_boolean, c, options + 2, "cold", false));
  lua_setfield(L, -2, "cold");
  lua_pushnumber(L, OR_DEFAULT(arg_number, c, options + 3, "lead", 0));
  lua_setfield(L, -2, "lead");
  set_string(L, "device", gk_device_name(arg_optional_device(c, options + 4)));
  return 1;
}

static int timer_start(call *c) {
  gk_device device = arg_device(c, 1, "device");
  double lead = arg_number(c, 2, "lead");
  CORE(c, gk_timer_start(c->cx, device, lead));
  return 0;
}

static int timer_stop(call *c) {
  gk_device device = arg_device(c, 1, "device");
  double seconds;
  CORE(c, gk_timer_stop(c->cx, device, &seconds));
  lua_pushnumber(c->L, seconds);
  return 1;
}

// ---- Printing, which is written in Lua and compiled on first use ----

// Upvalues: internal, and the function's name.
static int call_text_function(lua_State *L) {
  lua_settop(L, 1);
  lua_getfield(L, lua_upvalueindex(1), "load");
  lua_pushliteral(L, "text");
  lua_call(L, 1, 1);
  lua_getfield(L, -1, lua_tostring(L, lua_upvalueindex(2)));
  lua_pushvalue(L, 1);
  lua_call(L, 1, 1);
  return 1;
}

void push_text_function(const tables *t, const char *name) {
  lua_pushvalue(t->L, t->internal);
  lua_pushstring(t->L, name);
  lua_pushcclosure(t->L, call_text_function, 2);
}

void open_device(const tables *t) {
  static const binding functions[] = {
      {"set_device", set_device},
      {"device", get_device},
      {"sync", synchronize},
      {"info", info},
      {"memory", memory},
      {"reset_peak", reset_peak},
      {"set_memory_limit", set_memory_limit},
      {"trim_memory", trim_memory},
      {0},
  };
  static const binding timer[] = {{"timer_start", timer_start}, {"timer_stop", timer_stop}, {0}};
  static const binding settings = {"time", time_settings};
  add_functions(t->L, t->module, functions);
  add_functions(t->L, t->internal, timer);
  set_binding(t->L, t->internal, "time_settings", &settings);
  lua_pushstring(t->L, gk_version());
  lua_setfield(t->L, t->module, "version");

  luaL_newmetatable(t->L, INFO_METATABLE);
  push_text_function(t, "info");
  lua_setfield(t->L, -2, "__tostring");
  lua_pop(t->L, 1);
}
