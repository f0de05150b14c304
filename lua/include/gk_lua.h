// gk with Lua 5.4: inside a state of the host's, or as a ready-made interpreter. Only the first
// needs Lua's own headers.
//
// Ownership. No reference changes hands here. Lua takes its own reference to a tensor that the host
// passes, and the host still releases its own. A tensor that Lua passes is borrowed, and the host
// retains it to keep it.
#ifndef GK_LUA_H
#define GK_LUA_H

#include "gk.h"

// ---- In the host's Lua state. Like Lua's own functions, these may raise a Lua error. ----

typedef struct lua_State lua_State;

// Pushes the gk module, as `require "gk"` does. All calls in one state share one context.
GK_API int luaopen_gk(lua_State *L);

// Pushes the module too, and lets `require` find it. The state retains `cx` and works in it; NULL
// stands for a context of the state's own.
GK_API void gk_lua_open(lua_State *L, gk_context *cx);

// The state's context, borrowed, or NULL if gk is not open in it.
GK_API gk_context *gk_lua_context(lua_State *L);

// `t` must belong to the state's context.
GK_API void gk_lua_push_tensor(lua_State *L, const gk_tensor *t);

// The tensor at `index`, borrowed until the value leaves the stack or a script frees it. For any
// other value, or a freed tensor, the first gives NULL and the second raises an argument error.
GK_API gk_tensor *gk_lua_to_tensor(lua_State *L, int index);
GK_API gk_tensor *gk_lua_check_tensor(lua_State *L, int index);

// ---- Values that pass between a host and an interpreter ----

typedef enum {
  GK_VALUE_NIL,
  GK_VALUE_BOOLEAN,
  GK_VALUE_NUMBER,
  GK_VALUE_STRING,
  GK_VALUE_TENSOR,
  GK_VALUE_LAYOUT,
  GK_VALUE_SPARSE,
  GK_VALUE_ARRAY,   // a table with no metatable, whose keys are 1 to `length`
  GK_VALUE_TABLE,   // any other table with no metatable
  GK_VALUE_HANDLE,  // anything else: a function, an op, a layer, a ctx, a tokenizer
} gk_value_kind;

// Stands for a Lua value, and keeps it alive. Only its own interpreter takes it.
typedef struct gk_handle gk_handle;

typedef struct gk_value gk_value;
typedef struct gk_field gk_field;

// A zeroed value is nil.
struct gk_value {
  gk_value_kind kind;
  union {
    bool boolean;
    gk_scalar number;
    const char *string;  // of `length` bytes; one from Lua also ends in a zero byte
    gk_tensor *tensor;
    gk_layout *layout;
    gk_sparse *sparse;

    // A table from Lua comes with its contents and with a handle. If a value has a handle, Lua gets
    // that very table back; if not, a new one. Where a table contains itself, or would nest tables
    // more than GK_MAX_VALUE_DEPTH deep, it comes as GK_VALUE_HANDLE. So does a freed tensor in a
    // table.
    struct {
      gk_handle *handle;
      const gk_value *items;   // `length` of them, in an array
      const gk_field *fields;  // `length` of them, in a table; from Lua, numbers first, then
                               // strings, each in ascending order, and then other keys
    } object;
  };
  size_t length;
};

struct gk_field {
  gk_value key, value;
};

#define GK_MAX_VALUE_DEPTH 64

GK_API gk_value gk_boolean_value(bool boolean);
GK_API gk_value gk_integer_value(int64_t integer);
GK_API gk_value gk_real_value(double real);
GK_API gk_value gk_string_value(const char *string);  // up to its zero byte
GK_API gk_value gk_tensor_value(const gk_tensor *tensor);
GK_API gk_value gk_layout_value(const gk_layout *layout);
GK_API gk_value gk_sparse_value(const gk_sparse *sparse);
GK_API gk_value gk_array_value(const gk_value *items, size_t length);
GK_API gk_value gk_table_value(const gk_field *fields, size_t length);
GK_API gk_value gk_handle_value(const gk_handle *handle);

// The field of a table that has this string as its key; nil if there is none, or for another kind.
GK_API gk_value gk_value_field(gk_value table, const char *key);

// Both are safe on any thread and at any time, even after the interpreter has closed. Lua lets go
// of the value at the interpreter's next use. NULL is ignored.
GK_API gk_handle *gk_handle_retain(const gk_handle *handle);
GK_API void gk_handle_release(gk_handle *handle);

// A copy that the host owns, for use in `cx`, which receives any message. No tensor's elements are
// copied: one of another context is shared, as by gk_tensor_share. Layouts, sparse tensors and
// GK_VALUE_HANDLEs of another context are refused, and its tables lose their handles. Several
// threads may share one value at once, each into its own context.
GK_API gk_status gk_value_share(gk_context *cx, gk_value value, gk_value *out);

