// The inside of the ready-made interpreter.
#ifndef GK_EMBED_INTERPRETER_H
#define GK_EMBED_INTERPRETER_H

#include <stdatomic.h>

#include "bind/bind.h"
#include "gk_lua.h"

typedef enum { IDLE, RUNNING, CANCELLED } activity;

struct gk_interpreter {
  lua_State *L;  // between tasks, its stack holds the latest results
  gk_interpreter_options options;
  size_t heap_bytes;
  atomic_int activity;
  gk_status blame;      // what an error in the running task counts as
  bool is_unwinding;    // a cancelled script has been interrupted
  const char *message;  // a literal, or `message_copy`
  char *message_copy, *traceback;
};

static inline gk_interpreter *interpreter_of(lua_State *L) {
  void *owner;
  lua_getallocf(L, &owner);
  return owner;
}

// ---- Tasks (task.c) ----

// Runs `task` in protected mode, with `data` at stack index 1. What it returns stays on the stack
// until the next task has ended. Its errors count as GK_ERROR_ARGUMENT unless it changes `blame`.
gk_status run_task(gk_interpreter *lua, lua_CFunction task, void *data);

// Makes a state, and every coroutine that it creates, heed gk_interpreter_cancel.
void watch_for_cancel(lua_State *L);

// ---- Values (value.c). Both raise an error about "ROLE POSITION of FUNCTION". ----

typedef struct {
  const char *role;  // "argument" or "result"
  int position;      // from 1
  const char *function;
} value_place;

void push_value(lua_State *L, const gk_value *value, value_place place);
gk_value read_value(lua_State *L, int index, value_place place);

#endif
