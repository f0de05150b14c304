// Line editing on a terminal.
#ifndef GK_CLI_EDITOR_H
#define GK_CLI_EDITOR_H

#include <lua.h>

// open_editor(history_size) gives an editor, or nothing unless input and output are a terminal.
//   editor:read(prompt, complete)  the text, which a paste can make several lines long; false after
//                                  Ctrl-C; nil at the end of input
//   editor:remember(entry)         adds to the history
// For Tab, complete(text before the cursor) gives the text to insert, and perhaps a list to print.
int open_editor(lua_State *L);

#endif
