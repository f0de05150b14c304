// The inside of the ready-made interpreter.
#ifndef GK_EMBED_INTERPRETER_H
#define GK_EMBED_INTERPRETER_H

#include <stdatomic.h>

#include "bind/bind.h"
#include "gk_lua.h"

typedef enum { IDLE, RUNNING, CANCELLED, RECOVERING } activity;

typedef struct handle_registry handle_registry;

struct gk_interpreter {
  lua_State *L;  // between tasks, its stack holds the latest results
  gk_interpreter_options options;
  size_t heap_bytes;
  atomic_int activity;
  gk_status blame;      // what an error in the running task counts as
  bool is_unwinding;    // a cancelled script has been interrupted
  const char *message;  // a literal, or `message_copy`
  char *message_copy, *traceback;
  gk_value error_value;
  handle_registry *handles;
  gk_handle *borrowed;  // the handles in the values that the host has borrowed, newest first
};

static inline gk_interpreter *interpreter_of(lua_State *L) {
  void *owner;
  lua_getallocf(L, &owner);
  return owner;
}

static inline const char *chunk_mode(lua_State *L) {
  return interpreter_of(L)->options.no_bytecode ? "t" : "bt";
}

// Lua takes this very text for a memory error, which skips message handlers.
static inline int raise_memory_error(lua_State *L) {
  lua_pushliteral(L, "not enough memory");
  return lua_error(L);
}

// ---- Tasks (task.c) ----

// Runs `task` in protected mode, with `data` at stack index 1. What it returns stays on the stack
// until the next task has ended. Its errors count as GK_ERROR_ARGUMENT unless it changes `blame`.
gk_status run_task(gk_interpreter *lua, lua_CFunction task, void *data);

// Ends the loan of the latest results, between tasks.
void drop_results(gk_interpreter *lua);

// Makes a state, and every coroutine that it creates, heed gk_interpreter_cancel.
void watch_for_cancel(lua_State *L);

// ---- Handles (handle.c) ----

handle_registry *open_handles(gk_context *cx);  // NULL for lack of memory
void close_handles(gk_interpreter *lua);        // once its Lua state has closed

// A handle for the value at `index`. Its one reference is in the interpreter's `borrowed` list.
gk_handle *borrow_handle(lua_State *L, int index);

// Releases a list of borrowed handles up to `end`, and lets Lua collect the value of every handle
// that has died. It needs one free stack slot, and never raises.
void return_handles(lua_State *L, gk_handle *list, const gk_handle *end);

// Pushes nothing, and returns false, if the handle is another interpreter's.
bool push_handle_value(lua_State *L, const gk_handle *h);

// The context of its interpreter, or NULL once that has closed.
const gk_context *handle_context(const gk_handle *h);

// ---- Values (push.c, read.c). Errors are about "ROLE POSITION of FUNCTION". ----

typedef struct {
  const char *role;      // "argument", "result" or "target"
  int position;          // from 1
  const char *function;  // NULL if the role says it all
} value_place;

void push_value(lua_State *L, const gk_value *value, value_place place);

// Converts `count` values from the stack index `first` on, of which `place` names the first. It
// pushes one more. `out` is valid while all of those stay on the stack, and its handles borrowed.
void read_values(lua_State *L, int first, int count, gk_value *out, value_place place);

// The same for one value, which comes with its contents if it is a table, metatable or not.
gk_value read_error_value(lua_State *L, int index);

// ---- Contents (value.c) ----

static inline bool has_contents(const gk_value *value) {
  return value->kind == GK_VALUE_ARRAY || value->kind == GK_VALUE_TABLE;
}

// What is wrong with a value of the host's, apart from its contents, such as "is a NULL tensor"; or
// NULL. The text lasts until the end of the caller's block.
#define FLAW_BYTES 40
#define FLAW_OF(value) flaw_of(value, (char[FLAW_BYTES]){0})
const char *flaw_of(const gk_value *value, char buffer[FLAW_BYTES]);

// The context of a tensor, a layout or a sparse tensor; NULL for other kinds.
const gk_context *context_of(const gk_value *value);

#endif