// Releases what gk_value_share has given, on any thread, and makes it nil.
GK_API void gk_value_release(gk_value *value);

// ---- The ready-made interpreter. These never raise, and it stays usable after any failure. ----

typedef struct gk_interpreter gk_interpreter;

// The limits guard against scripts that run away or make mistakes. They are no security boundary.
typedef struct {
  size_t lua_memory_limit;  // in bytes, or 0 for none; gk_set_memory_ceiling caps tensors
  bool cancellable;         // allows gk_interpreter_cancel, and slows plain Lua code
  bool no_files;            // io, os.remove, dofile, modules on disk, gk.load, gk.save and the like
  bool no_process;          // os.execute, os.exit, os.getenv, os.setlocale, io.popen, C modules
  bool no_debug;            // the debug library
  bool no_bytecode;         // precompiled chunks, from the host too

  // Receives each line of `print`, with its newline, in place of the standard output.
  void (*print)(void *data, const char *text, size_t length);
  void *print_data;
} gk_interpreter_options;

// A Lua state with the standard libraries and the global `gk`. It retains `cx` and works in it.
// Fails with GK_ERROR_ARGUMENT if `cx` is NULL or an option of a later version is set, and with
// GK_ERROR_SCRIPT on a Lua before 5.4.4, which gk_last_error then says. Else only for lack of
// memory.
GK_WITH_OPTIONS(gk_interpreter_create, (cx, options, out), gk_context *cx,
                const gk_interpreter_options *options, gk_interpreter **out);
GK_API void gk_interpreter_close(gk_interpreter *lua);  // NULL is ignored

// Run a script, whose globals stay. `name` stands for it in messages. Both skip a byte order mark
// and a first line that starts with "#!".
GK_API gk_status gk_interpreter_run(gk_interpreter *lua, const char *name, const char *source,
                                    size_t length);
GK_API gk_status gk_interpreter_run_file(gk_interpreter *lua, const char *path);

// The same, and gives what the script returns, which is borrowed as the results of a call are.
// `source` may also be an expression, such as "gk.layout.causal{rows = 64}".
GK_API gk_status gk_interpreter_eval(gk_interpreter *lua, const char *name, const char *source,
                                     size_t length, gk_value *result);
GK_API gk_status gk_interpreter_eval_file(gk_interpreter *lua, const char *path, gk_value *result);

// Calls a function by its path from the globals: "predict", "M.predict" or "model:generate". As in
// Lua, missing results are nil and extra ones are dropped; after a failure all are nil. They, and
// all that is in them, are borrowed until the next use of the interpreter has read its arguments.
GK_API gk_status gk_interpreter_call(gk_interpreter *lua, const char *function,
                                     const gk_value *arguments, int argument_count,
                                     gk_value *results, int result_count);

// The same, with a path that starts at `target`: "predict" for its field, ":generate" for its
// method, or NULL to call `target` itself.
GK_API gk_status gk_interpreter_invoke(gk_interpreter *lua, gk_value target, const char *path,
                                       const gk_value *arguments, int argument_count,
                                       gk_value *results, int result_count);

// Collects garbage now, which ends the loans of buffers that no script has kept.
GK_API gk_status gk_interpreter_collect(gk_interpreter *lua);

// The message and the Lua traceback of the latest failure, valid until the interpreter is used
// again. The traceback is "" if no script was running, or if Lua's memory ran out.
GK_API const char *gk_interpreter_error(const gk_interpreter *lua);
GK_API const char *gk_interpreter_traceback(const gk_interpreter *lua);

// What the script raised in the latest failure, borrowed as a result is; else nil. A table comes
// with its contents even if it has a metatable.
GK_API gk_value gk_interpreter_error_value(const gk_interpreter *lua);

// Makes the run or call in progress end with GK_ERROR_CANCELLED. It may be called on any thread,
// or in a signal handler. It does nothing, and returns false, if none is in progress or the
// interpreter is not cancellable.
GK_API bool gk_interpreter_cancel(gk_interpreter *lua);

// ---- Functions of the host's, for scripts to call ----

typedef struct gk_host_call gk_host_call;

// The arguments are borrowed until it returns. Any status but GK_OK raises an error in the script,
// with the message of gk_host_fail or else the context's latest. It may use the context and cancel
// the interpreter, but cannot run anything in it and must not close it.
typedef gk_status gk_host_function(gk_host_call *call, const gk_value *arguments, int count,
                                   void *data);

// Sets the global `name`.
GK_API gk_status gk_interpreter_register(gk_interpreter *lua, const char *name,
                                         gk_host_function *function, void *data);

// Adds a result. Lua has its own copy or reference when this returns.
GK_API gk_status gk_host_return(gk_host_call *call, gk_value value);

// Copies the message, and gives a status for the function to return.
GK_API gk_status gk_host_fail(gk_host_call *call, const char *message);

#endif
