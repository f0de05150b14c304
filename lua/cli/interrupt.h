// Calls that give a traceback when they fail, and that Ctrl-C can stop.
#ifndef GK_CLI_INTERRUPT_H
#define GK_CLI_INTERRUPT_H

#include <lua.h>

// From now on, SIGINT raises an error in the code under traced_call, and is otherwise ignored.
void catch_interrupts(lua_State *L);

// Lets a script require "gk.interrupt". After its defer(), the next SIGINT of this traced_call only
// makes is_pending() true, and ends a read that waits.
void preload_interrupt(lua_State *L);

// lua_pcall, whose error is a string that ends in a traceback.
int traced_call(lua_State *L, int arguments, int results);

#endif
