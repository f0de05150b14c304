// What every binding is made of. A binding checks its arguments, creates the userdata, calls the
// core, and only then raises, so that an error can leak nothing:
//
//   static int softmax(call *c) {
//     const gk_tensor *x = arg_tensor(c, 1, "x");
//     int axis = arg_axis(c, 2, x);
//     arg_end(c, 2);
//     gk_tensor **y = push_tensor(c);
//     gk_saved **saved = push_saved(c);
//     CORE(c, gk_softmax(c->cx, x, axis, y, saved));
//     return c->results;
//   }
//
// The arg_ functions take any stack index and raise an error that names the argument and its value.
// The files that the headings below name are in runtime/.
#ifndef GK_BIND_BIND_H
#define GK_BIND_BIND_H

#include <lauxlib.h>
#include <lua.h>

#include "bind/runtime/warnings.h"
#include "gk.h"
#include "gk/bindings.h"

typedef struct handle handle;

// One per Lua state.
typedef struct {
  gk_context *cx;
  bool made_context;            // and is therefore the one to leave its job
  bool no_ranks;                // the host has left out access to other processes
  size_t survived;              // tensor bytes after the last full collection
  size_t handles, handle_mark;  // handles not yet collected, and how many call for a collection
  bool recording;               // a graph
  uint64_t serial;              // numbers the handles, for scopes
  handle *newest;               // the end of their list
} module_state;

typedef struct {
  lua_State *L;
  module_state *module;
  gk_context *cx;
  const char *name;
  int variant;  // from the binding's entry, for functions that serve several names
  int given;    // the number of arguments
  bool saves;   // called as op.forward
  int results;  // counts the push_ calls
} call;

typedef struct {
  const char *name;
  int (*function)(call *c);
  int variant;
} binding;

// ---- Registration (module.c, protocol.c). Lists end in {0}. ----

// The stack indices of the tables that each open_NAME fills in.
typedef struct {
  lua_State *L;
  int module;       // gk
  int methods;      // t:name(...)
  int metamethods;  // of tensors
  int internal;     // for lua/gk/*.lua only
} tables;

void add_functions(lua_State *L, int table, const binding *list);

// Each becomes a callable table with forward, backward and backward_into. The name is the core's;
// here and in add_functions, the key is what follows its last dot.
void add_ops(lua_State *L, int table, const binding *list);

// Makes each arithmetic and bitwise operator the method of the same name. The indices are absolute.
void add_operators(lua_State *L, int methods, int metatable);

// Stores a list for arg_choice as the array internal[key], so that layers accept the same.
void add_choices(const tables *t, const char *key, const char *const *choices);

// Pushes the function alone. An op's function is called with `saves` false.
void push_binding(lua_State *L, const binding *b);

// Stores the function under a key other than the name that its messages use.
void set_binding(lua_State *L, int table, const char *key, const binding *b);

// The parts of runtime/, which open first and in this order.
// clang-format off
#define RUNTIME_PARTS(X) \
  X(protocol) X(arity) X(device) X(scope) X(capture) X(tensor) X(layout) X(sparse) X(dist) \
  X(load) X(save) X(csv) X(json) X(png) X(tokenizer) X(warnings) X(profile) X(terminal)
// clang-format on
#define DECLARE_OPEN(name) void open_##name(const tables *t);
RUNTIME_PARTS(DECLARE_OPEN)
#undef DECLARE_OPEN

// Calls open_NAME(t) for each file ops/NAME.c, so none may depend on another having opened. The
// build writes this function from the names of the files.
void open_ops(const tables *t);

module_state *module_of(lua_State *L);

// Pushes what lua/gk/NAME.lua returns. The file runs once in a state.
void push_source_result(lua_State *L, const char *name);

// ---- Calling the core (handle.c, args.c) ----

// Raises the core's message on failure. Out of memory, it collects garbage and tries once more, so
// the expression must have no effect of its own, and the core none that it would repeat.
#define CORE(c, expression) CORE_OR(c, expression, raise_core_error)
#define CORE_OR(c, expression, raise)                                         \
  do {                                                                        \
    gk_status status_ = (expression);                                         \
    if (status_ == GK_ERROR_MEMORY && collect_now(c)) status_ = (expression); \
    if (status_ != GK_OK) raise(c);                                           \
  } while (0)

bool collect_now(call *c);
void collect_if_due(call *c);
_Noreturn void raise_core_error(call *c);

// Raises "name: message", formatted as by lua_pushfstring.
_Noreturn void raise_error(call *c, const char *format, ...);

// ---- Handles: userdata that own an object of the core (handle.c) ----

typedef struct {
  const char *metatable;  // its name in the registry
  const char *noun;       // for messages: "sparse tensor"
  void (*release)(void *object);
  const char *type;  // what gk.type answers, or NULL
} handle_kind;

extern const handle_kind TENSOR_HANDLE, SAVED_HANDLE;

struct handle {
  union {
    void *object;
    gk_tensor *tensor;
    gk_saved *saved;
    uint64_t start;  // of an owner: see handle.c
  };
  const handle_kind *kind;
  bool freed, collected;
  bool returned;    // by the scope that is ending
  int holders;      // the fields of layers that have it as their parameter
  uint64_t serial;  // 0 if no scope will free it
  handle *older, *newer;
};

// Pushes the kind's metatable, which has __gc and __close.
void push_handle_metatable(lua_State *L, const handle_kind *kind);

// The same, after giving it these methods.
void push_class(lua_State *L, const handle_kind *kind, const binding *methods);

// Pushes an empty handle, whose object the core then fills in.
handle *push_handle(call *c, const handle_kind *kind);
gk_tensor **push_tensor(call *c);
gk_saved **push_saved(call *c);  // NULL, with nothing pushed, unless called as op.forward

// push_handle, for a handle that is freed when the binding returns or fails.
handle *push_local_handle(call *c, const handle_kind *kind);

// The handle at `index`, of this kind or (with NULL) of any; NULL if the value is something else.
handle *to_handle(lua_State *L, int index, const handle_kind *kind);

void free_handle(lua_State *L, module_state *module, handle *h);
int free_self(call *c);                   // the binding of every handle's `free` method
void discard_handle(call *c, int index);  // frees a temporary, and takes it off the stack
void leave_scopes(module_state *module, handle *h);  // no scope will free it

// ---- Arguments (args.c) ----

// Pushes and returns a short description of a value: nil, 2.5, "text", a tensor.
const char *describe(lua_State *L, int index);

// Raises "name: argument must be expected, got value".
_Noreturn void raise_argument(call *c, int index, const char *argument, const char *expected);

void *arg_object(call *c, int index, const char *name, const handle_kind *kind);
gk_tensor *arg_tensor(call *c, int index, const char *name);
gk_tensor *arg_plain_tensor(call *c, int index, const char *name);  // refuses a quantised one
gk_tensor *arg_optional_tensor(call *c, int index, const char *name);

// A tensor, or a (nested) Lua array, which becomes an i64 tensor on `device`. That tensor replaces
// the array on the stack.
gk_tensor *arg_integers(call *c, int index, const char *name, gk_device device);

int64_t arg_integer(call *c, int index, const char *name);
double arg_number(call *c, int index, const char *name);
gk_scalar arg_scalar(call *c, int index, const char *name);  // a number, or a boolean as 0 or 1
bool arg_boolean(call *c, int index, const char *name);
const char *arg_string(call *c, int index, const char *name);  // with no zero byte inside

void arg_callable(call *c, int index, const char *name);  // a function, or a value with __call

// The length of a table, which must have the keys 1 .. length and no others. An option in the wrong
// table would be dropped in silence, and a few entries with gaps can have any length at all.
size_t array_length(call *c, int index, const char *name);

// Pushes and returns a description of a key outside 1 .. length, or returns NULL.
const char *push_stray_key(lua_State *L, int index, lua_Integer length);

// The position of a string in a NULL-terminated list.
int arg_choice(call *c, int index, const char *name, const char *const *choices);

gk_dtype arg_dtype(call *c, int index, const char *name);  // a plain one
gk_dtype arg_quantized_dtype(call *c, int index, const char *name);
gk_device arg_device(call *c, int index, const char *name);
gk_shape arg_shape(call *c, int index, const char *name);

// Lua's axis (from 1, or negative) as the core's (from 0).
int arg_axis(call *c, int index, const gk_tensor *t);

// The same, for an axis that is to be added to those of `t`.
int arg_new_axis(call *c, int index, const gk_tensor *t);

// Fills the places of absent arguments with nil, so that nothing pushed is taken for one.
void pad_arguments(call *c, int count);

// Checks a table, or nil, against a NULL-terminated list of keys, and pushes the value of each key.
// Returns the stack index of the first. Read the positional arguments before it.
int arg_fields(call *c, int index, const char *const *keys);

// arg_fields and arg_end: the options come last.
int arg_options(call *c, int index, const char *const *keys);
#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

// The argument read by `reader`, or `fallback` if it is nil.
#define OR_DEFAULT(reader, c, index, name, fallback) \
  (lua_isnoneornil((c)->L, index) ? (fallback) : reader(c, index, name))

gk_device default_device(call *c);

typedef struct {
  gk_dtype dtype;
  gk_device device;
} placement;

// Reads the options {dtype =, device =}, given what each is if left out; NULL is default_device.
placement arg_placement(call *c, int index, gk_dtype dtype, const gk_device *device);

gk_dist_info join_job(call *c);  // (dist.c)

void push_shape(lua_State *L, const gk_shape *shape);  // as an array (table.c)

// Pushes a tensor made from the number, boolean or nested array at `index` (table.c).
gk_tensor *push_tensor_from_value(call *c, int index, const char *name, gk_device device,
                                  gk_dtype dtype);

// ---- Arguments past the last (arity.c) ----

// Refuses any argument after the first `count`, but for nil and the ctx of f(op.forward(x)). Every
// public binding calls this or arg_options before it has any effect.
void arg_end(call *c, int count);

// The same after one argument. Lua gives an operator, such as unary minus, its operand twice.
void arg_end_of_unary(call *c, bool is_operator);

// These set a field of the table on top of the stack.

static inline void set_integer(lua_State *L, const char *key, lua_Integer value) {
  lua_pushinteger(L, value);
  lua_setfield(L, -2, key);
}

static inline void set_string(lua_State *L, const char *key, const char *value) {
  lua_pushstring(L, value);
  lua_setfield(L, -2, key);
}

#endif
